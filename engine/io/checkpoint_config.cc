#include "engine/io/checkpoint_config.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "engine/base/text.h"
#include "engine/io/json.h"

namespace ballast {
namespace {

using Method = CheckpointConfig::Method;
constexpr int64_t kAll = CheckpointConfig::kAll;

// Each is tried on each Linear.
constexpr size_t kMaxTiles = 64;

// Their stacks of experts are [experts, k, n].
constexpr auto kTransposingModels = std::to_array<std::string_view>(
    {"gpt_oss", "openai_privacy_filter", "aria", "aria_text", "ergo"});

// A Linear's own tensors show whether it was left out.
constexpr std::string_view kLayerLists =
    "modules_to_not_convert modules_to_convert ignored_layers ignore targets lm_head "
    "block_name_to_quantize modules_in_block_to_quantize to_quant_block_names quant_block_list";
// Activations and the KV cache are computed without this rounding, and so more exactly.
constexpr std::string_view kActivationKeys =
    "activation_scheme input_activations output_activations kv_cache_scheme";
constexpr std::string_view kCalibrationKeys =
    "act_group_aware amp autoround_version batch_size cache_block_outputs damp_* dataset enable_* "
    "fallback gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr minmax_lr model_seqlen "
    "module_name_preceding_first_block mse nsamples observer observer_kwargs pad_token_id seqlen "
    "tokenizer true_sequential model_file_base_name model_name_or_path provider meta "
    "global_compression_ratio quantization_status";
constexpr std::string_view kKernelKeys =
    "dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length "
    "modules_to_fuse pack_impl use_cuda_fp16 use_exllama";
// The zeros, the scales and each column's group are stored, and say the same.
constexpr std::string_view kStoredKeys =
    "sym zero_point desc_act static_groups actorder scale_dtype zp_dtype";

// One object of the configuration, and which of its keys are accounted for. Null counts as absent.
class ConfigSection {
 public:
  ConfigSection(const Json& json, std::string path) : json_(json), path_(std::move(path)) {}

  const Json& json() const { return json_; }

  const Json& Take(const std::string& key) {
    taken_.insert(key);
    return Member(json_, key.c_str());
  }

  ConfigSection Section(const std::string& key) { return {Take(key), Cat(path_, ".", key)}; }

  // In lower case; empty if it is absent. `allowed` has words between spaces.
  absl::StatusOr<std::string> Choose(const std::string& key, std::string_view allowed) {
    const Json& value = Take(key);
    if (value.is_null()) return "";
    std::string word =
        absl::AsciiStrToLower(value.is_string() ? value.get<std::string>() : value.dump());
    const std::vector<std::string> words = WordsOf(allowed);
    if (std::ranges::count(words, word) > 0) return word;
    return Refusal(key, Cat("only ", absl::StrJoin(words, " or "), " is supported"));
  }

  absl::Status NeedEmpty(const std::string& key) {
    return Take(key).empty() ? absl::OkStatus() : Refusal(key, "that is not supported");
  }

  absl::Status Refusal(const std::string& key, std::string_view why) const {
    const std::string value = Member(json_, key.c_str()).dump();
    return absl::UnimplementedError(
        Cat(Quote(Cat(path_, ".", key)), " is ", Quote(value), ", and ", why));
  }

  // Refuses what was not taken, and is known neither to every method nor as `idle`.
  absl::Status Finish(std::string_view idle = "") const {
    if (!json_.is_object()) return InvalidArgument(Quote(path_), " is not an object");
    const std::vector<std::string> patterns =
        WordsOf(Cat(idle, " ", kLayerLists, " ", kActivationKeys, " ", kCalibrationKeys, " ",
                    kKernelKeys, " ", kStoredKeys));
    for (const auto& entry : json_.get_ref<const Json::object_t&>()) {
      const auto matches = [&](const std::string& pattern) {
        return MatchesPattern(entry.first, pattern);
      };
      if (entry.second.is_null() || taken_.contains(entry.first)) continue;
      if (std::ranges::none_of(patterns, matches))
        return Refusal(entry.first, "that setting is not understood");
    }
    return absl::OkStatus();
  }

  // For a key that names one of several sections.
  std::vector<std::string> Keys() const {
    std::vector<std::string> keys;
    if (!json_.is_object()) return keys;
    for (const auto& entry : json_.get_ref<const Json::object_t&>()) keys.push_back(entry.first);
    return keys;
  }

 private:
  static std::vector<std::string> WordsOf(std::string_view text) {
    return absl::StrSplit(std::string(text), ' ', absl::SkipEmpty());
  }

