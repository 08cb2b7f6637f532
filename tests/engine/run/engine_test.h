// An engine on one real backend, behind a wrapper that can hold the device still or make it fail.
// Without a GPU the "cuda" instances skip, or fail if BALLAST_REQUIRE_GPU is set.
#pragma once

#include <atomic>
#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "engine/engine.h"
#include "tests/engine/matchers.h"
#include "tests/engine/statements.h"

#define BALLAST_ON_EVERY_DEVICE(Suite)                                \
  INSTANTIATE_TEST_SUITE_P(, Suite, ::testing::Values("cpu", "cuda"), \
                           [](const auto& info) { return info.param; })

namespace ballast {

// Shared between a test and its backend.
struct Controls {
  std::mutex gate;                    // While it is locked, a batch cannot finish.
  std::atomic<int> at_gate = 0;       // Batches that have reached it.
  std::atomic<bool> lingers = false;  // Batches are still running when they are due to end,
  std::mutex due_gate;                // and while this is locked, that time does not come.
  std::atomic<int> at_due_gate = 0;
  std::atomic<int> launches = 0;          // Of kernels, outside graphs.
  std::atomic<int> allocations = 0;       // Of device and pinned memory.
  std::atomic<int> failing_finishes = 0;  // How many batches fail, after all their writes.
  std::atomic<bool> out_of_memory = false;
  std::atomic<bool> host_out_of_memory = false;
  std::atomic<bool> dead = false;
};

using Floats = std::vector<float>;
using Ints = std::vector<int32_t>;

template <class T = float>
std::vector<T> Values(const absl::StatusOr<Reply>& reply, size_t output = 0) {
  EXPECT_OK(reply);
  if (!reply.ok()) return {};
  const HostTensor& tensor = reply->outputs.at(output).tensor;
  const auto* first = reinterpret_cast<const T*>(tensor.data.data());
  return {first, first + tensor.type.elements()};
}

// Equal but for rounding. A NaN fails, and so does an empty result.
::testing::AssertionResult Close(const Floats& got, const Floats& want, double nmse = 1e-9);

class EngineTest : public ::testing::TestWithParam<std::string> {
 protected:
  static constexpr int64_t kVocabulary = 50;
  static constexpr int64_t kWidth = 64;

  void SetUp() override;

  // Replaces the engine with an empty one that follows `options_`.
  void Start(int64_t budget = 256 << 20);

  Floats Random(int64_t count);
  void Put(const std::string& name, Shape shape, const Floats& values);
  HostTensor Tensor(Shape shape, const Floats& values);
  HostTensor Ids(const Ints& values);
  Request With(std::shared_ptr<const Program> program, HostTensor x);
  std::string NewWorkspace();
  DeviceStats Stats() { return engine_->Stats().front(); }

  // One attention layer with a KV cache, from ids "x" to each sequence's last logits.
  std::shared_ptr<const Program> PutDecoder();
  Request Step(std::shared_ptr<const Program> decoder, const std::string& workspace,
               int64_t position, const Ints& ids);

  // Queues the requests in order while the device is held, then lets it go.
  std::vector<absl::StatusOr<Reply>> RunTogether(const std::vector<Request>& requests);
  // Occupies the device until controls_.gate, which the caller has locked, is unlocked.
  std::future<absl::StatusOr<Reply>> Occupy();
  std::future<absl::StatusOr<Reply>> Enqueue(const Request& request);

  struct BatchSize {
    int requests;
    int64_t tokens;
    bool operator==(const BatchSize&) const = default;
  };

  EngineOptions options_;
  Controls controls_;
  std::vector<BatchSize> batches_;
  std::unique_ptr<Engine> engine_;

 private:
  uint32_t seed_ = 0;
};

}  // namespace ballast
