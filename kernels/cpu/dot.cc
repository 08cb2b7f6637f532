#include "kernels/cpu/dot.h"

#include "kernels/cpu/convert.h"
#include "kernels/cpu/groups.h"
#include "kernels/cpu/simd.h"

namespace ballast::kernels::cpu {
namespace {

using formats::kGroupSize;

constexpr int kPrefetchBytes = 1024;

// Adds up the products of groups with their part of the token.
template <class Isa>
class GroupDots {
 public:
  void Add(const formats::Group& group, const float* x, const DotInput::GroupSums& sums) {
    Floats halves[2];
    for (int half = 0; half < 2; ++half) {
      halves[half] = OctetOf<Isa>(group, 2 * half) * LoadLanes(x + 16 * half);
      if (half == 1 && group.scale.count == 1) halves[1] += halves[0];
      halves[half] += OctetOf<Isa>(group, 2 * half + 1) * LoadLanes(x + 16 * half + kLanes);
    }
    if (group.scale.count == 2) scaled_[0] += halves[0] * group.scale.of[0];
    scaled_[1] += halves[1] * group.scale.of[1];
    if (group.offset.count == 1) offsets_ += group.offset.of[0] * sums.whole;
    if (group.offset.count == 2) {
      offsets_ += group.offset.of[0] * sums.halves[0] + group.offset.of[1] * sums.halves[1];
    }
  }

  float Total() const { return SumLanes(scaled_[0] + scaled_[1]) + offsets_; }

 private:
  Floats scaled_[2] = {};
  float offsets_ = 0;
};

template <class F, class Isa>
float DotBlocks(const typename F::Block* blocks, int64_t count, const DotInput& input) {
  GroupDots<Isa> dots;
  const float* x = input.values.data();
  const DotInput::GroupSums* sums = input.sums.data();
  for (int64_t i = 0; i < count; ++i) {
    for (size_t byte = 0; byte < sizeof(blocks[i]); byte += kCacheLine) {
      Prefetch(blocks + i, kPrefetchBytes + byte);
    }
    ForEachGroup<F, Isa>(blocks[i], [&](const formats::Group& group) {
      dots.Add(group, x, *sums++);
      x += kGroupSize;
    });
  }
  return dots.Total();
}

float DotFloats(const In& weight, int64_t start, const DotInput& input) {
  float sum = 0;
  ForEachPiece(weight, start, std::ssize(input.values),
               [&](const float* weights, int64_t offset, int64_t size) {
                 const float* x = input.values.data() + offset;
                 sum += Sum(size, [=](int64_t i) { return weights[i] * x[i]; });
               });
  return sum;
}

}  // namespace

DotInput::DotInput(const In& x, int64_t start, int64_t count)
    : values(count), sums(count / kGroupSize) {
  LoadFloats(x, start, count, values.data());
  const float* group = values.data();
  for (GroupSums& sum : sums) {
    sum.halves[0] = SumLanes(LoadLanes(group) + LoadLanes(group + 8));
    sum.halves[1] = SumLanes(LoadLanes(group + 16) + LoadLanes(group + 24));
    sum.whole = sum.halves[0] + sum.halves[1];
    group += kGroupSize;
  }
}

void AddDots(const Matrix& weight, int64_t first_row, int64_t rows, const DotInput& x,
             float* sums) {
  if (IsFloat(weight.dtype)) {
    Vectorized([&] {
      for (int64_t i = 0; i < rows; ++i) {
        sums[i] += DotFloats({weight.data, weight.dtype}, (first_row + i) * weight.columns, x);
      }
    });
    return;
  }
  formats::WithFormat(weight.dtype, [&]<class F>(F) {
    const int64_t count = weight.columns / formats::kBlockValues<F>;
    const auto* blocks = static_cast<const typename F::Block*>(weight.data) + first_row * count;
    Vectorized([=, &x]<class Isa>(Isa) {
      for (int64_t i = 0; i < rows; ++i) sums[i] += DotBlocks<F, Isa>(blocks + i * count, count, x);
    });
  });
}

}  // namespace ballast::kernels::cpu
