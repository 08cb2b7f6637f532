// Kernels must finish even if the device runs fewer blocks at once than it has multiprocessors, as
// when it is shared. A green context makes that so.
#ifdef BALLAST_HAS_CUDA

#include <cuda.h>

#include "tests/kernels/attention_fixture.h"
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

// Returns false if the device cannot be divided.
template <class AnyOp>
bool RunStarved(const AnyOp& op, int64_t allowance, cuda::Scratch scratch) {
  const SmallShare share;
  if (!share.granted()) return false;
  std::unique_ptr<cuda::Context> context;
  EXPECT_EQ(cuda::Context::Create(allowance, context), cudaSuccess);
  if (context == nullptr) return true;
  EXPECT_GT(context->multiprocessors(), share.multiprocessors());
  // The second finds what the first left in the mailbox.
  for (int i = 0; i < 2; ++i) EXPECT_EQ(cuda::Launch(op, *context, scratch), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(context->stream()), cudaSuccess);
  return true;
}

template <class Fixture>
class Starving : public Fixture {
 protected:
  // Runs `op` on the whole device, and then on a small share of it into new `outputs`, which are
  // parts of `op` and have `count` values each.
  template <class AnyOp>
  void ExpectSameBits(AnyOp& op, const std::vector<Out*>& outputs, int64_t count) {
    this->Execute(op);
    std::vector<Doubles> whole;
    for (Out* out : outputs)
      whole.push_back(this->Values(std::exchange(*out, this->Output(count)), count));
    const int64_t bytes = cuda::ScratchBytes(op, *this->context_);
    if (!RunStarved(op, this->context_->scratch_allowance(), {this->Allocate(bytes), bytes})) {
      GTEST_SKIP() << "the device cannot be divided";
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      EXPECT_TRUE(this->Values(*outputs[i], count) == whole[i]) << "output " << i;
    }
  }
};

using ResidencyTest = Starving<WeightTest>;
using AttentionResidencyTest = Starving<AttentionFixture>;
INSTANTIATE_TEST_SUITE_P(, ResidencyTest, testing::Values("cuda"),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(, AttentionResidencyTest, testing::Values("cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(ResidencyTest, SplitsOfAProductGiveTheSameBitsOnFewMultiprocessors) {
  if (!context_->has_wgmma()) GTEST_SKIP() << "only wgmma's blocks wait for each other";
  constexpr int64_t kRows = 300;
  constexpr int64_t kColumns = 16384;
  const Weights first = RandomWeights(DType::kQ4_K, kRows, kColumns);
  const Weights second = RandomWeights(DType::kQ6_K, kRows, kColumns);
  for (const int64_t m : {9, 40, 250}) {
    SCOPED_TRACE(m);
    const In x = Input(Random(m * kColumns));
    const auto product = [&](const Weights& weights) {
      return Linear{.x = x, .weight = weights.matrix, .m = m, .n = kRows, .y = Output(m * kRows)};
    };
    Linear alone = product(first);
    ExpectSameBits(alone, {&alone.y}, m * kRows);
    FusedLinears together = {.linears = {product(first), product(second)}};
    ExpectSameBits(together, {&together.linears[0].y, &together.linears[1].y}, m * kRows);
  }
}

TEST_P(AttentionResidencyTest, TheBlocksOfADecodingStepMeetOnFewMultiprocessors) {
  AttentionProblem problem = {
      .sequences = {{1, 3000}}, .heads = 32, .kv_heads = 8, .head_size = 128, .value_size = 128};
  Fill(problem);
  const Attention attention = Prepare(problem);
  const In row = Input(Random(int64_t{problem.kv_heads} * problem.head_size));
  const AppendToCache append = {row,
                                row,
                                attention.tokens,
                                problem.kv_heads,
                                problem.head_size,
                                problem.value_size,
                                Upload<int32_t>({0}),
                                Upload<int32_t>({2999}),
                                attention.cache};
  const int64_t count = int64_t{problem.heads} * problem.value_size;
  AppendAndAttend op = {append, attention};
  op.attention.out = Output(count);
  ExpectSameBits(op, {&op.attention.out}, count);
}

}  // namespace
}  // namespace ballast::kernels

#endif
