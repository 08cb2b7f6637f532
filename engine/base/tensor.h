// A tensor's dtype and shape, known to be sound: Make() is the one place that checks ranks, signs,
// partial blocks and overflow, so arithmetic on a TensorType needs no checks of its own.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/base/status.h"
#include "kernels/dtype.h"

namespace ballast {

using Shape = std::vector<int64_t>;

class TensorType {
 public:
  // No product of a tensor's non-zero dimensions is larger, which leaves room in an int64_t to
  // multiply by an element's size and to add thousands of tensors up.
  static constexpr int64_t kMaxElements = int64_t{1} << 44;

  static absl::StatusOr<TensorType> Make(DType dtype, Shape shape);

  TensorType() = default;  // An F32 scalar.

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }

  // As a matrix: the leading dimensions flatten into rows.
  int64_t rows() const { return rows_; }
  int64_t columns() const { return shape_.empty() ? 1 : shape_.back(); }

  int64_t elements() const { return rows_ * columns(); }
  int64_t bytes() const { return ByteSize(dtype_, elements()); }

  // Such as "q4_k[4096,256]". An upload's checksum starts with this text.
  std::string ToString() const;

  bool operator==(const TensorType&) const = default;

 private:
  DType dtype_ = DType::kF32;
  Shape shape_;
  int64_t rows_ = 1;
};

struct NamedTensorType {
  std::string name;
  TensorType type;
};

}  // namespace ballast
