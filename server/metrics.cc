#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <map>

#include "engine/base/log.h"
#include "server/version.h"

namespace ballast::server {
namespace {

using prometheus::Counter;
using prometheus::Family;
using prometheus::Histogram;
using prometheus::MetricType;
using Buckets = std::vector<double>;

constexpr std::array kPhaseNames = {"total", "queue", "copy", "compute", "receive", "send"};

// Exported at 0, so that a rate sees their first occurrence. Rarer codes appear when they happen.
constexpr std::array kUsualCodes = {
    absl::StatusCode::kInvalidArgument,  absl::StatusCode::kNotFound,
    absl::StatusCode::kDeadlineExceeded, absl::StatusCode::kResourceExhausted,
    absl::StatusCode::kUnavailable,      absl::StatusCode::kInternal};

Buckets KernelBuckets() {
  return {2e-6, 4e-6, 7e-6,   1e-5, 1.5e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4,
          5e-4, 1e-3, 2.5e-3, 5e-3, 0.01,   0.025,  0.1,  1};
}

Buckets RequestBuckets() {
  return {1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3,
          0.01, 0.025,  0.05, 0.1,  0.25,   1,    5,    30};
}

Buckets PowersOfTwo(int largest) {
  Buckets buckets;
  for (int bound = 1; bound <= largest; bound *= 2) buckets.push_back(bound);
  return buckets;
}

size_t PhasesOf(RpcKind kind) {
  if (kind == RpcKind::kComputeStream) return kPhaseNames.size();
  const auto last = kind == RpcKind::kOneRequest ? RequestPhase::kTotal : RequestPhase::kCompute;
  return static_cast<size_t>(last) + 1;
}

// Series whose values are known only at a scrape.
class Sampler {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;
  struct Sample {
    Sample(Labels labels, auto value)
        : labels(std::move(labels)), value(static_cast<double>(value)) {}
    Labels labels;
    double value;
  };

  // Labels that the next samples all have.
  void set_labels(Labels labels) { labels_ = std::move(labels); }

  // A name that ends in _total is a counter's.
  void Add(const std::string& name, const char* help, const std::vector<Sample>& samples) {
    prometheus::MetricFamily& family = families_[name];
    family.name = name;
    family.help = help;
    family.type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    for (const Sample& sample : samples) {
      prometheus::ClientMetric& metric = family.metric.emplace_back();
      metric.label = labels_;
      metric.label.insert(metric.label.end(), sample.labels.begin(), sample.labels.end());
      metric.counter.value = metric.gauge.value = sample.value;
    }
  }

  void Add(const std::string& name, const char* help, double value) {
    Add(name, help, {Sample({}, value)});
  }
  void Add(const std::string& name, const char* help, int64_t value) {
    Add(name, help, static_cast<double>(value));
  }

  void AppendTo(std::vector<prometheus::MetricFamily>& families) const {
    for (const auto& [name, family] : families_) families.push_back(family);
  }

