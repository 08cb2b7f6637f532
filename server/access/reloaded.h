// What came of reading again a file that says who is let in.
#pragma once

#include "absl/status/status.h"

namespace ballast::server {

struct Reloaded {
  bool changed = false;
  absl::Status fault;  // If not OK, the file lets nobody in.
};

}  // namespace ballast::server
