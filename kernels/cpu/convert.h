// Moves runs of values between an array of any float type and the floats that kernels compute on.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/ops.h"

namespace ballast::kernels::cpu {

// Kernels work on long rows in pieces of this many floats, which live on the stack and in L1.
inline constexpr int64_t kPiece = 1024;

// target[0 : count] = source[start : start + count].
void LoadFloats(const In& source, int64_t start, int64_t count, float* target);

// The same values, without a copy if they are F32 already; otherwise in `buffer`.
const float* ViewFloats(const In& source, int64_t start, int64_t count, float* buffer);

// target[i] = source[start + i * stride], for each i < count.
void LoadFloats(const In& source, int64_t start, int64_t stride, int64_t count, float* target);

// Elements [start, start + count) of a view of `shape`, without a copy if they are adjacent F32s.
const float* ViewStrided(const Strided& source, int rank, const Extents& shape, int64_t start,
                         int64_t count, float* buffer);

// target[start : start + count] = source[0 : count], rounded.
void StoreFloats(const float* source, int64_t count, const Out& target, int64_t start);

// Calls body(values, offset, size) for each piece of source[start : start + count], in order.
// `offset` counts from `start`.
template <class Body>
void ForEachPiece(const In& source, int64_t start, int64_t count, Body body) {
  float buffer[kPiece];
  for (int64_t offset = 0; offset < count; offset += kPiece) {
    const int64_t size = std::min(kPiece, count - offset);
    body(ViewFloats(source, start + offset, size, buffer), offset, size);
  }
}

// Calls body(done, size) for each run along the last axis in elements [start, start + count) of
// `shape`. `done` counts from `start`.
template <class Body>
void ForEachRun(int rank, const Extents& shape, int64_t start, int64_t count, Body body) {
  const int64_t columns = shape[rank - 1];
  for (int64_t done = 0; done < count;) {
    const int64_t size = std::min(count - done, columns - (start + done) % columns);
    body(done, size);
    done += size;
  }
}

// How many items of `values` values each are worth handing to another thread.
constexpr int64_t GrainFor(int64_t values) {
  constexpr int64_t kTaskValues = 16384;
  return std::max<int64_t>(kTaskValues / std::max<int64_t>(values, 1), 1);
}

}  // namespace ballast::kernels::cpu
