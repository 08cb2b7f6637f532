#include "engine/run/batch.h"

#include <algorithm>
#include <bit>
#include <numeric>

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

Batch::Batch(std::span<const Slice> slices, Casting casting, bool pad)
    : routine_(std::move(casting.routine)), starts_(routine_->parties.size() + 1) {
  // Neighbours that have one executable have the same adapters, which are then read once.
  std::vector<size_t> order(slices.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) {
    return std::tuple(casting.parties[i], slices[i].job->executable()->serial, i);
  });
  slices_.reserve(slices.size());
  for (const size_t i : order) {
    slices_.push_back(slices[i]);
    tokens_ += slices[i].tokens();
    ++starts_[casting.parties[i] + 1];
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

  // Rounded up, so that a growing cache needs a new plan only when the longest has doubled.
  int64_t keys = kernels::kPageTokens;
  shapes_.resize(routine_->parties.size());
  for (int party = 0; party < std::ssize(shapes_); ++party) {
    if (SlicesOf(party).empty()) continue;
    keys = std::max(keys, shapes_[party].emplace(ShapeOf(SlicesOf(party))).keys);
  }
  for (std::optional<BatchShape>& shape : shapes_) {
    if (shape && shape->keys > 0) shape->keys = PowerOfTwoAbove(keys);
  }

  if (std::optional<BatchShape>& only = shapes_.front(); pad && shapes_.size() == 1 && only) {
    padded_ = Bucket(only->tokens) > only->tokens || Bucket(only->sequences) > only->sequences;
    only = {Bucket(only->tokens), Bucket(only->sequences), Bucket(only->queries), only->keys};
  }
}

std::string Batch::Name() const {
  return Cat("batch: ", slices_.size(), " requests, ", tokens_, " tokens");
}

std::span<const Slice> Batch::SlicesOf(int party) const {
  return slices().subspan(starts_[party], starts_[party + 1] - starts_[party]);
}

BatchShape Batch::ShapeOf(std::span<const Slice> slices) const {
  const bool has_cache = !slices.front().job->executable()->graph.cache.empty();
  BatchShape shape;
  for (const Slice& slice : slices) {
    shape.tokens += slice.tokens();
    if (!routine_->counts_sequences) continue;
    shape.sequences += slice.sequences();
    for (int64_t sequence = slice.first_sequence; sequence < slice.end_sequence; ++sequence) {
      const Slice::Part part = slice.PartOf(sequence);
      shape.queries = std::max(shape.queries, part.tokens);
      if (has_cache) shape.keys = std::max({shape.keys, part.position + part.tokens, int64_t{1}});
    }
  }
  return shape;
}

void Batch::WriteTables(int set, const BatchShape& shape, const SequenceTables& tables,
                        int ahead) const {
  const int64_t width = PagesPerSequence(shape);
  std::fill_n(tables.pages, shape.sequences * width, nullptr);
  std::fill_n(tables.adapters, shape.sequences * tables.adapter_stride, kernels::Adapter{});
  int32_t row = 0;
  int32_t token = 0;
  uint32_t keys = 0;  // Only differences matter, so it may wrap.
  const auto start_row = [&] {
    tables.query_starts[row] = token;
    tables.key_starts[row] = static_cast<int32_t>(keys);
  };
  const auto add_row = [&](const Routine::Party& party, const Job& job, Slice::Part part) {
    part.position += ahead;
    start_row();
    for (const auto& [entry, own] : party.adapters) {
      if (entry >= tables.adapter_stride) break;
      tables.adapters[row * tables.adapter_stride + entry] = job.executable()->adapters[own];
    }
    for (int64_t i = 0; i < part.tokens; ++i, ++token) {
      tables.positions[token] = static_cast<int32_t>(part.position + i);
      tables.token_sequences[token] = row;
    }
    if (!job.pages().empty()) {
      const int64_t length = part.position + part.tokens;
      std::copy_n(job.pages().begin(), CeilDiv(length, kernels::kPageTokens),
                  tables.pages + row * width);
      keys += static_cast<uint32_t>(length);
    }
    ++row;
  };

  for (const int party : routine_->graph.party_sets[set]) {
    for (const Slice& slice : SlicesOf(party)) {
      for (int64_t sequence = slice.first_sequence; sequence < slice.end_sequence; ++sequence) {
        add_row(routine_->parties[party], *slice.job, slice.PartOf(sequence));
      }
    }
  }
  for (; row <= shape.sequences; ++row) start_row();
  std::fill(tables.positions + token, tables.positions + shape.tokens, 0);
  std::fill(tables.token_sequences + token, tables.token_sequences + shape.tokens, -1);
}

std::vector<Batch::Piece> Batch::Inputs() const {
  std::vector<Piece> pieces;
  for (int party = 0; party < std::ssize(shapes_); ++party) {
    AddPieces(party, routine_->graph.inputs.data() + routine_->parties[party].first_input,
              &Job::inputs, Buffer::Kind::kInput, pieces);
  }
  return pieces;
}

std::vector<Batch::Piece> Batch::Outputs() const {
  std::vector<Piece> pieces;
  for (int party = 0; party < std::ssize(shapes_); ++party) {
    AddPieces(party, routine_->graph.outputs.data() + routine_->parties[party].first_output,
              &Job::outputs, Buffer::Kind::kOutput, pieces);
  }
  return pieces;
}

void Batch::AddPieces(int party, const View* values, Endpoints endpoints, Buffer::Kind region,
                      std::vector<Piece>& pieces) const {
  const std::span<const Slice> slices = SlicesOf(party);
  if (slices.empty()) return;
  const Graph& graph = routine_->graph;
  for (size_t i = 0; i < (slices.front().job->*endpoints)().size(); ++i) {
    const View& value = values[i];
    const Buffer& buffer = graph.buffers[value.buffer];
    // A value is made of rows: one for each token, one for each sequence, or just one.
    const auto [row_values, axis] = value.elements();
    const int64_t row_bytes = ByteSize(value.dtype, row_values);

    int64_t batch_row = axis == Axis::kFixed
                            ? 0
                            : RowsBefore(graph.party_sets[buffer.parties], party, axis, shapes_);
    for (const Slice& slice : slices) {
      std::pair<int64_t, int64_t> range = {0, 1};
      if (axis == Axis::kTokens) range = {slice.first_token, slice.tokens()};
      if (axis == Axis::kSequences) range = {slice.first_sequence, slice.sequences()};
      const auto [first_row, rows] = range;
      const Endpoint& endpoint = (slice.job->*endpoints)()[i];
      if (rows * row_bytes > 0) {
        pieces.push_back({.outside = endpoint.data + first_row * row_bytes,
                          .on_host = endpoint.on_host,
                          .in_own_region = buffer.kind == region,
                          .buffer = value.buffer,
                          .offset = batch_row * row_bytes,
                          .bytes = rows * row_bytes});
      }
      if (axis != Axis::kFixed) batch_row += rows;
    }
  }
}

}  // namespace ballast
