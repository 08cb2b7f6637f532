#include "engine/io/conversion.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "engine/io/field_rows.h"
#include "kernels/cpu/cpu.h"
#include "kernels/formats/checkpoint.h"

namespace ballast {
namespace {

using Layout = Conversion::Layout;

// Two neighbours in a byte become, as in GGUF, values that are 16 apart.
void EncodeMxfp4(std::span<const uint8_t> codes, std::span<const uint8_t> exponents,
                 std::byte* to) {
  constexpr size_t kHalf = 16;
  for (const uint8_t exponent : exponents) {
    *to++ = std::byte{exponent};
    for (size_t i = 0; i < kHalf; ++i)
      *to++ = static_cast<std::byte>(codes[i] | codes[i + kHalf] << 4);
    codes = codes.subspan(2 * kHalf);
  }
}

void DecodeScales(DType dtype, std::span<const uint8_t> stored, std::span<float> scales) {
  if (dtype != DType::kF8_E8M0) {
    kernels::cpu::Decode(dtype, stored.data(), std::ssize(scales), scales.data());
    return;
  }
  std::ranges::transform(stored, scales.begin(), [](int exponent) {
    return exponent == 255 ? std::numeric_limits<float>::quiet_NaN()
                           : std::ldexp(1.0F, exponent - 127);
  });
}

// I8 fields become unsigned ones with the same differences.
std::span<uint8_t> Unsigned(std::span<uint8_t> fields, const StoredTensor& tensor) {
  if (tensor.type.dtype() != DType::kI8) return fields;
  for (uint8_t& field : fields) field ^= 0x80;
  return fields;
}

// Makes the rows of one weight, a band at a time.
class RowConverter {
 public:
  RowConverter(const Conversion& conversion, const TensorType& type, std::vector<int32_t> order)
      : from_(conversion),
        dtype_(type.dtype()),
        rows_(type.shape().end()[-2]),
        columns_(type.columns()),
        matrices_(type.rows() / rows_),
        order_(std::move(order)),
        sorted_(order_.size()),
        row_scales_(CeilDiv(columns_, from_.tile_columns)) {
    const bool is_float = from_.codes.type.dtype() == DType::kF8_E4M3;
    if (!is_float && from_.bits <= 8) middles_.assign(row_scales_.size(), 1 << (from_.bits - 1));
  }

  // The rows from `first` up to `end`, which are of one matrix.
  absl::Status Read(int64_t first, int64_t end, const ReadStored& read) {
    using Order = FieldMatrix::Order;
    const int64_t matrix = first / rows_;
    first -= matrix * rows_;
    end -= matrix * rows_;
    const Layout layout = from_.layout;
    const Order code_order = layout == Layout::kTransposed ? Order::kColumns
                             : layout == Layout::kGptq     ? Order::kWordsOfColumns
                             : layout == Layout::kAwq      ? Order::kAwqColumns
                                                           : Order::kRows;
    const auto offset_in = [&](const StoredTensor& tensor) {
      return tensor.type.bytes() / matrices_ * matrix;
    };
    BALLAST_RETURN_IF_ERROR(
        codes_.Read({&from_.codes, offset_in(from_.codes), code_order, from_.bits, rows_, columns_},
                    first, end, read));
    if (!from_.scales) return absl::OkStatus();

    const auto read_tiles = [&](FieldRows& rows, const StoredTensor& tensor, Order order,
                                int bits) {
      return rows.Read({&tensor, offset_in(tensor), order, bits, CeilDiv(rows_, from_.tile_rows),
                        std::ssize(row_scales_)},
                       first / from_.tile_rows, CeilDiv(end, from_.tile_rows), read);
    };
    const Order tile_order = code_order == Order::kRows ? Order::kRows : Order::kColumns;
    const int scale_bits = 8 * Info(from_.scales->type.dtype()).block_bytes;
    BALLAST_RETURN_IF_ERROR(read_tiles(scales_, *from_.scales, tile_order, scale_bits));
    if (!from_.zeros) return absl::OkStatus();

    if (from_.zeros->type.dtype() == DType::kI8)
      return read_tiles(zeros_, *from_.zeros, Order::kRows, 8);
    const Order zero_order = layout == Layout::kAwq    ? Order::kAwqColumns
                             : layout == Layout::kGptq ? Order::kColumns
                                                       : Order::kWordsOfRows;
    BALLAST_RETURN_IF_ERROR(read_tiles(zeros_, *from_.zeros, zero_order, from_.bits));
    if (from_.zero_shift == Conversion::ZeroShift::kByWords) {
      zeros_.AddToEachWord(from_.bits == 4 ? 0x11111111 : 0x01010101);
    }
    return absl::OkStatus();
  }

