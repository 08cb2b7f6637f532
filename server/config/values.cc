#include "server/config/values.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"

namespace ballast::server {
namespace {

constexpr std::array<std::string_view, 4> kLevels = {"debug", "info", "warning", "error"};

// Takes the number off the front of `text`, and the unit after it, in lower case.
std::optional<std::pair<double, std::string>> TakeQuantity(std::string_view& text) {
  const auto take = [&](auto belongs) {
    std::string run(text.begin(), std::ranges::find_if_not(text, belongs));
    text = Trim(text.substr(run.size()));
    return run;
  };
  double number = 0;
  if (!absl::SimpleAtod(take([](char c) { return absl::ascii_isdigit(c) || c == '.'; }), &number)) {
    return std::nullopt;
  }
  return std::pair(number, absl::AsciiStrToLower(take(absl::ascii_isalpha)));
}

std::optional<double> BytesPerUnit(std::string_view unit) {
  if (unit.ends_with('b')) unit.remove_suffix(1);
  if (unit.empty()) return 1;
  const size_t power = std::string_view("kmgtp").find(unit.front());
  const bool binary = unit.substr(1) == "i";
  if (power == std::string_view::npos || (unit.size() > 1 && !binary)) return std::nullopt;
  return std::pow(binary ? 1024 : 1000, power + 1);
}

std::optional<double> FractionOf(std::string_view percentage) {
  std::string_view rest = Trim(percentage);
  const auto quantity = TakeQuantity(rest);
  if (!quantity || !quantity->second.empty() || rest != "%") return std::nullopt;
  const double percent = quantity->first;
  return percent > 0 && percent <= 100 ? std::optional(percent / 100) : std::nullopt;
}

bool HasShellSyntax(std::string_view path) {
  constexpr std::array kFirsts = {"~", "$", "\"", "'", "`", "\u2018", "\u201c"};
  constexpr std::array kInner = {"/$", "${", "$(", "=~", "=$"};
  return std::ranges::any_of(kFirsts, [&](const char* first) { return path.starts_with(first); }) ||
         std::ranges::any_of(
             kInner, [&](const char* part) { return path.find(part) != std::string::npos; }) ||
         std::string_view("\"\\;").find(path.back()) != std::string::npos;
}

}  // namespace

std::string_view Trim(std::string_view text) {
  while (!text.empty() && absl::ascii_isspace(text.front())) text.remove_prefix(1);
  while (!text.empty() && absl::ascii_isspace(text.back())) text.remove_suffix(1);
  return text;
}

std::string_view Unquote(std::string_view text) {
  const bool quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

absl::StatusOr<std::string> ParsePath(std::string_view text) {
  if (Trim(text).empty()) return InvalidArgument("the path is empty");
  std::string path(text);
  const char* home = std::getenv("HOME");
  if ((path == "~" || path.starts_with("~/")) && home != nullptr && *home == '/') {
    path.replace(0, 1, home);
  }
  if (!HasShellSyntax(path)) return path;
  return InvalidArgument(Quote(text), " has what only a shell would read: write the path in full");
}

absl::StatusOr<int> ParseCount(std::string_view text, int least) {
  constexpr int kLargest = 1 << 28;  // Sums of a few still fit an int.
  int count = 0;
  if (absl::SimpleAtoi(std::string(text), &count) && count >= least && count <= kLargest) {
    return count;
  }
  return InvalidArgument(Quote(text), " is not a whole number from ", least, " to ", kLargest);
}

absl::StatusOr<Share> ParseShare(std::string_view text) {
  if (const std::optional<double> fraction = FractionOf(text)) {
    return Share{.fraction = *fraction, .lenient = false};
  }
  return InvalidArgument(Quote(text), " is not a percentage such as 75%");
}

absl::StatusOr<int64_t> ParseSize(std::string_view text) {
  constexpr double kLargest = 0x1p60;
  std::string_view rest = Trim(text);
  const auto quantity = TakeQuantity(rest);
  const std::optional<double> unit = quantity ? BytesPerUnit(quantity->second) : std::nullopt;
  const double bytes = unit ? quantity->first * *unit : 0;
  const bool part_of_a_byte = unit == 1 && bytes != std::floor(bytes);
  if (!rest.empty() || bytes < 1 || bytes > kLargest || part_of_a_byte) {
    return InvalidArgument(Quote(text), " is not a positive size such as 4096, 64MiB or 1.5GB");
  }
  return std::llround(bytes);
}

absl::StatusOr<BudgetRequest> ParseBudget(std::string_view text) {
  if (const std::optional<double> fraction = FractionOf(text)) return Fraction{*fraction};
  if (const absl::StatusOr<int64_t> bytes = ParseSize(text); bytes.ok()) return *bytes;
  return InvalidArgument(Quote(text), " is neither a size such as 64MiB or 40GB,",
                         " nor a percentage such as 90%");
}

absl::StatusOr<Seconds> ParseTime(std::string_view text) {
  constexpr Seconds kLongest = std::chrono::years(10);
  const std::map<std::string, double> units = {{"ms", 1e-3}, {"s", 1},    {"sec", 1},  {"m", 60},
                                               {"min", 60},  {"h", 3600}, {"d", 86400}};
  const auto invalid = [&] {
    return InvalidArgument(Quote(text), " is not a positive time such as 250ms, 30s, 10m or 2h");
  };
  Seconds total{0};
  for (std::string_view rest = Trim(text); !rest.empty();) {
    const auto quantity = TakeQuantity(rest);
    if (!quantity) return invalid();
    const bool bare = quantity->second.empty() && rest.empty() && total == Seconds(0);
    const auto unit = units.find(bare ? "s" : quantity->second);
    if (unit == units.end()) return invalid();
    total += Seconds(quantity->first * unit->second);
  }
  if (total <= Seconds(0)) return invalid();
  return std::min(total, kLongest);
}

absl::StatusOr<bool> ParseBool(std::string_view text) {
  const std::string word = absl::AsciiStrToLower(std::string(Trim(text)));
  bool value = word == "on";
  if (value || word == "off" || absl::SimpleAtob(word, &value)) return value;
  return InvalidArgument(Quote(text), " is neither true nor false");
}

absl::StatusOr<Level> ParseLevel(std::string_view text) {
  const auto* level = std::ranges::find(kLevels, absl::AsciiStrToLower(std::string(text)));
  if (level == kLevels.end()) return InvalidArgument(Quote(text), " is not a level");
  return static_cast<Level>(level - kLevels.begin());
}

std::string_view NameOf(Level level) { return kLevels[static_cast<size_t>(level)]; }

}  // namespace ballast::server
