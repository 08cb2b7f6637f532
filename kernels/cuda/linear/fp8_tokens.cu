#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/fp8_ptx.cuh"
#include "kernels/cuda/linear/fp8_tokens.h"
#include "kernels/cuda/linear/rms.cuh"
#include "kernels/cuda/linear/scaling.cuh"
#include "kernels/fp8_activations.h"

namespace ballast::kernels::cuda {
namespace {

// A thread keeps some quads in registers, rather than read them twice.
constexpr int kRoundThreads = kRmsThreads;
constexpr int kFewQuads = 4;
constexpr int kNormQuads = kRoundNormColumns / 4 / kRoundThreads;
constexpr int kManyQuads = 16;

#ifdef BALLAST_HAS_WGMMA

template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];
};

// Quads `first`, first + kRoundThreads and so on, of row `row`. Zeros past its end.
template <int kCount>
BALLAST_DEVICE void LoadQuads(In array, int64_t row, int quads, int first,
                              float (&out)[kCount][4]) {
  WithFloatType(array.dtype, [&]<class T>(T) {
    const Quad<T>* own = static_cast<const Quad<T>*>(array.data) + row * quads + first;
    Quad<T> loaded[kCount] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (first + i * kRoundThreads < quads) loaded[i] = own[i * kRoundThreads];
    }
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) out[i / 4][i % 4] = float{loaded[i / 4].at[i % 4]};
  });
}

template <int kCount>
BALLAST_DEVICE void NormalizeQuads(const RoundOperands& op, float (&held)[kCount][4]) {
  __shared__ RmsScratch scratch;
  float weights[kCount][4];
  LoadQuads({op.norm.weight, op.norm.dtype}, 0, op.k / 4, threadIdx.x, weights);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) squares += held[i / 4][i % 4] * held[i / 4][i % 4];
  WithFloatType(op.x.dtype, [&]<class X>(X) {
    const X* row = static_cast<const X*>(op.x.data) + int64_t{blockIdx.x} * op.k;
    const RmsFactor factor = FactorOf(op.norm, row, op.k, squares, scratch);
    Unrolled<4 * kCount>([&](int i) {
      float& value = held[i / 4][i % 4];
      value = static_cast<float>(X(factor.Apply(value, weights[i / 4][i % 4])));
    });
  });
}

#endif  // BALLAST_HAS_WGMMA

// A block for each token, in which a warp takes a step at a time.
template <int kHeld, bool kNormalizes>
__global__ void __launch_bounds__(kRoundThreads, kHeld == kFewQuads ? 4 : 2)
    RoundTokens([[maybe_unused]] const RoundOperands op) {
#ifdef BALLAST_HAS_WGMMA
  constexpr int kStepQuads = kStepColumns / 4;
  const auto token = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const int quads = op.k / 4;
  const int word = (thread ^ 4 * token) % kStepQuads;  // The swizzle moves four at a time.
  uint32_t* out = op.out + token * kStepQuads + word;
  if (kNormalizes) Prefetch(op.norm, op.k);
  StartSuccessor();  // The product may as well bring its weights already.
  AwaitEarlierWrites();

  float held[kHeld][4];
  float other[1][4];
  LoadQuads(op.x, token, quads, thread, held);
  if constexpr (kNormalizes) NormalizeQuads(op, held);
  uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) peak = max(peak, PeakBits(held[i]));
  const int first_other = kHeld == kManyQuads ? thread + kHeld * kRoundThreads : quads;
  for (int quad = first_other; quad < quads; quad += kRoundThreads) {
    LoadQuads(op.x, token, quads, quad, other);
    peak = max(peak, PeakBits(other[0]));
  }
  const TokenScale scale(__uint_as_float(BlockPeak(peak)));
  if (thread == 0) op.factors[token] = scale.out;

  const auto store = [&](unsigned quad, const float (&v)[4]) {
    out[quad / kStepQuads * kStepQuads * RoundUp(op.m, kPartTokens)] =
        ptx::RoundPairToE4M3(v[0] * scale.in, v[1] * scale.in) |
        ptx::RoundPairToE4M3(v[2] * scale.in, v[3] * scale.in) << 16;
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (thread + i * kRoundThreads < quads) store(thread + i * kRoundThreads, held[i]);
  }
  for (int quad = first_other; quad < quads; quad += kRoundThreads) {
    LoadQuads(op.x, token, quads, quad, other);
    store(quad, other[0]);
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace

cudaError_t RoundToFp8(const RoundOperands& op, Context& context) {
  const bool is_short = op.k <= 4 * kFewQuads * kRoundThreads;
  auto kernel = is_short ? RoundTokens<kFewQuads, false> : RoundTokens<kManyQuads, false>;
  if (op.norm.weight != nullptr) {
    kernel = is_short ? RoundTokens<kFewQuads, true> : RoundTokens<kNormQuads, true>;
  }
  const Grid grid = {.blocks = Blocks(op.m), .threads = kRoundThreads, .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

}  // namespace ballast::kernels::cuda
