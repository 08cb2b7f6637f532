// A small text file as people save it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace ballast::server {

struct Line {
  int number = 0;  // From 1.
  std::string text;
};

absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

// A file's lines, trimmed, without blank ones or comments, which start with a # after a space or at
// the line's start. It is UTF-8, unless a byte order mark says otherwise. Unicode's line ends all
// end a line, and its spaces all become the plain one. No error quotes the file.
absl::StatusOr<std::vector<Line>> ReadLines(const std::string& path);

}  // namespace ballast::server
