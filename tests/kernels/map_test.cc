#include <cstdint>
#include <limits>
#include <numbers>

#include "kernels/float16.h"
#include "tests/kernels/view_test.h"

namespace ballast::kernels {
namespace {

using enum Function;
using enum DType;
using Wholes = std::vector<int64_t>;

constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
constexpr int64_t kMost = std::numeric_limits<int64_t>::max();

double Reference(Function function, double a, double b, double c) {
  const auto most = [](double x, double y) { return std::isnan(x) || x > y ? x : y; };
  const auto silu = [&] { return a / (1 + std::exp(-a)); };
  switch (function) {
      // clang-format off
    case kAdd: return a + b;
    case kSub: return a - b;
    case kMul: return a * b;
    case kDiv: return a / b;
    case kMin: return -most(-a, -b);
    case kMax: return most(a, b);
    case kPow: return std::pow(a, b);
    case kSwiGlu: return silu() * b;
    case kEq: return a == b;
    case kNe: return a != b;
    case kLt: return a < b;
    case kLe: return a <= b;
    case kGt: return a > b;
    case kGe: return a >= b;
    case kAnd: return a != 0 && b != 0;
    case kOr: return a != 0 || b != 0;
    case kXor: return (a != 0) != (b != 0);
    case kFloorDiv: return std::floor(a / b);
    case kMod: return a - b * std::floor(a / b);
    case kNeg: return -a;
    case kAbs: return std::abs(a);
    case kExp: return std::exp(a);
    case kLog: return std::log(a);
    case kRsqrt: return 1 / std::sqrt(a);
    case kTanh: return std::tanh(a);
    case kRelu: return most(a, 0);
    case kSilu: return silu();
    case kGelu: return a * std::erfc(-a / std::numbers::sqrt2) / 2;
    case kSin: return std::sin(a);
    case kCos: return std::cos(a);
    case kErf: return std::erf(a);
    case kSoftplus: return a > 50 ? a : std::log1p(std::exp(a));
    case kNot: return a == 0;
    case kFloor: return std::floor(a);
    case kCeil: return std::ceil(a);
    case kRound: return std::nearbyint(a);
    case kSign: return (a > 0) - (a < 0);
    case kLog1p: return std::log1p(a);
    case kExpm1: return std::expm1(a);
    case kWhere: return a != 0 ? b : c;
    case kClamp: return -most(-most(a, b), -c);
    default: return a;
      // clang-format on
  }
}

double CastTo(DType dtype, double value) {
  if (dtype == kBool) return value != 0;
  if (IsFloat(dtype))
    return WithFloatType(
        dtype, [&]<class T>(T) { return static_cast<float>(T(static_cast<float>(value))); });
  return dtype == kI32 ? std::clamp(std::trunc(value), -0x1p31, 0x1p31 - 1) : std::trunc(value);
}

// For functions that F32 rounds correctly, and values far from any overflow.
double Interpret(const Instruction& instruction, const Doubles& values, int64_t column) {
  const Function function = instruction.function;
  const DType arithmetic = instruction.integer ? kI64 : kF32;
  double operands[3] = {};
  for (int i = 0; i < Arity(function); ++i) {
    const bool condition = i == 0 && (function == kWhere || function == kNot);
    operands[i] = CastTo(condition ? kBool : arithmetic, values[instruction.operands[i]]);
  }
  if (function == kIndex) operands[0] = static_cast<double>(column);
  if (function == kConstant)
    operands[0] = instruction.integer ? static_cast<double>(instruction.whole) : instruction.real;
  return CastTo(instruction.dtype,
                CastTo(arithmetic, Reference(function, operands[0], operands[1], operands[2])));
}

class MapTest : public ViewTest {
 protected:
  // One function of dense inputs.
  static Map OneFunction(Function function, bool integer, DType dtype, int64_t count,
                         std::initializer_list<In> inputs) {
    Map op = {.shape = {count}, .instruction_count = 1, .out_strides = {1}};
    for (const In& input : inputs) op.inputs[op.input_count++] = {input, {1}};
    op.instructions[0] = {function, integer, dtype, {0, 1, 2}};
    return op;
  }

