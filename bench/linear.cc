// ballast_bench linear: y = x W^T, by format, shape and number of tokens.
#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/commands.h"
#include "bench/comparison.h"
#include "bench/inputs.h"
#include "bench/peer.h"
#include "bench/resident.h"
#include "bench/timing.h"
#include "kernels/float16.h"
#include "kernels/formats/random_weights.h"

namespace ballast::bench {
namespace {

using kernels::Linear;

constexpr char kFormats[] =
    "q4_0,q4_1,q5_0,q5_1,q8_0,q8_1,q2_k,q3_k,q4_k,q5_k,q6_k,q8_k,iq4_nl,iq4_xs,mxfp4,"
    "iq1_s,iq1_m,iq2_xxs,iq2_xs,iq2_s,iq3_xxs,iq3_s,tq1_0,tq2_0,nvfp4,"
    "fp8_g128,fp8_g32,int8_g128,int8_g32,int4_g128,int4_g32,int4_g32f";
constexpr char kShapes[] = "4096x4096,14336x4096,4096x14336";
constexpr char kTokens[] = "1,2,4,8,16,32,64,128,512,2048";
constexpr float kWeightPeak = 0.1F;
// The formats behind the headline speed-up.
constexpr DType kCoreFormats[] = {DType::kQ4_0, DType::kQ4_1, DType::kQ5_0, DType::kQ5_1,
                                  DType::kQ8_0, DType::kQ2_K, DType::kQ3_K, DType::kQ4_K,
                                  DType::kQ5_K, DType::kQ6_K};
// Those that large mixtures are published in.
constexpr DType kLowBitFormats[] = {DType::kIQ1_S, DType::kIQ1_M,   DType::kIQ2_XXS, DType::kIQ2_XS,
                                    DType::kIQ2_S, DType::kIQ3_XXS, DType::kIQ3_S,   DType::kNVFP4};

struct Shape {
  int64_t n;
  int64_t k;
};

Shape ParseShape(const std::string& text) {
  const std::vector<int64_t> sides = ParseExtents(text, "4096x14336");
  return {sides[0], sides[1]};
}

// Compares a sample of op.y with float64, and returns the worst token's NMSE.
double SampledError(const Device& device, const Linear& op, const uint8_t* file,
                    const Activations& x) {
  const int64_t k = op.weight.columns;
  const std::vector<int64_t> rows = Spread(op.n, 67);
  std::vector<float> weights(rows.size() * k);
  for (size_t i = 0; i < rows.size(); ++i) {
    kernels::cpu::Decode(op.weight.dtype, file + ByteSize(op.weight.dtype, rows[i] * k), k,
                         &weights[i * k]);
  }

  double worst = 0;
  std::vector<float> input(k);
  std::vector<uint8_t> output(ByteSize(op.y.dtype, op.n));
  for (const int64_t token : Spread(op.m, 4)) {
    kernels::cpu::Decode(x.dtype, &x.host[ByteSize(x.dtype, token * k)], k, input.data());
    device.Copy(output.data(), static_cast<uint8_t*>(op.y.data) + token * output.size(),
                std::ssize(output));
    double error = 0;
    double energy = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      double want = 0;
      for (int64_t j = 0; j < k; ++j) want += double{weights[i * k + j]} * input[j];
      const double difference = LoadFloat(output.data(), op.y.dtype, rows[i]) - want;
      error += difference * difference;
      energy += want * want;
    }
    if (std::isnan(error)) return error;
    worst = std::max(worst, error / energy);
  }
  return worst;
}

double ContractBound(const Linear& op) {
  return (op.weight.dtype == DType::kF32 ? 1e-9 : 1e-5) + RoundingAllowance(op.y.dtype);
}

std::optional<Peer::Timing> TimePeer(Peer& peer, const Device& device, Linear op,
                                     const uint8_t* file, const Activations& x,
                                     const std::string& name) {
  const int64_t k = op.weight.columns;
  const Peer::Linear same = {.format = op.weight.dtype,
                             .n = op.n,
                             .k = k,
                             .m = op.m,
                             .weight = file,
                             .x = x.host.data(),
                             .copies = device.ColdCopies(ByteSize(op.weight.dtype, op.n * k))};
  return peer.Time(same, [&](float* y) {
    op.y.data = y;
    const double nmse = SampledError(device, op, file, x);
    RequireWithin(kPeerBound, nmse, "ggml's " + name);
    return nmse;
  });
}

std::string SummaryGroup(DType format, int64_t m) {
  if (std::ranges::count(kLowBitFormats, format) > 0) {
    return "low-bit formats, M=" + std::to_string(m);
  }
  const std::string formats = std::ranges::count(kCoreFormats, format) > 0 ? "core" : "other";
  return formats + " formats, " +
         (m == 1     ? "M=1"
          : m <= 16  ? "M=2-16"
          : m <= 128 ? "M=17-128"
                     : "M>128");
}

void CheckAndTime(Device& device, const ResidentCopies& copies, Shape shape, int64_t m,
                  const uint8_t* file, const Activations& x, Peer* peer, Comparison& comparison) {
  const Buffer y = device.Allocate(ByteSize(x.dtype, m * shape.n));
  std::vector<Linear> ops;
  for (const kernels::Matrix& weight : copies.matrices()) {
    ops.push_back(
        {.x = x.operand(), .weight = weight, .m = m, .n = shape.n, .y = {y.get(), x.dtype}});
  }
  const Linear& op = ops.back();
  const std::string name = std::string(Info(op.weight.dtype).name) + "\t" +
                           std::to_string(shape.n) + "\t" + std::to_string(shape.k) + "\t" +
                           std::to_string(m);
  device.Run(op);
  const double nmse = SampledError(device, op, file, x);
  RequireWithin(ContractBound(op), nmse, name);

  const double microseconds = device.Time(ops);
  const auto theirs = peer ? TimePeer(*peer, device, op, file, x, name) : std::nullopt;
  std::printf("%s\t%.2f\t", name.c_str(), microseconds);
  if (device.on_gpu()) {
    const double floor =
        Device::FloorMicroseconds(static_cast<double>(ByteSize(op.weight.dtype, shape.n * shape.k)),
                                  2 * static_cast<double>(m * shape.n * shape.k));
    std::printf("%.2f", floor / microseconds);
  }
  std::printf("\t%.1e", nmse);
  if (peer) comparison.PrintColumns(SummaryGroup(op.weight.dtype, m), name, microseconds, theirs);
  std::printf("\n");
  std::fflush(stdout);
}

// A large batch draws so much power that the card lowers its clock, and the next cases are slower
// too. So all the small batches are timed first, then the middling ones, and then the large.
std::vector<std::vector<int64_t>> LightestFirst(const std::vector<int64_t>& tokens) {
  std::vector<std::vector<int64_t>> passes(3);
  for (const int64_t m : tokens) passes[(m > 16 ? 1 : 0) + (m > 128 ? 1 : 0)].push_back(m);
  std::erase(passes, std::vector<int64_t>());
  return passes;
}

DType ParseFormat(const std::string& name, const std::vector<Shape>& shapes) {
  const DType dtype = ParseDType(name);
  if (!IsWeightFormat(dtype)) throw std::runtime_error(name + " is not a weight format");
  for (const Shape& shape : shapes) {
    if (shape.k % Info(dtype).block_values != 0) {
      throw std::runtime_error("k = " + std::to_string(shape.k) + " is not whole " + name +
                               " blocks of " + std::to_string(Info(dtype).block_values));
    }
  }
  return dtype;
}

}  // namespace

