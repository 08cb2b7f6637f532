// Whichever of a request's allocations fails, the device goes on serving.
#include <cstdlib>
#include <new>

#include "tests/engine/run/engine_test.h"

namespace {

thread_local int64_t allocations_until_failure = 0;  // None fails while it is 0.

}  // namespace

void* operator new(size_t bytes) {
  const bool fails = allocations_until_failure == 1;
  if (allocations_until_failure > 0) --allocations_until_failure;
  if (void* data = fails ? nullptr : std::malloc(std::max<size_t>(bytes, 1))) return data;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, size_t /*bytes*/) noexcept { std::free(data); }

namespace ballast {
namespace {

using HostMemoryTest = EngineTest;
INSTANTIATE_TEST_SUITE_P(, HostMemoryTest, ::testing::Values("cpu"),
                         [](const auto& info) { return info.param; });

TEST_P(HostMemoryTest, AFailedAllocationStrandsNoRequest) {
  options_.run.on_batch = nullptr;
  options_.run.max_batch_tokens = 4;
  Start();
  const auto decoder = PutDecoder();
  const Ints ids = {1, 2, 3, 4, 5, 6};
  const Floats want = Values(engine_->Run(Step(decoder, NewWorkspace(), 0, ids)));

  for (int64_t nth = 1, left = 0; left == 0; ++nth) {
    SCOPED_TRACE(nth);
    std::vector<Request> requests;
    for (int i = 0; i < 3; ++i) requests.push_back(Step(decoder, NewWorkspace(), 0, ids));
    std::vector<absl::StatusOr<Reply>> replies;
    allocations_until_failure = nth;
    try {
      replies = engine_->RunTogether(requests);
    } catch (const std::bad_alloc&) {  // As the server's gate does.
      replies.clear();
    }
    left = std::exchange(allocations_until_failure, 0);

    ASSERT_EQ(Stats().run.queue_depth, 0);
    for (const absl::StatusOr<Reply>& reply : replies) {
      ASSERT_TRUE(absl::IsResourceExhausted(reply.status()) || Close(Values(reply), want));
    }
    for (const Request& request : requests) {
      ASSERT_OK(engine_->TruncateWorkspace(request.workspace, 0, {}, {}));
      ASSERT_TRUE(Close(Values(engine_->Run(request)), want));
      ASSERT_OK(engine_->DeleteWorkspace(request.workspace));
    }
  }
}

}  // namespace
}  // namespace ballast
