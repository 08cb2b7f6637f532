// The latest names that were deleted from several replicas, and not written since. They let a
// client tell a replica that missed a deletion from one that has never had the weight. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace ballast {

class Deletions {
 public:
  static constexpr size_t kMaxNames = 65'536;

  void Remember(const std::string& name);
  void Forget(const std::string& name);

  // In order, from `first` on.
  std::vector<std::string> Names(std::string_view prefix, std::string_view first,
                                 size_t limit) const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, uint64_t, std::less<>> turns_;  // By name.
  std::map<uint64_t, std::string> names_;               // By turn, so the oldest is first.
  uint64_t last_turn_ = 0;
};

}  // namespace ballast
