#include <filesystem>

#include "ballast/v1/server.pb.h"
#include "engine/ops/op.h"
#include "server/services/services.h"
#include "server/version.h"
#include "server/wire/common.h"

namespace ballast::server {
namespace {

v1::Device ToProto(const DeviceStats& stats) {
  v1::Device device;
  device.set_name(stats.info.name);
  device.set_model(stats.info.model);
  device.set_total_bytes(stats.info.total_bytes);
  device.set_budget_bytes(stats.info.budget_bytes);
  device.set_weight_bytes(stats.memory.weight_bytes);
  device.set_workspace_bytes(stats.memory.workspace_bytes);
  device.set_scratch_bytes(stats.memory.scratch_bytes);
  device.set_overhead_bytes(stats.pool.overhead_bytes);
  device.set_weights(stats.cache.weights);
  device.set_workspaces(stats.workspaces);
  return device;
}

// All but the devices.
v1::GetServerInfoResponse FixedInfo(const Options& options) {
  v1::GetServerInfoResponse info;
  info.set_version(std::string(kVersion));
  for (const DTypeInfo& dtype : kDTypes) {
    v1::DataTypeInfo& proto = *info.add_dtypes();
    proto.set_dtype(wire::ToProto(dtype.dtype));
    proto.set_name(std::string(dtype.name));
    proto.set_block_values(dtype.block_values);
    proto.set_block_bytes(dtype.block_bytes);
    proto.set_computable(IsWeightFormat(dtype.dtype));
  }
  for (const std::string_view op : OpNames()) info.add_ops(std::string(op));

  auto& limits = *info.mutable_limits();
  for (const auto& [name, value] : NumericFlags(options)) limits[name] = value;
  limits["max_name_bytes"] = wire::kMaxNameBytes;
  limits["max_tensors"] = wire::kMaxTensors;
  limits["max_rank"] = kernels::kMaxRank;
  limits["max_head_size"] = kernels::kMaxHeadSize;
  limits["max_top_k"] = kernels::kMaxTopK;
  return info;
}

}  // namespace

Service ServerService(Engine& engine, const Options& options) {
  const auto describe = [&engine, &options, fixed = FixedInfo(options)](
                            const v1::GetServerInfoRequest& /*request*/, Call& call) {
    absl::StatusOr<v1::GetServerInfoResponse> info = fixed;
    for (const DeviceStats& device : engine.Stats()) *info->add_devices() = ToProto(device);
    if (call.Require(Role::kManage).ok()) {
      for (const std::string& root : options.engine.weights.roots) {
        info->add_weights_roots(std::filesystem::absolute(root).string());
      }
    }
    return info;
  };
  return {"ballast.v1.ServerService",
          {{"GetServerInfo", Role::kCompute, Unary<v1::GetServerInfoRequest>(describe)}}};
}

}  // namespace ballast::server
