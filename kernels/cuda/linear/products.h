// What one launch computes: a Linear, or a few that share x.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/operands.h"

namespace ballast::kernels::cuda {

struct Products {
  // Where the last linear's sums go instead of its y: out = function(other, sums + bias).
  struct Join {
    Function function;  // One that IsJoin(), or one that IsActivation() and has no `other`.
    In other;
    Out out;
  };

  std::vector<Linear> linears;  // Of one x and one format, and at most kMaxProducts.
  RmsNorm norm;                 // Optional. It applies to x.
  std::optional<Join> join;
  std::optional<Normalize> last_norm;  // Of the join's out. Only the large path takes one.
  // Whether it may run beside the launch before it, and whether the next may beside it: they have
  // one x, and neither reads what the other writes.
  bool overtakes = false;
  bool is_overtaken = false;
  bool has_columns = false;  // The launch before has left its PreparedColumns in scratch.
  // If launches of one x all take wgmma, they divide the GPU between them. The first converts x for
  // all. These count the WgmmaRowBlocks() of those before this one, and of those after it.
  int blocks_before = 0;
  int blocks_after = 0;

  In x() const { return linears.front().x; }
  int64_t m() const { return linears.front().m; }
  int64_t k() const { return linears.front().weight.columns; }

  // Two linears that start alike within a tile, where the first one's y is the join's `other`. The
  // thread that has an output of the first gets the same output of the second.
  bool paired() const { return join && linears.size() == 2; }
  // How many of the linears are dealt out among blocks: a pair goes together.
  int shares() const { return paired() ? 1 : static_cast<int>(linears.size()); }

  Products Tokens(int64_t first, int64_t count) const;

  // For a kernel. The path then says which blocks take each.
  TiledProducts Tiled() const;
};

// Whether it takes a kernel that multiplies tiles as they are stored.
bool MultipliesTiles(const Linear& op, const Context& context);

// Whether it leaves PreparedColumns at the start of scratch.
bool PreparesColumns(const Products& op, const Context& context);

// If it takes wgmma in one launch, how many blocks of rows that has. Otherwise 0.
int WgmmaRowBlocks(const Products& op, const Context& context);

// Whether the path that it would take can take all its linears, apply its join, and apply each
// norm.
bool CanShare(const Products& op, const Context& context);
bool CanJoin(const Products& op, const Context& context);
bool CanNormalize(const Products& op, const Context& context);
bool CanNormalizeLast(const Products& op, const Context& context);

int64_t ScratchBytes(const Products& op, const Context& context);
cudaError_t Launch(const Products& op, Context& context, Scratch scratch);

}  // namespace ballast::kernels::cuda
