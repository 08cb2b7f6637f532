// How a workspace finds the keys of the pages that a step fills.
#include <algorithm>

#include "engine/state/workspace.h"

namespace ballast {

bool Workspace::CanTrace(const Executable& appender) const {
  const CacheRecipe& recipe = appender.recipe;
  if (!room_.shares_prefixes() || recipe.digest.empty()) return false;

  // Hashing long rows takes as long as receiving them, so a program must stand to gain from it.
  const auto has_long_rows = [&](int index) {
    const View& input = appender.graph.inputs[index];
    const Dim elements = input.elements();
    return elements.axis == Axis::kTokens &&
           ByteSize(input.dtype, elements.count) > StepOrigins::kPlainBytes;
  };
  if (!recipe.skips && std::ranges::any_of(recipe.inputs, has_long_rows)) return false;

  const int64_t full = length_ / kernels::kPageTokens;
  const int64_t rest = length_ % kernels::kPageTokens;
  return (full == 0 || !pages_[full - 1]->key.empty()) &&
         (rest == 0 || pages_[full]->origins.tokens() >= rest);
}

absl::StatusOr<StepOrigins> Workspace::OriginsOf(const Executable& appender, const Request& request,
                                                 const Arguments& arguments) const {
  StepOrigins origins(appender.recipe.digest, request.caller.token, arguments.shape.tokens);
  for (const int index : appender.recipe.inputs) {
    const View& view = appender.graph.inputs[index];
    const bool has_rows = view.elements().axis == Axis::kTokens;
    const auto input = std::ranges::find(request.inputs, request.program->inputs()[index].name,
                                         &Request::Input::name);
    const auto* name = std::get_if<KeptName>(&input->source);
    std::string sent_digest;
    std::string& digest = name != nullptr ? tensors_.at(name->name).digest : sent_digest;
    if (!has_rows && !digest.empty()) {
      BALLAST_RETURN_IF_ERROR(origins.AddCommon(digest));
      continue;
    }

    const int64_t size = ByteSize(view.dtype, arguments.shape.Size(view.elements()));
    const Endpoint& endpoint = arguments.inputs[index];
    std::span<const std::byte> bytes(endpoint.data, size);
    std::vector<std::byte> downloaded;
    if (!endpoint.on_host) {
      downloaded.resize(size);
      BALLAST_RETURN_IF_ERROR(room_.backend().CopyAside(downloaded.data(), endpoint.data, size));
      bytes = downloaded;
    } else if (request.await_input) {
      BALLAST_RETURN_IF_ERROR(request.await_input(size));
    }
    if (has_rows) {
      BALLAST_RETURN_IF_ERROR(origins.AddRows(bytes));
    } else {
      BALLAST_ASSIGN_OR_RETURN(digest, Sha256Of(bytes));
      BALLAST_RETURN_IF_ERROR(origins.AddCommon(digest));
    }
  }
  return origins;
}

absl::Status Workspace::Trace(const StepOrigins& step, Change& change) const {
  const int64_t full = length_ / kernels::kPageTokens;
  int64_t held = length_ % kernels::kPageTokens;
  if (held > 0) change.labels.front().origins = pages_[full]->origins.First(held);
  std::string_view previous = full > 0 ? pages_[full - 1]->key : std::string_view();
  int64_t token = 0;
  for (Change::Label& label : change.labels) {
    const int64_t end = token + kernels::kPageTokens - std::exchange(held, 0);
    label.origins.Append(step, token, std::min(end, change.tokens));
    if (end > change.tokens) break;
    BALLAST_ASSIGN_OR_RETURN(label.key, label.origins.KeyAfter(previous));
    previous = label.key;
    token = end;
  }
  return absl::OkStatus();
}

}  // namespace ballast
