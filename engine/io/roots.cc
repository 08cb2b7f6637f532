#include "engine/io/roots.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <filesystem>

#include "engine/base/text.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

bool IsUnder(const fs::path& path, const fs::path& folder) {
  return std::mismatch(folder.begin(), folder.end(), path.begin(), path.end()).first ==
         folder.end();
}

// Where `path` would be if it existed: its longest start that resolves, then the rest.
fs::path ResolveAsFarAsPossible(const fs::path& path) {
  for (fs::path start = path; start.has_relative_path(); start = start.parent_path()) {
    std::error_code error;
    const fs::path resolved = fs::canonical(start, error);
    if (!error) return (resolved / path.lexically_relative(start)).lexically_normal();
  }
  return path.lexically_normal();
}

// Opens `resolved`, of file type `type`, failing at any link. Errors speak of `path`.
absl::StatusOr<File> OpenWithoutLinks(const fs::path& resolved, mode_t type,
                                      const std::string& path) {
  constexpr int kStep = O_NOFOLLOW | O_CLOEXEC;
  File folder;
  for (const fs::path& name : resolved.parent_path()) {
    const int next = openat(folder.descriptor(), name.c_str(), kStep | O_PATH | O_DIRECTORY);
    if (next < 0) return FileError("open", path, errno);
    folder = File(next, path);
  }
  const fs::path name = resolved.has_filename() ? resolved.filename() : resolved;
  absl::Status wrong_type =
      InvalidArgument(Quote(path), " is not a ", type == S_IFDIR ? "folder" : "regular file");

  // Before, because opening a device can have effects; and after, in case it was swapped.
  struct stat status{};
  if (fstatat(folder.descriptor(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) {
    return FileError("open", path, errno);
  }
  if ((status.st_mode & S_IFMT) != type) return wrong_type;
  const int descriptor =
      openat(folder.descriptor(), name.c_str(), kStep | O_RDONLY | O_NONBLOCK | O_NOCTTY);
  if (descriptor < 0) return FileError("open", path, errno);
  File file(descriptor, path);
  if (fstat(descriptor, &status) != 0 || (status.st_mode & S_IFMT) != type) return wrong_type;
  return file;
}

absl::Status NoRoots(std::string_view path) {
  return absl::PermissionDeniedError(
      Cat("cannot open ", Quote(path), ": the server was started without --weights_root"));
}

}  // namespace

absl::StatusOr<Roots> Roots::Create(const std::vector<std::string>& folders) {
  Roots roots;
  for (const std::string& folder : folders) {
    std::error_code error;
    if (!fs::is_directory(folder, error)) {
      return FileError("use the weights root", folder, error ? error.value() : ENOTDIR);
    }
    roots.folders_.push_back(fs::absolute(folder, error));
  }
  return roots;
}

absl::StatusOr<Roots::Located> Roots::Locate(std::string_view path) const {
  if (path.empty()) return InvalidArgument("the path is empty");
  absl::Status failure = NoRoots(path);
  for (const std::string& folder : folders_) {
    const std::string absolute = fs::path(folder) / path;  // An absolute `path` stands alone.
    const absl::StatusOr<std::string> resolved = Resolve(absolute);
    std::error_code ignored;
    if (resolved.ok()) return Located{absolute, *resolved, fs::is_directory(*resolved, ignored)};
    if (&folder == &folders_.front()) failure = resolved.status();
  }
  return failure;
}

absl::StatusOr<File> Roots::Open(const std::string& path) const {
  BALLAST_ASSIGN_OR_RETURN(const std::string resolved, Resolve(path));
  return OpenWithoutLinks(resolved, S_IFREG, path);
}

absl::StatusOr<std::vector<std::string>> Roots::List(const std::string& folder) const {
  BALLAST_ASSIGN_OR_RETURN(const std::string resolved, Resolve(folder));
  BALLAST_ASSIGN_OR_RETURN(const File file, OpenWithoutLinks(resolved, S_IFDIR, folder));
  dirent** entries = nullptr;
  const int count = scandirat(file.descriptor(), ".", &entries, nullptr, nullptr);
  if (count < 0) return FileError("list", folder, errno);
  std::vector<std::string> names;
  for (dirent* entry : std::span(entries, count)) {
    names.emplace_back(entry->d_name);
    free(entry);
  }
  free(static_cast<void*>(entries));
  std::ranges::sort(names);
  return names;
}

absl::StatusOr<std::string> Roots::Resolve(const std::string& path) const {
  if (folders_.empty()) return NoRoots(path);
  if (path.size() >= PATH_MAX || path.find('\0') != std::string::npos || !IsUtf8(path)) {
    return InvalidArgument(Quote(path), " is not a path: one is UTF-8, has no NUL, and is under ",
                           PATH_MAX, " bytes");
  }
  std::error_code error;
  fs::path resolved = fs::canonical(path, error);
  if (error) resolved = ResolveAsFarAsPossible(path);

  const bool inside = std::ranges::any_of(folders_, [&](const std::string& folder) {
    std::error_code gone;
    const fs::path root = fs::canonical(folder, gone);
    return !gone && IsUnder(resolved, root);
  });
  if (!inside) {
    return absl::PermissionDeniedError(
        Cat(Quote(path), " is outside every --weights_root, once its links are resolved"));
  }
  if (error) return FileError("open", path, error.value());
  return resolved.string();
}

}  // namespace ballast
