// Every flag: its name, the option that it sets, and what --help says of it.
#pragma once

#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "server/config/flags.h"

namespace ballast::server {

struct Flag {
  struct Path {
    std::string* value;
  };
  struct Paths {
    std::vector<std::string>* values;
  };
  struct CountOrZero {
    int* value;
  };
  struct SizeOrZero {
    std::optional<int64_t>* value;
  };
  struct MoreFlags {};

  std::string_view name;
  // An int is a count, and an int64_t a size.
  std::variant<std::string*, std::vector<std::string>*, Path, Paths, bool*, int*, CountOrZero,
               int64_t*, SizeOrZero, Seconds*, BudgetRequest*, Share*, Level*, MoreFlags>
      target;
  std::string_view help;
};

std::vector<Flag> FlagsOf(Options& options);

}  // namespace ballast::server
