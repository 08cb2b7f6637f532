// How the executor keeps the device busy while all of a batch's jobs repeat:
//
//   host     enqueue 1   enqueue 2   wait, deliver 1   enqueue 3   wait, deliver 2   ...
//   device               step 1 ------------ step 2 ------------------------ step 3
//
// A step's tables are known beforehand, and what it takes from the last one is copied on the
// device. The steps use the mirror's halves in turn. If a job stops, the step that is already on
// its way counts for the others alone: it writes past the end of that job's text, in pages that it
// still has.
#include <algorithm>
#include <array>

#include "engine/run/executor.h"

namespace ballast {
namespace {

struct DeviceCopy {
  std::byte* target;
  const std::byte* source;
  int64_t bytes;
};

// From the batch's outputs to its inputs. Neighbours' rows go in one copy.
std::vector<DeviceCopy> FeedsOf(const Batch& batch, const Transfer& transfer) {
  const auto on_device = transfer.DeviceAddresses();
  std::vector<DeviceCopy> pieces;
  for (const Slice& slice : batch.slices()) {
    for (const Job::Feed& feed : slice.job->feeds()) {
      pieces.push_back({on_device.at(feed.input), on_device.at(feed.output), feed.bytes});
    }
  }
  std::ranges::sort(pieces, {}, &DeviceCopy::target);
  std::vector<DeviceCopy> copies;
  for (const DeviceCopy& piece : pieces) {
    DeviceCopy* last = copies.empty() ? nullptr : &copies.back();
    if (last != nullptr && last->target + last->bytes == piece.target &&
        last->source + last->bytes == piece.source) {
      last->bytes += piece.bytes;
    } else {
      copies.push_back(piece);
    }
  }
  return copies;
}

}  // namespace

// The step after the current one must be wanted by all, fit the same plan, and delay nobody.
bool Executor::MayRunAhead(const Batch& batch) const {
  int64_t keys = 0;
  for (const std::optional<BatchShape>& shape : batch.shapes()) {
    if (shape) keys = std::max(keys, shape->keys);
  }
  const auto goes_on = [keys](const Slice& slice) {
    return slice.job->goes_on() && slice.job->position() + 2 <= keys;
  };
  return std::ranges::all_of(batch.slices(), goes_on) && seconds_until_sample_ > 0 &&
         line_.is_empty();
}

absl::StatusOr<bool> Executor::RunAhead(const Batch& batch, LaunchPlan& plan) {
  std::array transfers = {Transfer(batch, plan, backend_, mirror(0), host_pool_),
                          Transfer(batch, plan, backend_, mirror(1), host_pool_)};
  if (!transfers.front().IsAllMirrored()) return false;
  const std::vector<DeviceCopy> feeds = FeedsOf(batch, transfers.front());

  const auto enqueue = [&](Transfer& transfer, int ahead) -> absl::Status {
    const ProfilerRange range(backend_, Cat("step: ", batch.slices().size(), " requests"));
    BALLAST_RETURN_IF_ERROR(transfer.Send(ahead));
    for (const DeviceCopy& copy : std::span(feeds).first(ahead > 0 ? feeds.size() : 0)) {
      BALLAST_RETURN_IF_ERROR(backend_.Copy(copy.target, copy.source, copy.bytes));
    }
    early_batches_ += ahead;
    return EnqueueMarked(batch, plan, transfer);
  };
  const auto run = [&]() -> absl::Status {
    Clock::time_point start = Clock::now();
    BALLAST_RETURN_IF_ERROR(enqueue(transfers.front(), 0));
    for (size_t step = 0;; ++step) {
      const bool is_followed = MayRunAhead(batch);
      if (is_followed) BALLAST_RETURN_IF_ERROR(enqueue(transfers[(step + 1) % 2], 1));
      BALLAST_RETURN_IF_ERROR(backend_.GrowAhead(plan.latest_time));
      BALLAST_ASSIGN_OR_RETURN(const bool delivered,
                               ReceiveMarked(batch, plan, transfers[step % 2], start));
      if (!delivered || !is_followed) return absl::OkStatus();
      for (const Slice& slice : batch.slices()) {
        slice.job->EndStep();
        if (!slice.job->finished()) slice.job->TakeSlice(1);
      }
    }
  };
  absl::Status status = run();
  status.Update(backend_.Finish().status());
  const bool faulted = std::exchange(fault(), {}).raised != 0;
  BALLAST_RETURN_IF_ERROR(status);
  return !faulted;
}

}  // namespace ballast
