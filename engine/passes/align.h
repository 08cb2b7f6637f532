// Puts several programs' steps in one order, in which each program's keep their own, and as many
// as possible of one form stand together.
//
// Any such order computes the same values. A poor one only shares less.
#pragma once

#include <span>
#include <vector>

#include "engine/passes/outline.h"

namespace ballast {

// Steps of one form, which will run as one.
struct JointStep {
  struct Part {
    int party = 0;
    const Outline::Step* step = nullptr;
  };
  std::vector<Part> parts;  // By ascending party. A folded step may have several of one.
};

struct Alignment {
  // Which of the outlines each party is. Those that part ways late are neighbours, so that what
  // several share mostly has its rows side by side.
  std::vector<int> outlines;
  std::vector<JointStep> steps;  // The folded ones first.
};

// An outline may come more than once.
Alignment Align(std::span<const Outline* const> outlines);

}  // namespace ballast
