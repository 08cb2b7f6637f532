// A low-rank update is two Linears for each run of rows that have the same adapter.
#include <algorithm>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int64_t kMostUpdatedRows = 256;  // That are held at a time.

// Null for padding.
const Adapter* AdapterOfRow(const LowRank& op, int64_t row) {
  const int64_t sequence = op.token_sequences != nullptr ? op.token_sequences[row] : row;
  return sequence < 0 ? nullptr : &op.adapters[sequence * op.stride];
}

void UpdateRows(const LowRank& op, const Adapter& adapter, int64_t first, int64_t rows,
                ThreadPool& pool) {
  std::vector<float> sums(rows * op.n);
  LoadFloats(op.y, first * op.n, std::ssize(sums), sums.data());
  if (adapter.rank > 0) {
    std::vector<float> x(rows * op.k);
    std::vector<float> shrunk(rows * adapter.rank);
    std::vector<float> update(sums.size());
    LoadFloats(op.x, first * op.k, std::ssize(x), x.data());
    const auto matrix = [&](const void* data, int64_t height, int64_t width) {
      return Matrix{const_cast<void*>(data), adapter.dtype, height, width};
    };
    const Matrix a = matrix(adapter.a, adapter.rank, op.k);
    const Matrix b = matrix(adapter.b, op.first_row + op.n, adapter.rank);
    Run(Linear{{x.data()}, a, rows, 0, adapter.rank, {}, {shrunk.data()}}, pool);
    Run(Linear{{shrunk.data()}, b, rows, op.first_row, op.n, {}, {update.data()}}, pool);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += adapter.scale * update[i];
  }
  StoreFloats(sums.data(), std::ssize(sums), op.out, first * op.n);
}

}  // namespace

template <>
void Run(const LowRank& op, ThreadPool& pool) {
  for (int64_t first = 0, end = 1; first < op.m && op.n > 0; first = end++) {
    const Adapter* adapter = AdapterOfRow(op, first);
    if (adapter == nullptr) continue;
    for (; end < std::min(op.m, first + kMostUpdatedRows); ++end) {
      const Adapter* next = AdapterOfRow(op, end);
      if (next == nullptr || (next != adapter && *next != *adapter)) break;
    }
    UpdateRows(op, *adapter, first, end - first, pool);
  }
}

template <>
void Run(const AdaptedLinears& op, ThreadPool& pool) {
  op.ForEachMember([&](const auto& member) { Run(member, pool); });
}

}  // namespace ballast::kernels::cpu
