#include "engine/run/plan.h"

namespace ballast {

Plan Plan::Make(const std::shared_ptr<const Executable>& executable, const BatchShape& shape,
                ArenaLayout layout, std::byte* arena, kernels::IndexFault* fault) {
  const CheckedProgram& program = executable->checked;
  Frame frame = {.shape = shape,
                 .weights = executable->weights,
                 .tables = layout.Tables(arena),
                 .fault = fault,
                 .cache_layout = &program.cache};
  for (int i = 0; i < std::ssize(program.slots); ++i) {
    const Slot& slot = program.slots[i];
    frame.slots.push_back(slot.kind == Slot::Kind::kWeight
                              ? static_cast<std::byte*>(executable->weights[slot.weight].data)
                              : arena + layout.place(i).offset);
  }

  Plan plan = {.executable = executable, .layout = std::move(layout), .arena = arena};
  for (const Step& step : program.steps) {
    if (frame.elements(step.result) == 0) continue;
    plan.ops.push_back(step.recipe(frame));
    plan.steps.push_back(&step);
  }
  plan.slots = std::move(frame.slots);
  return plan;
}

}  // namespace ballast
