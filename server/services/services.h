// The services, each a list of methods with the role that it needs. Their .proto files say what
// they do. Whatever a service is given by reference must outlive it.
#pragma once

#include <string>
#include <vector>

#include "engine/engine.h"
#include "server/config/flags.h"
#include "server/lifecycle.h"
#include "server/rpc/call.h"
#include "server/services/model_registry.h"

namespace ballast::server {

// ballast.v1.
Service ComputeService(Engine& engine);
Service WeightService(Weights& weights);
Service ServerService(Engine& engine, const Options& options);
Service ModelService(ModelRegistry& models);

// The standard ones. gRPC's own health and reflection services would go around the gate, and so
// around every limit. `names` are the services to tell of.
Service InferenceService(ModelRegistry& models, const Lifecycle& lifecycle);
Service HealthService(const Lifecycle& lifecycle, std::vector<std::string> names);
std::vector<Service> ReflectionServices(std::vector<std::string> names);

}  // namespace ballast::server
