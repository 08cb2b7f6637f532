// One run of a program, and its result. proto/ballast/v1/compute.proto says what the fields mean.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "engine/backends/host_pool.h"
#include "engine/base/caller.h"
#include "engine/base/tensor.h"
#include "engine/graph/program.h"

namespace ballast {

struct HostTensor {
  TensorType type;
  HostBuffer data;  // Exactly type.bytes().
};

struct KeptName {
  std::string name;
};

struct Request {
  struct Input {
    std::string name;
    std::variant<HostTensor, KeptName> source;
  };

  std::shared_ptr<const Program> program;
  std::vector<Input> inputs;
  std::vector<int64_t> sequence_lengths;
  std::optional<int64_t> position;
  std::map<std::string, std::string> keep;  // From an output's name to its name in the workspace.
  std::string device;
  std::string workspace;
  bool profile = false;
  // If not, it fails with Reason::kOverloaded where it would wait for its workspace or for room.
  bool may_wait = true;
  Caller caller;
  // Optional, if its only input is still being received. Called before each slice, to wait for the
  // input's first `bytes`. An error fails the request.
  std::function<absl::Status(int64_t bytes)> await_input;
  // Optional. Pinned memory for the returned outputs, which take it in their order where they fit.
  std::span<std::byte> reply_room;
};

struct Timing {
  double queue_seconds = 0;
  double copy_seconds = 0;
  double compute_seconds = 0;
};

struct OpTiming {
  int index = 0;
  std::string_view op;  // One of OpNames().
  DType dtype = DType::kF32;
  double seconds = 0;
};

struct Reply {
  struct Output {
    std::string name;
    HostTensor tensor;  // Without data if it was kept.
    bool kept = false;
  };

  std::vector<Output> outputs;
  std::string device;
  std::string weights_version;
  Timing timing;
  std::vector<OpTiming> profile;
};

// What a device has just run.
struct BatchReport {
  std::string_view device;
  int requests = 0;
  int64_t tokens = 0;
  std::span<const OpTiming> ops;  // Empty unless this batch was one of those sampled.
};

}  // namespace ballast
