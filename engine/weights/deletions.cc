#include "engine/weights/deletions.h"

#include <algorithm>
#include <utility>

namespace ballast {

void Deletions::Remember(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  names_.erase(std::exchange(turns_[name], ++last_turn_));
  names_[last_turn_] = name;
  if (names_.size() > kMaxNames) turns_.erase(names_.extract(names_.begin()).mapped());
}

void Deletions::Forget(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (const auto forgotten = turns_.extract(name)) names_.erase(forgotten.mapped());
}

std::vector<std::string> Deletions::Names(std::string_view prefix, std::string_view first,
                                          size_t limit) const {
  std::vector<std::string> names;
  const std::scoped_lock lock(mutex_);
  for (auto entry = turns_.lower_bound(std::max(prefix, first));
       entry != turns_.end() && entry->first.starts_with(prefix) && names.size() < limit; ++entry) {
    names.push_back(entry->first);
  }
  return names;
}

}  // namespace ballast
