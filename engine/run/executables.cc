#include "engine/run/executables.h"

#include <algorithm>

namespace ballast {

absl::StatusOr<std::shared_ptr<const Executable>> Executables::For(
    const std::shared_ptr<const Program>& program, std::span<const WeightLease> leases,
    const Arguments& arguments) {
  TokenId owner = kNoToken;
  for (const WeightLease& lease : leases) owner = std::max(owner, lease.owner());
  Key open = {program->id(), {static_cast<int64_t>(owner)}};
  open.second.insert(open.second.end(), arguments.sizes.begin(), arguments.sizes.end());
  const auto fixed = [&] {
    Key key = open;
    key.second.insert(key.second.end(), {arguments.shape.tokens, arguments.shape.sequences});
    return key;
  };
  std::unique_lock lock(mutex_);
  const auto* found = known_.Find(open);
  if (found == nullptr || !(*found)->Matches(leases)) found = known_.Find(fixed());
  if (found != nullptr && (*found)->Matches(leases)) return *found;
  lock.unlock();

  BALLAST_ASSIGN_OR_RETURN(
      auto made, Executable::Make(program, leases, arguments, options_, device_, routines_));
  lock.lock();
  known_.Insert(made->graph.axes_are_fixed ? fixed() : open, made, made->bytes());
  known_.MakeRoomFor([this] { return routines_.bytes(); });
  return made;
}

}  // namespace ballast
