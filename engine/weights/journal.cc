#include "engine/weights/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "engine/weights/checksum.h"

namespace ballast {
namespace {

using Json = nlohmann::json;

constexpr std::array<std::string_view, 4> kKindNames = {"put", "pin", "unpin", "delete"};
constexpr std::string_view kCommit = R"({"op":"commit"})";
constexpr size_t kCrcBytes = 9;  // Eight digits and a space.
constexpr int64_t kReservedBytes = int64_t{1} << 20;

std::string Line(std::string_view json) {
  return Cat(absl::StrFormat("%08x ", Crc32(BytesOf(json))), json, "\n");
}

std::string ToJson(const WeightChange& change) {
  const WeightSpec& spec = change.spec;
  Json json = {{"op", kKindNames[static_cast<size_t>(change.kind)]},
               {"device", change.device},
               {"name", spec.name}};
  if (change.kind != WeightChange::Kind::kPut) return json.dump();
  const Origin& origin = *spec.origin;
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
  }
  return json.dump();
}

// Throws Json::exception for a missing or mistyped field.
std::optional<WeightChange> FromJson(const Json& json) {
  const auto* kind = std::ranges::find(kKindNames, json.at("op").get<std::string>());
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
  } else {
    json.at("sha256").get_to(spec.sha256);
  }
  return change;
}

// `line` ends with its newline.
std::optional<WeightChange> ParseLine(std::string_view line) {
  if (line.size() <= kCrcBytes) return std::nullopt;
  const std::string_view json = line.substr(kCrcBytes, line.size() - kCrcBytes - 1);
  if (line != Line(json)) return std::nullopt;
  try {
    return FromJson(Json::parse(json));
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

Journal::Contents Parse(std::string_view text) {
  const std::string commit = Line(kCommit);
  Journal::Contents contents;
  size_t committed = 0;
  bool maybe_committed = false;  // A damaged line since the last commit may have been one.
  const bool ends_with_commit = text.ends_with(commit);
  while (!text.empty()) {
    const size_t end = text.find('\n');
    // A crash leaves a line short. At a commit's full length, it is the newline that is damaged.
    if (end == std::string_view::npos && !text.starts_with(commit.substr(0, commit.size() - 1))) {
      break;
    }
    const std::string_view line = text.substr(0, std::min(end, text.size() - 1) + 1);
    text.remove_prefix(line.size());
    if (line == commit) {
      committed = contents.changes.size();
      maybe_committed = false;
    } else if (std::optional<WeightChange> change = ParseLine(line)) {
      contents.changes.push_back(*std::move(change));
    } else {
      ++contents.damaged_lines;
      maybe_committed = true;
    }
  }
  if (!maybe_committed) contents.changes.resize(committed);
  contents.whole = ends_with_commit && contents.damaged_lines == 0;
  return contents;
}

std::string Transaction(std::span<const WeightChange* const> changes) {
  std::string text;
  for (const WeightChange* change : changes) text += Line(ToJson(*change));
  return text + Line(kCommit);
}

absl::Status WriteDurably(const File& file, int64_t offset, std::string_view text) {
  BALLAST_RETURN_IF_ERROR(file.Write(offset, BytesOf(text)));
  return file.Sync();
}

}  // namespace

absl::Status SyncFolder(const std::string& folder) {
  BALLAST_ASSIGN_OR_RETURN(const File file, File::Open(folder, O_RDONLY | O_DIRECTORY));
  return file.Sync();
}

absl::StatusOr<Journal::Contents> Journal::Open() {
  absl::StatusOr<File> file = File::Open(path(), O_RDWR);
  if (absl::IsNotFound(file.status())) return Contents();
  BALLAST_ASSIGN_OR_RETURN(file_, std::move(file));
  BALLAST_ASSIGN_OR_RETURN(const std::string text,
                           file_.ReadAll(std::numeric_limits<int64_t>::max()));
  size_ = std::ssize(text);
  lines_ = std::ranges::count(text, '\n');
  ReserveSpace();
  return Parse(text);
}

absl::Status Journal::Append(std::span<const WeightChange* const> changes) {
  BALLAST_RETURN_IF_ERROR(broken_);
  const std::string text = Transaction(changes);
  if (absl::Status status = WriteDurably(file_, size_, text); !status.ok()) {
    // Left there, these lines would be committed by the next transaction.
    if (ftruncate(file_.descriptor(), size_) != 0) broken_ = FileError("repair", path(), errno);
    ReserveSpace();
    return status;
  }
  size_ += std::ssize(text);
  lines_ += std::ssize(changes) + 1;
  ReserveSpace();
  return absl::OkStatus();
}

absl::Status Journal::Rewrite(std::span<const WeightChange* const> changes) {
  const std::string text = Transaction(changes);
  const std::string draft = path() + ".new";
  BALLAST_ASSIGN_OR_RETURN(File file, File::Open(draft, O_RDWR | O_CREAT | O_TRUNC));
  absl::Status status = WriteDurably(file, 0, text);
  if (status.ok() && rename(draft.c_str(), path().c_str()) != 0) {
    status = FileError("replace", path(), errno);
  }
  if (!status.ok()) {
    unlink(draft.c_str());
    return status;
  }
  file_ = std::move(file);
  size_ = std::ssize(text);
  lines_ = std::ssize(changes) + 1;
  ReserveSpace();
  return broken_ = SyncFolder(folder_);
}

void Journal::ReserveSpace() const {
  // Where this fails, deleting needs a free block like any other write.
  fallocate(file_.descriptor(), FALLOC_FL_KEEP_SIZE, size_, kReservedBytes);
}

}  // namespace ballast
