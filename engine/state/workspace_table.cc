#include "engine/state/workspace_table.h"

#include <openssl/rand.h>

#include <algorithm>
#include <array>

#include "absl/strings/escaping.h"

namespace ballast {
namespace {

absl::StatusOr<std::string> NewId() {
  std::array<char, 16> bits{};
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bits.data()), bits.size()) != 1) {
    return absl::InternalError("the system gave no random bytes for a workspace's id");
  }
  return absl::BytesToHexString({bits.data(), bits.size()});
}

absl::Status Lost(std::string_view id) {
  return Error(Reason::kWorkspaceLost, id,
               "the workspace is lost: it was deleted, it expired, or the server restarted");
}

}  // namespace

absl::StatusOr<WorkspaceInfo> WorkspaceTable::Create(const std::string& device,
                                                     DeviceMemory& memory, Seconds idle_timeout) {
  BALLAST_ASSIGN_OR_RETURN(const std::string id, NewId());
  auto entry =
      std::make_shared<Entry>(Entry{Workspace(id, device, memory, idle_timeout, max_tensors_)});
  const std::scoped_lock lock(mutex_);
  if (entries_.size() >= limit_) {
    return absl::ResourceExhaustedError(
        Cat("there are ", entries_.size(), " workspaces, and --max_workspaces is ", limit_));
  }
  entries_.emplace(id, entry);
  return entry->workspace.Describe();
}

absl::StatusOr<WorkspaceTable::Loan> WorkspaceTable::Borrow(std::string_view id,
                                                            const Caller& caller) {
  while (true) {
    std::unique_lock lock(mutex_);
    const auto found = entries_.find(id);
    if (found == entries_.end()) return Lost(id);
    if (const std::shared_ptr<Entry>& entry = found->second; !entry->lent) {
      entry->lent = true;
      return Loan(&entry->workspace, [this, entry](Workspace* /*workspace*/) {
        const std::scoped_lock returning(mutex_);
        entry->lent = false;
        entry->last_used = Clock::now();
        returned_.notify_all();
      });
    }
    returned_.wait_for(lock, Caller::kPollInterval);
    lock.unlock();
    BALLAST_RETURN_IF_ERROR(caller.Check());
  }
}

absl::Status WorkspaceTable::Delete(std::string_view id) {
  std::shared_ptr<Entry> doomed;  // Freeing waits for the device, so it happens after unlocking.
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return Lost(id);
  doomed = std::move(entries_.extract(found).mapped());
  return absl::OkStatus();
}

void WorkspaceTable::DeleteIdle() {
  std::vector<std::shared_ptr<Entry>> doomed;  // As in Delete().
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  std::erase_if(entries_, [&](const auto& item) {
    const Entry& entry = *item.second;
    if (entry.lent || now - entry.last_used < entry.workspace.idle_timeout()) return false;
    doomed.push_back(item.second);
    return true;
  });
}

int64_t WorkspaceTable::CountOn(std::string_view device) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(
      entries_, [&](const auto& item) { return item.second->workspace.device() == device; });
}

}  // namespace ballast
