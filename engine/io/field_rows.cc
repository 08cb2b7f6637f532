#include "engine/io/field_rows.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/common.h"

namespace ballast {
namespace {

constexpr int64_t kWordBytes = 4;
constexpr std::array kAwqPlaces = {0, 4, 1, 5, 2, 6, 3, 7};

// Fills `to` with fields that lie `stride` bytes apart.
template <size_t kBytes>
void GatherFields(const uint8_t* from, int64_t stride, std::span<uint8_t> to) {
  for (size_t i = 0; i < to.size(); i += kBytes, from += stride) std::memcpy(&to[i], from, kBytes);
}

void GatherFields(const uint8_t* from, int64_t stride, int bits, std::span<uint8_t> to) {
  const auto gather = bits == 32 ? GatherFields<4> : bits == 16 ? GatherFields<2> : GatherFields<1>;
  gather(from, stride, to);
}

}  // namespace

absl::Status FieldRows::Read(const FieldMatrix& matrix, int64_t first, int64_t end,
                             const ReadStored& read) {
  using Order = FieldMatrix::Order;
  matrix_ = matrix;
  const int64_t bits = matrix.bits;
  const int64_t per_word = 32 / bits;
  const bool shares_words = matrix.order != Order::kRows && matrix.order != Order::kWordsOfColumns;
  first_ = shares_words ? first / per_word * per_word : first;
  const int64_t rows = std::min(RoundUp(end, shares_words ? per_word : 1), matrix.rows) - first_;
  row_.resize(matrix.columns * CeilDiv(bits, 8));
  if (matrix.order == Order::kRows) {
    const int64_t row_bytes = matrix.columns * bits / 8;
    return ReadWindow(1, 0, first_ * row_bytes, rows * row_bytes, read);
  }
  if (matrix.order == Order::kWordsOfRows) {
    const int64_t line_bytes = matrix.columns * kWordBytes;
    return ReadWindow(1, 0, first_ / per_word * line_bytes, CeilDiv(rows, per_word) * line_bytes,
                      read);
  }
  if (matrix.order == Order::kWordsOfColumns) {
    return ReadWindow(matrix.columns / per_word, matrix.rows * kWordBytes, first_ * kWordBytes,
                      rows * kWordBytes, read);
  }
  return ReadWindow(matrix.columns, matrix.rows * bits / 8, first_ * bits / 8, rows * bits / 8,
                    read);
}

// `bytes` from `start` in each line.
absl::Status FieldRows::ReadWindow(int64_t lines, int64_t line_bytes, int64_t start, int64_t bytes,
                                   const ReadStored& read) {
  // A column is read from line to line, and an odd number of cache lines spreads that over the
  // cache.
  constexpr int64_t kCacheLine = 64;
  constexpr int64_t kShortLine = 512;
  const bool at_once = bytes == line_bytes && bytes <= kShortLine;
  stride_ = bytes <= kShortLine ? bytes : (CeilDiv(bytes, kCacheLine) | 1) * kCacheLine;
  window_.resize(lines * stride_);
  const std::span<std::byte> window = std::as_writable_bytes(std::span(window_));
  if (at_once) return read(*matrix_.tensor, matrix_.offset, window);
  for (int64_t line = 0; line < lines; ++line) {
    BALLAST_RETURN_IF_ERROR(read(*matrix_.tensor, matrix_.offset + line * line_bytes + start,
                                 window.subspan(line * stride_, bytes)));
  }
  return absl::OkStatus();
}

void FieldRows::AddToEachWord(uint32_t addend) {
  for (size_t i = 0; i + kWordBytes <= window_.size(); i += kWordBytes) {
    uint32_t word = 0;
    std::memcpy(&word, &window_[i], kWordBytes);
    word += addend;
    std::memcpy(&window_[i], &word, kWordBytes);
  }
}

std::span<uint8_t> FieldRows::Row(int64_t row) {
  using Order = FieldMatrix::Order;
  const int bits = matrix_.bits;
  const int64_t row_bytes = matrix_.columns * bits / 8;
  const uint8_t* from = window_.data();
  const std::span<uint8_t> fields = row_;
  row -= first_;
  if (matrix_.order == Order::kRows || matrix_.order == Order::kWordsOfColumns) {
    if (matrix_.order == Order::kRows) {
      from += row * row_bytes;
    } else {
      packed_.resize(row_bytes);
      GatherFields(from + row * kWordBytes, stride_, 32, packed_);
      from = packed_.data();
    }
    if (bits != 4) std::copy_n(from, row_bytes, fields.data());
    for (int64_t i = 0; bits == 4 && i < row_bytes; ++i) {
      fields[2 * i] = from[i] & 15;
      fields[2 * i + 1] = from[i] >> 4;
    }
    return fields;
  }

  int64_t stride = stride_;
  if (matrix_.order == Order::kAwqColumns) row = row / 8 * 8 + kAwqPlaces[row % 8];
  if (matrix_.order == Order::kWordsOfRows) {
    from += row / (32 / bits) * matrix_.columns * kWordBytes;
    row %= 32 / bits;
    stride = kWordBytes;
  }
  GatherFields(from + row * bits / 8, stride, bits, fields);
  if (bits == 4) {
    const int shift = row % 2 == 0 ? 0 : 4;
    for (uint8_t& field : fields) field = field >> shift & 15;
  }
  return fields;
}

}  // namespace ballast
