// Describes an attention problem apart from its layout, solves it in float64, and runs it on a
// backend in any layout.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <ostream>
#include <vector>

#include "tests/kernels/op_test.h"

namespace ballast::kernels {

struct AttentionProblem {
  struct Sequence {
    int queries;
    int keys;
  };

  Attention::Layout layout = Attention::Layout::kPaged;
  std::vector<Sequence> sequences;  // All alike if dense.
  int heads = 4;
  int kv_heads = 2;
  int head_size = 64;
  int value_size = 64;
  DType dtype = DType::kF16;
  DType paged_query_type = DType::kF32;
  DType output_type = DType::kF32;
  float scale = 0.125F;
  float soft_cap = 0;
  bool causal = false;
  int64_t window = 0;
  int padding_rows = 0;  // Ignored if dense.
  std::optional<DType> mask_type;
  std::array<int64_t, 4> mask_strides{};

  // Packed, whatever the layout: [tokens, heads, size].
  std::vector<double> q, k, v;
  std::vector<double> mask;
  std::vector<double> sinks;  // None, or one for each head.

  int MostQueries() const;
  int MostKeys() const;
  std::vector<int32_t> QueryStarts() const;
  std::vector<int32_t> KeyStarts() const;
};

std::ostream& operator<<(std::ostream& stream, const AttentionProblem& problem);

// The definition, one score at a time: [tokens, heads, value_size].
std::vector<double> ReferenceAttention(const AttentionProblem& problem);

// What a cache of that type holds of them.
Doubles AsCached(Doubles values, DType dtype);

class AttentionFixture : public OpTest {
 protected:
  // Draws q, k and v.
  void Fill(AttentionProblem& problem);

  // Draws a mask that hides a third of the keys and is broadcast along the axes not in `varies`.
  void AddMask(AttentionProblem& problem, DType type, std::array<bool, 4> varies);

  // Uploads the operands. A cache's pages are shuffled, and NaN wherever no token is.
  Attention Prepare(const AttentionProblem& problem);

  // Runs `op` into a new output, and returns it packed. Fails if a padding row was written.
  std::vector<double> Solve(const AttentionProblem& problem, Attention op);
  std::vector<double> Solve(const AttentionProblem& problem) {
    return Solve(problem, Prepare(problem));
  }

  static ::testing::AssertionResult IsSolution(const std::vector<double>& got,
                                               const AttentionProblem& problem);

  ::testing::AssertionResult SolvesRandomInputs(AttentionProblem problem) {
    Fill(problem);
    return IsSolution(Solve(problem), problem);
  }

 private:
  PagedCache FillCache(const AttentionProblem& problem, int64_t pages_per_sequence);
};

}  // namespace ballast::kernels
