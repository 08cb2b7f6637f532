// Text that a client or a file chose.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace ballast {

bool IsUtf8(std::string_view text);

// The start of `text`, of at most `bytes`. If `text` is UTF-8, so is the result.
std::string_view Shortened(std::string_view text, size_t bytes);

// `text` without the byte-order mark that Windows editors put first.
std::string_view WithoutBom(std::string_view text);

// `text` as a JSON string. What is not UTF-8 becomes U+FFFD.
std::string JsonString(std::string_view text);

// In `pattern`, * stands for any text, ? for any one character, and all else for itself.
bool MatchesPattern(std::string_view text, std::string_view pattern);

}  // namespace ballast
