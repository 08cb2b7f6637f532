#include "engine/weights/journal_line.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_format.h"
#include "engine/weights/checksum.h"
#include "engine/weights/journal_conversion.h"

namespace ballast {
namespace {

constexpr std::array<std::string_view, 4> kKindNames = {"put", "pin", "unpin", "delete"};

// A put of a doubted weight. A server that does not know this op drops the weight.
constexpr std::string_view kDoubt = "doubt";

std::string WithCrc(std::string_view json) {
  return Cat(absl::StrFormat("%08x ", Crc32(BytesOf(json))), json, "\n");
}

Json ToJson(const WeightChange& change) {
  const WeightSpec& spec = change.spec;
  Json json = {{"op", kKindNames[static_cast<size_t>(change.kind)]},
               {"device", change.device},
               {"name", spec.name}};
  if (change.kind != WeightChange::Kind::kPut) return json;
  const Origin& origin = *spec.origin;
  if (spec.doubted) json["op"] = kDoubt;
  json["dtype"] = Info(spec.type.dtype()).name;
  json["shape"] = spec.type.shape();
  json["pinned"] = spec.pinned;
  json["file"] = origin.file;
  json["size"] = origin.stamp.size;
  json["offset"] = origin.offset;
  if (spec.crc) json["crc32"] = *spec.crc;
  if (spec.is_upload()) {
    json["sha256"] = spec.sha256;
  } else {
    json["path"] = spec.path;
    json["big_endian"] = origin.big_endian;
    json["mtime_ns"] = origin.stamp.modified_ns;
    json["ctime_ns"] = origin.stamp.changed_ns;
    json["inode"] = origin.stamp.inode;
    if (!spec.preloaded) json["by_client"] = true;
    if (origin.quantized_from) json["quantized_from"] = Info(*origin.quantized_from).name;
    if (origin.conversion) json["conversion"] = ConversionToJson(*origin.conversion);
  }
  return json;
}

// Throws Json::exception for a missing or mistyped field.
std::optional<WeightChange> FromJson(const Json& json) {
  const auto op = json.at("op").get<std::string>();
  const auto* kind = std::ranges::find(kKindNames, op == kDoubt ? "put" : op);
  if (kind == kKindNames.end()) return std::nullopt;
  WeightChange change{.kind = static_cast<WeightChange::Kind>(kind - kKindNames.begin())};
  WeightSpec& spec = change.spec;
  json.at("device").get_to(change.device);
  json.at("name").get_to(spec.name);
  if (change.kind != WeightChange::Kind::kPut) return change;

  const std::optional<DType> dtype = DTypeFromName(json.at("dtype").get<std::string>());
  if (!dtype) return std::nullopt;
  const absl::StatusOr<TensorType> type = TensorType::Make(*dtype, json.at("shape").get<Shape>());
  if (!type.ok()) return std::nullopt;
  spec.type = *type;
  spec.doubted = op == kDoubt;
  json.at("pinned").get_to(spec.pinned);
  Origin& origin = spec.origin.emplace(Origin{});
  json.at("file").get_to(origin.file);
  json.at("size").get_to(origin.stamp.size);
  json.at("offset").get_to(origin.offset);
  if (json.contains("crc32")) spec.crc = json.at("crc32").get<uint32_t>();
  if (json.contains("path")) {
    json.at("path").get_to(spec.path);
    json.at("big_endian").get_to(origin.big_endian);
    json.at("mtime_ns").get_to(origin.stamp.modified_ns);
    json.at("ctime_ns").get_to(origin.stamp.changed_ns);
    json.at("inode").get_to(origin.stamp.inode);
    spec.preloaded = !json.value("by_client", false);
    origin.quantized_from = DTypeFromName(json.value("quantized_from", ""));
    if (json.contains("conversion")) {
      origin.conversion = ConversionFromJson(json.at("conversion"));
      if (!origin.conversion) return std::nullopt;
    }
  } else {
    json.at("sha256").get_to(spec.sha256);
  }
  return change;
}

}  // namespace

std::string JournalLine::Format(const WeightChange& change, int64_t number) {
  Json json = ToJson(change);
  json["line"] = number;
  return WithCrc(json.dump());
}

std::optional<JournalLine> JournalLine::Parse(std::string_view text) {
  if (text == kCommit) return JournalLine();
  if (text.size() <= kCrcDigits + 1) return std::nullopt;
  const std::string_view object = text.substr(kCrcDigits + 1, text.size() - kCrcDigits - 2);
  if (text != WithCrc(object)) return std::nullopt;
  try {
    const Json json = Json::parse(object);
    JournalLine line{FromJson(json)};
    if (json.contains("line")) line.number = json.at("line").get<int64_t>();
    return line.change ? std::optional(std::move(line)) : std::nullopt;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

}  // namespace ballast
