#include "engine/weights/private_load.h"

namespace ballast {

absl::StatusOr<std::vector<WeightInfo>> LoadPrivate(Catalog& catalog, const LoadRequest& request,
                                                    std::span<const WeightSpec> specs,
                                                    std::span<WeightCache* const> targets,
                                                    const Caller& caller) {
  const Access access = {caller.token, request.may_manage};
  for (const WeightSpec& spec : specs) {
    BALLAST_RETURN_IF_ERROR(catalog.CheckNameIsFree(spec.name, /*is_private=*/true, access));
  }
  std::vector<StagedChange> puts;
  puts.reserve(specs.size() * targets.size());  // So that the jobs can point into it.
  for (WeightCache* cache : targets) {
    std::vector<FillJob> jobs;
    for (const WeightSpec& spec : specs) {
      BALLAST_ASSIGN_OR_RETURN(
          StagedWeight staged,
          cache->StagePrivate(caller.token, spec.name, spec.type, !request.may_manage, caller));
      puts.push_back({{WeightChange::Kind::kPut, cache->device(), spec}, std::move(staged)});
      jobs.push_back({&puts.back().change.spec, puts.back().staged.matrix()});
    }
    BALLAST_RETURN_IF_ERROR(cache->transfer().Fill(jobs, caller));
  }
  for (StagedChange& put : puts) put.change.spec.origin.reset();
  BALLAST_RETURN_IF_ERROR(caller.Check());
  return catalog.CommitPrivate(caller.token, std::move(puts));
}

}  // namespace ballast
