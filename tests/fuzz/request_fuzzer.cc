// From a compute request's header to a plan, which then runs on the CPU. The first byte picks the
// RPC. Whatever the rest is, the answer must be a reply or the client's error, and nothing may
// stay.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "engine/backends/open.h"
#include "engine/weights/weights.h"
#include "server/wire/request.h"

namespace ballast {
namespace {

void Require(bool holds, const absl::Status& status) {
  if (holds) return;
  std::fprintf(stderr, "unexpected: %s\n", status.ToString().c_str());
  std::abort();
}

void Put(Engine& engine, const std::string& name, DType dtype, Shape shape) {
  const TensorType type = TensorType::Make(dtype, std::move(shape)).value();
  const auto upload = engine.weights().Upload({name, type}, {}).value();
  absl::Status status = upload->Append(std::vector<std::byte>(type.bytes(), std::byte{1}));
  status.Update(upload->Commit({}).status());
  Require(status.ok(), status);
}

// Small limits keep each input quick.
std::unique_ptr<Engine> MakeEngine() {
  const EngineOptions options = {.run = {.max_batch_tokens = 4, .max_batch_time = Seconds(0.01)},
                                 .max_inflight_bytes = 1 << 20};
  auto engine = Engine::Create(OpenBackends("cpu", int64_t{1} << 20, 1).value(), options).value();
  Put(*engine, "q", DType::kQ4_0, {2, 4, 32});
  Put(*engine, "m", DType::kF16, {32, 32});
  Put(*engine, "v", DType::kF32, {32});
  Put(*engine, "i", DType::kI64, {3});
  Put(*engine, "e", DType::kF32, {0, 0});
  Put(*engine, "d", DType::kF64, {});
  return engine;
}

template <class Header>
absl::Status Serve(Engine& engine, std::span<const uint8_t> bytes, const std::string& workspace) {
  Header header;
  if (!header.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) return absl::OkStatus();
  if (!header.options().workspace().empty()) header.mutable_options()->set_workspace(workspace);

  const server::Limits limits = {.max_request_bytes = 16 << 10};
  const Caller caller = {.deadline = Clock::now() + std::chrono::seconds(1)};
  BALLAST_ASSIGN_OR_RETURN(wire::Decoded decoded, wire::Decode(header, {engine, limits, caller}));
  Request& request = decoded.request;
  BALLAST_RETURN_IF_ERROR(wire::AllocateInputs(request, engine.host_pool(), limits).status());
  for (Request::Input& input : request.inputs) {
    if (auto* sent = std::get_if<HostTensor>(&input.source)) {
      std::ranges::fill(sent->data.span(), std::byte{0});
    }
  }
  BALLAST_ASSIGN_OR_RETURN(const Reply reply, engine.Run(request));
  wire::ToProto(reply, decoded.leading);
  return absl::OkStatus();
}

}  // namespace
}  // namespace ballast

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace v1 = ballast::v1;
  using ballast::Require;
  using ballast::Serve;
  static const std::unique_ptr<ballast::Engine> engine = ballast::MakeEngine();
  constexpr std::array kRpcs = {Serve<v1::RunRequest::Header>, Serve<v1::LinearRequest::Header>,
                                Serve<v1::AttentionRequest::Header>,
                                Serve<v1::ElementwiseRequest::Header>};
  if (size == 0) return 0;

  const std::string workspace = engine->CreateWorkspace("", nullptr, {}).value().id;
  const absl::Status status =
      kRpcs[data[0] % kRpcs.size()](*engine, {data + 1, size - 1}, workspace);
  Require(!absl::IsInternal(status) && !absl::IsUnknown(status), status);

  Require(engine->DeleteWorkspace(workspace).ok(), status);
  Require(engine->host_pool().bytes_in_use() == 0, status);
  Require(engine->Stats().front().memory.workspace_bytes == 0, status);
  return 0;
}
