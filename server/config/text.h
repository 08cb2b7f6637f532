// Settings as people type and save them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "engine/backends/open.h"
#include "engine/base/caller.h"

namespace ballast::server {

struct Line {
  int number = 0;  // From 1.
  std::string text;
};

// A file's lines, trimmed, without blank ones or comments, which start with a # after a space or at
// the line's start. It may be UTF-8 or UTF-16, with a byte order mark, and any kind of line end.
absl::StatusOr<std::vector<Line>> ReadLines(const std::string& path);

std::string_view Trim(std::string_view text);

// Without a pair of quotes around the whole, if it has one.
std::string_view Unquote(std::string_view text);

// "4096", "8GiB", "8Gi", "8 gb", "1.5G". K, M, G and T are powers of 1000, and with an i, of 1024.
absl::StatusOr<int64_t> ParseSize(std::string_view text);

// A size, or a percentage.
absl::StatusOr<BudgetRequest> ParseBudget(std::string_view text);

// "30" (seconds), "250ms", "1.5 s", "10m", "2h", "1d", "1h30m".
absl::StatusOr<Seconds> ParseTime(std::string_view text);

absl::StatusOr<bool> ParseBool(std::string_view text);

}  // namespace ballast::server
