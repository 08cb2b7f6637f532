// Reads a file's header from the start. Every length and range that a file states is checked here,
// against the file's size, before anything is allocated for it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "engine/io/file.h"

namespace ballast {

static_assert(std::endian::native == std::endian::little, "tensors are little-endian throughout");

class Cursor {
 public:
  // safetensors' own limit, and about ten times the header of a GGUF file with a large vocabulary.
  static constexpr int64_t kMaxHeaderBytes = 100'000'000;

  Cursor(const File& file, int64_t size) : file_(file), size_(size) {}

  int64_t size() const { return size_; }
  int64_t position() const { return position_; }

  bool big_endian() const { return big_endian_; }
  void set_big_endian(bool big_endian) { big_endian_ = big_endian; }

  // The next bytes, valid until the next call.
  absl::StatusOr<std::string_view> Peek(uint64_t count);
  absl::StatusOr<std::string_view> Take(uint64_t count);

  template <class Number>
  absl::StatusOr<Number> Take() {
    BALLAST_ASSIGN_OR_RETURN(const std::string_view taken, Take(sizeof(Number)));
    std::array<char, sizeof(Number)> bytes{};
    std::copy_n(taken.begin(), bytes.size(), bytes.begin());
    if (big_endian_) std::ranges::reverse(bytes);
    return std::bit_cast<Number>(bytes);
  }

  // Where the `bytes` of a tensor start, `offset` after `base`, if the file has them all.
  absl::StatusOr<int64_t> Range(int64_t base, uint64_t offset, int64_t bytes) const;

 private:
  const File& file_;
  const int64_t size_;
  int64_t position_ = 0;
  bool big_endian_ = false;
  std::string buffer_;
  int64_t buffer_position_ = 0;
};

}  // namespace ballast
