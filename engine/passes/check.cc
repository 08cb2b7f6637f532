#include <set>

#include "engine/ops/builder.h"
#include "engine/passes/adapters.h"
#include "engine/passes/passes.h"

namespace ballast {
namespace {

absl::Status Build(const Program& program, Builder& builder) {
  for (const NamedValueType& input : program.inputs()) {
    BALLAST_RETURN_IF_ERROR(InContext(Cat("input ", Quote(input.name)), builder.AddInput(input)));
  }
  for (int i = 0; i < std::ssize(program.statements()); ++i) {
    if (const absl::Status status = builder.AddStatement(i); !status.ok()) {
      return InContext(program.Label(i), status);
    }
  }
  std::set<std::string_view> seen;
  for (const std::string& name : program.outputs()) {
    if (!seen.insert(name).second)
      return InvalidArgument("output ", Quote(name), " is named twice");
    BALLAST_RETURN_IF_ERROR(InContext(Cat("output ", Quote(name)), builder.AddOutput(name)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Graph> Check(const Program& program, const Signature& signature) {
  Builder open(program, signature.weights, signature.sizes, std::nullopt);
  absl::Status status = Build(program, open);
  if (status.ok()) return std::move(open).Finish();
  if (!open.needs_fixed_axes()) return status;
  // Such a program's result would depend on how its text was divided into steps.
  if (program.FirstToCache()) {
    return InvalidArgument(std::string(status.message()),
                           ", and a program with a KV cache must keep its tokens apart");
  }
  Builder fixed(program, signature.weights, signature.sizes, signature.request);
  BALLAST_RETURN_IF_ERROR(Build(program, fixed));
  return std::move(fixed).Finish();
}

Graph Simplify(Graph graph, bool will_fuse, int64_t most_constant_bytes) {
  graph = DropDead(MergeRepeats(std::move(graph)));
  if (will_fuse) graph = PoolEarly(MergeRepeats(SplitLinears(FindAdapters(std::move(graph)))));
  return FoldConstants(std::move(graph), most_constant_bytes);
}

Graph Fuse(Graph graph) {
  graph = FuseLinears(FuseRouters(FuseAdapters(std::move(graph))));
  return FuseExperts(FuseMaps(FuseAttention(std::move(graph))));
}

}  // namespace ballast
