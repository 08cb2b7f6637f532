#include "engine/graph/parties.h"

#include <algorithm>

namespace ballast {

std::optional<BatchShape> Together(std::span<const int> parties, const PartyShapes& shapes) {
  std::optional<BatchShape> together;
  for (const int party : parties) {
    const std::optional<BatchShape>& own = shapes[party];
    if (!own) continue;
    const BatchShape before = together.value_or(BatchShape{});
    together = {.tokens = before.tokens + own->tokens,
                .sequences = before.sequences + own->sequences,
                .queries = std::max(before.queries, own->queries),
                .keys = std::max(before.keys, own->keys)};
  }
  return together;
}

int64_t RowsBefore(const PartySet& set, int party, Axis axis, const PartyShapes& shapes) {
  const std::span<const int> earlier(set.begin(), std::ranges::lower_bound(set, party));
  return Together(earlier, shapes).value_or(BatchShape{}).Size(axis);
}

}  // namespace ballast
