// Uploading, listing, reading back and deleting.
#include "engine/io/file.h"
#include "tests/engine/weights/weights_fixture.h"

namespace ballast::weights_test {
namespace {

using UploadTest = WeightsFixture;

// printf 'i8[3]\nabc' | sha256sum
constexpr const char* kAbcSha256 =
    "522b18fa67bca31aabd26b556b84a73224c568002eaee0e3b94dacfe6c921fc1";

TEST_F(UploadTest, EveryDtypeIsHeldAndReadBack) {
  for (const DTypeInfo& info : kDTypes) {
    const TensorType type = Type(info.dtype, {2, 3, 256});
    const std::string data = RandomBytes(type.bytes(), info.block_bytes);
    ASSERT_OK(Upload({"w", type}, data));
    EXPECT_EQ(Get("w").type, type);
    EXPECT_TRUE(Holds("w", data)) << info.name;
  }
}

TEST_F(UploadTest, LargeWeightReachesEachDeviceInItsOwnPieces) {
  budget_ = 16 * kMiB;
  ASSERT_OK(Restart());
  const TensorType type = Type(DType::kQ4_K, {4001, 4096});
  const std::string data = RandomBytes(type.bytes(), 1);
  ASSERT_OK(Upload({"w", type, {"cpu:1", "cpu:0", "cpu:1"}}, data));
  EXPECT_EQ(Listing(), "w w@cpu:1");
  EXPECT_TRUE(Holds("w", data, "cpu:0"));
  EXPECT_TRUE(Holds("w", data, "cpu:1"));
  EXPECT_EQ(cache().stats().bytes_to_device, type.bytes());
  EXPECT_EQ(cache().stats().bytes_from_device, type.bytes());
}

TEST_F(UploadTest, EmptyAndScalarWeightsWork) {
  ASSERT_OK(Upload({"empty", Type(DType::kQ4_0, {0, 32})}, ""));
  ASSERT_OK(Upload({"scalar", TensorType()}, "1234"));
  EXPECT_TRUE(Holds("empty", ""));
  EXPECT_EQ(Read("empty", "", /*decode=*/true).value(), "");
  EXPECT_TRUE(Holds("scalar", "1234"));
}

TEST_F(UploadTest, ReadDecodesToF32) {
  budget_ = kMiB;
  ASSERT_OK(Restart());
  constexpr int kBlocks = 20000;  // More than two pieces, decoded.
  std::string data;
  std::vector<float> expected;
  for (int block = 0; block < kBlocks; ++block) {
    const int code = block % 13;  // With a scale of 1.
    data += std::string("\x00\x3c", 2) + std::string(16, static_cast<char>(code * 0x11));
    expected.insert(expected.end(), 32, static_cast<float>(code - 8));
  }
  ASSERT_OK(Upload({"w", Type(DType::kQ4_0, {kBlocks, 32})}, data));
  ASSERT_OK_AND_ASSIGN(const std::string decoded, Read("w", "", /*decode=*/true));
  EXPECT_TRUE(std::ranges::equal(BytesOf(decoded), std::as_bytes(std::span(expected))));

  ASSERT_OK(Upload("integers", "abc"));
  EXPECT_TRUE(
      FailsWith(Read("integers", "", /*decode=*/true), StatusCode::kInvalidArgument, "i8[3]"));
}

TEST_F(UploadTest, WeightIsVisibleOnlyOnceWhole) {
  const UploadHeader header{"w", Type(DType::kQ4_0, {2, 32})};
  EXPECT_TRUE(FailsWith(Upload(header, std::string(18, 'x')), StatusCode::kInvalidArgument,
                        "takes 36 bytes, and 18 were sent"));
  EXPECT_TRUE(FailsWith(Upload(header, std::string(37, 'x')), StatusCode::kInvalidArgument, "37"));
  EXPECT_EQ(weight_bytes(), 0);

  ASSERT_OK_AND_ASSIGN(const auto upload, weights_->Upload(header, {}));
  ASSERT_OK(upload->Append(BytesOf(std::string(36, 'x'))));
  EXPECT_TRUE(FailsWith(Lease({"w"}), Reason::kWeightNotFound));
  ASSERT_OK(upload->Commit({}));
  EXPECT_EQ(Listing(), "w");
}

TEST_F(UploadTest, DroppedUploadsLeakNothingAndAFullDeviceGoesOn) {
  budget_ = 64 * kMiB;
  ASSERT_OK(Restart());
  const std::string half(256 * kKiB, 'x');
  for (int i = 0; i < 100; ++i) {
    ASSERT_OK_AND_ASSIGN(const auto upload, weights_->Upload({"w", Bytes(512 * kKiB)}, {}));
    ASSERT_OK(upload->Append(BytesOf(half)));
  }
  EXPECT_EQ(weight_bytes(), 0);
  EXPECT_EQ(host_pool_->bytes_in_use(), 0);

  ASSERT_OK(Upload("pinned", std::string(48 * kMiB, 'x'), /*pin=*/true));
  EXPECT_TRUE(FailsWith(weights_->Upload({"more", Bytes(32 * kMiB)}, {}), Reason::kOverBudget,
                        "no room for 32.0 MiB (33554432 bytes)"));
  ASSERT_OK(Upload("small", "abc"));
  EXPECT_EQ(Listing(), "pinned! small");
}

TEST_F(UploadTest, DeviceFaultFailsOneUploadAndKeepsTheOldWeight) {
  ASSERT_OK(Upload("w", "old"));
  const int64_t before = weight_bytes();
  backend().out_of_memory = true;
  EXPECT_TRUE(FailsWith(Upload("w", "new"), Reason::kOverBudget, "out of memory"));
  backend().out_of_memory = false;
  backend().before_write = [] { return absl::InternalError("the copy failed"); };
  EXPECT_TRUE(FailsWith(Upload("w", "new"), StatusCode::kInternal, "the copy failed"));
  backend().before_write = nullptr;
  EXPECT_EQ(weight_bytes(), before);
  EXPECT_TRUE(Holds("w", "old"));
  EXPECT_OK(Upload("w", "new"));
}

TEST_F(UploadTest, BadHeadersAreRefused) {
  for (const UploadHeader& header : std::vector<UploadHeader>{{""},
                                                              {std::string(1025, 'n')},
                                                              {"\xff"},
                                                              {.name = "w", .devices = {"cuda:9"}},
                                                              {.name = "w", .sha256 = "ABC"},
                                                              {.name = "w", .reuse = true}}) {
    EXPECT_TRUE(FailsWith(Upload(header, "1234"), StatusCode::kInvalidArgument)) << header.name;
  }
  EXPECT_TRUE(FailsWith(Read("a\n\x1b[2J"), Reason::kWeightNotFound, R"('a\n\x1b[2J')"));
}

TEST_F(UploadTest, NumberOfWeightsIsBounded) {
  options_.max_weights = 1;
  ASSERT_OK(Restart());
  ASSERT_OK_AND_ASSIGN(const auto late, weights_->Upload({"late", Bytes(0)}, {}));
  ASSERT_OK(Upload("a", ""));
  EXPECT_OK(Upload("a", "replaced"));
  EXPECT_TRUE(FailsWith(Upload("b", ""), StatusCode::kResourceExhausted, "the most is 1"));
  EXPECT_TRUE(FailsWith(late->Commit({}), StatusCode::kResourceExhausted));
}

TEST_F(UploadTest, ReplacementGoesWhereTheWeightIsAndKeepsItsPin) {
  ASSERT_OK(Upload({"w", Bytes(3), {"cpu:1"}, /*pin=*/true}, "old"));
  const uint64_t generation = Get("w").generation;
  ASSERT_OK(Upload("w", "newer"));
  EXPECT_EQ(Listing(), "w!@cpu:1");
  EXPECT_GT(Get("w").generation, generation);
  EXPECT_TRUE(Holds("w", "newer"));
  EXPECT_EQ(memories_[1].usage().weight_bytes, Get("w").resident_bytes);
}

TEST_F(UploadTest, StatedChecksumIsChecked) {
  const UploadHeader header{.name = "w", .type = Bytes(3), .sha256 = kAbcSha256};
  EXPECT_TRUE(FailsWith(Upload(header, "abd"), StatusCode::kDataLoss, kAbcSha256));
  EXPECT_EQ(Listing(), "");
  ASSERT_OK(Upload(header, "abc"));
  EXPECT_EQ(Get("w").sha256, kAbcSha256);
}

TEST_F(UploadTest, ChecksumSavesSendingAWeightThatTheServerHas) {
  UploadHeader reuse{.name = "w", .type = Bytes(3), .sha256 = kAbcSha256, .reuse = true};
  EXPECT_TRUE(FailsWith(Upload(reuse, ""), Reason::kWeightNotFound));
  ASSERT_OK(Upload({.name = "w", .type = Bytes(3), .sha256 = kAbcSha256}, "abc"));
  EXPECT_TRUE(FailsWith(Upload(reuse, "abc"), StatusCode::kInvalidArgument));

  const uint64_t generation = Get("w").generation;
  reuse.pin = true;
  EXPECT_EQ(Upload(reuse, "").value().at(0).generation, generation);

  reuse.name = "copy";
  reuse.devices = {"cpu:1"};
  ASSERT_OK(Upload(reuse, ""));
  EXPECT_EQ(Listing(), "copy!@cpu:1 w!");
  EXPECT_TRUE(Holds("copy", "abc"));

  reuse.type = Type(DType::kU8, {3});
  EXPECT_TRUE(FailsWith(Upload(reuse, ""), Reason::kWeightNotFound));
}

TEST_F(UploadTest, ReaderHoldsNoLeaseAndFailsIfItsWeightIsReplaced) {
  host_limit_ = 64 * kKiB;  // So that pieces are small.
  ASSERT_OK(Restart());
  ASSERT_OK(LoadEach({"w"}));
  ASSERT_OK_AND_ASSIGN(const auto reader, weights_->Read("w", "", false));
  ASSERT_OK(reader->Next({}));
  ASSERT_OK(weights_->Evict({{"w"}}));
  ASSERT_OK(reader->Next({}));
  ASSERT_OK(Upload("w", "other"));
  EXPECT_TRUE(FailsWith(reader->Next({}), StatusCode::kAborted, "replaced"));
}

TEST_F(UploadTest, PagesCoverEveryWeightOnceByNameThenDevice) {
  for (const char* name : {"m/c", "m/a", "n", "l", "m/b"}) {
    ASSERT_OK(Upload({name, Bytes(0), {"cpu:0", "cpu:1"}}, ""));
  }
  for (const int size : {1, 2, 3, 6, 7}) {
    std::string seen;
    WeightPage page;
    do {
      ASSERT_OK_AND_ASSIGN(page, weights_->List("m/", "", size, page.next_page_token));
      ASSERT_TRUE(!page.weights.empty() && std::ssize(page.weights) <= size);
      for (const WeightInfo& weight : page.weights) seen += weight.name + weight.device.back();
    } while (!page.next_page_token.empty());
    EXPECT_EQ(seen, "m/a0m/a1m/b0m/b1m/c0m/c1");
  }
  EXPECT_EQ(weights_->List("", "cpu:1", 0, "").value().weights.size(), 5);
  EXPECT_TRUE(FailsWith(weights_->List("", "", 0, "!"), StatusCode::kInvalidArgument));
  EXPECT_TRUE(FailsWith(weights_->List("", "", -1, ""), StatusCode::kInvalidArgument));
}

TEST_F(UploadTest, DeleteTakesAllThatItNamesOrNothing) {
  for (const char* name : {"a", "m/a", "m/b"}) {
    ASSERT_OK(Upload({name, Bytes(1), {"cpu:0", "cpu:1"}}, "x"));
  }
  EXPECT_TRUE(FailsWith(weights_->Delete({{"a", "absent"}}), Reason::kWeightNotFound, "absent"));
  EXPECT_TRUE(FailsWith(weights_->Delete({}), StatusCode::kInvalidArgument));
  EXPECT_EQ(weights_->Delete({{"m/a", "m/a"}, "m/", "cpu:1"}).value(), 2);
  EXPECT_EQ(Listing(), "a a@cpu:1 m/a m/b");
  EXPECT_EQ(weights_->Delete({.prefix = ""}).value(), 4);
  EXPECT_EQ(weight_bytes(), 0);
}

}  // namespace
}  // namespace ballast::weights_test
