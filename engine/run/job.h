// A request that agrees with its program, and has memory for its results. A device runs it as one
// slice or several, from the first token that no shared page holds. The request, and leases on the
// weights, must outlive it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/run/arguments.h"
#include "engine/run/executable.h"
#include "engine/run/launch_plan.h"
#include "engine/run/repeat.h"
#include "engine/run/request.h"
#include "engine/state/workspace.h"

namespace ballast {

class Job;

// Tokens [first_token, end_token) of a job, which lie in sequences [first_sequence, end_sequence).
struct Slice {
  Job* job = nullptr;
  int64_t first_token = 0;
  int64_t end_token = 0;
  int64_t first_sequence = 0;
  int64_t end_sequence = 0;

  int64_t tokens() const { return end_token - first_token; }
  int64_t sequences() const { return end_sequence - first_sequence; }

  // The part of one of its sequences that it has.
  struct Part {
    int64_t position = 0;  // Of the first token.
    int64_t tokens = 0;
  };
  Part PartOf(int64_t sequence) const;
};

// A slice that takes several turns at the device. Others run between those, so it has an arena of
// its own.
struct LongSlice {
  Slice slice;
  DeviceBuffer arena;
  std::optional<LaunchPlan> plan;  // Absent until it has the arena.
  size_t launched = 0;
  std::vector<double> kernel_seconds;
  Seconds elapsed{};
};

class Job {
 public:
  // What one step of a job that repeats passes to the next.
  struct Feed {
    std::byte* input;
    const std::byte* output;
    int64_t bytes;
  };

  // `workspace` and `repeat` may be null. It waits until that has room on the device, if the
  // request may.
  static absl::StatusOr<Job> Make(std::shared_ptr<const Executable> executable,
                                  const Request& request, Arguments arguments, Workspace* workspace,
                                  HostPool& host_pool, const Repeat* repeat);

  const std::shared_ptr<const Executable>& executable() const { return executable_; }
  const Request& request() const { return *request_; }
  const std::vector<Endpoint>& inputs() const { return arguments_.inputs; }
  const std::vector<Endpoint>& outputs() const { return outputs_; }
  const std::vector<void*>& pages() const { return pages_; }

  // No slice of it is larger in any respect.
  BatchShape LargestSlice() const;
  // For that slice, less what it would share with others in a batch.
  double own_seconds() const { return own_seconds_; }

  int64_t tokens_left() const { return arguments_.shape.tokens - next_token_; }
  int64_t sequences_left() const { return arguments_.shape.sequences - next_sequence_; }
  bool started() const { return next_token_ > change_.reused; }
  bool finished() const { return !has_slices_left() && !long_slice_; }

  // For a request with `await_input`: returns once the next slice has all that it reads.
  absl::Status AwaitInput() const;

  // The next slice: at most `room` tokens and a batch's sequences, unless the program cannot be
  // cut that finely.
  Slice TakeSlice(int64_t room);

  // The one that it is in the middle of, if any.
  std::optional<LongSlice>& long_slice() { return long_slice_; }

  // For a job with a Repeat. Once it has finished a step, EndStep() passes the results on, and may
  // start it over for the next. It does nothing to any other job.
  void EndStep();
  int64_t position() const { return request_->position.value_or(0) + step_; }
  int64_t steps_taken() const { return steps_taken_; }
  bool goes_on() const {
    return goes_on_;
  }  // After the slice that it has taken, as far as it knows.
  bool has_stopped() const { return steps_taken_ > step_; }
  const std::vector<Feed>& feeds() const { return feeds_; }

  // For timings.
  Reply& reply() { return reply_; }

  // Once every slice has run, or some steps have been taken: applies that to the workspace, and
  // gives up the reply.
  Reply Commit() &&;

 private:
  friend struct Slice;

  Job(std::shared_ptr<const Executable> executable, const Request& request, Arguments arguments,
      Workspace* workspace)
      : executable_(std::move(executable)),
        request_(&request),
        arguments_(std::move(arguments)),
        workspace_(workspace) {}

  bool has_slices_left() const { return sequences_left() > 0; }

  absl::Status PrepareAppend();
  absl::Status PrepareOutputs(HostPool& host_pool);
  void PrepareSteps(const Repeat& repeat);
  absl::Status EnterWorkspace();

  std::shared_ptr<const Executable> executable_;
  const Request* request_;
  Arguments arguments_;
  Workspace* workspace_;

  std::vector<Endpoint> outputs_;
  std::vector<void*> pages_;
  Workspace::Change change_;
  Reply reply_;
  double own_seconds_ = 0;

  int64_t next_token_ = 0;
  int64_t next_sequence_ = 0;
  std::optional<LongSlice> long_slice_;

  const Repeat* repeat_ = nullptr;
  int64_t most_steps_ = 1;
  int64_t step_ = 0;  // The current one, or once it has stopped, the last.
  int64_t steps_taken_ = 0;
  bool goes_on_ = false;
  std::vector<Feed> feeds_;
  std::vector<std::string> rows_taken_;  // Of each input, if it has the tokens axis.
};

}  // namespace ballast
