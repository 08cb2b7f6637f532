// How vectorized code walks the groups of a block.
#pragma once

#include <array>
#include <bit>
#include <type_traits>

#include "kernels/cpu/simd.h"
#include "kernels/formats/formats.h"

namespace ballast::kernels::cpu {

using Unrolled =
    formats::List<formats::Q2_K, formats::Q3_K, formats::Q4_K, formats::Q5_K, formats::Q6_K>;

// Calls visit(group) for each formats::Group of `block`. Unrolling turns every shift and index in
// GroupAt() into a constant. It is slow to compile, so it is kept for where it counts.
template <class F, class Isa, class Visit>
void ForEachGroup(const typename F::Block& block, Visit visit) {
  if constexpr (std::is_same_v<Isa, Portable> || !Unrolled::Contains(F::kDType)) {
#pragma GCC unroll 1
    for (int group = 0; group < formats::kBlockGroups<F>; ++group) visit(F::GroupAt(block, group));
  } else {
#pragma GCC unroll 8
    for (int group = 0; group < formats::kBlockGroups<F>; ++group) visit(F::GroupAt(block, group));
  }
}

// Eight codes as floats, less their zero.
template <class Isa>
BALLAST_HOST_DEVICE Floats OctetOf(const formats::Group& group, int octet) {
  Floats codes = {};
  if (group.is_e4m3) {
    const auto halves = std::bit_cast<std::array<Half, kLanes>>(
        formats::E4M3Bits(ToShorts(group.codes.octets[octet])));
    float values[kLanes];
    Isa::Convert(halves.data(), values);
    return LoadLanes(values) * formats::kE4M3Factor;
  }
  Isa::Widen(group.codes.octets[octet], codes);
  return codes - group.zero;
}

}  // namespace ballast::kernels::cpu
