#include "engine/backends/cuda_lanes.h"

#include <algorithm>
#include <cstring>

#include "engine/backends/backend.h"
#include "kernels/cuda/context.h"
#include "kernels/cuda/packing.h"

namespace ballast {
namespace {

static_assert(kernels::cuda::kMaxGranuleBytes <= Backend::kMaxPieceBytes);

// The driver copies pageable memory for one thread at a time, so each lane does that for itself. In
// pieces this small, it stays in the host's cache, and a batch's own copies do not wait long.
constexpr int64_t kPinnedBytes = int64_t{1} << 20;

cudaError_t IsPageable(const void* address, bool& pageable) {
  cudaPointerAttributes attributes = {};
  BALLAST_CUDA_TRY(cudaPointerGetAttributes(&attributes, address));
  pageable = attributes.type == cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

bool IsRepacked(const kernels::Matrix& weight) {
  return IsWeightFormat(weight.dtype) &&
         kernels::cuda::LayoutOf(weight.dtype, weight.rows, weight.columns).repacked;
}

}  // namespace

cudaError_t CudaLanes::Open() {
  for (Lane& lane : lanes_) {
    BALLAST_CUDA_TRY(cudaStreamCreateWithFlags(lane.stream.out(), cudaStreamNonBlocking));
    BALLAST_CUDA_TRY(cudaMalloc(lane.staging.out(), Backend::kMaxPieceBytes));
    BALLAST_CUDA_TRY(cudaMallocHost(lane.pinned.out(), kPinnedBytes));
  }
  return cudaSuccess;
}

template <class Enqueue>
cudaError_t CudaLanes::OnLane(Enqueue enqueue) {
  Lane& lane = lanes_[next_++ % lanes_.size()];
  const std::scoped_lock lock(lane.mutex);
  const cudaError_t enqueued = enqueue(lane.stream.get(), lane);
  const cudaError_t finished = cudaStreamSynchronize(lane.stream.get());
  return finished != cudaSuccess ? finished : enqueued;
}

cudaError_t CudaLanes::Write(const kernels::Matrix& weight, int64_t offset,
                             std::span<const std::byte> piece) {
  return OnLane([&](cudaStream_t stream, const Lane& lane) {
    void* staging = lane.staging.get();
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
  return OnLane([&](cudaStream_t stream, const Lane& lane) {
    void* staging = lane.staging.get();
    const void* source = static_cast<const std::byte*>(weight.data) + offset;
    if (IsRepacked(weight)) {
      BALLAST_CUDA_TRY(kernels::cuda::Unpack(weight, offset, std::ssize(piece), staging, stream));
      source = staging;
    }
    return cudaMemcpyAsync(piece.data(), source, piece.size(), cudaMemcpyDeviceToHost, stream);
  });
}

cudaError_t CudaLanes::Copy(std::byte* target, const std::byte* source, int64_t bytes) {
  bool to_pageable = false;
  bool from_pageable = false;
  BALLAST_CUDA_TRY(IsPageable(target, to_pageable));
  BALLAST_CUDA_TRY(IsPageable(source, from_pageable));
  return OnLane([&](cudaStream_t stream, const Lane& lane) {
    if (to_pageable == from_pageable) {
      return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
    }
    auto* pinned = static_cast<std::byte*>(lane.pinned.get());
    for (int64_t done = 0; done < bytes; done += kPinnedBytes) {
      const int64_t size = std::min(kPinnedBytes, bytes - done);
      if (from_pageable) std::memcpy(pinned, source + done, size);
      BALLAST_CUDA_TRY(cudaMemcpyAsync(to_pageable ? pinned : target + done,
                                       from_pageable ? pinned : source + done, size,
                                       cudaMemcpyDefault, stream));
      BALLAST_CUDA_TRY(cudaStreamSynchronize(stream));
      if (to_pageable) std::memcpy(target + done, pinned, size);
    }
    return cudaSuccess;
  });
}

cudaError_t CudaLanes::Poll() const {
  const cudaError_t state = cudaStreamQuery(lanes_.front().stream.get());
  return state == cudaErrorNotReady ? cudaSuccess : state;
}

}  // namespace ballast
