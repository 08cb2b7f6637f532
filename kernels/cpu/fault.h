// Reports an index that is out of range, from any thread.
#pragma once

#include <atomic>
#include <cstdint>

#include "kernels/ops.h"

namespace ballast::kernels::cpu {

inline void Raise(IndexFault& fault, int32_t tag, int64_t index) {
  if (std::atomic_ref(fault.raised).exchange(1) != 0) return;
  fault.tag = tag;
  fault.index = index;
}

}  // namespace ballast::kernels::cpu
