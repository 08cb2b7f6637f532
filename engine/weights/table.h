// A cache's entries, by name, by checksum and in order of use. Not thread-safe.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

#include "engine/weights/lease.h"
#include "engine/weights/spec.h"

namespace ballast {

class WeightTable {
 public:
  struct Entry {
    // Change these two through the table.
    std::shared_ptr<const ResidentWeight> resident;  // Null while it is evicted.
    WeightSpec spec;

    uint64_t generation = 0;
    absl::Status loss;  // Why its last restoring failed, if that was its origin's fault.
    std::list<Entry*>::iterator position;

    bool evictable() const { return !spec.pinned && spec.origin.has_value(); }

    // Leases are only made under the cache's lock, so there a false stays false.
    bool leased() const { return resident.use_count() > 1; }
  };

  using Resident = std::shared_ptr<const ResidentWeight>;

  const std::map<std::string, Entry, std::less<>>& entries() const { return entries_; }

  // Those that are resident and evictable, least recently used first.
  const std::list<Entry*>& by_use() const { return by_use_; }

  // Of those that are resident and not evictable.
  int64_t fixed_bytes() const { return fixed_bytes_; }

  // Null if there is none. A checksum finds no lost entry.
  Entry* Find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }
  const Entry* FindByChecksum(const std::string& sha256) const;

  // `entry` is resident.
  void Touch(Entry& entry) {
    if (entry.evictable()) by_use_.splice(by_use_.end(), by_use_, entry.position);
  }

  // The name must be new.
  Entry& Insert(WeightSpec spec, uint64_t generation);
  void SetPinned(Entry& entry, bool pinned);

  // These return the copy that the entry had, so that it can be freed outside the cache's lock.
  Resident Erase(Entry& entry);
  Resident SetResident(Entry& entry, Resident resident);

 private:
  // Add and remove an entry's part in `by_use_` and `fixed_bytes_`.
  void Count(Entry& entry);
  void Uncount(Entry& entry);

  std::map<std::string, Entry, std::less<>> entries_;
  std::unordered_map<std::string_view, Entry*> by_name_;
  std::set<std::pair<std::string, std::string>> by_checksum_;  // With the name.
  std::list<Entry*> by_use_;
  int64_t fixed_bytes_ = 0;
};

}  // namespace ballast
