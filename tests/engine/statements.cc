#include "tests/engine/statements.h"

#include <atomic>

namespace ballast::ops {

Statement On(std::string op, std::string x, Attributes attributes) {
  return {std::move(op), {{"x", V(std::move(x))}}, std::move(attributes)};
}

Statement Linear(std::string x, std::string weight, Attributes attributes) {
  return With(On("linear", std::move(x), std::move(attributes)), "weight",
              WeightName{std::move(weight)});
}

Statement Gather(std::string weight, std::string indices) {
  return {"gather",
          {{"weight", WeightName{std::move(weight)}}, {"indices", V(std::move(indices))}}};
}

Statement Map(Function function, std::vector<Operand> operands) {
  Statement map = {"elementwise", {}, {{"function", static_cast<int64_t>(function)}}};
  char role = 'a';
  for (Operand& operand : operands)
    map.operands.emplace_back(std::string{role++}, std::move(operand));
  return map;
}

Statement Join(const std::vector<std::string>& parts, int64_t axis) {
  Statement concat = {"concat", {}, {{"axis", axis}}};
  for (const std::string& part : parts) concat.operands.emplace_back("parts", V(part));
  return concat;
}

Statement Attention(std::string q, std::string k, std::string v, Attributes attributes) {
  return {"attention",
          {{"q", V(std::move(q))}, {"k", V(std::move(k))}, {"v", V(std::move(v))}},
          std::move(attributes)};
}

Statement CachedAttention(std::string q, std::string k, std::string v, DType dtype) {
  return Attention(std::move(q), std::move(k), std::move(v),
                   {{"causal", 1},
                    {"cache", 1},
                    {"cache.name", "layer"},
                    {"cache.dtype", static_cast<int64_t>(dtype)}});
}

Statement With(Statement statement, std::string role, Operand operand) {
  statement.operands.emplace_back(std::move(role), std::move(operand));
  return statement;
}

}  // namespace ballast::ops

namespace ballast {

std::shared_ptr<const Program> MakeProgram(std::vector<NamedValueType> inputs,
                                           std::vector<Statement> statements,
                                           std::vector<std::string> more_outputs) {
  static std::atomic<int> count = 0;
  for (size_t i = 0; i < statements.size(); ++i) statements[i].outputs = {Cat(i)};
  if (!statements.empty()) more_outputs.insert(more_outputs.begin(), Cat(statements.size() - 1));
  return std::make_shared<const Program>(
      Cat("program ", ++count),
      Program::Listing{std::move(inputs), std::move(statements), std::move(more_outputs)});
}

}  // namespace ballast
