// Random operands for the benchmarks, and the choice of which results to check.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "bench/timing.h"
#include "kernels/float16.h"

namespace ballast::bench {

// `count` values of `dtype`: a prime number of fresh blocks from `draw`, over and over. Drawing
// them all would take longer than the benchmark, and with a prime period no two rows are alike.
template <class Draw>
std::vector<uint8_t> Repeated(DType dtype, int64_t count, Draw draw) {
  constexpr int64_t kPeriodBlocks = 65521;
  const std::vector<uint8_t> period = draw(kPeriodBlocks * Info(dtype).block_values);
  const auto size = static_cast<size_t>(ByteSize(dtype, count));
  std::vector<uint8_t> bytes;
  bytes.reserve(size + period.size());
  while (bytes.size() < size) bytes.insert(bytes.end(), period.begin(), period.end());
  bytes.resize(size);
  return bytes;
}

// Normal deviates, or if `positive` their magnitudes plus a little, on the host and on the device.
struct Activations {
  Activations(const Device& device, DType dtype, int64_t count, bool positive = false)
      : dtype(dtype),
        host(Repeated(dtype, count,
                      [&](int64_t values) {
                        std::mt19937_64 random(1);
                        std::normal_distribution<float> normal;
                        std::vector<uint8_t> bytes(ByteSize(dtype, values));
                        for (int64_t i = 0; i < values; ++i) {
                          const float value = normal(random);
                          StoreFloat(bytes.data(), dtype, i,
                                     positive ? std::abs(value) + 0.01F : value);
                        }
                        return bytes;
                      })),
        buffer(device.Upload(host)) {}

  double operator[](int64_t index) const { return LoadFloat(host.data(), dtype, index); }
  kernels::In operand() const { return {buffer.get(), dtype}; }

  DType dtype;
  std::vector<uint8_t> host;
  Buffer buffer;
};

// Up to `samples` indices below `count`, the first and the last among them.
inline std::vector<int64_t> Spread(int64_t count, int64_t samples) {
  samples = std::min(samples, count);
  std::vector<int64_t> indices = {0};
  for (int64_t i = 1; i < samples; ++i) indices.push_back(i * (count - 1) / (samples - 1));
  return indices;
}

// The NMSE of the values of `out` from `start` on, against `want`.
inline double RowError(const Device& device, const kernels::Out& out, int64_t start,
                       const std::vector<double>& want) {
  std::vector<uint8_t> got(ByteSize(out.dtype, std::ssize(want)));
  device.Copy(got.data(), static_cast<uint8_t*>(out.data) + ByteSize(out.dtype, start),
              std::ssize(got));
  double error = 0;
  double energy = 0;
  for (int64_t i = 0; i < std::ssize(want); ++i) {
    const double difference = LoadFloat(got.data(), out.dtype, i) - want[i];
    error += difference * difference;
    energy += want[i] * want[i];
  }
  return error / energy;
}

// What rounding to `output` adds to a bound on the NMSE.
constexpr double RoundingAllowance(DType output) {
  return output == DType::kF16 ? 2e-7 : output == DType::kBF16 ? 1e-5 : 0;
}

// Throws unless `nmse` is within `bound`, which a NaN is not.
inline void RequireWithin(double bound, double nmse, const std::string& name) {
  if (nmse <= bound) return;
  std::ostringstream message;
  message << name << " is wrong: NMSE " << nmse << ", over " << bound;
  throw std::runtime_error(message.str());
}

}  // namespace ballast::bench
