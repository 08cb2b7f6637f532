#include "engine/state/room.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace ballast {
namespace {

// A turn lasts several times as long as it takes to exchange all the pages that can be.
constexpr double kTurnSecondsPerByte = 1.0 / (int64_t{1} << 30);
constexpr Seconds kShortestTurn{0.25};
constexpr Seconds kLongestTurn{10};

// One that was moved out during a pause of this much of a turn has given up its turn. It stands as
// far behind those that resume with it, and still have their room.
constexpr double kPauseShare = 1.0 / 16;

// When no step has run for this long, none is about to finish its text and free memory.
constexpr Seconds kQuiet{0.5};

template <class Work>
auto WithoutLock(std::unique_lock<std::mutex>& lock, Work work) {
  lock.unlock();
  const absl::Cleanup relock = [&] { lock.lock(); };
  return work();
}

template <class Which>
int64_t BytesAmong(std::span<Page* const> pages, Which counts) {
  int64_t bytes = 0;
  for (const Page* page : pages) bytes += counts(*page) ? page->bytes : 0;
  return bytes;
}

bool IsOnHost(const Page& page) { return page.place == Page::Place::kHost; }
bool IsOffDevice(const Page& page) { return page.place != Page::Place::kDevice; }

}  // namespace

Room::Room(Backend& backend, DeviceMemory& memory, bool shares_prefixes, int64_t max_swap_bytes,
           Seconds timeout)
    : backend_(backend),
      memory_(memory),
      shares_prefixes_(shares_prefixes),
      timeout_(timeout),
      swap_(backend, max_swap_bytes) {
  pages_.on_room_ = [this] { AskForRound(); };
}

void Room::Leave::operator()(Tenant* tenant) const {
  const std::scoped_lock lock(room->pages_.mutex_);
  room->SetRunning(*tenant, false);
  if (tenant->wanted_in == room->round_) room->AskForRound();
}

void Room::Register(Tenant& tenant, const Tenant* parent) {
  const std::scoped_lock lock(pages_.mutex_);
  tenant.last_used = Clock::now();
  tenant.rank = {parent != nullptr ? parent->rank.first : Clock::time_point(), ++tenants_};
  if (parent != nullptr) tenant.turn_start = parent->turn_start;
}

absl::StatusOr<Room::Stay> Room::Enter(Tenant& tenant, std::span<Page* const> pages,
                                       const Caller& caller, bool may_wait) {
  Lock lock(pages_.mutex_);
  const Clock::time_point arrival = Clock::now();
  const Seconds turn = TurnLength();
  const auto pause = std::chrono::duration_cast<Clock::duration>(turn * kPauseShare);
  if (tenant.host_bytes > 0 && arrival - tenant.last_used > pause) {
    tenant.rank.first = tenant.turn_start = arrival + pause;
  } else if (arrival - tenant.turn_start > turn) {
    tenant.rank.first = tenant.turn_start = arrival;
  }
  if (tenant.absent_pages == 0 && tenant.wanted_in != round_) {
    SetRunning(tenant, true);
    return Stay(&tenant, {this});
  }

  Waiter waiter = {.tenant = tenant, .pages = {pages.begin(), pages.end()}};
  bool entered = false;
  tenant.waiting = true;
  const absl::Cleanup leave_the_line = [&] {
    waiters_.remove(&waiter);
    Land(waiter.leaving, lock);
    Land(waiter.arriving, lock);
    if (waiter.granted && !entered) SetRunning(tenant, false);
    tenant.waiting = false;
    tenant.turn_start += Clock::now() - arrival;
    AskForRound();
  };
  BALLAST_RETURN_IF_ERROR(Wait(waiter, caller, may_wait, lock));
  entered = true;
  return Stay(&tenant, {this});
}

