// A request that agrees with its program, and has memory for its results. A device runs it as one
// slice or several. The request, and leases on the weights, must outlive it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/run/executable.h"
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

class Job {
 public:
  // Where an input comes from, or an output goes.
  struct Endpoint {
    std::byte* data = nullptr;
    bool on_host = true;
  };

  // `workspace` may be null.
  static absl::StatusOr<Job> Make(std::shared_ptr<const Executable> executable,
                                  const Request& request, Workspace* workspace,
                                  HostPool& host_pool);

  const std::shared_ptr<const Executable>& executable() const { return executable_; }
  const Request& request() const { return *request_; }
  const std::vector<Endpoint>& inputs() const { return inputs_; }
  const std::vector<Endpoint>& outputs() const { return outputs_; }
  const std::vector<void*>& pages() const { return pages_; }

  int64_t tokens_left() const { return starts_.back() - next_token_; }
  bool started() const { return next_token_ > 0; }
  bool finished() const { return next_sequence_ == sequences(); }

  // For a request with `await_input`: returns once the next slice has all that it reads.
  absl::Status AwaitInput() const;

  // The next slice: at most `room` tokens, unless the program cannot be cut that finely.
  Slice TakeSlice(int64_t room);

  // For timings.
  Reply& reply() { return reply_; }

  // Once every slice has run: applies the step to the workspace, and gives up the reply.
  Reply Commit() &&;

 private:
  friend struct Slice;

  Job(std::shared_ptr<const Executable> executable, const Request& request, Workspace* workspace)
      : executable_(std::move(executable)), request_(&request), workspace_(workspace) {}

  int64_t sequences() const { return std::ssize(starts_) - 1; }
  absl::Status NeedWorkspace(std::string_view why) const;

  absl::StatusOr<int64_t> BindInputs();  // Returns the number of tokens.
  absl::StatusOr<const TensorType*> BindInput(const Request::Input& input);
  absl::StatusOr<BatchShape> DivideTokens(int64_t tokens);
  absl::Status PrepareOutputs(const BatchShape& shape, HostPool& host_pool);

  std::shared_ptr<const Executable> executable_;
  const Request* request_;
  Workspace* workspace_;

  std::vector<int64_t> starts_;  // Each sequence's first token, then the total.
  std::vector<Endpoint> inputs_;
  std::vector<Endpoint> outputs_;
  std::vector<void*> pages_;
  Workspace::Change change_;
  Reply reply_;

  int64_t next_token_ = 0;
  int64_t next_sequence_ = 0;
};

}  // namespace ballast
