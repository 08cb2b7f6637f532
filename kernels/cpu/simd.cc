#include "kernels/cpu/simd.h"

#ifdef __x86_64__
#include <cpuid.h>

#include <cstdlib>

namespace ballast::kernels::cpu {
namespace {

// Not every compiler's __builtin_cpu_supports knows F16C.
bool HasF16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

}  // namespace

bool UseAvx2() {
  static const bool use = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                          __builtin_cpu_supports("bmi2") && HasF16c() &&
                          std::getenv("BALLAST_PORTABLE_CPU") == nullptr;
  return use;
}

}  // namespace ballast::kernels::cpu
#endif
