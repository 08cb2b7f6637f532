// Chooses how to compute a Linear.
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

enum class Path { kNothing, kStream, kWgmma, kBlas, kDot };

struct Choice {
  Path path;
  int64_t scratch_bytes = 0;
};

// Without wgmma, streaming the weights this many times still beats decoding them for cuBLAS.
constexpr int kStreamPasses = 6;

// Every block of the streaming kernel reads and converts all activations. Past this many, a launch
// that does it once pays for itself.
constexpr int64_t kStreamActivations = 32768;

Choice Choose(const Linear& op, const Context& context) {
  if (op.m == 0 || op.n == 0) return {Path::kNothing};
  const bool tiled = IsTiled(op.weight);
  if (tiled && context.architecture() == 90 && op.m < Tune("BLAS_FROM", 1 << 30)) {
    const bool few =
        op.m == 1 || (op.m <= Tune("STREAM_M", kStreamTokens) &&
                      op.m * op.weight.columns <= Tune("STREAM_X", kStreamActivations));
    const auto scratch = few ? std::nullopt : WgmmaScratch(op, context);
    return scratch ? Choice{Path::kWgmma, *scratch} : Choice{Path::kStream};
  }
  const int most = tiled                      ? kStreamPasses * kStreamTokens
                   : IsFloat(op.weight.dtype) ? 0
                                              : 2 * kDotTokens;
  if (const auto scratch = op.m > most ? BlasScratch(op, context) : std::nullopt) {
    return {Path::kBlas, *scratch};
  }
  return {tiled ? Path::kStream : Path::kDot};
}

}  // namespace

int64_t ScratchBytes(const Linear& op, const Context& context) {
  return Choose(op, context).scratch_bytes;
}

cudaError_t Launch(const Linear& op, Context& context, Scratch scratch) {
  const Choice choice = Choose(op, context);
  if (scratch.bytes < choice.scratch_bytes) return cudaErrorInvalidValue;
  switch (choice.path) {
    case Path::kStream:
      return LaunchStream(op, context);
    case Path::kWgmma:
      return LaunchWgmma(op, context, scratch);
    case Path::kBlas:
      return LaunchBlas(op, context, scratch);
    case Path::kDot:
      return LaunchDot(op, context);
    case Path::kNothing:
      break;
  }
  return cudaSuccess;
}

}  // namespace ballast::kernels::cuda
