#include "engine/io/safetensors.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "engine/base/text.h"
#include "engine/io/json.h"
#include "kernels/common.h"

namespace ballast {
namespace {

constexpr const char* kMetadataKey = "__metadata__";

absl::StatusOr<std::vector<int64_t>> Counts(const Json& entry, const char* key) {
  const Json& array = Member(entry, key);
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() && value.get<int64_t>() >= 0;
  };
  if (!array.is_array() || !std::all_of(array.begin(), array.end(), is_count)) {
    return InvalidArgument("its ", key, " must be a list of counts, and is ", Quote(array.dump()));
  }
  return array.get<std::vector<int64_t>>();
}

// Returns how many of the file's bytes the tensor takes.
absl::StatusOr<int64_t> ReadTensor(const Json& entry, const Cursor& cursor, FileTensor& tensor) {
  if (!Member(entry, "dtype").is_string()) return InvalidArgument("it has no dtype");
  const auto& dtype_name = Member(entry, "dtype").get_ref<const std::string&>();
  BALLAST_ASSIGN_OR_RETURN(Shape shape, Counts(entry, "shape"));
  BALLAST_ASSIGN_OR_RETURN(const std::vector<int64_t> range, Counts(entry, "data_offsets"));
  if (range.size() != 2 || range[0] > range[1]) {
    return InvalidArgument("its data_offsets must be a start and an end, and are ",
                           Quote(Member(entry, "data_offsets").dump()));
  }
  const int64_t bytes = range[1] - range[0];
  BALLAST_ASSIGN_OR_RETURN(tensor.offset, cursor.Range(cursor.position(), range[0], bytes));

  const std::optional<DType> dtype = DTypeFromName(absl::AsciiStrToLower(dtype_name));
  if (!dtype || IsQuantized(*dtype)) {
    tensor.unusable = Cat("its dtype, ", Quote(dtype_name), ", is unknown");
    return bytes;
  }
  BALLAST_ASSIGN_OR_RETURN(tensor.type, TensorType::Make(*dtype, std::move(shape)));
  if (tensor.type.bytes() != bytes) {
    return InvalidArgument(tensor.type.ToString(), " takes ", tensor.type.bytes(),
                           " bytes, and its data_offsets span ", bytes);
  }
  return bytes;
}

absl::StatusOr<SafetensorsIndex> ParseIndex(std::string_view text) {
  BALLAST_ASSIGN_OR_RETURN(const Json json, ParseObject(text));
  const Json& weight_map = Member(json, "weight_map");
  if (!weight_map.is_object()) {
    return InvalidArgument("it is JSON, but not a safetensors index: it has no weight_map");
  }
  SafetensorsIndex index;
  for (const auto& [name, shard] : weight_map.get_ref<const Json::object_t&>()) {
    if (!shard.is_string()) return InvalidArgument("it names no file for tensor ", Quote(name));
    index.emplace(name, shard.get<std::string>());
  }
  return index;
}

}  // namespace

absl::StatusOr<TensorFile> ReadSafetensors(Cursor& cursor) {
  BALLAST_ASSIGN_OR_RETURN(const uint64_t length, cursor.Take<uint64_t>());
  BALLAST_ASSIGN_OR_RETURN(const std::string_view text, cursor.Take(length));
  BALLAST_ASSIGN_OR_RETURN(const Json header, ParseObject(text));

  TensorFile file;
  int64_t unclaimed = cursor.size() - cursor.position();
  for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
    if (name == kMetadataKey) {
      if (entry.is_object()) file.metadata = entry.dump();
      continue;
    }
    const absl::StatusOr<int64_t> bytes =
        ReadTensor(entry, cursor, file.tensors.emplace_back(FileTensor{.name = name}));
    if (!bytes.ok()) return InContext(Cat("tensor ", Quote(name)), bytes.status());
    unclaimed = std::max<int64_t>(unclaimed - *bytes, 0);
  }
  // The format forbids this, and it is all that shows a download that was resumed wrongly.
  if (unclaimed > 0) return InvalidArgument(unclaimed, " bytes of its data belong to no tensor");
  std::ranges::stable_sort(file.tensors, {}, &FileTensor::offset);
  return file;
}

absl::StatusOr<SafetensorsIndex> ReadSafetensorsIndex(const File& file) {
  BALLAST_ASSIGN_OR_RETURN(const std::string text, file.ReadAll(Cursor::kMaxHeaderBytes));
  absl::StatusOr<SafetensorsIndex> index = ParseIndex(Unmarked(text));
  if (!index.ok()) return InContext(Quote(file.path()), index.status());
  return index;
}

std::string SafetensorsHeader(const NamedTensorType& tensor, std::string_view key,
                              std::string_view value) {
  Json header;
  header[kMetadataKey][std::string(key)] = value;
  Json& entry = header[tensor.name];
  entry["dtype"] = absl::AsciiStrToUpper(std::string(Info(tensor.type.dtype()).name));
  entry["shape"] = tensor.type.shape();
  entry["data_offsets"] = Shape{0, tensor.type.bytes()};
  std::string text = header.dump();
  const uint64_t length = RoundUp(text.size(), sizeof(uint64_t));
  text.resize(length, ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + text;
}

}  // namespace ballast
