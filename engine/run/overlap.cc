// How the executor keeps the device busy while other requests wait:
//
//   host     enqueue A   wait ...   take, enqueue B   deliver A   wait ...   take, enqueue C
//   device               batch A ------------------- batch B ------------------------- batch C
//
// The next batch is taken as late as will do, since whoever comes after that misses it. The two use
// the same arena, one after the other, and the mirror's halves in turn. Only batches that have a
// graph go this way: they need no memory, and take no time to enqueue. If anything goes wrong, both
// are run again in the plain way, which finds whose fault it was.
#include <algorithm>
#include <optional>

#include "engine/run/executor.h"

namespace ballast {

bool Executor::RunOverlapping(std::span<const Slice> slices) {
  std::unique_ptr<Flight> flight = std::move(next_);
  const absl::Status status = Guarded([&] {
    if (flight == nullptr) BALLAST_RETURN_IF_ERROR(TakeOff(slices, /*half=*/0, flight));
    return flight != nullptr ? Land(*flight) : absl::OkStatus();
  });
  if (status.ok()) return flight != nullptr;
  backend_.Finish().IgnoreError();
  fault() = {};
  next_.reset();
  constants_ = {};
  return false;
}

// Leaves `flight` empty if the batch cannot go this way.
absl::Status Executor::TakeOff(std::span<const Slice> slices, size_t half,
                               std::unique_ptr<Flight>& flight) {
  const auto repeats = [](const Slice& slice) { return slice.job->goes_on(); };
  if (slices.empty() || slices.front().job->executable()->graph.nodes.size() == 1 ||
      std::ranges::any_of(slices, repeats)) {
    return absl::OkStatus();
  }
  std::optional<Casting> casting = mixer_.Foresee(slices);
  if (!casting) return absl::OkStatus();
  Batch batch(slices, *std::move(casting), Pads(slices));
  LaunchPlan* plan = plans_.Find(std::pair(batch.routine()->serial, batch.shapes()));
  if (plan == nullptr || !plan->recording || IsTimed(batch, *plan)) return absl::OkStatus();

  const ProfilerRange range(backend_, batch.Name());
  flight = std::make_unique<Flight>(std::move(batch), *plan, half, *this);
  if (flight->transfer.FetchesToTheHeap()) {  // That would hold up the batch before it.
    flight.reset();
    return absl::OkStatus();
  }
  mixer_.Cast(slices);
  if (!constants_.Serve(flight->batch)) {
    BALLAST_RETURN_IF_ERROR(EnqueueConstants(flight->transfer, *plan));
    constants_.Add(flight->batch);
  }
  BALLAST_RETURN_IF_ERROR(flight->transfer.Send());
  return EnqueueMarked(flight->batch, *plan, flight->transfer);
}

absl::Status Executor::Land(Flight& flight) {
  // Enough to take a batch and enqueue it, or to wake this one's callers.
  constexpr std::chrono::microseconds kLead{350};
  BALLAST_RETURN_IF_ERROR(backend_.GrowAhead(flight.plan.latest_time));
  const auto expected = std::chrono::duration_cast<Clock::duration>(flight.plan.latest_time);
  BALLAST_ASSIGN_OR_RETURN(const bool has_ended,
                           backend_.Reaches(kMarksOfABatch, flight.start + expected - kLead));
  if (!has_ended) BALLAST_RETURN_IF_ERROR(TakeOff(line_.take_next(), 1 - flight.half, next_));

  BALLAST_ASSIGN_OR_RETURN(const bool delivered,
                           ReceiveMarked(flight.batch, flight.plan, flight.transfer, flight.start));
  if (!delivered) return absl::AbortedError("an index is bad");
  if (next_ != nullptr) {
    next_->start = flight.start;
    ++early_batches_;
  }
  return absl::OkStatus();
}

}  // namespace ballast
