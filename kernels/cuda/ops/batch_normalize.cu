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

struct Job {
  BatchNormalize op;
  Divisor inner_packets;
  ShiftedSums* sums;  // [channels, shares]; then a channel's total, in its first.
  int shares;
};

// Calls visit(values, index) for each of this thread's packets of `channel`.
template <int kWidth, class Visit>
__device__ __forceinline__ void ForEachPacket(const Job& job, int64_t channel, Visit visit) {
  const BatchNormalize& op = job.op;
  const int64_t count = op.outer * (op.inner / kWidth);
  const int64_t tile = kPackets * blockDim.x;
  for (int64_t first = blockIdx.y * tile + threadIdx.x; first < count; first += job.shares * tile) {
    int64_t indices[kPackets];
    Packet<kWidth> packets[kPackets];
    Unrolled<kPackets>([&](int p) {
      const auto [outer, inner] = job.inner_packets.Divide(min(first + p * blockDim.x, count - 1));
      indices[p] = (outer * op.channels + channel) * op.inner + inner * kWidth;
    });
    WithConstantDType(op.x.dtype, [&](DType dtype) {
      Unrolled<kPackets>([&](int p) { packets[p].Fetch({op.x.data, dtype}, indices[p]); });
      Unrolled<kPackets>([&](int p) {
        if (first + p * blockDim.x < count) visit(packets[p].Widen(dtype), indices[p]);
      });
    });
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kLargestTeam) SumShares(const __grid_constant__ Job job) {
  AwaitPredecessor();
  const int64_t channel = TeamRow();
  if (channel >= job.op.channels) return;
  const float first = FirstOfChannel(job.op, channel);
  ShiftedSums sums;
  ForEachPacket<kWidth>(job, channel, [&](const Values<kWidth>& x, int64_t /*index*/) {
    Unrolled<kWidth>([&](int i) { sums.Add(x.at[i], first); });
  });
  sums = TeamSum(sums);
  if (threadIdx.x == 0) job.sums[channel * job.shares + blockIdx.y] = sums;
}

__global__ void __launch_bounds__(kMaxTeam) AddShares(const __grid_constant__ Job job) {
  AwaitPredecessor();
  if (TeamRow() >= job.op.channels) return;
  ShiftedSums* shares = job.sums + TeamRow() * job.shares;
  const ShiftedSums total = TeamSum(threadIdx.x < job.shares ? shares[threadIdx.x] : ShiftedSums{});
  if (threadIdx.x == 0) shares[0] = total;
}

template <int kWidth>
__global__ void __launch_bounds__(kLargestTeam) ApplyNorms(const __grid_constant__ Job job) {
  AwaitPredecessor();
  const BatchNormalize& op = job.op;
  const int64_t channel = TeamRow();
  if (channel >= op.channels) return;
  const ChannelNorm norm = NormOfChannel(
      op, channel, op.mean.data == nullptr ? job.sums[channel * job.shares] : ShiftedSums{});
  ForEachPacket<kWidth>(job, channel, [&](const Values<kWidth>& x, int64_t index) {
    Packet<kWidth>::Store(op.out, index,
                          Packet<kWidth>::Each([&](int i) { return norm(x.at[i]); }));
  });
}

int WidthOf(const BatchNormalize& op) { return op.inner % kVector == 0 ? kVector : 1; }

// A team is no wider than a channel's runs, so that a warp reads neighbouring addresses. There are
// enough shares to fill the GPU several times over.
Grid GridOf(const BatchNormalize& op, const Context& context) {
  const int64_t inner_packets = op.inner / WidthOf(op);
  Grid grid = TeamGrid(op.channels, std::min<int64_t>(inner_packets, kLargestTeam));
  const int64_t threads = int64_t{grid.blocks.x} * grid.threads.x * grid.threads.y;
  const int64_t wanted = CeilDiv(int64_t{context.multiprocessors()} * 8192, threads);
  const int64_t tiles = CeilDiv(op.outer * inner_packets, kPackets * grid.threads.x);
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

cudaError_t Launch(const BatchNormalize& op, Context& context, Scratch scratch) {
  if (IsEmpty(op)) return cudaSuccess;
  const bool wide = WidthOf(op) == kVector;
  const Grid grid = GridOf(op, context);
  const Job job = {op, Divisor(op.inner / WidthOf(op)), static_cast<ShiftedSums*>(scratch.data),
                   static_cast<int>(grid.blocks.y)};
  if (op.mean.data == nullptr) {
    BALLAST_CUDA_TRY(LaunchKernel(wide ? SumShares<kVector> : SumShares<1>, grid, context, job));
    BALLAST_CUDA_TRY(LaunchKernel(AddShares, TeamGrid(op.channels, job.shares), context, job));
  }
  return LaunchKernel(wide ? ApplyNorms<kVector> : ApplyNorms<1>, grid, context, job);
}

}  // namespace ballast::kernels::cuda
