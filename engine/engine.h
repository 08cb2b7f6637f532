// Everything that the server does, without the wire. Every call is thread-safe and blocks until it
// is done; the engine must outlive every call and every buffer that it gave out.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/backends/backend.h"
#include "engine/backends/device_memory.h"
#include "engine/backends/host_pool.h"
#include "engine/run/options.h"
#include "engine/run/repeat.h"
#include "engine/run/request.h"
#include "engine/state/options.h"
#include "engine/state/workspace_info.h"
#include "engine/weights/options.h"

namespace ballast {

class Weights;

struct EngineOptions {
  WeightsOptions weights;
  RunOptions run;
  PageOptions pages;
  int64_t max_inflight_bytes = int64_t{8} << 30;  // Host memory for tensors in flight.
  int max_programs = 1024;                        // Beyond it, the least recently used is dropped.
  int max_workspaces = 16384;
  int max_kept_tensors = 4096;  // In each workspace.
  Seconds workspace_idle_timeout{600};
  Share client_share;  // Of each device, of the host memory and of the workspaces.
};

struct DeviceStats {
  DeviceInfo info;
  MemoryUsage memory;
  PoolUsage pool;
  CacheStats cache;
  RunStats run;
  PageStats pages;
  int64_t workspaces = 0;
};

class Engine {
 public:
  // Also opens the store, if there is one.
  static absl::StatusOr<std::unique_ptr<Engine>> Create(
      std::vector<std::unique_ptr<Backend>> backends, EngineOptions options);
  ~Engine();

  Weights& weights();
  HostPool& host_pool();

  // The program need not be a stored one.
  absl::StatusOr<Reply> Run(const Request& request);
  // Requests of one program, caller and device, which get in line at once and fail apart. Each
  // holds its workspace and memory while the next gets ready, so only the first should `may_wait`.
  // If there are `repeats`, one for each, the results go to those.
  std::vector<absl::StatusOr<Reply>> RunTogether(std::span<const Request> requests,
                                                 std::span<const Repeat> repeats = {});

  // Checks `program` against the weights of `device` (empty: one that has them), stores it, and
  // returns its outputs. If it names a private weight of `token`, no other token finds it.
  absl::StatusOr<std::vector<NamedValueType>> StoreProgram(
      const std::shared_ptr<const Program>& program, std::string_view device,
      TokenId token = kNoToken);
  absl::StatusOr<std::shared_ptr<const Program>> FindProgram(std::string_view id,
                                                             TokenId token = kNoToken);

  // Without a device, on one that has `program`'s weights; `program` may be null.
  absl::StatusOr<WorkspaceInfo> CreateWorkspace(std::string_view device, const Program* program,
                                                std::optional<Seconds> idle_timeout,
                                                const Caller& caller = {});
  absl::StatusOr<WorkspaceInfo> ForkWorkspace(std::string_view id, const Caller& caller);
  absl::StatusOr<WorkspaceInfo> GetWorkspace(std::string_view id, const Caller& caller);
  absl::StatusOr<WorkspaceInfo> TruncateWorkspace(std::string_view id,
                                                  std::optional<int64_t> length,
                                                  std::span<const std::string> drop_tensors,
                                                  const Caller& caller);
  absl::Status DeleteWorkspace(std::string_view id);
  // At most `count`, in the order of their ids, from the first after `after`.
  std::vector<WorkspaceSummary> ListWorkspaces(std::string_view after, size_t count);

  // Computes something known on each device.
  absl::Status SelfTest();

  // Call each several times a second, on separate threads: freeing memory waits for its device,
  // and only Health() finds that a device is stuck.
  void DeleteIdleWorkspaces();  // And prefixes that nobody has held for as long.
  absl::Status Health();        // Reason::kDeviceFailed if a device is beyond use.

  std::vector<DeviceStats> Stats();

 private:
  struct State;
  explicit Engine(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace ballast
