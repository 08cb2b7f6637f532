#include "engine/run/arguments.h"

#include <algorithm>
#include <map>

#include "engine/state/workspace.h"

namespace ballast {
namespace {

// Empty rows take no bytes to send, but each sequence takes some to keep.
constexpr int64_t kMostBareSequences = int64_t{1} << 20;

// Returns the type of each of the program's inputs.
absl::StatusOr<std::vector<const TensorType*>> FindInputs(const Request& request,
                                                          const Workspace* workspace,
                                                          std::vector<Endpoint>& endpoints) {
  std::map<std::string_view, const Request::Input*> given;
  for (const Request::Input& input : request.inputs) {
    if (!given.emplace(input.name, &input).second) {
      return InvalidArgument("input ", Quote(input.name), " is given twice");
    }
  }
  std::vector<const TensorType*> types;
  for (const NamedValueType& declared : request.program->inputs()) {
    const auto found = given.extract(declared.name);
    if (found.empty()) return InvalidArgument("input ", Quote(declared.name), " is missing");
    if (const auto* sent = std::get_if<HostTensor>(&found.mapped()->source)) {
      endpoints.push_back({sent->data.data(), true});
      types.push_back(&sent->type);
      continue;
    }
    BALLAST_RETURN_IF_ERROR(NeedWorkspace(workspace, "an input is a kept tensor"));
    BALLAST_ASSIGN_OR_RETURN(const Workspace::Tensor* kept,
                             workspace->Find(std::get<KeptName>(found.mapped()->source).name));
    endpoints.push_back(kept->endpoint());
    types.push_back(&kept->type);
  }
  if (given.empty()) return types;
  return InvalidArgument("the program has no input ", Quote(given.begin()->first));
}

absl::Status Mismatch(const std::string& name, const TensorType& given, const ValueType& wanted) {
  return InvalidArgument("input ", Quote(name), " is ", given.ToString(),
                         ", and the program needs ", wanted.ToString());
}

absl::StatusOr<std::vector<int64_t>> SizesOf(const Program& program,
                                             std::span<const TensorType* const> types) {
  std::vector<std::optional<int64_t>> axes(program.sizes().size());
  for (size_t i = 0; i < types.size(); ++i) {
    const auto& [name, declared] = program.inputs()[i];
    if (declared.dtype != types[i]->dtype() || std::ssize(declared.shape) != types[i]->rank()) {
      return Mismatch(name, *types[i], declared);
    }
    for (size_t axis = 0; axis < declared.shape.size(); ++axis) {
      if (!StandsForSize(declared.shape[axis])) continue;
      const size_t size = declared.shape[axis] - kFirstSize;
      if (size < axes.size() && !axes[size]) axes[size] = types[i]->shape()[axis];
    }
  }
  return ComputeSizes(program.sizes(), axes);
}

// The sizes of the open axes that some input has.
struct OpenCounts {
  std::optional<int64_t> tokens;
  std::optional<int64_t> sequences;
};

// Checks every dimension.
absl::StatusOr<OpenCounts> CountRows(const Program& program,
                                     std::span<const TensorType* const> types,
                                     std::span<const int64_t> sizes) {
  OpenCounts counts;
  for (size_t i = 0; i < types.size(); ++i) {
    const auto& [name, declared] = program.inputs()[i];
    const Shape& given = types[i]->shape();
    ValueType wanted = declared;
    for (int64_t& size : wanted.shape) {
      BALLAST_ASSIGN_OR_RETURN(size, Substitute(size, sizes));
    }
    const int open = declared.has_tokens() || declared.has_sequences() ? 1 : 0;
    if (!std::equal(given.begin() + open, given.end(), wanted.shape.begin() + open)) {
      return Mismatch(name, *types[i], wanted);
    }
    if (open == 0) continue;
    std::optional<int64_t>& count = declared.has_tokens() ? counts.tokens : counts.sequences;
    if (count && *count != given[0]) {
      return InvalidArgument("input ", Quote(name), " has ", given[0],
                             declared.has_tokens() ? " tokens" : " sequences",
                             ", and an earlier one has ", *count);
    }
    count = given[0];
  }
  return counts;
}

absl::Status DivideTokens(const Request& request, std::span<const int64_t> stated, int64_t tokens,
                          Arguments& arguments) {
  const int64_t position = request.position.value_or(0);
  if (position < 0 || tokens > kMaxTokens - position) {
    return InvalidArgument(tokens, " tokens from position ", position, " do not lie within 0 to ",
                           kMaxTokens);
  }
  BatchShape& shape = arguments.shape = {.tokens = tokens, .keys = position + tokens};
  std::vector<int64_t>& starts = arguments.starts = {0};
  for (const int64_t length : stated.empty() ? std::span<const int64_t>(&tokens, 1) : stated) {
    if (length < 0 || length > kMaxTokens) {
      return InvalidArgument("a sequence's length is ", length, ", outside 0 to ", kMaxTokens);
    }
    starts.push_back(starts.back() + length);
    shape.queries = std::max(shape.queries, length);
    ++shape.sequences;
  }
  if (starts.back() != tokens) {
    return InvalidArgument("the sequence lengths add up to ", starts.back(),
                           ", but the inputs have ", tokens, " tokens");
  }
  const int64_t most = request.program->max_length();
  if (most <= 0 || position + shape.queries <= most) return absl::OkStatus();
  return InvalidArgument("a sequence would have ", position + shape.queries,
                         " tokens, and the program allows ", most);
}

}  // namespace

absl::StatusOr<Arguments> Arguments::Make(const Request& request, const Workspace* workspace) {
  const Program& program = *request.program;
  Arguments arguments;
  BALLAST_ASSIGN_OR_RETURN(const auto types, FindInputs(request, workspace, arguments.inputs));
  BALLAST_ASSIGN_OR_RETURN(arguments.sizes, SizesOf(program, types));
  BALLAST_ASSIGN_OR_RETURN(const OpenCounts counts, CountRows(program, types, arguments.sizes));

  // Where no input has tokens, each sequence counts as one, so that a batch has a bound.
  std::span<const int64_t> lengths = request.sequence_lengths;
  std::vector<int64_t> ones;
  if (!counts.tokens && counts.sequences) {
    if (*counts.sequences > kMostBareSequences) {
      return InvalidArgument("the inputs have ", *counts.sequences,
                             " sequences, and without a tokens axis the most is ",
                             kMostBareSequences);
    }
    ones.assign(*counts.sequences, 1);
    lengths = ones;
  }
  BALLAST_RETURN_IF_ERROR(
      DivideTokens(request, lengths, counts.tokens.value_or(std::ssize(ones)), arguments));
  if (counts.sequences.value_or(arguments.shape.sequences) != arguments.shape.sequences) {
    return InvalidArgument("the inputs have ", *counts.sequences,
                           " rows on the sequences axis, and the request has ",
                           arguments.shape.sequences, " sequence(s)");
  }
  return arguments;
}

absl::Status NeedWorkspace(const Workspace* workspace, std::string_view why) {
  if (workspace != nullptr) return absl::OkStatus();
  return InvalidArgument(why, ", but the request names no workspace");
}

}  // namespace ballast
