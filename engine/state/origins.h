// What each token of a KV page was computed from. With the key of the page before it, that gives a
// full page a key that no page with other contents has, however its text was divided into steps.
//
// Nothing is hashed until a page is full, unless an input is large.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/caller.h"
#include "engine/base/status.h"

namespace ballast {

absl::StatusOr<std::string> Sha256Of(std::span<const std::byte> bytes);

// Those of one step's tokens.
class StepOrigins {
 public:
  // A token's inputs are noted as they are up to this size, and by their digest beyond it.
  static constexpr int64_t kPlainBytes = 64;

  StepOrigins(std::string_view recipe, TokenId access, int64_t tokens)
      : context_(Cat(recipe, access)), rows_(tokens) {}

  // For each of the recipe's inputs, in order: whether it is the same for all tokens, or has a row
  // for each.
  absl::Status AddCommon(std::string_view digest);
  absl::Status AddRows(std::span<const std::byte> rows);

 private:
  friend class Origins;

  std::string context_;
  std::vector<std::string> rows_;
};

// Those of a page's first tokens.
class Origins {
 public:
  int64_t tokens() const;

  Origins First(int64_t tokens) const;
  void Append(const StepOrigins& step, int64_t first_token, int64_t end_token);

  // `previous` is empty for a text's first page.
  absl::StatusOr<std::string> KeyAfter(std::string_view previous) const;

 private:
  struct Run {
    std::string context;
    int64_t tokens = 0;
    std::string rows;  // Equally long, since the context says what the inputs are.
  };

  std::vector<Run> runs_;
};

}  // namespace ballast
