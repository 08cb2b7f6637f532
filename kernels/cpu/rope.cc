#include <algorithm>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cpu {
namespace {

template <class From, class To>
void RotateToken(const Rope& op, const std::vector<double>& frequencies, int64_t token) {
  const int64_t size = op.heads * op.head_size;
  const From* x = static_cast<const From*>(op.x.data) + token * size;
  To* out = static_cast<To*>(op.out.data) + token * size;
  const auto position = static_cast<double>(LoadInteger(op.positions, token));
  for (int64_t pair = 0; pair < std::ssize(frequencies); ++pair) {
    const Rotation rotation(position * frequencies[pair], op.amplitude);
    const auto [first, second] = RotatedPair(op, pair);
    for (int64_t head = 0; head < size; head += op.head_size) {
      const auto a = static_cast<float>(x[head + first]);
      const auto b = static_cast<float>(x[head + second]);
      out[head + first] = static_cast<To>(rotation.First(a, b));
      out[head + second] = static_cast<To>(rotation.Second(a, b));
    }
  }
  for (int64_t head = 0; head < size; head += op.head_size) {
    for (int64_t i = head + op.rotary_size; i < head + op.head_size; ++i) {
      out[i] = static_cast<To>(static_cast<float>(x[i]));
    }
  }
}

}  // namespace

template <>
void Run(const Rope& op, ThreadPool& pool) {
  if (op.tokens == 0 || op.heads == 0) return;
  const RopeAngles angles(op);
  std::vector<double> frequencies(op.rotary_size / 2);
  for (int64_t pair = 0; pair < std::ssize(frequencies); ++pair) {
    frequencies[pair] = RopeAngles::ApplyTables(op, pair, angles.Frequency(pair));
  }
  const auto rotate = WithFloatType(op.x.dtype, [&]<class From>(From) {
    return WithFloatType(op.out.dtype, []<class To>(To) { return &RotateToken<From, To>; });
  });
  pool.ParallelFor(op.tokens, GrainFor(op.heads * op.head_size), [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) rotate(op, frequencies, token);
  });
}

}  // namespace ballast::kernels::cpu
