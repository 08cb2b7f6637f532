#include "kernels/cuda/map/walk.cuh"
#include "kernels/cuda/product/tiles.cuh"
#include "kernels/functions.h"

namespace ballast::kernels::cuda {
namespace product {
namespace {

struct Matrices {
  int rank;
  Walk<int64_t> batch;
  Strided a, b;

  template <class Shape>
  BALLAST_DEVICE MatrixReader<Shape> Left(unsigned item, int64_t row, int rows) const {
    const int64_t stride = a.strides[rank];
    return {a.array, batch.Offset(item, a.strides) + row * stride, stride, a.strides[rank + 1],
            rows};
  }

  template <class Shape>
  BALLAST_DEVICE MatrixReader<Shape> Right(unsigned item, int64_t column, int columns) const {
    const int64_t stride = b.strides[rank + 1];
    return {b.array, batch.Offset(item, b.strides) + column * stride, stride, b.strides[rank],
            columns};
  }

  BALLAST_DEVICE float Bias(unsigned /*item*/, int64_t /*row*/) const { return 0; }
};

Sizes SizesOf(const Product& op) { return {ElementCount(op.rank, op.batch), op.m, op.n, op.k}; }

}  // namespace
}  // namespace product

int64_t ScratchBytes(const Product& op, const Context& context) {
  const product::Sizes sizes = product::SizesOf(op);
  return sizes.Empty() ? 0 : MakePlan(sizes, context).ScratchBytes();
}

template <>
cudaError_t Launch(const Product& op, Context& context, Scratch scratch) {
  const product::Sizes sizes = product::SizesOf(op);
  if (sizes.Empty()) return cudaSuccess;
  const product::Matrices operands = {op.rank, {op.rank, op.batch}, op.a, op.b};
  return LaunchTiles(operands, sizes, op.out, op.part, context, scratch);
}

}  // namespace ballast::kernels::cuda
