#include "engine/base/text.h"

#include <fnmatch.h>
#include <unicode/ucnv.h>
#include <unicode/uniset.h>
#include <unicode/unistr.h>
#include <unicode/utf8.h>

#include <clocale>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"

namespace ballast {

bool IsUtf8(std::string_view text) {
  std::string again;
  return icu::UnicodeString::fromUTF8(text).toUTF8String(again) == text;
}

bool HasWideControl(std::string_view text) {
  const icu::UnicodeSet controls(U'\x80', U'\x9f');
  return controls.containsSome(icu::UnicodeString::fromUTF8(text)) != 0;
}

std::string_view Shortened(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return text;
  auto end = static_cast<int32_t>(bytes);
  U8_SET_CP_START(reinterpret_cast<const uint8_t*>(text.data()), 0, end);
  return text.substr(0, end);
}

std::string Unmarked(std::string_view bytes) {
  const auto size = static_cast<int32_t>(bytes.size());
  int32_t mark = 0;
  UErrorCode error = U_ZERO_ERROR;
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is given the size.
  const char* encoding = ucnv_detectUnicodeSignature(bytes.data(), size, &mark, &error);
  if (encoding == nullptr) return std::string(bytes);
  std::string text;
  return icu::UnicodeString(bytes.data() + mark, size - mark, encoding).toUTF8String(text);
}

std::string JsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false,
                                   nlohmann::json::error_handler_t::replace);
}

bool MatchesPattern(std::string_view text, std::string_view pattern) {
  static locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const std::string without_sets = absl::StrReplaceAll(std::string(pattern), {{"[", "[[]"}});
  locale_t before = uselocale(utf8);
  const int result = fnmatch(without_sets.c_str(), std::string(text).c_str(), FNM_NOESCAPE);
  uselocale(before);
  return result == 0;
}

}  // namespace ballast
