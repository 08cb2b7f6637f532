#include "tests/engine/run/variants.h"

#include <cmath>
#include <limits>
#include <set>

namespace ballast {
namespace {

using ops::Function;

constexpr int64_t kRank = 4;

class VariantWriter {
 public:
  VariantWriter(const Variant& variant, int64_t width) : variant_(variant), width_(width) {}

  std::shared_ptr<const Program> Write() && {
    std::string h = Add(ops::Gather("embedding", "x"));
    for (int layer = 0; layer < variant_.layers; ++layer) h = Layer(layer, h);
    if (variant_.ending != Variant::kAllLogits) {
      const ops::Kind kind = variant_.ending == Variant::kMeanOfStep ? ops::kMean : ops::kLast;
      h = Add(ops::On("pool", h, {{"kind", kind}}));
    }
    h = Logits(h);
    if (variant_.ending == Variant::kGreedy) Add(ops::On("argmax", h));
    return MakeProgram(inputs_, statements_, {outputs_.begin(), outputs_.end()});
  }

 private:
  std::string Add(Statement statement) {
    statements_.push_back(std::move(statement));
    return Cat(statements_.size() - 1);
  }
  std::string Sum(const std::string& a, Operand b) {
    return Add(ops::Map(Function::kAdd, {V(a), std::move(b)}));
  }
  std::string Shaped(const std::string& x, ops::List shape) {
    return Add(ops::On("reshape", x, {{"shape", std::move(shape)}}));
  }
  std::string Norm(const std::string& x, const std::string& weight) {
    return Add(ops::With(ops::On("normalize", x, {{"kind", ops::kRms}, {"epsilon", 1e-5}}),
                         "weight", WeightName{weight}));
  }
  std::string Logits(const std::string& h) {
    return Add(ops::Linear(Norm(h, "norm"), "embedding"));
  }
  std::string Input(Shape shape) {
    inputs_.push_back({Cat("input ", inputs_.size()), {DType::kF32, std::move(shape)}});
    return inputs_.back().name;
  }

  std::string Layer(int layer, std::string h) {
    const int site = layer * Variant::kSitesInALayer;
    const auto linear = [&](const std::string& x, const char* name) {
      return Add(ops::Linear(x, Cat(name, layer)));
    };
    const auto heads = [&](const std::string& x) { return Shaped(x, {-1, 2, width_ / 2}); };

    std::string x = Hooked(site, Norm(h, Cat("norm", layer)), h);
    const std::string q = linear(x, "q");
    const std::string k = Hooked(site + 1, linear(x, "k"), x);
    const std::string v = heads(linear(x, "v"));
    const std::string turned_q = Add(ops::On("rope", heads(q)));
    const std::string turned_k = Add(ops::On("rope", heads(k)));
    Statement attention = ops::Attention(turned_q, turned_k, v, {{"causal", 1}});
    if (variant_.cached) {
      attention = ops::CachedAttention(turned_q, turned_k, v, DType::kF32);
      attention.attributes.Set("cache.name", Cat(layer));
    }
    h = Sum(h, V(linear(Shaped(Add(attention), {-1, width_}), "o")));

    x = Norm(h, Cat("norm", layer));
    const std::string gate = Hooked(site + 2, linear(x, "gate"), x);
    const std::string both = Add(ops::Map(Function::kSwiGlu, {V(gate), V(linear(x, "up"))}));
    return Hooked(site + 3, Sum(h, V(linear(both, "down"))), h);
  }

  // `before` is the value that it was made from.
  std::string Hooked(int site, std::string value, const std::string& before) {
    for (const Variant::Hook& hook : variant_.hooks) {
      if (hook.site == site) value = Changed(hook, value, before);
    }
    return value;
  }

