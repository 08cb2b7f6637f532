// Every PTX instruction that the kernels use, each under a name. Nothing here has a policy.
//
// Shared memory is named by 32-bit addresses, from SharedAddress(). In a fragment, a lane is
// (g, t) = (lane / 4, lane % 4). A section that needs more than sm_80 says so, and may be used only
// under the matching BALLAST_HAS_ macro.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/float16.h"

#if __CUDA_ARCH__ >= 900
#define BALLAST_HAS_BULK_COPY 1
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define BALLAST_HAS_WGMMA 1
#endif

#define BALLAST_DEVICE __device__ __forceinline__

namespace ballast::kernels::cuda::ptx {

BALLAST_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// ---- Bits ----

// (value & mask) | bits, in one instruction even when both are constants.
BALLAST_DEVICE uint32_t MaskOr(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// (ones & mask) | (zeros & ~mask), likewise.
BALLAST_DEVICE uint32_t Select(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
}

// Byte i of the result is byte (nibble i of selector & 7) of high:low, or, if the nibble's top bit
// is set, that byte's sign in every bit.
BALLAST_DEVICE uint32_t Permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Keeps the compiler from working this pointer out afresh, from its parts, at each use.
template <class T>
BALLAST_DEVICE void PinGlobalPointer(T*& pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

// ---- Floats ----

// 2^x within 2 ulp. A result too small to be normal is zero.
BALLAST_DEVICE float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// The larger, or NaN if either is.
BALLAST_DEVICE float MaxOrNan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Two values rounded to T = Half or BFloat16, in one word.
template <class T>
BALLAST_DEVICE uint32_t RoundPair(float low, float high) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

// To F16's 11 bits, with F32's range.
BALLAST_DEVICE uint32_t RoundToTf32(float value) {
  uint32_t result;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(value));
  return result;
}

// ---- Caches ----

inline constexpr int kLineBytes = 128;

// Into L2. That is coherent, so it is safe even while an earlier kernel still writes the line.
BALLAST_DEVICE void PrefetchLine(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// ---- Meeting other blocks ----

// True for the last of `arrivals` callers, which leaves the counter at zero again. What each had
// written, or had seen written, is visible to that one.
BALLAST_DEVICE bool ArriveLast(uint32_t* counter, uint32_t arrivals) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(arrivals - 1)
               : "memory");
  return before == arrivals - 1;
}

// 16 bytes that another block may be writing or reading at the same time. Each word moves whole.
BALLAST_DEVICE uint4 LoadCoherent(const void* address) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(address));
  return words;
}

BALLAST_DEVICE void StoreCoherent(void* address, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w));
}

// ---- Warp-wide matrix products ----

// d[16 x 8] += a[16 x 16] b[16 x 8], for T = Half or BFloat16.
//   a: rows g, g + 8, g, g + 8 at columns 2t, 2t, 2t + 8, 2t + 8, two columns a word
//   b: column g at rows 2t and 2t + 8, two rows a word
//   d: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <class T>
BALLAST_DEVICE void Mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BALLAST_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    BALLAST_MMA("f16");
  } else {
    BALLAST_MMA("bf16");
  }
#undef BALLAST_MMA
}

// d[16 x 8] += a[16 x 8] b[8 x 8], of floats that TF32 holds. The fragments are as above, with one
// value a word.
BALLAST_DEVICE void MmaTf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d[16 x 8] += a[16 x 32] b[32 x 8], for a of A = uint8_t or int8_t and b of int8_t. The fragments
// are as above, with four values a word.
template <class A>
BALLAST_DEVICE void MmaBytes(int (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BALLAST_MMA(type)                                                       \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." type                             \
      ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_signed_v<A>) {
    BALLAST_MMA("s8");
  } else {
    BALLAST_MMA("u8");
  }
#undef BALLAST_MMA
}

// Four 8 x 8 matrices of 16-bit values. Lane 8i + r names row r (16 bytes) of matrix i, and
// out[i] receives (g, 2t) and (g, 2t + 1) of matrix i, or of its transpose.
template <bool kTranspose = false>
BALLAST_DEVICE void LoadMatrices(uint32_t (&out)[4], uint32_t row) {
#define BALLAST_LDMATRIX(suffix)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])                     \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (kTranspose) {
    BALLAST_LDMATRIX(".trans");
  } else {
    BALLAST_LDMATRIX("");
  }
#undef BALLAST_LDMATRIX
}

// ---- Asynchronous copies of 16 bytes a thread ----

// Writes zeros, and reads nothing, unless `valid`.
BALLAST_DEVICE void CopyAsync(uint32_t target, const void* source, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same, and asks L2 for the rest of the 256 bytes around them.
BALLAST_DEVICE void CopyAsyncAhead(uint32_t target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// 4, 8 or 16 bytes, through L1.
template <int kBytes>
BALLAST_DEVICE void CopyAsyncCached(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source), "n"(kBytes)
               : "memory");
}

