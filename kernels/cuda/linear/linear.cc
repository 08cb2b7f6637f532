// Chooses how to compute a Linear.
#include <algorithm>
#include <optional>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

enum class Path { kNothing, kStream, kWgmma, kPieces, kFloatStream, kLarge, kBlas, kDot, kFewRows };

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

std::optional<Choice> Needing(Path path, std::optional<int64_t> scratch_bytes) {
  return scratch_bytes ? std::optional(Choice{path, *scratch_bytes}) : std::nullopt;
}

// Each of these gives nothing where the path that needs no scratch is best, or is all that fits.

std::optional<Choice> ChooseForTiles(const Products& op, const Context& context) {
  // Past this, cuBLAS's lead over mma.sync pays for decoding the weights into memory.
  constexpr int64_t kMostMmaTokens = 512;
  if (context.has_wgmma()) {
    return HasFewTokens(op) ? std::nullopt : Needing(Path::kWgmma, WgmmaScratch(op, context));
  }
  constexpr int64_t kMostStreamed = 1 << 16;  // Activations, which every block converts.
  if (op.m() <= kByteTokens || (op.m() <= kStreamTokens && op.m() * op.k() <= kMostStreamed))
    return std::nullopt;
  const auto blas = op.m() > kMostMmaTokens ? BlasScratch(op, context) : std::nullopt;
  return blas ? Choice{Path::kBlas, *blas} : Needing(Path::kPieces, PieceScratch(op, context));
}

std::optional<Choice> ChooseForRows(const Products& op, const Context& context) {
  constexpr int64_t kMostDotTokens = 6;
  if (IsQuantized(op.linears.front().weight.dtype) && op.m() <= kMostDotTokens) return std::nullopt;
  if (FloatsSuitPieces(op, context)) {
    if (const auto scratch = PieceScratch(op, context)) return Choice{Path::kPieces, *scratch};
  }
  if (SuitsLargePath(op, context)) return Choice{Path::kLarge};
  return Needing(Path::kBlas, BlasScratch(op, context));
}

Choice Choose(const Products& op, const Context& context) {
  const Linear& first = op.linears.front();
  if (first.m == 0 || first.n == 0) return {Path::kNothing};
  if (HasFewRows(first)) return {Path::kFewRows};
  if (IsTiled(first.weight)) return ChooseForTiles(op, context).value_or(Choice{Path::kStream});
  return ChooseForRows(op, context).value_or(Choice{Path::kDot});
}

bool IsOneKernel(Path path) {
  return path == Path::kStream || path == Path::kWgmma || path == Path::kPieces ||
         path == Path::kFloatStream;
}

}  // namespace

bool MultipliesTiles(const Linear& op, const Context& context) {
  return IsTiled(op.weight) && IsOneKernel(Choose({.linears = {op}}, context).path);
}

bool CanShare(const Products& op, const Context& context) {
  const Matrix& first = op.linears.front().weight;
  const auto shares = [&](const Products& launch) {
    const Path path = Choose(launch, context).path;
    return IsOneKernel(path) || path == Path::kLarge || path == Path::kBlas;
  };
  return op.linears.size() <= kMaxProducts && shares(op) &&
         std::ranges::all_of(op.linears, [&](const Linear& linear) {
           return linear.weight.dtype == first.dtype && IsTiled(linear.weight) == IsTiled(first) &&
                  shares({.linears = {linear}});
         });
}

bool CanJoin(const Products& op, const Context& context) {
  const Path path = Choose(op, context).path;
  if (path == Path::kBlas) return BlasCanJoin(op, context);
  if (path == Path::kPieces || path == Path::kFloatStream || path == Path::kLarge) return true;
  return IsOneKernel(path) && IsJoin(op.join->function) && op.join->other.dtype == DType::kF32;
}

bool CanNormalize(const Products& op, const Context& context) {
  const Path path = Choose(op, context).path;
  if (path == Path::kFloatStream) return true;
  if (op.x().dtype != DType::kF32) return false;
  if (op.norm.dtype != DType::kF32) return false;
  if (path == Path::kWgmma || (path == Path::kPieces && IsTiled(op.linears.front().weight))) {
    return op.k() <= kPrepareNormColumns;
  }
  return path == Path::kStream && op.m() <= kByteTokens && op.m() * op.k() <= kStreamNormValues;
}

bool CanNormalizeLast(const Products& op, const Context& context) {
  return Choose(op, context).path == Path::kLarge;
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
    case Path::kPieces:
      return LaunchPieces(op, context, scratch);
    case Path::kFloatStream:
      return LaunchFloatStream(op, context);
    case Path::kLarge:
      return LaunchLarge(op, context);
    case Path::kBlas:
      return LaunchBlas(op, context, scratch);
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
