#include "engine/io/roots.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>
#include <thread>

#include "engine/base/text.h"
#include "tests/engine/io/sample_files.h"
#include "tests/engine/matchers.h"

namespace ballast {
namespace {

using absl::StatusCode;

class RootsTest : public ::testing::Test {
 protected:
  RootsTest() {
    folder_.Write("root/inside", "inside");
    folder_.Write("second/inside", "second");
    folder_.Write("second/only", "only");
    folder_.Write("root-private/secret", "secret");
    roots_ = Roots::Create({folder_ / "root", folder_ / "second/"}).value();
  }

  absl::StatusOr<std::string> Read(const std::string& path) const {
    BALLAST_ASSIGN_OR_RETURN(const Roots::Located located, roots_.Locate(path));
    BALLAST_ASSIGN_OR_RETURN(const File file, roots_.Open(located.path));
    return file.ReadAll(100);
  }

  samples::Folder folder_;
  Roots roots_;
};

TEST_F(RootsTest, RelativePathIsInTheFirstRootThatHasIt) {
  EXPECT_EQ(Read("inside").value(), "inside");
  EXPECT_EQ(Read("only").value(), "only");
  EXPECT_EQ(Read(folder_ / "second/inside").value(), "second");
  EXPECT_TRUE(FailsWith(Read("absent"), StatusCode::kNotFound, "absent"));
}

TEST_F(RootsTest, PathOutsideIsDeniedWhetherItExistsOrNot) {
  folder_.Link("root/file-link", "../root-private/secret");
  folder_.Link("root/folder-link", folder_ / "root-private");
  for (const std::string& path : std::vector<std::string>{
           "../root-private/secret", "../root-private/absent", folder_ / "root-private/secret",
           folder_ / "absent", "file-link", "folder-link/secret", "folder-link/absent", ".."}) {
    EXPECT_TRUE(FailsWith(Read(path), StatusCode::kPermissionDenied, "outside")) << path;
  }
}

TEST_F(RootsTest, WithoutRootsNothingOpensAndAMissingRootIsAnError) {
  roots_ = Roots::Create({}).value();
  EXPECT_TRUE(
      FailsWith(Read(folder_ / "root/inside"), StatusCode::kPermissionDenied, "--weights_root"));
  EXPECT_TRUE(FailsWith(Roots::Create({folder_ / "absent"}), StatusCode::kNotFound, "absent"));
}

TEST_F(RootsTest, OnlyRegularFilesOpen) {
  ASSERT_EQ(mkfifo((folder_ / "root/pipe").c_str(), 0600), 0);
  EXPECT_TRUE(FailsWith(Read("pipe"), StatusCode::kInvalidArgument, "regular file"));
  EXPECT_TRUE(FailsWith(Read("."), StatusCode::kInvalidArgument, "regular file"));
}

TEST_F(RootsTest, MalformedPathsAreRefused) {
  folder_.Link("root/loop", "loop");
  for (const std::string& path : std::vector<std::string>{"", std::string("inside\0x", 8), "\xff",
                                                          std::string(5000, 'a'), "loop"}) {
    EXPECT_TRUE(FailsWith(Read(path), StatusCode::kInvalidArgument)) << Quote(path);
  }
}

TEST_F(RootsTest, KubernetesLinksFollowAnUpdate) {
  folder_.Write("root/..2030_01/model", "old");
  folder_.Write("root/..2030_02/model", "new");
  folder_.Link("root/..data", "..2030_01");
  folder_.Link("root/model", "..data/model");
  roots_ = Roots::Create({folder_ / "root/..data"}).value();
  EXPECT_EQ(Read(folder_ / "root/model").value(), "old");
  folder_.Link("root/..data", "..2030_02");
  EXPECT_EQ(Read(folder_ / "root/model").value(), "new");
}

TEST_F(RootsTest, LinkSwappedInAfterTheCheckIsNotFollowed) {
  folder_.Write("root/real/secret", "harmless");
  const std::string real = folder_ / "root/real";
  const std::string link = folder_.Link("root/link", "../root-private");
  const auto exchange = [&] {
    return renameat2(AT_FDCWD, real.c_str(), AT_FDCWD, link.c_str(), RENAME_EXCHANGE) == 0;
  };
  if (!exchange()) GTEST_SKIP() << "this file system cannot exchange two names";
  const std::jthread swapper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) exchange();
  });
  for (int i = 0; i < 2000; ++i) ASSERT_NE(Read("real/secret").value_or(""), "secret");
}

TEST(TextTest, OnlyWellFormedUtf8Passes) {
  EXPECT_TRUE(IsUtf8("a\n\u00e9\u4e2d\U0010ffff"));
  for (const char* text : {"\x80", "\xc0\xaf", "\xe0\x9f\x80", "\xed\xa0\x80", "\xf4\x90\x80\x80",
                           "\xf0\x8f\x80\x80", "\xe4\xb8", "\xc3("}) {
    EXPECT_FALSE(IsUtf8(text)) << Quote(text);
  }
}

TEST(TextTest, PatternsHaveStarsAndQuestionMarksAlone) {
  EXPECT_TRUE(MatchesPattern("blk.10.attn.weight", "blk.*.weight"));
  EXPECT_TRUE(MatchesPattern("a\u4e2dc", "a?c**"));
  EXPECT_TRUE(MatchesPattern("aab[0]", "*ab[0]"));
  EXPECT_TRUE(MatchesPattern(".a/b\\c[", "*\\?["));
  EXPECT_FALSE(MatchesPattern("aab0", "*ab[0]"));
  EXPECT_FALSE(MatchesPattern("blk.10.w", "blk.?.w"));
  EXPECT_FALSE(MatchesPattern(std::string(1000, 'a'), "*a*a*a*a*a*a*a*a*a*b"));
}

}  // namespace
}  // namespace ballast
