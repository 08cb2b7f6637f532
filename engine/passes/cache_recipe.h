// What a program's KV caches are computed from, so that a page which one request has filled can
// stand in for another's.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engine/base/status.h"
#include "engine/graph/graph.h"
#include "engine/graph/program.h"

namespace ballast {

struct CacheRecipe {
  // Of the nodes that feed the caches, and of their weights. Names of values do not count, nor do
  // other nodes. Empty without caches, and if a token's keys can depend on the tokens after it.
  std::string digest;
  // The inputs that those nodes read, in the order in which the digest knows them.
  std::vector<int> inputs;
  // No output needs a token's rows, but for those of the last token, once it is in the caches.
  bool skips = false;
};

// `checked` is straight from Check(). `generations` are those of program.weights().
absl::StatusOr<CacheRecipe> RecipeOf(const Graph& checked, const Program& program,
                                     std::span<const uint64_t> generations);

}  // namespace ballast
