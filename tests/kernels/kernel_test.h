// The fixture that runs one test body on each backend, and the checks of the numerical contract.
//
//   using SoftmaxTest = KernelTest;
//   BALLAST_ON_EVERY_BACKEND(SoftmaxTest);
//   TEST_P(SoftmaxTest, RowsSumToOne) { ... }
//
// Without a GPU the "cuda" instances skip, or fail if BALLAST_REQUIRE_GPU is set.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/ops.h"

#ifdef BALLAST_HAS_CUDA
#include "kernels/cuda/cuda.h"
#endif

#define BALLAST_ON_EVERY_BACKEND(Suite)                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("cpu", "cuda"), \
                           [](const auto& info) { return info.param; })

namespace ballast::kernels {

// `values` as `dtype` would store them, and back.
std::vector<uint8_t> Encode(std::span<const double> values, DType dtype);
std::vector<double> Widen(std::span<const uint8_t> bytes, DType dtype);

// Passes if every row's NMSE is within `bound` plus the allowance for `output`'s rounding. Rows of
// under 64 values are judged together. A NaN fails.
::testing::AssertionResult WithinContract(std::span<const double> got, std::span<const double> want,
                                          int64_t columns, double bound,
                                          DType output = DType::kF32);

class KernelTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;  // Fails if anything wrote past an allocation.

  bool OnGpu() const { return GetParam() == "cuda"; }

  // Normal deviates that `dtype` holds exactly, from the test's fixed seed.
  std::vector<double> Random(int64_t count, DType dtype = DType::kF32, double scale = 1);

  // Device memory that lasts as long as the test. Every byte starts as 0xff, a NaN in any float.
  void* Allocate(int64_t bytes);
  void Write(void* target, const void* source, int64_t bytes);
  void Read(void* target, const void* source, int64_t bytes);

  template <class T>
  T* Upload(const std::vector<T>& values) {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    void* data = Allocate(bytes);
    Write(data, static_cast<const void*>(values.data()), bytes);
    return static_cast<T*>(data);
  }

  template <class T>
  std::vector<T> Download(const T* data, int64_t count) {
    std::vector<T> values(count);
    Read(values.data(), data, count * static_cast<int64_t>(sizeof(T)));
    return values;
  }

  In Input(std::span<const double> values, DType dtype = DType::kF32);
  Out Output(int64_t count, DType dtype = DType::kF32);
  std::vector<double> Values(const Out& out, int64_t count);

  // Runs `op` to completion.
  template <class AnyOp>
  void Execute(const AnyOp& op) {
#ifdef BALLAST_HAS_CUDA
    if (OnGpu()) {
      const int64_t bytes = cuda::ScratchBytes(op, *context_);
      ASSERT_EQ(cuda::Launch(op, *context_, {Allocate(bytes), bytes}), cudaSuccess);
      ASSERT_EQ(cudaStreamSynchronize(context_->stream()), cudaSuccess);
      return;
    }
#endif
    cpu::Run(op, pool_);
  }

  // Does nothing on the CPU, which takes no scratch.
  void SetScratchAllowance(int64_t bytes);

  std::mt19937_64 random_{1};
#ifdef BALLAST_HAS_CUDA
  std::unique_ptr<cuda::Context> context_;
#endif

 private:
  cpu::ThreadPool pool_{2};
  std::vector<std::span<uint8_t>> allocations_;
};

}  // namespace ballast::kernels
