#include "engine/backends/cuda_lanes.h"

#include "engine/backends/backend.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/packing.h"

namespace ballast {
namespace {

static_assert(kernels::cuda::kMaxGranuleBytes <= Backend::kMaxPieceBytes);

bool IsRepacked(const kernels::Matrix& weight) {
  return IsWeightFormat(weight.dtype) &&
         kernels::cuda::LayoutOf(weight.dtype, weight.rows, weight.columns).repacked;
}

}  // namespace

cudaError_t CudaLanes::Open() {
  for (Lane& lane : lanes_) {
    BALLAST_CUDA_TRY(cudaStreamCreateWithFlags(lane.stream.out(), cudaStreamNonBlocking));
    BALLAST_CUDA_TRY(cudaMalloc(lane.staging.out(), Backend::kMaxPieceBytes));
  }
  return cudaSuccess;
}

template <class Enqueue>
cudaError_t CudaLanes::OnLane(Enqueue enqueue) {
  Lane& lane = lanes_[next_++ % lanes_.size()];
  const std::scoped_lock lock(lane.mutex);
  const cudaError_t enqueued = enqueue(lane.stream.get(), lane.staging.get());
  const cudaError_t finished = cudaStreamSynchronize(lane.stream.get());
  return finished != cudaSuccess ? finished : enqueued;
}

cudaError_t CudaLanes::Write(const kernels::Matrix& weight, int64_t offset,
                             std::span<const std::byte> piece) {
  return OnLane([&](cudaStream_t stream, void* staging) {
    const bool repacked = IsRepacked(weight);
    void* target = repacked ? staging : static_cast<std::byte*>(weight.data) + offset;
    BALLAST_CUDA_TRY(
        cudaMemcpyAsync(target, piece.data(), piece.size(), cudaMemcpyHostToDevice, stream));
    if (!repacked) return cudaSuccess;
    return kernels::cuda::Pack(weight, offset, std::ssize(piece), staging, stream);
  });
}

cudaError_t CudaLanes::Read(const kernels::Matrix& weight, int64_t offset,
                            std::span<std::byte> piece) {
  return OnLane([&](cudaStream_t stream, void* staging) {
    const void* source = static_cast<const std::byte*>(weight.data) + offset;
    if (IsRepacked(weight)) {
      BALLAST_CUDA_TRY(kernels::cuda::Unpack(weight, offset, std::ssize(piece), staging, stream));
      source = staging;
    }
    return cudaMemcpyAsync(piece.data(), source, piece.size(), cudaMemcpyDeviceToHost, stream);
  });
}

cudaError_t CudaLanes::Copy(std::byte* target, const std::byte* source, int64_t bytes) {
  return OnLane([&](cudaStream_t stream, void* /*staging*/) {
    return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
  });
}

cudaError_t CudaLanes::Poll() const {
  const cudaError_t state = cudaStreamQuery(lanes_.front().stream.get());
  return state == cudaErrorNotReady ? cudaSuccess : state;
}

}  // namespace ballast
