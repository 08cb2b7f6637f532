// The ops of ops.h on the host. Each call returns when its output is written. A Matrix here is in
// the file's own layout.
#pragma once

#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "kernels/fused_ops.h"
#include "kernels/ops.h"

namespace ballast::kernels::cpu {

// Each alternative of Op specializes it, in that op's own file.
template <class AnyOp>
void Run(const AnyOp& op, ThreadPool& pool);

// Decodes `values` values (whole blocks) of any IsWeightFormat() from the file's layout.
void Decode(DType dtype, const void* blocks, int64_t values, float* out);

}  // namespace ballast::kernels::cpu
