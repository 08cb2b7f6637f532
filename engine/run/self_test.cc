#include "engine/run/self_test.h"

#include <array>
#include <cmath>
#include <cstring>

namespace ballast {

absl::Status SelfTest(Device& device, HostPool& host_pool) {
  using Row = std::array<float, 2>;
  constexpr Row kInput = {6, 8};
  constexpr Row kExpected = {3, 4};  // Normalized to length 1, then scaled by 5.

  constexpr int64_t kL2 = 3;
  const auto multiply = static_cast<int64_t>(kernels::Function::kMul);
  Program::Listing listing = {
      .inputs = {{"x", {DType::kF32, {std::ssize(kInput)}}}},
      .statements = {{"normalize", {{"x", ValueName{"x"}}}, {{"kind", kL2}}, {"unit"}},
                     {"elementwise",
                      {{"a", ValueName{"unit"}}, {"b", 5.0}},
                      {{"function", multiply}},
                      {"y"}}},
      .outputs = {"y"}};
  HostTensor x;
  BALLAST_ASSIGN_OR_RETURN(x.type, TensorType::Make(DType::kF32, {std::ssize(kInput)}));
  BALLAST_ASSIGN_OR_RETURN(x.data, host_pool.Acquire(sizeof(kInput)));
  std::memcpy(x.data.data(), kInput.data(), sizeof(kInput));

  Request request;
  request.program = std::make_shared<const Program>("self-test", std::move(listing));
  request.inputs.push_back({"x", std::move(x)});
  BALLAST_ASSIGN_OR_RETURN(const Reply reply, device.Run(request, nullptr));

  Row y{};
  std::memcpy(y.data(), reply.outputs.front().tensor.data.data(), sizeof(y));
  if (std::hypot(y[0] - kExpected[0], y[1] - kExpected[1]) < 1e-4) return absl::OkStatus();
  return absl::InternalError(
      Cat("it computed ", y[0], " and ", y[1], " for ", kExpected[0], " and ", kExpected[1]));
}

}  // namespace ballast
