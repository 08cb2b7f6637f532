#include "engine/weights/journal.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <limits>

#include "engine/weights/journal_line.h"

namespace ballast {
namespace {

constexpr int64_t kReservedBytes = int64_t{1} << 20;
constexpr int64_t kAnySize = std::numeric_limits<int64_t>::max();

// To follow that many lines.
std::string Transaction(std::span<const WeightChange* const> changes, int64_t lines) {
  std::string text;
  for (const WeightChange* change : changes) text += JournalLine::Format(*change, ++lines);
  return text.append(JournalLine::kCommit);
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

absl::StatusOr<JournalContents> Journal::Open() {
  absl::StatusOr<File> file = File::Open(path(), O_RDWR);
  if (absl::IsNotFound(file.status())) return JournalContents();
  BALLAST_ASSIGN_OR_RETURN(file_, std::move(file));
  BALLAST_ASSIGN_OR_RETURN(const std::string text, file_.ReadAll(kAnySize));
  const absl::StatusOr<File> superseded = File::Open(superseded_path(), O_RDONLY);
  JournalContents contents =
      ReplayJournal(text, superseded.ok() ? superseded->ReadAll(kAnySize).value_or("") : "");
  size_ = static_cast<int64_t>(contents.bytes);
  lines_ = contents.lines;
  appendable_ = size_ > 0 && text[size_ - 1] == '\n' && !contents.cut_short;
  if (size_ < std::ssize(text)) DropUnfinished();
  ReserveSpace();
  return contents;
}

absl::Status Journal::Append(std::span<const WeightChange* const> changes) {
  const std::string text = Transaction(changes, lines_);
  if (absl::Status status = WriteDurably(file_, size_, text); !status.ok()) {
    DropUnfinished();
    ReserveSpace();
    return status;
  }
  size_ += std::ssize(text);
  lines_ += std::ssize(changes) + 1;
  ReserveSpace();
  return absl::OkStatus();
}

absl::Status Journal::Rewrite(std::span<const WeightChange* const> changes) {
  const std::string text = Transaction(changes, 0);
  const std::string draft = path() + ".new";
  BALLAST_ASSIGN_OR_RETURN(File file, File::Open(draft, O_RDWR | O_CREAT | O_TRUNC));
  absl::Status status = WriteDurably(file, 0, text);
  if (status.ok()) status = ForgetSuperseded();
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
  absl::Status synced = SyncFolder(folder_);
  appendable_ = synced.ok();
  return synced;
}

void Journal::NoteSuperseded(std::span<const WeightChange* const> changes) const {
  if (changes.empty()) return;
  std::string text;
  for (const WeightChange* change : changes) {
    text += JournalLine::Format({WeightChange::Kind::kDelete, change->device, {change->spec.name}},
                                lines_);
  }
  const absl::StatusOr<File> file = File::Open(superseded_path(), O_WRONLY | O_CREAT);
  const absl::StatusOr<FileStamp> stamp = file.ok() ? file->Stamp() : file.status();
  if (stamp.ok()) file->Write(stamp->size, BytesOf(text)).IgnoreError();
}

absl::Status Journal::ForgetSuperseded() const {
  if (unlink(superseded_path().c_str()) == 0) return SyncFolder(folder_);
  return errno == ENOENT ? absl::OkStatus() : FileError("remove", superseded_path(), errno);
}

void Journal::DropUnfinished() {
  if (ftruncate(file_.descriptor(), size_) != 0) appendable_ = false;
}

void Journal::ReserveSpace() const {
  // Where this fails, deleting needs a free block like any other write.
  fallocate(file_.descriptor(), FALLOC_FL_KEEP_SIZE, size_, kReservedBytes);
}

}  // namespace ballast
