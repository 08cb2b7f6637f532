// How a weight is made of several of a checkpoint's tensors, or of one in another order. Its values
// are exactly those that the tensors stand for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/base/tensor.h"
#include "engine/io/file.h"

namespace ballast {

struct StoredTensor {
  std::string file;  // Empty, and without a stamp, if it is the file that has the codes.
  FileStamp stamp;
  int64_t offset = 0;
  TensorType type;

  bool operator==(const StoredTensor&) const = default;
};

// For each matrix [n, k] of a weight, value = (code - zero) * scale, with a scale and a zero for
// each tile. A word is an I32 that holds several codes or zeros, the first in its lowest bits.
struct Conversion {
  enum class Layout : uint8_t {
    kTransposed,  // Floats [k, n], without scales.
    kBytes,       // FP8 or I8 codes [n, k]. Scales and I8 zeros [tiles down, tiles across].
    kPacked,      // The same with words of codes along k. Zeros may be in words along n.
    kGptq,   // Words of codes [k / codes in a word, n]. Scales, and words of zeros, [tiles, n].
    kAwq,    // The same, but codes [k, n] too. A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7.
    kMxfp4,  // E2M1 codes [n, k], two to a byte, and an exponent for each 32.
    kColumnOrder,  // No matrix, but I32 [k]: which columns those of a matrix with `groups` were.
  };

  // What was taken from the zeros before they were stored.
  enum class ZeroShift : uint8_t {
    kNone,
    kEach,     // One from each, wrapping around.
    kByWords,  // One from each, by one subtraction for the whole word, so that a zero borrows.
  };

  // So that a few rows always fit in memory.
  static constexpr int64_t kMaxColumns = int64_t{1} << 20;

  Layout layout = Layout::kTransposed;
  int bits = 8;  // Of a code.
  int64_t tile_rows = 1;
  int64_t tile_columns = 1;
  ZeroShift zero_shift = ZeroShift::kNone;
  StoredTensor codes;
  std::optional<StoredTensor> scales;
  std::optional<StoredTensor> zeros;  // Without them, a zero is the middle of the codes' range.
  // I32 [k]: each column's tile, if they are not in order. The weight has its columns sorted by it.
  std::optional<StoredTensor> groups;

  bool operator==(const Conversion&) const = default;
};

// Reads a tensor's bytes from an offset within it.
using ReadStored = std::function<absl::Status(const StoredTensor&, int64_t, std::span<std::byte>)>;

// The columns, sorted by `groups`. INVALID_ARGUMENT unless that fills each tile in turn.
absl::StatusOr<std::vector<int32_t>> ColumnOrder(const StoredTensor& groups, int64_t tile_columns,
                                                 const ReadStored& read);

// Makes the bytes from `offset` of a weight of `type`. It takes about as much memory again as
// `piece` has.
absl::Status Convert(const Conversion& conversion, const TensorType& type, int64_t offset,
                     std::span<std::byte> piece, const ReadStored& read);

}  // namespace ballast
