#include "engine/state/workspace_table.h"

#include <openssl/rand.h>

#include <algorithm>
#include <array>

#include "absl/strings/escaping.h"
#include "engine/base/log.h"

namespace ballast {
namespace {

// Long enough for a client whose connection broke to make another.
constexpr Seconds kTimeToReconnect{2};

absl::StatusOr<std::string> NewId() {
  std::array<char, 16> bits{};
  if (RAND_bytes(reinterpret_cast<unsigned char*>(bits.data()), bits.size()) != 1) {
    return absl::InternalError("the system gave no random bytes for a workspace's id");
  }
  return absl::BytesToHexString({bits.data(), bits.size()});
}

absl::Status Lost(std::string_view id) {
  return Error(Reason::kWorkspaceLost, id,
               "the workspace is lost: it was deleted, it expired, its room was needed while its "
               "client was disconnected, or the server restarted");
}

int64_t BytesHeldBy(const Workspace& workspace) {
  const KvPages::Holdings held = workspace.holdings();
  return held.device_bytes + held.host_bytes;
}

}  // namespace

void WorkspaceTable::Entry::NoteUser(const Caller& caller) {
  if (!caller.presence || (!users.empty() && users.back() == caller.presence)) return;
  std::erase_if(users, [&](const std::shared_ptr<const Presence>& user) {
    const Seconds gone = Clock::now() - user->gone_since.load();
    return user == caller.presence || gone > workspace.idle_timeout();
  });
  users.push_back(caller.presence);
}

bool WorkspaceTable::Entry::IsAbandoned(Clock::time_point now) const {
  return !lent && !users.empty() && std::ranges::all_of(users, [&](const auto& user) {
    return now - user->gone_since.load() > kTimeToReconnect;
  });
}

absl::StatusOr<WorkspaceInfo> WorkspaceTable::Create(Room& room, Seconds idle_timeout,
                                                     const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(const std::string id, NewId());
  return Add(std::make_shared<Entry>(id, room, idle_timeout, max_tensors_), caller);
}

absl::StatusOr<WorkspaceInfo> WorkspaceTable::Fork(std::string_view id, const Caller& caller) {
  BALLAST_ASSIGN_OR_RETURN(const Loan parent, Borrow(id, caller));
  BALLAST_ASSIGN_OR_RETURN(const std::string own_id, NewId());
  return Add(std::make_shared<Entry>(own_id, *parent, caller.client), caller);
}

absl::StatusOr<WorkspaceInfo> WorkspaceTable::Add(const std::shared_ptr<Entry>& entry,
                                                  const Caller& caller) {
  entry->creator = caller.client;
  entry->length = entry->workspace.length();
  entry->NoteUser(caller);
  Removed removed;
  const std::scoped_lock lock(mutex_);
  while (!CheckPlace(caller.client).ok()) {
    if (!RemoveAbandoned([](const Entry& /*any*/) { return true; }, removed)) {
      return CheckPlace(caller.client);
    }
  }
  entries_.emplace(entry->workspace.id(), entry);
  by_creator_.Add(caller.client, 1);
  return entry->workspace.Describe();
}

absl::Status WorkspaceTable::CheckPlace(uint64_t client) const {
  const int64_t count = std::ssize(entries_);
  if (count >= limit_) {
    return absl::ResourceExhaustedError(
        Cat("there are ", count, " workspaces, and --max_workspaces is ", limit_));
  }
  const int64_t own = by_creator_.Of(client);
  if (client == 0 || own < share_.Of(limit_, count - own)) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      Cat("this client has ", own, " workspaces, which is its --client_share of --max_workspaces"));
}

