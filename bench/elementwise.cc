// ballast_bench elementwise: ops that only stream memory, as a share of the speed of a plain copy.
// Both count the bytes read and the bytes written.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numbers>
#include <numeric>
#include <string>
#include <vector>

#include "bench/commands.h"
#include "bench/inputs.h"
#include "bench/timing.h"

namespace ballast::bench {
namespace {

using kernels::Elementwise;
using kernels::Function;
using kernels::Norm;
using Row = std::vector<double>;

constexpr float kEpsilon = 1e-5F;
constexpr int kGpuRepeats = 8;

struct Definition {
  const char* name;
  Function function;
  double (*value)(double a, double b);
};

double Silu(double x) { return x / (1 + std::exp(-x)); }

constexpr Definition kFunctions[] = {
    {"add", Function::kAdd, [](double a, double b) { return a + b; }},
    {"mul", Function::kMul, [](double a, double b) { return a * b; }},
    {"swiglu", Function::kSwiGlu, [](double a, double b) { return Silu(a) * b; }},
    {"silu", Function::kSilu, [](double a, double) { return Silu(a); }},
    {"gelu", Function::kGelu,
     [](double a, double) { return a * std::erfc(-a / std::numbers::sqrt2) / 2; }},
    {"tanh", Function::kTanh, [](double a, double) { return std::tanh(a); }},
    {"exp", Function::kExp, [](double a, double) { return std::exp(a); }},
};

// Of positive values.
constexpr Definition kPositiveFunctions[] = {
    {"log", Function::kLog, [](double a, double) { return std::log(a); }},
    {"pow", Function::kPow, [](double a, double b) { return std::pow(a, b); }},
};

double Total(const Row& row) { return std::accumulate(row.begin(), row.end(), 0.0); }

// The ops of one type and shape. Their first operand is `a`; the second is `b`, or its first row.
class Table {
 public:
  Table(Device& device, DType dtype, int64_t rows, int64_t columns, bool positive)
      : device_(device),
        dtype_(dtype),
        rows_(rows),
        columns_(columns),
        b_start_(RoundUp(rows * columns, kernels::kAlignment)),
        inputs_(device, dtype, b_start_ + rows * columns, positive) {
    const Buffer target = device.Allocate(Bytes(dtype));
    copy_speed_ = static_cast<double>(2 * Bytes(dtype)) /
                  device.TimeCopy(target.get(), inputs_.buffer.get(), Bytes(dtype));
  }

  void PrintPositive() {
    for (const Definition& definition : kPositiveFunctions) PrintFunction(definition, dtype_);
  }

  void Print() {
    for (const Definition& definition : kFunctions) PrintFunction(definition, dtype_);
    PrintFunction({"cast", Function::kCast, [](double a, double) { return a; }},
                  dtype_ == DType::kF32 ? DType::kF16 : DType::kF32);
    PrintBroadcast("add_row", {0, 1});
    PrintBroadcast("add_column", {1, 0});
    PrintNorm("rms_norm", Norm::kRms);
    PrintNorm("layer_norm", Norm::kLayer);
    PrintNorm("l2_norm", Norm::kL2);
    PrintSoftmax();
    PrintChain();
    PrintCopy("map_copy", {columns_, 1});
    PrintCopy("transpose", {1, rows_});
    PrintSums();
  }

 private:
  int64_t Bytes(DType dtype) const { return ByteSize(dtype, rows_ * columns_); }
  kernels::In B() const { return {inputs_.buffer.get() + ByteSize(dtype_, b_start_), dtype_}; }

  Row RowAt(int64_t start) const {
    Row row(columns_);
    for (int64_t i = 0; i < columns_; ++i) row[i] = inputs_[start + i];
    return row;
  }

  static Row Combine(Row a, const Row& b, const std::function<double(double, double)>& function) {
    std::ranges::transform(a, b, a.begin(), function);
    return a;
  }

  void PrintFunction(const Definition& definition, DType output) {
    Elementwise op = {.function = definition.function, .shape = {rows_ * columns_}};
    op.a = {.array = inputs_.operand(), .strides = {1}};
    if (IsBinary(op.function)) op.b = {.array = B(), .strides = {1}};
    Measure(definition.name, op, IsBinary(op.function) ? 2 : 1, output,
            [&](const Row& a, const Row& b) { return Combine(a, b, definition.value); });
  }

  void PrintBroadcast(const char* name, const kernels::Extents& strides) {
    const Elementwise op = {.function = Function::kAdd,
                            .rank = 2,
                            .shape = {rows_, columns_},
                            .a = {.array = inputs_.operand(), .strides = {columns_, 1}},
                            .b = {.array = B(), .strides = strides}};
    MeasureRows(name, op, Bytes(dtype_), dtype_, rows_, [&](int64_t row) {
      Row want = RowAt(row * columns_);
      for (int64_t i = 0; i < columns_; ++i) {
        want[i] += inputs_[b_start_ + row * strides[0] + i * strides[1]];
      }
      return want;
    });
  }

  void PrintNorm(const char* name, Norm norm) {
    const kernels::Normalize op = {norm, inputs_.operand(), rows_, columns_, kEpsilon, B()};
    Measure(name, op, 1, dtype_, [&](Row a, const Row&) {
      const auto count = static_cast<double>(columns_);
      const double mean = norm == Norm::kLayer ? Total(a) / count : 0;
      for (double& value : a) value -= mean;
      const double squares = Total(Combine(a, a, std::multiplies{}));
      const double length = std::sqrt(norm == Norm::kL2 ? squares : squares / count + kEpsilon);
      return Combine(a, RowAt(b_start_),
                     [&](double x, double weight) { return x / length * weight; });
    });
  }

