#include "bench/resident.h"

#include <algorithm>
#include <utility>

#include "kernels/common.h"

#ifdef BALLAST_HAS_CUDA
#include "kernels/cuda/packing.h"
#endif

namespace ballast::bench {
namespace {

// Turns the file's bytes in `buffer` into the device's layout, and returns its size.
int64_t Repack([[maybe_unused]] const Device& device, kernels::Matrix matrix,
               [[maybe_unused]] Buffer& buffer) {
  const int64_t file_bytes = ByteSize(matrix.dtype, matrix.rows * matrix.columns);
#ifdef BALLAST_HAS_CUDA
  const auto layout = kernels::cuda::LayoutOf(matrix.dtype, matrix.rows, matrix.columns);
  if (device.on_gpu() && layout.repacked) {
    Buffer packed = device.Allocate(layout.bytes);
    matrix.data = packed.get();
    Check(kernels::cuda::Pack(matrix, 0, file_bytes, buffer.get(), nullptr));
    Check(cudaDeviceSynchronize());
    buffer = std::move(packed);
    return layout.bytes;
  }
#endif
  return file_bytes;
}

}  // namespace

ResidentCopies::ResidentCopies(const Device& device, kernels::Matrix matrix, const uint8_t* file,
                               int64_t count)
    : buffer_(device.Allocate(ByteSize(matrix.dtype, matrix.rows * matrix.columns))) {
  device.Copy(buffer_.get(), file, ByteSize(matrix.dtype, matrix.rows * matrix.columns));
  const int64_t bytes = Repack(device, matrix, buffer_);
  const int64_t pitch = RoundUp(bytes, kernels::kAlignment);
  if (count > 1) {
    Buffer all = device.Allocate(count * pitch);
    device.Copy(all.get(), buffer_.get(), bytes);
    for (int64_t done = 1; done < count; done *= 2) {
      device.Copy(all.get() + done * pitch, all.get(), std::min(done, count - done) * pitch);
    }
    buffer_ = std::move(all);
  }
  for (int64_t i = 0; i < count; ++i) {
    matrix.data = buffer_.get() + i * pitch;
    matrices_.push_back(matrix);
  }
}

}  // namespace ballast::bench