  Doubles Cast(const Doubles& values, DType from, DType to) {
    const int64_t count = std::ssize(values);
    return Result(OneFunction(kCast, !IsFloat(from), to, count, {Input(values, from)}), count, to);
  }

  Wholes OfWholes(Function function, const Wholes& a, const Wholes& b) {
    Map op =
        OneFunction(function, true, kI64, std::ssize(a), {{Upload(a), kI64}, {Upload(b), kI64}});
    op.out = Output(std::ssize(a), kI64);
    Execute(op);
    return Download(static_cast<int64_t*>(op.out.data), std::ssize(a));
  }

  // Most operands are recent, so that most of a chain reaches its result.
  Instruction RandomInstruction(const Map& op, bool floats) {
    Instruction instruction = {
        .function = OneOf({kAdd, kAdd, kSub, kSub, kMin, kMax, kLt, kNe, kNeg, kAbs, kCast, kNot,
                           kFloor, kWhere, kWhere, kClamp, kConstant, floats ? kAdd : kIndex}),
        .integer = !floats && Maybe(),
        .dtype = floats ? OneOf({kF32, kF32, AnyFloat(), AnyFloat(), AnyFloat(), kBool})
                        : AnyValueType(),
        .real = Random(1)[0],
        .whole = OneOf({-3, 0, 2})};
    if (op.input_count + op.instruction_count == 0) instruction.function = kConstant;
    for (int i = 0; i < Arity(instruction.function); ++i) {
      const int values = op.input_count + op.instruction_count;
      const int value = Maybe() ? values - 1 : static_cast<int>(random_() % values);
      instruction.operands[i] =
          value < op.input_count ? value : value - op.input_count + kMaxMapInputs;
    }
    return instruction;
  }

  // Runs `op` into a random placement, and checks the whole array around it.
  void ExpectElements(Map op, const Shape& shape, const Doubles& elements) {
    const Placement target = Place(shape, /*may_broadcast=*/false);
    const DType dtype = op.instructions[op.instruction_count - 1].dtype;
    Doubles want = Rounded(Doubles(target.size, 77), dtype);
    const Out array = {Upload(Encode(want, dtype)), dtype};
    for (int64_t i = 0; i < std::ssize(elements); ++i) want[target.At(i)] = elements[i];
    op.rank = static_cast<int>(shape.size());
    op.shape = ExtentsOf(shape);
    op.out = {static_cast<uint8_t*>(array.data) + ByteSize(dtype, target.start), dtype};
    op.out_strides = target.strides;
    Execute(op);
    EXPECT_TRUE(Near(Values(array, target.size), want));
  }

  void CheckRandomChain(const Shape& shape, int inputs, int instructions, bool floats) {
    Map op;
    std::vector<Doubles> elements;
    for (; op.input_count < inputs; ++op.input_count) {
      const DType dtype =
          floats ? OneOf({AnyFloat(), AnyFloat(), AnyFloat(), kBool}) : AnyValueType();
      const Placement placement = Place(shape);
      const Doubles array = RandomValues(placement.size, dtype);
      op.inputs[op.input_count] = placement.View(Input(array, dtype));
      elements.push_back(placement.Elements(array));
    }
    for (; op.instruction_count < instructions; ++op.instruction_count) {
      op.instructions[op.instruction_count] = RandomInstruction(op, floats);
    }
    Doubles want(CountOf(shape));
    Doubles values(kMaxMapInputs + instructions);
    for (int64_t i = 0; i < std::ssize(want); ++i) {
      for (int j = 0; j < inputs; ++j) values[j] = elements[j][i];
      for (int j = 0; j < instructions; ++j)
        values[kMaxMapInputs + j] = Interpret(op.instructions[j], values, i % shape.back());
      want[i] = values.back();
    }
    ExpectElements(op, shape, want);
  }

