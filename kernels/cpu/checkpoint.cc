#include "kernels/formats/checkpoint.h"

#include "kernels/formats/formats.h"

namespace ballast::kernels::formats {

std::optional<DType> CheckpointFormat(CodeType codes, int64_t group, DType scale_dtype) {
  if (group <= 0 || group % kGroupSize != 0) return std::nullopt;
  const bool wide = group % kBlockValues<INT4_G128> == 0;
  if (codes == CodeType::kFp8) return wide ? DType::kFP8_G128 : DType::kFP8_G32;
  if (codes == CodeType::kInt8) return wide ? DType::kINT8_G128 : DType::kINT8_G32;
  if (wide) return DType::kINT4_G128;
  return scale_dtype == DType::kF32 ? DType::kINT4_G32F : DType::kINT4_G32;
}

void EncodeRow(DType dtype, std::span<const uint8_t> codes, std::span<const float> scales,
               std::span<const uint8_t> zeros, int64_t group, void* blocks) {
  using Scaled = List<FP8_G32, FP8_G128, INT8_G32, INT8_G128, INT4_G32, INT4_G32F, INT4_G128>;
  WithFormat(Scaled{}, dtype, [&]<class F>(F) {
    auto* block = static_cast<typename F::Block*>(blocks);
    for (int64_t first = 0; first < std::ssize(codes); first += kBlockValues<F>) {
      const int64_t index = first / group;
      *block++ = F::Encode(&codes[first], scales[index], zeros.empty() ? 0 : zeros[index]);
    }
  });
}

}  // namespace ballast::kernels::formats
