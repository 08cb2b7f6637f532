// A name never silently comes to mean other weights, and equal bytes replace nothing.
#include "tests/engine/weights/store_fixture.h"

namespace ballast::weights_test {
namespace {

namespace fs = std::filesystem;

class OwnershipTest : public StoreTest {
 protected:
  // A model of "same", and of "w" with the DataOf() `contents`.
  std::string Write(const std::string& file, const std::string& contents) const {
    Gguf model;
    model.Tensor("same", Gguf::kI8, {4}, "same").Tensor("w", Gguf::kI8, {kUnit}, DataOf(contents));
    folder_.Write("root/" + file, model.Bytes());
    return file;
  }

  fs::path PathOf(const std::string& file) const { return folder_ / ("root/" + file); }
};

TEST_F(OwnershipTest, AnotherFilesOrAnUploadsNameIsTakenOnlyWhenAsked) {
  ASSERT_OK(Load({Write("base", "base")}));
  Write("tuned", "tuned");
  ASSERT_OK(Restart());
  EXPECT_TRUE(FailsWith(Load({"tuned"}), Reason::kNameTaken, "'base'"));
  EXPECT_TRUE(FailsWith(Load({.path = "tuned", .devices = {"cpu:1"}}), Reason::kNameTaken));
  EXPECT_TRUE(Holds("w", DataOf("base")));

  ASSERT_OK(Load({.path = "tuned", .replace = true}));
  EXPECT_TRUE(Holds("w", DataOf("tuned")));
  EXPECT_EQ(Get("same").path, "tuned");
  EXPECT_TRUE(FailsWith(Load({"base"}), Reason::kNameTaken));

  ASSERT_OK(Upload("w", DataOf("upload")));
  EXPECT_TRUE(FailsWith(Load({"tuned"}), Reason::kNameTaken, "an upload"));
  EXPECT_TRUE(Holds("w", DataOf("upload")));
}

TEST_F(OwnershipTest, NameThatIsTakenDuringALoadIsNotTakenBack) {
  backend().before_write = [&, first = true]() mutable {
    return std::exchange(first, false) ? Upload("w", "upload") : absl::OkStatus();
  };
  EXPECT_TRUE(FailsWith(Load({Write("m", "m")}), Reason::kNameTaken));
  EXPECT_EQ(Listing(), "w");
  EXPECT_TRUE(Holds("w", "upload"));
}

TEST_F(OwnershipTest, ChangedFileReplacesWhatChangedByAnyPath) {
  fs::create_directory(PathOf("folder"));
  fs::create_symlink("folder/m.gguf", PathOf("link"));
  ASSERT_OK(Load({Write("folder/m.gguf", "first")}));
  const uint64_t generation = Get("same").generation;
  for (const std::string& path : Names{"folder", "link", PathOf("folder/../folder/m.gguf")}) {
    Write("folder/m.gguf", path);
    ASSERT_OK(Load({path}));
    EXPECT_TRUE(Holds("w", DataOf(path)));
    EXPECT_EQ(Get("same").generation, generation);
  }
}

TEST_F(OwnershipTest, MovedLinkIsAChangedFile) {
  fs::create_symlink(Write("v1", "v1"), PathOf("current"));
  ASSERT_OK(Load({"current"}));
  fs::remove(PathOf("current"));
  fs::create_symlink(Write("v2", "v2"), PathOf("current"));
  ASSERT_OK(Load({"current"}));
  EXPECT_TRUE(Holds("w", DataOf("v2")));
}

TEST_F(OwnershipTest, HardLinkIsTheSameFileUntilItIsReplaced) {
  ASSERT_OK(Load({Write("base", "base")}));
  fs::create_hard_link(PathOf("base"), PathOf("link"));
  EXPECT_EQ(Load({.path = "link", .validate_only = true}).value().prefixes, Names{""});
  ASSERT_OK(Load({"link"}));
  fs::remove(PathOf("link"));
  EXPECT_TRUE(FailsWith(Load({Write("link", "tuned")}), Reason::kNameTaken, "'base'"));
}

TEST_F(OwnershipTest, EqualBytesReplaceNothingAndStayRestorable) {
  ASSERT_OK(Load({Write("m", "m")}));
  const WeightInfo before = Get("w");
  const std::vector<std::function<std::string()>> changes = {
      [&] { return fs::permissions(PathOf("m"), fs::perms::owner_all), "m"; },
      [&] { return fs::remove(PathOf("m")), Write("m", "m"); }, [&] { return Write("copy", "m"); },
      [&] { return fs::rename(PathOf("m"), PathOf("moved")), "moved"; }};
  for (const auto& change : changes) {
    ASSERT_OK(Load({change()}));
    EXPECT_EQ(Get("w").generation, before.generation);
    EXPECT_EQ(Get("w").version, before.version);
    ASSERT_OK(weights_->Evict({.prefix = ""}));
  }
  ASSERT_OK(Restart());
  EXPECT_TRUE(Holds("w", DataOf("m")));
}

TEST_F(OwnershipTest, CopyDoesNotGainTheOriginalsNames) {
  ASSERT_OK(Load({Write("m", "m")}));
  ASSERT_OK(Load({Write("copy", "m")}));
  EXPECT_TRUE(FailsWith(Load({Write("copy", "tuned")}), Reason::kNameTaken));
}

TEST_F(OwnershipTest, VersionNamesTheBytesEvenOfAWeightThatWasNeverResident) {
  ASSERT_OK(Load({WriteModel("m", {"a", "b", "c", "d"})}));
  ASSERT_FALSE(Get("d").resident);
  const std::string version = Get("d").version;
  EXPECT_NE(version, Get("c").version);
  fs::permissions(PathOf("m"), fs::perms::owner_all);
  ASSERT_OK(Restart());
  EXPECT_EQ(Lease({"d"}).value().front().version(), version);

  options_.store_dir.clear();
  ASSERT_OK(Restart());
  ASSERT_OK(Upload("upload", DataOf("d")));
  EXPECT_EQ(Get("upload").version, version);
  ASSERT_OK(Upload({"upload", Type(DType::kU8, {kUnit})}, DataOf("d")));
  EXPECT_NE(Get("upload").version, version);
}

TEST_F(OwnershipTest, PreloadReplacesOnlyWhatAPreloadPut) {
  ASSERT_OK(Load({.path = Write("v1", "v1"), .preload = true}));
  ASSERT_OK(Restart());
  const LoadRequest preload{.path = Write("v2", "v2"), .preload = true};
  ASSERT_OK(Load(preload));
  EXPECT_TRUE(Holds("w", DataOf("v2")));

  ASSERT_OK(Load({.path = Write("tuned", "tuned"), .replace = true}));
  ASSERT_OK(Restart());
  ASSERT_OK(Load(preload));
  EXPECT_TRUE(Holds("w", DataOf("tuned")));
}

TEST_F(OwnershipTest, LoadThatMustFitEvictsNothingIfItCannot) {
  ASSERT_OK(LoadEach({"other"}));
  EXPECT_TRUE(FailsWith(Load({.path = WriteModel("m", {"a", "b", "c", "d"}), .must_fit = true}),
                        Reason::kOverBudget, "'m' does not fit"));
  EXPECT_EQ(Listing(), "other");
}

TEST_F(OwnershipTest, DeletionIsRememberedIfAskedUntilTheNameIsWritten) {
  for (const char* name : {"a", "b", "c"}) ASSERT_OK(Upload(name, name));
  ASSERT_OK(weights_->Delete({{"a", "b"}}, /*remember=*/true));
  ASSERT_OK(weights_->Delete({{"c"}}));
  ASSERT_OK(Upload("a", "again"));
  EXPECT_EQ(weights_->List("", "", 0, "", /*with_deleted=*/true).value().deleted, Names{"b"});
  EXPECT_EQ(weights_->List("", "", 0, "").value().deleted, Names{});
}

}  // namespace
}  // namespace ballast::weights_test
