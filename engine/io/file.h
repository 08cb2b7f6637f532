// An open file. It is read with pread() and never mapped, so one that shrinks gives an error and
// not SIGBUS. Reads and writes may come from several threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "engine/base/status.h"

namespace ballast {

// While a file's stamp stays the same, so do its contents.
struct FileStamp {
  int64_t size = 0;
  int64_t modified_ns = 0;
  int64_t changed_ns = 0;  // Unlike the modification time, this cannot be set back.
  uint64_t inode = 0;

  bool operator==(const FileStamp&) const = default;
};

class File {
 public:
  // For the server's own files: a path that a client chose goes through Roots. `flags` are those of
  // open().
  static absl::StatusOr<File> Open(const std::string& path, int flags);

  File() = default;
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  int descriptor() const { return descriptor_; }
  const std::string& path() const { return path_; }

  absl::StatusOr<FileStamp> Stamp() const;

  // File times advance in ticks, so a write just after another may leave the stamp as it was. This
  // first waits, if it must, until any further write would show.
  absl::StatusOr<FileStamp> SettledStamp() const;

  // All of `data`, or an error: OUT_OF_RANGE if the file ends first.
  absl::Status Read(int64_t offset, std::span<std::byte> data) const;
  absl::StatusOr<std::string> ReadAll(int64_t max_bytes) const;

  absl::Status Write(int64_t offset, std::span<const std::byte> data) const;
  absl::Status Sync() const;

 private:
  int descriptor_ = -1;
  std::string path_;
};

// "cannot ACTION 'PATH': No space left on device", with the code that fits `error`, an errno.
absl::Status FileError(std::string_view action, std::string_view path, int error);

inline std::span<const std::byte> BytesOf(std::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace ballast
