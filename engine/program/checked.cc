#include "engine/program/checked.h"

namespace ballast {

int64_t Frame::Extent(const ValueType& value, int begin, int end) const {
  int64_t extent = 1;
  for (int axis = begin; axis < end; ++axis) extent *= shape.Size(value.shape[axis]);
  return extent;
}

kernels::PagedCache Frame::Cache(const std::string& layer) const {
  const CacheLayout::Layer& layout = cache_layout->layers.at(layer);
  return {.pages = tables.pages,
          .pages_per_sequence = shape.pages_per_sequence(),
          .key_offset = layout.key_offset,
          .value_offset = layout.value_offset,
          .dtype = layout.dtype};
}

absl::StatusOr<TensorType> Resolve(const ValueType& type, const BatchShape& shape) {
  Shape dimensions = type.shape;
  if (type.open_axis() != 0) dimensions[0] = shape.Size(dimensions[0]);
  return TensorType::Make(type.dtype, std::move(dimensions));
}

}  // namespace ballast
