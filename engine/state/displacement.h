// Which pages move to host memory to make room for a step. Used under KvPages' lock.
//
// Those of idle workspaces go first, the longest unused first. Then go those of workspaces that
// rank after the step's own, from the last. A shared page stays for as long as any holder may.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <vector>

#include "engine/state/kv_pages.h"

namespace ballast {

// The pages that could move, at one moment.
class Displaceable {
 public:
  // The bytes that the step's client and the others would have on the device, and all on the host.
  struct Totals {
    int64_t own = 0;
    int64_t others = 0;
    int64_t host = 0;
  };

  struct Choice {
    enum class Outcome : uint8_t {
      kEnough,
      kLater,  // When others have had their turns.
      kStuck,  // Only if somebody frees memory.
    };
    Outcome outcome = Outcome::kEnough;
    std::vector<Page*> pages;
  };

  Displaceable(std::list<Page>& held, Clock::time_point now);

  // The fewest with which `fits`. `totals` include the step's own pages, of which `returning` bytes
  // are on the host now.
  Choice ChooseFor(const Tenant& tenant, Totals totals, int64_t returning, int64_t swap_limit,
                   const std::function<bool(const Totals&)>& fits) const;

  // In the order in which they go.
  std::vector<Page*> IdlePages() const;

  // When another workspace may have become idle.
  Clock::time_point next_change() const { return next_change_; }

 private:
  // Pages, and the holder that has the best claim to each of them.
  struct Group {
    const Tenant* guard = nullptr;
    bool idle = false;
    std::vector<Page*> pages;
  };

  std::vector<Group> groups_;                   // In the order in which they go.
  std::map<uint64_t, const Tenant*> first_of_;  // Each client's best guard that is not idle.
  Clock::time_point next_change_ = Clock::time_point::max();
};

}  // namespace ballast
