#include "kernels/cuda/map/float_program.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/map_math.h"

namespace ballast::kernels::cuda {
namespace {

using Place = FloatProgram::Operand::Place;

constexpr int kValues = kMaxMapInputs + kMaxMapInstructions;

bool FitsFloat(DType dtype) { return IsFloat(dtype) || dtype == DType::kBool; }

// Logic on BOOLs is the same in either arithmetic.
bool FitsFloat(const Map& op, const Instruction& instruction) {
  using enum Function;
  const Function function = instruction.function;
  if (!FitsFloat(instruction.dtype) || function == kIndex) return false;
  if (!instruction.integer) return true;
  for (int i = 0; i < Arity(function); ++i) {
    if (OperandType(op, instruction.operands[i]) != DType::kBool) return false;
  }
  return (function >= kEq && function <= kXor) || function == kNot || function == kCast ||
         function == kWhere || function == kConstant;
}

float ConstantOf(const Instruction& instruction) {
  const float value = instruction.integer ? static_cast<float>(instruction.whole)
                                          : static_cast<float>(instruction.real);
  if (instruction.dtype == DType::kBool) return value != 0 ? 1 : 0;
  return WithFloatType(instruction.dtype, [&]<class T>(T) { return static_cast<float>(T(value)); });
}

class Compiler {
 public:
  explicit Compiler(const Map& op) : op_(op) {
    for (int i = 0; i < op.instruction_count; ++i) {
      const Instruction& instruction = op.instructions[i];
      for (int j = 0; j < Arity(instruction.function); ++j) last_use_[instruction.operands[j]] = i;
    }
    for (int i = 0; i < op.input_count; ++i)
      homes_[i] = {Place::kSlot, OperandType(op, i), TakeSlot()};
  }

  FloatProgram Compile() {
    for (int i = 0; i < op_.instruction_count; ++i) {
      const Instruction& instruction = op_.instructions[i];
      if (instruction.function != Function::kConstant) {
        AddStep(i);
        continue;
      }
      const FloatProgram::Operand constant = {.place = Place::kConstant,
                                              .constant = ConstantOf(instruction)};
      homes_[kMaxMapInputs + i] = constant;
      if (i == op_.instruction_count - 1) {
        program_.steps[program_.step_count++] = {
            Function::kCast, instruction.dtype, FloatProgram::kNoSlot, {constant}};
      }
    }
    return program_;
  }

 private:
  int16_t TakeSlot() {
    const int slot = std::countr_one(busy_);
    busy_ |= uint64_t{1} << slot;
    program_.slots = std::max(program_.slots, slot + 1);
    return static_cast<int16_t>(slot);
  }

  int NextStep(int i) const {
    do {
      ++i;
    } while (i < op_.instruction_count && op_.instructions[i].function == Function::kConstant);
    return i;
  }

  void AddStep(int i) {
    const Instruction& instruction = op_.instructions[i];
    FloatProgram::Step& step = program_.steps[program_.step_count++];
    step = {instruction.function, instruction.dtype, FloatProgram::kNoSlot};
    for (int j = 0; j < Arity(instruction.function); ++j) {
      const int value = instruction.operands[j];
      const FloatProgram::Operand& home = homes_[value];
      step.operands[j] = value == latest_ ? FloatProgram::Operand{Place::kLatest} : home;
      if (home.place == Place::kSlot && last_use_[value] == i) busy_ &= ~(uint64_t{1} << home.slot);
    }
    latest_ = kMaxMapInputs + i;
    if (last_use_[latest_] > NextStep(i)) {
      step.slot = TakeSlot();
      homes_[latest_] = {Place::kSlot, DType::kF32, step.slot};
    }
  }

  const Map& op_;
  FloatProgram program_;
  std::array<int, kValues> last_use_{};
  std::array<FloatProgram::Operand, kValues> homes_{};
  uint64_t busy_ = 0;  // A bit for each slot.
  int latest_ = -1;
};

}  // namespace

std::optional<FloatProgram> CompileToFloats(const Map& op) {
  for (int i = 0; i < op.input_count; ++i) {
    if (!FitsFloat(op.inputs[i].array.dtype)) return std::nullopt;
  }
  for (int i = 0; i < op.instruction_count; ++i) {
    if (!FitsFloat(op, op.instructions[i])) return std::nullopt;
  }
  return Compiler(op).Compile();
}

}  // namespace ballast::kernels::cuda
