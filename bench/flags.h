// A sub-command's arguments, each of the form --name=value or --name=first,second. The benchmarks
// depend on the kernels and CLI11 alone, so that they build without gRPC.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/dtype.h"

namespace ballast::bench {

// These throw std::runtime_error for what they cannot read.
int64_t ParsePositive(std::string_view text);
DType ParseDType(std::string_view text);
// Positive numbers joined by 'x', as many as in `example`.
std::vector<int64_t> ParseExtents(std::string_view text, std::string_view example);
DType ParseFloatType(std::string_view text);
std::vector<std::string> Split(std::string_view text, char separator);

class Flags {
 public:
  explicit Flags(std::span<char* const> arguments);

  bool Has(const std::string& name) const;

  // A flag's value, or `otherwise` if it was not given.
  std::string Take(const std::string& name, std::string_view otherwise);
  std::vector<std::string> TakeList(const std::string& name, std::string_view otherwise);

  // Throws if a flag was given that nothing took.
  void RejectUnknown() const;

 private:
  std::optional<std::string> Find(const std::string& name);  // And takes it.

  std::vector<std::string> untaken_;  // Last first, as CLI11 has them.
};

}  // namespace ballast::bench
