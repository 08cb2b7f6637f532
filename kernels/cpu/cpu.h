// The ops of ops.h on the host. Each call returns when its output is written. A Matrix here is in
// the file's own layout.
#pragma once

#include <cstdint>

#include "kernels/cpu/thread_pool.h"
#include "kernels/fused_ops.h"
#include "kernels/ops.h"

namespace ballast::kernels::cpu {

void Run(const Linear& op, ThreadPool& pool);
void Run(const Gather& op, ThreadPool& pool);
void Run(const Elementwise& op, ThreadPool& pool);
void Run(const Copy& op, ThreadPool& pool);
void Run(const Normalize& op, ThreadPool& pool);
void Run(const BatchNormalize& op, ThreadPool& pool);
void Run(const Softmax& op, ThreadPool& pool);
void Run(const Rope& op, ThreadPool& pool);
void Run(const Pool& op, ThreadPool& pool);
void Run(const TopK& op, ThreadPool& pool);
void Run(const AppendToCache& op, ThreadPool& pool);
void Run(const Attention& op, ThreadPool& pool);
void Run(const FusedLinears& op, ThreadPool& pool);
void Run(const RotateAndAppend& op, ThreadPool& pool);

// Decodes `values` values (whole blocks) of any IsWeightFormat() from the file's layout.
void Decode(DType dtype, const void* blocks, int64_t values, float* out);

}  // namespace ballast::kernels::cpu
