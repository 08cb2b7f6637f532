// Slices of jobs that run together, seen as one long request, and what must be copied for them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/run/arena.h"
#include "engine/run/job.h"

namespace ballast {

class Batch {
 public:
  // One slice's share of an input or output.
  struct Piece {
    std::byte* outside = nullptr;  // In the job's own tensor.
    bool on_host = true;
    bool in_own_region =
        true;  // Not so for an output that is just an input, a weight or a constant.
    int buffer = 0;
    int64_t offset = 0;  // Within the buffer.
    int64_t bytes = 0;
  };

  // The slices' jobs have one executable. With `pad`, small batches are rounded up to one of a few
  // sizes, by tokens that belong to no sequence and by empty sequences, so that they share plans.
  Batch(std::span<const Slice> slices, bool pad);

  std::span<const Slice> slices() const { return slices_; }
  const Executable& executable() const { return *slices_.front().job->executable(); }
  const BatchShape& shape() const { return shape_; }
  int64_t tokens() const { return tokens_; }  // Without the padding.
  bool padded() const { return padded_; }

  // Fills a host copy of them.
  void WriteTables(const SequenceTables& tables) const;

  std::vector<Piece> Inputs() const;
  std::vector<Piece> Outputs() const;

 private:
  using Endpoints = const std::vector<Endpoint>& (Job::*)() const;

  std::vector<Piece> Pieces(const std::vector<View>& values, Endpoints endpoints,
                            Buffer::Kind region) const;

  std::span<const Slice> slices_;
  BatchShape shape_;
  int64_t tokens_ = 0;
  bool padded_ = false;
};

}  // namespace ballast
