// What this process may use of the host, which in a container is less than the host has.
#pragma once

#include <cstdint>

namespace ballast {

int UsableCores();
int64_t UsableMemoryBytes();

}  // namespace ballast
