#include "engine/io/model.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "engine/base/text.h"
#include "engine/io/safetensors.h"

namespace ballast {
namespace {

// What a folder's model is looked for as, in order. The last few are there for their errors, which
// say what such a file is.
constexpr auto kModelPatterns = std::to_array<std::array<std::string_view, 2>>({
    {"model.safetensors.index.json"},
    {"model.safetensors"},
    {"*.safetensors.index.json"},
    {"*.gguf", "*.safetensors"},
    {"pytorch_model.bin", "pytorch_model-00001-*.bin"},
    {"*.pt", "*.pth"},
});

// A name such as "model-00002-of-00003.gguf".
struct ShardName {
  std::string stem;
  int number = 0;  // From 1.
  int count = 0;
  std::string extension;

  static std::optional<ShardName> Parse(const std::string& path) {
    constexpr size_t kDigits = 5;
    constexpr std::string_view kOf = "-of-";
    const size_t of = path.rfind(kOf);
    if (of == std::string::npos || of < kDigits || path.find('/', of) != std::string::npos) {
      return std::nullopt;
    }
    const std::string number = path.substr(of - kDigits, kDigits);
    const std::string count = path.substr(of + kOf.size(), kDigits);
    if (std::ranges::count_if(number + count, absl::ascii_isdigit) != 2 * kDigits) {
      return std::nullopt;
    }
    return ShardName{path.substr(0, of - kDigits), std::stoi(number), std::stoi(count),
                     path.substr(of + kOf.size() + kDigits)};
  }

  std::string Sibling(int sibling) const {
    return absl::StrFormat("%s%05d-of-%05d%s", stem, sibling, count, extension);
  }
};

// `name` in the folder of `path`: of the link, if that is one, and not of its target.
std::string Beside(const std::string& path, const std::string& name) {
  return name.starts_with('/') ? name : path.substr(0, path.rfind('/') + 1) + name;
}

absl::StatusOr<std::string> FindModelIn(const Roots& roots, const std::string& folder) {
  BALLAST_ASSIGN_OR_RETURN(const std::vector<std::string> names, roots.List(folder));
  for (const auto& [pattern, other_pattern] : kModelPatterns) {
    std::set<std::string> models;
    for (const std::string& name : names) {
      const std::string lower = absl::AsciiStrToLower(name);
      if (name.starts_with('.')) continue;  // Such as macOS's "._model.gguf".
      if (!MatchesPattern(lower, pattern) && !MatchesPattern(lower, other_pattern)) continue;
      const std::optional<ShardName> shard = ShardName::Parse(name);
      if (shard && lower.ends_with(".safetensors") && shard->count > 1) {
        return absl::NotFoundError(Cat(Quote(folder), " holds the shard ", Quote(name),
                                       " and no model.safetensors.index.json"));
      }
      models.insert(shard ? shard->Sibling(1) : name);
    }
    if (models.size() == 1) return Cat(folder, folder.ends_with('/') ? "" : "/", *models.begin());
    if (models.size() > 1) {
      return InvalidArgument(Quote(folder), " holds ", models.size(),
                             " models, so name one: ", Quote(absl::StrJoin(models, ", ")));
    }
  }
  return absl::NotFoundError(Cat(Quote(folder), " holds no GGUF or safetensors file"));
}

absl::StatusOr<ModelFile> ReadFile(const Roots& roots, const std::string& path, FileFormat format) {
  BALLAST_ASSIGN_OR_RETURN(const File file, roots.Open(path));
  BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, file.SettledStamp());
  BALLAST_ASSIGN_OR_RETURN(const FileFormat found, IdentifyFile(file));
  if (found != format) {
    return InvalidArgument(Quote(path), " is not ",
                           format == FileFormat::kGguf ? "GGUF" : "safetensors",
                           ", as the model's other files are");
  }
  BALLAST_ASSIGN_OR_RETURN(TensorFile contents, ReadTensorFile(file, format));
  return ModelFile{path, stamp, std::move(contents)};
}

// Adds `file` as one of several shards. Only the first one's metadata is kept.
absl::Status AddShard(ModelFile file, std::map<std::string, size_t>& owners, Model& model) {
  if (!model.files.empty()) std::string().swap(file.contents.metadata);
  for (const FileTensor& tensor : file.contents.tensors) {
    const auto [owner, added] = owners.emplace(tensor.name, model.files.size());
    if (!added) {
      return InvalidArgument("tensor ", Quote(tensor.name), " is in both ",
                             Quote(model.files[owner->second].path), " and ", Quote(file.path));
    }
  }
  if (std::ssize(owners) > TensorFile::kMaxTensors) {
    return InvalidArgument("the model has over ", TensorFile::kMaxTensors, " tensors");
  }
  model.files.push_back(std::move(file));
  return absl::OkStatus();
}

absl::Status CheckShard(const ModelFile& file, int number, int count, const TensorFile& first) {
  const TensorFile& shard = file.contents;
  if (shard.split_number + 1 != number || shard.split_count != count) {
    return InvalidArgument(Quote(file.path), " says that it is shard ", shard.split_number + 1,
                           " of ", shard.split_count);
  }
  // Some writers pad every shard as the first says, and say so in the first alone.
  if (shard.alignment != first.alignment) {
    return InvalidArgument(Quote(file.path), " has alignment ", shard.alignment,
                           " and the first shard ", first.alignment,
                           ", so it is not certain where its data starts");
  }
  return absl::OkStatus();
}

absl::StatusOr<Model> ReadGgufSet(const Roots& roots, const std::string& path) {
  BALLAST_ASSIGN_OR_RETURN(ModelFile named, ReadFile(roots, path, FileFormat::kGguf));
  Model model;
  if (named.contents.split_count <= 1) {  // A merged file keeps its split keys, with a count of 0.
    model.files.push_back(std::move(named));
    return model;
  }
  const std::optional<ShardName> name = ShardName::Parse(path);
  if (!name) {
    return InvalidArgument(Quote(path), " is shard ", named.contents.split_number + 1, " of ",
                           named.contents.split_count, ", and the others cannot be found: its ",
                           "name does not end like -00001-of-00002.gguf");
  }
  BALLAST_RETURN_IF_ERROR(CheckShard(named, name->number, name->count, named.contents));
  std::map<std::string, size_t> owners;
  for (int number = 1; number <= name->count; ++number) {
    BALLAST_ASSIGN_OR_RETURN(ModelFile file,
                             ReadFile(roots, name->Sibling(number), FileFormat::kGguf));
    BALLAST_RETURN_IF_ERROR(
        CheckShard(file, number, name->count, (number == 1 ? file : model.files[0]).contents));
    BALLAST_RETURN_IF_ERROR(AddShard(std::move(file), owners, model));
  }
  const int64_t stated = model.files[0].contents.split_tensors;
  if (stated >= 0 && stated != std::ssize(owners)) {
    return InvalidArgument("the shards of ", Quote(path), " hold ", owners.size(),
                           " tensors, and the first says that there are ", stated);
  }
  return model;
}

absl::StatusOr<Model> ReadShards(const Roots& roots, const File& index_file) {
  BALLAST_ASSIGN_OR_RETURN(const SafetensorsIndex index, ReadSafetensorsIndex(index_file));
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : index) shards.insert(shard);

