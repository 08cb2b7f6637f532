#include "engine/run/mixer.h"

#include <algorithm>

namespace ballast {
namespace {

constexpr size_t kMostMixes = 8;  // As a rule there is one for each model in use.

// An absent party launches nothing, but its steps may keep others' from being fused.
constexpr int64_t kBatchesToForget = 256;

}  // namespace

bool Mixer::Mix::IsRecent(const Party& party) const {
  return batches - party.last_batch < kBatchesToForget;
}

bool Mixer::Mix::IsDueToShrink() const {
  return batches % kBatchesToForget == 0 &&
         !std::ranges::all_of(parties, [&](const auto& item) { return IsRecent(item.second); });
}

Casting Mixer::Cast(std::span<const Slice> slices) {
  std::vector<Role> roles;
  roles.reserve(slices.size());
  std::map<uint64_t, int> requests;
  for (const Slice& slice : slices) {
    const Routine& routine = *slice.job->executable()->routine;
    roles.emplace_back(routine.serial, routine.has_fixed_inputs ? requests[routine.serial]++ : 0);
  }
  if (std::ranges::count(roles, roles.front()) == std::ssize(roles)) {
    return {slices.front().job->executable()->routine, std::vector<int>(slices.size())};
  }

  Mix& mix = MixFor(slices, roles);
  Casting casting = {mix.routine};
  ++mix.batches;
  for (const Role& role : roles) {
    Mix::Party& party = mix.parties.at(role);
    party.last_batch = mix.batches;
    casting.parties.push_back(party.place);
  }
  return casting;
}

Mixer::Mix& Mixer::MixFor(std::span<const Slice> slices, std::span<const Role> roles) {
  const auto count_roles = [&](const Mix& mix) {
    return std::ranges::count_if(roles,
                                 [&](const Role& role) { return mix.parties.contains(role); });
  };
  const auto nearest = std::ranges::max_element(mixes_, {}, count_roles);
  const int64_t known = nearest == mixes_.end() ? 0 : count_roles(*nearest);
  if (known == std::ssize(roles) && !nearest->IsDueToShrink()) {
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
