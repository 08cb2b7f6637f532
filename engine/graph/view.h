// A value: a strided view of a buffer. Transposing, slicing and broadcasting change only the view.
//
// At most one of its dimensions is open, and that axis is the outermost in memory, wherever it
// stands in the shape. So strides do not depend on a batch's size, and the rows of one request are
// one run of bytes.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/base/tensor.h"

namespace ballast {

enum class Axis : uint8_t { kFixed, kTokens, kSequences };

// `count`, or if it is open, that many for each token or sequence.
struct Dim {
  int64_t count = 1;
  Axis axis = Axis::kFixed;

  bool open() const { return axis != Axis::kFixed; }
  bool operator==(const Dim&) const = default;
};

using Dims = std::vector<Dim>;

Dims Fixed(std::span<const int64_t> counts);

// Their product. At most one may be open.
Dim Volume(std::span<const Dim> dims);

// NumPy's rule. Absent if they disagree.
std::optional<Dims> Broadcast(std::span<const Dim> a, std::span<const Dim> b);

// Such as "[tokens,4096]".
std::string ToString(std::span<const Dim> dims);

// The sizes that a batch gives to what is open.
struct BatchShape {
  int64_t tokens = 0;
  int64_t sequences = 0;
  int64_t queries = 0;  // No sequence has more tokens.
  int64_t keys = 0;     // No KV cache will hold more. 0 without caches.

  int64_t Size(Axis axis) const {
    return axis == Axis::kFixed ? 1 : axis == Axis::kTokens ? tokens : sequences;
  }
  int64_t Size(Dim dim) const { return dim.count * Size(dim.axis); }

  auto operator<=>(const BatchShape&) const = default;
};

struct View {
  int buffer = -1;  // Negative for an optional operand that is absent.
  DType dtype = DType::kF32;
  Dims shape;
  std::vector<int64_t> strides;  // In elements, like the offset.
  int64_t offset = 0;

  // From the buffer's start, with no gaps: the open axis first, then the others in their order.
  static View Dense(int buffer, DType dtype, Dims shape);

  bool present() const { return buffer >= 0; }
  int rank() const { return static_cast<int>(shape.size()); }
  Dim elements() const { return Volume(shape); }
  Dim rows() const { return Volume(std::span(shape).first(shape.size() - 1)); }
  int64_t columns() const { return shape.back().count; }
  std::optional<int> open_axis() const;

  bool IsDense() const;
  // No axis but those of size 1 stands before the open one.
  bool LeadsWithOpenAxis() const;
  // Its axes, from the outermost in memory to the innermost.
  std::vector<int> MemoryOrder() const;

  // Axis i of the result is axes[i]. Those that are left out are taken at index 0.
  View Permuted(std::span<const int> axes) const;
  // `count` indices along a fixed axis, `step` apart.
  View Sliced(int axis, int64_t start, int64_t count, int64_t step = 1) const;
  // The shape must broadcast to `target`.
  View Expanded(const Dims& target) const;
  // Absent if that takes a copy. The sizes must agree, and so must those before the open axis.
  std::optional<View> Reshaped(const Dims& target) const;

  // Such as "f32[tokens,4096]".
  std::string ToString() const;

  bool operator==(const View&) const = default;
};

}  // namespace ballast
