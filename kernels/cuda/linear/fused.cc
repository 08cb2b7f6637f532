// Divides FusedLinears into launches. What no product can take in gets a launch of its own.
#include <algorithm>

#include "kernels/cuda/cuda.h"
#include "kernels/cuda/linear/products.h"

namespace ballast::kernels::cuda {
namespace {

struct Launches {
  std::optional<Normalize> norm;
  std::vector<Products> products;
  std::optional<Elementwise> join;
};

bool CanShare(const Products& launch, const Linear& next, bool joined, const Context& context) {
  const Linear& first = launch.linears.front();
  return launch.linears.size() < kMaxProducts && next.weight.dtype == first.weight.dtype &&
         MultipliesTiles(first, context) && MultipliesTiles(next, context) &&
         (!joined || next.first_row % kTileRows == first.first_row % kTileRows);
}

void TakeInJoin(Launches& launches, const Context& context) {
  Products& last = launches.products.back();
  if (!launches.join || !MultipliesTiles(last.linears.back(), context)) return;
  const Elementwise& join = *launches.join;
  last.join = {join.function, static_cast<const float*>(join.a.array.data), join.out};
  launches.join.reset();
}

// Into every launch, or none.
void TakeInNorm(Launches& launches, const Context& context) {
  if (!launches.norm) return;
  const Normalize& norm = *launches.norm;
  if (norm.norm != Norm::kRms || norm.x.dtype != DType::kF32 || norm.weight.data == nullptr ||
      norm.weight.dtype != DType::kF32 || norm.bias.data != nullptr) {
    return;
  }
  std::vector<Products> normalizing = launches.products;
  for (Products& launch : normalizing) {
    launch.norm = {static_cast<const float*>(norm.weight.data), norm.epsilon};
    for (Linear& linear : launch.linears) linear.x = norm.x;
    if (!CanNormalize(launch, context)) return;
  }
  launches.products = std::move(normalizing);
  launches.norm.reset();
}

// The paths that multiply tiles start their successor only once they have x.
void LetLaunchesOverlap(std::vector<Products>& products, const Context& context) {
  for (size_t i = 1; i < products.size(); ++i) {
    if (!MultipliesTiles(products[i - 1].linears.front(), context)) continue;
    products[i - 1].is_overtaken = products[i].overtakes = true;
  }
}

Launches Divide(const FusedLinears& op, const Context& context) {
  Launches launches = {.norm = op.norm, .join = op.join};
  std::vector<Products>& products = launches.products;
  for (const Linear& linear : op.linears) {
    if (products.empty() || !CanShare(products.back(), linear, op.join.has_value(), context)) {
      products.emplace_back();
    }
    products.back().linears.push_back(linear);
  }
  TakeInJoin(launches, context);
  TakeInNorm(launches, context);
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
  return launches.join ? Launch(*launches.join, context, scratch) : cudaSuccess;
}

}  // namespace ballast::kernels::cuda