absl::StatusOr<WorkspaceTable::Loan> WorkspaceTable::Borrow(std::string_view id,
                                                            const Caller& caller, bool may_wait) {
  while (true) {
    std::unique_lock<std::mutex> lock(mutex_);
    const auto found = entries_.find(id);
    if (found == entries_.end()) return Lost(id);
    if (const std::shared_ptr<Entry>& entry = found->second; !entry->lent) {
      entry->NoteUser(caller);
      entry->workspace.ChargeTo(caller.client);
      Loan loan(&entry->workspace, [this, entry](Workspace* workspace) {
        const std::scoped_lock returning(mutex_);
        entry->lent = false;
        entry->last_used = Clock::now();
        entry->length = workspace->length();
        returned_.notify_all();
      });
      entry->lent = true;  // Only now, since making the loan may throw.
      return loan;
    }
    if (!may_wait) return Error(Reason::kOverloaded, id, "another call is using the workspace");
    returned_.wait_for(lock, Caller::kPollInterval);
    lock.unlock();
    BALLAST_RETURN_IF_ERROR(caller.Check());
  }
}

absl::Status WorkspaceTable::Delete(std::string_view id) {
  Removed removed;
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return Lost(id);
  Remove(found, removed);
  return absl::OkStatus();
}

void WorkspaceTable::DeleteIdle() {
  Removed removed;
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto item = next++;
    const Entry& entry = *item->second;
    if (!entry.lent && now - entry.last_used >= entry.workspace.idle_timeout()) {
      Remove(item, removed);
    }
  }
}

int64_t WorkspaceTable::AbandonedBytes(Room& room) const {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  std::set<const Tenant*> abandoned;
  for (const auto& [id, entry] : entries_) {
    if (entry->IsAbandoned(now)) abandoned.insert(&entry->workspace.tenant());
  }
  return room.pages().BytesHeldOnlyBy(abandoned);
}

bool WorkspaceTable::DeleteOneAbandoned(std::string_view device) {
  Removed removed;
  const std::scoped_lock lock(mutex_);
  return RemoveAbandoned(
      [&](const Entry& entry) {
        return entry.workspace.device() == device && BytesHeldBy(entry.workspace) > 0;
      },
      removed);
}

void WorkspaceTable::Remove(Entries::const_iterator entry, Removed& removed) {
  removed.push_back(entry->second);
  by_creator_.Add(entry->second->creator, -1);
  entries_.erase(entry);
}

bool WorkspaceTable::RemoveAbandoned(const std::function<bool(const Entry&)>& suits,
                                     Removed& removed) {
  const Clock::time_point now = Clock::now();
  auto oldest = entries_.end();
  for (auto item = entries_.begin(); item != entries_.end(); ++item) {
    const Entry& entry = *item->second;
    if (!entry.IsAbandoned(now) || !suits(entry)) continue;
    if (oldest == entries_.end() || entry.last_used < oldest->second->last_used) oldest = item;
  }
  if (oldest == entries_.end()) return false;
  Log(Level::kInfo, "deleting a workspace of ", ByteCount(BytesHeldBy(oldest->second->workspace)),
      " to make room: ", oldest->second->users.back()->address, " has gone");
  Remove(oldest, removed);
  return true;
}

std::vector<WorkspaceSummary> WorkspaceTable::List(std::string_view after, size_t count) const {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  std::vector<WorkspaceSummary> listed;
  for (auto item = entries_.upper_bound(after); item != entries_.end() && listed.size() < count;
       ++item) {
    const Entry& entry = *item->second;
    const KvPages::Holdings held = entry.workspace.holdings();
    listed.push_back({.id = item->first,
                      .device = entry.workspace.device(),
                      .length = entry.length,
                      .resident_bytes = held.device_bytes,
                      .swapped_bytes = held.host_bytes,
                      .idle = entry.lent ? Seconds(0) : Seconds(now - entry.last_used),
                      .client = entry.users.empty() ? "" : entry.users.back()->address,
                      .abandoned = entry.IsAbandoned(now)});
  }
  return listed;
}

int64_t WorkspaceTable::CountOn(std::string_view device) const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::count_if(
      entries_, [&](const auto& item) { return item.second->workspace.device() == device; });
}

}  // namespace ballast
