#include "engine/backends/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"
#include "kernels/common.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

struct CgroupMount {
  fs::path top;  // The cgroup that the mount shows.
  fs::path point;
  bool unified = false;  // Version 2, which has every controller.
};

bool ListHas(const std::string& list, const std::string& item) {
  const std::vector<std::string> items = absl::StrSplit(list, ',');
  return std::ranges::find(items, item) != items.end();
}

fs::path UnescapedPath(std::string text) {
  absl::CUnescape(text, &text);
  return text;
}

// A line of mountinfo is "ID PARENT DEVICE TOP POINT ... - TYPE SOURCE OPTIONS".
std::vector<CgroupMount> MountsWith(const fs::path& root, const std::string& controller) {
  std::vector<CgroupMount> mounts;
  std::ifstream file(root / "proc/self/mountinfo");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (type == "cgroup2" || (type == "cgroup" && ListHas(words.back(), controller))) {
      mounts.push_back({UnescapedPath(words[3]), UnescapedPath(words[4]), type == "cgroup2"});
    }
  }
  return mounts;
}

// A line is "ID:CONTROLLERS:PATH". Version 2's has no controllers.
fs::path OwnCgroup(const fs::path& root, const std::string& controller) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && ListHas(fields[1], controller)) return fields[2];
  }
  return {};
}

// The folders of this process's cgroup and of those above it.
std::vector<fs::path> CgroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  for (const CgroupMount& mount : MountsWith(root, controller)) {
    fs::path folder = root / mount.point.relative_path();
    folders.push_back(folder);
    const fs::path own = OwnCgroup(root, mount.unified ? "" : controller);
    for (const fs::path& step : own.lexically_relative(mount.top)) {
      if (step == "..") break;
      folders.push_back(folder /= step);
    }
  }
  return folders;
}

// Where there is no limit, a file is absent, or says "max" or -1.
std::optional<int64_t> LimitIn(const fs::path& file) {
  int64_t limit = 0;
  return std::ifstream(file) >> limit && limit > 0 ? std::optional(limit) : std::nullopt;
}

std::optional<int64_t> CoreLimit(const fs::path& folder) {
  int64_t quota = LimitIn(folder / "cpu.cfs_quota_us").value_or(0);
  int64_t period = LimitIn(folder / "cpu.cfs_period_us").value_or(0);
  std::ifstream(folder / "cpu.max") >> quota >> period;
  return quota > 0 && period > 0 ? std::optional(CeilDiv(quota, period)) : std::nullopt;
}

// Version 1 also tells the limit of the cgroups that a container cannot see.
std::optional<int64_t> InheritedMemoryLimit(const fs::path& folder) {
  std::ifstream file(folder / "memory.stat");
  std::string name;
  for (int64_t value = 0; file >> name >> value;) {
    if (name == "hierarchical_memory_limit") return value;
  }
  return std::nullopt;
}

}  // namespace

int UsableCores(const fs::path& root) {
  cpu_set_t allowed;
  int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                      ? CPU_COUNT(&allowed)
                      : std::thread::hardware_concurrency();
  for (const fs::path& folder : CgroupFolders(root, "cpu")) {
    cores = std::min(cores, CoreLimit(folder).value_or(cores));
  }
  return static_cast<int>(std::max<int64_t>(cores, 1));
}

int64_t UsableMemoryBytes(const fs::path& root) {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : CgroupFolders(root, "memory")) {
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      bytes = std::min(bytes, LimitIn(folder / name).value_or(bytes));
    }
    bytes = std::min(bytes, InheritedMemoryLimit(folder).value_or(bytes));
  }
  return bytes;
}

}  // namespace ballast
