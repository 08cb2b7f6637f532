// The epilogue of a lane that holds MMA results: rows g and g + 8 of a row tile, which are two
// columns of y, for tokens 2t and 2t + 1 of every 8. Value j is of token j / 4 * 8 + j % 2 past the
// lane's first, and of row j / 2 % 2.
//
// This runs last, with too few warps to hide any latency. So it branches once for all its values,
// never for each.
#pragma once

#include <cstdint>

#include "kernels/cuda/linear/operands.h"
#include "kernels/cuda/ptx.cuh"

namespace ballast::kernels::cuda {

class FragmentOutput {
 public:
  // `column` is that of row g.
  BALLAST_DEVICE FragmentOutput(const Epilogue& epilogue, int64_t column, int tokens)
      : epilogue_(epilogue), column_(column) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      end_token_[row] = epilogue_.Covers(column + 8 * row) ? tokens : 0;
    if (epilogue_.bias.data == nullptr) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (end_token_[row] > 0) bias_[row] = epilogue_.Bias(column + 8 * row);
    }
  }

  static constexpr BALLAST_DEVICE int TokenOf(int j) { return j / 4 * 8 + j % 2; }
  static constexpr BALLAST_DEVICE int RowOf(int j) { return j / 2 % 2; }

  // Starts to load what Store() joins the values with.
  template <int kCount>
  BALLAST_DEVICE void LoadOthers(int first_token, float (&others)[kCount]) const {
    if (epilogue_.other == nullptr) return;
    ForEach<kCount>(epilogue_.other, first_token, [&](int j, const float& at) { others[j] = at; });
  }

  template <int kCount>
  BALLAST_DEVICE void AddBias(float (&values)[kCount]) const {
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] += bias_[RowOf(j)];
  }

  template <int kCount>
  BALLAST_DEVICE void Store(int first_token, float (&values)[kCount],
                            const float (&others)[kCount]) const {
    AddBias(values);
    Join(others, values);
    WithFloatType(epilogue_.y.dtype, [&]<class Y>(Y) {
      ForEach<kCount>(static_cast<Y*>(epilogue_.y.data), first_token,
                      [&](int j, Y& at) { at = Y(values[j]); });
    });
  }

 private:
  // GELU is long, and every kernel of every format has it. So it takes four values at a time, and
  // the arrays rotate, since registers cannot be indexed.
  template <int kCount>
  BALLAST_DEVICE void Join(const float (&others)[kCount], float (&values)[kCount]) const {
    if (epilogue_.other == nullptr) return;
    if (epilogue_.join == Function::kAdd) return ApplyTo<Function::kAdd, kCount>(others, values);
    if (epilogue_.join == Function::kSwiGlu)
      return ApplyTo<Function::kSwiGlu, kCount>(others, values);
    float gates[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) gates[j] = others[j];
#pragma unroll 1
    for (int done = 0; done < kCount; done += 4) {
      float four[] = {values[0], values[1], values[2], values[3]};
      if (epilogue_.join == Function::kGeGlu) {
        ApplyTo<Function::kGeGlu, 4>(gates, four);
      } else {
        ApplyTo<Function::kGeGluTanh, 4>(gates, four);
      }
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        gates[j] = gates[(j + 4) % kCount];
        values[j] = j + 4 < kCount ? values[j + 4] : four[j % 4];
      }
    }
  }

  template <Function kFunction, int kCount>
  static BALLAST_DEVICE void ApplyTo(const float* others, float* values) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) values[j] = Apply<kFunction>(others[j], values[j]);
  }

  // Calls visit(j, element) for the values that lie within `array`, which has y's shape.
  template <int kCount, class T, class Visit>
  BALLAST_DEVICE void ForEach(T* array, int first_token, Visit visit) const {
    const int left[2] = {end_token_[0] - first_token, end_token_[1] - first_token};
    T* token = array + first_token * epilogue_.pitch + column_;
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int j = pair / 2 * 4 + pair % 2;
      if (TokenOf(j) < left[0]) visit(j, token[0]);
      if (TokenOf(j) < left[1]) visit(j + 2, token[8]);
      token += (pair % 2 == 0 ? 1 : 7) * epilogue_.pitch;
      ptx::PinGlobalPointer(token);
    }
  }

  const Epilogue epilogue_;
  int64_t column_;
  int end_token_[2];
  float bias_[2] = {};
};

}  // namespace ballast::kernels::cuda
