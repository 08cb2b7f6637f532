#include "engine/weights/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "engine/base/log.h"
#include "engine/io/gguf.h"
#include "engine/io/safetensors.h"
#include "engine/weights/checksum.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;
using Kind = WeightChange::Kind;

constexpr int kVersion = 1;

// The journal is rewritten when it has this many more lines than twice the weights.
constexpr int64_t kSpareJournalLines = 1000;

// GGUF has most quantized types, and safetensors every plain one. The rest are stored as bytes.
TensorType StoredType(const TensorType& type) {
  if (!IsQuantized(type.dtype()) || Info(type.dtype()).gguf_id != kNotInGguf) return type;
  return TensorType::Make(DType::kU8, {type.bytes()}).value_or(TensorType());
}

std::string FileNameOf(const TensorType& type, std::string_view sha256) {
  return Cat(sha256, IsQuantized(StoredType(type).dtype()) ? ".gguf" : ".safetensors");
}

std::string HeaderOf(const TensorType& type, std::string_view sha256) {
  const TensorType stored = StoredType(type);
  const auto header = IsQuantized(stored.dtype()) ? GgufHeader : SafetensorsHeader;
  return header({"weight", stored}, "ballast.sha256", sha256);
}

std::vector<fs::path> ListFolder(const std::string& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

absl::Status MakeFolder(const std::string& folder) {
  std::error_code error;
  if (!fs::create_directories(folder, error)) {
    return error ? FileError("create", folder, error.value()) : absl::OkStatus();
  }
  return SyncFolder(folder + "/..");
}

absl::StatusOr<File> LockFolder(const std::string& folder) {
  BALLAST_ASSIGN_OR_RETURN(File lock, File::Open(folder + "/lock", O_RDWR | O_CREAT));
  if (flock(lock.descriptor(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return FileError("lock", lock.path(), errno);
  return absl::FailedPreconditionError(
      Cat("the store ", Quote(folder), " is locked: another server is using it"));
}

absl::Status CheckVersion(const std::string& folder) {
  for (const fs::path& path : ListFolder(folder)) {
    const std::string name = path.filename();
    int version = 0;
    if (name.starts_with('v') && absl::SimpleAtoi(name.substr(1), &version) && version > kVersion) {
      return absl::FailedPreconditionError(Cat("the store ", Quote(folder), " has version ",
                                               version, ", and this server reads version ",
                                               kVersion));
    }
  }
  return absl::OkStatus();
}

// The data is checked each time that it is read, so a start need not read it all.
absl::Status CheckSizeAndHeader(const File& file, const WeightSpec& upload) {
  BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, file.Stamp());
  if (stamp.size != upload.origin->stamp.size) {
    return absl::DataLossError(
        Cat("it has ", stamp.size, " bytes instead of ", upload.origin->stamp.size));
  }
  BALLAST_ASSIGN_OR_RETURN(const FileFormat format, IdentifyFile(file));
  BALLAST_ASSIGN_OR_RETURN(const TensorFile contents, ReadTensorFile(file, format));
  if (contents.tensors.size() == 1 && contents.tensors[0].type == StoredType(upload.type)) {
    return absl::OkStatus();
  }
  return absl::DataLossError(Cat("it does not hold one ", upload.type.ToString()));
}

}  // namespace

StoreDraft::~StoreDraft() {
  if (!file_.path().empty()) unlink(file_.path().c_str());  // Already gone if it was committed.
  const std::scoped_lock lock(store_->mutex_);
  store_->used_bytes_ -= origin_.stamp.size;
}

absl::Status StoreDraft::Append(std::span<const std::byte> data) {
  BALLAST_RETURN_IF_ERROR(file_.Write(origin_.offset + written_, data));
  written_ += std::ssize(data);
  return absl::OkStatus();
}

absl::StatusOr<Origin> StoreDraft::Finish(const std::string& sha256) {
  BALLAST_RETURN_IF_ERROR(file_.Write(0, BytesOf(HeaderOf(type_, sha256))));
  BALLAST_RETURN_IF_ERROR(file_.Sync());
  origin_.file = FileNameOf(type_, sha256);
  return origin_;
}

Store::Store(const std::string& folder, int64_t limit_bytes, File lock)
    : folder_(folder), limit_bytes_(limit_bytes), lock_(std::move(lock)), journal_(folder) {}

absl::StatusOr<std::shared_ptr<Store>> Store::Create(const std::string& folder,
                                                     int64_t limit_bytes) {
  BALLAST_RETURN_IF_ERROR(MakeFolder(folder));
  BALLAST_ASSIGN_OR_RETURN(File lock, LockFolder(folder));
  BALLAST_RETURN_IF_ERROR(CheckVersion(folder));
  const std::string versioned = Cat(folder, "/v", kVersion);
  for (const char* part : {"", "/weights", "/drafts", "/damaged"}) {
    BALLAST_RETURN_IF_ERROR(MakeFolder(versioned + part));
  }
  std::shared_ptr<Store> store(new Store(versioned, limit_bytes, std::move(lock)));
  BALLAST_RETURN_IF_ERROR(store->Recover());
  return store;
}

absl::Status Store::Recover() {
  for (const fs::path& draft : ListFolder(folder_ + "/drafts")) unlink(draft.c_str());
  BALLAST_ASSIGN_OR_RETURN(const JournalContents journal, journal_.Open());
  if (journal.damaged_places > 0) {
    Log(Level::kError, "the store's journal is damaged in ", journal.damaged_places, " places");
    SetAside(journal_.path(), /*keep_original=*/true);
  }
  for (const WeightChange& change : journal.changes) Apply(change);
  lost_any_ = journal.lost_lines;
  DropUnsound();

  // A crash leaves files that no weight uses. So does a damaged journal, and those may be wanted.
  for (const fs::path& path : ListFolder(PathOf(""))) {
    const auto file = files_.find(path.filename());
    if (file != files_.end() && file->second.users > 0) continue;
    if (journal.whole) {
      unlink(path.c_str());
    } else {
      SetAside(path);
      lost_any_ |= journal.lines == 0;
    }
  }
  Sweep();
  // On a full disk the journal stays as it is, and the next start finds the same in it.
  if (!dropped_.empty() || journal.damaged_places > 0 || !journal_.appendable()) TryToCompact();
  return absl::OkStatus();
}

// A doubted weight stays whatever its file is like, so that nothing takes its name unasked.
void Store::DropUnsound() {
  for (auto weight = weights_.begin(); weight != weights_.end();) {
    const WeightChange& put = (weight++)->second;
    if (!put.spec.is_upload() || put.spec.doubted || IsSound(put.spec)) continue;
    dropped_.insert(put.spec.name);
    Apply({Kind::kDelete, put.device, {put.spec.name}});
  }
}

bool Store::IsSound(const WeightSpec& upload) {
  const absl::StatusOr<File> file = Open(upload.origin->file);
  const absl::Status status = file.ok() ? CheckSizeAndHeader(*file, upload) : file.status();
  if (status.ok()) return true;
  const bool damaged =
      absl::IsNotFound(status) || absl::IsDataLoss(status) || absl::IsInvalidArgument(status);
  Log(Level::kError, "the stored file of weight ", Quote(upload.name),
      damaged ? " is damaged, so the weight is dropped: " : " cannot be read: ", status.message());
  if (damaged && file.ok()) SetAside(file->path());
  return !damaged;
}

std::vector<WeightChange> Store::Contents() const {
  const std::scoped_lock lock(mutex_);
  std::vector<WeightChange> contents;
  contents.reserve(weights_.size());
  for (const auto& [key, put] : weights_) contents.push_back(put);
  return contents;
}

absl::StatusOr<std::unique_ptr<StoreDraft>> Store::Draft(const TensorType& type) {
  // A header's size does not depend on the checksum, so it can be written last.
  const auto offset = std::ssize(HeaderOf(type, std::string(Sha256::kDigits, '0')));
  const int64_t bytes = offset + type.bytes();
  std::unique_lock lock(mutex_);
  if (bytes > limit_bytes_ - used_bytes_) {
    return absl::ResourceExhaustedError(Cat("the store has no room for ", ByteCount(bytes),
                                            ": it holds ", ByteCount(used_bytes_),
                                            ", and its limit is ", ByteCount(limit_bytes_)));
  }
  used_bytes_ += bytes;
  const std::string path = Cat(folder_, "/drafts/", ++drafts_);
  lock.unlock();

  std::unique_ptr<StoreDraft> draft(
      new StoreDraft(shared_from_this(), type,
                     {.source = shared_from_this(), .stamp = {.size = bytes}, .offset = offset}));
  BALLAST_ASSIGN_OR_RETURN(draft->file_, File::Open(path, O_WRONLY | O_CREAT | O_TRUNC));
  return draft;
}

absl::Status Store::Commit(std::span<const WeightChange* const> changes, const StoreDraft* draft) {
  const std::scoped_lock lock(mutex_);
  if (!journal_.appendable()) BALLAST_RETURN_IF_ERROR(Compact());
  if (draft) {
    // Over any file of that name: it has the same contents, unless it is damaged.
    const std::string path = PathOf(draft->origin_.file);
    if (rename(draft->file_.path().c_str(), path.c_str()) != 0) {
      return FileError("create", path, errno);
    }
    maybe_unused_.insert(draft->origin_.file);
    BALLAST_RETURN_IF_ERROR(SyncFolder(PathOf("")));
  }
  BALLAST_RETURN_IF_ERROR(journal_.Append(changes));
  std::vector<const WeightChange*> superseding;
  for (const WeightChange* change : changes) {
    if (Supersedes(*change)) superseding.push_back(change);
    Apply(*change);
  }
  journal_.NoteSuperseded(superseding);
  if (journal_.lines() > 2 * std::ssize(weights_) + kSpareJournalLines) TryToCompact();
  return absl::OkStatus();
}

void Store::Sweep() {
  const std::scoped_lock lock(mutex_);
  for (const std::string& name : std::exchange(maybe_unused_, {})) {
    if (files_[name].users > 0) continue;
    used_bytes_ -= files_[name].bytes;
    files_.erase(name);
    unlink(PathOf(name).c_str());
  }
}

absl::StatusOr<File> Store::Open(const std::string& file) {
  return File::Open(PathOf(file), O_RDONLY);
}

absl::Status Store::Lost(const WeightSpec& weight, const FileStamp& found, std::string_view why) {
  const std::string message = Cat("the stored file of weight ", Quote(weight.name), " ", why,
                                  ": it is damaged, so upload the weight again");
  const std::scoped_lock lock(mutex_);
  // Not if an upload has just put a sound file in its place.
  const absl::StatusOr<File> file = Open(weight.origin->file);
  if (file.ok() && file->Stamp().value_or(FileStamp()) == found) SetAside(file->path());
  return absl::DataLossError(message);
}

bool Store::Supersedes(const WeightChange& change) const {
  const auto old = weights_.find({change.device, change.spec.name});
  if (old == weights_.end()) return false;
  return change.kind == Kind::kDelete ||
         (change.kind == Kind::kPut && change.spec.Version() != old->second.spec.Version());
}

void Store::Apply(const WeightChange& change) {
  const std::pair key(change.device, change.spec.name);
  const auto old = weights_.find(key);
  if (change.kind == Kind::kPin || change.kind == Kind::kUnpin) {
    if (old != weights_.end()) old->second.spec.pinned = change.kind == Kind::kPin;
    return;
  }
  if (old != weights_.end()) {
    CountUse(old->second.spec, -1);
    weights_.erase(old);
  }
  if (change.kind == Kind::kPut) {
    CountUse(change.spec, 1);
    // The store must not own itself.
    weights_.emplace(key, change).first->second.spec.origin->source = nullptr;
  }
}

void Store::CountUse(const WeightSpec& spec, int users) {
  if (!spec.is_upload()) return;
  const Origin& origin = *spec.origin;
  const auto [file, added] = files_.try_emplace(origin.file, StoredFile{origin.stamp.size});
  if (added) used_bytes_ += origin.stamp.size;
  file->second.users += users;
  if (file->second.users == 0) maybe_unused_.insert(origin.file);
}

absl::Status Store::Compact() {
  std::vector<const WeightChange*> puts;
  puts.reserve(weights_.size());
  for (const auto& [key, put] : weights_) puts.push_back(&put);
  return journal_.Rewrite(puts);
}

void Store::TryToCompact() {
  if (const absl::Status status = Compact(); !status.ok()) {
    Log(Level::kWarning, "the store's journal is not written anew: ", status.message());
  }
}

void Store::SetAside(const std::string& path, bool keep_original) const {
  const std::string name = fs::path(path).filename();
  std::string target = Cat(folder_, "/damaged/", name);
  std::error_code error;
  for (int copy = 2; fs::exists(target, error); ++copy) {
    target = Cat(folder_, "/damaged/", copy, "-", name);
  }
  if (keep_original) {
    fs::copy_file(path, target, error);
  } else {
    fs::rename(path, target, error);
  }
  if (error) {
    Log(Level::kError, FileError("set aside", path, error.value()).message());
  } else {
    Log(Level::kWarning, "set aside ", Quote(target));
  }
}

}  // namespace ballast
