// A program on one device: the routine that runs it, and the rules for its requests.
//
// It holds no lease. Whoever runs it must hold leases that it Matches(); once a weight has been
// replaced or evicted no lease does, so its addresses are never used again.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/backends/backend.h"
#include "engine/graph/graph.h"
#include "engine/graph/program.h"
#include "engine/ops/op.h"
#include "engine/passes/cache_recipe.h"
#include "engine/run/arguments.h"
#include "engine/run/options.h"
#include "engine/run/routine.h"
#include "engine/weights/lease.h"

namespace ballast {

// Roughly how long `device` takes for one node.
double SecondsFor(const Node& node, const BatchShape& shape, const DeviceInfo& device);

// How long a graph takes at most, in a form that is quick enough to apply to every request.
struct Estimate {
  double fixed = 0;
  double per_token = 0;
  double per_sequence = 0;
  double per_score = 0;    // For each token and key.
  double for_weights = 0;  // One token's way through all of them.

  double Seconds(const BatchShape& shape) const;
};

struct Executable {
  // `leases` are those of program->weights().
  static absl::StatusOr<std::shared_ptr<const Executable>> Make(
      std::shared_ptr<const Program> program, std::span<const WeightLease> leases,
      const Arguments& arguments, const RunOptions& options, const DeviceInfo& device,
      Routines& routines);

  bool Matches(std::span<const WeightLease> leases) const;

  // What the nodes' batch rules ask of each request.
  absl::Status Admit(const BatchShape& request) const;

  // The error for a bad index that one of its nodes met.
  absl::Status DescribeFault(const kernels::IndexFault& fault) const;

  // Roughly, of host memory, without its routine.
  int64_t bytes() const;

  uint64_t serial = 0;  // Unique in the process.
  std::shared_ptr<const Program> program;
  std::shared_ptr<const Routine> routine;
  const Graph& graph = routine->graph;

  Cut cut = Cut::kAnywhere;
  bool mergeable = false;  // Requests may share a batch.
  // Of a model's many layers that ask the same, only the first.
  std::vector<std::pair<const Node*, BatchRule::Admit*>> admitting;
  int64_t batch_tokens = 1;     // Fewer than the options allow, if its values are large.
  int64_t batch_sequences = 1;  // Likewise. Empty ones count.
  Estimate estimate;

  std::vector<kernels::Adapter> adapters;          // Data for its routine.
  std::shared_ptr<const WeightVersions> versions;  // Workspaces that it fills share them.
  std::string weights_version;                     // A digest of those. Empty without weights.
  CacheRecipe recipe;
  std::vector<uint64_t> residencies;
};

}  // namespace ballast
