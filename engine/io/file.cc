#include "engine/io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <thread>

namespace ballast {
namespace {

// Linux's clock for file times ticks at least 100 times a second.
constexpr std::chrono::milliseconds kFileTimeTick{11};

int64_t Nanoseconds(const timespec& time) {
  // Unsigned, so that a file dated beyond the year 2262 wraps around.
  return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
}

absl::StatusCode CodeFor(int error) {
  switch (error) {
    case ENOENT:
    case ENOTDIR:
      return absl::StatusCode::kNotFound;
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::StatusCode::kPermissionDenied;
    case ELOOP:
    case ENAMETOOLONG:
      return absl::StatusCode::kInvalidArgument;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
    case ENOMEM:
      return absl::StatusCode::kResourceExhausted;
    default:
      return absl::StatusCode::kInternal;
  }
}

}  // namespace

absl::Status FileError(std::string_view action, std::string_view path, int error) {
  return {CodeFor(error),
          Cat("cannot ", action, " ", Quote(path), ": ", std::generic_category().message(error))};
}

absl::StatusOr<File> File::Open(const std::string& path, int flags) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) return FileError("open", path, errno);
  return File(descriptor, path);
}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<FileStamp> File::Stamp() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) return FileError("examine", path_, errno);
  return FileStamp{.size = status.st_size,
                   .modified_ns = Nanoseconds(status.st_mtim),
                   .changed_ns = Nanoseconds(status.st_ctim),
                   .inode = status.st_ino};
}

absl::StatusOr<FileStamp> File::SettledStamp() const {
  BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, Stamp());
  const auto age = std::chrono::system_clock::now().time_since_epoch() -
                   std::chrono::nanoseconds(stamp.changed_ns);
  if (std::chrono::abs(age) < kFileTimeTick) std::this_thread::sleep_for(kFileTimeTick - age);
  return stamp;
}

absl::Status File::Read(int64_t offset, std::span<std::byte> data) const {
  while (!data.empty()) {
    const ssize_t count = pread(descriptor_, data.data(), data.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("read", path_, errno);
    if (count == 0) {
      return absl::OutOfRangeError(Cat(Quote(path_), " ends before byte ", offset + data.size()));
    }
    data = data.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> File::ReadAll(int64_t max_bytes) const {
  BALLAST_ASSIGN_OR_RETURN(const FileStamp stamp, Stamp());
  if (stamp.size > max_bytes) {
    return InvalidArgument(Quote(path_), " has ", ByteCount(stamp.size), ", and the most is ",
                           ByteCount(max_bytes));
  }
  std::string text(stamp.size, '\0');
  BALLAST_RETURN_IF_ERROR(Read(0, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::Status File::Write(int64_t offset, std::span<const std::byte> data) const {
  while (!data.empty()) {
    const ssize_t count = pwrite(descriptor_, data.data(), data.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return FileError("write", path_, errno);
    data = data.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(descriptor_) == 0 ? absl::OkStatus() : FileError("sync", path_, errno);
}

}  // namespace ballast
