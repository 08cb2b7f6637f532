// A line in which clients take turns, however many places each has. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <unordered_map>
#include <utility>

namespace ballast {

template <class T>
class FairQueue {
 public:
  enum class Verdict : uint8_t { kLeave, kTake, kTakeAndStop };

  // Client 0 is nobody in particular: each of its places counts as another client's. If it throws,
  // nothing has changed.
  void Push(T value, uint64_t client) {
    if (const auto known = by_id_.find(client); known != by_id_.end()) {
      known->second->values.push_back(std::move(value));
    } else {
      std::list<Client> newcomer(1, {client, {}});
      newcomer.front().values.push_back(std::move(value));
      if (client != 0) by_id_.emplace(client, newcomer.begin());
      clients_.splice(clients_.end(), newcomer);
    }
    ++size_;
  }

  // The first client's turn, after which it goes to the back. `judge` sees its places in order, and
  // then the others': what they lose that way costs them no turn.
  template <class Judge>
  void TakeTurn(Judge judge) {
    const uint64_t first = clients_.front().id;
    Take(judge);
    if (const auto served = by_id_.find(first); served != by_id_.end()) {
      clients_.splice(clients_.end(), clients_, served->second);
    }
  }

  void Remove(const T& value) {
    Take([&](const T& each) { return each == value ? Verdict::kTakeAndStop : Verdict::kLeave; });
  }

  const T& front() const { return clients_.front().values.front(); }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

 private:
  struct Client {
    uint64_t id;
    std::list<T> values;  // Never empty.
  };

  template <class Judge>
  void Take(Judge judge) {
    Verdict verdict = Verdict::kLeave;
    for (auto client = clients_.begin();
         client != clients_.end() && verdict != Verdict::kTakeAndStop;) {
      std::list<T>& values = client->values;
      for (auto value = values.begin();
           value != values.end() && verdict != Verdict::kTakeAndStop;) {
        verdict = judge(*value);
        size_ -= verdict == Verdict::kLeave ? 0 : 1;
        value = verdict == Verdict::kLeave ? std::next(value) : values.erase(value);
      }
      if (values.empty()) by_id_.erase(client->id);
      client = values.empty() ? clients_.erase(client) : std::next(client);
    }
  }

  std::list<Client> clients_;
  std::unordered_map<uint64_t, typename std::list<Client>::iterator> by_id_;
  size_t size_ = 0;
};

}  // namespace ballast