absl::Status Room::Wait(Waiter& waiter, const Caller& caller, bool may_wait, Lock& lock) {
  BALLAST_RETURN_IF_ERROR(Consider(waiter, lock));
  const auto is_behind = [&](const Waiter* other) {
    return other->tenant.rank > waiter.tenant.rank;
  };
  waiters_.insert(std::ranges::find_if(waiters_, is_behind), &waiter);
  ServeRound();

  Clock::time_point next_check = Clock::now() + Caller::kPollInterval;
  while (waiter.refusal.ok()) {
    const Clock::time_point now = Clock::now();
    const bool is_first = First() == &waiter;
    if (waiter.granted) {
      absl::Status moved = WithoutLock(lock, [&] { return Move(waiter, caller); });
      const Reason reason = ReasonOf(moved);
      if (reason != Reason::kOverBudget && reason != Reason::kOverloaded) return moved;
      // Something else has the memory that it was promised. It asks again, for what there is.
      Land(waiter.leaving, lock);
      Land(waiter.arriving, lock);
      SetRunning(waiter.tenant, false);
      waiter.granted = false;
      if (reason == Reason::kOverBudget) {
        waiter.ceiling = pages_.ledger_.total;
        waiter.failure = moved;
      }
      BALLAST_RETURN_IF_ERROR(WithoutLock(lock, [&] { return caller.Check(); }));
      BALLAST_RETURN_IF_ERROR(Consider(waiter, lock));
      ServeRound();
    } else if (!may_wait) {
      return NoRoom(waiter, Reason::kOverloaded, "The step may not wait");
    } else if (now >= std::min(next_check, caller.deadline)) {
      next_check = now + Caller::kPollInterval;
      BALLAST_RETURN_IF_ERROR(WithoutLock(lock, [&] { return caller.Check(); }));
      if (is_first) BALLAST_RETURN_IF_ERROR(Consider(waiter, lock));
    } else if (is_first && now >= next_round_) {
      ServeRound();
    } else {
      waiter.wake.wait_until(
          lock, std::min({next_check, caller.deadline, is_first ? next_round_ : next_check}));
    }
  }
  return waiter.refusal;
}

// Refuses what could not fit if all other pages were gone, and deletes abandoned workspaces.
absl::Status Room::Consider(Waiter& waiter, Lock& lock) {
  const uint64_t client = waiter.tenant.client;
  do {
    waiter.needed_by_weights = WithoutLock(lock, [&] { return memory_.NeededByWeights(client); });
    if (waiter.granted || waiter.tenant.absent_pages == 0 || Fits(waiter, TotalsWith(waiter)))
      break;
    const int64_t abandoned = WithoutLock(lock, [&] { return memory_.AbandonedBytes(); });
    const int64_t own_fixed = pages_.fixed_.by_client.Of(client);
    const auto is_not_counted = [](const Page& page) { return page.movable || IsOffDevice(page); };
    const Totals least = {
        .own = own_fixed + BytesAmong(waiter.pages, is_not_counted),
        .others = std::max<int64_t>(pages_.fixed_.total - own_fixed - abandoned, 0)};
    if (waiter.granted) break;
    if (!Fits(waiter, least)) {
      return NoRoom(waiter, Reason::kOverBudget, "Moving other KV caches would not be enough");
    }
  } while (WithoutLock(lock, [&] { return memory_.DeleteOneAbandoned(); }));
  return absl::OkStatus();
}

void Room::ServeRound() {
  const Clock::time_point now = Clock::now();
  ++round_;
  const auto refuse = [&](Waiter& waiter, Reason reason) {
    waiter.refusal = NoRoom(waiter, reason,
                            Cat("Host memory holds ", ByteCount(pages_.host_bytes_),
                                ", and --max_swap_bytes is ", ByteCount(swap_.limit_bytes())));
    waiter.wake.notify_one();
  };

  std::optional<Displaceable> displaceable;
  Waiter* stuck = nullptr;
  Waiter* last_holder = nullptr;
  for (Waiter* waiter : waiters_) {
    if (waiter->granted || !waiter->refusal.ok()) continue;
    if (Serve(*waiter, displaceable, now) != Outcome::kStuck) {
      waiter->stuck_since.reset();
    } else if (!waiter->stuck_since) {
      waiter->stuck_since = now;
    } else if (now - *waiter->stuck_since >= timeout_) {
      refuse(*waiter, Reason::kOverloaded);
      continue;
    }
    if (waiter->stuck_since) stuck = waiter;
    if (waiter->tenant.device_bytes + waiter->tenant.host_bytes > 0) last_holder = waiter;
  }
  // All are waiting for each other. The last gives way, and its client gets time to free its
  // memory.
  if (stuck != nullptr && running_ == 0 && now - last_activity_ >= kQuiet) {
    refuse(last_holder != nullptr ? *last_holder : *stuck, Reason::kOverBudget);
    if (last_holder != nullptr) last_activity_ = now;
  }

  next_round_ = now + Caller::kPollInterval;
  if (displaceable) next_round_ = std::min(next_round_, displaceable->next_change());
  if (Waiter* first = First()) first->wake.notify_one();
}