  std::string Changed(const Variant::Hook& hook, const std::string& x, const std::string& before) {
    switch (hook.change) {
      case Variant::kAddWeight:
        return Sum(x, WeightName{Cat("vector", hook.choice)});
      case Variant::kScale:
        return Add(ops::Map(Function::kMul, {V(x), 1.5 + hook.choice}));
      case Variant::kAddFixedInput:
        return Sum(x, V(Add(ops::Map(Function::kTanh, {V(Input({width_}))}))));
      case Variant::kAddSequenceInput:
        return Sum(x, V(Input({kSequencesAxis, width_})));
      case Variant::kAddPositions:
        return Sum(x, V(Add(ops::Map(Function::kSin, {V(Shaped(Add({"positions"}), {-1, 1}))}))));
      case Variant::kRotateColumns: {
        const int64_t cut = 1 + hook.choice;
        const std::string front = Add(ops::On("slice", x, {{"axis", 1}, {"stop", cut}}));
        return Add(ops::Join({Add(ops::On("slice", x, {{"axis", 1}, {"start", cut}})), front}, 1));
      }
      case Variant::kReturn:
        outputs_.insert(x);
        return x;
      case Variant::kLens:
        outputs_.insert(Logits(x));
        return x;
      case Variant::kLowRank: {
        const std::string narrow = Add(ops::Linear(before, Cat("a", hook.choice)));
        const std::string wide = Add(ops::Linear(narrow, Cat("b", hook.choice)));
        return Sum(x, V(Add(ops::Map(Function::kMul, {V(wide), 2.0}))));
      }
      case Variant::kNan:
        return Sum(x, std::numeric_limits<double>::quiet_NaN());
      case Variant::kSlow: {
        std::string y = x;
        for (int i = 0; i < 200; ++i) y = Norm(Add(ops::Linear(y, "q0")), "norm");
        return y;
      }
      default:
        return Sum(x, V(Add(ops::Gather("embedding",
                                        Add(ops::Map(Function::kAdd, {V("x"), int64_t{1000}}))))));
    }
  }

  const Variant& variant_;
  const int64_t width_;
  std::vector<NamedValueType> inputs_ = {{"x", {DType::kI32, {kTokensAxis}}}};
  std::vector<Statement> statements_;
  std::set<std::string> outputs_;
};

}  // namespace

void VariantTest::PutModel(int64_t width) {
  width_ = width;
  const auto put = [&](const std::string& name, const Shape& shape) {
    Put(name, shape, Random(shape.size() == 1 ? shape[0] : shape[0] * shape[1]));
  };
  put("embedding", {kVocabulary, width});
  put("norm", {width});
  for (int layer = 0; layer < Variant::kLayers; ++layer) {
    put(Cat("norm", layer), {width});
    for (const char* name : {"q", "k", "v", "o", "gate", "up", "down"}) {
      put(Cat(name, layer), {width, width});
    }
  }
  for (int choice = 0; choice < Variant::kChoices; ++choice) {
    put(Cat("vector", choice), {width});
    put(Cat("a", choice), {kRank << choice, width});
    put(Cat("b", choice), {width, kRank << choice});
  }
}

std::shared_ptr<const Program> VariantTest::ProgramOf(const Variant& variant) const {
  return VariantWriter(variant, width_).Write();
}

Request VariantTest::StepOf(const std::shared_ptr<const Program>& program,
                            const std::string& workspace, int64_t position, const Ints& ids) {
  Request request = Step(program, workspace, position, ids);
  for (const auto& [name, type] : std::span(program->inputs()).subspan(1)) {
    Floats values(width_);
    for (int i = 0; i < width_; ++i) {
      values[i] = std::sin(static_cast<float>(i * ids.front() + std::ssize(request.inputs)));
    }
    request.inputs.push_back(
        {name, Tensor(type.has_sequences() ? Shape{1, width_} : Shape{width_}, values)});
  }
  return request;
}

::testing::AssertionResult SameOutputs(const absl::StatusOr<Reply>& got,
                                       const absl::StatusOr<Reply>& want) {
  if (!got.ok() || !want.ok()) {
    return ::testing::AssertionFailure() << got.status() << ", expected " << want.status();
  }
  for (size_t i = 0; i < want->outputs.size(); ++i) {
    ::testing::AssertionResult same =
        want->outputs[i].tensor.type.dtype() == DType::kF32
            ? Close(Values(got, i), Values(want, i))
            : ::testing::AssertionResult(Values<int32_t>(got, i) == Values<int32_t>(want, i));
    if (!same) return same << " in output " << i;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace ballast