BALLAST_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
BALLAST_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Named barriers (0 is __syncthreads) ----

BALLAST_DEVICE void SyncNamed(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

BALLAST_DEVICE void ArriveNamed(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- Barriers in shared memory (8 bytes each) ----

BALLAST_DEVICE void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

BALLAST_DEVICE void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives once this thread's CopyAsync()s so far are done.
BALLAST_DEVICE void ArriveAfterCopies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase of this parity. A new barrier's first phase has parity 0, and
// waiting for parity 1 on it returns at once.
BALLAST_DEVICE void AwaitPhase(uint32_t barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
#define BALLAST_POLL "try_wait"
#else
#define BALLAST_POLL "test_wait"
#endif
  asm volatile("{\n.reg .pred done;\nagain: mbarrier." BALLAST_POLL
               ".parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}" ::"r"(barrier),
               "r"(parity)
               : "memory");
#undef BALLAST_POLL
}

// ---- Bulk copies: BALLAST_HAS_BULK_COPY ----

// True in one lane of a converged warp. Unlike a test of the lane's number, it tells the compiler
// so.
BALLAST_DEVICE bool ElectOne() {
  uint32_t elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xffffffff;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

// Orders this thread's ordinary shared-memory accesses, InitBarrier() included, before later bulk
// copies and wgmma.
BALLAST_DEVICE void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Arrives, and makes the phase also wait for `bytes` of bulk copies.
BALLAST_DEVICE void ArriveExpecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// One thread copies `bytes`. Both addresses and the size are multiples of 16.
BALLAST_DEVICE void CopyBulk(uint32_t target, const void* source, uint32_t bytes,
                             uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(target),
      "l"(source), "r"(bytes), "r"(barrier)
      : "memory");
}

// The same for what will not be read again soon. L2 drops it first, and so keeps the small things
// that are: activations, tables and code.
BALLAST_DEVICE void CopyBulkOnce(uint32_t target, const void* source, uint32_t bytes,
                                 uint32_t barrier) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(target),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// One thread asks for `bytes` to be brought into L2. Address and size are multiples of 16.
BALLAST_DEVICE void PrefetchBulk(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// ---- Clusters of blocks: BALLAST_HAS_BULK_COPY ----

// __syncthreads() for a whole cluster, which may then use each other's new barriers.
BALLAST_DEVICE void SyncCluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive;\nbarrier.cluster.wait;" ::
          : "memory");
}

// The same in two halves, for the barriers alone.
BALLAST_DEVICE void ArriveInCluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::
                   : "memory");
}

BALLAST_DEVICE void AwaitCluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores 16 bytes at this address in block `rank` of the cluster. They count towards the bytes that
// its `barrier` expects.
BALLAST_DEVICE void SendTo(int rank, uint32_t target, float4 values, uint32_t barrier) {
  asm volatile(
      "{\n.reg .b32 there, signal;\nmapa.shared::cluster.u32 there, %0, %2;\n"
      "mapa.shared::cluster.u32 signal, %1, %2;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [there], "
      "{%3, %4, %5, %6}, [signal];\n}" ::"r"(target),
      "r"(barrier), "r"(rank), "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w)
      : "memory");
}