Room::Outcome Room::Serve(Waiter& waiter, std::optional<Displaceable>& displaceable,
                          Clock::time_point now) {
  if (waiter.tenant.wanted_in == round_ || std::ranges::any_of(waiter.pages, &Page::moving)) {
    return Outcome::kLater;
  }
  const auto fits = [&](const Totals& totals) { return Fits(waiter, totals); };
  const Totals totals = TotalsWith(waiter);
  Displaceable::Choice choice;
  if (waiter.tenant.absent_pages > 0 && !fits(totals)) {
    if (!displaceable) displaceable.emplace(pages_.held_, now);
    choice = displaceable->ChooseFor(waiter.tenant, totals, BytesAmong(waiter.pages, IsOnHost),
                                     swap_.limit_bytes(), fits);
  }
  const auto is_moving = [](const Waiter* other) { return other->granted; };
  if (choice.outcome == Outcome::kStuck && std::ranges::any_of(waiters_, is_moving)) {
    return Outcome::kLater;
  }
  if (choice.outcome != Outcome::kEnough) return choice.outcome;

  const auto is_in_use = [](const Page* page) {
    return std::ranges::any_of(page->holders, &Tenant::running);
  };
  if (std::ranges::none_of(choice.pages, is_in_use)) {
    Grant(waiter, std::move(choice.pages));
    return Outcome::kEnough;
  }
  for (const Page* page : choice.pages) {
    for (Tenant* holder : page->holders) holder->wanted_in = round_;
  }
  return Outcome::kLater;
}

void Room::Grant(Waiter& waiter, std::vector<Page*> leaving) {
  for (const Page::Place from : {Page::Place::kHost, Page::Place::kNowhere}) {
    for (Page* page : waiter.pages) {
      if (page->place != from) continue;
      waiter.arriving.push_back(page);
      pages_.Relocate(*page, Page::Place::kDevice, /*moving=*/true, waiter.tenant.client);
    }
  }
  waiter.leaving = std::move(leaving);
  for (Page* page : waiter.leaving) {
    pages_.Relocate(*page, Page::Place::kHost, /*moving=*/true, page->payer);
  }
  SetRunning(waiter.tenant, true);
  waiter.granted = true;
  waiter.wake.notify_one();
}

// Pages come back as soon as others have made room for them, so that the host need not hold both.
absl::Status Room::Move(const Waiter& waiter, const Caller& caller) {
  auto next = waiter.arriving.begin();
  int64_t freed = 0;
  for (Page* page : waiter.leaving) {
    BALLAST_RETURN_IF_ERROR(caller.Check());
    BALLAST_RETURN_IF_ERROR(MoveOut(*page));
    for (freed += page->bytes; next != waiter.arriving.end() && (*next)->bytes <= freed; ++next) {
      BALLAST_RETURN_IF_ERROR(MoveIn(**next));
      freed -= (*next)->bytes;
    }
  }
  for (; next != waiter.arriving.end(); ++next) {
    if ((*next)->on_host) BALLAST_RETURN_IF_ERROR(caller.Check());
    BALLAST_RETURN_IF_ERROR(MoveIn(**next));
  }
  return absl::OkStatus();
}

absl::Status Room::MoveOut(Page& page) {
  BALLAST_ASSIGN_OR_RETURN(page.on_host, swap_.Store(page.on_device));
  page.on_device = {};
  return absl::OkStatus();
}

absl::Status Room::MoveIn(Page& page) {
  BALLAST_ASSIGN_OR_RETURN(DeviceBuffer buffer,
                           memory_.Allocate(MemoryKind::kWorkspaces, page.bytes));
  if (page.on_host) BALLAST_RETURN_IF_ERROR(swap_.Load(page.on_host, buffer));
  page.on_device = std::move(buffer);
  page.on_host = {};
  return absl::OkStatus();
}

// Ends their moves, wherever they have got to.
void Room::Land(std::vector<Page*>& pages, Lock& lock) {
  for (Page* page : std::exchange(pages, {})) {
    const Page::Place place = page->on_host                       ? Page::Place::kHost
                              : page->on_device.data() != nullptr ? Page::Place::kDevice
                                                                  : Page::Place::kNowhere;
    pages_.Relocate(*page, place, /*moving=*/false, page->payer);
    pages_.Settle(*page, lock);
  }
}

void Room::SetRunning(Tenant& tenant, bool running) {
  tenant.running = running;
  running_ += running ? 1 : -1;
  if (!running) last_activity_ = tenant.last_used = Clock::now();
}

void Room::AskForRound() {
  next_round_ = {};
  if (Waiter* first = First()) first->wake.notify_one();
}

Room::Waiter* Room::First() const {
  const auto first = std::ranges::find_if(
      waiters_, [](const Waiter* waiter) { return !waiter->granted && waiter->refusal.ok(); });
  return first == waiters_.end() ? nullptr : *first;
}

Room::Totals Room::TotalsWith(const Waiter& waiter) const {
  const int64_t own = pages_.ledger_.by_client.Of(waiter.tenant.client);
  return {.own = own + BytesAmong(waiter.pages, IsOffDevice),
          .others = pages_.ledger_.total - own,
          .host = pages_.host_bytes_ - BytesAmong(waiter.pages, IsOnHost)};
}

