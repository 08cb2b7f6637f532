// One client's state on a device: paged KV caches and kept tensors. Not thread-safe; the
// WorkspaceTable lends it to one call at a time.
//
// A step changes it in two phases. It first gathers new memory in a Change, and writes only to that
// and to slots past the caches' length. Commit() cannot fail. So a step that fails leaves no trace.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/backends/device_memory.h"
#include "engine/run/executable.h"
#include "engine/state/workspace_info.h"

namespace ballast {

// No sequence is longer, so that positions and running totals fit an I32.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

class Workspace {
 public:
  struct Tensor {
    TensorType type;
    DeviceBuffer buffer;
  };

  struct Change {
    const Executable* appender = nullptr;
    int64_t tokens = 0;
    std::vector<DeviceBuffer> pages;
    std::map<std::string, Tensor> tensors;
  };

  Workspace(std::string id, std::string device, DeviceMemory& memory, Seconds idle_timeout,
            size_t max_tensors)
      : id_(std::move(id)),
        device_(std::move(device)),
        memory_(memory),
        idle_timeout_(idle_timeout),
        max_tensors_(max_tensors) {}

  const std::string& id() const { return id_; }
  const std::string& device() const { return device_; }
  Seconds idle_timeout() const { return idle_timeout_; }
  int64_t length() const { return length_; }
  int64_t resident_bytes() const;
  WorkspaceInfo Describe() const;

  // The memory that it takes from now on comes out of this client's share.
  void ChargeTo(uint64_t client) { client_ = client; }

  absl::StatusOr<const Tensor*> Find(const std::string& name) const;

  // Makes room for `appender` to write `tokens` more tokens, and returns the address of every page.
  absl::StatusOr<std::vector<void*>> PrepareAppend(const Executable& appender, int64_t position,
                                                   int64_t tokens, Change& change) const;
  // Makes room for a tensor, and returns its address.
  absl::StatusOr<std::byte*> PrepareKeep(const std::string& name, const TensorType& type,
                                         Change& change) const;
  void Commit(Change change);

  absl::Status Truncate(std::optional<int64_t> length, std::span<const std::string> drop_tensors);

 private:
  absl::Status CheckAppender(const Executable& appender) const;

  const std::string id_;
  const std::string device_;
  DeviceMemory& memory_;
  const Seconds idle_timeout_;
  const size_t max_tensors_;
  uint64_t client_ = 0;

  std::map<std::string, Tensor> tensors_;
  int64_t length_ = 0;
  std::vector<DeviceBuffer> pages_;

  // What filled the caches. All three are forgotten when they are emptied.
  CacheLayout layout_;
  std::map<std::string, std::string> versions_;
  uint64_t last_appender_ = 0;
};

}  // namespace ballast
