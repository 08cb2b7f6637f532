#include "tests/engine/weights/weights_fixture.h"

#include "engine/io/file.h"

namespace ballast::weights_test {

absl::StatusOr<std::byte*> StrictBackend::Allocate(int64_t bytes) {
  if (out_of_memory) return Error(Reason::kOverBudget, info().name, "the device is out of memory");
  return CpuBackend::Allocate(bytes);
}

Backend::WeightLayout StrictBackend::LayoutOf(const TensorType& type) const {
  return {type.bytes(), int64_t{granule_blocks_} * Info(type.dtype()).block_bytes};
}

absl::Status StrictBackend::WriteWeight(const kernels::Matrix& weight, int64_t offset,
                                        std::span<const std::byte> piece) {
  CheckPiece(weight, offset, std::ssize(piece));
  if (before_write) BALLAST_RETURN_IF_ERROR(before_write());
  return CpuBackend::WriteWeight(weight, offset, piece);
}

absl::Status StrictBackend::ReadWeight(const kernels::Matrix& weight, int64_t offset,
                                       std::span<std::byte> piece) {
  CheckPiece(weight, offset, std::ssize(piece));
  return CpuBackend::ReadWeight(weight, offset, piece);
}

void StrictBackend::CheckPiece(const kernels::Matrix& weight, int64_t offset, int64_t bytes) const {
  const auto [size, granule] =
      LayoutOf(TensorType::Make(weight.dtype, {weight.rows, weight.columns}).value());
  const int64_t end = offset + bytes;
  EXPECT_TRUE(bytes > 0 && bytes <= kMaxPieceBytes && offset % granule == 0 &&
              (end == size || (end < size && end % granule == 0)))
      << bytes << " bytes at " << offset << " of " << size << ", with a granule of " << granule;
}

void WeightsFixture::SetUp() {
  std::filesystem::create_directory(folder_ / "root");
  options_.roots = {folder_ / "root"};
  ASSERT_OK(Restart());
}

absl::Status WeightsFixture::Restart() {
  Stop();
  std::vector<WeightCache*> caches;
  for (int i = 0; i < devices_; ++i) {
    StrictBackend& device = backends_.emplace_back(Cat("cpu:", i), budget_, 7 + 4 * i);
    if (i == 0) host_pool_ = std::make_unique<HostPool>(device, host_limit_);
    caches.push_back(
        &caches_.emplace_back(device, memories_.emplace_back(device), *host_pool_, options_));
  }
  BALLAST_ASSIGN_OR_RETURN(weights_, Weights::Create(caches, options_));
  return absl::OkStatus();
}

void WeightsFixture::Stop() {
  weights_.reset();
  caches_.clear();
  for (StrictBackend& device : backends_) EXPECT_EQ(device.pool_usage().used_bytes, 0);
  EXPECT_EQ(host_pool_ ? host_pool_->bytes_in_use() : 0, 0);
  host_pool_.reset();
  memories_.clear();
  backends_.clear();
}

std::string WeightsFixture::DataOf(const std::string& name) {
  return RandomBytes(kUnit, std::hash<std::string>()(name));
}

std::string WeightsFixture::WriteModel(const std::string& file, const Names& names) const {
  Gguf model;
  for (const std::string& name : names) model.Tensor(name, Gguf::kI8, {kUnit}, DataOf(name));
  folder_.Write("root/" + file, model.Bytes());
  return file;
}

absl::StatusOr<std::vector<WeightInfo>> WeightsFixture::Upload(const UploadHeader& header,
                                                               std::string_view data) {
  BALLAST_ASSIGN_OR_RETURN(const std::unique_ptr<WeightUpload> upload,
                           weights_->Upload(header, {}));
  for (size_t step = 1; !data.empty(); step = 3 * step + 1) {
    BALLAST_RETURN_IF_ERROR(upload->Append(BytesOf(data.substr(0, step))));
    data.remove_prefix(std::min(step, data.size()));
  }
  return upload->Commit({});
}

absl::Status WeightsFixture::Upload(const std::string& name, std::string_view data, bool pin) {
  return Upload({.name = name, .type = Bytes(std::ssize(data)), .pin = pin}, data).status();
}

absl::Status WeightsFixture::LoadEach(const Names& names) {
  for (const std::string& name : names) WriteModel(name, {name});
  for (const std::string& name : names) BALLAST_RETURN_IF_ERROR(Load({name}).status());
  return absl::OkStatus();
}

absl::StatusOr<std::string> WeightsFixture::Read(const std::string& name, const std::string& device,
                                                 bool decode) {
  BALLAST_ASSIGN_OR_RETURN(const auto reader, weights_->Read(name, device, decode));
  std::string data;
  while (true) {
    BALLAST_ASSIGN_OR_RETURN(const std::span<const std::byte> piece, reader->Next({}));
    if (piece.empty()) break;
    EXPECT_LE(piece.size(), WeightReader::kMaxPieceBytes);
    data.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  }
  EXPECT_EQ(data.size(), reader->type().bytes());
  return data;
}

std::string_view WeightsFixture::DataIn(const WeightLease& lease) {
  return {static_cast<const char*>(lease.matrix().data), static_cast<size_t>(lease.type().bytes())};
}

::testing::AssertionResult WeightsFixture::Holds(const std::string& name, const std::string& data,
                                                 const std::string& device) {
  const absl::StatusOr<std::string> read = Read(name, device);
  if (!read.ok()) return ::testing::AssertionFailure() << read.status();
  return ::testing::AssertionResult(*read == data) << "comparing " << name;
}

std::string WeightsFixture::Listing() const {
  const WeightPage page = weights_->List("", "", 0, "").value();
  std::string text;
  for (const WeightInfo& weight : page.weights) {
    const std::string name = Cat(weight.name, weight.pinned ? "!" : "",
                                 weight.device == "cpu:0" ? "" : Cat("@", weight.device));
    text += Cat(text.empty() ? "" : " ", weight.resident ? name : Cat("(", name, ")"));
  }
  return text;
}

}  // namespace ballast::weights_test
