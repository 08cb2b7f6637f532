// A mixed batch runs several programs at once, and each is a party to it. A buffer has the rows of
// some of the parties, one party after another, and a node computes those of some. A party may be
// absent from a batch, and then has no rows.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/graph/view.h"

namespace ballast {

using PartySet = std::vector<int>;  // In ascending order.

// One for each party, or for each set of them. Absent if that party is, or all of that set are.
using PartyShapes = std::vector<std::optional<BatchShape>>;

// Of these parties' rows together.
std::optional<BatchShape> Together(std::span<const int> parties, const PartyShapes& shapes);

// How many rows along an open axis come before those of `party`, in a buffer of `set`.
int64_t RowsBefore(const PartySet& set, int party, Axis axis, const PartyShapes& shapes);

}  // namespace ballast
