#include "tests/kernels/weight_fixture.h"

#include <utility>

#include "kernels/common.h"
#include "kernels/formats/random_weights.h"

#ifdef BALLAST_HAS_CUDA
#include "kernels/cuda/packing.h"
#endif

namespace ballast::kernels {

std::vector<DType> WeightFormats() {
  std::vector<DType> formats;
  for (const DTypeInfo& info : kDTypes) {
    if (IsWeightFormat(info.dtype)) formats.push_back(info.dtype);
  }
  return formats;
}

std::string Weights::Name() const {
  return std::string(Info(matrix.dtype).name) + " [" + std::to_string(matrix.rows) + ", " +
         std::to_string(matrix.columns) + "]";
}

Weights WeightTest::Store(DType dtype, int64_t rows, int64_t columns, std::vector<uint8_t> file) {
  uint8_t* uploaded = Upload(file);
  Weights weights = {{uploaded, dtype, rows, columns}, std::move(file)};
  weights.values.resize(rows * columns);
  cpu::Decode(dtype, weights.file.data(), rows * columns, weights.values.data());
#ifdef BALLAST_HAS_CUDA
  if (const auto layout = cuda::LayoutOf(dtype, rows, columns); OnGpu() && layout.repacked) {
    weights.matrix.data = Allocate(layout.bytes);
    const int64_t bytes = std::ssize(weights.file);
    const int64_t cut = bytes / 2 / layout.granule * layout.granule;
    EXPECT_EQ(cuda::Pack(weights.matrix, cut, bytes - cut, uploaded + cut, nullptr), cudaSuccess);
    EXPECT_EQ(cuda::Pack(weights.matrix, 0, cut, uploaded, nullptr), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }
#endif
  return weights;
}

Weights WeightTest::RandomWeights(DType dtype, int64_t rows, int64_t columns, float peak) {
  columns = RoundUp(columns, Info(dtype).block_values);
  return Store(dtype, rows, columns, formats::RandomWeights(dtype, rows * columns, random_, peak));
}

bool WeightTest::IsGpuWithFreeBytes([[maybe_unused]] int64_t bytes) const {
#ifdef BALLAST_HAS_CUDA
  size_t free = 0;
  size_t total = 0;
  return OnGpu() && cudaMemGetInfo(&free, &total) == cudaSuccess &&
         std::cmp_greater_equal(free, bytes);
#else
  return false;
#endif
}

}  // namespace ballast::kernels
