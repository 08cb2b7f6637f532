// What a device runs: a fused graph, tied to the addresses of its weights. Programs that differ
// only in their names and their adapters have one routine between them. A mixed batch has a routine
// of its own, which is merged from those of its programs.
//
// It holds no lease. Each request that it runs for holds those of the weights that its rows meet.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/passes/outline.h"
#include "engine/run/arena.h"

namespace ballast {

// The large weights that a graph reads, which is what programs gain by sharing a batch.
class Backbone {
 public:
  Backbone() = default;
  explicit Backbone(const Outline& outline);

  int64_t values() const { return values_; }
  int64_t ValuesSharedWith(const Backbone& other) const;

 private:
  std::vector<std::pair<uint64_t, int64_t>> weights_;  // Residencies, ascending, and their values.
  int64_t values_ = 0;
  // A hash of them. As a rule two are equal, and the scheduler compares them for every request.
  uint64_t fingerprint_ = 0;
};

struct Routine {
  struct Party {
    size_t first_input = 0;  // Among the graph's.
    size_t first_output = 0;
    // An entry of its sequences' rows of adapters, and which of its executable's goes there.
    std::vector<std::pair<int, int>> adapters;
  };

  static std::shared_ptr<const Routine> Make(Outline outline, bool fuse);
  // They must have outlines. `order` is told which of them each party is.
  static std::shared_ptr<const Routine> Mix(std::span<const Routine* const> routines, bool fuse,
                                            std::vector<int>& order);

  // Whether their requests are worth one batch: of the smaller's weights, both read half.
  bool MixesWith(const Routine& other) const;

  // Roughly, of host memory.
  int64_t bytes() const;

  uint64_t serial = 0;  // Unique in the process.
  Graph graph;
  std::vector<kernels::Matrix> weights;
  std::vector<std::string_view> op_names;  // By the nodes' origins.
  std::vector<Party> parties;
  std::vector<TableNeeds> tabled;
  bool counts_sequences = false;  // Its plans depend on how the tokens are divided.

  // For mixing. The outline is absent where that is ruled out.
  std::optional<Outline> outline;
  Backbone backbone;
  bool has_fixed_inputs = false;  // So each of its requests is a party of its own.
};

// One device's routines, for as long as something holds them. Thread-safe.
class Routines {
 public:
  explicit Routines(bool fuse) : fuse_(fuse) {}

  std::shared_ptr<const Routine> For(Outline outline);

  int64_t bytes() const;

 private:
  struct Entry {
    std::weak_ptr<const Routine> routine;
    int64_t bytes = 0;
  };

  const bool fuse_;
  mutable std::mutex mutex_;
  std::map<std::string, Entry> by_digest_;
};

}  // namespace ballast