  void PrintSoftmax() {
    const kernels::Softmax op = {inputs_.operand(), rows_, columns_};
    Measure("softmax", op, 1, dtype_, [](Row a, const Row&) {
      for (double& value : a) value = std::exp(value);
      const double total = Total(a);
      for (double& value : a) value /= total;
      return a;
    });
  }

  // tanh(a * the first row of b + 1) * b, rounded only at its end.
  void PrintChain() {
    constexpr uint8_t kFirst = kernels::kMaxMapInputs;
    const kernels::Map op = {
        .rank = 2,
        .shape = {rows_, columns_},
        .input_count = 3,
        .inputs = {{{inputs_.operand(), {columns_, 1}}, {B(), {0, 1}}, {B(), {columns_, 1}}}},
        .instruction_count = 5,
        .instructions =
            {{{.function = Function::kMul, .operands = {0, 1}},
              {.function = Function::kConstant, .real = 1},
              {.function = Function::kAdd, .operands = {kFirst, kFirst + 1}},
              {.function = Function::kTanh, .operands = {kFirst + 2}},
              {.function = Function::kMul, .dtype = dtype_, .operands = {kFirst + 3, 2}}}},
        .out_strides = {columns_, 1}};
    Measure("map_chain", op, 2, dtype_, [&](const Row& a, const Row& b) {
      const auto gate = [](double x, double weight) { return std::tanh(x * weight + 1); };
      return Combine(Combine(a, RowAt(b_start_), gate), b, std::multiplies{});
    });
  }

  void PrintCopy(const char* name, const kernels::Extents& strides) {
    const kernels::Map op = {.rank = 2,
                             .shape = {rows_, columns_},
                             .input_count = 1,
                             .inputs = {{{inputs_.operand(), strides}}},
                             .instruction_count = 1,
                             .instructions = {{{.dtype = dtype_}}},
                             .out_strides = {columns_, 1}};
    MeasureRows(name, op, Bytes(dtype_), dtype_, rows_, [&](int64_t row) {
      Row want(columns_);
      for (int64_t i = 0; i < columns_; ++i) want[i] = inputs_[row * strides[0] + i * strides[1]];
      return want;
    });
  }

  void PrintSums() {
    const auto sum = [&](const char* name, int64_t outer, int64_t length, int64_t inner) {
      const kernels::Reduce op = {kernels::Reduction::kSum, inputs_.operand(), outer, length,
                                  inner};
      MeasureRows(name, op, Bytes(dtype_), DType::kF32, 1, [&](int64_t) {
        Row want(outer * inner);
        for (int64_t row = 0; row < rows_; ++row) {
          for (int64_t i = 0; i < columns_; ++i)
            want[inner == 1 ? row : i] += inputs_[row * columns_ + i];
        }
        return want;
      });
    };
    sum("sum_rows", rows_, columns_, 1);
    sum("sum_columns", 1, rows_, columns_);
  }

  // `reference` gives a row of the output from the same rows of `a` and `b`.
  template <class Op>
  void Measure(const std::string& name, Op op, int arrays_read, DType output,
               const std::function<Row(const Row&, const Row&)>& reference) {
    MeasureRows(name, op, arrays_read * Bytes(dtype_), output, rows_, [&](int64_t row) {
      return reference(RowAt(row * columns_), RowAt(b_start_ + row * columns_));
    });
  }

  // `reference` gives any of the output's `rows` rows.
  template <class Op>
  void MeasureRows(const std::string& name, Op op, int64_t bytes_read, DType output, int64_t rows,
                   const std::function<Row(int64_t)>& reference) {
    const Buffer out = device_.Allocate(Bytes(output));
    op.out = {out.get(), output};
    device_.Run(op);
    int64_t columns = 0;
    for (const int64_t row : Spread(rows, 4)) {
      Row want = reference(row);
      // In F16 a long row's softmax is subnormal, where rounding alone would break the bound.
      WithFloatType(output, [&]<class T>(T) {
        for (double& value : want) value = static_cast<float>(T(static_cast<float>(value)));
      });
      columns = std::ssize(want);
      RequireWithin(1e-9 + RoundingAllowance(output),
                    RowError(device_, op.out, row * columns, want), name);
    }
    const double microseconds = device_.Time(std::vector(device_.on_gpu() ? kGpuRepeats : 1, op));
    const double speed =
        static_cast<double>(bytes_read + ByteSize(output, rows * columns)) / microseconds;
    std::printf("%s\t%s\t%.2f\t%.0f\t%.2f\n", name.c_str(), std::string(Info(dtype_).name).c_str(),
                microseconds, speed / 1e3, speed / copy_speed_);
    std::fflush(stdout);
  }

  Device& device_;
  DType dtype_;
  int64_t rows_;
  int64_t columns_;
  int64_t b_start_;
  Activations inputs_;
  double copy_speed_ = 0;  // Bytes a microsecond.
};

}  // namespace

void BenchElementwise(Flags& flags) {
  Device device;
  std::vector<DType> dtypes;
  for (const std::string& name : flags.TakeList("dtypes", "f32,f16")) {
    dtypes.push_back(ParseFloatType(name));
  }
  // Several times the size of the last cache, so that nothing need rotate.
  const std::vector<int64_t> shape =
      ParseExtents(flags.Take("shape", device.on_gpu() ? "32768x4096" : "4096x4096"), "32768x4096");
  flags.RejectUnknown();

  std::printf("op\tdtype\tmicroseconds\tgigabytes_per_second\tshare_of_copy\n");
  for (const DType dtype : dtypes) {
    Table(device, dtype, shape[0], shape[1], /*positive=*/false).Print();
    Table(device, dtype, shape[0], shape[1], /*positive=*/true).PrintPositive();
  }
}

}  // namespace ballast::bench
