// One device's pages, which workspaces hold by counted references. Thread-safe.
//
// A page that is shared, or listed under its key, is never written. A listed page that nobody holds
// stays until its memory is needed. A held page counts once, against the share of one client that
// holds it.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "engine/base/brief_mutex.h"
#include "engine/base/tally.h"
#include "engine/state/page.h"

namespace ballast {

class KvPages {
 public:
  struct Release {
    KvPages* pages;
    Tenant* tenant;
    void operator()(Page* page) const;
  };
  // The tenant must outlive it.
  using Ref = std::unique_ptr<Page, Release>;

  // Bytes on the device, counting each move that has begun as done.
  struct Ledger {
    Tally by_client;
    int64_t total = 0;
  };

  // It has no memory until its tenant enters the Room.
  Ref New(Tenant& tenant, int64_t bytes, bool movable);
  Ref Share(Tenant& tenant, const Ref& held);
  // Null if no page is listed under `key`.
  Ref Find(Tenant& tenant, std::string_view key);

  // Whether its holder may write to it. With `unlist`, a listing does not stand in the way.
  bool MakeWritable(const Ref& page, bool unlist);

  // For a page that was just written. If it has a key it is listed, or if another has that key
  // already, `page` becomes that one.
  void Label(Ref& page, Origins origins, std::string key);

  // Frees pages that nobody holds, the longest unused first: `bytes` of them, or all that there
  // are.
  void DropUnheld(int64_t bytes);
  void DropUnheldSince(Clock::time_point time);

  struct Holdings {
    int64_t device_bytes = 0;
    int64_t host_bytes = 0;
  };
  Holdings HeldBy(const Tenant& tenant) const;
  // The device memory that they would give back if they all went.
  int64_t BytesHeldOnlyBy(const std::set<const Tenant*>& tenants) const;

 private:
  friend class Room;  // Which moves pages, under the same lock.
  using Lock = std::unique_lock<std::mutex>;

  void DropUnheldWhile(const std::function<bool(const Page&)>& more);

  // These need the lock.
  Ref Hold(Tenant& tenant, Page& page);
  void Count(const Page& page, int sign);
  void Relocate(Page& page, Page::Place place, bool moving, uint64_t payer);
  void Unlist(Page& page);
  // After a page has lost a holder or has moved. It may release the lock for a while.
  void Settle(Page& page, Lock& lock);

  mutable BriefMutex mutex_;
  std::list<Page> held_;    // Or moving.
  std::list<Page> unheld_;  // The longest unused first.
  std::unordered_map<std::string_view, Page*> listed_;
  Ledger ledger_;
  Ledger fixed_;  // Of those, the bytes that cannot move.
  int64_t host_bytes_ = 0;
  std::function<void()> on_room_;  // Called under the lock.
};

}  // namespace ballast
