#include "engine/graph/program.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"

namespace ballast {
namespace {

int64_t BytesOf(const std::string& name) {
  constexpr int64_t kOverhead = 32;
  return kOverhead + std::ssize(name);
}

int64_t BytesOf(const Statement& statement) {
  int64_t bytes = int64_t{sizeof(statement)} + statement.attributes.heap_bytes();
  for (const std::string& name : statement.outputs) bytes += BytesOf(name);
  for (const auto& entry : statement.operands) {
    bytes += sizeof(entry);
    std::visit(
        [&](const auto& operand) {
          if constexpr (requires { operand.name; }) bytes += BytesOf(operand.name);
        },
        entry.second);
  }
  return bytes;
}

}  // namespace

std::string ValueType::ToString() const {
  const auto append = [](std::string* text, int64_t size) {
    *text += size == kTokensAxis      ? "tokens"
             : size == kSequencesAxis ? "sequences"
             : StandsForSize(size)    ? "open"
                                      : Cat(size);
  };
  return Cat(Info(dtype).name, "[", absl::StrJoin(shape, ",", append), "]");
}

Program::Program(std::string id, Listing listing)
    : id_(std::move(id)), listing_(std::move(listing)) {
  std::set<std::string> weights;
  for (const Statement& statement : statements()) {
    bytes_ += BytesOf(statement);
    for (const auto& [role, operand] : statement.operands) {
      if (const auto* weight = std::get_if<WeightName>(&operand)) weights.insert(weight->name);
    }
  }
  weights_.assign(weights.begin(), weights.end());

  for (const std::string& name : weights_) bytes_ += BytesOf(name);
  for (const std::string& name : outputs()) bytes_ += BytesOf(name);
  for (const NamedValueType& input : inputs()) bytes_ += 2 * BytesOf(input.name);
  for (const SizeRule& size : sizes()) bytes_ += int64_t{sizeof(size)} + std::ssize(size.name);
  for (const auto& [name, version] : weight_versions()) bytes_ += BytesOf(name) + BytesOf(version);
}

int Program::WeightIndex(const std::string& name) const {
  return static_cast<int>(std::ranges::lower_bound(weights_, name) - weights_.begin());
}

std::optional<int> Program::FirstToCache() const {
  for (int i = 0; i < std::ssize(statements()); ++i) {
    if (statements()[i].attributes.Has("cache")) return i;
  }
  return std::nullopt;
}

std::string Program::Label(int statement) const {
  return Cat("op ", statement, " (", statements()[statement].op, ")");
}

}  // namespace ballast
