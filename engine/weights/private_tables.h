// The private weights of one device, in a table for each token, and how much each token may add to
// its own. Not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "engine/base/caller.h"
#include "engine/base/status.h"
#include "engine/weights/options.h"
#include "engine/weights/table.h"

namespace ballast {

class PrivateTables {
 public:
  PrivateTables(const PrivateLimits& limits, int64_t budget_bytes)
      : limits_(limits), pool_bytes_(limits.share.Of(budget_bytes, 0)) {}

  // Null if the token has none.
  const WeightTable* Find(TokenId owner) const;
  WeightTable& Of(TokenId owner) { return spaces_[owner].table; }

  std::vector<TokenId> owners() const;
  int64_t bytes() const;  // Of every token's weights.

  // Sets `bytes` aside for an upload to `name`, until Release(). With `bounded`,
  // Reason::kOverBudget if the token would then hold too much, or too many.
  absl::Status Reserve(TokenId owner, std::string_view name, int64_t bytes, bool bounded);
  void Release(TokenId owner, int64_t bytes);

  // Forgets the tokens that have nothing.
  void Tidy();

 private:
  struct Space {
    WeightTable table;
    int64_t reserved_bytes = 0;
    int64_t uploads = 0;
    bool bounded = false;

    int64_t bytes() const { return table.fixed_bytes() + reserved_bytes; }
  };

  absl::Status CheckLimits(const Space& space, std::string_view name, int64_t bytes) const;

  const PrivateLimits limits_;
  const int64_t pool_bytes_;
  std::map<TokenId, Space> spaces_;
};

}  // namespace ballast
