#include "engine/run/working_sets.h"

namespace ballast {
namespace {

constexpr Seconds kLately{600};
// Measuring looks up each weight, which is too slow for every step. Only a pin changes the result.
constexpr Seconds kMeasureInterval{1};

}  // namespace

bool WorkingSets::Client::IsActive(Clock::time_point now) const {
  return presence->gone_since.load() > now && now - last.measured < kLately;
}

void WorkingSets::Note(const Caller& caller, const Program& program) {
  if (!caller.presence) return;
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(mutex_);
  if (const auto known = clients_.find(caller.client); known == clients_.end()) {
    std::erase_if(clients_, [&](const auto& item) { return !item.second.IsActive(now); });
  } else if (known->second.last_program == program.id() &&
             now - known->second.last.measured < kMeasureInterval) {
    return;
  }
  lock.unlock();
  const Use use = Measure(program);
  lock.lock();
  Client& client = clients_[caller.client];
  client.presence = caller.presence;
  client.last_program = program.id();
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
