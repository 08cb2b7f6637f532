#include "server/daemon.h"

#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "engine/weights/weights.h"
#include "server/access_keeper.h"
#include "server/net/http_server.h"
#include "server/preload.h"
#include "server/rpc/grpc_server.h"
#include "server/services/services.h"
#include "server/version.h"

namespace ballast::server {
namespace {

using std::chrono::milliseconds;

constexpr int kExitUsage = 2;
constexpr milliseconds kServingTick{100};
constexpr milliseconds kDrainingTick{10};
// After a device fails, probes get this long to see NOT_SERVING, and calls to get their errors.
constexpr Seconds kFailureLinger{1};
// After the drain, for handlers to notice that they are cancelled.
constexpr Seconds kExitGrace{10};

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

// Returns whether a signal to stop came.
bool AwaitSignal(milliseconds timeout) {
  const sigset_t signals = StopSignals();
  const timespec wait{.tv_nsec = std::chrono::nanoseconds(timeout).count()};
  return sigtimedwait(&signals, nullptr, &wait) > 0;
}

void PrepareProcess() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  // A closed log, or a file size limit, is an error of one write.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  // Each connection takes a descriptor, and the usual soft limit is 1024.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  // By default glibc has eight arenas a core. Each keeps the most that its threads ever held, so on
  // a large host memory would creep up for hours.
  constexpr int kArenas = 8;
  mallopt(M_ARENA_MAX, kArenas);
}

// As many as the limit on descriptors allows, with some left for files, devices and HTTP.
int AffordableConnections(int wanted) {
  constexpr rlim_t kMostKeptBack = 512;
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return wanted;
  const rlim_t spare = files.rlim_cur - std::min(files.rlim_cur / 2, kMostKeptBack);
  if (spare >= static_cast<rlim_t>(wanted)) return wanted;
  Log(Level::kInfo, "--max_connections is ", spare, ", as the process may open only ",
      files.rlim_cur, " files");
  return static_cast<int>(spare);
}

// gRPC waits for its handlers without limit, and one may be stuck in a device or a file system.
void ExitAtTheLatest(Seconds delay) {
  std::thread([delay] {
    std::this_thread::sleep_for(delay);
    Log(Level::kError, "work is still running ", delay.count(), " s into the shutdown: exiting");
    std::_Exit(EXIT_FAILURE);
  }).detach();
}

class Daemon {
 public:
  explicit Daemon(const Options& options) : options_(options) {}

  ~Daemon() {
    grpc_.reset();
    http_.reset();
    // gRPC may hold a reply's memory for a moment longer, and the pool must outlive it.
    while (engine_ && engine_->host_pool().bytes_in_use() > 0) {
      std::this_thread::sleep_for(kDrainingTick);
    }
  }

  // Whatever is quick to find wrong comes before whatever is slow.
  absl::Status Start(const WrapBackend& wrap) {
    BALLAST_RETURN_IF_ERROR(CheckTlsFiles(options_.tls));
    BALLAST_RETURN_IF_ERROR(access_.Start());
    if (!options_.preload.empty() && options_.engine.weights.roots.empty()) {
      return InvalidArgument("--preload needs a --weights_root that holds its files");
    }
    absl::StatusOr<std::unique_ptr<Listener>> listener = Listener::Bind(options_.listen);
    BALLAST_RETURN_IF_ERROR(InContext("--listen", listener.status()));
    BALLAST_RETURN_IF_ERROR(StartEngine(wrap));
    BALLAST_RETURN_IF_ERROR(InContext("--listen", StartGrpc(*std::move(listener))));
    return InContext("--metrics_listen", StartHttp());
  }

  // Until a signal or a failure, and then through the drain. Returns whether all went well.
  bool Serve() {
    const std::jthread warm_up([this] { WarmUp(); });
    const std::jthread housekeeper([this](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::sleep_for(Caller::kPollInterval)) {
        engine_->DeleteIdleWorkspaces();
        engine_->weights().DeleteOrphans(std::bind_front(&Tokens::IsWithdrawn, &tokens_));
      }
    });
    while (!lifecycle_.stopping()) {
      if (AwaitSignal(kServingTick)) lifecycle_.Advance(Phase::kDraining);
      Maintain();
    }
    Drain();
    return lifecycle_.live();
  }

