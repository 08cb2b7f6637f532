// Gives each step's pages a place on the device, and has it wait if there is none. Thread-safe.
//
// Workspaces have turns, long enough that copying takes a small part of them. One whose turn is
// over begins another, at the end of the line. A step may move the pages of idle workspaces, and of
// those behind it, to host memory. So the first in line always gets its room, and everyone becomes
// first.
//
// There is no thread for this. Waiting steps are served in rounds, by whichever of them arrives or
// is first. Each then copies for itself, beside the others and beside the device's batches.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/state/displacement.h"
#include "engine/state/kv_pages.h"
#include "engine/state/options.h"
#include "engine/state/swap_space.h"

namespace ballast {

class Room {
 public:
  struct Leave {
    Room* room;
    void operator()(Tenant* tenant) const;
  };
  // While it lasts, all of the tenant's pages stay on the device.
  using Stay = std::unique_ptr<Tenant, Leave>;

  // `timeout` is how long a step waits when host memory is full too.
  Room(Backend& backend, DeviceMemory& memory, bool shares_prefixes, int64_t max_swap_bytes,
       Seconds timeout);

  Backend& backend() { return backend_; }
  DeviceMemory& memory() { return memory_; }
  KvPages& pages() { return pages_; }
  bool shares_prefixes() const { return shares_prefixes_; }

  // Before its first use. A fork stands next to its `parent` in line.
  void Register(Tenant& tenant, const Tenant* parent = nullptr);

  // `pages` are all that it holds, but for kept tensors that have their memory. Reason::kOverBudget
  // if they can never fit, and Reason::kOverloaded if they could once others free some.
  absl::StatusOr<Stay> Enter(Tenant& tenant, std::span<Page* const> pages, const Caller& caller,
                             bool may_wait);

  // Whether `client` could have `bytes` more without moving anything.
  bool HasFree(uint64_t client, int64_t bytes);

  // What idle workspaces can give up for weights, while each of them can still come back.
  int64_t SpareBytes();
  // Moves that much, or all that is spare. False if that was nothing.
  bool GiveUpSpare(int64_t bytes);

  void CountAppended(int64_t tokens, int64_t reused);
  PageStats stats() const;

  // Frees what has been kept in vain.
  void Trim(Seconds prefix_lifetime);

 private:
  using Lock = KvPages::Lock;
  using Totals = Displaceable::Totals;
  using Outcome = Displaceable::Choice::Outcome;

  struct Waiter {
    Tenant& tenant;
    std::vector<Page*> pages;
    int64_t needed_by_weights = 0;
    // What all pages took when the device refused one more, if it has.
    int64_t ceiling = std::numeric_limits<int64_t>::max();
    absl::Status failure;

    std::condition_variable wake;
    std::optional<Clock::time_point> stuck_since;
    absl::Status refusal;
    bool granted = false;  // Then these are its to move.
    std::vector<Page*> leaving;
    std::vector<Page*> arriving;
  };

  // These need the lock, and those that take it may release it for a while.
  absl::Status Wait(Waiter& waiter, const Caller& caller, bool may_wait, Lock& lock);
  absl::Status Consider(Waiter& waiter, Lock& lock);
  void ServeRound();
  Outcome Serve(Waiter& waiter, std::optional<Displaceable>& displaceable, Clock::time_point now);
  void Grant(Waiter& waiter, std::vector<Page*> leaving);
  void Land(std::vector<Page*>& pages, Lock& lock);
  void SetRunning(Tenant& tenant, bool running);
  void AskForRound();
  Waiter* First() const;
  Totals TotalsWith(const Waiter& waiter) const;
  bool Fits(const Waiter& waiter, const Totals& totals) const;
  absl::Status NoRoom(const Waiter& waiter, Reason reason, std::string_view ending) const;
  Seconds TurnLength() const;
  std::vector<Page*> SparePages();

  absl::Status Move(const Waiter& waiter, const Caller& caller);
  absl::Status MoveOut(Page& page);
  absl::Status MoveIn(Page& page);

  Backend& backend_;
  DeviceMemory& memory_;
  const bool shares_prefixes_;
  const Seconds timeout_;
  SwapSpace swap_;
  KvPages pages_;

  std::atomic<int64_t> appended_tokens_ = 0;
  std::atomic<int64_t> prefix_hits_ = 0;
  std::atomic<int64_t> prefix_hit_tokens_ = 0;

  std::list<Waiter*> waiters_;  // By rank.
  uint64_t tenants_ = 0;
  uint64_t round_ = 1;
  Clock::time_point next_round_;
  int64_t running_ = 0;
  Clock::time_point last_activity_;
};

}  // namespace ballast
