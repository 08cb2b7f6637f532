// One client's state on a device: paged KV caches and kept tensors. Not thread-safe, but for what
// says so; the WorkspaceTable lends it to one call at a time.
//
// A step changes it in two phases. It first gathers new pages in a Change, and writes only to those
// and to slots past the caches' length. Commit() cannot fail. So a step that fails leaves no trace.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/run/executable.h"
#include "engine/state/room.h"
#include "engine/state/workspace_info.h"

namespace ballast {

// No sequence is longer, so that positions and running totals fit an I32.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

class Workspace {
 public:
  // Never written once it is kept, so forks share it.
  struct Tensor {
    Endpoint endpoint() const;

    TensorType type;
    // A few indices have no page, and stay on the host. As a rule they are the next step's tokens,
    // which must be known here, and which travel to the device with their batch at no cost.
    KvPages::Ref page;
    mutable std::array<std::byte, 64> indices{};
    mutable std::string digest;  // Once it has been needed.
  };

  struct Change {
    struct Label {
      Origins origins;
      std::string key;
    };

    const Executable* appender = nullptr;
    int64_t tokens = 0;
    int64_t reused = 0;         // The first this many of them are in `pages` already.
    std::vector<Label> labels;  // For each page that the tokens lie in.
    size_t pages_kept = 0;      // Of the workspace's. `pages` follow them.
    std::vector<KvPages::Ref> pages;
    std::map<std::string, Tensor> tensors;
    Room::Stay stay;
  };

  Workspace(std::string id, Room& room, Seconds idle_timeout, size_t max_tensors);
  // A fork. `client` is who makes it.
  Workspace(std::string id, const Workspace& parent, uint64_t client);
  ~Workspace();
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // These are thread-safe.
  const std::string& id() const { return id_; }
  const std::string& device() const { return room_.backend().info().name; }
  Seconds idle_timeout() const { return idle_timeout_; }
  const Tenant& tenant() const { return tenant_; }
  KvPages::Holdings holdings() const { return room_.pages().HeldBy(tenant_); }

  int64_t length() const { return length_; }
  WorkspaceInfo Describe() const;

  // The memory that it takes from now on comes out of this client's share.
  void ChargeTo(uint64_t client) { tenant_.client = client; }

  absl::StatusOr<const Tensor*> Find(const std::string& name) const;

  // These add to a change, which has no memory until Enter().
  absl::Status PrepareAppend(const Executable& appender, const Request& request,
                             const Arguments& arguments, Change& change);
  absl::Status PrepareKeep(const std::string& name, const TensorType& type, Change& change);
  // For the append of one token: adds pages for up to `steps` in all, if that moves nobody's.
  // Returns how many it has room for.
  int64_t PrepareSteps(int64_t steps, Change& change);
  // Before Commit(): makes that the append of those which were taken, all in `arguments`.
  void SettleSteps(const Request& request, const Arguments& arguments, bool is_traceable,
                   Change& change) const;

  // Brings all that the change needs onto the device, which may mean waiting for room. Returns the
  // address of every page of the caches, as they will be.
  absl::StatusOr<std::vector<void*>> Enter(const Request& request, Change& change);

  void Commit(Change change);

  absl::Status Truncate(std::optional<int64_t> length, std::span<const std::string> drop_tensors);

 private:
  absl::Status CheckAppender(const Executable& appender) const;
  bool CanTrace(const Executable& appender) const;
  absl::StatusOr<StepOrigins> OriginsOf(const Executable& appender, const Request& request,
                                        const Arguments& arguments) const;
  absl::Status Trace(const StepOrigins& step, Change& change) const;
  void ShortenTo(size_t pages);

  const std::string id_;
  Room& room_;
  const Seconds idle_timeout_;
  const size_t max_tensors_;
  Tenant tenant_;

  std::map<std::string, Tensor> tensors_;
  int64_t length_ = 0;
  std::vector<KvPages::Ref> pages_;

  // What filled the caches. It is forgotten when they are emptied.
  struct Filler {
    CacheLayout layout;
    std::shared_ptr<const WeightVersions> versions;  // Of all that have appended.
    uint64_t last_appender = 0;
  };
  Filler filler_;
};

}  // namespace ballast
