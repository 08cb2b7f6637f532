#include "bench/flags.h"

#include <charconv>
#include <memory>
#include <stdexcept>

namespace ballast::bench {

int64_t ParsePositive(std::string_view text) {
  int64_t value = 0;
  const char* end = std::to_address(text.end());
  if (std::from_chars(std::to_address(text.begin()), end, value).ptr != end || value <= 0) {
    throw std::runtime_error("'" + std::string(text) + "' is not a positive number");
  }
  return value;
}

DType ParseDType(std::string_view text) {
  if (const auto dtype = DTypeFromName(text)) return *dtype;
  throw std::runtime_error("'" + std::string(text) + "' is not a dtype");
}

std::vector<std::string> Split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::vector<int64_t> ParseExtents(std::string_view text, std::string_view example) {
  std::vector<int64_t> extents;
  for (const std::string& part : Split(text, 'x')) extents.push_back(ParsePositive(part));
  if (extents.size() != Split(example, 'x').size()) {
    throw std::runtime_error("'" + std::string(text) + "' is not a shape like " +
                             std::string(example));
  }
  return extents;
}

DType ParseFloatType(std::string_view text) {
  const DType dtype = ParseDType(text);
  if (!IsFloat(dtype)) throw std::runtime_error(std::string(text) + " is not f32, f16 or bf16");
  return dtype;
}

Flags::Flags(std::span<char* const> arguments) {
  for (const std::string argument : arguments) {
    const size_t equals = argument.find('=');
    if (!argument.starts_with("--") || equals == std::string::npos) {
      throw std::runtime_error("'" + argument + "' is not of the form --name=value");
    }
    values_[argument.substr(2, equals - 2)] = argument.substr(equals + 1);
  }
}

std::string Flags::Take(const std::string& name, std::string_view otherwise) {
  const auto given = values_.extract(name);
  return given ? given.mapped() : std::string(otherwise);
}

std::vector<std::string> Flags::TakeList(const std::string& name, std::string_view otherwise) {
  return Split(Take(name, otherwise), ',');
}

void Flags::RejectUnknown() const {
  if (!values_.empty()) throw std::runtime_error("unknown flag --" + values_.begin()->first);
}

}  // namespace ballast::bench
