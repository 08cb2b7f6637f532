// Chooses how to compute a Linear.
#include <algorithm>
#include <optional>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/fp8_tokens.h"
#include "kernels/cuda/linear/passes.h"
#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/stored.h"

namespace ballast::kernels::cuda {
namespace {

enum class Path {
  kNothing,
  kStream,
  kPreparedStream,
  kWgmma,
  kFp8,
  kPieces,
  kLarge,
  kBlas,
  kDot,
  kFewRows
};

struct Choice {
  Path path;
  int64_t scratch_bytes = 0;
};

// Whether every block of the streaming kernel should convert all the activations for itself. That
// saves a launch, unless a norm then needs one.
bool HasFewValues(const Products& op, const Context& context) {
  // A launch costs much less where it overlaps its neighbours.
  const int64_t most = context.architecture() >= 90 ? 1 << 13 : 1 << 16;
  return op.norm.weight == nullptr && op.m() * op.k() <= most;
}

// Than wgmma. Every streaming block reads all of x, so long rows of many tokens hold it up, unless
// the weights take longer still.
bool StreamsFaster(const Products& op, const Context& context) {
  constexpr int64_t kMostValues = 1 << 16;
  constexpr int64_t kLeastBits = 6;
  const int64_t bits = 8 * ByteSize(op.linears.front().weight.dtype, op.k()) / op.k();
  return StreamsInOneWave(op, context) && (op.m() * op.k() <= kMostValues || bits >= kLeastBits);
}

std::optional<Choice> Needing(Path path, std::optional<int64_t> scratch_bytes) {
  return scratch_bytes ? std::optional(Choice{path, *scratch_bytes}) : std::nullopt;
}

// Each of these gives nothing where the path that needs no scratch is best, or is all that fits.

std::optional<Choice> ChooseForTiles(const Products& op, const Context& context) {
  // Past this, cuBLAS's lead over mma.sync pays for decoding the weights into memory.
  constexpr int64_t kMostMmaTokens = 512;
  if (const auto scratch = Fp8Scratch(op, context)) return Choice{Path::kFp8, *scratch};
  if (op.m() <= kByteTokens) return std::nullopt;
  if (op.m() <= kStreamTokens && (!context.has_wgmma() || StreamsFaster(op, context))) {
    if (HasFewValues(op, context)) return std::nullopt;
    return Needing(Path::kPreparedStream, PreparedStreamScratch(op, context));
  }
  if (context.has_wgmma()) return Needing(Path::kWgmma, WgmmaScratch(op, context));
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
  return path == Path::kStream || path == Path::kPreparedStream || path == Path::kWgmma ||
         path == Path::kFp8 || path == Path::kPieces;
}

}  // namespace

bool MultipliesTiles(const Linear& op, const Context& context) {
  return IsTiled(op.weight) && IsOneKernel(Choose({.linears = {op}}, context).path);
}

bool PreparesColumns(const Products& op, const Context& context) {
  return Choose(op, context).path == Path::kPreparedStream;
}

int WgmmaRowBlocks(const Products& op, const Context& context) {
  return Choose(op, context).path == Path::kWgmma ? RowBlocksOfOnePanel(op, context) : 0;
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
                  linear.fp8_activations == op.linears.front().fp8_activations &&
                  shares({.linears = {linear}});
         });
}

bool CanJoin(const Products& op, const Context& context) {
  const Path path = Choose(op, context).path;
  if (path == Path::kBlas) return BlasCanJoin(op, context);
  if (path == Path::kPieces || path == Path::kLarge) return true;
  return IsOneKernel(path) && IsJoin(op.join->function) &&
         (op.join->other.dtype == DType::kF32 || path == Path::kFp8);
}

bool CanNormalize(const Products& op, const Context& context) {
  const Path path = Choose(op, context).path;
  if (path == Path::kFp8) return op.k() <= kRoundNormColumns;
  if (op.x().dtype != DType::kF32) return false;
  if (path == Path::kPreparedStream || path == Path::kWgmma ||
      (path == Path::kPieces && IsTiled(op.linears.front().weight))) {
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
    case Path::kPreparedStream:
      return LaunchPreparedStream(op, context, scratch);
    case Path::kWgmma:
      return LaunchWgmma(op, context, scratch);
    case Path::kFp8:
      return LaunchFp8(op, context, scratch);
    case Path::kPieces:
      return LaunchPieces(op, context, scratch);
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