 private:
  absl::Status StartEngine(const WrapBackend& wrap) {
    BALLAST_ASSIGN_OR_RETURN(auto backends, OpenBackends(options_.devices, options_.memory_budget,
                                                         options_.cpu_threads));
    std::vector<std::string> devices;
    for (std::unique_ptr<Backend>& backend : backends) {
      if (wrap) backend = wrap(std::move(backend));
      const DeviceInfo& info = backend->info();
      Log(Level::kInfo, info.name, " is ", info.model, ", with a budget of ",
          ByteCount(info.budget_bytes));
      devices.push_back(info.name);
    }
    metrics_.emplace(devices);
    EngineOptions engine_options = options_.engine;
    engine_options.run.on_batch = [this](const BatchReport& batch) { metrics_->OnBatch(batch); };
    BALLAST_ASSIGN_OR_RETURN(engine_,
                             Engine::Create(std::move(backends), std::move(engine_options)));
    models_.emplace(*engine_, options_.limits, options_.engine.run.program_cache_bytes);
    return absl::OkStatus();
  }

  std::vector<Service> Services() {
    std::vector<Service> services = {ComputeService(*engine_), WeightService(engine_->weights()),
                                     ServerService(*engine_, options_), ModelService(*models_),
                                     InferenceService(*models_, lifecycle_)};
    const auto names = [&] {
      std::vector<std::string> names;
      for (const Service& service : services) names.push_back(service.name);
      return names;
    };
    services.push_back(HealthService(lifecycle_, names()));
    for (Service& service : ReflectionServices(names())) services.push_back(std::move(service));
    return services;
  }

  absl::Status StartGrpc(std::unique_ptr<Listener> listener) {
    gate_.emplace(options_.limits, lifecycle_, tokens_, connections_, watchdog_, *metrics_);
    areas_.emplace(engine_->host_pool(), options_.limits.max_shared_bytes,
                   options_.engine.client_share);
    BALLAST_ASSIGN_OR_RETURN(grpc_, GrpcServer::Start(std::move(listener), options_, Services(),
                                                      connections_, *gate_, *areas_));
    Log(Level::kInfo, "listening on ", grpc_->listener().address().ToString());
    if (!grpc_->listener().is_local()) WarnIfExposed();
    return absl::OkStatus();
  }

  void WarnIfExposed() const {
    const bool encrypted = !options_.tls.certificate.empty();
    if (options_.token_file.empty() && options_.tls.client_ca.empty()) {
      Log(Level::kWarning, "this address is beyond loopback, with ",
          encrypted ? "neither tokens nor client certificates" : "neither TLS nor tokens",
          ": whoever can reach it can read, replace and delete every weight");
    } else if (!encrypted) {
      Log(Level::kWarning,
          "this address is beyond loopback, and without TLS tokens travel in the clear");
    }
  }

  absl::Status StartHttp() {
    if (options_.metrics_listen.empty()) return absl::OkStatus();
    const auto probe = [](bool ok) { return HttpServer::Page{ok, ok ? "ok\n" : "unavailable\n"}; };
    const auto metrics = [this] {
      return HttpServer::Page{.text = metrics_->Render({
                                  .devices = engine_->Stats(),
                                  .inflight_bytes = engine_->host_pool().bytes_in_use(),
                                  .shared_bytes = areas_->bytes_in_use(),
                                  .connections = connections_.count(),
                                  .streams = watchdog_.calls(Pool::kWork),
                                  .ready = lifecycle_.ready(),
                              })};
    };
    const HttpServer::Pages pages = {
        {"/metrics", metrics},
        {"/healthz", [this, probe] { return probe(lifecycle_.live()); }},
        {"/readyz", [this, probe] { return probe(lifecycle_.ready()); }},
    };
    BALLAST_ASSIGN_OR_RETURN(auto listener, Listener::Bind(options_.metrics_listen));
    const std::string address = listener->address().ToString();
    BALLAST_ASSIGN_OR_RETURN(http_, HttpServer::Start(std::move(listener), pages));
    Log(Level::kInfo, "metrics on ", address);
    return absl::OkStatus();
  }

