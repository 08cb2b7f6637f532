// The ways to compute a routed product, and the passes around them; routed.cc chooses. Those
// that a plain Linear has too are planned beside it, in ../linear.
#pragma once

#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/routed/products.h"

namespace ballast::kernels::cuda {

// Tiles, read once for each two slots of a matrix. y has a row for each slot. `follows` says
// that the launch before is such a one, with the same routes.
inline constexpr int kMostStreamedSlots = kMaxChoices;
cudaError_t StreamRouted(const RoutedProducts& op, bool follows, Context& context);

// The same for a product with scales, which this applies too. y has a row for each token.
bool CanStreamAndMix(const RoutedProducts& op);
cudaError_t StreamAndMix(const RoutedProducts& op, bool follows, Context& context);

// The other paths need the slots sorted.
inline constexpr int kMostSortedSlots = 1 << 15;
cudaError_t Sort(const Routes& routes, const SortedSlots& sorted, Context& context);

// Tiles, on Hopper and on other GPUs. `activations` are the groups' in ActivationForm::kSwizzled,
// and `factors` and y are in sorted rows.
int WgmmaGroupSize(const RoutedProducts& op);
cudaError_t WgmmaRouted(const RoutedProducts& op, const SortedSlots& sorted,
                        const uint8_t* activations, const float* factors, Context& context);
cudaError_t MmaRouted(const RoutedProducts& op, const SortedSlots& sorted,
                      const uint8_t* activations, const float* factors, Context& context);

// F16 or BF16, where k is a multiple of 8, in groups of one of these sizes.
inline constexpr int kHalvesGroups[] = {8, 64};
cudaError_t HalvesRouted(const DotOperands& op, const SortedSlots& sorted, Context& context);

// Floats, or the file's layout, in groups of kDotTokens.
cudaError_t DotRouted(const DotOperands& op, const SortedSlots& sorted, Context& context);

cudaError_t Mix(const Mixture& mixture, int tokens, Context& context);

}  // namespace ballast::kernels::cuda
