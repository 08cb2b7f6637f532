// A graph before fusion, in the form in which it is compared with other programs' graphs: as steps
// that are known by what they compute, whatever their programs call things.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/status.h"
#include "engine/graph/graph.h"
#include "engine/graph/program.h"

namespace ballast {

struct Outline {
  // A node, or the nodes that write one buffer between them.
  struct Step {
    enum class Kind : uint8_t {
      kFolded,
      kWeighted,  // It reads a weight or a cache, and so it seldom repeats.
      kPlain,
      kPrivate,  // It has an operand that is neither a constant nor made of rows.
    };
    Kind kind = Kind::kPlain;
    int first = 0;
    int end = 0;
    // A digest of all but which rows it reads. Steps of one form can run as one, over all of
    // their rows.
    std::string form;
  };

  // `weights` are those of program.weights().
  static absl::StatusOr<Outline> Make(const Program& program, Graph graph,
                                      std::vector<PlacedWeight> weights);

  std::span<const Node> NodesOf(const Step& step) const {
    return std::span(graph.nodes).subspan(step.first, step.end - step.first);
  }

  // Roughly, of host memory.
  int64_t bytes() const;

  Graph graph;
  std::vector<PlacedWeight> weights;
  std::vector<std::string_view> op_names;  // Of each statement.
  std::vector<Step> steps;
  std::string digest;  // Where these are equal, either graph can run for the other.
};

// The same for caches that lie in the same place of a page, and for no others.
std::string PlaceName(const CacheLayout::Layer& cache);

}  // namespace ballast
