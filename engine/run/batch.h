// Slices of jobs that run together, seen as one long request, and what must be copied for them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/run/arena.h"
#include "engine/run/job.h"
#include "engine/run/mixer.h"

namespace ballast {

class Batch {
 public:
  // One slice's share of an input or output.
  struct Piece {
    std::byte* outside = nullptr;  // In the job's own tensor.
    bool on_host = true;
    // Not so for an output that is just an input, a weight or a constant.
    bool in_own_region = true;
    int buffer = 0;
    int64_t offset = 0;  // Within the buffer.
    int64_t bytes = 0;
  };

  // With `pad`, a small batch of one party is rounded up to one of a few sizes, by tokens that
  // belong to no sequence and by empty sequences, so that such batches share plans.
  Batch(std::span<const Slice> slices, Casting casting, bool pad);

  std::span<const Slice> slices() const { return slices_; }  // In the order of their rows.
  const std::shared_ptr<const Routine>& routine() const { return routine_; }
  const PartyShapes& shapes() const { return shapes_; }
  int64_t tokens() const { return tokens_; }  // Without the padding.
  bool padded() const { return padded_; }
  std::string Name() const;  // For a profiler.

  // Fills a host copy of them, for one of the graph's sets of parties, whose shape is `shape`.
  // They are for the step so far `ahead` of the jobs' current one.
  void WriteTables(int set, const BatchShape& shape, const SequenceTables& tables, int ahead) const;

  std::vector<Piece> Inputs() const;
  std::vector<Piece> Outputs() const;

 private:
  using Endpoints = const std::vector<Endpoint>& (Job::*)() const;

  std::span<const Slice> SlicesOf(int party) const;
  BatchShape ShapeOf(std::span<const Slice> slices) const;
  void AddPieces(int party, const View* values, Endpoints endpoints, Buffer::Kind region,
                 std::vector<Piece>& pieces) const;

  std::shared_ptr<const Routine> routine_;
  std::vector<Slice> slices_;
  std::vector<size_t> starts_;  // Each party's first slice, then their number.
  PartyShapes shapes_;
  int64_t tokens_ = 0;
  bool padded_ = false;
};

}  // namespace ballast