  // One of the rows that were read.
  void Encode(int64_t row, std::byte* to) {
    row %= rows_;
    std::span<const uint8_t> codes = Unsigned(codes_.Row(row), from_.codes);
    if (!from_.scales) {
      std::ranges::copy(std::as_bytes(codes), to);
      return;
    }
    const std::span<const uint8_t> scales = scales_.Row(row / from_.tile_rows);
    if (from_.layout == Layout::kMxfp4) {
      EncodeMxfp4(codes, scales, to);
      return;
    }
    if (!order_.empty()) {
      std::ranges::transform(order_, sorted_.begin(),
                             [&](int32_t column) { return codes[column]; });
      codes = sorted_;
    }
    DecodeScales(from_.scales->type.dtype(), scales, row_scales_);
    kernels::formats::EncodeRow(dtype_, codes, row_scales_, ZerosOf(row), from_.tile_columns, to);
  }

 private:
  std::span<const uint8_t> ZerosOf(int64_t row) {
    if (!from_.zeros) return middles_;
    const std::span<uint8_t> zeros = zeros_.Row(row / from_.tile_rows);
    const int added = from_.zeros->type.dtype() == DType::kI8            ? 1 << (from_.bits - 1)
                      : from_.zero_shift == Conversion::ZeroShift::kEach ? 1
                                                                         : 0;
    for (uint8_t& zero : zeros) zero = (zero + added) & ((1 << from_.bits) - 1);
    return zeros;
  }

  const Conversion& from_;
  const DType dtype_;
  const int64_t rows_;  // Of each matrix.
  const int64_t columns_;
  const int64_t matrices_;
  const std::vector<int32_t> order_;
  FieldRows codes_;
  FieldRows scales_;
  FieldRows zeros_;
  std::vector<uint8_t> sorted_;
  std::vector<float> row_scales_;
  std::vector<uint8_t> middles_;
};

}  // namespace

absl::StatusOr<std::vector<int32_t>> ColumnOrder(const StoredTensor& groups, int64_t tile_columns,
                                                 const ReadStored& read) {
  std::vector<int32_t> tiles(groups.type.elements());
  BALLAST_RETURN_IF_ERROR(read(groups, 0, std::as_writable_bytes(std::span(tiles))));
  const int64_t columns = std::ssize(tiles);
  std::vector<int32_t> order(columns);
  if (std::ranges::count(tiles, -1) == columns) {  // As compressed-tensors leaves an unused one.
    std::iota(order.begin(), order.end(), 0);
    return order;
  }
  std::vector<int64_t> filled(CeilDiv(columns, tile_columns));
  for (int32_t column = 0; column < columns; ++column) {
    const int64_t tile = tiles[column];
    if (tile < 0 || tile >= std::ssize(filled) ||
        filled[tile] == std::min(tile_columns, columns - tile * tile_columns)) {
      return InvalidArgument("its g_idx does not divide the columns into groups of ", tile_columns);
    }
    order[tile * tile_columns + filled[tile]++] = column;
  }
  return order;
}

absl::Status Convert(const Conversion& conversion, const TensorType& type, int64_t offset,
                     std::span<std::byte> piece, const ReadStored& read) {
  std::vector<int32_t> order;
  if (conversion.groups) {
    BALLAST_ASSIGN_OR_RETURN(order, ColumnOrder(*conversion.groups, conversion.tile_columns, read));
  }
  if (conversion.layout == Layout::kColumnOrder) {
    std::ranges::copy(std::as_bytes(std::span(order)).subspan(offset, piece.size()), piece.begin());
    return absl::OkStatus();
  }

  RowConverter converter(conversion, type, std::move(order));
  std::vector<std::byte> made(ByteSize(type.dtype(), type.columns()));
  const int64_t row_bytes = std::ssize(made);
  const int64_t matrix_rows = type.shape().end()[-2];
  const int64_t end = CeilDiv(offset + std::ssize(piece), row_bytes);
  for (int64_t row = offset / row_bytes, start = offset % row_bytes; row < end;) {
    const int64_t band_end = std::min(end, RoundUp(row + 1, matrix_rows));
    BALLAST_RETURN_IF_ERROR(converter.Read(row, band_end, read));
    for (; row < band_end; ++row, start = 0) {
      converter.Encode(row, made.data());
      const int64_t count = std::min(row_bytes - start, std::ssize(piece));
      std::copy_n(made.begin() + start, count, piece.begin());
      piece = piece.subspan(count);
    }
  }
  return absl::OkStatus();
}

}  // namespace ballast
