#include "engine/io/tensor_file.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <unordered_set>

#include "engine/base/text.h"
#include "engine/io/cursor.h"
#include "engine/io/gguf.h"
#include "engine/io/safetensors.h"

namespace ballast {
namespace {

using namespace std::string_view_literals;

constexpr int64_t kSampleBytes = 512;
constexpr std::string_view kSpace = " \t\r\n";

struct Lookalike {
  std::string_view start;
  std::string_view description;
};

constexpr std::string_view kPickle =
    "a pickle checkpoint, which can run code and is never loaded; convert it to safetensors";
constexpr std::string_view kOldGgml = "a GGML file from before GGUF; convert it to GGUF";
constexpr std::string_view kUtf16 = "UTF-16 text; if it is an index, save it as UTF-8";

constexpr auto kLookalikes = std::to_array<Lookalike>({
    {"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
    {"/annex/objects/", "a git-annex pointer; fetch the real file with `git annex get`"},
    {"<", "an HTML or XML page, probably the error page of a download that failed"},
    {"PK\3\4",
     "a ZIP archive, like PyTorch's pickle checkpoints, which can run code and are never loaded; "
     "convert it to safetensors"},
    {"\x80\x02", kPickle},
    {"\x80\x03", kPickle},
    {"\x80\x04", kPickle},
    {"\x80\x05", kPickle},
    {"lmgg", kOldGgml},
    {"fmgg", kOldGgml},
    {"tjgg", kOldGgml},
    {"\x93NUMPY", "a NumPy array; upload it from a client"},
    {"\x89HDF", "an HDF5 file; convert it to safetensors"},
    {"\x1f\x8b", "compressed with gzip; unpack it first"},
    {"\x28\xb5\x2f\xfd", "compressed with Zstandard; unpack it first"},
    {"\xff\xfe", kUtf16},
    {"\xfe\xff", kUtf16},
    {"\0\0\0\0\0\0\0\0\0\0\0\0"sv, "blank at its start, like an unfinished download"},
});

std::string_view WithoutLeadingSpace(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpace), text.size()));
}

// safetensors has no magic number: just a length, whose high bytes are zero, and then an object.
bool LooksLikeSafetensors(std::string_view sample) {
  if (sample.size() < 8 || sample.substr(4, 4) != "\0\0\0\0"sv) return false;
  const std::string_view json = WithoutLeadingSpace(sample.substr(8));
  return json.empty() || json.starts_with('{');
}

absl::Status CheckDistinct(const std::vector<FileTensor>& tensors) {
  std::unordered_set<std::string_view> names;
  for (const FileTensor& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      return InvalidArgument("two tensors are named ", Quote(tensor.name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckApart(const std::vector<FileTensor>& tensors) {
  std::vector<const FileTensor*> placed;
  for (const FileTensor& tensor : tensors) {
    if (tensor.unusable.empty() && tensor.type.bytes() > 0) placed.push_back(&tensor);
  }
  std::ranges::sort(placed, {}, &FileTensor::offset);
  for (size_t i = 1; i < placed.size(); ++i) {
    const int64_t end = placed[i - 1]->offset + placed[i - 1]->type.bytes();
    if (end > placed[i]->offset) {
      return InvalidArgument("tensors overlap: ", Quote(placed[i - 1]->name), " ends at byte ", end,
                             ", and ", Quote(placed[i]->name), " starts at ", placed[i]->offset);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorFile> ReadChecked(Cursor cursor, FileFormat format) {
  BALLAST_ASSIGN_OR_RETURN(TensorFile contents, format == FileFormat::kGguf
                                                    ? ReadGguf(cursor)
                                                    : ReadSafetensors(cursor));
  BALLAST_RETURN_IF_ERROR(CheckDistinct(contents.tensors));
  BALLAST_RETURN_IF_ERROR(CheckApart(contents.tensors));
  return contents;
}

}  // namespace

absl::StatusOr<FileFormat> IdentifyFile(const File& file) {
  BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, file.Stamp());
  Cursor cursor(file, stamp.size);
  BALLAST_ASSIGN_OR_RETURN(const std::string_view sample,
                           cursor.Peek(std::min(stamp.size, kSampleBytes)));
  // Some big-endian writers swap the magic number too.
  if (sample.starts_with("GGUF") || sample.starts_with("FUGG")) return FileFormat::kGguf;
  if (LooksLikeSafetensors(sample)) return FileFormat::kSafetensors;
  const std::string unmarked = Unmarked(sample);
  const std::string_view text = WithoutLeadingSpace(unmarked);
  if (text.starts_with('{')) return FileFormat::kSafetensorsIndex;

  const std::string subject = Cat(Quote(file.path()), " is not GGUF or safetensors: it ");
  for (const auto& [start, description] : kLookalikes) {
    if (text.starts_with(start)) return InvalidArgument(subject, "is ", description);
  }
  if (stamp.size < 8) {
    return InvalidArgument(subject, "has only ", stamp.size, " bytes, like an unfinished download");
  }
  return InvalidArgument(subject, "starts with ", Quote(sample.substr(0, 16)));
}

absl::StatusOr<TensorFile> ReadTensorFile(const File& file, FileFormat format) {
  BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, file.Stamp());
  absl::StatusOr<TensorFile> contents = ReadChecked(Cursor(file, stamp.size), format);
  if (!contents.ok()) return InContext(Quote(file.path()), contents.status());
  return contents;
}

}  // namespace ballast
