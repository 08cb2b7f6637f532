// A map, bounded in entries and in bytes, that drops what was used least recently. Not thread-safe.
//
// It starts out smaller than its bound in bytes, and doubles whenever something that it dropped
// comes back. So what is used only once never fills it, and what is used in turn soon stays.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <set>
#include <utility>

namespace ballast {

template <class Key, class Value>
class LruCache {
 public:
  static constexpr int64_t kFirstBytes = int64_t{80} << 20;

  LruCache(int64_t most_entries, int64_t most_bytes)
      : most_entries_(most_entries), most_bytes_(most_bytes) {}

  // Null if absent. The pointer is valid until the entry is dropped.
  template <class AnyKey>
  Value* Find(const AnyKey& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->value;
  }

  // Replaces any entry of that key. The new entry stays even if it alone is too large.
  Value& Insert(const Key& key, Value value, int64_t bytes) {
    if (const auto found = index_.find(key); found != index_.end()) Erase(found->second);
    if (dropped_.contains(key)) {
      room_ += std::min(room_, most_bytes_ - room_);
      dropped_.clear();
    }
    if (!entries_.empty() && std::ssize(entries_) >= most_entries_)
      Erase(std::prev(entries_.end()));
    while (!entries_.empty() && bytes_ + bytes > room_) DropOldest();
    entries_.push_front({key, std::move(value), bytes});
    index_.emplace(key, entries_.begin());
    bytes_ += bytes;
    return entries_.front().value;
  }

  template <class Predicate>
  void EraseIf(Predicate matches) {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = matches(entry->value) ? Erase(entry) : std::next(entry);
    }
  }

  // For values that hold more than their own bytes between them: drops the least recently used
  // until those and `shared_bytes()` are within the bound, or only one is left.
  template <class Measure>
  void MakeRoomFor(Measure shared_bytes) {
    while (entries_.size() > 1 && bytes_ + shared_bytes() > room_) DropOldest();
  }

  void Clear() {
    EraseIf([](const Value&) { return true; });
  }

 private:
  struct Entry {
    Key key;
    Value value;
    int64_t bytes;
  };
  using Position = typename std::list<Entry>::iterator;

  Position Erase(Position entry) {
    bytes_ -= entry->bytes;
    index_.erase(entry->key);
    return entries_.erase(entry);
  }

  void DropOldest() {
    if (std::ssize(dropped_) >= most_entries_) dropped_.clear();
    dropped_.insert(entries_.back().key);
    Erase(std::prev(entries_.end()));
  }

  int64_t most_entries_;
  int64_t most_bytes_;
  int64_t room_ = std::min(most_bytes_, kFirstBytes);
  int64_t bytes_ = 0;
  std::list<Entry> entries_;  // Most recently used first.
  std::map<Key, Position, std::less<>> index_;
  std::set<Key> dropped_;  // For want of room, since it last grew.
};

}  // namespace ballast
