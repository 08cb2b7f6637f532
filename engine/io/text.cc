#include "engine/io/text.h"

#include <algorithm>
#include <cstdint>

namespace ballast {
namespace {

// The length of the well-formed character that `text` starts with, or 0.
size_t CharacterLength(std::string_view text) {
  const auto byte = [&](size_t i) { return i < text.size() ? static_cast<uint8_t>(text[i]) : 0; };
  const int lead = byte(0);
  if (lead < 0x80) return 1;
  if (lead < 0xc2 || lead > 0xf4) return 0;
  // The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF.
  if ((lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xed && byte(1) > 0x9f)) return 0;
  if ((lead == 0xf0 && byte(1) < 0x90) || (lead == 0xf4 && byte(1) > 0x8f)) return 0;
  const size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  for (size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0) != 0x80) return 0;
  }
  return length;
}

// `text` without its first character, or its first byte if that starts none.
std::string_view AfterCharacter(std::string_view text) {
  return text.substr(std::max<size_t>(CharacterLength(text), 1));
}

}  // namespace

bool IsUtf8(std::string_view text) {
  for (; !text.empty(); text = AfterCharacter(text)) {
    if (CharacterLength(text) == 0) return false;
  }
  return true;
}

std::string_view WithoutBom(std::string_view text) {
  constexpr std::string_view kBom = "\xef\xbb\xbf";
  return text.substr(text.starts_with(kBom) ? kBom.size() : 0);
}

void AppendJsonString(std::string_view text, std::string& json) {
  constexpr std::string_view kHex = "0123456789abcdef";
  json += '"';
  for (; !text.empty(); text = AfterCharacter(text)) {
    const auto lead = static_cast<uint8_t>(text[0]);
    if (lead == '"' || lead == '\\') json += '\\';
    if (lead < 0x20) {
      json += {'\\', 'u', '0', '0', kHex[lead / 16], kHex[lead % 16]};
    } else if (const size_t length = CharacterLength(text); length > 0) {
      json += text.substr(0, length);
    } else {
      json += "\xef\xbf\xbd";
    }
  }
  json += '"';
}

bool MatchesPattern(std::string_view text, std::string_view pattern) {
  // On a mismatch, only the latest * need take one more character.
  bool starred = false;
  std::string_view pattern_after_star;
  std::string_view text_after_star;
  while (!text.empty()) {
    if (pattern.starts_with('*')) {
      starred = true;
      pattern = pattern_after_star = pattern.substr(1);
      text_after_star = text;
    } else if (pattern.starts_with('?') || pattern.starts_with(text[0])) {
      text = pattern[0] == '?' ? AfterCharacter(text) : text.substr(1);
      pattern.remove_prefix(1);
    } else if (starred) {
      text = text_after_star = AfterCharacter(text_after_star);
      pattern = pattern_after_star;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*') == std::string_view::npos;
}

}  // namespace ballast
