// Text that a client or a file chose.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace ballast {

bool IsUtf8(std::string_view text);

// Whether it has a control character beyond ASCII's, which a terminal may act on too.
bool HasWideControl(std::string_view text);

// The start of `text`, of at most `bytes`. If `text` is UTF-8, so is the result.
std::string_view Shortened(std::string_view text, size_t bytes);

// A file that starts with a byte order mark, as UTF-8 without one. Any other stays as it is.
std::string Unmarked(std::string_view bytes);

// `text` as a JSON string. What is not UTF-8 becomes U+FFFD.
std::string JsonString(std::string_view text);

// In `pattern`, * stands for any text, ? for any one character, and all else for itself.
bool MatchesPattern(std::string_view text, std::string_view pattern);

}  // namespace ballast
