#include "engine/run/mixer.h"

#include <algorithm>

namespace ballast {
namespace {

constexpr size_t kMostMixes = 8;  // As a rule there is one for each model in use.

// An absent party launches nothing, but its steps may keep others' from being fused.
constexpr int64_t kBatchesToForget = 256;

Casting AsOneParty(std::span<const Slice> slices) {
  return {slices.front().job->executable()->routine, std::vector<int>(slices.size())};
}

auto Nearest(auto& mixes, const auto& roles) {
  return std::ranges::max_element(mixes, {},
                                  [&](const auto& mix) { return mix.CountKnown(roles); });
}

}  // namespace

bool Mixer::Mix::IsRecent(const Party& party) const {
  return batches - party.last_batch < kBatchesToForget;
}

bool Mixer::Mix::IsDueToShrink() const {
  return batches % kBatchesToForget == 0 &&
         !std::ranges::all_of(parties, [&](const auto& item) { return IsRecent(item.second); });
}

int64_t Mixer::Mix::CountKnown(std::span<const Role> roles) const {
  return std::ranges::count_if(roles, [&](const Role& role) { return parties.contains(role); });
}

bool Mixer::Mix::Serves(std::span<const Role> roles) const {
  return CountKnown(roles) == std::ssize(roles) && !IsDueToShrink();
}

Casting Mixer::Mix::Cast(std::span<const Role> roles) const {
  Casting casting = {routine};
  for (const Role& role : roles) casting.parties.push_back(parties.at(role).place);
  return casting;
}

std::vector<Mixer::Role> Mixer::RolesOf(std::span<const Slice> slices) {
  std::vector<Role> roles;
  roles.reserve(slices.size());
  std::map<uint64_t, int> requests;
  for (const Slice& slice : slices) {
    const Routine& routine = *slice.job->executable()->routine;
    roles.emplace_back(routine.serial, routine.has_fixed_inputs ? requests[routine.serial]++ : 0);
  }
  if (std::ranges::count(roles, roles.front()) == std::ssize(roles)) roles.clear();
  return roles;
}

Casting Mixer::Cast(std::span<const Slice> slices) {
  const std::vector<Role> roles = RolesOf(slices);
  if (roles.empty()) return AsOneParty(slices);
  Mix& mix = MixFor(slices, roles);
  ++mix.batches;
  for (const Role& role : roles) mix.parties.at(role).last_batch = mix.batches;
  return mix.Cast(roles);
}

std::optional<Casting> Mixer::Foresee(std::span<const Slice> slices) const {
  const std::vector<Role> roles = RolesOf(slices);
  if (roles.empty()) return AsOneParty(slices);
  const auto nearest = Nearest(mixes_, roles);
  if (nearest == mixes_.end() || !nearest->Serves(roles)) return std::nullopt;
  return nearest->Cast(roles);
}

Mixer::Mix& Mixer::MixFor(std::span<const Slice> slices, std::span<const Role> roles) {
  const auto nearest = Nearest(mixes_, roles);
  const int64_t known = nearest == mixes_.end() ? 0 : nearest->CountKnown(roles);
  if (known > 0 && nearest->Serves(roles)) {
    mixes_.splice(mixes_.begin(), mixes_, nearest);
    return mixes_.front();
  }

  Roles wanted;
  size_t nodes = 0;
  const auto add = [&](const Role& role, const std::shared_ptr<const Routine>& routine) {
    if (wanted.emplace(role, routine).second) nodes += routine->outline.value().graph.nodes.size();
  };
  for (size_t i = 0; i < slices.size(); ++i) add(roles[i], slices[i].job->executable()->routine);
  std::map<Role, int64_t> absences;
  if (known > 0) {
    for (const auto& [role, party] : nearest->parties) {
      const std::shared_ptr<const Routine> routine = party.routine.lock();
      if (!routine || !nearest->IsRecent(party) || nodes > kMostNodes) continue;
      add(role, routine);
      absences[role] = nearest->batches - party.last_batch;
    }
    mixes_.erase(nearest);
  }
  if (mixes_.size() >= kMostMixes) mixes_.pop_back();
  Mix& made = mixes_.emplace_front(MakeMix(wanted));
  for (const auto& [role, batches] : absences) made.parties.at(role).last_batch = -batches;
  return made;
}

Mixer::Mix Mixer::MakeMix(const Roles& roles) const {
  std::vector<Role> listed;
  std::vector<const Routine*> routines;
  for (const auto& [role, routine] : roles) {
    listed.push_back(role);
    routines.push_back(routine.get());
  }
  std::vector<int> order;
  Mix mix = {Routine::Mix(routines, fuse_, order)};
  for (int place = 0; place < std::ssize(order); ++place) {
    const Role& role = listed[order[place]];
    mix.parties[role] = {place, roles.at(role)};
  }
  return mix;
}

}  // namespace ballast
