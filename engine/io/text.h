// Text that a client or a file chose.
#pragma once

#include <string>
#include <string_view>

namespace ballast {

bool IsUtf8(std::string_view text);

// `text` without the byte-order mark that Windows editors put first.
std::string_view WithoutBom(std::string_view text);

// Appends `text` as a JSON string. A byte that is not UTF-8 becomes U+FFFD.
void AppendJsonString(std::string_view text, std::string& json);

// In `pattern`, * stands for any text and ? for any one character.
bool MatchesPattern(std::string_view text, std::string_view pattern);

}  // namespace ballast
