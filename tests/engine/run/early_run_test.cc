#include "engine/run/early_run.h"

#include <cmath>
#include <thread>

#include "engine/weights/weights.h"
#include "tests/engine/run/engine_test.h"

namespace ballast {
namespace {

using namespace std::chrono_literals;

class EarlyRunTest : public EngineTest {
 protected:
  static constexpr int64_t kRows = 1000;

  // Multiplies rows of one value by 2, a slice each. They are NaN until they are delivered.
  Request Begin() {
    options_.run.max_batch_tokens = 1;
    Start();
    Put("w", {1, 1}, {2});
    return With(MakeProgram({{"x", {DType::kF32, {kTokensAxis, 1}}}}, {ops::Linear("x")}),
                Tensor({kRows, 1}, Floats(kRows, NAN)));
  }

  static void Deliver(Request& request, EarlyRun& run, int64_t row) {
    reinterpret_cast<float*>(std::get<HostTensor>(request.inputs[0].source).data.data())[row] = 1;
    run.Received(ByteSize(DType::kF32, row + 1));
  }
};
BALLAST_ON_EVERY_DEVICE(EarlyRunTest);

TEST_P(EarlyRunTest, SlicesRunOnceWhileTheRestArrives) {
  Request request = Begin();
  EarlyRun run(*engine_, request, {.least_bytes = 0, .patience = 1h});
  Deliver(request, run, 0);
  while (Stats().run.bytes_from_device == 0) std::this_thread::yield();
  for (int64_t row = 1; row < kRows; ++row) Deliver(request, run, row);
  EXPECT_EQ(Values(run.Finish()), Floats(kRows, 2));
  EXPECT_EQ(batches_.size(), kRows);
}

TEST_P(EarlyRunTest, ASteadyTrickleLosesItsLeasesAndStillGetsItsAnswer) {
  Request request = Begin();
  const int64_t one_weight = Stats().memory.weight_bytes;
  EarlyRun run(*engine_, request, {.least_bytes = 0, .patience = 200ms});
  int64_t row = 0;
  Deliver(request, run, row++);
  for (int i = 0; i < 100 && Stats().run.bytes_from_device == 0; ++i) {
    std::this_thread::sleep_for(5ms);
  }
  Put("w", {1, 1}, {3});
  for (; row < kRows && Stats().memory.weight_bytes > one_weight; ++row) {
    std::this_thread::sleep_for(5ms);
    Deliver(request, run, row);
  }
  EXPECT_LT(row, kRows);
  for (; row < kRows; ++row) Deliver(request, run, row);
  EXPECT_EQ(Values(run.Finish()), Floats(kRows, 3));
}

TEST_P(EarlyRunTest, ARequestThatIsNeverFinishedKeepsNothing) {
  Request request = Begin();
  request.workspace = NewWorkspace();
  request.keep = {{"0", "kept"}};
  {
    EarlyRun run(*engine_, request, {.least_bytes = 0, .patience = 1h});
    for (int64_t row = 0; row < kRows; ++row) Deliver(request, run, row);
  }
  EXPECT_TRUE(engine_->GetWorkspace(request.workspace, {}).value().tensors.empty());
}

}  // namespace
}  // namespace ballast
