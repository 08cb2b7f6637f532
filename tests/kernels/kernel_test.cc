#include "tests/kernels/kernel_test.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "kernels/float16.h"

namespace ballast::kernels {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kPoison = 0xff;

template <class T>
T& At(std::vector<uint8_t>& bytes, int64_t index) {
  return reinterpret_cast<T*>(bytes.data())[index];
}

bool HasGpu() {
#ifdef BALLAST_HAS_CUDA
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<uint8_t> Encode(std::span<const double> values, DType dtype) {
  std::vector<uint8_t> bytes(ByteSize(dtype, std::ssize(values)));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (dtype == DType::kI32) {
      At<int32_t>(bytes, i) = static_cast<int32_t>(values[i]);
    } else if (dtype == DType::kI64) {
      At<int64_t>(bytes, i) = static_cast<int64_t>(values[i]);
    } else if (dtype == DType::kBool) {
      bytes[i] = values[i] != 0 ? 1 : 0;
    } else {
      StoreFloat(bytes.data(), dtype, i, static_cast<float>(values[i]));
    }
  }
  return bytes;
}

std::vector<double> Widen(std::span<const uint8_t> bytes, DType dtype) {
  std::vector<double> values(bytes.size() / Info(dtype).block_bytes);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    if (dtype == DType::kI32) {
      values[i] = reinterpret_cast<const int32_t*>(bytes.data())[i];
    } else if (dtype == DType::kI64) {
      values[i] = static_cast<double>(reinterpret_cast<const int64_t*>(bytes.data())[i]);
    } else if (dtype == DType::kBool) {
      values[i] = bytes[i];
    } else {
      values[i] = LoadFloat(bytes.data(), dtype, i);
    }
  }
  return values;
}

::testing::AssertionResult WithinContract(std::span<const double> got, std::span<const double> want,
                                          int64_t columns, double bound, DType output) {
  if (got.size() != want.size()) {
    return ::testing::AssertionFailure() << got.size() << " values, expected " << want.size();
  }
  if (output == DType::kF16) bound += 2e-7;
  if (output == DType::kBF16) bound += 1e-5;
  if (columns < 64) columns = std::ssize(want);
  for (int64_t start = 0; start < std::ssize(want); start += columns) {
    double error = 0;
    double energy = 0;
    int64_t worst = start;
    for (int64_t i = start; i < start + columns; ++i) {
      const double difference = got[i] - want[i];
      error += difference * difference;
      energy += want[i] * want[i];
      if (std::isnan(difference) || std::abs(difference) > std::abs(got[worst] - want[worst])) {
        worst = i;
      }
    }
    if (!(error <= bound * energy)) {
      return ::testing::AssertionFailure()
             << "row " << start / columns << " has NMSE " << error / energy << ", over " << bound
             << "; value " << worst - start << " is " << got[worst] << ", expected " << want[worst];
    }
  }
  return ::testing::AssertionSuccess();
}

void KernelTest::SetUp() {
  if (OnGpu() && !HasGpu()) {
    ASSERT_EQ(std::getenv("BALLAST_REQUIRE_GPU"), nullptr) << "no usable GPU";
    GTEST_SKIP();
  }
  SetScratchAllowance(int64_t{256} << 20);
}

void KernelTest::TearDown() {
  for (const std::span<uint8_t> allocation : allocations_) {
    const auto guard = Download(allocation.data() + allocation.size(), kGuardBytes);
    EXPECT_EQ(std::ranges::count(guard, kPoison), kGuardBytes)
        << "a write past an allocation of " << allocation.size() << " bytes";
#ifdef BALLAST_HAS_CUDA
    if (OnGpu()) {
      cudaFree(allocation.data());
      continue;
    }
#endif
    ::operator delete(allocation.data(), std::align_val_t{kAlignment});
  }
}

std::vector<double> KernelTest::Random(int64_t count, DType dtype, double scale) {
  std::normal_distribution<double> normal(0, scale);
  std::vector<double> values(count);
  for (double& value : values) value = normal(random_);
  return Widen(Encode(values, dtype), dtype);
}

void* KernelTest::Allocate(int64_t bytes) {
  void* data = nullptr;
#ifdef BALLAST_HAS_CUDA
  if (OnGpu()) {
    EXPECT_EQ(cudaMalloc(&data, bytes + kGuardBytes), cudaSuccess);
    EXPECT_EQ(cudaMemset(data, kPoison, bytes + kGuardBytes), cudaSuccess);
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }
#endif
  if (!OnGpu()) {
    data = ::operator new(bytes + kGuardBytes, std::align_val_t{kAlignment});
    std::memset(data, kPoison, bytes + kGuardBytes);
  }
  allocations_.emplace_back(static_cast<uint8_t*>(data), bytes);
  return data;
}

void KernelTest::Write(void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
#ifdef BALLAST_HAS_CUDA
  if (OnGpu()) {
    ASSERT_EQ(cudaMemcpy(target, source, bytes, cudaMemcpyDefault), cudaSuccess);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    return;
  }
#endif
  std::memcpy(target, source, bytes);
}

void KernelTest::Read(void* target, const void* source, int64_t bytes) {
  Write(target, source, bytes);
}

In KernelTest::Input(std::span<const double> values, DType dtype) {
  return {Upload(Encode(values, dtype)), dtype};
}

Out KernelTest::Output(int64_t count, DType dtype) {
  return {Allocate(ByteSize(dtype, count)), dtype};
}

std::vector<double> KernelTest::Values(const Out& out, int64_t count) {
  return Widen(Download(static_cast<const uint8_t*>(out.data), ByteSize(out.dtype, count)),
               out.dtype);
}

void KernelTest::SetScratchAllowance([[maybe_unused]] int64_t bytes) {
#ifdef BALLAST_HAS_CUDA
  if (OnGpu()) {
    ASSERT_EQ(cuda::Context::Create(bytes, context_), cudaSuccess);
  }
#endif
}

}  // namespace ballast::kernels
