// Some rows of a matrix whose fields have 4 to 32 bits, read from a file in which they are packed
// or transposed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/io/conversion.h"

namespace ballast {

struct FieldMatrix {
  // How the file has it. A word is 32 bits of fields, the first in its lowest.
  enum class Order : uint8_t {
    kRows,
    kColumns,
    kAwqColumns,      // Each word of a column has its rows 0, 2, 4, 6, 1, 3, 5, 7.
    kWordsOfColumns,  // [columns / fields in a word, rows]
    kWordsOfRows,     // [rows / fields in a word, columns]
  };

  const StoredTensor* tensor = nullptr;
  int64_t offset = 0;  // In the tensor, which may stack several.
  Order order = Order::kRows;
  int bits = 8;
  int64_t rows = 0;
  int64_t columns = 0;
};

class FieldRows {
 public:
  // Reads the rows from `first` up to `end`, and whatever shares words with them.
  absl::Status Read(const FieldMatrix& matrix, int64_t first, int64_t end, const ReadStored& read);

  void AddToEachWord(uint32_t addend);

  // One of the rows that were read, valid until the next call. A 4-bit field becomes a byte.
  std::span<uint8_t> Row(int64_t row);

 private:
  absl::Status ReadWindow(int64_t lines, int64_t line_bytes, int64_t start, int64_t bytes,
                          const ReadStored& read);

  FieldMatrix matrix_;
  int64_t first_ = 0;
  int64_t stride_ = 0;  // Of the lines of `window_`, which are rows in the file.
  std::vector<uint8_t> window_;
  std::vector<uint8_t> packed_;
  std::vector<uint8_t> row_;
};

}  // namespace ballast
