// How much of something limited one client may hold.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace ballast {

// A client may hold this fraction of what the other clients leave. So a lone client gets most of a
// limit, and however many clients take all that they may, each leaves some for the next.
struct Share {
  double fraction = 0.75;
  // Whether the only client with workspaces on a device may go beyond that, into free memory.
  bool lenient = true;

  int64_t Of(int64_t limit, int64_t held_by_others) const {
    const auto left = static_cast<double>(std::max<int64_t>(limit - held_by_others, 0));
    return static_cast<int64_t>(std::ceil(fraction * left));
  }
};

}  // namespace ballast
