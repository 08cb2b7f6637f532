// Which jobs may be in one batch: the first, and those that share its backbone and fit in whole.
#pragma once

#include <cstdint>
#include <limits>
#include <set>
#include <vector>

#include "engine/run/job.h"

namespace ballast {

inline bool SharesBatches(const Job& job) {
  return job.executable()->mergeable && !job.request().profile;
}

class BatchMaker {
 public:
  // It fills `slices`. What the jobs do not share takes at most `most_seconds`, by estimate.
  BatchMaker(std::vector<Slice>& slices, double most_seconds)
      : slices_(slices), seconds_left_(most_seconds) {}

  bool Fits(const Job& job) const;
  void Add(Job& job);  // It takes the job's next slice.
  bool has_room() const { return tokens_ < most_tokens_ && SharesBatches(*slices_.front().job); }

 private:
  const Routine& first() const { return *slices_.front().job->executable()->routine; }
  bool IsNewParty(const Routine& routine) const;
  double SecondsOf(const Job& job) const;

  std::vector<Slice>& slices_;
  double seconds_left_;
  int64_t tokens_ = 0;
  int64_t most_tokens_ = std::numeric_limits<int64_t>::max();
  int64_t sequences_ = 0;
  int64_t most_sequences_ = std::numeric_limits<int64_t>::max();
  std::set<const Routine*> routines_;
  size_t nodes_ = 0;  // Of all the parties.
};

}  // namespace ballast
