// A convolution is a product for each image and group: its filters times the matrix of the image's
// patches, which is never stored. Groups of too few filters for a tile, as in a depthwise
// convolution, are computed directly, a few outputs to a thread.
#include "kernels/cuda/product/tiles.cuh"
#include "kernels/row_math.h"

namespace ballast::kernels::cuda {
namespace product {
namespace {

constexpr int kLeastTiledFilters = 4;
constexpr int kDirectPixels = 4;  // Of one plane, to a thread.

Sizes SizesOf(const Convolution& op) {
  return {op.batch * op.groups, op.out_channels / op.groups, op.out_size[0] * op.out_size[1],
          op.in_channels / op.groups * op.kernel[0] * op.kernel[1]};
}

// The top left corner of the patch under an output pixel.
struct Corner {
  int64_t y, x;
};

template <class Shape>
class PatchReader;

struct Images {
  explicit Images(const Convolution& op)
      : op(op),
        sizes(SizesOf(op)),
        channels(op.in_channels / op.groups),
        out_width(op.out_size[1]),
        kernel_height(std::max<int64_t>(op.kernel[0], 1)),
        kernel_width(std::max<int64_t>(op.kernel[1], 1)) {}

  BALLAST_DEVICE int64_t FirstFilter(unsigned item) const {
    return item % static_cast<unsigned>(op.groups) * sizes.m;
  }
  BALLAST_DEVICE int64_t FirstPixel(unsigned item) const {
    return item * channels * op.size[0] * op.size[1];
  }

  BALLAST_DEVICE Corner CornerOf(int64_t pixel) const {
    const auto [y, x] = out_width.Divide(pixel);
    return {y * op.stride[0] - op.padding[0], x * op.stride[1] - op.padding[1]};
  }

  BALLAST_DEVICE bool Inside(int axis, int64_t at) const {
    return static_cast<uint64_t>(at) < op.size[axis];
  }

  template <class Shape>
  BALLAST_DEVICE MatrixReader<Shape> Left(unsigned item, int64_t row, int rows) const {
    return {op.weight, (FirstFilter(item) + row) * sizes.k, sizes.k, 1, rows};
  }

  template <class Shape>
  BALLAST_DEVICE PatchReader<Shape> Right(unsigned item, int64_t pixel, int pixels) const {
    return {*this, item, pixel, pixels};
  }

  BALLAST_DEVICE float Bias(unsigned item, int64_t row) const {
    return LoadOr(op.bias, FirstFilter(item) + row, 0);
  }

  Convolution op;
  Sizes sizes;
  int64_t channels;  // Of a group.
  Divisor out_width;
  NarrowDivisor kernel_height;
  NarrowDivisor kernel_width;
};

// A thread keeps to one output pixel. The first threads of a warp work out where the warp's taps
// lie in a patch, and tell the others.
template <class Shape>
class PatchReader {
 public:
  BALLAST_DEVICE PatchReader(const Images& images, unsigned item, int64_t pixel, int pixels)
      : images_(images), corner_(images.CornerOf(pixel + min(Line(), pixels - 1))) {
    start_ = images.FirstPixel(item) + corner_.y * images.op.size[1] + corner_.x;
  }

  BALLAST_DEVICE void Fetch(int64_t k, int depth) {
    const Convolution& op = images_.op;
    const int own = Depth() + threadIdx.x % Shape::kFetched * kDepthStep;
    const auto [line, tap_x] = images_.kernel_width.Divide(static_cast<int32_t>(k) + own);
    const auto [channel, tap_y] = images_.kernel_height.Divide(line);
    const int64_t down = tap_y * op.dilation[0];
    const int64_t right = tap_x * op.dilation[1];
    const int64_t ahead = (channel * op.size[0] + down) * op.size[1] + right;
    fetched_.Load(op.x, [&](int i, int64_t& offset) {
      const int64_t y = corner_.y + __shfl_sync(kAllLanes, tap_y, i) * op.dilation[0];
      const int64_t x = corner_.x + __shfl_sync(kAllLanes, tap_x, i) * op.dilation[1];
      offset = start_ + __shfl_sync(kAllLanes, ahead, i);
      return Depth() + i * kDepthStep < depth && images_.Inside(0, y) && images_.Inside(1, x);
    });
  }

  BALLAST_DEVICE void Store(Shape& panel) const {
    fetched_.Store(images_.op.x.dtype, panel.values + Depth() * Shape::kPitch + Line(),
                   kDepthStep * Shape::kPitch);
  }

 private:
  static_assert(Shape::kLines % kWarpSize == 0 && Shape::kFetched <= kWarpSize);
  static constexpr int kDepthStep = kThreads / Shape::kLines;

  static BALLAST_DEVICE int Line() { return threadIdx.x % Shape::kLines; }
  static BALLAST_DEVICE int Depth() { return threadIdx.x / Shape::kLines; }

