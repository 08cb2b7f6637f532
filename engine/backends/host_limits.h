// What this process may use of the host. That is less than the host has if its cgroup, or one above
// that, has a limit, as under systemd or in a container. Both versions of cgroups count.
#pragma once

#include <cstdint>
#include <filesystem>

namespace ballast {

// `root` is where /proc and the cgroups' mounts are looked for.
int UsableCores(const std::filesystem::path& root = "/");
int64_t UsableMemoryBytes(const std::filesystem::path& root = "/");

}  // namespace ballast
