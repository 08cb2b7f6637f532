#include "engine/run/executables.h"

#include <algorithm>
#include <tuple>

namespace ballast {

absl::StatusOr<std::shared_ptr<const Executable>> Executables::For(
    const Request& request, const WeightCache::SharedLeases& leases, const Arguments& arguments) {
  const BatchShape fixed = {arguments.shape.tokens, arguments.shape.sequences};
  Key key = {.program = request.program->id(), .sizes = arguments.sizes};
  std::unique_lock lock(mutex_);
  for (const std::optional<BatchShape>& shape :
       {std::optional<BatchShape>(), std::optional(fixed)}) {
    for (const TokenId owner : {kNoToken, request.caller.token}) {
      std::tie(key.owner, key.shape) = std::tie(owner, shape);
      Entry* known = known_.Find(key);
      if (known == nullptr) continue;
      if (known->leases.lock() != leases && !known->executable->Matches(*leases)) continue;
      known->leases = leases;
      return known->executable;
    }
  }
  lock.unlock();

  BALLAST_ASSIGN_OR_RETURN(auto made, Executable::Make(request.program, *leases, arguments,
                                                       options_, device_, routines_));
  key.owner = kNoToken;
  for (const WeightLease& lease : *leases) key.owner = std::max(key.owner, lease.owner());
  if (!made->graph.axes_are_fixed) key.shape.reset();
  lock.lock();
  known_.Insert(key, {made, leases}, made->bytes());
  known_.MakeRoomFor([this] { return routines_.bytes(); });
  return made;
}

}  // namespace ballast
