// Finds the routine for a batch. For different programs that is a merged one, and merging takes
// milliseconds. So a merged routine serves any batch of some of its parties, and is made anew only
// when another program joins, or once some have long been absent. Not thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/run/job.h"
#include "engine/run/routine.h"

namespace ballast {

// Who runs a batch.
struct Casting {
  std::shared_ptr<const Routine> routine;
  std::vector<int> parties;  // Of each slice.
};

class Mixer {
 public:
  // In all of one batch's different programs.
  static constexpr size_t kMostNodes = size_t{1} << 18;

  explicit Mixer(bool fuse) : fuse_(fuse) {}

  // The slices have one routine, which takes them as one party, or else they all have outlines.
  Casting Cast(std::span<const Slice> slices);

  // What Cast() would give, unless that would merge. It does not count as a batch.
  std::optional<Casting> Foresee(std::span<const Slice> slices) const;

 private:
  // A routine's serial, and if each of its requests is a party, which of them this is.
  using Role = std::pair<uint64_t, int>;
  using Roles = std::map<Role, std::shared_ptr<const Routine>>;

  struct Mix {
    struct Party {
      int place = 0;
      std::weak_ptr<const Routine> routine;
      int64_t last_batch = 0;
    };
    std::shared_ptr<const Routine> routine;
    std::map<Role, Party> parties;
    int64_t batches = 0;

    bool IsRecent(const Party& party) const;
    bool IsDueToShrink() const;
    int64_t CountKnown(std::span<const Role> roles) const;
    bool Serves(std::span<const Role> roles) const;
    Casting Cast(std::span<const Role> roles) const;
  };

  static std::vector<Role> RolesOf(std::span<const Slice> slices);  // None if they are one party.
  Mix& MixFor(std::span<const Slice> slices, std::span<const Role> roles);
  Mix MakeMix(const Roles& roles) const;

  const bool fuse_;
  std::list<Mix> mixes_;  // The latest first.
};

}  // namespace ballast
