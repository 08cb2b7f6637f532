// ballast_bench experts: a routed feed-forward block, from its router to its weighted sum.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>
#include <set>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "bench/commands.h"
#include "bench/comparison.h"
#include "bench/inputs.h"
#include "bench/peer.h"
#include "bench/resident.h"
#include "bench/timing.h"
#include "kernels/formats/random_weights.h"

namespace ballast::bench {
namespace {

using Doubles = std::vector<double>;
using Step = std::variant<kernels::Router, kernels::RoutedFeedForward>;

// Those of Qwen3-30B-A3B, gpt-oss-20b and Mixtral 8x7B.
constexpr char kBlocks[] = "q4_k:128x8x2048x768,mxfp4:32x4x2880x2880,q4_k:8x2x4096x14336";
constexpr char kTokens[] = "1,8,64,512,2048";
constexpr int64_t kMostResidentBytes = int64_t{4} << 30;
constexpr int kSteps = std::variant_size_v<Step>;

struct BlockShape {
  std::string name;
  DType format;
  int experts;
  int used;
  int64_t width;
  int64_t hidden;

  int64_t MatrixValues() const { return width * hidden; }
  int64_t ExpertBytes() const { return 3 * ByteSize(format, MatrixValues()); }
};

BlockShape ParseBlock(const std::string& text) {
  const std::vector<std::string> parts = Split(text, ':');
  if (parts.size() != 2) throw std::runtime_error(text + " is not like q4_k:128x8x2048x768");
  const DType format = ParseDType(parts[0]);
  const std::vector<int64_t> sizes = ParseExtents(parts[1], "128x8x2048x768");
  if (!IsWeightFormat(format)) throw std::runtime_error(parts[0] + " is not a weight format");
  if (sizes[0] > kernels::kMaxRoutedMatrices ||
      sizes[1] > std::min<int64_t>(sizes[0], kernels::kMaxChoices)) {
    throw std::runtime_error(text + " has or uses too many experts");
  }
  if (std::gcd(sizes[2], sizes[3]) % Info(format).block_values != 0) {
    throw std::runtime_error(text + " has rows that are not whole blocks");
  }
  return {text, format, static_cast<int>(sizes[0]), static_cast<int>(sizes[1]), sizes[2], sizes[3]};
}

std::vector<uint8_t> RandomFile(DType format, int64_t count, float peak) {
  return Repeated(format, count, [&](int64_t values) {
    std::mt19937_64 random(2);
    return kernels::formats::RandomWeights(format, values, random, peak);
  });
}

// Rows [first, first + rows) of a matrix of x's width, times x.
Doubles Multiplied(DType format, const uint8_t* file, int64_t first, int64_t rows,
                   const Doubles& x) {
  const int64_t k = std::ssize(x);
  std::vector<float> row(k);
  Doubles y;
  for (int64_t i = first; i < first + rows; ++i) {
    kernels::cpu::Decode(format, file + ByteSize(format, i * k), k, row.data());
    y.push_back(std::transform_reduce(row.begin(), row.end(), x.begin(), 0.0));
  }
  return y;
}

// One block's weights, in enough copies to keep the cache cold even for one token.
class Block {
 public:
  Block(const Device& device, const BlockShape& shape)
      : shape_(shape),
        copies_(std::min(device.ColdCopies(shape.used * shape.ExpertBytes()),
                         CeilDiv(kMostResidentBytes, shape.experts * shape.ExpertBytes()))),
        router_file_(RandomFile(DType::kF32, shape.experts * shape.width, 0.05F)),
        file_(RandomFile(shape.format, (shape.experts + 2) * shape.MatrixValues(), 0.1F)),
        router_(device, {nullptr, DType::kF32, shape.experts, shape.width}, router_file_.data(),
                copies_),
        gate_(device, Stacked(shape.hidden, shape.width), File(0), copies_),
        up_(device, Stacked(shape.hidden, shape.width), File(1), copies_),
        down_(device, Stacked(shape.width, shape.hidden), File(2), copies_) {}

