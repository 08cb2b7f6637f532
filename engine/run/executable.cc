#include "engine/run/executable.h"

#include <algorithm>
#include <atomic>

#include "engine/program/arena.h"
#include "engine/program/fusion.h"

namespace ballast {
namespace {

// How much the arena grows for each token, judged where alignment no longer matters.
absl::StatusOr<int64_t> BytesPerToken(const CheckedProgram& program) {
  constexpr int64_t kTokens = 256;
  BALLAST_ASSIGN_OR_RETURN(const ArenaLayout none, ArenaLayout::Make(program, {}));
  BALLAST_ASSIGN_OR_RETURN(const ArenaLayout many,
                           ArenaLayout::Make(program, {.tokens = kTokens, .sequences = 1}));
  return std::max<int64_t>((many.bytes() - none.bytes()) / kTokens, 1);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Executable>> Executable::Make(
    std::shared_ptr<const Program> program, std::span<const WeightLease> leases,
    const RunOptions& options, int64_t value_bytes) {
  static std::atomic<uint64_t> serials = 0;
  auto made = std::make_shared<Executable>();
  made->serial = ++serials;

  std::vector<TensorType> types;
  for (const WeightLease& lease : leases) {
    types.push_back(lease.type());
    made->weights.push_back(lease.matrix());
    made->generations.push_back(lease.generation());
    made->residencies.push_back(lease.residency());
  }
  BALLAST_ASSIGN_OR_RETURN(made->checked, Check(*program, types));
  if (options.fusion) Fuse(*program, made->checked);
  BALLAST_ASSIGN_OR_RETURN(const int64_t token_bytes, BytesPerToken(made->checked));
  made->batch_tokens = std::clamp<int64_t>(value_bytes / token_bytes, 1, options.max_batch_tokens);
  made->program = std::move(program);
  return made;
}

bool Executable::Matches(std::span<const WeightLease> leases) const {
  return std::ranges::equal(residencies, leases, {}, {}, &WeightLease::residency);
}

absl::Status Executable::DescribeFault(const kernels::IndexFault& fault) const {
  const std::string& name = std::get<ops::Gather>(program->ops().at(fault.tag).kind).weight;
  return InvalidArgument("op ", fault.tag, " (gather): index ", fault.index, " is outside the ",
                         weights[program->WeightIndex(name)].rows, " rows of weight ", Quote(name));
}

}  // namespace ballast