bool Room::Fits(const Waiter& waiter, const Totals& totals) const {
  return totals.own + totals.others <= waiter.ceiling &&
         totals.own <=
             memory_.AllowanceOf(waiter.tenant.client, waiter.needed_by_weights, totals.others);
}

bool Room::HasFree(uint64_t client, int64_t bytes) {
  const int64_t needed_by_weights = memory_.NeededByWeights(client);
  const std::scoped_lock lock(pages_.mutex_);
  const int64_t own = pages_.ledger_.by_client.Of(client);
  return own + bytes <= memory_.AllowanceOf(client, needed_by_weights, pages_.ledger_.total - own);
}

absl::Status Room::NoRoom(const Waiter& waiter, Reason reason, std::string_view ending) const {
  if (!waiter.failure.ok() && reason == Reason::kOverBudget) return waiter.failure;
  const DeviceInfo& info = backend_.info();
  const Totals totals = TotalsWith(waiter);
  const int64_t needed = BytesAmong(waiter.pages, IsOffDevice);
  const int64_t share =
      memory_.AllowanceOf(waiter.tenant.client, waiter.needed_by_weights, totals.others);
  return Error(
      reason, info.name,
      Cat(info.name, " has no room for ", ByteCount(needed), ": this client's workspaces take ",
          ByteCount(totals.own - needed), ", and its --client_share is ",
          ByteCount(std::max<int64_t>(share, 0)), ". Of the budget of ",
          ByteCount(info.budget_bytes), ", weights need ", ByteCount(waiter.needed_by_weights),
          ", others' workspaces take ", ByteCount(totals.others), " and scratch ",
          ByteCount(info.scratch_allowance()), ". ", ending));
}

Seconds Room::TurnLength() const {
  const auto bytes = static_cast<double>(std::min(pages_.ledger_.total, swap_.limit_bytes()));
  return std::clamp(Seconds(bytes * kTurnSecondsPerByte), kShortestTurn, kLongestTurn);
}

std::vector<Page*> Room::SparePages() {
  int64_t largest = 0;
  for (const Page& page : pages_.held_) {
    for (const Tenant* holder : page.holders) {
      largest = std::max(largest, holder->device_bytes + holder->host_bytes);
    }
  }
  // Twice, so that it is still within its client's share, and can grow.
  int64_t on_device = pages_.ledger_.total - pages_.fixed_.total - 2 * largest;
  int64_t on_host = swap_.limit_bytes() - pages_.host_bytes_;
  std::vector<Page*> spare;
  for (Page* page : Displaceable(pages_.held_, Clock::now()).IdlePages()) {
    on_device -= page->bytes;
    on_host -= page->bytes;
    if (on_device < 0 || on_host < page->bytes) break;
    spare.push_back(page);
  }
  return spare;
}

int64_t Room::SpareBytes() {
  const std::scoped_lock lock(pages_.mutex_);
  return BytesAmong(SparePages(), [](const Page& /*any*/) { return true; });
}

bool Room::GiveUpSpare(int64_t bytes) {
  Lock lock(pages_.mutex_);
  std::vector<Page*> leaving;
  const absl::Cleanup land = [&] {
    Land(leaving, lock);
    AskForRound();
  };
  for (Page* page : SparePages()) {
    if (std::exchange(bytes, bytes - page->bytes) <= 0) break;
    leaving.push_back(page);
    pages_.Relocate(*page, Page::Place::kHost, /*moving=*/true, page->payer);
  }
  return !leaving.empty() && WithoutLock(lock, [&] {
    return std::ranges::all_of(leaving, [&](Page* page) { return MoveOut(*page).ok(); });
  });
}

void Room::CountAppended(int64_t tokens, int64_t reused) {
  appended_tokens_ += tokens;
  if (reused == 0) return;
  ++prefix_hits_;
  prefix_hit_tokens_ += reused;
}

PageStats Room::stats() const {
  PageStats stats = {.appended_tokens = appended_tokens_,
                     .prefix_hits = prefix_hits_,
                     .prefix_hit_tokens = prefix_hit_tokens_};
  swap_.Report(stats);
  const std::scoped_lock lock(pages_.mutex_);
  stats.waiting_steps = std::ranges::count(waiters_, false, &Waiter::granted);
  return stats;
}

void Room::Trim(Seconds prefix_lifetime) {
  pages_.DropUnheldSince(Clock::now() -
                         std::chrono::duration_cast<Clock::duration>(prefix_lifetime));
  swap_.Trim();
}

}  // namespace ballast
