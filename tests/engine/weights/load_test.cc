// Loading by reference to files.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "absl/strings/ascii.h"
#include "tests/engine/weights/weights_fixture.h"

namespace ballast::weights_test {
namespace {

namespace fs = std::filesystem;
using LoadTest = WeightsFixture;

TEST_F(LoadTest, EveryDtypeOfBothFormatsIsHeldAndReadBack) {
  Gguf gguf;
  samples::Safetensors safetensors;
  std::vector<std::pair<std::string, std::string>> expected;
  for (const DTypeInfo& info : kDTypes) {
    const std::string name(info.name);
    const std::string data = RandomBytes(ByteSize(info.dtype, 512), expected.size());
    if (info.gguf_id != kNotInGguf) {
      gguf.Tensor(name, info.gguf_id, {2, 256}, data);
      expected.emplace_back("g/" + name, data);
    }
    if (!IsQuantized(info.dtype)) {
      safetensors.Tensor(name, absl::AsciiStrToUpper(name), "[2,256]", data);
      expected.emplace_back("s/" + name, data);
    }
  }
  ASSERT_OK(Load({folder_.Write("root/g", gguf.Bytes()), "g/"}));
  ASSERT_OK(Load({folder_.Write("root/s", safetensors.Bytes()), "s/"}));
  EXPECT_EQ(expected.size(), 35 + 22);
  for (const auto& [name, data] : expected) EXPECT_TRUE(Holds(name, data));
}

TEST_F(LoadTest, BigEndianTensorsBecomeLittleEndianAgainAfterEviction) {
  const std::string codes = "0123456789abcdef";
  Gguf file(3, /*big_endian=*/true);
  file.Tensor("f", Gguf::kF32, {2}, "1234abcd")
      .Tensor("q", Gguf::kQ4_0, {64}, "AB" + codes + "CD" + codes);
  ASSERT_OK(Load({folder_.Write("root/m", file.Bytes())}));
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(Holds("f", "4321dcba"));
    EXPECT_TRUE(Holds("q", Cat("BA", codes, "DC", codes)));
    ASSERT_OK(weights_->Evict({.prefix = ""}));
  }
}

TEST_F(LoadTest, FilterPrefixDevicesAndPinApply) {
  const std::string path = WriteModel("m", {"blk.0.q", "blk.1.q", "blk.1.k", "out"});
  EXPECT_TRUE(FailsWith(Load({path, "", {"out", "blk.2.*"}}), StatusCode::kNotFound, "'blk.2.*'"));
  EXPECT_TRUE(
      FailsWith(Load({path, std::string(1020, 'p')}), StatusCode::kInvalidArgument, "1027"));
  ASSERT_OK(Load({path, "m/", {"blk.?.q", "blk.0.q"}, {"cpu:0", "cpu:1"}, /*pin=*/true}));
  EXPECT_EQ(Listing(), "m/blk.0.q! m/blk.0.q!@cpu:1 m/blk.1.q! m/blk.1.q!@cpu:1");
  EXPECT_TRUE(Holds("m/blk.1.q", DataOf("blk.1.q"), "cpu:1"));
  EXPECT_EQ(Get("m/blk.1.q").path, path);
}

TEST_F(LoadTest, ValidatingLoadsNothing) {
  ASSERT_OK_AND_ASSIGN(const LoadResult result,
                       Load({.path = WriteModel("m", {"a", "b"}), .validate_only = true}));
  EXPECT_EQ(result.weights.size(), 2);
  EXPECT_EQ(result.total_bytes, 2 * kUnit);
  EXPECT_EQ(result.documents.at(0).name, "metadata");
  EXPECT_EQ(Listing(), "");
}

TEST_F(LoadTest, UnknownTypeIsReportedAndBlocksOnlyALoadThatNamesIt) {
  folder_.Write("root/m",
                Gguf().Tensor("x", 202, {3}, "???").Tensor("a", Gguf::kI8, {}, "a").Bytes());
  EXPECT_TRUE(FailsWith(Load({"m", "", {"a", "x"}}), StatusCode::kInvalidArgument, "202"));
  EXPECT_EQ(Listing(), "");
  ASSERT_OK_AND_ASSIGN(const LoadResult result, Load({"m", "", {"*"}}));
  ASSERT_EQ(result.skipped.size(), 1);
  EXPECT_EQ(result.skipped[0].name, "x");
  EXPECT_EQ(Listing(), "a");
}

TEST_F(LoadTest, FirstShardLoadsAllAndAMissingShardLeavesNothing) {
  const std::string first = folder_.Write(
      "root/m-00001-of-00002.gguf", Gguf().Split(0, 2, 2).Tensor("a", Gguf::kI8, {}, "a").Bytes());
  EXPECT_TRUE(FailsWith(Load({first}), StatusCode::kNotFound, "m-00002-of-00002.gguf"));
  EXPECT_EQ(weight_bytes(), 0);
  folder_.Write("root/m-00002-of-00002.gguf",
                Gguf().Split(1, 2, 2).Tensor("b", Gguf::kI8, {}, "b").Bytes());
  ASSERT_OK(Load({first}));
  EXPECT_EQ(Listing(), "a b");
  EXPECT_TRUE(Holds("b", "b"));
}

TEST_F(LoadTest, FailedOrCancelledLoadLeavesNothing) {
  const std::string path = WriteModel("m", {"a", "b", "c"});
  int writes = 0;
  backend().before_write = [&] {
    return ++writes == 3 ? absl::InternalError("") : absl::OkStatus();
  };
  EXPECT_TRUE(FailsWith(Load({path}), StatusCode::kInternal));
  EXPECT_TRUE(FailsWith(weights_->Load({path}, {.cancelled = [&] { return writes == 4; }}),
                        StatusCode::kCancelled));
  EXPECT_EQ(writes, 4);
  EXPECT_EQ(Listing(), "");
  EXPECT_EQ(weight_bytes(), 0);
}

TEST_F(LoadTest, FileRewrittenDuringALoadIsAnError) {
  const std::string path = WriteModel("m", {"a", "b"});
  backend().before_write = [&] {
    WriteModel("m", {"b", "a"});
    return absl::OkStatus();
  };
  EXPECT_TRUE(FailsWith(Load({path}), Reason::kSourceChanged));
  EXPECT_EQ(Listing(), "");
}

TEST_F(LoadTest, LargeLoadIsParallelWithinASmallHostLimitAndReportsOnTheCallingThread) {
  budget_ = 32 * kMiB;
  host_limit_ = kMiB;
  ASSERT_OK(Restart());
  const std::string data = RandomBytes(int64_t{18} * 1'000'001, 1);
  folder_.Write("root/m", Gguf().Tensor("w", Gguf::kQ4_0, {1'000'001, 32}, data).Bytes());

  // The first write waits for one on another thread.
  std::atomic<int> writes = 0;
  backend().before_write = [&] {
    for (++writes; writes < 2;) std::this_thread::yield();
    EXPECT_LE(host_pool_->bytes_in_use(), host_limit_ / 4);
    return absl::OkStatus();
  };
  std::vector<int64_t> reports;
  const std::thread::id caller = std::this_thread::get_id();
  ASSERT_OK(weights_->Load({"m"}, {}, [&](int64_t loaded, int64_t total) {
    EXPECT_TRUE(std::this_thread::get_id() == caller && total == std::ssize(data));
    reports.push_back(loaded);
  }));
  backend().before_write = nullptr;
  EXPECT_TRUE(std::ranges::is_sorted(reports));
  EXPECT_EQ(reports.front(), 0);
  EXPECT_EQ(reports.back(), std::ssize(data));
  ASSERT_OK(weights_->Evict({{"w"}}));
  EXPECT_TRUE(Holds("w", data));
}

TEST_F(LoadTest, UnchangedFileIsLoadedOnceHoweverManyAsk) {
  const std::string path = WriteModel("m", {"a", "b"});
  std::vector<std::jthread> clients;
  for (int i = 0; i < 8; ++i) clients.emplace_back([&] { EXPECT_OK(Load({path})); });
  clients.clear();
  const uint64_t generation = Get("a").generation;
  ASSERT_OK(Load({.path = "./m", .pin = true}));
  EXPECT_EQ(cache().stats().loads, 2);
  EXPECT_EQ(Get("a").generation, generation);
  EXPECT_EQ(Listing(), "a! b!");
}

TEST_F(LoadTest, ModelLargerThanTheBudgetStartsPartlyEvictedUnlessPinned) {
  const Names names = {"a", "b", "c", "d", "e"};
  const std::string path = WriteModel("m", names);
  EXPECT_TRUE(FailsWith(Load({.path = path, .pin = true}), Reason::kOverBudget, "81920 bytes"));
  EXPECT_EQ(Listing(), "");
  ASSERT_OK(Load({path}));
  EXPECT_EQ(Listing(), "a b c (d) (e)");
  for (const std::string& name : names) EXPECT_TRUE(Holds(name, DataOf(name)));
}

TEST_F(LoadTest, TensorThatCanNeverFitRefusesTheLoadAndEvictsNothing) {
  ASSERT_OK(LoadEach({"a"}));
  folder_.Write("root/m",
                Gguf().Tensor("w", Gguf::kI8, {4 * kUnit}, RandomBytes(4 * kUnit, 1)).Bytes());
  EXPECT_TRUE(FailsWith(Load({"m"}), Reason::kOverBudget));
  EXPECT_EQ(Listing(), "a");
}

// Files that other programs wrote.
class RealFilesTest : public WeightsFixture {
 protected:
  void SetUp() override {
    const char* folder = std::getenv("BALLAST_TEST_FILES");
    options_.roots = {folder ? folder : BALLAST_DEFAULT_TEST_FILES};
    if (!fs::exists(options_.roots[0])) GTEST_SKIP() << options_.roots[0] << " does not exist";
    budget_ = 64 * kMiB;
    ASSERT_OK(Restart());
  }

