// A channel's values are dealt out to several teams (gridDim.y of them). Unless the statistics are
// given, each team first sums its share, and the shares are added in a fixed order.
#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/cuda/ops/team.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kVector = 4;
constexpr int kPackets = 4;  // In flight in each thread.
constexpr int kLargestTeam = 256;

struct ChannelWork {
  BatchNormalize op;
  Divisor inner_packets;
  ShiftedSums* sums;  // [channels, shares]; then a channel's total, in its first.
  int shares;
};

// Calls visit(values, index) for each of this thread's packets. A packet has kWidth values of one
// channel, or (where `inner` is 1) a value of each of kChannels channels.
template <int kWidth, int kChannels, class Visit>
__device__ __forceinline__ void ForEachPacket(const ChannelWork& work, int64_t channel,
                                              Visit visit) {
  const BatchNormalize& op = work.op;
  const int64_t count = op.outer * (op.inner * kChannels / kWidth);
  const int64_t tile = kPackets * blockDim.x;
  for (int64_t first = blockIdx.y * tile + threadIdx.x; first < count;
       first += work.shares * tile) {
    int64_t indices[kPackets];
    Packet<kWidth> packets[kPackets];
    Unrolled<kPackets>([&](int p) {
      const int64_t packet = min(first + p * blockDim.x, count - 1);
      const auto [outer, inner] = work.inner_packets.Divide(packet);
      indices[p] = kChannels > 1 ? packet * op.channels + channel
                                 : (outer * op.channels + channel) * op.inner + inner * kWidth;
    });
    WithConstantDType(op.x.dtype, [&](DType dtype) {
      Unrolled<kPackets>([&](int p) { packets[p].Fetch({op.x.data, dtype}, indices[p]); });
      Unrolled<kPackets>([&](int p) {
        if (first + p * blockDim.x < count) visit(packets[p].Widen(dtype), indices[p]);
      });
    });
  }
}

template <int kWidth, int kChannels>
__global__ void __launch_bounds__(kLargestTeam)
    SumShares(const __grid_constant__ ChannelWork work) {
  AwaitPredecessor();
  const int64_t channel = TeamRow() * kChannels;
  if (channel >= work.op.channels) return;
  float firsts[kChannels];
  ShiftedSums sums[kChannels];
  Unrolled<kChannels>([&](int c) { firsts[c] = FirstOfChannel(work.op, channel + c); });
  ForEachPacket<kWidth, kChannels>(work, channel, [&](const Values<kWidth>& x, int64_t /*index*/) {
    Unrolled<kWidth>([&](int i) { sums[i % kChannels].Add(x.at[i], firsts[i % kChannels]); });
  });
  Unrolled<kChannels>([&](int c) {
    const ShiftedSums share = TeamSum(sums[c]);
    if (threadIdx.x == 0) work.sums[(channel + c) * work.shares + blockIdx.y] = share;
  });
}

__global__ void __launch_bounds__(kMaxTeam) AddShares(const __grid_constant__ ChannelWork work) {
  AwaitPredecessor();
  if (TeamRow() >= work.op.channels) return;
  ShiftedSums* shares = work.sums + TeamRow() * work.shares;
  const ShiftedSums total =
      TeamSum(threadIdx.x < work.shares ? shares[threadIdx.x] : ShiftedSums{});
  if (threadIdx.x == 0) shares[0] = total;
}

template <int kWidth, int kChannels>
__global__ void __launch_bounds__(kLargestTeam)
    ApplyNorms(const __grid_constant__ ChannelWork work) {
  AwaitPredecessor();
  const BatchNormalize& op = work.op;
  const int64_t channel = TeamRow() * kChannels;
  if (channel >= op.channels) return;
  ChannelNorm norms[kChannels];
  Unrolled<kChannels>([&](int c) {
    norms[c] = NormOfChannel(
        op, channel + c,
        op.mean.data == nullptr ? work.sums[(channel + c) * work.shares] : ShiftedSums{});
  });
  ForEachPacket<kWidth, kChannels>(work, channel, [&](const Values<kWidth>& x, int64_t index) {
    Packet<kWidth>::Store(
        op.out, index, Packet<kWidth>::Each([&](int i) { return norms[i % kChannels](x.at[i]); }));
  });
}

struct Variant {
  int channels;  // In a packet.
  int64_t inner_packets;
  void (*sum)(ChannelWork);
  void (*apply)(ChannelWork);
};

Variant VariantOf(const BatchNormalize& op) {
  if (op.inner % kVector == 0)
    return {1, op.inner / kVector, SumShares<kVector, 1>, ApplyNorms<kVector, 1>};
  if (op.inner == 1 && op.channels % kVector == 0)
    return {kVector, 1, SumShares<kVector, kVector>, ApplyNorms<kVector, kVector>};
  return {1, op.inner, SumShares<1, 1>, ApplyNorms<1, 1>};
}

// A team is no wider than a channel's runs, so that a warp reads neighbouring addresses. There are
// enough shares to fill the GPU a few times over.
Grid GridOf(const BatchNormalize& op, const Context& context) {
  const Variant variant = VariantOf(op);
  Grid grid = TeamGrid(op.channels / variant.channels,
                       std::min<int64_t>(variant.inner_packets, kLargestTeam));
  const int64_t threads = int64_t{grid.blocks.x} * grid.threads.x * grid.threads.y;
  const int64_t wanted = int64_t{context.multiprocessors()} * 8192 / (threads * variant.channels);
  const int64_t tiles = CeilDiv(op.outer * variant.inner_packets, kPackets * grid.threads.x);
  const int64_t affordable =
      context.scratch_allowance() / (op.channels * int64_t{sizeof(ShiftedSums)});
  grid.blocks.y = static_cast<unsigned>(
      std::clamp<int64_t>(std::min({wanted, tiles, affordable}), 1, kMaxTeam));
  return grid;
}

bool IsEmpty(const BatchNormalize& op) {
  return op.outer == 0 || op.channels == 0 || op.inner == 0;
}

}  // namespace

// Whether `mean` is present is not looked at: the size may not depend on pointers.
int64_t ScratchBytes(const BatchNormalize& op, const Context& context) {
  if (IsEmpty(op)) return 0;
  return op.channels * GridOf(op, context).blocks.y * int64_t{sizeof(ShiftedSums)};
}

template <>
cudaError_t Launch(const BatchNormalize& op, Context& context, Scratch scratch) {
  if (IsEmpty(op)) return cudaSuccess;
  const Variant variant = VariantOf(op);
  const Grid grid = GridOf(op, context);
  const ChannelWork work = {op, Divisor(variant.inner_packets),
                            static_cast<ShiftedSums*>(scratch.data),
                            static_cast<int>(grid.blocks.y)};
  if (op.mean.data == nullptr) {
    BALLAST_CUDA_TRY(LaunchKernel(variant.sum, grid, context, work));
    BALLAST_CUDA_TRY(LaunchKernel(AddShares, TeamGrid(op.channels, work.shares), context, work));
  }
  return LaunchKernel(variant.apply, grid, context, work);
}

}  // namespace ballast::kernels::cuda
