// Where each of a graph's buffers lies in one block of device memory, for one batch shape.
//
//   | constants | tables | inputs | outputs | temporaries, reused as they die |
//   0           ^ constants_end   ^ inputs_end                                ^ bytes
//                        ^ tables_end       ^ outputs_end
//
// What the host writes for each batch is in one run, and so is what it reads, so a small batch
// takes one copy each way. Constants lie in the same places at every shape.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "engine/ops/op.h"

namespace ballast {

// A set of parties that needs SequenceTables.
struct TableNeeds {
  int set = 0;
  int64_t adapters = 0;  // For each sequence.
};

class ArenaLayout {
 public:
  struct Place {
    int64_t offset = 0;
    int64_t bytes = 0;  // 0 for a buffer that nothing uses.
  };

  // `shapes` are the parties'.
  static absl::StatusOr<ArenaLayout> Make(const Graph& graph, const PartyShapes& shapes,
                                          std::span<const TableNeeds> tabled = {});

  // Of one of the graph's sets of parties.
  const std::optional<BatchShape>& shape(int set) const { return shapes_[set]; }
  const Place& place(int buffer) const { return places_[buffer]; }  // Not for a weight.
  int64_t constants_end() const { return constants_end_; }
  int64_t tables_end() const { return tables_end_; }
  int64_t inputs_end() const { return inputs_end_; }
  int64_t outputs_end() const { return outputs_end_; }
  int64_t bytes() const { return bytes_; }

  // A set's own, among the tables that begin at `first`: on the device, or in a host copy.
  SequenceTables Tables(int set, std::byte* first) const;

 private:
  // From the end of the constants.
  struct TableOffsets {
    int64_t query_starts = 0;
    int64_t key_starts = 0;
    int64_t positions = 0;
    int64_t token_sequences = 0;
    int64_t pages = 0;
    int64_t adapters = 0;
    int64_t adapter_stride = 0;
  };

  int64_t Append(int64_t bytes);
  int64_t AppendBuffers(const Graph& graph, Buffer::Kind kind);
  TableOffsets AppendTables(const BatchShape& shape, int64_t adapters);
  void PlaceTemporaries(const Graph& graph, std::span<const int> last_uses);
  void PlaceWithinOthers(const Graph& graph, const PartyShapes& shapes);

  PartyShapes shapes_;                // By set,
  std::vector<TableOffsets> tables_;  // like these.
  std::vector<Place> places_;

  int64_t constants_end_ = 0;
  int64_t tables_end_ = 0;
  int64_t inputs_end_ = 0;
  int64_t outputs_end_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace ballast
