// Every workspace, by its unguessable id. Thread-safe.
//
// A workspace is abandoned once every client that has used it has been gone for a while. It stays
// usable until its idle timeout all the same, unless its memory or its place is needed.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/brief_mutex.h"
#include "engine/base/share.h"
#include "engine/base/tally.h"
#include "engine/state/workspace.h"

namespace ballast {

class WorkspaceTable {
 public:
  // Sole use of a workspace, which neither expires nor loses its memory meanwhile.
  using Loan = std::unique_ptr<Workspace, std::function<void(Workspace*)>>;

  WorkspaceTable(int limit, int max_tensors, Share share)
      : limit_(limit), max_tensors_(max_tensors), share_(share) {}

  absl::StatusOr<WorkspaceInfo> Create(Room& room, Seconds idle_timeout, const Caller& caller);
  absl::StatusOr<WorkspaceInfo> Fork(std::string_view id, const Caller& caller);

  // Waits for an earlier loan to end, or if it may not, fails with Reason::kOverloaded.
  // Reason::kWorkspaceLost if there is no such workspace.
  absl::StatusOr<Loan> Borrow(std::string_view id, const Caller& caller, bool may_wait = true);

  absl::Status Delete(std::string_view id);
  void DeleteIdle();

  // What deleting the abandoned ones would free on that room's device.
  int64_t AbandonedBytes(Room& room) const;
  // Of those on `device` that hold any memory, the longest unused. False if there is none.
  bool DeleteOneAbandoned(std::string_view device);

  // At most `count`, in the order of their ids, from the first after `after`.
  std::vector<WorkspaceSummary> List(std::string_view after, size_t count) const;
  int64_t CountOn(std::string_view device) const;

 private:
  struct Entry {
    template <class... Arguments>
    explicit Entry(Arguments&&... arguments) : workspace(std::forward<Arguments>(arguments)...) {}

    void NoteUser(const Caller& caller);
    bool IsAbandoned(Clock::time_point now) const;

    Workspace workspace;
    uint64_t creator = 0;
    Clock::time_point last_used = Clock::now();
    bool lent = false;
    std::vector<std::shared_ptr<const Presence>> users;  // The latest is last.
    // As its last loan left it, since it cannot be looked at during one.
    int64_t length = 0;
  };
  using Entries = std::map<std::string, std::shared_ptr<Entry>, std::less<>>;
  // Freeing waits for the device, so what is removed is destroyed after unlocking.
  using Removed = std::vector<std::shared_ptr<Entry>>;

  absl::StatusOr<WorkspaceInfo> Add(const std::shared_ptr<Entry>& entry, const Caller& caller);

  // These need the lock.
  absl::Status CheckPlace(uint64_t client) const;
  void Remove(Entries::const_iterator entry, Removed& removed);
  bool RemoveAbandoned(const std::function<bool(const Entry&)>& suits, Removed& removed);

  const int64_t limit_;
  const size_t max_tensors_;
  const Share share_;
  mutable BriefMutex mutex_;
  std::condition_variable returned_;
  Entries entries_;
  Tally by_creator_;
};

}  // namespace ballast
