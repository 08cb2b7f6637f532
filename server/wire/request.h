// From the header of any compute request to the engine's one kind of request, and back for replies.
//
// Linear, Attention and Elementwise become programs of one op. Like any program's, their ids come
// from their content, so like requests share a plan and can be batched.
#pragma once

#include <optional>

#include "ballast/framing.h"
#include "ballast/v1/compute.pb.h"
#include "engine/engine.h"
#include "server/config/limits.h"
#include "server/wire/stepping.h"

namespace ballast::wire {

struct Decoded {
  Request request;  // Its sent inputs have types, but no memory yet.
  // If the input's leading dimensions were flattened into the tokens axis, those dimensions.
  std::optional<Shape> leading;
  std::optional<StepPlan> steps;  // If it has several workspaces, or a loop.
  bool is_repeatable = false;     // Whether it follows from its header alone.
};

// The engine supplies stored programs and the types of kept tensors.
struct DecodeContext {
  Engine& engine;
  const server::Limits& limits;
  const Caller& caller;
};

absl::StatusOr<Decoded> Decode(const v1::LinearRequest::Header& header, DecodeContext context);
absl::StatusOr<Decoded> Decode(const v1::AttentionRequest::Header& header, DecodeContext context);
absl::StatusOr<Decoded> Decode(const v1::ElementwiseRequest::Header& header, DecodeContext context);
absl::StatusOr<Decoded> Decode(const v1::RunRequest::Header& header, DecodeContext context);

// Makes a request that has run as Decode() would now make it from the same header.
absl::Status Renew(Request& request, const v1::RequestOptions& options, const Caller& caller);

// Gives the sent inputs their memory, and returns what fills it. If `lent` is exactly their bytes,
// they stay there.
absl::StatusOr<framing::Scatter> AllocateInputs(Request& request, HostPool& pool,
                                                const server::Limits& limits,
                                                std::span<std::byte> lent = {});

void FreeInputs(Request& request);

// INVALID_ARGUMENT unless exactly the bytes that the inputs take have arrived.
absl::Status CheckFilled(const framing::Scatter& inputs);

// An output's shape as the client expects it.
Shape Unflatten(const TensorType& output, const std::optional<Shape>& leading);

// All but the id.
v1::ReplyHeader ToProto(const Reply& reply, const std::optional<Shape>& leading);

}  // namespace ballast::wire
