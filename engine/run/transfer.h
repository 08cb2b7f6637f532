// Copies one batch to the device and back.
//
// A copy costs microseconds however small it is, so small pieces are gathered in a host mirror of
// the arena's tables, inputs and outputs, and cross in one copy each way. Large ones go straight
// from and to their jobs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "engine/backends/host_pool.h"
#include "engine/run/batch.h"
#include "engine/run/launch_plan.h"

namespace ballast {

class Transfer {
 public:
  // `mirror` is the backend's host memory. Tables too long for it take a buffer of `host_pool`.
  Transfer(const Batch& batch, const LaunchPlan& plan, Backend& backend,
           std::span<std::byte> mirror, HostPool& host_pool);

  // These enqueue, so the transfer must live until Backend::Finish().
  absl::Status SendLiterals();
  absl::Status Send(int ahead = 0);  // As in Batch::WriteTables().
  absl::Status Fetch();

  // Absent unless one copy each way is all that the batch takes. Those are the same for every batch
  // of the plan. Stage() fills the mirror, and so makes the errand ready.
  std::optional<Backend::Errand> AsErrand() const;
  void Stage() const { Stage(mirror_.data(), /*ahead=*/0); }

  // After Backend::Finish(): completes the jobs' outputs.
  void Deliver() const;

  // Whether Fetch() would wait for the batch to end, as a copy to the heap does.
  bool FetchesToTheHeap() const;
  // Whether the device touches no job's own tensor.
  bool IsAllMirrored() const;
  // Of each piece of a job's tensors, by where that is in the job.
  std::unordered_map<const std::byte*, std::byte*> DeviceAddresses() const;

  int64_t bytes_sent() const;
  int64_t bytes_fetched() const;

 private:
  void Stage(std::byte* front, int ahead) const;
  Backend::Errand::Leg LegIn(const std::byte* front) const;
  Backend::Errand::Leg LegOut() const;

  int64_t MirrorOffset(int64_t in_arena) const { return in_arena - plan_.layout.constants_end(); }
  bool Mirrored(const Batch::Piece& piece) const;
  std::byte* OnDevice(const Batch::Piece& piece) const;
  std::byte* InMirror(const Batch::Piece& piece) const;

  const Batch& batch_;
  const LaunchPlan& plan_;
  Backend& backend_;
  std::span<std::byte> mirror_;
  HostPool& host_pool_;
  std::vector<Batch::Piece> inputs_;
  std::vector<Batch::Piece> outputs_;
  bool gathered_ = false;
  HostBuffer long_tables_;
};

}  // namespace ballast
