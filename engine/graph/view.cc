#include "engine/graph/view.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"

namespace ballast {

Dims Fixed(std::span<const int64_t> counts) {
  Dims dims;
  for (const int64_t count : counts) dims.push_back({count});
  return dims;
}

Dim Volume(std::span<const Dim> dims) {
  Dim volume;
  for (const Dim& dim : dims) volume = {volume.count * dim.count, std::max(volume.axis, dim.axis)};
  return volume;
}

std::optional<Dims> Broadcast(std::span<const Dim> a, std::span<const Dim> b) {
  if (a.size() < b.size()) std::swap(a, b);
  Dims shape(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) {
    Dim& dim = shape[a.size() - b.size() + i];
    if (dim == Dim{1}) dim = b[i];
    if (dim != b[i] && b[i] != Dim{1}) return std::nullopt;
  }
  return shape;
}

std::string ToString(std::span<const Dim> dims) {
  const auto append = [](std::string* text, const Dim& dim) {
    if (!dim.open() || dim.count != 1) *text += Cat(dim.count, dim.open() ? "*" : "");
    if (dim.open()) *text += dim.axis == Axis::kTokens ? "tokens" : "sequences";
  };
  return Cat("[", absl::StrJoin(dims, ",", append), "]");
}

View View::Dense(int buffer, DType dtype, Dims shape) {
  View view = {.buffer = buffer, .dtype = dtype, .shape = std::move(shape)};
  view.strides.resize(view.rank());
  int64_t stride = 1;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    if (view.shape[axis].open()) continue;
    view.strides[axis] = stride;
    stride *= std::max<int64_t>(view.shape[axis].count, 1);
  }
  if (const auto open = view.open_axis()) view.strides[*open] = stride;
  return view;
}

std::optional<int> View::open_axis() const {
  const auto found = std::ranges::find_if(shape, &Dim::open);
  if (found == shape.end()) return std::nullopt;
  return static_cast<int>(found - shape.begin());
}

bool View::IsDense() const {
  const View dense = Dense(buffer, dtype, shape);
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != Dim{1} && strides[axis] != dense.strides[axis]) return false;
  }
  return offset == 0;
}

bool View::LeadsWithOpenAxis() const {
  return Volume(std::span(shape).first(open_axis().value_or(0))) == Dim{1};
}

std::vector<int> View::MemoryOrder() const {
  std::vector<int> axes(rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [this](int axis) {
    return std::tuple(shape[axis].open(), strides[axis], -axis);
  });
  return axes;
}

View View::Permuted(std::span<const int> axes) const {
  View view = {.buffer = buffer, .dtype = dtype, .offset = offset};
  for (const int axis : axes) {
    view.shape.push_back(shape[axis]);
    view.strides.push_back(strides[axis]);
  }
  return view;
}

View View::Sliced(int axis, int64_t start, int64_t count, int64_t step) const {
  View view = *this;
  view.shape[axis] = {count};
  if (count > 0) view.offset += start * strides[axis];
  if (count > 1) view.strides[axis] *= step;
  return view;
}

View View::Expanded(const Dims& target) const {
  View view = {buffer, dtype, target, std::vector<int64_t>(target.size()), offset};
  const size_t added = target.size() - shape.size();
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] != Dim{1}) view.strides[added + axis] = strides[axis];
  }
  return view;
}

// Divides both shapes, from the inside out, into the shortest runs of axes that have equal sizes.
// Each run of the source must be evenly spaced.
std::optional<View> View::Reshaped(const Dims& target) const {
  View view = Dense(buffer, dtype, target);
  if (elements().count == 0) return view;
  view.offset = offset;

  // What holds for two tokens holds for any number.
  const auto size_of = [](Dim dim) { return BatchShape{.tokens = 2, .sequences = 2}.Size(dim); };
  int source_axis = rank();
  int64_t stride = 1;
  int64_t source_size = 1;  // Of the current run, so far.
  int64_t target_size = 1;
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    const int64_t size = size_of(target[axis]);
    if (source_size == target_size) source_size = target_size = 1;
    while (source_size < target_size * size) {
      if (shape[--source_axis] == Dim{1}) continue;
      if (source_size == 1) stride = strides[source_axis];
      if (strides[source_axis] != stride * source_size) return std::nullopt;
      source_size *= size_of(shape[source_axis]);
    }
    view.strides[axis] = stride * target_size;
    target_size *= size;
  }
  return view;
}

std::string View::ToString() const { return Cat(Info(dtype).name, ballast::ToString(shape)); }

}  // namespace ballast
