#include "engine/base/text.h"

#include <fnmatch.h>

#include <clocale>
#include <nlohmann/json.hpp>

#include "absl/strings/str_replace.h"

namespace ballast {
namespace {

using OnBadText = nlohmann::json::error_handler_t;

std::string Dump(std::string_view text, OnBadText handler) {
  return nlohmann::json(text).dump(-1, ' ', /*ensure_ascii=*/false, handler);
}

}  // namespace

bool IsUtf8(std::string_view text) {
  try {
    Dump(text, OnBadText::strict);
    return true;
  } catch (const nlohmann::json::type_error&) {
    return false;
  }
}

std::string_view Shortened(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return text;
  constexpr size_t kLongestCharacter = 4;
  for (size_t less = 0; less < kLongestCharacter && less <= bytes; ++less) {
    if (IsUtf8(text.substr(0, bytes - less))) return text.substr(0, bytes - less);
  }
  return text.substr(0, bytes);
}

std::string_view WithoutBom(std::string_view text) {
  constexpr std::string_view kBom = "\xef\xbb\xbf";
  return text.substr(text.starts_with(kBom) ? kBom.size() : 0);
}

std::string JsonString(std::string_view text) { return Dump(text, OnBadText::replace); }

bool MatchesPattern(std::string_view text, std::string_view pattern) {
  static locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const std::string without_sets = absl::StrReplaceAll(std::string(pattern), {{"[", "[[]"}});
  locale_t before = uselocale(utf8);
  const int result = fnmatch(without_sets.c_str(), std::string(text).c_str(), FNM_NOESCAPE);
  uselocale(before);
  return result == 0;
}

}  // namespace ballast
