// The product of small dense matrices of floats, and the sharing out of an op's tiles.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/ops.h"

namespace ballast::kernels::cpu {

inline constexpr int kStripRows = 4;  // A strip of sums stays in registers.
inline constexpr int kStripColumns = 2 * kLanes;

// c[kRows, columns] += a[kRows, depth] b[depth, columns], for whole strips of columns.
template <int kRows>
void MultiplyRows(const float* a, int a_pitch, const float* b, int depth, int columns, float* c) {
  for (int column = 0; column < columns; column += kStripColumns) {
    Floats left[kRows] = {};
    Floats right[kRows] = {};
    for (int i = 0; i < depth; ++i) {
      const Floats b_left = LoadLanes(b + i * columns + column);
      const Floats b_right = LoadLanes(b + i * columns + column + kLanes);
      for (int row = 0; row < kRows; ++row) {
        left[row] += a[row * a_pitch + i] * b_left;
        right[row] += a[row * a_pitch + i] * b_right;
      }
    }
    for (int row = 0; row < kRows; ++row) {
      float* strip = c + row * columns + column;
      StoreLanes(strip, LoadLanes(strip) + left[row]);
      StoreLanes(strip + kLanes, LoadLanes(strip + kLanes) + right[row]);
    }
  }
}

template <int kRows = kStripRows>
void Multiply(const float* a, int a_pitch, int rows, const float* b, int depth, int columns,
              float* c) {
  for (; rows >= kRows; rows -= kRows, a += kRows * a_pitch, c += kRows * columns) {
    Vectorized([=] { MultiplyRows<kRows>(a, a_pitch, b, depth, columns, c); });
  }
  if constexpr (kRows > 1) Multiply<kRows - 1>(a, a_pitch, rows, b, depth, columns, c);
}

// Calls body(task) for those of `tasks` that belong to `part`. Parts take turns, since neighbouring
// tasks are alike in cost.
template <class Body>
void ForEachTask(int64_t tasks, int64_t grain, Part part, ThreadPool& pool, Body body) {
  pool.ParallelFor(CeilDiv(tasks - part.index, part.count), grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i * part.count + part.index);
  });
}

}  // namespace ballast::kernels::cpu