  Model model;
  std::map<std::string, size_t> owners;
  for (const std::string& shard : shards) {
    BALLAST_ASSIGN_OR_RETURN(ModelFile file, ReadFile(roots, Beside(index_file.path(), shard),
                                                      FileFormat::kSafetensors));
    // Where shards repeat a tensor, the index says which copy counts.
    std::erase_if(file.contents.tensors, [&](const FileTensor& tensor) {
      const auto listed = index.find(tensor.name);
      return listed != index.end() && listed->second != shard;
    });
    BALLAST_RETURN_IF_ERROR(AddShard(std::move(file), owners, model));
  }
  for (const auto& [tensor, shard] : index) {
    if (!owners.contains(tensor)) {
      return InvalidArgument(Quote(index_file.path()), " puts tensor ", Quote(tensor), " in ",
                             Quote(shard), ", which does not have it");
    }
  }
  return model;
}

absl::Status AddDocumentsBeside(const Roots& roots, const std::string& path, Model& model) {
  BALLAST_ASSIGN_OR_RETURN(auto documents, ReadDocuments(roots, Beside(path, "")));
  std::ranges::move(documents, std::back_inserter(model.documents));
  for (const ModelFile& read : model.files) {
    BALLAST_ASSIGN_OR_RETURN(const File file, roots.Open(read.path));
    BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, file.Stamp());
    if (stamp == read.stamp) continue;
    return Error(Reason::kSourceChanged, path, Cat(Quote(read.path), " changed while it was read"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Model> ReadModel(const Roots& roots, std::string_view path) {
  BALLAST_ASSIGN_OR_RETURN(Roots::Located located, roots.Locate(path));
  if (located.is_folder) {
    BALLAST_ASSIGN_OR_RETURN(located.path, FindModelIn(roots, located.path));
  }
  BALLAST_ASSIGN_OR_RETURN(const File file, roots.Open(located.path));
  BALLAST_ASSIGN_OR_RETURN(const FileFormat format, IdentifyFile(file));

  Model model;
  if (format == FileFormat::kGguf) {
    BALLAST_ASSIGN_OR_RETURN(model, ReadGgufSet(roots, file.path()));
  } else if (format == FileFormat::kSafetensorsIndex) {
    BALLAST_ASSIGN_OR_RETURN(model, ReadShards(roots, file));
  } else {
    BALLAST_ASSIGN_OR_RETURN(model.files.emplace_back(), ReadFile(roots, file.path(), format));
  }
  BALLAST_ASSIGN_OR_RETURN(const Roots::Located first,
                           roots.Locate(model.files.empty() ? file.path() : model.files[0].path));
  model.source = first.resolved;
  model.documents.push_back(
      {"metadata", model.files.empty() ? "{}" : std::move(model.files[0].contents.metadata)});
  if (format != FileFormat::kGguf) {
    BALLAST_RETURN_IF_ERROR(AddDocumentsBeside(roots, file.path(), model));
  }
  return model;
}

}  // namespace ballast
