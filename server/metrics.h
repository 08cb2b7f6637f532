// Everything that the server tells Prometheus; docs/metrics.md lists it. Thread-safe.
//
// The hot path finds its series without a search by labels. What the engine counts itself is read
// only when Prometheus asks. No label takes a value that a client chose.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "engine/engine.h"

namespace prometheus {
class Counter;
class Histogram;
template <class T>
class Family;
}  // namespace prometheus

namespace ballast::server {

enum class RpcKind : uint8_t {
  kOneRequest,
  kOneComputation,  // Its handler also reports the engine's timing.
  kComputeStream,   // Its handler reports each of its requests.
};

enum class RequestPhase : uint8_t { kTotal, kQueue, kCopy, kCompute, kReceive, kSend };

// One method's series. Made by default, it records nothing.
class RpcMetrics {
 public:
  // Counts a request, and logs it at the debug level if it failed.
  void Finished(const absl::Status& status);
  void Observe(RequestPhase phase, Seconds time);
  void Observe(const Timing& timing);
  void Received(int64_t bytes);
  void Sent(int64_t bytes);

 private:
  friend class Metrics;
  prometheus::Counter& Requests(absl::StatusCode code);

  std::string rpc_;
  prometheus::Family<prometheus::Counter>* requests_ = nullptr;
  prometheus::Counter* succeeded_ = nullptr;
  prometheus::Counter* received_ = nullptr;
  prometheus::Counter* sent_ = nullptr;
  std::array<prometheus::Histogram*, 6> phases_{};
};

struct Snapshot {
  std::vector<DeviceStats> devices;
  int64_t inflight_bytes = 0;
  int64_t shared_bytes = 0;
  int64_t connections = 0;
  int64_t streams = 0;
  bool ready = false;
};

class Metrics {
 public:
  explicit Metrics(const std::vector<std::string>& devices);
  ~Metrics();

  RpcMetrics ForRpc(const std::string& rpc, RpcKind kind);

  // One thread at a time for each device.
  void OnBatch(const BatchReport& batch);

  // In Prometheus's text format.
  std::string Render(const Snapshot& snapshot) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace ballast::server
