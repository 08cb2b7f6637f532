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

// Of a multiprocessor. With four, a prefill's blocks all run at once.
template <class X, int kHeld, bool kNormalizes>
constexpr int kBlocksAtOnce = kHeld == kFewQuads || (sizeof(X) == 2 && !kNormalizes) ? 4 : 2;

#ifdef BALLAST_HAS_WGMMA

// Four values as they are stored, since 16-bit ones then take half the registers.
template <class T>
struct alignas(4 * sizeof(T)) Quad {
  T at[4];

  BALLAST_DEVICE Values<4> Widened() const {
    return Packet<4>::Each([&](int i) { return static_cast<float>(at[i]); });
  }
};

// This thread's quads of a row. Zeros past its end.
template <class T, int kCount>
BALLAST_DEVICE void LoadQuads(const T* row, int quads, Quad<T> (&out)[kCount]) {
  Unrolled<kCount>([&](int i) {
    const int quad = static_cast<int>(threadIdx.x) + i * kRoundThreads;
    out[i] = quad < quads ? reinterpret_cast<const Quad<T>*>(row)[quad] : Quad<T>{};
  });
}

template <class X, int kCount>
BALLAST_DEVICE void NormalizeQuads(const RmsNorm& norm, const X* row, int k,
                                   Quad<X> (&held)[kCount]) {
  __shared__ RmsScratch scratch;
  Values<4> weights[kCount];
  WithFloatType(norm.dtype, [&]<class W>(W) {
    Quad<W> loaded[kCount];
    LoadQuads(static_cast<const W*>(norm.weight), k / 4, loaded);
    Unrolled<kCount>([&](int i) { weights[i] = loaded[i].Widened(); });
  });
  float squares = 0;
  Unrolled<kCount>([&](int i) {
    for (const float value : held[i].Widened().at) squares += value * value;
  });
  const RmsFactor factor = FactorOf(norm, row, k, squares, scratch);
  Unrolled<kCount>([&](int i) {
    const Values<4> x = held[i].Widened();
    Unrolled<4>([&](int j) { held[i].at[j] = X(factor.Apply(x.at[j], weights[i].at[j])); });
  });
}

#endif  // BALLAST_HAS_WGMMA

// A block for each token, in which a warp takes a step at a time.
template <class X, int kHeld, bool kNormalizes>
__global__ void __launch_bounds__(kRoundThreads, kBlocksAtOnce<X, kHeld, kNormalizes>)
    RoundTokens([[maybe_unused]] const RoundOperands op) {
#ifdef BALLAST_HAS_WGMMA
  constexpr int kStepQuads = kStepColumns / 4;
  const auto token = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const int quads = op.k / 4;
  const X* row = static_cast<const X*>(op.x.data) + int64_t{token} * op.k;
  const int word = (thread ^ 4 * token) % kStepQuads;  // The swizzle moves four at a time.
  uint32_t* out = op.out + token * kStepQuads + word;
  if (kNormalizes) Prefetch(op.norm, op.k);
  StartSuccessor();  // The product may as well bring its weights already.
  AwaitEarlierWrites();

  Quad<X> held[kHeld];
  LoadQuads(row, quads, held);
  if constexpr (kNormalizes) NormalizeQuads(op.norm, row, op.k, held);
  const auto for_each_quad = [&](auto visit) {
    Unrolled<kHeld>([&](int i) {
      if (thread + i * kRoundThreads < quads) visit(thread + i * kRoundThreads, held[i].Widened());
    });
    if constexpr (kHeld == kManyQuads) {
      for (int quad = thread + kHeld * kRoundThreads; quad < quads; quad += kRoundThreads) {
        visit(quad, Quad<X>(reinterpret_cast<const Quad<X>*>(row)[quad]).Widened());
      }
    }
  };

  uint32_t peak = 0;
  for_each_quad([&](unsigned /*quad*/, Values<4> v) { peak = max(peak, PeakBits(v.at)); });
  const TokenScale scale(__uint_as_float(BlockPeak(peak)));
  if (thread == 0) op.factors[token] = scale.out;
  for_each_quad([&](unsigned quad, Values<4> v) {
    out[quad / kStepQuads * kStepQuads * RoundUp(op.m, kPartTokens)] =
        ptx::RoundPairToE4M3(v.at[0] * scale.in, v.at[1] * scale.in) |
        ptx::RoundPairToE4M3(v.at[2] * scale.in, v.at[3] * scale.in) << 16;
  });
#else
  __trap();  // Never chosen for other architectures.
#endif
}

}  // namespace

cudaError_t RoundToFp8(const RoundOperands& op, Context& context) {
  const bool is_short = op.k <= 4 * kFewQuads * kRoundThreads;
  const auto kernel = WithFloatType(op.x.dtype, [&]<class X>(X) {
    if (op.norm.weight != nullptr) {
      return is_short ? RoundTokens<X, kFewQuads, true> : RoundTokens<X, kNormQuads, true>;
    }
    return is_short ? RoundTokens<X, kFewQuads, false> : RoundTokens<X, kManyQuads, false>;
  });
  const Grid grid = {.blocks = Blocks(op.m), .threads = kRoundThreads, .most_shared = true};
  return LaunchKernel(kernel, grid, context, op);
}

}  // namespace ballast::kernels::cuda
