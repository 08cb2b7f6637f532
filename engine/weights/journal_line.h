// One line of the store's journal, in the format that docs/store.md gives.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/weights/spec.h"

namespace ballast {

struct JournalLine {
  static constexpr size_t kCrcDigits = 8;
  static constexpr std::string_view kCommit = "491cc415 {\"op\":\"commit\"}\n";

  // With its newline. `number` counts the journal's lines from 1.
  static std::string Format(const WeightChange& change, int64_t number);

  // Nothing if it is damaged.
  static std::optional<JournalLine> Parse(std::string_view text);

  std::optional<WeightChange> change;  // None for a commit. Its origin has no source.
  std::optional<int64_t> number;       // If it states one.
};

}  // namespace ballast