  // Returns how many tensors each has.
  int ExpectSameTensors(const std::string& path, const std::string& other) {
    const LoadResult result = Load({path}).value();
    EXPECT_EQ(Load({other, "other/"}).value().weights.size(), result.weights.size());
    for (const WeightInfo& weight : result.weights) {
      EXPECT_TRUE(Holds("other/" + weight.name, Read(weight.name).value()));
    }
    return static_cast<int>(result.weights.size());
  }

  std::vector<float> Decode(const std::string& name) {
    const std::string bytes = Read(name, "", /*decode=*/true).value();
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
};

TEST_F(RealFilesTest, EveryFileLoadsWhole) {
  for (const auto& entry : fs::recursive_directory_iterator(options_.roots[0])) {
    const fs::path& path = entry.path();
    if (path.extension() == ".tsv") continue;
    const absl::StatusOr<LoadResult> result = Load({.path = fs::absolute(path), .replace = true});
    ASSERT_OK(result);
    EXPECT_TRUE(result->skipped.empty()) << path;
  }
}

TEST_F(RealFilesTest, OneModelInTwoFormsHasTheSameTensors) {
  EXPECT_EQ(
      ExpectSameTensors("ferrox_real_test.gguf", "ferrox_real_test_split-00002-of-00003.gguf"), 21);
  ASSERT_OK(weights_->Delete({.prefix = ""}));
  EXPECT_EQ(ExpectSameTensors("test-le-v3.gguf", "test-be-v3.gguf"), 3);
  EXPECT_EQ(ExpectSameTensors("sharded", "dtypes-with-metadata.safetensors"), 36);
}

TEST_F(RealFilesTest, EveryFormatDecodesWithinOneUlpOfItsReference) {
  ASSERT_OK_AND_ASSIGN(const LoadResult result, Load({"block-formats.gguf"}));
  int formats = 0;
  for (const WeightInfo& weight : result.weights) {
    if (weight.name.ends_with(".expected")) continue;
    ++formats;
    EXPECT_TRUE(
        std::ranges::equal(Decode(weight.name), Decode(weight.name + ".expected"),
                           [](float got, float want) { return std::nextafter(got, want) == want; }))
        << weight.name;
  }
  EXPECT_EQ(formats, 29);
}

}  // namespace
}  // namespace ballast::weights_test
