#include "engine/state/displacement.h"

#include <algorithm>
#include <unordered_map>

namespace ballast {
namespace {

// A workspace is idle once it has been unused for longer than it takes to move it out and back. So
// however its client pauses, copying takes less time than the room would have stood unused.
constexpr double kIdleSecondsPerByte = 1.0 / (int64_t{2} << 30);
constexpr Seconds kShortestIdle{0.005};
constexpr Seconds kLongestIdle{1};

Clock::time_point IdleFrom(const Tenant& tenant, Clock::time_point now) {
  const auto bytes = static_cast<double>(tenant.device_bytes + tenant.host_bytes);
  const Seconds pause =
      std::clamp(Seconds(bytes * kIdleSecondsPerByte), kShortestIdle, kLongestIdle);
  return (tenant.running || tenant.waiting ? now : tenant.last_used) +
         std::chrono::duration_cast<Clock::duration>(pause);
}

}  // namespace

Displaceable::Displaceable(std::list<Page>& held, Clock::time_point now) {
  const auto is_idle = [now](const Tenant* tenant) { return IdleFrom(*tenant, now) <= now; };
  const auto goes_before = [&](const Tenant* a, const Tenant* b) {
    if (is_idle(a) != is_idle(b)) return is_idle(a);
    return is_idle(a) ? a->last_used < b->last_used : a->rank > b->rank;
  };
  std::unordered_map<const Tenant*, size_t> places;
  for (Page& page : held) {
    if (!page.movable || page.moving || page.place != Page::Place::kDevice) continue;
    const Tenant* guard = *std::ranges::max_element(page.holders, goes_before);
    const auto [place, is_new] = places.try_emplace(guard, groups_.size());
    if (is_new) groups_.push_back({guard, is_idle(guard)});
    groups_[place->second].pages.push_back(&page);
  }
  std::ranges::sort(groups_, goes_before, &Group::guard);

  for (const Group& group : groups_) {
    if (group.idle) continue;
    first_of_[group.guard->client] = group.guard;
    if (!group.guard->waiting) next_change_ = std::min(next_change_, IdleFrom(*group.guard, now));
  }
}

Displaceable::Choice Displaceable::ChooseFor(const Tenant& tenant, Totals totals, int64_t returning,
                                             int64_t swap_limit,
                                             const std::function<bool(const Totals&)>& fits) const {
  const uint64_t client = tenant.client;
  // A client that has a text ahead of this one waits for that one's turn to end, and not for
  // others'.
  const auto first = first_of_.find(client);
  const bool has_earlier = first != first_of_.end() && first->second->rank < tenant.rank;
  const int64_t host_now = totals.host + returning;

  Choice choice;
  for (const bool of_others : {false, true}) {
    if (of_others && has_earlier) break;
    for (const Group& group : groups_) {
      if (!group.idle && group.guard->rank <= tenant.rank) break;
      if (of_others != (!group.idle && group.guard->client != client)) continue;
      for (Page* page : group.pages) {
        if (page->moving) continue;
        (page->payer == client ? totals.own : totals.others) -= page->bytes;
        totals.host += page->bytes;
        // The host keeps room for one page, through which others can still change places.
        if (std::max(totals.host, host_now) + page->bytes > swap_limit) {
          return {Choice::Outcome::kStuck};
        }
        choice.pages.push_back(page);
        if (fits(totals)) return choice;
      }
    }
  }
  const bool others_stay =
      !groups_.empty() && !groups_.back().idle && groups_.back().guard->rank < tenant.rank;
  return {others_stay ? Choice::Outcome::kLater : Choice::Outcome::kStuck};
}

std::vector<Page*> Displaceable::IdlePages() const {
  std::vector<Page*> pages;
  for (const Group& group : groups_) {
    if (group.idle) pages.insert(pages.end(), group.pages.begin(), group.pages.end());
  }
  return pages;
}

}  // namespace ballast