  const Images& images_;
  Corner corner_;
  int64_t start_;
  Fetched<Shape> fetched_;
};

// A thread's pixels are `shares` apart, so that neighbouring threads have neighbouring pixels.
template <class Pixel>
__global__ void __launch_bounds__(kThreads)
    ConvolveDirectly(const __grid_constant__ Images images, int shares, Divisor plane_shares,
                     Divisor filters, Divisor out_channels) {
  const Convolution& op = images.op;
  const auto narrow = [](const std::array<int64_t, 2>& pair) {
    return int2{static_cast<int>(pair[1]), static_cast<int>(pair[0])};
  };
  const int2 size = narrow(op.size);
  const int2 kernel = narrow(op.kernel);
  const int2 dilation = narrow(op.dilation);
  const auto [plane, share] =
      plane_shares.Divide(int64_t{BlockOfWhole(op.part)} * kThreads + threadIdx.x);
  const int64_t filter = out_channels.Divide(plane).remainder;
  int2 corners[kDirectPixels];
  Unrolled<kDirectPixels>([&](int i) {
    const Corner corner = images.CornerOf(min(share + i * shares, images.sizes.n - 1));
    corners[i] = {static_cast<int>(corner.x), static_cast<int>(corner.y)};
  });
  const Pixel* source =
      static_cast<const Pixel*>(op.x.data) + images.FirstPixel(filters.Divide(plane).quotient);
  int64_t tap = filter * images.sizes.k;
  AwaitPredecessor();
  if (plane >= op.batch * op.out_channels) return;

  const float bias = LoadOr(op.bias, filter, 0);
  float sums[kDirectPixels] = {};
#pragma unroll 1
  for (int channel = 0; channel < images.channels; ++channel, source += size.y * size.x) {
#pragma unroll 1
    for (int row = 0; row < kernel.y; ++row) {
#pragma unroll 1
      for (int column = 0; column < kernel.x; ++column, ++tap) {
        Pixel pixels[kDirectPixels];
        Unrolled<kDirectPixels>([&](int i) {
          const unsigned y = corners[i].y + row * dilation.y;
          const unsigned x = corners[i].x + column * dilation.x;
          pixels[i] = y < size.y && x < size.x ? source[y * size.x + x] : Pixel{};
        });
        const float weight = LoadFloat(op.weight.data, op.weight.dtype, tap);
        Unrolled<kDirectPixels>(
            [&](int i) { sums[i] = fmaf(static_cast<float>(pixels[i]), weight, sums[i]); });
      }
    }
  }
  WithConstantDType(op.out.dtype, [&](DType dtype) {
    Unrolled<kDirectPixels>([&](int i) {
      const int64_t pixel = share + i * shares;
      if (pixel < images.sizes.n)
        StoreFloat(op.out.data, dtype, plane * images.sizes.n + pixel, sums[i] + bias);
    });
  });
}

// ConvolveDirectly finds its way about a padded plane in 32 bits.
bool IsDirect(const Convolution& op) {
  const auto reach = [&](int axis) {
    const auto times = [](double a, double b) { return a * b; };
    return times(op.out_size[axis], op.stride[axis]) + times(op.kernel[axis], op.dilation[axis]) +
           static_cast<double>(op.padding[axis] + op.size[axis]);
  };
  return SizesOf(op).m < kLeastTiledFilters &&
         reach(0) * reach(1) < std::numeric_limits<int32_t>::max();
}

cudaError_t LaunchDirect(const Images& images, Context& context) {
  const Convolution& op = images.op;
  const auto kernel =
      WithFloatType(op.x.dtype, []<class Pixel>(Pixel) { return &ConvolveDirectly<Pixel>; });
  const auto shares = static_cast<int>(CeilDiv(images.sizes.n, kDirectPixels));
  const int64_t blocks = CeilDiv(op.batch * op.out_channels * shares, kThreads);
  return LaunchKernel(kernel, {Blocks(BlocksOfPart(blocks, op.part)), kThreads}, context, images,
                      shares, Divisor(shares), Divisor(images.sizes.m), Divisor(op.out_channels));
}

}  // namespace
}  // namespace product

int64_t ScratchBytes(const Convolution& op, const Context& context) {
  using namespace product;
  const Sizes sizes = SizesOf(op);
  return sizes.Empty() || IsDirect(op) ? 0 : MakePlan(sizes, context).ScratchBytes();
}

template <>
cudaError_t Launch(const Convolution& op, Context& context, Scratch scratch) {
  using namespace product;
  const Sizes sizes = SizesOf(op);
  if (sizes.Empty()) return cudaSuccess;
  if (sizes.k > std::numeric_limits<int32_t>::max() - kThreads) return cudaErrorInvalidValue;
  const Images images(op);
  if (IsDirect(op)) return LaunchDirect(images, context);
  return LaunchTiles(images, sizes, op.out, op.part, context, scratch);
}

}  // namespace ballast::kernels::cuda
