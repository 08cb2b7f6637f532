// A Map of floats and BOOLs, as float_map.cu runs it.
//
// A thread has a few packets of four elements. The latest result stays in its registers, and any
// other value that is still needed waits in a slot of shared memory. Inputs arrive there as they
// are stored. A BOOL is computed as the float 0 or 1.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/ops.h"

namespace ballast::kernels::cuda {

struct FloatProgram {
  static constexpr int kWidth = 4;
  static constexpr int kNoSlot = -1;

  struct Operand {
    enum class Place : uint8_t { kLatest, kConstant, kSlot };
    Place place;
    DType dtype;  // Of the slot.
    int16_t slot;
    float constant;
  };

  struct Step {
    Function function;
    DType dtype;
    int16_t slot;  // That keeps the result.
    Operand operands[3];
  };

  // Input i has slot i.
  int slots = 0;
  int step_count = 0;
  Step steps[kMaxMapInstructions] = {};
};

// Nothing if F32 cannot stand for all the values.
std::optional<FloatProgram> CompileToFloats(const Map& op);

}  // namespace ballast::kernels::cuda