 private:
  Labels labels_;
  std::map<std::string, prometheus::MetricFamily> families_;
};

void SampleDevice(const DeviceStats& device, Sampler& out) {
  const auto kind = [](const char* kind, int64_t bytes) {
    return Sampler::Sample({{"kind", kind}}, bytes);
  };
  const auto copied = [](const char* direction, const char* kind, int64_t bytes) {
    return Sampler::Sample({{"direction", direction}, {"kind", kind}}, bytes);
  };
  out.set_labels({{"device", device.info.name}});
  out.Add("ballast_resident_bytes", "Device memory charged to the budget.",
          {kind("weights", device.memory.weight_bytes),
           kind("workspaces", device.memory.workspace_bytes),
           kind("scratch", device.memory.scratch_bytes)});
  out.Add("ballast_prefix_cache_bytes", "Device memory of KV pages that no workspace holds.",
          device.memory.prefix_bytes);
  out.Add("ballast_swapped_bytes", "Host memory of KV pages that the device has no room for.",
          device.pages.swapped_bytes);
  out.Add("ballast_max_swap_bytes", "The limit of that.", device.pages.max_swap_bytes);
  out.Add("ballast_budget_bytes", "The memory budget.", device.info.budget_bytes);
  out.Add("ballast_pool_used_bytes", "Device memory that is allocated.", device.pool.used_bytes);
  out.Add("ballast_pool_reserved_bytes", "Device memory that is allocated or waits to be reused.",
          device.pool.reserved_bytes);
  out.Add("ballast_overhead_bytes", "Device memory that the driver and libraries take.",
          device.pool.overhead_bytes);
  out.Add("ballast_weights", "Weights, resident or not.", device.cache.weights);
  out.Add("ballast_workspaces", "Open workspaces.", device.workspaces);
  out.Add("ballast_queue_depth", "Requests that wait for the device.", device.run.queue_depth);
  out.Add("ballast_steps_waiting", "Steps that wait for room for their KV pages.",
          device.pages.waiting_steps);
  out.Add("ballast_appended_tokens_total", "Tokens appended to KV caches.",
          device.pages.appended_tokens);
  out.Add("ballast_prefix_hit_tokens_total", "Of those, the tokens that were computed already.",
          device.pages.prefix_hit_tokens);
  out.Add("ballast_prefix_hits_total", "Steps that found some of their tokens computed already.",
          device.pages.prefix_hits);
  out.Add("ballast_cache_hits_total", "Uses of a resident weight.", device.cache.hits);
  out.Add("ballast_cache_misses_total", "Uses of an evicted weight.", device.cache.misses);
  out.Add("ballast_cache_evictions_total", "Weights evicted.", device.cache.evictions);
  out.Add("ballast_cache_loads_total", "Weights written to the device.", device.cache.loads);
  out.Add("ballast_cache_load_seconds_total", "Time spent writing weights to the device.",
          device.cache.load_seconds);
  out.Add("ballast_graph_replays_total", "Batches run from a graph.", device.run.graph_replays);
  out.Add("ballast_early_batches_total", "Batches launched while the one before them ran.",
          device.run.early_batches);
  out.Add("ballast_copied_bytes_total", "Bytes copied between the host and the device.",
          {copied("to_device", "weights", device.cache.bytes_to_device),
           copied("from_device", "weights", device.cache.bytes_from_device),
           copied("to_device", "workspaces", device.pages.bytes_to_device),
           copied("from_device", "workspaces", device.pages.bytes_from_device),
           copied("to_device", "tensors", device.run.bytes_to_device),
           copied("from_device", "tensors", device.run.bytes_from_device)});
}

}  // namespace

struct Metrics::State {
  struct Device {
    Histogram* batch_requests = nullptr;
    Histogram* batch_tokens = nullptr;
    std::map<std::pair<DType, std::string_view>, Histogram*> kernels;
  };

  Family<Counter>& Counters(const char* name, const char* help) {
    return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
  }

  Family<Histogram>& Histograms(const char* name, const char* help) {
    return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
  }

  Histogram& Kernel(const std::string& name, Device& device, std::string_view op, DType dtype) {
    Histogram*& histogram = device.kernels[{dtype, op}];
    if (histogram == nullptr) {
      histogram = &kernel_seconds.Add(
          {{"device", name}, {"op", std::string(op)}, {"dtype", std::string(Info(dtype).name)}},
          KernelBuckets());
    }
    return *histogram;
  }

