// Has one run of a request take several steps, each at the position where the last one ended.
//
// Nothing goes back to the caller's thread between them, and the device may be given a step before
// the one before it is done. Only a step of one token with a KV cache repeats, if it keeps nothing,
// and if what it feeds back has its input's type. Any other is taken once.
//
// The steps that were passed to `take` stay in the workspace, even if a later one fails.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "engine/run/request.h"

namespace ballast {

struct Repeat {
  int64_t most_steps = 1;
  Clock::time_point until;  // One step at most begins later.
  // Indices of an output, and of the request's input that it overwrites.
  std::vector<std::pair<size_t, size_t>> feed;
  // Gets each step's results, and says whether it wants more. It is called on any thread, while the
  // device is kept from others, so it must not wait.
  std::function<bool(const Reply&)> take;
};

}  // namespace ballast
