// What survives a restart, a crash, damage and a full disk.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <thread>

#include "tests/engine/weights/store_fixture.h"

namespace ballast::weights_test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

TEST_F(StoreTest, UploadsReferencesPinsAndDeletionsSurviveARestart) {
  const std::string odd = "../\n\"odd\"";
  ASSERT_OK(LoadEach({"file", "gone"}));
  for (const std::string& name : Names{"a", "b", odd}) ASSERT_OK(Upload(name, DataOf(name)));
  ASSERT_OK(Upload("a", "replaced", /*pin=*/true));
  ASSERT_OK(Upload({"empty", Bytes(0), {"cpu:1"}}, ""));
  ASSERT_OK(weights_->Pin({{"file", "b"}}, {}));
  ASSERT_OK(weights_->Unpin({{"b"}}));
  ASSERT_OK(weights_->Delete({{"gone"}}));

  ASSERT_OK(Restart());
  EXPECT_EQ(Listing(), Cat("(", odd, ") a! (b) (empty@cpu:1) file!"));
  EXPECT_TRUE(Holds("a", "replaced"));
  for (const std::string& name : Names{"b", odd, "file"}) EXPECT_TRUE(Holds(name, DataOf(name)));
  EXPECT_EQ(Get("file").path, "file");
  EXPECT_EQ(Files("weights"), 4);
  EXPECT_EQ(Files("damaged"), 0);
}

TEST_F(StoreTest, UploadOfEveryDtypeIsAnOrdinaryModelFile) {
  options_.roots = {folder_ / "store"};
  for (const DTypeInfo& info : kDTypes) {
    const TensorType type = Type(info.dtype, {1, 2, 1, 1, 256});
    const std::string data = RandomBytes(type.bytes(), 1);
    ASSERT_OK(Upload({"w", type}, data));
    ASSERT_OK(Restart());
    EXPECT_TRUE(Holds("w", data));
    ASSERT_OK_AND_ASSIGN(const LoadResult result, Load({"v1/weights"}));
    EXPECT_THAT(result.documents.at(0).data, HasSubstr(Get("w").sha256));
    const bool has_no_file_type = IsQuantized(info.dtype) && info.gguf_id == kNotInGguf;
    EXPECT_EQ(Get("weight").type, has_no_file_type ? Type(DType::kU8, {type.bytes()}) : type);
    EXPECT_TRUE(Holds("weight", data));
  }
}

TEST_F(StoreTest, EqualUploadsShareAFileUntilTheLastIsDeleted) {
  ASSERT_OK(Upload("a", "same"));
  ASSERT_OK(Restart());
  ASSERT_OK(Upload({.name = "b", .type = Bytes(4), .sha256 = Get("a").sha256, .reuse = true}, ""));
  EXPECT_EQ(Files("weights"), 1);
  ASSERT_OK(weights_->Delete({{"a"}}));
  ASSERT_OK(weights_->Evict({{"b"}}));
  EXPECT_TRUE(Holds("b", "same"));
  ASSERT_OK(weights_->Delete({{"b"}}));
  EXPECT_EQ(Files("weights"), 0);
}

TEST_F(StoreTest, SecondServerAndNewerVersionAreRefused) {
  EXPECT_TRUE(FailsWith(Weights::Create({&cache()}, options_), StatusCode::kFailedPrecondition,
                        "another server"));
  folder_.Write("store/v2/journal", "");
  EXPECT_TRUE(FailsWith(Restart(), StatusCode::kFailedPrecondition, "version 2"));
}

TEST_F(StoreTest, LimitCountsFilesAndUploadsInFlight) {
  options_.store_limit_bytes = 5 * kUnit / 2;
  ASSERT_OK(Upload("a", DataOf("a")));
  ASSERT_OK(Restart());
  ASSERT_OK_AND_ASSIGN(auto unfinished, weights_->Upload({"b", Bytes(kUnit)}, {}));
  EXPECT_TRUE(
      FailsWith(Upload("c", DataOf("c")), StatusCode::kResourceExhausted, "limit is 40.0 KiB"));
  unfinished.reset();
  EXPECT_EQ(Files("drafts"), 0);
  ASSERT_OK(Upload("c", DataOf("c")));
  EXPECT_TRUE(FailsWith(Upload("d", DataOf("d")), StatusCode::kResourceExhausted));
  ASSERT_OK(weights_->Delete({{"a"}}));
  EXPECT_OK(Upload("d", DataOf("d")));
}

