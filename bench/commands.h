// The sub-commands of ballast_bench. Each prints a table to standard output, and throws
// std::runtime_error for a bad flag, a device error or a wrong result.
#pragma once

#include "bench/flags.h"

namespace ballast::bench {

void BenchLinear(Flags& flags);
void BenchExperts(Flags& flags);
void BenchAdapters(Flags& flags);
void BenchAttention(Flags& flags);
void BenchElementwise(Flags& flags);
void BenchProduct(Flags& flags);

}  // namespace ballast::bench
