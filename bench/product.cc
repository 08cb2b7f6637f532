// ballast_bench product: Product and Convolution, in the shapes of well-known models. Operands are
// not rotated, so those that fit the cache are warm.
#include <algorithm>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "bench/commands.h"
#include "bench/inputs.h"
#include "bench/timing.h"

namespace ballast::bench {
namespace {

using kernels::Convolution;
using kernels::Product;

// GPT-2's first feed-forward layer, the scores of a batch of BERT, and a large square.
constexpr char kGpuShapes[] =
    "1x1x3072x768,1x16x3072x768,1x128x3072x768,1x1024x3072x768,384x128x128x64,1x4096x4096x4096";
constexpr char kCpuShapes[] = "1x1x3072x768,1x128x3072x768,12x128x128x64";

struct Layer {
  const char* name;
  int64_t in_channels, out_channels, groups, height, width, kernel, stride, padding;
};

constexpr Layer kLayers[] = {
    {"vit_patches", 3, 768, 1, 224, 224, 16, 16, 0},   {"resnet_stem", 3, 64, 1, 224, 224, 7, 2, 3},
    {"resnet_3x3", 128, 128, 1, 28, 28, 3, 1, 1},      {"whisper", 512, 512, 1, 1, 3000, 3, 2, 1},
    {"depthwise_3x3", 144, 144, 144, 56, 56, 3, 1, 1},
};

// Checks the last row of an output of `rows` rows, and times the op.
template <class Op>
void Measure(Device& device, const std::string& name, Op op, int64_t rows, int64_t k,
             const std::vector<double>& last_row) {
  const int64_t count = rows * std::ssize(last_row);
  const Buffer out = device.Allocate(ByteSize(DType::kF32, count));
  op.out = {out.get(), DType::kF32};
  device.Run(op);
  RequireWithin(1e-9, RowError(device, op.out, count - std::ssize(last_row), last_row), name);
  const double microseconds = device.Time(std::vector(device.on_gpu() ? 4 : 1, op));
  std::printf("%s\t%.2f\t%.0f\n", name.c_str(), microseconds,
              2e-3 * static_cast<double>(count * k) / microseconds);
  std::fflush(stdout);
}

void MeasureProduct(Device& device, DType dtype, const std::string& shape) {
  const std::vector<int64_t> extents = ParseExtents(shape, "1x128x3072x768");
  const int64_t batch = extents[0];
  const int64_t m = extents[1];
  const int64_t n = extents[2];
  const int64_t k = extents[3];
  const Activations a(device, dtype, batch * m * k);
  const Activations b(device, dtype, batch * k * n);
  std::vector<double> want(n);
  for (int64_t i = 0; i < k * n; ++i)
    want[i % n] += a[(batch * m - 1) * k + i / n] * b[(batch - 1) * k * n + i];
  const Product op = {
      1, {batch}, m, n, k, {a.operand(), {m * k, k, 1}}, {b.operand(), {k * n, n, 1}}};
  Measure(device, shape, op, batch * m, k, want);
}

Convolution OpOf(const Layer& layer, int64_t batch) {
  const bool flat = layer.height == 1;
  const auto out_size = [&](int64_t size) {
    return (size + 2 * layer.padding - layer.kernel) / layer.stride + 1;
  };
  return {.batch = batch,
          .in_channels = layer.in_channels,
          .out_channels = layer.out_channels,
          .groups = layer.groups,
          .size = {layer.height, layer.width},
          .kernel = {flat ? 1 : layer.kernel, layer.kernel},
          .stride = {layer.stride, layer.stride},
          .padding = {flat ? 0 : layer.padding, layer.padding},
          .out_size = {flat ? 1 : out_size(layer.height), out_size(layer.width)}};
}

void MeasureLayer(Device& device, DType dtype, const Layer& layer, int64_t batch) {
  Convolution op = OpOf(layer, batch);
  const int64_t channels = op.in_channels / op.groups;
  const int64_t taps = op.kernel[0] * op.kernel[1];
  const int64_t k = channels * taps;
  const Activations x(device, dtype, batch * op.in_channels * layer.height * layer.width);
  const Activations weight(device, dtype, op.out_channels * k);
  op.x = x.operand();
  op.weight = weight.operand();
  std::vector<double> want(op.out_size[0] * op.out_size[1]);
  for (int64_t pixel = 0; pixel < std::ssize(want); ++pixel) {
    for (int64_t i = 0; i < k; ++i) {
      const int64_t plane = batch * op.in_channels - channels + i / taps;
      const int64_t row =
          pixel / op.out_size[1] * op.stride[0] + i % taps / op.kernel[1] - op.padding[0];
      const int64_t column =
          pixel % op.out_size[1] * op.stride[1] + i % op.kernel[1] - op.padding[1];
      if (row < 0 || row >= layer.height || column < 0 || column >= layer.width) continue;
      want[pixel] += weight[(op.out_channels - 1) * k + i] *
                     x[(plane * layer.height + row) * layer.width + column];
    }
  }
  Measure(device, std::to_string(batch) + "x" + layer.name, op, batch * op.out_channels, k, want);
}

}  // namespace

void BenchProduct(Flags& flags) {
  Device device;
  const DType dtype = ParseFloatType(flags.Take("dtype", "f32"));
  const bool layers = !flags.Has("shapes");
  const std::vector<std::string> shapes =
      flags.TakeList("shapes", device.on_gpu() ? kGpuShapes : kCpuShapes);
  flags.RejectUnknown();

  std::printf("case\tmicroseconds\tgigaflops\n");
  for (const std::string& shape : shapes) MeasureProduct(device, dtype, shape);
  if (!layers) return;
  for (const Layer& layer : kLayers) {
    MeasureLayer(device, dtype, layer, 1);
    if (device.on_gpu()) MeasureLayer(device, dtype, layer, 32);
  }
}

}  // namespace ballast::bench
