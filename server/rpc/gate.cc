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

Gate::Routes Gate::Guard(const std::vector<Service>& services, std::optional<RpcKind> only) {
  Routes routes;
  for (const Service& service : services) {
    for (const Method& method : service.methods) {
      if (only && method.kind != *only) continue;
      RpcMetrics metrics;
      if (method.role != Role::kAnyone) metrics = metrics_.ForRpc(method.name, method.kind);
      const auto path = Cat("/", service.name, "/", method.name);
      routes[path] = [this, method, metrics](Transport& transport) mutable {
        return Serve(method, metrics, transport);
      };
    }
  }
  return routes;
}

absl::Status Gate::Serve(const Method& method, RpcMetrics& metrics, Transport& transport) {
  const Clock::time_point start = Clock::now();
  std::optional<Watchdog::Watch> watch;
  absl::Status status;
  try {
    status = Admit(method, metrics, transport, watch);
  } catch (const std::bad_alloc&) {
    status = absl::ResourceExhaustedError("the server is out of host memory");
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  // The handler of a call that the watchdog ended knows only that its client is gone.
  const absl::Status ended = watch ? watch->status() : absl::OkStatus();
  if (!status.ok() && !ended.ok()) status = ended;

  if (method.kind != RpcKind::kComputeStream) {
    metrics.Finished(status);
    metrics.Observe(RequestPhase::kTotal, Clock::now() - start);
  } else if (!status.ok() && !absl::IsUnavailable(ended)) {  // Retiring a stream fails nothing.
    metrics.Finished(status);
  }
  return status;
}

absl::Status Gate::Admit(const Method& method, RpcMetrics& metrics, Transport& transport,
                         std::optional<Watchdog::Watch>& watch) {
  const bool probe = method.role == Role::kAnyone;
  const std::string_view authorization = transport.header("authorization");
  Tokens::Grant grant;
  // A probe has shown no token, so it does not count as a use of its connection.
  Connections::Source source = {.client = std::hash<std::string>()(transport.peer()),
                                .activity = std::make_shared<Activity>()};
  if (!probe) {
    BALLAST_ASSIGN_OR_RETURN(grant, tokens_.Authenticate(authorization));
    source = connections_.Identify(transport.peer(), transport.header(framing::kClientIdHeader));
  }
  const Role role = grant.role;
  watch.emplace(
      watchdog_,
      Watchdog::Subject{
          .pool = probe ? Pool::kProbes : Pool::kWork,
          .client = source.client,
          .connection = source.activity,
          .authenticate = [this, role, authorization] { return StillHas(role, authorization); },
          .cancel = [&transport](const absl::Status& status) { transport.Cancel(status); }});
  // The watch comes first, so that a drain or a retirement either finds this call or is seen by it.
  BALLAST_RETURN_IF_ERROR(watch->status());
  if (source.activity->retired()) return absl::UnavailableError("the connection is being closed");

  Caller caller = transport.caller();
  caller.client = source.client;
  caller.call = ++calls_;
  caller.presence = source.presence;
  caller.token = grant.token;
  Call call(transport, *watch, metrics, limits_, role, std::move(caller));
  BALLAST_RETURN_IF_ERROR(call.Require(method.role));
  if (!probe) BALLAST_RETURN_IF_ERROR(AwaitServing(call.caller()));
  return method.handler(call);
}

absl::Status Gate::StillHas(Role role, std::string_view authorization) const {
  if (role == Role::kAnyone) return absl::OkStatus();
  BALLAST_ASSIGN_OR_RETURN(const Tokens::Grant now, tokens_.Authenticate(authorization));
  return now.role >= role ? absl::OkStatus()
                          : absl::PermissionDeniedError("the token has lost its role");
}

absl::Status Gate::AwaitServing(const Caller& caller) const {
  const Clock::time_point give_up = After(Clock::now(), kStartPatience);
  while (lifecycle_.phase() == Phase::kStarting) {
    if (Clock::now() > give_up) return absl::UnavailableError("the server is still starting");
    BALLAST_RETURN_IF_ERROR(caller.Check());
    std::this_thread::sleep_for(kStartPollInterval);
  }
  if (lifecycle_.phase() == Phase::kServing) return absl::OkStatus();
  if (lifecycle_.live()) return absl::UnavailableError("the server is shutting down");
  return absl::UnavailableError("the server has failed, and is about to exit");
}

}  // namespace ballast::server