  void WarmUp() {
    const Caller caller{.cancelled = [this] { return lifecycle_.stopping(); }};
    // The self-test is first because it is quick, and needs room that a preload may take.
    absl::Status status = engine_->SelfTest();
    if (status.ok()) status = Preload(engine_->weights(), options_, caller);
    if (status.ok()) {
      if (lifecycle_.Advance(Phase::kServing)) Log(Level::kInfo, "ready");
    } else if (!absl::IsCancelled(status)) {
      Fail(status);
    }
  }

  void Fail(const absl::Status& status) {
    if (lifecycle_.Advance(Phase::kFailed)) Log(Level::kError, std::string(status.message()));
  }

  // Nothing here may wait for a device.
  void Maintain() {
    if (const absl::Status health = engine_->Health(); !health.ok()) Fail(health);
    access_.Maintain();
    watchdog_.Sweep();
    connections_.Sweep();
    lifecycle_.set_reachable(grpc_->listener().accepting() && access_.lets_anyone_in());
  }

  void Drain() {
    const bool failed = !lifecycle_.live();
    const Seconds timeout = failed ? kFailureLinger : options_.limits.drain_timeout;
    Log(Level::kInfo, "draining ", watchdog_.calls(Pool::kWork), " calls, for at most ",
        timeout.count(), " s");
    ExitAtTheLatest(timeout + (failed ? kFailureLinger : kExitGrace));
    watchdog_.RetireStreams("the server is shutting down");
    const Clock::time_point deadline = After(Clock::now(), timeout);
    while ((failed || watchdog_.calls(Pool::kWork) > 0) && Clock::now() < deadline) {
      Maintain();
      if (AwaitSignal(kDrainingTick)) break;  // A second signal means now.
    }
    if (const int64_t left = watchdog_.calls(Pool::kWork); left > 0) {
      Log(Level::kWarning, "cancelling ", left, " calls that have not finished");
    }
  }

  const Options& options_;
  Lifecycle lifecycle_;
  Tokens tokens_{options_.token_file};
  Connections connections_{options_.limits.max_connections};
  Watchdog watchdog_{options_.limits, options_.engine.client_share};
  AccessKeeper access_{options_, tokens_, watchdog_, connections_};
  std::optional<Metrics> metrics_;
  std::unique_ptr<Engine> engine_;
  std::optional<ModelRegistry> models_;
  std::optional<Gate> gate_;
  std::optional<SharedAreas> areas_;
  std::unique_ptr<GrpcServer> grpc_;
  std::unique_ptr<HttpServer> http_;
};

bool Run(const Options& options, const WrapBackend& wrap) {
  Daemon daemon(options);
  const absl::Status started = daemon.Start(wrap);
  if (!started.ok()) Log(Level::kError, std::string(started.message()));
  return started.ok() && daemon.Serve();
}

}  // namespace

int Main(int argc, char** argv, const WrapBackend& wrap) {
  absl::StatusOr<Options> options = ParseFlags(std::vector<std::string>(argv + 1, argv + argc));
  if (!options.ok()) {
    std::fprintf(stderr, "ballastd: %s\n", std::string(options.status().message()).c_str());
    return kExitUsage;
  }
  if (options->help || options->version) {
    std::fputs((options->help ? Usage() : Cat("ballastd ", kVersion, "\n")).c_str(), stdout);
    return EXIT_SUCCESS;
  }
  PrepareProcess();
  SetLogLevel(options->log_level);
  Log(Level::kInfo, "ballastd ", kVersion);
  options->limits.max_connections = AffordableConnections(options->limits.max_connections);
  if (!Run(*options, wrap)) return EXIT_FAILURE;
  Log(Level::kInfo, "stopped");
  return EXIT_SUCCESS;
}

}  // namespace ballast::server
