#include "engine/run/batch_maker.h"

#include <algorithm>

#include "engine/run/mixer.h"

namespace ballast {
namespace {

size_t NodesToMerge(const Routine& routine) {
  return routine.outline ? routine.outline->graph.nodes.size() : 0;
}

}  // namespace

bool BatchMaker::Fits(const Job& job) const {
  if (slices_.empty()) return true;
  const Executable& executable = *job.executable();
  const Routine& routine = *executable.routine;
  if (!SharesBatches(job) ||
      tokens_ + job.tokens_left() > std::min(most_tokens_, executable.batch_tokens) ||
      sequences_ + job.sequences_left() > std::min(most_sequences_, executable.batch_sequences)) {
    return false;
  }
  if (IsNewParty(routine) &&
      (!first().MixesWith(routine) || nodes_ + NodesToMerge(routine) > Mixer::kMostNodes)) {
    return false;
  }
  return SecondsOf(job) <= seconds_left_;
}

void BatchMaker::Add(Job& job) {
  const Executable& executable = *job.executable();
  most_tokens_ = std::min(most_tokens_, executable.batch_tokens);
  most_sequences_ = std::min(most_sequences_, executable.batch_sequences);
  seconds_left_ -= SecondsOf(job);
  if (IsNewParty(*executable.routine)) nodes_ += NodesToMerge(*executable.routine);
  routines_.insert(executable.routine.get());
  const Slice& slice = slices_.emplace_back(job.TakeSlice(most_tokens_ - tokens_));
  tokens_ += slice.tokens();
  sequences_ += slice.sequences();
}

bool BatchMaker::IsNewParty(const Routine& routine) const {
  return routine.has_fixed_inputs || !routines_.contains(&routine);
}

// A new party also pays for reading the weights that the first one does not.
double BatchMaker::SecondsOf(const Job& job) const {
  const Executable& executable = *job.executable();
  const Backbone& own = executable.routine->backbone;
  if (slices_.empty() || !IsNewParty(*executable.routine)) return job.own_seconds();
  const double unshared = 1 - static_cast<double>(own.ValuesSharedWith(first().backbone)) /
                                  static_cast<double>(own.values());
  return job.own_seconds() +
         unshared * executable.estimate.for_weights * static_cast<double>(job.tokens_left());
}

}  // namespace ballast
