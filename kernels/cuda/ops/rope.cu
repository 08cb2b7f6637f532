#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kHeadsPerThread = 4;  // They share an angle.

// A thread has one pair of columns of a few heads. Past rotary_size, pairs are only copied.
__global__ void Rotate(Rope op, RopeAngles angles, Divisor pairs, Divisor head_groups) {
  const auto [group, pair] = pairs.Divide(int64_t{blockIdx.x} * kThreads + threadIdx.x);
  const auto [token, head_group] = head_groups.Divide(group);
  const int64_t first_head = head_group * kHeadsPerThread;
  const bool rotated = 2 * pair < op.rotary_size;
  const Pair columns =
      rotated ? RotatedPair(op, pair) : Pair{2 * pair, min(2 * pair + 1, op.head_size - 1)};
  double frequency = rotated ? angles.Frequency(pair) : 0;
  AwaitPredecessor();
  if (token >= op.tokens) return;

  const auto for_each_head = [&](auto visit) {
    Unrolled<kHeadsPerThread>([&](int h) {
      if (first_head + h < op.heads) visit(h, (token * op.heads + first_head + h) * op.head_size);
    });
  };
  Packet<1> firsts[kHeadsPerThread];
  Packet<1> seconds[kHeadsPerThread];
  for_each_head([&](int h, int64_t head) {
    firsts[h].Fetch(op.x, head + columns.first);
    seconds[h].Fetch(op.x, head + columns.second);
  });
  const int64_t position = LoadInteger(op.positions, token);
  if (rotated && op.factors.data != nullptr) frequency /= LoadOr(op.factors, pair, 1);
  const Rotation rotation(static_cast<double>(position) * frequency);

  for_each_head([&](int h, int64_t head) {
    const float a = firsts[h].Widen(op.x.dtype).at[0];
    const float b = seconds[h].Widen(op.x.dtype).at[0];
    StoreFloat(op.out.data, op.out.dtype, head + columns.first, rotated ? rotation.First(a, b) : a);
    StoreFloat(op.out.data, op.out.dtype, head + columns.second,
               rotated ? rotation.Second(a, b) : b);
  });
}

}  // namespace

cudaError_t Launch(const Rope& op, Context& context, Scratch /*scratch*/) {
  const int64_t pairs = CeilDiv(op.head_size, 2);
  const int64_t head_groups = CeilDiv(op.heads, kHeadsPerThread);
  const auto blocks = static_cast<unsigned>(CeilDiv(op.tokens * head_groups * pairs, kThreads));
  if (blocks == 0) return cudaSuccess;
  return LaunchKernel(Rotate, {blocks, kThreads}, context, op, RopeAngles(op), Divisor(pairs),
                      Divisor(head_groups));
}

}  // namespace ballast::kernels::cuda
