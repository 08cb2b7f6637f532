#include "engine/state/kv_pages.h"

#include <algorithm>

namespace ballast {
namespace {

void Credit(Tenant& tenant, const Page& page, int sign) {
  if (page.place == Page::Place::kDevice) tenant.device_bytes += sign * page.bytes;
  if (page.place == Page::Place::kHost) tenant.host_bytes += sign * page.bytes;
  if (page.place != Page::Place::kDevice || page.moving) tenant.absent_pages += sign;
}

}  // namespace

void KvPages::Release::operator()(Page* page) const {
  Lock lock(pages->mutex_);
  Credit(*tenant, *page, -1);
  page->holders.erase(std::ranges::find(page->holders, tenant));
  pages->Settle(*page, lock);
}

KvPages::Ref KvPages::New(Tenant& tenant, int64_t bytes, bool movable) {
  const std::scoped_lock lock(mutex_);
  Page& page = held_.emplace_back();
  page.self = std::prev(held_.end());
  page.bytes = DeviceMemory::Charge(bytes);
  page.movable = movable;
  return Hold(tenant, page);
}

KvPages::Ref KvPages::Share(Tenant& tenant, const Ref& held) {
  const std::scoped_lock lock(mutex_);
  return Hold(tenant, *held);
}

KvPages::Ref KvPages::Find(Tenant& tenant, std::string_view key) {
  const std::scoped_lock lock(mutex_);
  const auto found = listed_.find(key);
  return found == listed_.end() ? Ref() : Hold(tenant, *found->second);
}

KvPages::Ref KvPages::Hold(Tenant& tenant, Page& page) {
  const bool was_unheld = page.listed && page.holders.empty() && !page.moving;
  page.holders.push_back(&tenant);
  Credit(tenant, page, 1);
  if (was_unheld) {
    held_.splice(held_.end(), unheld_, page.self);
    page.on_device.Refile(MemoryKind::kWorkspaces);
    page.payer = tenant.client;
    Count(page, 1);
  }
  return Ref(&page, {this, &tenant});
}

bool KvPages::MakeWritable(const Ref& page, bool unlist) {
  const std::scoped_lock lock(mutex_);
  if (page->holders.size() > 1) return false;
  if (unlist) Unlist(*page);
  return !page->listed;
}

void KvPages::Label(Ref& page, Origins origins, std::string key) {
  page->origins = std::move(origins);
  page->key = std::move(key);
  if (page->key.empty()) return;
  Lock lock(mutex_);
  Page& first = *listed_.try_emplace(page->key, page.get()).first->second;
  page->listed = &first == page.get();
  if (page->listed || first.place != Page::Place::kDevice || first.moving) return;
  Ref same = Hold(*page.get_deleter().tenant, first);
  lock.unlock();
  page = std::move(same);
}

void KvPages::DropUnheld(int64_t bytes) {
  DropUnheldWhile([&](const Page& page) { return std::exchange(bytes, bytes - page.bytes) > 0; });
}

void KvPages::DropUnheldSince(Clock::time_point time) {
  DropUnheldWhile([&](const Page& page) { return page.released <= time; });
}

void KvPages::DropUnheldWhile(const std::function<bool(const Page&)>& more) {
  std::list<Page> dropped;  // Freeing waits for the device, so it comes after unlocking.
  const std::scoped_lock lock(mutex_);
  while (!unheld_.empty() && more(unheld_.front())) {
    Unlist(unheld_.front());
    dropped.splice(dropped.end(), unheld_, unheld_.begin());
  }
}

KvPages::Holdings KvPages::HeldBy(const Tenant& tenant) const {
  const std::scoped_lock lock(mutex_);
  return {tenant.device_bytes, tenant.host_bytes};
}

int64_t KvPages::BytesHeldOnlyBy(const std::set<const Tenant*>& tenants) const {
  if (tenants.empty()) return 0;
  const auto is_among = [&](const Tenant* holder) { return tenants.contains(holder); };
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const Page& page : held_) {
    const bool theirs = std::ranges::all_of(page.holders, is_among);
    if (theirs && page.place == Page::Place::kDevice) bytes += page.bytes;
  }
  return bytes;
}

void KvPages::Count(const Page& page, int sign) {
  const int64_t bytes = sign * page.bytes;
  if (page.place == Page::Place::kHost) host_bytes_ += bytes;
  if (page.place != Page::Place::kDevice) return;
  const auto enter = [&](Ledger& ledger) {
    ledger.by_client.Add(page.payer, bytes);
    ledger.total += bytes;
  };
  enter(ledger_);
  if (!page.movable) enter(fixed_);
}

void KvPages::Relocate(Page& page, Page::Place place, bool moving, uint64_t payer) {
  const auto count = [&](int sign) {
    Count(page, sign);
    for (Tenant* holder : page.holders) Credit(*holder, page, sign);
  };
  count(-1);
  page.place = place;
  page.moving = moving;
  page.payer = payer;
  count(1);
}

void KvPages::Unlist(Page& page) {
  if (std::exchange(page.listed, false)) listed_.erase(page.key);
}

void KvPages::Settle(Page& page, Lock& lock) {
  if (page.moving) return;
  if (!page.holders.empty()) {
    const auto pays = [&](const Tenant* holder) { return holder->client == page.payer; };
    if (std::ranges::any_of(page.holders, pays)) return;
    Relocate(page, page.place, /*moving=*/false, page.holders.front()->client);
  } else if (page.listed && page.place == Page::Place::kDevice) {
    Count(page, -1);
    page.on_device.Refile(MemoryKind::kPrefixes);
    page.released = Clock::now();
    unheld_.splice(unheld_.end(), held_, page.self);
  } else {
    Unlist(page);
    std::list<Page> dropped;
    dropped.splice(dropped.end(), held_, page.self);
    lock.unlock();
    page.on_device = {};
    page.on_host = {};
    lock.lock();
    Count(page, -1);  // Only now, so that no step is promised memory that is not free yet.
  }
  on_room_();
}

}  // namespace ballast
