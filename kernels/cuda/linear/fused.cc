// Divides FusedLinears into launches. What no product can take in gets a launch of its own.
#include <algorithm>
#include <numeric>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/products.h"

namespace ballast::kernels::cuda {
namespace {

struct Launches {
  std::optional<Normalize> norm;
  std::vector<Products> products;
  std::optional<Elementwise> join;
  std::optional<Normalize> last_norm;
};

// Adds a linear to a launch, if it can. Two that are joined must start alike within a tile.
bool TakeInLinear(Products& launch, const Linear& next, bool joined, const Context& context) {
  Products shared = launch;
  shared.linears.push_back(next);
  const bool alike = next.first_row % kTileRows == launch.linears.front().first_row % kTileRows;
  if ((joined && !alike) || !CanShare(shared, context)) return false;
  launch = std::move(shared);
  return true;
}

void TakeInJoin(Launches& launches, const Context& context) {
  if (!launches.join) return;
  const Elementwise& join = *launches.join;
  Products joining = launches.products.back();
  joining.join = {join.function, IsJoin(join.function) ? join.a.array : In{}, join.out};
  if (!CanJoin(joining, context)) return;
  launches.products.back() = std::move(joining);
  launches.join.reset();
}

// Into every launch, or none.
void TakeInNorm(Launches& launches, const Context& context) {
  if (!launches.norm) return;
  const Normalize& norm = *launches.norm;
  if (norm.norm != Norm::kRms || norm.weight.data == nullptr || norm.bias.data != nullptr ||
      (norm.x.dtype != DType::kF32 && norm.x.dtype != norm.out.dtype)) {
    return;
  }
  std::vector<Products> normalizing = launches.products;
  for (Products& launch : normalizing) {
    launch.norm = {norm.weight.data, norm.epsilon, norm.weight.dtype};
    for (Linear& linear : launch.linears) linear.x = norm.x;
    if (!CanNormalize(launch, context)) return;
  }
  launches.products = std::move(normalizing);
  launches.norm.reset();
}

void TakeInLastNorm(Launches& launches, const Context& context) {
  if (!launches.last_norm || launches.join) return;
  Products normalizing = launches.products.back();
  normalizing.last_norm = launches.last_norm;
  if (!CanNormalizeLast(normalizing, context)) return;
  launches.products.back() = std::move(normalizing);
  launches.last_norm.reset();
}

// The paths that multiply tiles start their successor only once they have x.
void LetLaunchesOverlap(std::vector<Products>& products, const Context& context) {
  for (size_t i = 1; i < products.size(); ++i) {
    if (!MultipliesTiles(products[i - 1].linears.front(), context)) continue;
    products[i - 1].is_overtaken = products[i].overtakes = true;
    products[i].has_columns = PreparesColumns(products[i - 1], context);
  }
  std::vector<int> blocks;
  for (const Products& launch : products) blocks.push_back(WgmmaRowBlocks(launch, context));
  if (std::ranges::count(blocks, 0) > 0) return;
  for (int i = 0; i < std::ssize(products); ++i) {
    products[i].blocks_before = std::reduce(blocks.begin(), blocks.begin() + i);
    products[i].blocks_after = std::reduce(blocks.begin() + i + 1, blocks.end());
  }
}

Launches Divide(const FusedLinears& op, const Context& context) {
  Launches launches = {.norm = op.norm, .join = op.join, .last_norm = op.last_norm};
  std::vector<Products>& products = launches.products;
  for (const Linear& linear : op.linears) {
    if (products.empty() || !TakeInLinear(products.back(), linear, op.join.has_value(), context)) {
      products.push_back({.linears = {linear}});
    }
  }
  TakeInJoin(launches, context);
  TakeInNorm(launches, context);
  TakeInLastNorm(launches, context);
  if (!op.join) LetLaunchesOverlap(products, context);
  return launches;
}

}  // namespace

int64_t ScratchBytes(const FusedLinears& op, const Context& context) {
  int64_t bytes = 0;
  for (const Products& launch : Divide(op, context).products) {
    bytes = std::max(bytes, ScratchBytes(launch, context));
  }
  return bytes;
}

template <>
cudaError_t Launch(const FusedLinears& op, Context& context, Scratch scratch) {
  const Launches launches = Divide(op, context);
  if (launches.norm) BALLAST_CUDA_TRY(Launch(*launches.norm, context, scratch));
  for (const Products& launch : launches.products) {
    BALLAST_CUDA_TRY(Launch(launch, context, scratch));
  }
  if (launches.join) BALLAST_CUDA_TRY(Launch(*launches.join, context, scratch));
  return launches.last_norm ? Launch(*launches.last_norm, context, scratch) : cudaSuccess;
}

}  // namespace ballast::kernels::cuda
