// ballast_bench adapters: what low-rank updates add to the Linears of one layer of Llama 3 8B.
#include <algorithm>
#include <cstdio>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/commands.h"
#include "bench/inputs.h"
#include "bench/resident.h"
#include "bench/timing.h"
#include "kernels/formats/random_weights.h"

namespace ballast::bench {
namespace {

struct LinearGroup {
  const char* name;
  int64_t k;
  std::vector<int64_t> widths;
  std::optional<kernels::Function> join;
};

struct AdapterCase {
  std::string name;
  int64_t sequences, tokens, adapters, rank;

  int64_t m() const { return sequences * tokens; }
};

AdapterCase ParseAdapterCase(const std::string& text) {
  const std::vector<int64_t> sizes = ParseExtents(text, "64x1x64x16");
  if (sizes[2] > sizes[0] || sizes[3] > kernels::kMaxAdapterRank) {
    throw std::runtime_error(text + " has more adapters than sequences, or too high a rank");
  }
  return {text, sizes[0], sizes[1], sizes[2], sizes[3]};
}

// Copies of the group's weights and of each adapter, as many as keep the cache cold.
class AdaptedGroup {
 public:
  AdaptedGroup(const Device& device, const LinearGroup& group, DType dtype)
      : group_(group), dtype_(dtype) {
    const int64_t values = group.widths.front() * group.k;
    copies_ = device.ColdCopies(ByteSize(kFormat, values));
    const auto file = Repeated(kFormat, values, [](int64_t count) {
      std::mt19937_64 random(2);
      return kernels::formats::RandomWeights(kFormat, count, random, 0.1F);
    });
    weights_.reserve(group.widths.size());
    for (const int64_t n : group.widths) {
      weights_.emplace_back(device, kernels::Matrix{nullptr, kFormat, n, group.k}, file.data(),
                            copies_);
    }
  }

  // Prints a row of the table. Every matrix is a stretch of `pool`.
  void Time(Device& device, const AdapterCase& batch, const Activations& x,
            const Activations& pool) const {
    const int64_t m = batch.m();
    std::vector<int32_t> starts;
    std::vector<int32_t> owners;
    for (int32_t s = 0; s <= batch.sequences; ++s) {
      starts.push_back(static_cast<int32_t>(owners.size()));
      owners.resize(owners.size() + batch.tokens, s);
    }
    std::vector<Buffer> buffers;
    const auto held = [&](Buffer buffer) -> void* {
      return buffers.emplace_back(std::move(buffer)).get();
    };
    const auto floats = [&](int64_t n) {
      return kernels::Out{held(device.Allocate(ByteSize(DType::kF32, m * n)))};
    };

    kernels::AdaptedLinears op;
    kernels::LowRank update = {
        .x = x.operand(),
        .m = m,
        .k = group_.k,
        .stride = 1,
        .sequences = batch.sequences,
        .query_starts = static_cast<int32_t*>(held(device.Upload(starts))),
        .token_sequences = static_cast<int32_t*>(held(device.Upload(owners)))};
    for (const int64_t n : group_.widths) {
      op.base.linears.push_back({.x = x.operand(), .m = m, .n = n, .y = floats(n)});
      update.y = {op.base.linears.back().y.data};
      update.n = n;
      update.out = floats(n);
      op.updates.push_back(update);
    }
    const auto joining = [&](const void* first, const void* last) {
      const kernels::In other = op.updates.size() == 2 ? kernels::In{first} : x.operand();
      return kernels::Elementwise{.function = *group_.join,
                                  .shape = {m * update.n},
                                  .a = {.array = other, .strides = {1}},
                                  .b = {.array = {last}, .strides = {1}},
                                  .out = floats(update.n)};
    };
    std::optional<kernels::Elementwise> plain_join;
    if (group_.join) {
      op.join = joining(op.updates.front().out.data, update.out.data);
      plain_join = joining(op.updates.front().y.data, update.y.data);
    }

    std::vector<kernels::AdaptedLinears> adapted;
    std::vector<kernels::FusedLinears> plain;
    int64_t taken = 0;
    const auto matrix = [&](int64_t side) {
      const int64_t bytes = ByteSize(dtype_, batch.rank * side);
      const int64_t first = taken % std::ssize(pool.host);
      taken += bytes;
      return pool.buffer.get() + std::min(first, std::ssize(pool.host) - bytes);
    };
    for (int64_t copy = 0; copy < copies_; ++copy) {
      for (size_t i = 0; i < weights_.size(); ++i) {
        std::vector<kernels::Adapter> table;
        for (int64_t adapter = 1; adapter <= batch.adapters; ++adapter) {
          table.resize(adapter * batch.sequences / batch.adapters,
                       {matrix(group_.k), matrix(group_.widths[i]), 1e-3F,
                        static_cast<int16_t>(batch.rank), dtype_});
        }
        op.base.linears[i].weight = weights_[i].matrices()[copy];
        op.updates[i].adapters = static_cast<kernels::Adapter*>(held(device.Upload(table)));
      }
      adapted.push_back(op);
      plain.push_back({.linears = op.base.linears, .join = plain_join});
    }
    const double with = device.Time(adapted);
    const double without = device.Time(plain);
    const double bytes = static_cast<double>(taken) / static_cast<double>(copies_);
    std::printf("%s\t%s\t%.1f\t%.1f\t%.1f\n", group_.name, batch.name.c_str(), without,
                with - without, Device::FloorMicroseconds(bytes, 0));
    std::fflush(stdout);
  }

 private:
  static constexpr DType kFormat = DType::kQ4_K;

  LinearGroup group_;
  DType dtype_;
  int64_t copies_;
  std::vector<ResidentCopies> weights_;
};

}  // namespace

void BenchAdapters(Flags& flags) {
  Device device;
  const char* usual = device.on_gpu() ? "1x1x1x16,64x1x64x16,64x1x1x16,1x512x1x16" : "2x1x2x16";
  std::vector<AdapterCase> cases;
  for (const std::string& text : flags.TakeList("cases", usual)) {
    cases.push_back(ParseAdapterCase(text));
  }
  const DType dtype = ParseFloatType(flags.Take("dtype", "bf16"));
  flags.RejectUnknown();

  constexpr int64_t kWidth = 4096;
  constexpr int64_t kHidden = 14336;
  const Activations x(device, DType::kF32,
                      std::ranges::max(cases, {}, &AdapterCase::m).m() * kHidden);
  const Activations pool(device, dtype, Device::kColdBytes / ByteSize(dtype, 1));
  std::printf("linears\tcase\tmicroseconds\tadded\th200_floor_of_added\n");
  for (const LinearGroup& group :
       {LinearGroup{"q_k_v", kWidth, {kWidth, 1024, 1024}},
        LinearGroup{"output", kWidth, {kWidth}, kernels::Function::kAdd},
        LinearGroup{"gate_up", kWidth, {kHidden, kHidden}, kernels::Function::kSwiGlu},
        LinearGroup{"down", kHidden, {kWidth}, kernels::Function::kAdd}}) {
    const AdaptedGroup resident(device, group, dtype);
    for (const AdapterCase& batch : cases) resident.Time(device, batch, x, pool);
  }
}

}  // namespace ballast::bench
