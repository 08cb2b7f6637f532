// A routed Linear is one Linear for each matrix, over the rows of x that chose it. A slot is one
// choice of one token.
#include <algorithm>
#include <span>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/fault.h"
#include "kernels/functions.h"
#include "kernels/row_math.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int64_t kPanelValues = 1 << 22;  // Of x, or of results, that are held at a time.

// The results of some tokens, with a row for each slot.
class RoutedPanel {
 public:
  RoutedPanel(const RoutedLinear& op, int64_t first_token, int64_t tokens)
      : op_(op),
        first_slot_(first_token * op.choices),
        slots_(tokens * op.choices),
        rows_(slots_ * op.n) {}

  void Multiply(ThreadPool& pool) {
    std::vector<std::vector<int64_t>> slots_of(op_.matrices);
    for (int64_t slot = first_slot_; slot < first_slot_ + slots_; ++slot) {
      const int64_t index = LoadInteger(op_.indices, slot);
      const bool valid = index >= 0 && index < op_.matrices;
      if (!valid) Raise(*op_.fault, op_.tag, index);
      slots_of[valid ? index : 0].push_back(slot);
    }
    for (int index = 0; index < op_.matrices; ++index) {
      if (!slots_of[index].empty()) MultiplyBy(index, slots_of[index], pool);
    }
  }

  void Store() {
    if (op_.scales.data == nullptr) {
      StoreFloats(rows_.data(), std::ssize(rows_), op_.y, first_slot_ * op_.n);
      return;
    }
    std::vector<float> sums(op_.n);
    for (int64_t first = first_slot_; first < first_slot_ + slots_; first += op_.choices) {
      std::ranges::fill(sums, 0.0F);
      for (int64_t slot = first; slot < first + op_.choices; ++slot) {
        const float scale = LoadOr(op_.scales, slot, 1);
        for (int64_t i = 0; i < op_.n; ++i) sums[i] += scale * Row(slot)[i];
      }
      StoreFloats(sums.data(), op_.n, op_.y, first / op_.choices * op_.n);
    }
  }

 private:
  float* Row(int64_t slot) { return rows_.data() + (slot - first_slot_) * op_.n; }

  void MultiplyBy(int index, std::span<const int64_t> slots, ThreadPool& pool) {
    Linear linear = {.weight = op_.weight, .m = std::ssize(slots), .n = op_.n};
    if (op_.table != nullptr) {
      linear.weight = op_.table[index];
      linear.n = linear.weight.rows;
    } else {
      linear.first_row = index * op_.n;
    }
    const int64_t k = linear.weight.columns;
    std::vector<float> x(linear.m * k);
    std::vector<float> y(linear.m * linear.n);
    for (int64_t i = 0; i < linear.m && k > 0; ++i) {
      const int64_t row = op_.x_by_choice ? slots[i] : slots[i] / op_.choices;
      LoadFloats(op_.x, row * op_.weight.columns, k, &x[i * k]);
    }
    linear.x.data = x.data();
    linear.y.data = y.data();
    if (k > 0) Run(linear, pool);

    for (int64_t i = 0; i < linear.m; ++i) {
      float* row = Row(slots[i]);
      if (op_.bias.data != nullptr) LoadFloats(op_.bias, index * op_.n, op_.n, row);
      for (int64_t j = 0; j < linear.n; ++j) row[j] += y[i * linear.n + j];
    }
  }

  const RoutedLinear& op_;
  int64_t first_slot_;
  int64_t slots_;
  std::vector<float> rows_;
};

}  // namespace

template <>
void Run(const RoutedLinear& op, ThreadPool& pool) {
  if (op.n == 0) return;
  const int64_t tokens = CeilDiv(kPanelValues, op.choices * std::max(op.n, op.weight.columns));
  const int64_t end = op.m * (op.part.index + 1) / op.part.count;
  for (int64_t first = op.m * op.part.index / op.part.count; first < end; first += tokens) {
    RoutedPanel panel(op, first, std::min(tokens, end - first));
    panel.Multiply(pool);
    panel.Store();
  }
}

}  // namespace ballast::kernels::cpu