  prometheus::Registry registry;
  Family<Counter>& requests = Counters("ballast_requests_total", "Requests, by their status.");
  Family<Counter>& message_bytes =
      Counters("ballast_message_bytes_total", "Bytes of gRPC messages received and sent.");
  Family<Histogram>& request_seconds =
      Histograms("ballast_request_duration_seconds", "A request's time in each phase.");
  Family<Histogram>& kernel_seconds =
      Histograms("ballast_kernel_duration_seconds", "An op's time on the device, sampled.");
  Family<Histogram>& batch_requests =
      Histograms("ballast_batch_requests", "Requests that ran as one batch.");
  Family<Histogram>& batch_tokens = Histograms("ballast_batch_tokens", "Tokens in a batch.");
  std::map<std::string, Device, std::less<>> devices;
};

Metrics::Metrics(const std::vector<std::string>& devices) : state_(std::make_unique<State>()) {
  for (const std::string& name : devices) {
    State::Device& device = state_->devices[name];
    device.batch_requests = &state_->batch_requests.Add({{"device", name}}, PowersOfTwo(512));
    device.batch_tokens = &state_->batch_tokens.Add({{"device", name}}, PowersOfTwo(8192));
    for (const std::string_view op : {"linear", "attention", "elementwise"}) {
      state_->Kernel(name, device, op, DType::kF32);
    }
  }
}

Metrics::~Metrics() = default;

RpcMetrics Metrics::ForRpc(const std::string& rpc, RpcKind kind) {
  RpcMetrics metrics;
  metrics.rpc_ = rpc;
  metrics.requests_ = &state_->requests;
  metrics.succeeded_ = &metrics.Requests(absl::StatusCode::kOk);
  for (const absl::StatusCode code : kUsualCodes) metrics.Requests(code);
  metrics.received_ = &state_->message_bytes.Add({{"direction", "received"}});
  metrics.sent_ = &state_->message_bytes.Add({{"direction", "sent"}});
  for (size_t phase = 0; phase < PhasesOf(kind); ++phase) {
    metrics.phases_[phase] = &state_->request_seconds.Add(
        {{"rpc", rpc}, {"phase", kPhaseNames[phase]}}, RequestBuckets());
  }
  return metrics;
}

void Metrics::OnBatch(const BatchReport& batch) {
  auto& [name, device] = *state_->devices.find(batch.device);
  device.batch_requests->Observe(batch.requests);
  device.batch_tokens->Observe(static_cast<double>(batch.tokens));
  for (const OpTiming& op : batch.ops) {
    state_->Kernel(name, device, op.op, op.dtype).Observe(op.seconds);
  }
}

std::string Metrics::Render(const Snapshot& snapshot) const {
  Sampler out;
  out.Add("ballast_build_info", "Always 1.",
          {Sampler::Sample({{"version", std::string(kVersion)}}, 1)});
  out.Add("ballast_ready", "1 while the server takes requests.", snapshot.ready ? 1.0 : 0.0);
  out.Add("ballast_connections", "Open connections of clients.", snapshot.connections);
  out.Add("ballast_streams", "Calls in progress, open streams included.", snapshot.streams);
  out.Add("ballast_inflight_bytes", "Host memory of tensors in flight.", snapshot.inflight_bytes);
  out.Add("ballast_shared_bytes", "Pinned memory shared with clients.", snapshot.shared_bytes);
  for (const DeviceStats& device : snapshot.devices) SampleDevice(device, out);

  std::vector<prometheus::MetricFamily> families = state_->registry.Collect();
  out.AppendTo(families);
  return prometheus::TextSerializer().Serialize(families);
}

void RpcMetrics::Finished(const absl::Status& status) {
  if (requests_ == nullptr) return;
  if (status.ok()) return succeeded_->Increment();
  Requests(status.code()).Increment();
  const bool our_fault = absl::IsInternal(status) || absl::IsUnknown(status);
  Log(our_fault ? Level::kError : Level::kDebug, rpc_, " failed with ",
      absl::StatusCodeToString(status.code()), ": ", Quote(std::string(status.message())));
}

void RpcMetrics::Observe(RequestPhase phase, Seconds time) {
  if (Histogram* histogram = phases_[static_cast<size_t>(phase)]) histogram->Observe(time.count());
}

void RpcMetrics::Observe(const Timing& timing) {
  Observe(RequestPhase::kQueue, Seconds(timing.queue_seconds));
  Observe(RequestPhase::kCopy, Seconds(timing.copy_seconds));
  Observe(RequestPhase::kCompute, Seconds(timing.compute_seconds));
}

void RpcMetrics::Received(int64_t bytes) {
  if (received_ != nullptr) received_->Increment(static_cast<double>(bytes));
}

void RpcMetrics::Sent(int64_t bytes) {
  if (sent_ != nullptr) sent_->Increment(static_cast<double>(bytes));
}

Counter& RpcMetrics::Requests(absl::StatusCode code) {
  return requests_->Add({{"rpc", rpc_}, {"code", absl::StatusCodeToString(code)}});
}

}  // namespace ballast::server
