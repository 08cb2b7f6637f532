// Kernels must finish even if the device runs fewer blocks at once than it has multiprocessors, as
// when it is shared. A green context makes that so.
#ifdef BALLAST_HAS_CUDA

#include <cuda.h>

#include "tests/kernels/weight_fixture.h"

// The tests do not link the driver, so that they start on a host without one.
#define BALLAST_DRIVER(name) DriverFunction<decltype(name)>(#name)

namespace ballast::kernels {
namespace {

template <class Function>
Function* DriverFunction(const char* name) {
  void* function = nullptr;
  EXPECT_EQ(cudaGetDriverEntryPointByVersion(name, &function, CUDA_VERSION, cudaEnableDefault),
            cudaSuccess);
  return reinterpret_cast<Function*>(function);
}

// While it lives, this thread's new streams have the fewest multiprocessors that a device gives.
class SmallShare {
 public:
  SmallShare() {
    CUdevResource whole{};
    CUdevResource part{};
    unsigned parts = 1;
    CUdevResourceDesc description = nullptr;
    CUcontext context = nullptr;
    granted_ = BALLAST_DRIVER(cuDeviceGetDevResource)(0, &whole, CU_DEV_RESOURCE_TYPE_SM) ==
                   CUDA_SUCCESS &&
               BALLAST_DRIVER(cuDevSmResourceSplitByCount)(&part, &parts, &whole, nullptr, 0, 1) ==
                   CUDA_SUCCESS &&
               BALLAST_DRIVER(cuDevResourceGenerateDesc)(&description, &part, 1) == CUDA_SUCCESS &&
               BALLAST_DRIVER(cuGreenCtxCreate)(&green_, description, 0,
                                                CU_GREEN_CTX_DEFAULT_STREAM) == CUDA_SUCCESS &&
               BALLAST_DRIVER(cuCtxFromGreenCtx)(&context, green_) == CUDA_SUCCESS &&
               BALLAST_DRIVER(cuCtxPushCurrent)(context) == CUDA_SUCCESS;
    multiprocessors_ = static_cast<int>(part.sm.smCount);
  }

  ~SmallShare() {
    CUcontext context = nullptr;
    if (granted_) BALLAST_DRIVER(cuCtxPopCurrent)(&context);
    if (green_ != nullptr) BALLAST_DRIVER(cuGreenCtxDestroy)(green_);
  }

  bool granted() const { return granted_; }
  int multiprocessors() const { return multiprocessors_; }

 private:
  CUgreenCtx green_ = nullptr;
  bool granted_ = false;
  int multiprocessors_ = 0;
};

using ResidencyTest = WeightTest;
INSTANTIATE_TEST_SUITE_P(, ResidencyTest, testing::Values("cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(ResidencyTest, SplitsOfAProductGiveTheSameBitsOnFewMultiprocessors) {
  if (!context_->has_wgmma()) GTEST_SKIP() << "only wgmma's blocks wait for each other";
  constexpr int64_t kRows = 300;
  constexpr int64_t kColumns = 16384;
  const Weights weights = RandomWeights(DType::kQ4_K, kRows, kColumns);
  for (const int64_t m : {9, 40, 250}) {
    const Linear whole = {.x = Input(Random(m * kColumns)),
                          .weight = weights.matrix,
                          .m = m,
                          .n = kRows,
                          .y = Output(m * kRows)};
    Execute(whole);
    Linear starved = whole;
    starved.y = Output(m * kRows);
    const int64_t bytes = cuda::ScratchBytes(whole, *context_);
    const cuda::Scratch scratch = {Allocate(bytes), bytes};
    {
      const SmallShare share;
      if (!share.granted()) GTEST_SKIP() << "the device cannot be divided";
      std::unique_ptr<cuda::Context> context;
      ASSERT_EQ(cuda::Context::Create(context_->scratch_allowance(), context), cudaSuccess);
      ASSERT_GT(context->multiprocessors(), share.multiprocessors());
      // The second finds what the first left in the mailbox.
      for (int i = 0; i < 2; ++i) ASSERT_EQ(cuda::Launch(starved, *context, scratch), cudaSuccess);
      ASSERT_EQ(cudaStreamSynchronize(context->stream()), cudaSuccess);
    }
    EXPECT_TRUE(Values(starved.y, m * kRows) == Values(whole.y, m * kRows)) << m << " tokens";
  }
}

}  // namespace
}  // namespace ballast::kernels

#endif