  // Prints a row of the table.
  void CheckAndTime(Device& device, const Activations& x, int64_t m, Peer* peer,
                    Comparison& comparison) const {
    std::vector<Buffer> buffers;
    const auto floats = [&](int64_t for_each_token) {
      buffers.push_back(device.Allocate(ByteSize(DType::kF32, m * for_each_token)));
      return kernels::Out{buffers.back().get()};
    };
    const int used = shape_.used;
    const int64_t hidden = used * shape_.hidden;
    const kernels::Out logits = floats(shape_.experts);
    const kernels::Out top = floats(used);
    const kernels::Out scales = floats(used);
    const kernels::Out y = floats(shape_.width);
    auto* chosen = static_cast<int32_t*>(floats(used).data);
    const Buffer fault = device.Upload(std::vector<kernels::IndexFault>(1));

    kernels::RoutedFeedForward experts;
    experts.gate = {.x = x.operand(),
                    .indices = {chosen, DType::kI32},
                    .m = m,
                    .choices = used,
                    .matrices = shape_.experts,
                    .n = shape_.hidden,
                    .y = floats(hidden),
                    .fault = reinterpret_cast<kernels::IndexFault*>(fault.get())};
    kernels::RoutedLinear& up = experts.up.emplace(experts.down = experts.gate);
    up.y = floats(hidden);
    const kernels::Out joined = floats(hidden);
    experts.activation = kernels::Elementwise{.function = kernels::Function::kSwiGlu,
                                              .shape = {m * hidden},
                                              .a = {.array = {experts.gate.y.data}, .strides = {1}},
                                              .b = {.array = {up.y.data}, .strides = {1}},
                                              .out = joined};
    experts.joins = true;
    experts.down.x = {joined.data};
    experts.down.x_by_choice = true;
    experts.down.n = shape_.width;
    experts.down.scales = {scales.data};
    experts.down.y = y;

    std::vector<Step> steps;
    std::vector<Step> routing;
    for (int64_t i = 0; i < copies_; ++i) {
      routing.emplace_back(kernels::Router{
          .scores = {x.operand(), router_.matrices()[i], m, 0, shape_.experts, {}, logits},
          .choice = {{{logits.data}, m, shape_.experts, used, top, chosen},
                     {{top.data}, m, used, 1, scales}}});
      experts.gate.weight = gate_.matrices()[i];
      up.weight = up_.matrices()[i];
      experts.down.weight = down_.matrices()[i];
      steps.insert(steps.end(), {routing.back(), experts});
    }
    const double microseconds = device.Time(steps) * kSteps;
    const Doubles want = Expected(x, m - 1);
    const double nmse = RowError(device, y, (m - 1) * shape_.width, want);
    RequireWithin(1e-5, nmse, shape_.name);

    std::vector<int32_t> choices(m * used);
    device.Copy(choices.data(), chosen, ByteSize(DType::kI32, m * used));
    const int64_t busy = std::ssize(std::set(choices.begin(), choices.end()));
    const double floor =
        Device::FloorMicroseconds(static_cast<double>(busy * shape_.ExpertBytes()),
                                  6 * static_cast<double>(m * used * shape_.MatrixValues()));
    const std::string name = shape_.name + "\t" + std::to_string(m);
    std::printf("%s\t%s\t%.1f\t%.1f\t", name.c_str(), std::to_string(busy).c_str(), microseconds,
                device.Time(routing));
    if (device.on_gpu()) std::printf("%.2f", floor / microseconds);
    std::printf("\t%.1e", nmse);
    if (peer != nullptr) {
      const auto theirs = peer->Time(ForPeer(x, m), [&](float* result) {
        const double error = RowError(device, {result}, (m - 1) * shape_.width, want);
        RequireWithin(kPeerBound, error, "ggml's " + name);
        return error;
      });
      comparison.PrintColumns("M=" + std::to_string(m), name, microseconds, theirs);
    }
    std::printf("\n");
    std::fflush(stdout);
  }

