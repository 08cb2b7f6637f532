// A line in which clients take turns, however many places each has. Not thread-safe.
//
// Places are served in rounds. A new place goes in the next round, or if its client already waits,
// in the round after that client's last. Within a round, the first to come is the first served.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <unordered_map>
#include <utility>

namespace ballast {

template <class T>
class FairQueue {
 public:
  struct Place {
    T value;
    uint64_t client;
  };
  using Iterator = typename std::multimap<int64_t, Place>::iterator;

  // Client 0 is nobody in particular: each of its places counts as another client's.
  void Push(T value, uint64_t client) {
    int64_t round = round_ + 1;
    if (client != 0) {
      Waiting& waiting = clients_[client];
      round = waiting.last_round = std::max(round, waiting.last_round + 1);
      ++waiting.places;
    }
    places_.emplace(round, Place{std::move(value), client});
  }

  Iterator Erase(Iterator place) {
    if (place == places_.begin()) round_ = place->first;
    const auto waiting = clients_.find(place->second.client);
    if (waiting != clients_.end() && --waiting->second.places == 0) clients_.erase(waiting);
    return places_.erase(place);
  }

  // In the order of service.
  Iterator begin() { return places_.begin(); }
  Iterator end() { return places_.end(); }
  const T& front() const { return places_.begin()->second.value; }

  size_t size() const { return places_.size(); }
  bool empty() const { return places_.empty(); }

 private:
  struct Waiting {
    int64_t last_round = 0;
    int64_t places = 0;
  };

  std::multimap<int64_t, Place> places_;  // By round.
  std::unordered_map<uint64_t, Waiting> clients_;
  int64_t round_ = 0;  // The one being served.
};

}  // namespace ballast
