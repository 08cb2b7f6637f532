#include "engine/base/tensor.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "kernels/ops.h"

namespace ballast {

absl::StatusOr<TensorType> TensorType::Make(DType dtype, Shape shape) {
  if (shape.size() > kernels::kMaxRank) {
    return InvalidArgument("a tensor has ", shape.size(), " dimensions, and the most is ",
                           kernels::kMaxRank);
  }
  TensorType type;
  type.dtype_ = dtype;
  type.shape_ = std::move(shape);

  int64_t extent = 1;
  for (const int64_t dimension : type.shape_) {
    if (dimension < 0) return InvalidArgument(type.ToString(), " has a negative dimension");
    if (dimension > kMaxElements / extent) {
      return InvalidArgument(type.ToString(), " overflows: a tensor has at most ", kMaxElements,
                             " elements");
    }
    extent *= std::max<int64_t>(dimension, 1);
  }
  for (int axis = 0; axis + 1 < type.rank(); ++axis) type.rows_ *= type.shape_[axis];

  // Quantized blocks lie within a row; safetensors' sub-byte floats run on from row to row.
  const int block = Info(dtype).block_values;
  const int64_t run = IsQuantized(dtype) ? type.columns() : type.elements();
  if (run % block != 0) {
    return InvalidArgument(type.ToString(), " has a partial block: ", run, " is not a multiple of ",
                           block);
  }
  return type;
}

std::string TensorType::ToString() const {
  return Cat(Info(dtype_).name, "[", absl::StrJoin(shape_, ","), "]");
}

}  // namespace ballast