 private:
  static constexpr int64_t kCheckedOutputs = 128;

  kernels::Matrix Stacked(int64_t n, int64_t k) const {
    return {nullptr, shape_.format, shape_.experts * n, k};
  }

  // The gate's, up's and down's weights start one matrix apart.
  const uint8_t* File(int weight) const {
    return file_.data() + ByteSize(shape_.format, weight * shape_.MatrixValues());
  }

  Peer::Experts ForPeer(const Activations& x, int64_t m) const {
    return {.format = shape_.format,
            .experts = shape_.experts,
            .used = shape_.used,
            .width = shape_.width,
            .hidden = shape_.hidden,
            .m = m,
            .router = router_file_.data(),
            .gate = File(0),
            .up = File(1),
            .down = File(2),
            .x = x.host.data(),
            .copies = copies_};
  }

  // A token's first outputs, in float64.
  Doubles Expected(const Activations& all, int64_t token) const {
    Doubles x;
    for (int64_t i = 0; i < shape_.width; ++i) x.push_back(all[token * shape_.width + i]);
    const Doubles logits = Multiplied(DType::kF32, router_file_.data(), 0, shape_.experts, x);
    std::vector<int64_t> chosen(shape_.experts);
    std::iota(chosen.begin(), chosen.end(), 0);
    std::ranges::stable_sort(chosen, std::greater(), [&](int64_t i) { return logits[i]; });
    chosen.resize(shape_.used);
    double total = 0;
    for (const int64_t expert : chosen) total += std::exp(logits[expert]);

    Doubles y(std::min(shape_.width, kCheckedOutputs));
    for (const int64_t expert : chosen) {
      const int64_t first = expert * shape_.hidden;
      const Doubles gate = Multiplied(shape_.format, File(0), first, shape_.hidden, x);
      Doubles up = Multiplied(shape_.format, File(1), first, shape_.hidden, x);
      for (size_t i = 0; i < up.size(); ++i) up[i] *= gate[i] / (1 + std::exp(-gate[i]));
      const Doubles down =
          Multiplied(shape_.format, File(2), expert * shape_.width, std::ssize(y), up);
      for (size_t i = 0; i < y.size(); ++i) y[i] += std::exp(logits[expert]) / total * down[i];
    }
    return y;
  }

  BlockShape shape_;
  int64_t copies_;
  std::vector<uint8_t> router_file_;
  std::vector<uint8_t> file_;
  ResidentCopies router_, gate_, up_, down_;
};

}  // namespace

void BenchExperts(Flags& flags) {
  Device device;
  // The CPU would take many minutes over the whole table.
  const bool all = device.on_gpu();
  std::vector<BlockShape> shapes;
  for (const std::string& text : flags.TakeList("blocks", all ? kBlocks : "q4_k:16x4x2048x768")) {
    shapes.push_back(ParseBlock(text));
  }
  std::vector<int64_t> tokens;
  for (const std::string& text : flags.TakeList("m", all ? kTokens : "1,8")) {
    tokens.push_back(ParsePositive(text));
  }
  const std::unique_ptr<Peer> peer = TakePeer(flags, device);
  flags.RejectUnknown();

  std::printf("block\tm\texperts_in_use\tmicroseconds\trouter_alone\tshare_of_h200_floor\tnmse%s\n",
              peer ? Comparison::kColumns : "");
  Comparison comparison;
  for (const BlockShape& shape : shapes) {
    const Block block(device, shape);
    const Activations x(device, DType::kF32, std::ranges::max(tokens) * shape.width);
    for (const int64_t m : tokens) block.CheckAndTime(device, x, m, peer.get(), comparison);
  }
  comparison.PrintSummary();
}

}  // namespace ballast::bench
