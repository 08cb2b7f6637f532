// The ways to compute a Linear; linear.cc chooses. Each takes an op with at least one output.
//
// A path that needs scratch says how much, or gives nothing if it cannot work within the context's
// allowance. Every matrix has a path that needs none.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/linear/products.h"

namespace ballast::kernels::cuda {

// Tiles, read once for each 8 tokens.
cudaError_t LaunchStream(const Products& op, Context& context);

// Whether a block for each multiprocessor has room for the sums of kStreamTokens tokens.
bool StreamsInOneWave(const Products& op, const Context& context);

// The same for up to 8 tokens, after a launch that converts them.
std::optional<int64_t> PreparedStreamScratch(const Products& op, const Context& context);
cudaError_t LaunchPreparedStream(const Products& op, Context& context, Scratch scratch);

// Tiles, on Hopper.
int RowBlocksOfOnePanel(const Products& op, const Context& context);  // Or 0, if it takes several.
std::optional<int64_t> WgmmaScratch(const Products& op, const Context& context);
cudaError_t LaunchWgmma(const Products& op, Context& context, Scratch scratch);

// FP8 tiles on Hopper, for many tokens that may be rounded to FP8. It gives nothing for other ops.
std::optional<int64_t> Fp8Scratch(const Products& op, const Context& context);
cudaError_t LaunchFp8(const Products& op, Context& context, Scratch scratch);

// Tiles on other GPUs, and on Hopper 16-bit floats for one block of tokens.
bool FloatsSuitPieces(const Products& op, const Context& context);
std::optional<int64_t> PieceScratch(const Products& op, const Context& context);
cudaError_t LaunchPieces(const Products& op, Context& context, Scratch scratch);

// On Hopper, 16-bit floats for many tokens, where one launch can take the place of several.
bool SuitsLargePath(const Products& op, const Context& context);
cudaError_t LaunchLarge(const Products& op, Context& context);

// Any matrix, by cuBLASLt. A quantized one is decoded a panel at a time.
std::optional<int64_t> BlasScratch(const Products& op, const Context& context);
bool BlasCanJoin(const Products& op, const Context& context);
cudaError_t LaunchBlas(const Products& op, Context& context, Scratch scratch);

// The file's layout, read once for each 8 tokens.
cudaError_t LaunchDot(const Linear& op, Context& context);

// A few rows of floats, such as a router's, for a few tokens.
bool HasFewRows(const Linear& op);
cudaError_t LaunchFewRows(const Linear& op, Context& context);

// ---- What the paths share ----

inline constexpr int64_t kMaxGridRows = 65535;

// An In or an Out, `values` further on. An absent one stays absent.
template <class Array>
Array Advanced(Array array, int64_t values) {
  if (array.data == nullptr) return array;
  using Byte = std::conditional_t<std::is_same_v<Array, In>, const uint8_t, uint8_t>;
  return {static_cast<Byte*>(array.data) + ByteSize(array.dtype, values), array.dtype};
}

inline Epilogue EpilogueOf(const Linear& op) { return {op.bias, op.y, op.n, op.n}; }

inline Linear TokensOf(Linear op, int64_t first, int64_t count) {
  op.m = count;
  op.x = Advanced(op.x, first * op.weight.columns);
  op.y = Advanced(op.y, first * op.n);
  return op;
}

// Calls launch(first, count) for panels of `tokens` of the m tokens, or for the last one fewer.
template <class LaunchPanel>
cudaError_t ForEachTokenPanel(int64_t m, int64_t tokens, LaunchPanel launch) {
  for (int64_t first = 0; first < m; first += tokens) {
    BALLAST_CUDA_TRY(launch(first, std::min(tokens, m - first)));
  }
  return cudaSuccess;
}

// Lays arrays out one after another in scratch.
class ScratchLayout {
 public:
  // Returns the array's offset.
  int64_t Add(int64_t bytes) { return std::exchange(bytes_, bytes_ + RoundUp(bytes, kAlignment)); }
  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

template <class T>
T* At(Scratch scratch, int64_t offset) {
  return reinterpret_cast<T*>(static_cast<uint8_t*>(scratch.data) + offset);
}

}  // namespace ballast::kernels::cuda
