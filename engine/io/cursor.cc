#include "engine/io/cursor.h"

namespace ballast {
namespace {

constexpr int64_t kReadAheadBytes = int64_t{64} << 10;

absl::Status CutShort(std::string_view what, uint64_t bytes, std::string_view where, int64_t size) {
  return InvalidArgument(what, " needs ", bytes, " bytes from byte ", where, ", and the file has ",
                         size, ": it is cut short, like an unfinished download, or damaged");
}

}  // namespace

absl::StatusOr<std::string_view> Cursor::Peek(uint64_t count) {
  if (count > static_cast<uint64_t>(size_ - position_)) {
    return CutShort("the header", count, Cat(position_), size_);
  }
  const int64_t end = position_ + static_cast<int64_t>(count);
  if (end > kMaxHeaderBytes) {
    return InvalidArgument("the header has at least ", end, " bytes, and the most is ",
                           kMaxHeaderBytes);
  }
  if (end > buffer_position_ + std::ssize(buffer_)) {
    buffer_position_ = position_;
    buffer_.resize(std::min(std::max(end, position_ + kReadAheadBytes), size_) - position_);
    BALLAST_RETURN_IF_ERROR(file_.Read(position_, std::as_writable_bytes(std::span(buffer_))));
  }
  return std::string_view(buffer_).substr(position_ - buffer_position_, count);
}

absl::StatusOr<std::string_view> Cursor::Take(uint64_t count) {
  absl::StatusOr<std::string_view> bytes = Peek(count);
  if (bytes.ok()) position_ += std::ssize(*bytes);
  return bytes;
}

absl::StatusOr<int64_t> Cursor::Range(int64_t base, uint64_t offset, int64_t bytes) const {
  if (bytes == 0) return 0;  // Writers leave out the padding before data that takes no room.
  const int64_t last_offset = size_ - base - bytes;
  if (last_offset < 0 || offset > static_cast<uint64_t>(last_offset)) {
    return CutShort("its data", bytes, Cat(base, " + ", offset), size_);
  }
  return base + static_cast<int64_t>(offset);
}

}  // namespace ballast
