// Every workspace, by its unguessable id. Thread-safe.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "engine/state/workspace.h"

namespace ballast {

class WorkspaceTable {
 public:
  // Sole use of a workspace, which neither expires nor loses its memory meanwhile.
  using Loan = std::unique_ptr<Workspace, std::function<void(Workspace*)>>;

  WorkspaceTable(int limit, int max_tensors) : limit_(limit), max_tensors_(max_tensors) {}

  absl::StatusOr<WorkspaceInfo> Create(const std::string& device, DeviceMemory& memory,
                                       Seconds idle_timeout);

  // Waits for an earlier loan to end. Reason::kWorkspaceLost if there is no such workspace.
  absl::StatusOr<Loan> Borrow(std::string_view id, const Caller& caller);

  absl::Status Delete(std::string_view id);
  void DeleteIdle();

  int64_t CountOn(std::string_view device) const;

 private:
  struct Entry {
    Workspace workspace;
    Clock::time_point last_used = Clock::now();
    bool lent = false;
  };

  const size_t limit_;
  const size_t max_tensors_;
  mutable std::mutex mutex_;
  std::condition_variable returned_;
  std::map<std::string, std::shared_ptr<Entry>, std::less<>> entries_;
};

}  // namespace ballast
