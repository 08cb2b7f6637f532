// Chooses how to compute a Linear.
#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

enum class Path { kNothing, kStream, kWgmma, kBlas, kDot, kFewRows };

struct Choice {
  Path path;
  int64_t scratch_bytes = 0;
};

// Whether streaming beats wgmma. It saves a launch, unless a norm then needs one. But every block
// converts all the activations, and past those that it can prefetch it waits for them.
bool HasFewTokens(const Products& op) {
  constexpr int64_t kMostActivations = 1 << 15;
  constexpr int64_t kMostUnprefetched = 20 << 10;
  constexpr int64_t kSmallMatrix = 1 << 22;
  if (op.m() <= kByteTokens) return true;
  if (op.m() <= kStagedTokens) return op.m() * op.k() <= kMostActivations;
  int64_t weights = 0;
  for (const Linear& linear : op.linears) weights += linear.n * op.k();
  return op.m() <= kStreamTokens && op.m() * op.k() <= kMostUnprefetched &&
         weights <= kSmallMatrix && op.norm.weight == nullptr;
}

// Past this many tokens, cuBLAS beats the path that needs no scratch.
int MostTokensWithoutBlas(const Matrix& weight) {
  if (IsFloat(weight.dtype)) return 0;
  return IsTiled(weight) ? 6 * kStreamTokens : 6;
}

Choice Choose(const Products& op, const Context& context) {
  const Linear& first = op.linears.front();
  if (first.m == 0 || first.n == 0) return {Path::kNothing};
  if (HasFewRows(first)) return {Path::kFewRows};
  const bool tiled = IsTiled(first.weight);
  if (tiled && context.has_wgmma()) {
    const auto scratch = HasFewTokens(op) ? std::nullopt : WgmmaScratch(op, context);
    if (scratch) return {Path::kWgmma, *scratch};
  } else if (first.m > MostTokensWithoutBlas(first.weight)) {
    if (const auto scratch = BlasScratch(first, context)) return {Path::kBlas, *scratch};
  }
  return {tiled ? Path::kStream : Path::kDot};
}

}  // namespace

bool MultipliesTiles(const Linear& op, const Context& context) {
  const Path path = Choose({.linears = {op}}, context).path;
  return path == Path::kStream || path == Path::kWgmma;
}

bool CanNormalize(const Products& op, const Context& context) {
  const Path path = Choose(op, context).path;
  if (path == Path::kWgmma) return op.k() <= kPrepareNormColumns;
  return path == Path::kStream && op.m() <= kByteTokens && op.m() * op.k() <= kStreamNormValues;
}

int64_t ScratchBytes(const Products& op, const Context& context) {
  return Choose(op, context).scratch_bytes;
}

cudaError_t Launch(const Products& op, Context& context, Scratch scratch) {
  const Choice choice = Choose(op, context);
  if (scratch.bytes < choice.scratch_bytes) return cudaErrorInvalidValue;
  switch (choice.path) {
    case Path::kStream:
      return LaunchStream(op, context);
    case Path::kWgmma:
      return LaunchWgmma(op, context, scratch);
    case Path::kBlas:
      return LaunchBlas(op.linears.front(), context, scratch);
    case Path::kDot:
      return LaunchDot(op.linears.front(), context);
    case Path::kFewRows:
      return LaunchFewRows(op.linears.front(), context);
    case Path::kNothing:
      break;
  }
  return cudaSuccess;
}

int64_t ScratchBytes(const Linear& op, const Context& context) {
  return ScratchBytes(Products{.linears = {op}}, context);
}

template <>
cudaError_t Launch(const Linear& op, Context& context, Scratch scratch) {
  return Launch(Products{.linears = {op}}, context, scratch);
}

}  // namespace ballast::kernels::cuda
