#include "server/services/model_registry.h"

#include <algorithm>

#include "engine/weights/weights.h"

namespace ballast::server {
namespace {

absl::Status CheckStateless(const Program& program) {
  const std::optional<int> caching = program.FirstToCache();
  if (!caching) return absl::OkStatus();
  return InvalidArgument(program.Label(*caching), " has a KV cache, but a model has no state");
}

// A model's description has -1 for any dimension that a request chooses.
std::vector<NamedValueType> InputsOf(const Program& program) {
  std::vector<NamedValueType> inputs = program.inputs();
  for (NamedValueType& input : inputs) std::ranges::replace_if(input.type.shape, StandsForSize, -1);
  return inputs;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Model>> ModelRegistry::Publish(
    const std::string& name, const std::shared_ptr<const Program>& program) {
  BALLAST_RETURN_IF_ERROR(CheckStateless(*program));
  BALLAST_ASSIGN_OR_RETURN(auto outputs, engine_.StoreProgram(program, ""));
  auto model =
      std::make_shared<const Model>(Model{name, InputsOf(*program), std::move(outputs), program});
  const std::scoped_lock lock(mutex_);
  if (std::ssize(published_) >= limits_.max_models && !published_.contains(name)) {
    return absl::ResourceExhaustedError(
        Cat(published_.size(), " models are published, which is --max_models"));
  }
  int64_t bytes = program->bytes();
  for (const auto& [other, held] : published_) bytes += other == name ? 0 : held->program->bytes();
  if (bytes > max_bytes_) {
    return absl::ResourceExhaustedError(Cat("published programs would take ", ByteCount(bytes),
                                            ", and --program_cache_bytes is ",
                                            ByteCount(max_bytes_)));
  }
  return published_[name] = std::move(model);
}

absl::Status ModelRegistry::Unpublish(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  if (published_.erase(name) == 1) return absl::OkStatus();
  return absl::NotFoundError(Cat("no model is published as ", Quote(name)));
}

std::shared_ptr<const Model> ModelRegistry::PublishedAfter(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  const auto next = published_.upper_bound(name);
  return next == published_.end() ? nullptr : next->second;
}

absl::StatusOr<std::shared_ptr<const Model>> ModelRegistry::Find(const std::string& name,
                                                                 TokenId token) const {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = published_.find(name); found != published_.end()) return found->second;
  }
  const absl::StatusOr<WeightInfo> weight = engine_.weights().Get(name, "", token);
  if (absl::IsNotFound(weight.status())) {
    return absl::NotFoundError(Cat("there is no published model or weight ", Quote(name)));
  }
  if (!weight.ok()) return weight.status();
  const TensorType& type = weight->type;
  if (type.rank() != 2 || !IsWeightFormat(type.dtype())) {
    return absl::NotFoundError(Cat("weight ", Quote(name), " is ", type.ToString(),
                                   ", and only a float or quantized matrix is a model"));
  }
  return std::make_shared<const Model>(
      Model{.name = name,
            .inputs = {{"x", {DType::kF32, {kTokensAxis, type.columns()}}}},
            .outputs = {{"y", {DType::kF32, {kTokensAxis, type.rows()}}}}});
}

absl::StatusOr<Model> ModelRegistry::Check(const std::string& name, TokenId token) const {
  BALLAST_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> found, Find(name, token));
  Model model = *found;
  if (model.program) {
    BALLAST_ASSIGN_OR_RETURN(model.outputs, engine_.StoreProgram(model.program, ""));
  }
  return model;
}

}  // namespace ballast::server
