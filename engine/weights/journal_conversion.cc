#include "engine/weights/journal_conversion.h"

#include <algorithm>
#include <array>

namespace ballast {
namespace {

constexpr auto kLayoutNames = std::to_array<std::string_view>(
    {"transposed", "bytes", "packed", "gptq", "awq", "mxfp4", "column_order"});
constexpr auto kZeroShiftNames = std::to_array<std::string_view>({"none", "each", "by_words"});

Json StoredToJson(const StoredTensor& tensor) {
  Json json = {{"offset", tensor.offset},
               {"dtype", Info(tensor.type.dtype()).name},
               {"shape", tensor.type.shape()}};
  if (tensor.file.empty()) return json;
  const FileStamp& stamp = tensor.stamp;
  json.update({{"file", tensor.file},
               {"size", stamp.size},
               {"mtime_ns", stamp.modified_ns},
               {"ctime_ns", stamp.changed_ns},
               {"inode", stamp.inode}});
  return json;
}

bool StoredFromJson(const Json& json, StoredTensor& tensor) {
  const std::optional<DType> dtype = DTypeFromName(json.at("dtype").get<std::string>());
  if (!dtype) return false;
  const absl::StatusOr<TensorType> type = TensorType::Make(*dtype, json.at("shape").get<Shape>());
  if (!type.ok()) return false;
  tensor.type = *type;
  json.at("offset").get_to(tensor.offset);
  if (!json.contains("file")) return true;
  json.at("file").get_to(tensor.file);
  json.at("size").get_to(tensor.stamp.size);
  json.at("mtime_ns").get_to(tensor.stamp.modified_ns);
  json.at("ctime_ns").get_to(tensor.stamp.changed_ns);
  json.at("inode").get_to(tensor.stamp.inode);
  return true;
}

template <class Enum>
bool EnumFromJson(const Json& json, std::span<const std::string_view> names, Enum& value) {
  const auto found = std::ranges::find(names, json.get<std::string>());
  if (found == names.end()) return false;
  value = static_cast<Enum>(found - names.begin());
  return true;
}

}  // namespace

Json ConversionToJson(const Conversion& conversion) {
  Json json = {{"layout", kLayoutNames[static_cast<size_t>(conversion.layout)]},
               {"bits", conversion.bits},
               {"tile_rows", conversion.tile_rows},
               {"tile_columns", conversion.tile_columns},
               {"zero_shift", kZeroShiftNames[static_cast<size_t>(conversion.zero_shift)]},
               {"codes", StoredToJson(conversion.codes)}};
  if (conversion.scales) json["scales"] = StoredToJson(*conversion.scales);
  if (conversion.zeros) json["zeros"] = StoredToJson(*conversion.zeros);
  if (conversion.groups) json["groups"] = StoredToJson(*conversion.groups);
  return json;
}

std::shared_ptr<const Conversion> ConversionFromJson(const Json& json) {
  Conversion made;
  json.at("bits").get_to(made.bits);
  json.at("tile_rows").get_to(made.tile_rows);
  json.at("tile_columns").get_to(made.tile_columns);
  const auto read_optional = [&](const char* key, std::optional<StoredTensor>& tensor) {
    return !json.contains(key) || StoredFromJson(json.at(key), tensor.emplace(StoredTensor()));
  };
  const bool is_known = EnumFromJson(json.at("layout"), kLayoutNames, made.layout) &&
                        EnumFromJson(json.at("zero_shift"), kZeroShiftNames, made.zero_shift) &&
                        StoredFromJson(json.at("codes"), made.codes) &&
                        read_optional("scales", made.scales) &&
                        read_optional("zeros", made.zeros) && read_optional("groups", made.groups);
  return is_known ? std::make_shared<const Conversion>(std::move(made)) : nullptr;
}

}  // namespace ballast
