// A thread has one pair of columns of a few heads, which share an angle. Past rotary_size, pairs
// are only copied.
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kRopeThreads = 128;
constexpr int kThreadHeads = 4;

struct RopePlan {
  Rope op;
  RopeAngles angles;
  Divisor pairs;
  Divisor head_groups;
};

__global__ void Rotate(const __grid_constant__ RopePlan plan) {
  const Rope& op = plan.op;
  const auto [group, pair] = plan.pairs.Divide(int64_t{blockIdx.x} * kRopeThreads + threadIdx.x);
  const auto [token, head_group] = plan.head_groups.Divide(group);
  const int64_t first_head = head_group * kThreadHeads;
  const bool rotated = 2 * pair < op.rotary_size;
  const Pair columns =
      rotated ? RotatedPair(op, pair) : Pair{2 * pair, min(2 * pair + 1, op.head_size - 1)};
  double frequency = rotated ? plan.angles.Frequency(pair) : 0;
  AwaitPredecessor();
  if (token >= op.tokens) return;

  const int64_t first_row = token * op.heads + first_head;
  const auto for_each_head = [&, heads = op.heads - first_head](auto visit) {
    Unrolled<kThreadHeads>([&](int h) {
      if (h < heads) visit(h, (first_row + h) * op.head_size);
    });
  };
  Packet<1> firsts[kThreadHeads];
  Packet<1> seconds[kThreadHeads];
  for_each_head([&](int h, int64_t start) {
    firsts[h].Fetch(op.x, start + columns.first);
    seconds[h].Fetch(op.x, start + columns.second);
  });
  const int64_t position = LoadInteger(op.positions, token);
  if (rotated) frequency = RopeAngles::ApplyTables(op, pair, frequency);
  const Rotation rotation(static_cast<double>(position) * frequency, op.amplitude);

  for_each_head([&](int h, int64_t start) {
    const float a = firsts[h].Widen(op.x.dtype).at[0];
    const float b = seconds[h].Widen(op.x.dtype).at[0];
    StoreFloat(op.out.data, op.out.dtype, start + columns.first,
               rotated ? rotation.First(a, b) : a);
    StoreFloat(op.out.data, op.out.dtype, start + columns.second,
               rotated ? rotation.Second(a, b) : b);
  });
}

}  // namespace

template <>
cudaError_t Launch(const Rope& op, Context& context, Scratch /*scratch*/) {
  const int64_t pairs = CeilDiv(op.head_size, 2);
  const int64_t head_groups = CeilDiv(op.heads, kThreadHeads);
  const int64_t blocks = CeilDiv(op.tokens * head_groups * pairs, kRopeThreads);
  if (blocks == 0) return cudaSuccess;
  const RopePlan plan = {op, RopeAngles(op), Divisor(pairs), Divisor(head_groups)};
  return LaunchKernel(Rotate, {Blocks(blocks), kRopeThreads}, context, plan);
}

}  // namespace ballast::kernels::cuda
