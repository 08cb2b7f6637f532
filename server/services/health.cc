#include <algorithm>
#include <thread>

#include "grpc/health/v1/health.pb.h"
#include "server/services/services.h"

namespace ballast::server {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;

constexpr std::chrono::milliseconds kWatchInterval{100};

struct Health {
  const Lifecycle& lifecycle;
  std::vector<std::string> names;

  HealthCheckResponse Of(const std::string& service) const {
    HealthCheckResponse response;
    if (!service.empty() && std::ranges::find(names, service) == names.end()) {
      response.set_status(HealthCheckResponse::SERVICE_UNKNOWN);
    } else {
      response.set_status(lifecycle.ready() ? HealthCheckResponse::SERVING
                                            : HealthCheckResponse::NOT_SERVING);
    }
    return response;
  }

  absl::StatusOr<HealthCheckResponse> Check(const HealthCheckRequest& request,
                                            Call& /*call*/) const {
    HealthCheckResponse response = Of(request.service());
    if (response.status() != HealthCheckResponse::SERVICE_UNKNOWN) return response;
    return absl::NotFoundError(Cat("there is no service ", Quote(request.service())));
  }

  absl::Status Watch(Call& call) const {
    HealthCheckRequest request;
    BALLAST_RETURN_IF_ERROR(call.ReadRequest(request));
    for (auto sent = HealthCheckResponse::UNKNOWN;; std::this_thread::sleep_for(kWatchInterval)) {
      const bool last = lifecycle.stopping();
      const HealthCheckResponse response = Of(request.service());
      if (response.status() != sent) BALLAST_RETURN_IF_ERROR(call.Write(response));
      sent = response.status();
      if (last) return absl::UnavailableError("the server is shutting down");
      BALLAST_RETURN_IF_ERROR(call.caller().Check());
    }
  }
};

}  // namespace

Service HealthService(const Lifecycle& lifecycle, std::vector<std::string> names) {
  const Health health{lifecycle, std::move(names)};
  return {"grpc.health.v1.Health",
          {
              {"Check", Role::kAnyone,
               Unary<HealthCheckRequest>(std::bind_front(&Health::Check, health))},
              {"Watch", Role::kAnyone, std::bind_front(&Health::Watch, health)},
          }};
}

}  // namespace ballast::server
