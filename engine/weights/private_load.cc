#include "engine/weights/private_load.h"

#include <algorithm>

#include "engine/io/json.h"

namespace ballast {

bool IsAdapter(const Model& model) {
  const auto document = [&](std::string_view name) {
    return std::ranges::find(model.documents, name, &ModelDocument::name);
  };
  if (document("adapter_config.json") != model.documents.end()) {
    return std::ranges::all_of(model.files, [](const ModelFile& file) {
      return file.path.substr(file.path.rfind('/') + 1).starts_with("adapter_model");
    });
  }
  const absl::StatusOr<Json> metadata = ParseObject(document("metadata")->data);
  return metadata.ok() && Member(*metadata, "general.type") == "adapter";
}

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
