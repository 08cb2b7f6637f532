// Programs that are one small decoder, each with changes of its own.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/engine/run/engine_test.h"

namespace ballast {

struct Variant {
  static constexpr int kLayers = 3;
  static constexpr int kSitesInALayer = 4;  // The norm, the keys, the gate, and the residual.
  static constexpr int kSites = kLayers * kSitesInALayer;

  // What is done to the value at a site.
  enum Change : uint8_t {
    kAddWeight,
    kScale,
    kAddFixedInput,
    kAddSequenceInput,
    kAddPositions,
    kRotateColumns,
    kReturn,
    kLens,
    kLowRank,
    kChanges,  // Their number. The rest are for tests that ask for them.
    kNan,
    kBadIndex,
    kSlow,
  };
  enum Ending : uint8_t { kLastLogits, kGreedy, kAllLogits, kMeanOfStep, kEndings };

  struct Hook {
    int site = 0;
    Change change = kAddWeight;
    int choice = 0;  // Among kChoices weights or numbers.
  };
  static constexpr int kChoices = 3;

  std::vector<Hook> hooks;
  Ending ending = kLastLogits;
  int layers = kLayers;
  bool cached = true;
};

class VariantTest : public EngineTest {
 protected:
  void PutModel(int64_t width);
  std::shared_ptr<const Program> ProgramOf(const Variant& variant) const;

  // Its other inputs follow from the ids.
  Request StepOf(const std::shared_ptr<const Program>& program, const std::string& workspace,
                 int64_t position, const Ints& ids);

 private:
  int64_t width_ = 0;
};

// Every output is equal but for rounding.
::testing::AssertionResult SameOutputs(const absl::StatusOr<Reply>& got,
                                       const absl::StatusOr<Reply>& want);

}  // namespace ballast
