#include "engine/weights/selection.h"

#include <map>

#include "engine/base/text.h"
#include "engine/weights/quantize.h"

namespace ballast {
namespace {

// Each is tried on each tensor. Plain names are looked up instead, and have no limit.
constexpr size_t kMaxPatterns = 1000;

// A list of tensors' names and patterns, each of which must match something.
class TensorFilter {
 public:
  static absl::StatusOr<TensorFilter> Create(std::span<const std::string> items) {
    TensorFilter filter;
    for (const std::string& item : items) {
      const bool added = filter.matched_.emplace(item, false).second;
      if (added && item.find_first_of("*?") != std::string::npos) filter.patterns_.push_back(item);
    }
    if (filter.patterns_.size() <= kMaxPatterns) return filter;
    return InvalidArgument("a load has ", filter.patterns_.size(), " patterns, and the most is ",
                           kMaxPatterns);
  }

  bool Names(const std::string& tensor) const { return matched_.contains(tensor); }

  bool Takes(const std::string& tensor) {
    bool taken = false;
    if (Names(tensor)) taken = matched_[tensor] = true;
    for (const std::string& pattern : patterns_) {
      if (MatchesPattern(tensor, pattern)) taken = matched_[pattern] = true;
    }
    return taken;
  }

  absl::Status CheckAllMatched(std::string_view path) const {
    for (const auto& [item, matched] : matched_) {
      if (!matched) return absl::NotFoundError(Cat(Quote(path), " has no tensor ", Quote(item)));
    }
    return absl::OkStatus();
  }

 private:
  std::map<std::string, bool> matched_;
  std::vector<std::string> patterns_;
};

WeightSpec SpecOf(const Catalog& catalog, const LoadRequest& request, const ModelFile& file,
                  const FileTensor& tensor) {
  return {.name = request.prefix + tensor.name,
          .type = tensor.type,
          .pinned = request.pin,
          .path = request.path,
          .origin = Origin{.source = catalog.referenced_files(),
                           .file = file.path,
                           .stamp = file.stamp,
                           .offset = tensor.offset,
                           .big_endian = file.contents.big_endian,
                           .conversion = tensor.conversion},
          .preloaded = request.preload};
}

}  // namespace

absl::StatusOr<std::vector<WeightSpec>> SelectTensors(const Catalog& catalog, const Model& model,
                                                      const LoadRequest& request,
                                                      const Caller& caller,
                                                      std::vector<LoadResult::Skipped>& skipped) {
  if (request.quantize && !CanQuantizeTo(*request.quantize)) {
    return InvalidArgument("a load can quantize to q8_0, q4_0, f16 or bf16, not to ",
                           Info(*request.quantize).name);
  }
  BALLAST_ASSIGN_OR_RETURN(TensorFilter wanted, TensorFilter::Create(request.tensors));
  BALLAST_ASSIGN_OR_RETURN(TensorFilter kept, TensorFilter::Create(request.keep));
  std::vector<WeightSpec> specs;
  for (const ModelFile& file : model.files) {
    for (const FileTensor& tensor : file.contents.tensors) {
      BALLAST_RETURN_IF_ERROR(caller.Check());
      if (const absl::Status named = CheckWeightName(tensor.name); !named.ok()) {
        return InContext(Quote(file.path), named);
      }
      const bool is_kept = kept.Takes(tensor.name);
      if (!request.tensors.empty() && !wanted.Takes(tensor.name)) continue;
      if (!tensor.unusable.empty()) {
        if (wanted.Names(tensor.name)) {
          return InvalidArgument(Quote(file.path), ": tensor ", Quote(tensor.name),
                                 " cannot be loaded: ", tensor.unusable);
        }
        skipped.push_back({tensor.name, tensor.unusable});
        continue;
      }
      WeightSpec& spec = specs.emplace_back(SpecOf(catalog, request, file, tensor));
      BALLAST_RETURN_IF_ERROR(CheckWeightName(spec.name));
      if (request.quantize && !is_kept && !tensor.conversion &&
          IsQuantizable(tensor.type, *request.quantize)) {
        spec.origin->quantized_from = tensor.type.dtype();
        BALLAST_ASSIGN_OR_RETURN(spec.type,
                                 TensorType::Make(*request.quantize, tensor.type.shape()));
      }
    }
  }
  BALLAST_RETURN_IF_ERROR(wanted.CheckAllMatched(request.path));
  BALLAST_RETURN_IF_ERROR(kept.CheckAllMatched(request.path));
  return specs;
}

}  // namespace ballast
