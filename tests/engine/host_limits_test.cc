#include "engine/backends/host_limits.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <string>

namespace ballast {
namespace {

// A root with a /proc and cgroups of the test's making.
class HostLimitsTest : public ::testing::Test {
 protected:
  static constexpr int64_t kLimit = 64 << 20;

  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path, std::ios::app) << text << "\n";
  }

  void Mount(const std::string& top, const std::string& point, const std::string& kind) {
    Write("proc/self/mountinfo", "30 20 0:26 " + top + " " + point + " rw shared:4 - " + kind);
  }

  const std::filesystem::path root_ =
      std::filesystem::temp_directory_path() / ("ballast-cgroups-" + std::to_string(getpid()));
  const int all_cores_ = UsableCores(root_);
  const int64_t all_bytes_ = UsableMemoryBytes(root_);
};

TEST_F(HostLimitsTest, TheTightestLimitAboveAServiceCounts) {
  Mount("/", "/sys/fs/cgroup", "cgroup2 cgroup2 rw");
  Write("proc/self/cgroup", "0::/system.slice/ballast.service");
  Write("sys/fs/cgroup/system.slice/ballast.service/memory.max", "max");
  Write("sys/fs/cgroup/system.slice/ballast.service/cpu.max", "max 100000");
  Write("sys/fs/cgroup/user.slice/memory.max", "4096");
  EXPECT_EQ(UsableMemoryBytes(root_), all_bytes_);
  EXPECT_EQ(UsableCores(root_), all_cores_);

  Write("sys/fs/cgroup/system.slice/memory.max", std::to_string(2 * kLimit));
  Write("sys/fs/cgroup/system.slice/cpu.max", "50000 100000");
  EXPECT_EQ(UsableMemoryBytes(root_), 2 * kLimit);
  EXPECT_EQ(UsableCores(root_), 1);

  Write("sys/fs/cgroup/system.slice/ballast.service/memory.high", std::to_string(kLimit));
  EXPECT_EQ(UsableMemoryBytes(root_), kLimit);
}

TEST_F(HostLimitsTest, VersionOneHasAHierarchyForEachController) {
  Mount("/", "/sys/fs/cgroup/cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct");
  Mount("/", "/sys/fs/cgroup/memory", "cgroup cgroup rw,memory");
  Write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/a/b\n3:memory:/c/d\n0::/");
  Write("sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_quota_us", "-1");
  Write("sys/fs/cgroup/cpu,cpuacct/a/b/cpu.cfs_period_us", "100000");
  Write("sys/fs/cgroup/memory/c/d/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(UsableCores(root_), all_cores_);
  EXPECT_EQ(UsableMemoryBytes(root_), all_bytes_);

  Write("sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us", "100000");
  Write("sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us", "100000");
  Write("sys/fs/cgroup/memory/c/memory.limit_in_bytes", std::to_string(kLimit));
  EXPECT_EQ(UsableCores(root_), 1);
  EXPECT_EQ(UsableMemoryBytes(root_), kLimit);
}

TEST_F(HostLimitsTest, AContainerSeesOnlyItsOwnPartOfAHierarchy) {
  Mount("/pods/my\\040pod", "/sys/fs/cgroup/memory", "cgroup cgroup rw,memory");
  Write("proc/self/cgroup", "3:memory:/pods/my pod/inner");
  Write("sys/fs/cgroup/memory/memory.stat",
        "cache 0\nhierarchical_memory_limit " + std::to_string(2 * kLimit));
  EXPECT_EQ(UsableMemoryBytes(root_), 2 * kLimit);
  Write("sys/fs/cgroup/memory/inner/memory.limit_in_bytes", std::to_string(kLimit));
  EXPECT_EQ(UsableMemoryBytes(root_), kLimit);
}

}  // namespace
}  // namespace ballast
