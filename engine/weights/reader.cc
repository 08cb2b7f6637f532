#include "engine/weights/reader.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/cpu.h"

namespace ballast {
namespace {

class Reader : public WeightReader {
 public:
  Reader(WeightCache& cache, WeightInfo weight, TensorType type, HostBuffer buffer)
      : cache_(cache),
        weight_(std::move(weight)),
        type_(std::move(type)),
        buffer_(std::move(buffer)) {}

  const TensorType& type() const override { return type_; }

  absl::StatusOr<std::span<const std::byte>> Next(const Caller& caller) override {
    if (unsent_.empty() && fetched_ < weight_.type.bytes()) BALLAST_RETURN_IF_ERROR(Fetch(caller));
    if (type_ == weight_.type) return Take(kMaxPieceBytes);

    const DTypeInfo& info = Info(weight_.type.dtype());
    constexpr int64_t kMaxValues = kMaxPieceBytes / sizeof(float);
    const std::span<const std::byte> blocks = Take(ByteSize(info.dtype, kMaxValues));
    values_.resize(blocks.size() / info.block_bytes * info.block_values);
    if (!blocks.empty()) {
      kernels::cpu::Decode(info.dtype, blocks.data(), std::ssize(values_), values_.data());
    }
    return std::as_bytes(std::span(values_));
  }

 private:
  absl::Status Fetch(const Caller& caller) {
    BALLAST_RETURN_IF_ERROR(caller.Check());
    const absl::StatusOr<std::vector<WeightLease>> leases =
        cache_.Lease({&weight_.name, 1}, caller);
    if (leases.ok() ? leases->front().generation() != weight_.generation
                    : ReasonOf(leases.status()) == Reason::kWeightNotFound) {
      return absl::AbortedError(
          Cat("weight ", Quote(weight_.name), " was replaced or deleted while it was being read"));
    }
    BALLAST_RETURN_IF_ERROR(leases.status());
    const std::span<std::byte> piece =
        buffer_.span().first(std::min(buffer_.size(), weight_.type.bytes() - fetched_));
    BALLAST_RETURN_IF_ERROR(cache_.transfer().Read(leases->front().matrix(), fetched_, piece));
    fetched_ += std::ssize(piece);
    unsent_ = piece;
    return absl::OkStatus();
  }

  std::span<const std::byte> Take(size_t most) {
    const std::span<const std::byte> taken = unsent_.first(std::min(most, unsent_.size()));
    unsent_ = unsent_.subspan(taken.size());
    return taken;
  }

  WeightCache& cache_;
  const WeightInfo weight_;
  const TensorType type_;
  HostBuffer buffer_;
  int64_t fetched_ = 0;
  std::span<const std::byte> unsent_;  // Of `buffer_`.
  std::vector<float> values_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WeightReader>> OpenReader(WeightCache& cache, WeightInfo weight,
                                                         bool decode) {
  if (decode && !IsWeightFormat(weight.type.dtype())) {
    return InvalidArgument("weight ", Quote(weight.name), " is ", weight.type.ToString(),
                           ", and only f32, f16, bf16 and quantized types can be decoded");
  }
  BALLAST_ASSIGN_OR_RETURN(
      TensorType type,
      TensorType::Make(decode ? DType::kF32 : weight.type.dtype(), weight.type.shape()));
  BALLAST_ASSIGN_OR_RETURN(HostBuffer buffer, cache.transfer().AcquirePiece(weight.type));
  return std::make_unique<Reader>(cache, std::move(weight), std::move(type), std::move(buffer));
}

}  // namespace ballast