TEST_F(StoreTest, FullDiskFailsThatUploadAlone) {
  ASSERT_OK(Upload("w", "old"));
  std::vector<absl::Status> failures;
  {
    const FileSizeLimit limit(folder_.Read(kJournal).size() + 50);
    failures = {Upload("w", DataOf("fails in its file")), Upload("w", "fails in the journal")};
  }
  EXPECT_TRUE(FailsWith(failures[0], StatusCode::kResourceExhausted, "drafts"));
  EXPECT_TRUE(FailsWith(failures[1], StatusCode::kResourceExhausted, "journal"));
  EXPECT_TRUE(Holds("w", "old"));
  EXPECT_EQ(Files("drafts") + Files("weights"), 1);
  ASSERT_OK(Upload("next", "next"));
  ASSERT_OK(Restart());
  EXPECT_TRUE(Holds("w", "old"));
  EXPECT_TRUE(Holds("next", "next"));
  EXPECT_EQ(Files("damaged"), 0);
}

TEST_F(StoreTest, CutOrMissingFileIsReportedAndSetAsideAtStart) {
  for (const char* name : {"cut", "missing", "sound"}) ASSERT_OK(Upload(name, DataOf(name)));
  fs::resize_file(FileOf("cut"), 1000);
  fs::remove(FileOf("missing"));
  const std::string log = RestartLogging();
  EXPECT_THAT(log, HasSubstr("'cut' is damaged"));
  EXPECT_THAT(log, HasSubstr("'missing' is damaged"));
  EXPECT_EQ(Listing(), "(sound)");
  EXPECT_EQ(Files("damaged"), 1);
  EXPECT_THAT(RestartLogging(), ::testing::Not(HasSubstr("damaged")));
  EXPECT_TRUE(Holds("sound", DataOf("sound")));
}

TEST_F(StoreTest, FlippedBitIsCaughtOnUseAndUploadingAgainMendsIt) {
  ASSERT_OK(Upload("w", DataOf("w")));
  FlipByte(FileOf("w"), 1000);
  ASSERT_OK(Restart());
  const UploadHeader reuse{
      .name = "w", .type = Bytes(kUnit), .sha256 = Get("w").sha256, .reuse = true};
  EXPECT_TRUE(FailsWith(Upload(reuse, ""), Reason::kWeightNotFound));
  EXPECT_TRUE(FailsWith(Lease({"w"}), StatusCode::kDataLoss, "upload the weight again"));
  EXPECT_EQ(Listing(), "");
  EXPECT_EQ(Files("damaged"), 1);
  ASSERT_OK(Upload("w", DataOf("w")));
  ASSERT_OK(Restart());
  EXPECT_TRUE(Holds("w", DataOf("w")));
}

TEST_F(StoreTest, LoadCutOffByACrashIsWhollyAbsent) {
  ASSERT_OK(Upload("before", "before"));
  const size_t start = folder_.Read(kJournal).size();
  ASSERT_OK(Load({WriteModel("m", {"a", "b", "c"})}));
  const std::string journal = folder_.Read(kJournal);
  for (size_t size = start; size + 1 < journal.size(); size += 37) {
    Stop();
    folder_.Write(kJournal, journal.substr(0, size));
    ASSERT_OK(Restart());
    ASSERT_OK(Upload("after", "after"));
    ASSERT_OK(Restart());
    ASSERT_EQ(Listing(), "(after) (before)") << size;
  }
}

