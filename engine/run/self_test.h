// A computation with a known answer, to show that a device and the kernels built for it work.
#pragma once

#include "engine/run/device.h"

namespace ballast {

absl::Status SelfTest(Device& device, HostPool& host_pool);

}  // namespace ballast
