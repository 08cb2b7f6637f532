// The values of settings, as people type them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "engine/backends/open.h"
#include "engine/base/caller.h"
#include "engine/base/log.h"
#include "engine/base/share.h"

namespace ballast::server {

std::string_view Trim(std::string_view text);

// Without a pair of quotes around the whole, if it has one.
std::string_view Unquote(std::string_view text);

// A leading "~/" is the home folder. What else only a shell would understand is refused, and so is
// an empty path, which is what a variable that was not set leaves.
absl::StatusOr<std::string> ParsePath(std::string_view text);

absl::StatusOr<int> ParseCount(std::string_view text, int least);

// A percentage.
absl::StatusOr<Share> ParseShare(std::string_view text);

// "4096", "8GiB", "8Gi", "8 gb", "1.5G". K, M, G and T are powers of 1000, and with an i, of 1024.
absl::StatusOr<int64_t> ParseSize(std::string_view text);

// A size, or a percentage.
absl::StatusOr<BudgetRequest> ParseBudget(std::string_view text);

// "30" (seconds), "250ms", "1.5 s", "10m", "2h", "1d", "1h30m".
absl::StatusOr<Seconds> ParseTime(std::string_view text);

absl::StatusOr<bool> ParseBool(std::string_view text);

absl::StatusOr<Level> ParseLevel(std::string_view text);
std::string_view NameOf(Level level);

}  // namespace ballast::server
