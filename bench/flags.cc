#include "bench/flags.h"

#include <CLI/CLI.hpp>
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

Flags::Flags(std::span<char* const> arguments) : untaken_(arguments.rbegin(), arguments.rend()) {}

bool Flags::Has(const std::string& name) const { return Flags(*this).Find(name).has_value(); }

std::string Flags::Take(const std::string& name, std::string_view otherwise) {
  return Find(name).value_or(std::string(otherwise));
}

std::optional<std::string> Flags::Find(const std::string& name) {
  CLI::App parser;
  parser.allow_extras()->set_help_flag();
  const CLI::Option* option = parser.add_option("--" + name)->take_last();
  parser.parse(untaken_);  // Which leaves the rest there.
  return option->empty() ? std::nullopt : std::optional(option->results().back());
}

std::vector<std::string> Flags::TakeList(const std::string& name, std::string_view otherwise) {
  return Split(Take(name, otherwise), ',');
}

void Flags::RejectUnknown() const {
  if (!untaken_.empty()) throw std::runtime_error("unknown flag " + untaken_.back());
}

}  // namespace ballast::bench
