#include "server/config/text.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace ballast::server {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 20;

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const auto close = [](FILE* file) { std::fclose(file); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  std::string bytes(kMaxFileBytes + 1, '\0');
  if (file) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    return InvalidArgument("cannot read ", Quote(path), ": ", std::strerror(errno));
  }
  if (bytes.size() > kMaxFileBytes) {
    return InvalidArgument(Quote(path), " is over ", ByteCount(kMaxFileBytes));
  }
  return bytes;
}

// Windows PowerShell's `>` writes UTF-16.
std::optional<std::string> ToUtf8(std::string bytes) {
  if (!bytes.starts_with("\xff\xfe") && !bytes.starts_with("\xfe\xff")) return bytes;
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) return std::nullopt;
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left != 0) return std::nullopt;
  text.resize(text.size() - out_left);
  return text;
}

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

}  // namespace

absl::StatusOr<std::vector<Line>> ReadLines(const std::string& path) {
  BALLAST_ASSIGN_OR_RETURN(std::string bytes, ReadFile(path));
  std::optional<std::string> text = ToUtf8(std::move(bytes));
  if (!text || text->find('\0') != std::string::npos) {
    return InvalidArgument(Quote(path), " is not a text file: save it as UTF-8");
  }
  constexpr const char* kByteOrderMark = "\xef\xbb\xbf";
  constexpr const char* kNoBreakSpace = "\xc2\xa0";
  absl::StrReplaceAll(
      {{kByteOrderMark, ""}, {kNoBreakSpace, " "}, {"\t", " "}, {"\r\n", "\n"}, {"\r", "\n"}},
      &*text);
  const std::vector<std::string> whole_lines = absl::StrSplit(*text, '\n');
  std::vector<Line> lines;
  int number = 0;
  for (const std::string_view whole : whole_lines) {
    ++number;
    const std::string_view line = Trim(whole.substr(0, whole.find(" #")));
    if (!line.empty() && !line.starts_with('#')) lines.push_back({number, std::string(line)});
  }
  return lines;
}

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
  std::string_view rest = Trim(text);
  if (!rest.ends_with('%')) {
    if (const absl::StatusOr<int64_t> bytes = ParseSize(text); bytes.ok()) return *bytes;
  } else if (const auto quantity = TakeQuantity(rest); quantity && rest == "%") {
    const auto& [percent, unit] = *quantity;
    if (unit.empty() && percent > 0 && percent <= 100) return Fraction{percent / 100};
  }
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

}  // namespace ballast::server