  const Json& json_;
  std::string path_;
  std::set<std::string> taken_;
};

bool IsPositive(const Json& value) { return value.is_number_integer() && value.get<int64_t>() > 0; }

absl::Status ReadGroupSize(ConfigSection& section, CheckpointConfig& config) {
  const Json& size = section.Take("group_size");
  if (size.is_null()) return absl::OkStatus();
  if (size != -1 && !IsPositive(size)) return section.Refusal("group_size", "that is not a size");
  config.tiles.emplace(1, size == -1 ? kAll : size.get<int64_t>());
  return absl::OkStatus();
}

absl::Status ReadBlockSize(ConfigSection& section, const std::string& key,
                           CheckpointConfig& config) {
  Json size = section.Take(key);
  if (size.is_null()) return absl::OkStatus();
  if (size.is_string()) {  // Such as "128x128".
    std::string list = size.get<std::string>();
    std::ranges::replace(list, 'x', ',');
    size = ParseObject(Cat("{\"size\":[", list, "]}")).value_or(Json::object())["size"];
  }
  if (!size.is_array() || size.size() != 2 || !IsPositive(size[0]) || !IsPositive(size[1])) {
    return section.Refusal(key, "that is not two sizes");
  }
  config.tiles.emplace(size[0].get<int64_t>(), size[1].get<int64_t>());
  return absl::OkStatus();
}

absl::Status ReadFp8Config(ConfigSection& section, CheckpointConfig& config) {
  config.tiles = {{kAll, kAll}, {1, kAll}};
  BALLAST_RETURN_IF_ERROR(ReadBlockSize(section, "weight_block_size", config));
  BALLAST_RETURN_IF_ERROR(section.Choose("fmt", "e4m3").status());
  BALLAST_RETURN_IF_ERROR(section.Choose("scale_fmt", "float ue8m0").status());
  BALLAST_RETURN_IF_ERROR(section.Choose("expert_dtype", "fp8").status());
  return section.Finish();
}

// What AWQ and GPTQ have in common. `dynamic` has other settings for the layers that match its
// keys.
absl::Status ReadGroups(ConfigSection& section, std::string_view bits, CheckpointConfig& config) {
  constexpr int64_t kDefaultGroup = 128;
  if (section.Take("group_size").is_null()) config.tiles.emplace(1, kDefaultGroup);
  BALLAST_RETURN_IF_ERROR(ReadGroupSize(section, config));
  BALLAST_RETURN_IF_ERROR(section.Choose("bits", bits).status());
  BALLAST_RETURN_IF_ERROR(section.Choose("pack_dtype", "int32").status());
  BALLAST_RETURN_IF_ERROR(section.Choose("data_type", "int").status());
  ConfigSection dynamic = section.Section("dynamic");
  for (const std::string& pattern : dynamic.Keys()) {
    ConfigSection layers = dynamic.Section(pattern);
    if (pattern.starts_with("-:")) continue;  // These are not quantized.
    BALLAST_RETURN_IF_ERROR(ReadGroupSize(layers, config));
    BALLAST_RETURN_IF_ERROR(layers.Choose("bits", bits).status());
    BALLAST_RETURN_IF_ERROR(layers.Finish());
  }
  return absl::OkStatus();
}

absl::Status ReadAwqConfig(ConfigSection& section, CheckpointConfig& config) {
  BALLAST_RETURN_IF_ERROR(ReadGroups(section, "4", config));
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    BALLAST_RETURN_IF_ERROR(section.Choose(key, "gemm").status());
  }
  if (section.Take("backend") == "llm-awq")
    return section.Refusal("backend", "its layout is not supported");
  BALLAST_RETURN_IF_ERROR(section.Choose("method", "awq").status());
  return section.Finish();
}

absl::Status ReadGptqConfig(ConfigSection& section, CheckpointConfig& config) {
  BALLAST_RETURN_IF_ERROR(ReadGroups(section, "4 8", config));
  BALLAST_RETURN_IF_ERROR(section.Choose("is_marlin_format", "false").status());
  BALLAST_RETURN_IF_ERROR(section.Choose("method", "gptq").status());
  BALLAST_ASSIGN_OR_RETURN(const std::string format, section.Choose("format", "gptq gptq_v2"));
  BALLAST_ASSIGN_OR_RETURN(const std::string stored,
                           section.Choose("checkpoint_format", "gptq gptq_v2"));
  if ((stored.empty() ? format : stored) != "gptq_v2") {
    const std::string writers = Member(section.Take("meta"), "quantizer").dump();
    const bool by_words = writers.find("gptqmodel:") != std::string::npos;
    config.zero_shift = by_words ? Conversion::ZeroShift::kByWords : Conversion::ZeroShift::kEach;
  }
  return section.Finish("backend");
}

constexpr std::string_view kCompressedFormats =
    "pack-quantized int-quantized float-quantized naive-quantized";

// Returns whether they are symmetric.
absl::StatusOr<bool> ReadCompressedWeights(ConfigSection& weights, CheckpointConfig& config) {
  BALLAST_ASSIGN_OR_RETURN(const std::string type, weights.Choose("type", "int float"));
  const bool is_float = type == "float";
  BALLAST_RETURN_IF_ERROR(weights.Choose("num_bits", is_float ? "8" : "4 8").status());
  BALLAST_RETURN_IF_ERROR(weights.Choose("dynamic", "false").status());
  BALLAST_ASSIGN_OR_RETURN(const std::string symmetric,
                           weights.Choose("symmetric", is_float ? "true" : "true false"));
  BALLAST_ASSIGN_OR_RETURN(const std::string strategy,
                           weights.Choose("strategy", "tensor channel group block"));
  if (strategy == "channel") config.tiles.emplace(1, kAll);
  if (strategy == "tensor" || strategy.empty()) config.tiles.emplace(kAll, kAll);
  BALLAST_RETURN_IF_ERROR(ReadGroupSize(weights, config));
  BALLAST_RETURN_IF_ERROR(ReadBlockSize(weights, "block_structure", config));
  BALLAST_RETURN_IF_ERROR(weights.Finish());
  return symmetric != "false";
}

absl::Status ReadCompressedConfig(ConfigSection& section, CheckpointConfig& config) {
  BALLAST_ASSIGN_OR_RETURN(
      const std::string format,
      section.Choose("format", Cat(kCompressedFormats, " mixed-precision dense")));
  BALLAST_RETURN_IF_ERROR(section.NeedEmpty("transform_config"));
  BALLAST_RETURN_IF_ERROR(section.NeedEmpty("moe_sparsity_config"));
  BALLAST_RETURN_IF_ERROR(section.Section("sparsity_config").Choose("format", "dense").status());
  ConfigSection groups = section.Section("config_groups");
  config.needs_zeros = true;
  for (const std::string& name : groups.Keys()) {
    ConfigSection group = groups.Section(name);
    ConfigSection weights = group.Section("weights");
    if (!weights.json().is_null()) {
      if (format == "dense")
        return section.Refusal("format", "so the weights have yet to be rounded");
      BALLAST_RETURN_IF_ERROR(group.Choose("format", kCompressedFormats).status());
      BALLAST_ASSIGN_OR_RETURN(const bool symmetric, ReadCompressedWeights(weights, config));
      config.needs_zeros = config.needs_zeros && !symmetric;
    }
    BALLAST_RETURN_IF_ERROR(group.Finish("format"));
  }
  return section.Finish("version");
}

absl::Status ReadQuantization(ConfigSection section, CheckpointConfig& config) {
  BALLAST_ASSIGN_OR_RETURN(const std::string method,
                           section.Choose("quant_method", "fp8 awq gptq compressed-tensors mxfp4"));
  if (method.empty()) {
    return absl::UnimplementedError(
        Cat("its quantization has no quant_method: ", Quote(section.json().dump())));
  }
  config.method = method == "fp8"     ? Method::kFp8
                  : method == "awq"   ? Method::kAwq
                  : method == "gptq"  ? Method::kGptq
                  : method == "mxfp4" ? Method::kMxfp4
                                      : Method::kCompressedTensors;
  if (config.method == Method::kFp8) return ReadFp8Config(section, config);
  if (config.method == Method::kAwq) return ReadAwqConfig(section, config);
  if (config.method == Method::kGptq) return ReadGptqConfig(section, config);
  return config.method == Method::kMxfp4 ? section.Finish() : ReadCompressedConfig(section, config);
}

}  // namespace

absl::StatusOr<CheckpointConfig> ReadCheckpointConfig(std::string_view text) {
  CheckpointConfig config;
  const absl::StatusOr<Json> json = ParseObject(text);
  // Python writes more than JSON, such as Infinity, and other faults are for a model to report.
  if (!json.ok() && text.find("quant_method") == std::string_view::npos) return config;
  BALLAST_RETURN_IF_ERROR(json.status());

  const Json& model_type = Member(*json, "model_type");
  config.has_transposed_experts =
      model_type.is_string() &&
      std::ranges::count(kTransposingModels, model_type.get<std::string>()) > 0;
  for (const Json* object : {&*json, &Member(*json, "text_config")}) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (config.method != Method::kNone || Member(*object, key).empty()) continue;
      BALLAST_RETURN_IF_ERROR(ReadQuantization({Member(*object, key), key}, config));
    }
  }
  if (config.tiles.size() <= kMaxTiles) return config;
  return InvalidArgument("its quantization has over ", kMaxTiles, " sizes of groups");
}

}  // namespace ballast
