// The weights that a device's clients are computing with. Those may be evicted, but no workspace
// may take the room that they need in order to return. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "engine/base/brief_mutex.h"
#include "engine/base/caller.h"
#include "engine/graph/program.h"
#include "engine/weights/cache.h"

namespace ballast {

class WorkingSets {
 public:
  explicit WorkingSets(const WeightCache& cache) : cache_(cache) {}

  // For a request that has its weights.
  void Note(const Caller& caller, const Program& program);

  // The most evictable bytes that one program needs: that of `client`'s last request, or one that
  // another client, which is still connected, has run lately.
  int64_t BytesFor(uint64_t client) const;

 private:
  struct Use {
    int64_t bytes = 0;
    std::string one_weight;  // Once that is deleted, the program needs no room.
    Clock::time_point measured;
  };
  struct Client {
    std::shared_ptr<const Presence> presence;
    Use last;
    Use largest;

    bool IsActive(Clock::time_point now) const;
  };

  Use Measure(const Program& program) const;

  const WeightCache& cache_;
  mutable BriefMutex mutex_;
  std::map<uint64_t, Client> clients_;
  std::map<std::string, Use> programs_;  // Those measured lately, for all their clients.
  Clock::time_point refreshed_;          // When one of those was last measured again.
};

}  // namespace ballast