// Arrives at the barrier that has this address in block `rank` of the cluster.
BALLAST_DEVICE void ArriveIn(int rank, uint32_t barrier) {
  asm volatile(
      "{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// ---- Warpgroup-wide matrix products: BALLAST_HAS_WGMMA ----

// The reverse of LoadMatrices().
BALLAST_DEVICE void StoreMatrices(uint32_t row, const uint32_t (&in)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
}

// Moves registers between warpgroups. Every thread of the warpgroup calls it.
template <int kRegisters>
BALLAST_DEVICE void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
BALLAST_DEVICE void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

enum class Swizzle : uint64_t { kNone = 0, k128Bytes = 1, k64Bytes = 2, k32Bytes = 3 };

// Describes a wgmma operand in shared memory. For one whose rows run along k, `stride_bytes`
// separates groups of 8 rows, and `leading_bytes`, which matters only without a swizzle, separates
// the two 16-byte halves of k. Adding n to a descriptor moves it on by 16n bytes.
BALLAST_DEVICE uint64_t MatrixDescriptor(uint32_t address, uint32_t leading_bytes,
                                         uint32_t stride_bytes, Swizzle swizzle) {
  return (address & 0x3ffff) >> 4 | uint64_t{leading_bytes >> 4} << 16 |
         uint64_t{stride_bytes >> 4} << 32 | static_cast<uint64_t>(swizzle) << 62;
}

// Comes between writing a wgmma's registers and issuing it.
BALLAST_DEVICE void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

BALLAST_DEVICE void CommitWgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
BALLAST_DEVICE void AwaitWgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point, such as before the
// AwaitWgmma() that makes them valid.
template <int kCount>
BALLAST_DEVICE void PinRegisters(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
BALLAST_DEVICE void PinRegisters(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// d[64 x N] = a[64 x 16] b[16 x N] + (accumulate ? d : 0), for T = Half or BFloat16 and N from 16
// to 256 as defined below, which is twice the length of d. Warp w of the warpgroup holds rows 16w
// to 16w + 15, in N / 8 fragments like Mma()'s. `a` is a fragment or a descriptor. `b` is a
// descriptor of N rows that run along k, or with kTransposeB of 16 rows that run along N.
//
// Inline assembly cannot take an array, so macros spell out the operands.
// clang-format off
#define BALLAST_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define BALLAST_D16(i) BALLAST_D8(i), BALLAST_D8(i + 8)
#define BALLAST_D24(i) BALLAST_D16(i), BALLAST_D8(i + 16)
#define BALLAST_D32(i) BALLAST_D16(i), BALLAST_D16(i + 16)
#define BALLAST_D48(i) BALLAST_D32(i), BALLAST_D16(i + 32)
#define BALLAST_D64(i) BALLAST_D32(i), BALLAST_D32(i + 32)
#define BALLAST_D96(i) BALLAST_D64(i), BALLAST_D32(i + 64)
#define BALLAST_D112(i) BALLAST_D64(i), BALLAST_D48(i + 64)
#define BALLAST_D128(i) BALLAST_D64(i), BALLAST_D64(i + 64)
#define BALLAST_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define BALLAST_NAMES8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define BALLAST_NAMES16 BALLAST_NAMES8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define BALLAST_NAMES24 BALLAST_NAMES16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define BALLAST_NAMES30 BALLAST_NAMES8 ",%8,%9" BALLAST_TEN(1) BALLAST_TEN(2)
#define BALLAST_NAMES32 BALLAST_NAMES30 ",%30,%31"
#define BALLAST_NAMES48 BALLAST_NAMES30 BALLAST_TEN(3) ",%40,%41,%42,%43,%44,%45,%46,%47"
#define BALLAST_NAMES60 BALLAST_NAMES30 BALLAST_TEN(3) BALLAST_TEN(4) BALLAST_TEN(5)
#define BALLAST_NAMES64 BALLAST_NAMES60 ",%60,%61,%62,%63"
#define BALLAST_NAMES90 BALLAST_NAMES60 BALLAST_TEN(6) BALLAST_TEN(7) BALLAST_TEN(8)
#define BALLAST_NAMES96 BALLAST_NAMES90 ",%90,%91,%92,%93,%94,%95"
#define BALLAST_NAMES112 BALLAST_NAMES90 BALLAST_TEN(9) BALLAST_TEN(10) ",%110,%111"
#define BALLAST_NAMES128 BALLAST_NAMES90 BALLAST_TEN(9) BALLAST_TEN(10) BALLAST_TEN(11) \
                         ",%120,%121,%122,%123,%124,%125,%126,%127"

#define BALLAST_WGMMA_AS(type, n, count, flag, operands, ...)                                   \
  asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %" #flag ", 0;\n"                          \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                  \
               " {" BALLAST_NAMES##count "}, " operands ";\n}"                                  \
               : BALLAST_D##count(0)                                                            \
               : "r"(int{accumulate}), "n"(int{kTransposeB}), "l"(b), __VA_ARGS__)
#define BALLAST_WGMMA(...)                                                                      \
  if constexpr (std::is_same_v<T, Half>) {                                                      \
    BALLAST_WGMMA_AS("f16", __VA_ARGS__);                                                       \
  } else {                                                                                      \
    BALLAST_WGMMA_AS("bf16", __VA_ARGS__);                                                      \
  }
// `count` accumulators, and then the numbers of the operands that follow the first input.
#define BALLAST_DEFINE_WGMMA(n, count, transpose, b_name, a0, a1, a2, a3)                       \
  template <class T, bool kTransposeB = false>                                                  \
  BALLAST_DEVICE void Wgmma(float (&d)[count], const uint32_t (&a)[4], uint64_t b,              \
                            bool accumulate = true) {                                           \
    BALLAST_WGMMA(n, count, count,                                                              \
                  "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b_name ", add, 1, 1, %" #transpose, \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                   \
  }                                                                                             \
  template <class T, bool kTransposeB = false>                                                  \
  BALLAST_DEVICE void Wgmma(float (&d)[count], uint64_t a, uint64_t b, bool accumulate = true) { \
    BALLAST_WGMMA(n, count, count, "%" #a0 ", %" #b_name ", add, 1, 1, 0, %" #transpose, "l"(a)) \
  }

BALLAST_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
BALLAST_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
BALLAST_DEFINE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
BALLAST_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
BALLAST_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
BALLAST_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
BALLAST_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
BALLAST_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
BALLAST_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace ballast::kernels::cuda::ptx
