// How much each holder has of something. It forgets those that have none. Not thread-safe.
#pragma once

#include <cstdint>
#include <unordered_map>

namespace ballast {

class Tally {
 public:
  int64_t Of(uint64_t holder) const {
    const auto found = amounts_.find(holder);
    return found == amounts_.end() ? 0 : found->second;
  }

  // Taking away what was added never allocates.
  void Add(uint64_t holder, int64_t amount) {
    if (amount == 0) return;
    const int64_t held = amounts_[holder] += amount;
    if (held == 0) amounts_.erase(holder);
  }

 private:
  std::unordered_map<uint64_t, int64_t> amounts_;
};

}  // namespace ballast