TEST_F(StoreTest, KillDuringUploadsLosesNothingThatWasAcknowledged) {
  constexpr int kNames = 3;
  const auto data_of = [](int64_t version) {
    return Cat(version, " ", DataOf(Cat(version)).substr(0, 999));
  };
  int64_t next = 0;
  for (int round = 0; round < 20; ++round) {
    Stop();
    std::array<int, 2> pipe_ends{};
    ASSERT_EQ(pipe(pipe_ends.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      for (bool ok = Restart().ok(); ok; ++next) {
        ok = Upload(Cat(next % kNames), data_of(next)).ok() && write(pipe_ends[1], "+", 1) == 1;
      }
      _exit(1);
    }
    close(pipe_ends[1]);
    char acknowledgement = 0;
    for (int i = 0; i < kNames; ++i, ++next) ASSERT_EQ(read(pipe_ends[0], &acknowledgement, 1), 1);
    std::this_thread::sleep_for(std::chrono::microseconds(137 * round));
    kill(child, SIGKILL);
    while (read(pipe_ends[0], &acknowledgement, 1) == 1) ++next;
    close(pipe_ends[0]);
    waitpid(child, nullptr, 0);

    ASSERT_OK(Restart());
    for (int64_t version = next - kNames; version < next; ++version) {
      ASSERT_OK_AND_ASSIGN(const std::string data, Read(Cat(version % kNames)));
      // The upload that was under way may have been committed and not acknowledged.
      ASSERT_TRUE(data == data_of(version) || (version == next - kNames && data == data_of(next)));
    }
    EXPECT_EQ(Files("drafts") + Files("weights"), kNames);
  }
}

TEST_F(StoreTest, ReferenceToAMissingFileIsReportedAndKept) {
  ASSERT_OK(Load({.path = WriteModel("m", {"w"}), .pin = true}));
  fs::remove(folder_ / "root/m");
  EXPECT_THAT(RestartLogging(), HasSubstr("root/m"));
  EXPECT_TRUE(FailsWith(Lease({"w"}), Reason::kSourceChanged));
  WriteModel("m", {"w"});
  ASSERT_OK(Restart());
  EXPECT_EQ(Listing(), "w!");
  EXPECT_TRUE(Holds("w", DataOf("w")));
}

TEST_F(StoreTest, PinnedPreloadOfAFileThatWasCopiedAnewNeedsNoSecondCopy) {
  const LoadRequest preload{.path = WriteModel("m", {"a", "b", "c"}), .pin = true};
  ASSERT_OK(Load(preload));
  WriteModel("m", {"a", "b", "c"});
  ASSERT_OK(Restart());
  ASSERT_OK(Load(preload));
  EXPECT_EQ(Listing(), "a! b! c!");
  EXPECT_EQ(cache().stats().loads, 3);
}

TEST_F(StoreTest, WeightsOfAnAbsentDeviceAreReportedKeptAndCanBeDeleted) {
  for (const char* name : {"deleted", "kept"})
    ASSERT_OK(Upload({name, Bytes(kUnit), {"cpu:1"}}, DataOf(name)));
  devices_ = 1;
  EXPECT_THAT(RestartLogging(), HasSubstr("2 stored weights are kept but not served"));
  EXPECT_EQ(Listing(), "");
  EXPECT_EQ(weights_->Delete({{"deleted"}}).value(), 1);
  devices_ = 2;
  ASSERT_OK(Restart());
  EXPECT_EQ(Listing(), "(kept@cpu:1)");
  EXPECT_TRUE(Holds("kept", DataOf("kept")));
}

TEST_F(StoreTest, PinsThatNoLongerFitAreReportedAndKept) {
  for (const char* name : {"a", "b", "c"}) ASSERT_OK(Upload(name, DataOf(name), /*pin=*/true));
  budget_ = 3 * kUnit;
  EXPECT_THAT(RestartLogging(), HasSubstr("1 pinned weights are kept but are not resident"));
  EXPECT_EQ(Listing(), "a! b! (c!)");
  budget_ = 4 * kUnit;
  ASSERT_OK(Restart());
  EXPECT_EQ(Listing(), "a! b! c!");
}

TEST_F(StoreTest, LoadIsOneCommitAndRepeatingItAtEachStartWritesNothing) {
  budget_ = 4 * kMiB;
  ASSERT_OK(Restart());
  Gguf model;
  for (int i = 0; i < 2000; ++i) model.Tensor(Cat(i), Gguf::kI8, {}, "x");
  const LoadRequest preload{.path = folder_.Write("root/m", model.Bytes()), .pin = true};
  const std::string before = folder_.Read(kJournal);
  ASSERT_OK(Load(preload));
  const std::string journal = folder_.Read(kJournal);
  EXPECT_EQ(std::ranges::count(journal.substr(before.size()), '\n'), 2000 + 1);

  ASSERT_OK(Restart());
  EXPECT_EQ(Load(preload).value().weights.size(), 2000);
  EXPECT_EQ(cache().stats().loads, 2000);
  EXPECT_TRUE(folder_.Read(kJournal) == journal);

  // And the journal does not grow with history.
  ASSERT_OK(weights_->Delete({.prefix = ""}));
  EXPECT_EQ(folder_.Read(kJournal), before);
  ASSERT_OK(Upload("w", "w"));
  ASSERT_OK(Restart());
  EXPECT_EQ(Listing(), "(w)");
}

}  // namespace
}  // namespace ballast::weights_test
