#include "engine/run/working_sets.h"

namespace ballast {
namespace {

constexpr Seconds kLately{600};
// Measuring looks up each weight, which is too slow for every step. Only a pin changes the result.
constexpr Seconds kMeasureInterval{1};
// With many programs in use, measuring them all in one step would hold up its batch.
constexpr Seconds kRefreshSpacing{0.1};
constexpr Seconds kForgotten{30};

}  // namespace

bool WorkingSets::Client::IsActive(Clock::time_point now) const {
  return presence->gone_since.load() > now && now - last.measured < kLately;
}

void WorkingSets::Note(const Caller& caller, const Program& program) {
  if (!caller.presence) return;
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(mutex_);
  const auto is_forgotten = [&](const auto& item) {
    return now - item.second.measured >= kForgotten;
  };
  auto known = programs_.find(program.id());
  if (known == programs_.end() || is_forgotten(*known) ||
      (now - known->second.measured >= kMeasureInterval && now - refreshed_ >= kRefreshSpacing)) {
    // The program's other clients go on with the old figure meanwhile.
    if (known != programs_.end()) known->second.measured = refreshed_ = now;
    lock.unlock();
    Use measured = Measure(program);
    lock.lock();
    std::erase_if(programs_, is_forgotten);
    std::erase_if(clients_, [&](const auto& item) { return !item.second.IsActive(now); });
    known = programs_.insert_or_assign(program.id(), std::move(measured)).first;
  }
  const Use& use = known->second;
  Client& client = clients_[caller.client];
  client.presence = caller.presence;
  client.last = use;
  if (use.bytes >= client.largest.bytes || now - client.largest.measured > kLately) {
    client.largest = use;
  }
}

int64_t WorkingSets::BytesFor(uint64_t client) const {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  int64_t bytes = 0;
  for (const auto& [id, known] : clients_) {
    if (id != client && !known.IsActive(now)) continue;
    for (const Use* use : {id == client ? &known.last : &known.largest, &known.last}) {
      if (use->bytes > bytes && cache_.TypeOf(use->one_weight).ok()) bytes = use->bytes;
    }
  }
  return bytes;
}

WorkingSets::Use WorkingSets::Measure(const Program& program) const {
  Use use = {.measured = Clock::now()};
  for (const std::string& name : program.weights()) {
    const std::optional<WeightCache::Found> held = cache_.Find(name);
    if (!held || !held->info.restorable || held->info.pinned) continue;
    use.bytes += cache_.ChargeOf(held->info.type);
    use.one_weight = name;
  }
  return use;
}

}  // namespace ballast