  Shape RandomShape() {
    return OneOf<Shape>({{0},
                         {1},
                         {1031},
                         {3, 0},
                         {9, 16},
                         {70, 130},
                         {33, 3},
                         {7, 2},
                         {5, 1},
                         {2, 9, 40},
                         {2, 1, 3, 2, 1, 2, 2, 8}});
  }
};

BALLAST_ON_EVERY_BACKEND(MapTest);

TEST_P(MapTest, FunctionsMatchFloat64) {
  Doubles a = {0, 0.5, 1.5, 2.5, -0.5, -1, 7, -7, 1e-10F, -20, 100, 12345, kNan, 3, 0};
  Doubles b = {0, 0.5, -2, kNan, 3, 0, -2, 2, 1, 4, 0.1F, 7, 1, 3, 5};
  for (const double value : Random(200, kF32, 2)) a.push_back(value);
  for (const double value : Random(200, kF32, 2)) b.push_back(value);
  const Doubles c = Random(std::ssize(a));
  const Map floats = OneFunction(kAdd, false, kF32, std::ssize(a), {Input(a), Input(b), Input(c)});
  Map mixed = floats;  // An integer input, even an idle one, takes a GPU to another kernel.
  mixed.inputs[mixed.input_count++] = {Input(c, kI32), {1}};
  for (const Function function :
       {kAdd,   kSub,   kMul,   kDiv,  kMin,   kMax,   kPow,      kSwiGlu, kEq,  kNe,       kLt,
        kLe,    kGt,    kGe,    kAnd,  kOr,    kXor,   kFloorDiv, kMod,    kNeg, kAbs,      kExp,
        kLog,   kRsqrt, kTanh,  kRelu, kSilu,  kGelu,  kSin,      kCos,    kErf, kSoftplus, kNot,
        kFloor, kCeil,  kRound, kSign, kLog1p, kExpm1, kWhere,    kClamp}) {
    Doubles want(a.size());
    for (size_t i = 0; i < a.size(); ++i) want[i] = Reference(function, a[i], b[i], c[i]);
    for (Map op : {floats, mixed}) {
      op.instructions[0].function = function;
      EXPECT_TRUE(Near(Result(op, std::ssize(a)), Rounded(want), 1e-5))
          << static_cast<int>(function);
    }
  }
}

TEST_P(MapTest, IntegersDivideAsPythonsDoAndNeverTrap) {
  const Wholes a = {7, -7, 7, -7, -6, 5, kLeast, kMost};
  const Wholes b = {2, 2, -2, -2, 3, 0, -1, kLeast};
  EXPECT_EQ(OfWholes(kFloorDiv, a, b), (Wholes{3, -4, -4, 3, -2, 0, kLeast, -1}));
  EXPECT_EQ(OfWholes(kMod, a, b), (Wholes{1, 1, -1, -1, 0, 0, 0, -1}));
  EXPECT_EQ(OfWholes(kDiv, a, b), (Wholes{3, -3, -3, 3, -2, 0, kLeast, 0}));
}

TEST_P(MapTest, IntegersKeepAllTheirBitsAndWrap) {
  EXPECT_EQ(OfWholes(kAdd, {kMost, kMost - 2}, {1, 1}), (Wholes{kLeast, kMost - 1}));
  EXPECT_EQ(OfWholes(kMul, {kMost, 3'000'000'001}, {2, 3}), (Wholes{-2, 9'000'000'003}));
  EXPECT_EQ(OfWholes(kPow, {3, 2, 2, -1, 0}, {39, 64, -1, -3, 0}),
            (Wholes{4'052'555'153'018'976'267, 0, 0, -1, 1}));
  EXPECT_EQ(OfWholes(kLt, {kMost - 1, kMost}, {kMost, kMost}), (Wholes{1, 0}));
  EXPECT_EQ(OfWholes(kAbs, {kLeast, -4}, {0, 0}), (Wholes{kLeast, 4}));
  EXPECT_EQ(OfWholes(kAnd, {12, -1}, {10, kLeast}), (Wholes{8, kLeast}));
  EXPECT_EQ(OfWholes(kOr, {12}, {10}), Wholes{14});
  EXPECT_EQ(OfWholes(kXor, {12}, {10}), Wholes{6});
}

TEST_P(MapTest, I32WrapsAtEachStepButACastSaturates) {
  const In a = Input(Doubles{0x1p31 - 1, -0x1p31, 65536}, kI32);
  const In b = Input(Doubles{1, -1, 65537}, kI32);
  const auto of = [&](Function function) { return OneFunction(function, true, kI32, 3, {a, b}); };
  EXPECT_EQ(Result(of(kAdd), 3, kI32), (Doubles{-0x1p31, 0x1p31 - 1, 131073}));
  EXPECT_EQ(Result(of(kMul), 3, kI32), (Doubles{0x1p31 - 1, -0x1p31, 65536}));
  EXPECT_EQ(Result(of(kFloorDiv), 3, kI32), (Doubles{0x1p31 - 1, -0x1p31, 0}));
  EXPECT_EQ(Result(of(kNeg), 3, kI32), (Doubles{1 - 0x1p31, -0x1p31, -65536}));

  Map chain = of(kAdd);
  chain.instructions[chain.instruction_count++] = {kCast, true, kI64, {kMaxMapInputs}};
  EXPECT_EQ(Result(chain, 3, kI64), (Doubles{-0x1p31, 0x1p31 - 1, 131073}));
  std::swap(chain.instructions[0].dtype, chain.instructions[1].dtype);
  EXPECT_EQ(Result(chain, 3, kI32), (Doubles{0x1p31 - 1, -0x1p31, 131073}));
}

TEST_P(MapTest, LogicOnBoolsGivesBools) {
  const In a = Input(Doubles{0, 0, 1, 1}, kBool);
  const In b = Input(Doubles{0, 1, 0, 1}, kBool);
  EXPECT_EQ(Result(OneFunction(kAnd, true, kBool, 4, {a, b}), 4, kBool), (Doubles{0, 0, 0, 1}));
  EXPECT_EQ(Result(OneFunction(kXor, true, kBool, 4, {a, b}), 4, kBool), (Doubles{0, 1, 1, 0}));
  EXPECT_EQ(Result(OneFunction(kNot, true, kBool, 4, {a}), 4, kBool), (Doubles{1, 1, 0, 0}));
}

TEST_P(MapTest, CastToIntegerTruncatesAndSaturates) {
  const Doubles x = {2.9, -2.9, 3e9, -1e30, kInf, kNan, 0};
  EXPECT_TRUE(Near(Cast(x, kF32, kI32), {2, -2, 0x1p31 - 1, -0x1p31, 0x1p31 - 1, 0, 0}));
  EXPECT_TRUE(Near(Cast(x, kF32, kI64), {2, -2, 3e9, -0x1p63, 0x1p63, 0, 0}));
  EXPECT_TRUE(Near(Cast(x, kF16, kBool), {1, 1, 1, 1, 1, 1, 0}));
}

TEST_P(MapTest, CastOfIntegersIsExact) {
  const Doubles x = {16777217, -5, 0, 0x1p40 + 1};
  EXPECT_TRUE(Near(Cast(x, kI64, kI64), x));
  EXPECT_TRUE(Near(Cast(x, kI64, kI32), {16777217, -5, 0, 0x1p31 - 1}));
  EXPECT_TRUE(Near(Cast(x, kI64, kF16), {kInf, -5, 0, kInf}));
  EXPECT_TRUE(Near(Cast({16777217, -5}, kI32, kI64), {16777217, -5}));
  EXPECT_TRUE(Near(Cast({1, 0}, kBool, kF32), {1, 0}));
}

TEST_P(MapTest, RandomChainsAreExact) {
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    CheckRandomChain(RandomShape(), OneOf({0, 1, 2, 3, kMaxMapInputs}),
                     OneOf({1, 2, 3, 6, kMaxMapInstructions}), Maybe());
  }
}

TEST_P(MapTest, LargeChainsAreExact) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU has one kernel for all sizes";
  for (int trial = 0; trial < 12; ++trial) {
    SCOPED_TRACE(trial);
    CheckRandomChain(OneOf<Shape>({{700'001}, {701, 1001}, {700, 1000}}), 3, OneOf({1, 3, 8}),
                     true);
  }
}

TEST_P(MapTest, CopiesBetweenAnyLayouts) {
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    const Shape shape = RandomShape();
    const DType dtype = AnyValueType();
    const Placement source = Place(shape);
    const Doubles array = RandomValues(source.size, dtype);
    Map op = OneFunction(kCast, false, dtype, 0, {In{}});
    op.inputs[0] = source.View(Input(array, dtype));
    ExpectElements(op, shape, source.Elements(array));
  }
}

TEST_P(MapTest, ACopyKeepsBits) {
  const std::vector<uint16_t> nans = {0x7c01, 0xfe55, 0x8000};
  Map op = OneFunction(kCast, false, kF16, 3, {{Upload(nans), kF16}});
  op.out = Output(3, kF16);
  Execute(op);
  EXPECT_EQ(Download(static_cast<uint16_t*>(op.out.data), 3), nans);
}

TEST_P(MapTest, OffsetsMayPass32Bits) {
  if (!OnGpu()) GTEST_SKIP() << "the CPU has one kernel for all sizes";
  constexpr int64_t kPitch = (int64_t{1} << 31) + 1;
  auto* array = static_cast<uint8_t*>(Allocate(kPitch + 2));
  constexpr uint8_t kRows[2][2] = {{1, 0}, {0, 1}};
  for (const int row : {0, 1}) Write(array + row * kPitch, kRows[row], 2);
  Map op = OneFunction(kCast, true, kBool, 0, {In{}});
  op.rank = 2;
  op.shape = {2, 2};
  op.inputs[0] = {{array, kBool}, {kPitch, 1}};
  op.out_strides = {2, 1};
  EXPECT_EQ(Result(op, 4, kBool), (Doubles{1, 0, 0, 1}));
  op.instructions[0].function = kNot;
  EXPECT_EQ(Result(op, 4, kBool), (Doubles{0, 1, 1, 0}));
}

using TakeTest = ViewTest;
BALLAST_ON_EVERY_BACKEND(TakeTest);

TEST_P(TakeTest, ReadsWhereItsIndicesSay) {
  for (int trial = 0; trial < 100; ++trial) {
    SCOPED_TRACE(trial);
    const Shape shape = OneOf<Shape>({{0}, {5}, {3, 48}, {2, 70, 9}});
    const int64_t axis_size = OneOf({1, 7});
    Shape table_shape = shape;
    table_shape.insert(table_shape.begin(), axis_size);
    const Placement table = Place(table_shape);
    Placement index_places = Place(shape);
    if (Maybe()) index_places.strides[shape.size() - 1] = 0;
    const DType dtype = AnyValueType();
    const Doubles x = RandomValues(table.size, dtype);
    Doubles indices(index_places.size);
    for (double& index : indices) index = static_cast<double>(random_() % axis_size);

    Take op = {.rank = static_cast<int>(shape.size()),
               .shape = ExtentsOf(shape),
               .x = table.View(Input(x, dtype)),
               .axis_stride = table.strides[0],
               .axis_size = axis_size,
               .indices = index_places.View(Input(indices, OneOf({kI32, kI64}))),
               .fault = Upload(std::vector<IndexFault>(1))};
    std::shift_left(op.x.strides.begin(), op.x.strides.end(), 1);
    Doubles want = index_places.Elements(indices);
    for (int64_t i = 0; i < std::ssize(want); ++i)
      want[i] = x[table.At(static_cast<int64_t>(want[i]) * std::ssize(want) + i)];
    EXPECT_TRUE(Near(Result(op, std::ssize(want), dtype), want));
    EXPECT_EQ(Download(op.fault, 1)[0].raised, 0);
  }
}

TEST_P(TakeTest, ABadIndexRaisesTheFaultAndGivesZero) {
  for (const int64_t bad : {int64_t{-1}, int64_t{2}, kLeast, kMost}) {
    const Take op = {.shape = {3},
                     .x = {Input(Doubles{5, 6})},
                     .axis_stride = 1,
                     .axis_size = 2,
                     .indices = {{Upload(Wholes{1, bad, 0}), kI64}, {1}},
                     .fault = Upload(std::vector<IndexFault>(1)),
                     .tag = 9};
    EXPECT_EQ(Result(op, 3), (Doubles{6, 0, 5}));
    const IndexFault fault = Download(op.fault, 1)[0];
    EXPECT_EQ(std::tuple(fault.raised, fault.tag, fault.index), std::tuple(1, 9, bad));
  }
}

}  // namespace
}  // namespace ballast::kernels
