#include "engine/graph/sizes.h"

#include <algorithm>

namespace ballast {
namespace {

absl::StatusOr<int64_t> Calculate(kernels::Function function, int64_t a, int64_t b) {
  using enum kernels::Function;
  constexpr int64_t kLargest = int64_t{1} << 61;
  const auto in_range = [](__int128_t number) { return number > -kLargest && number < kLargest; };
  const bool divides = function == kFloorDiv || function == kMod;
  if (divides && b == 0) return InvalidArgument("it divides by zero");

  const __int128_t wide = a;
  const __int128_t remainder = divides ? (wide % b + b) % b : 0;  // With the sign of b.
  __int128_t result = 0;
  switch (function) {
      // clang-format off
    case kAdd: result = wide + b; break;
    case kSub: result = wide - b; break;
    case kMul: result = wide * b; break;
    case kFloorDiv: result = (wide - remainder) / b; break;
    case kMod: result = remainder; break;
    case kMin: result = std::min(a, b); break;
    case kMax: result = std::max(a, b); break;
      // clang-format on
    default:
      return InvalidArgument("its function is not one for sizes");
  }
  if (!in_range(result)) return InvalidArgument("it overflows");
  return static_cast<int64_t>(result);
}

absl::StatusOr<int64_t> Apply(const SizeRule& rule, std::optional<int64_t> axis,
                              std::span<const int64_t> earlier) {
  if (rule.function) {
    BALLAST_ASSIGN_OR_RETURN(const int64_t a, Substitute(rule.a, earlier));
    BALLAST_ASSIGN_OR_RETURN(const int64_t b, Substitute(rule.b, earlier));
    return Calculate(*rule.function, a, b);
  }
  if (!axis) return InvalidArgument("no input has it");
  const int64_t least = std::max<int64_t>(rule.least, 0);
  if (*axis < least) return InvalidArgument("it is ", *axis, ", and must be at least ", least);
  if (*axis > rule.most)
    return InvalidArgument("it is ", *axis, ", and may be at most ", rule.most);
  return *axis;
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ComputeSizes(std::span<const SizeRule> rules,
                                                  std::span<const std::optional<int64_t>> axes) {
  std::vector<int64_t> sizes;
  for (size_t i = 0; i < rules.size(); ++i) {
    const absl::StatusOr<int64_t> size = Apply(rules[i], axes[i], sizes);
    if (!size.ok()) {
      return InContext(rules[i].function ? Cat("size ", i) : Cat("axis ", Quote(rules[i].name)),
                       size.status());
    }
    sizes.push_back(*size);
  }
  return sizes;
}

absl::StatusOr<int64_t> Substitute(int64_t number, std::span<const int64_t> sizes) {
  if (!StandsForSize(number)) return number;
  const int64_t index = number - kFirstSize;
  if (index < std::ssize(sizes)) return sizes[index];
  return InvalidArgument("it refers to size ", index, ", which is not defined before it");
}

}  // namespace ballast
