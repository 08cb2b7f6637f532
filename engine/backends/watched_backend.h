// A backend whose Health() also fails, for good, once a call to the device has gone unanswered for
// too long: a kernel that never ends reports no error of its own.
#pragma once

#include <memory>

#include "engine/backends/backend.h"
#include "engine/base/caller.h"

namespace ballast {

// Time counts only while Health() is called at least once a second, so a process that was stopped
// is not taken for a stuck device.
std::unique_ptr<Backend> Watched(std::unique_ptr<Backend> backend, Seconds timeout);

}  // namespace ballast
