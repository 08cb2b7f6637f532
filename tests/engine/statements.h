// Statements and graphs for tests, written briefly. Operands are values, by name.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "engine/graph/graph.h"
#include "engine/graph/program.h"

namespace ballast::ops {

using kernels::Function;
using List = std::vector<int64_t>;

// As ballast.v1 numbers them.
enum Kind : int64_t {
  kRms = 1,
  kBatch = 4,
  kFirst = 1,
  kLast = 2,
  kMean = 3,
  kSum = 1,
};

// An op whose one operand is x.
Statement On(std::string op, std::string x, Attributes attributes = {});

Statement Linear(std::string x, std::string weight = "w", Attributes attributes = {});
Statement Gather(std::string weight, std::string indices);
Statement Map(Function function, std::vector<Operand> operands);
Statement Join(const std::vector<std::string>& parts, int64_t axis);
Statement Attention(std::string q, std::string k, std::string v, Attributes attributes = {});
// Causal, with a cache.
Statement CachedAttention(std::string q, std::string k, std::string v, DType dtype = DType::kF16);

// The same, with one more operand.
Statement With(Statement statement, std::string role, Operand operand);

}  // namespace ballast::ops

namespace ballast {

inline Operand V(std::string name) { return ValueName{std::move(name)}; }

// The statements' results are named "0", "1", ... The last is the first output.
std::shared_ptr<const Program> MakeProgram(std::vector<NamedValueType> inputs,
                                           std::vector<Statement> statements,
                                           std::vector<std::string> more_outputs = {});

}  // namespace ballast
