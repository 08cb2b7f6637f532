#include "server/rpc/gate.h"

#include <exception>
#include <new>
#include <thread>

namespace ballast::server {
namespace {

// A client that connects as soon as the port opens should not fail for the sake of a quick start.
constexpr Seconds kStartPatience{5};
constexpr std::chrono::milliseconds kStartPollInterval{5};

}  // namespace

std::function<absl::Status(Transport&)> Gate::Guard(const Method& method) {
  RpcMetrics metrics;
  if (method.role != Role::kAnyone) metrics = metrics_.ForRpc(method.name, method.kind);
  return [this, method, metrics](Transport& transport) mutable {
    return Serve(method, metrics, transport);
  };
}

absl::Status Gate::Serve(const Method& method, RpcMetrics& metrics, Transport& transport) {
  const Clock::time_point start = Clock::now();
  Watchdog::Watch watch(watchdog_, method.role == Role::kAnyone ? Pool::kProbes : Pool::kWork,
                        [&](const absl::Status& status) { transport.Cancel(status); });
  absl::Status status;
  try {
    status = Run(method, metrics, transport, watch);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the server is out of host memory");
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  // The handler of a call that the watchdog ended knows only that its client is gone.
  const absl::Status ended = watch.status();
  if (!status.ok() && !ended.ok()) status = ended;

  if (method.kind != RpcKind::kComputeStream) {
    metrics.Finished(status);
    metrics.Observe(RequestPhase::kTotal, Clock::now() - start);
  } else if (!status.ok() && !absl::IsUnavailable(ended)) {  // Retiring a stream fails nothing.
    metrics.Finished(status);
  }
  return status;
}

absl::Status Gate::Run(const Method& method, RpcMetrics& metrics, Transport& transport,
                       Watchdog::Watch& watch) {
  // The watch comes first, so that a drain or a change of tokens either finds this call or is seen
  // by it.
  BALLAST_RETURN_IF_ERROR(watch.status());
  Role role = Role::kAnyone;
  if (method.role != Role::kAnyone) {
    BALLAST_ASSIGN_OR_RETURN(role, tokens_.Authenticate(transport.authorization()));
  }
  Call call(transport, watch, metrics, limits_, role);
  BALLAST_RETURN_IF_ERROR(call.Require(method.role));
  if (method.role != Role::kAnyone) BALLAST_RETURN_IF_ERROR(AwaitServing(call.caller()));
  return method.handler(call);
}

absl::Status Gate::AwaitServing(const Caller& caller) const {
  const Clock::time_point give_up = After(Clock::now(), kStartPatience);
  while (lifecycle_.phase() == Phase::kStarting) {
    if (Clock::now() > give_up) return absl::UnavailableError("the server is still starting");
    BALLAST_RETURN_IF_ERROR(caller.Check());
    std::this_thread::sleep_for(kStartPollInterval);
  }
  if (lifecycle_.ready()) return absl::OkStatus();
  if (lifecycle_.live()) return absl::UnavailableError("the server is shutting down");
  return absl::UnavailableError("the server has failed, and is about to exit");
}

}  // namespace ballast::server
