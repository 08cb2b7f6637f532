#include "engine/run/batch.h"

#include <algorithm>
#include <bit>

#include "kernels/common.h"

namespace ballast {
namespace {

int64_t PowerOfTwoAbove(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

// 1, 2, 4, 8, 16, then every 16 up to 128. Larger batches gain little from a graph.
int64_t Bucket(int64_t count) {
  if (count == 0 || count > 128) return count;
  return count <= 16 ? PowerOfTwoAbove(count) : RoundUp(count, 16);
}

}  // namespace

Batch::Batch(std::span<const Slice> slices, bool pad) : slices_(slices) {
  const Executable& program = executable();
  for (const Slice& slice : slices) {
    tokens_ += slice.tokens();
    if (!program.reads_tables) continue;
    shape_.sequences += slice.sequences();
    for (int64_t sequence = slice.first_sequence; sequence < slice.end_sequence; ++sequence) {
      const Slice::Part part = slice.PartOf(sequence);
      shape_.queries = std::max(shape_.queries, part.tokens);
      shape_.keys = std::max(shape_.keys, part.position + part.tokens);
    }
  }
  shape_.tokens = tokens_;
  // Rounded up, so that a growing cache needs a new plan only when it has doubled.
  shape_.keys = program.graph.cache.empty()
                    ? 0
                    : PowerOfTwoAbove(std::max<int64_t>(shape_.keys, kernels::kPageTokens));
  if (pad) {
    padded_ = Bucket(shape_.tokens) > shape_.tokens || Bucket(shape_.sequences) > shape_.sequences;
    shape_.tokens = Bucket(shape_.tokens);
    shape_.sequences = Bucket(shape_.sequences);
    shape_.queries = Bucket(shape_.queries);
  }
}

void Batch::WriteTables(const SequenceTables& tables) const {
  const int64_t width = PagesPerSequence(shape_);
  std::fill_n(tables.pages, shape_.sequences * width, nullptr);
  int32_t row = 0;
  int32_t token = 0;
  uint32_t keys = 0;  // Only differences matter, so it may wrap.
  const auto start_row = [&] {
    tables.query_starts[row] = token;
    tables.key_starts[row] = static_cast<int32_t>(keys);
  };

  for (const Slice& slice : slices_) {
    for (int64_t sequence = slice.first_sequence; sequence < slice.end_sequence; ++sequence) {
      start_row();
      const Slice::Part part = slice.PartOf(sequence);
      for (int64_t i = 0; i < part.tokens; ++i, ++token) {
        tables.positions[token] = static_cast<int32_t>(part.position + i);
        tables.token_sequences[token] = row;
      }
      if (width > 0) {
        const int64_t length = part.position + part.tokens;
        std::copy_n(slice.job->pages().begin(), CeilDiv(length, kernels::kPageTokens),
                    tables.pages + row * width);
        keys += static_cast<uint32_t>(length);
      }
      ++row;
    }
  }
  for (; row <= shape_.sequences; ++row) start_row();
  std::fill(tables.positions + token, tables.positions + shape_.tokens, 0);
  std::fill(tables.token_sequences + token, tables.token_sequences + shape_.tokens, -1);
}

std::vector<Batch::Piece> Batch::Inputs() const {
  return Pieces(executable().graph.inputs, &Job::inputs, Buffer::Kind::kInput);
}

std::vector<Batch::Piece> Batch::Outputs() const {
  return Pieces(executable().graph.outputs, &Job::outputs, Buffer::Kind::kOutput);
}

std::vector<Batch::Piece> Batch::Pieces(const std::vector<View>& values, Endpoints endpoints,
                                        Buffer::Kind region) const {
  std::vector<Piece> pieces;
  for (size_t i = 0; i < values.size(); ++i) {
    const View& value = values[i];
    const bool in_own_region = executable().graph.buffers[value.buffer].kind == region;
    // A value is made of rows: one for each token, one for each sequence, or just one.
    const auto [row_values, axis] = value.elements();
    const int64_t row_bytes = ByteSize(value.dtype, row_values);

    int64_t batch_row = 0;
    for (const Slice& slice : slices_) {
      std::pair<int64_t, int64_t> range = {0, 1};
      if (axis == Axis::kTokens) range = {slice.first_token, slice.tokens()};
      if (axis == Axis::kSequences) range = {slice.first_sequence, slice.sequences()};
      const auto [first_row, rows] = range;
      const Endpoint& endpoint = (slice.job->*endpoints)()[i];
      if (rows * row_bytes > 0) {
        pieces.push_back({.outside = endpoint.data + first_row * row_bytes,
                          .on_host = endpoint.on_host,
                          .in_own_region = in_own_region,
                          .buffer = value.buffer,
                          .offset = batch_row * row_bytes,
                          .bytes = rows * row_bytes});
      }
      if (axis != Axis::kFixed) batch_row += rows;
    }
  }
  return pieces;
}

}  // namespace ballast
