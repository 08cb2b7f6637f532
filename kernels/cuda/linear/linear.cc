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

// Whether streaming beats wgmma. It saves a launch, but every block converts all the activations,
// and their sums take room from its rings.
bool HasFewTokens(const Linear& op) {
  constexpr int64_t kMostActivations = 32768;
  constexpr int64_t kMostOutputs = 131072;
  if (op.m <= kByteTokens) return true;
  return op.m <= kStreamTokens && op.m * op.weight.columns <= kMostActivations &&
         (op.m <= kStagedTokens || op.m * op.n <= kMostOutputs);
}

// Past this many tokens, cuBLAS beats the path that needs no scratch.
int MostTokensWithoutBlas(const Matrix& weight) {
  if (IsFloat(weight.dtype)) return 0;
  return IsTiled(weight) ? 6 * kStreamTokens : 6;
}

Choice Choose(const Linear& op, const Context& context) {
  if (op.m == 0 || op.n == 0) return {Path::kNothing};
  const bool tiled = IsTiled(op.weight);
  if (tiled && context.architecture() == 90) {
    const auto scratch = HasFewTokens(op) ? std::nullopt : WgmmaScratch(op, context);
    if (scratch) return {Path::kWgmma, *scratch};
  } else if (op.m > MostTokensWithoutBlas(op.weight)) {
    if (const auto scratch = BlasScratch(op, context)) return {Path::kBlas, *scratch};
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
