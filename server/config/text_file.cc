#include "server/config/text_file.h"

#include <unicode/uchar.h>
#include <unicode/unistr.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "engine/base/status.h"
#include "engine/base/text.h"
#include "server/config/values.h"

namespace ballast::server {
namespace {

constexpr size_t kMaxFileBytes = size_t{1} << 20;
constexpr char16_t kByteOrderMark = u'\ufeff';  // Files that were joined have one in the middle.
constexpr const char* kUndecodable = "\ufffd";

bool EndsLine(char16_t letter) {
  const int32_t kind = u_getIntPropertyValue(letter, UCHAR_LINE_BREAK);
  return kind == U_LB_LINE_FEED || kind == U_LB_CARRIAGE_RETURN || kind == U_LB_NEXT_LINE ||
         kind == U_LB_MANDATORY_BREAK;
}

std::vector<std::string> SplitLines(icu::UnicodeString text) {
  text.findAndReplace(u"\r\n", u"\n");
  std::vector<std::string> lines;
  icu::UnicodeString line;
  for (int32_t i = 0; i <= text.length(); ++i) {
    const char16_t letter = i < text.length() ? text[i] : u'\n';
    if (EndsLine(letter)) {
      line.toUTF8String(lines.emplace_back());
      line.remove();
    } else {
      line.append(u_isUWhiteSpace(letter) || letter == kByteOrderMark ? u' ' : letter);
    }
  }
  return lines;
}

}  // namespace

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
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

absl::StatusOr<std::vector<Line>> ReadLines(const std::string& path) {
  BALLAST_ASSIGN_OR_RETURN(const std::string bytes, ReadSmallFile(path));
  std::vector<Line> lines;
  int number = 0;
  for (const std::string_view whole : SplitLines(icu::UnicodeString::fromUTF8(Unmarked(bytes)))) {
    ++number;
    const std::string_view line = Trim(whole.substr(0, whole.find(" #")));
    if (line.empty() || line.starts_with('#')) continue;
    if (line.find('\0') != std::string::npos || line.find(kUndecodable) != std::string::npos) {
      return InvalidArgument(Quote(path), ", line ", number, " is not text: save it as UTF-8");
    }
    lines.push_back({number, std::string(line)});
  }
  return lines;
}

}  // namespace ballast::server