void BenchLinear(Flags& flags) {
  Device device;
  // The CPU would take hours over the whole table.
  const bool all = device.on_gpu();
  std::vector<Shape> shapes;
  for (const std::string& text : flags.TakeList("shapes", all ? kShapes : "4096x4096")) {
    shapes.push_back(ParseShape(text));
  }
  std::vector<int64_t> tokens;
  for (const std::string& text : flags.TakeList("m", all ? kTokens : "1,4,16")) {
    tokens.push_back(ParsePositive(text));
  }
  std::vector<DType> formats;
  for (const std::string& name : flags.TakeList("formats", kFormats)) {
    formats.push_back(ParseFormat(name, shapes));
  }
  const DType activations = ParseFloatType(flags.Take("activations", "f32"));
  const std::unique_ptr<Peer> peer = TakePeer(flags, device);
  if (peer && activations != DType::kF32) throw std::runtime_error("--peer needs f32 activations");
  flags.RejectUnknown();

  int64_t most_columns = 0;
  int64_t most_values = 0;
  for (const Shape& shape : shapes) {
    most_columns = std::max(most_columns, shape.k);
    most_values = std::max(most_values, shape.n * shape.k);
  }
  const Activations x(device, activations, std::ranges::max(tokens) * most_columns);

  std::printf("format\tn\tk\tm\tmicroseconds\tshare_of_h200_floor\tnmse%s\n",
              peer ? Comparison::kColumns : "");
  Comparison comparison;
  for (const std::vector<int64_t>& pass : LightestFirst(tokens)) {
    for (const DType format : formats) {
      const std::vector<uint8_t> file = Repeated(format, most_values, [&](int64_t values) {
        std::mt19937_64 random(2);
        return kernels::formats::RandomWeights(format, values, random, kWeightPeak);
      });
      for (const Shape& shape : shapes) {
        const ResidentCopies copies(device, {nullptr, format, shape.n, shape.k}, file.data(),
                                    device.ColdCopies(ByteSize(format, shape.n * shape.k)));
        for (const int64_t m : pass) {
          CheckAndTime(device, copies, shape, m, file.data(), x, peer.get(), comparison);
        }
      }
    }
  }
  comparison.PrintSummary();
}

}  // namespace ballast::bench
