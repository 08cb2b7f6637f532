#include "engine/passes/align.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <unordered_map>

namespace ballast {
namespace {

using StepKind = Outline::Step::Kind;

constexpr int kUnmatched = -1;

// Unmatches as few as it must for the matched places to ascend.
void KeepAscending(std::vector<int>& places) {
  std::vector<int> ends;  // For each length, the run of that length that ends lowest.
  std::vector<int> before(places.size(), kUnmatched);
  for (int i = 0; i < std::ssize(places); ++i) {
    if (places[i] == kUnmatched) continue;
    const auto end =
        std::ranges::lower_bound(ends, places[i], {}, [&](int last) { return places[last]; });
    if (end != ends.begin()) before[i] = end[-1];
    if (end == ends.end()) {
      ends.push_back(i);
    } else {
      *end = i;
    }
  }
  std::vector<int> kept(places.size(), kUnmatched);
  for (int i = ends.empty() ? kUnmatched : ends.back(); i != kUnmatched; i = before[i]) {
    kept[i] = places[i];
  }
  places = std::move(kept);
}

// Takes in one program at a time, as a diff would: steps whose form occurs once on each side are
// matched first, and the others in the gaps between those.
class Aligner {
 public:
  void Add(int party, const Outline& outline) {
    std::span<const Outline::Step> steps = outline.steps;
    for (; !steps.empty() && steps.front().kind == StepKind::kFolded; steps = steps.subspan(1)) {
      AddFolded({party, &steps.front()});
    }
    std::vector<int> forms;
    for (const Outline::Step& step : steps) {
      forms.push_back(forms_.try_emplace(step.form, forms_.size()).first->second);
    }
    Insert(party, steps, forms, Match(steps, forms));
  }

  std::vector<JointStep> Finish() && {
    for (Entry& entry : entries_) folded_.push_back(std::move(entry.step));
    return std::move(folded_);
  }

 private:
  struct Entry {
    int form = 0;
    JointStep step;
  };

  // A constant's form says all about it, so its place does not matter.
  void AddFolded(const JointStep::Part& part) {
    const auto [known, is_new] = folded_places_.try_emplace(part.step->form, folded_.size());
    if (is_new) folded_.emplace_back();
    folded_[known->second].parts.push_back(part);
  }

  // The entry that each step joins.
  std::vector<int> Match(std::span<const Outline::Step> steps, std::span<const int> forms) const {
    std::vector<std::vector<int>> offered(forms_.size());
    for (int place = 0; place < std::ssize(entries_); ++place) {
      const Entry& entry = entries_[place];
      if (entry.step.parts.front().step->kind != StepKind::kPrivate) {
        offered[entry.form].push_back(place);
      }
    }
    std::vector<int> uses(forms_.size());
    for (const int form : forms) ++uses[form];

    std::vector<int> places(steps.size(), kUnmatched);
    for (size_t i = 0; i < steps.size(); ++i) {
      if (steps[i].kind == StepKind::kWeighted && uses[forms[i]] == 1 &&
          offered[forms[i]].size() == 1) {
        places[i] = offered[forms[i]].front();
      }
    }
    KeepAscending(places);

    for (const StepKind kind : {StepKind::kWeighted, StepKind::kPlain}) {
      int last = kUnmatched;
      size_t next = 0;  // The first later step that is matched.
      for (size_t i = 0; i < steps.size(); last = std::max(last, places[i++])) {
        if (places[i] != kUnmatched || steps[i].kind != kind) continue;
        while (next < steps.size() && (next <= i || places[next] == kUnmatched)) ++next;
        const std::vector<int>& candidates = offered[forms[i]];
        const auto found = std::ranges::upper_bound(candidates, last);
        if (found != candidates.end() && (next == steps.size() || *found < places[next])) {
          places[i] = *found;
        }
      }
    }
    return places;
  }

  // A step that joins nothing stands just after the step before it.
  void Insert(int party, std::span<const Outline::Step> steps, std::span<const int> forms,
              std::span<const int> places) {
    std::vector<Entry> entries;
    entries.reserve(entries_.size() + steps.size());
    int taken = 0;
    for (size_t i = 0; i < steps.size(); ++i) {
      for (; taken <= places[i]; ++taken) entries.push_back(std::move(entries_[taken]));
      if (places[i] == kUnmatched) entries.push_back({.form = forms[i]});
      entries.back().step.parts.push_back({party, &steps[i]});
    }
    for (; taken < std::ssize(entries_); ++taken) entries.push_back(std::move(entries_[taken]));
    entries_ = std::move(entries);
  }

  std::unordered_map<std::string_view, int> forms_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string_view, size_t> folded_places_;
  std::vector<JointStep> folded_;
};

// Sorts the parties as a dictionary would, with the places of their steps for letters.
void OrderParties(Alignment& alignment) {
  std::vector<std::vector<int>> places(alignment.outlines.size());
  for (int place = 0; place < std::ssize(alignment.steps); ++place) {
    for (const auto& [party, step] : alignment.steps[place].parts) {
      if (step->kind != StepKind::kFolded) places[party].push_back(place);
    }
  }
  std::ranges::sort(alignment.outlines,
                    [&](int a, int b) { return std::tie(places[a], a) < std::tie(places[b], b); });
  std::vector<int> ranks(places.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) ranks[alignment.outlines[rank]] = rank;
  for (JointStep& step : alignment.steps) {
    for (JointStep::Part& part : step.parts) part.party = ranks[part.party];
    std::ranges::sort(step.parts, {}, &JointStep::Part::party);
  }
}

}  // namespace

Alignment Align(std::span<const Outline* const> outlines) {
  Aligner aligner;
  for (int i = 0; i < std::ssize(outlines); ++i) aligner.Add(i, *outlines[i]);
  Alignment alignment = {std::vector<int>(outlines.size()), std::move(aligner).Finish()};
  std::iota(alignment.outlines.begin(), alignment.outlines.end(), 0);
  OrderParties(alignment);
  return alignment;
}

}  // namespace ballast
