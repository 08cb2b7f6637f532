// Where each of a program's values lies in one block of device memory, for one batch shape.
//
//   | tables | constants | inputs | outputs | temporaries, reused as they die |
//   0                    ^ header_end       ^ outputs_end                     ^ bytes
//                                 ^ inputs_end
//
// What the host writes is in one run, and so is what it reads, so a small batch takes one copy each
// way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/program/checked.h"

namespace ballast {

class ArenaLayout {
 public:
  struct Place {
    int64_t offset = 0;
    int64_t bytes = 0;
  };

  static absl::StatusOr<ArenaLayout> Make(const CheckedProgram& program, const BatchShape& shape);

  const Place& place(int slot) const { return places_[slot]; }  // Not for a weight.
  int64_t header_end() const { return header_end_; }
  int64_t inputs_end() const { return inputs_end_; }
  int64_t outputs_end() const { return outputs_end_; }
  int64_t bytes() const { return bytes_; }

  // The tables' addresses in the arena at `base`, or in a host copy of its header.
  SequenceTables Tables(std::byte* base) const;

 private:
  int64_t Append(int64_t bytes);
  int64_t AppendSlots(const CheckedProgram& program, Slot::Kind kind);
  void PlaceTemporaries(const CheckedProgram& program);

  std::vector<Place> places_;
  int64_t query_starts_ = 0;
  int64_t key_starts_ = 0;
  int64_t positions_ = 0;
  int64_t token_sequences_ = 0;
  int64_t pages_ = 0;
  int64_t header_end_ = 0;
  int64_t inputs_end_ = 0;
  int64_t outputs_end_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace ballast
