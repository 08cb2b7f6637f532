#include "kernels/cuda/cuda.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ops/packet.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWordsPerThread = 4;

template <class Word>
__global__ void CopyWords(Copy op, Divisor row_words) {
  const int64_t first = int64_t{blockIdx.x} * kWordsPerThread * kThreads + threadIdx.x;
  Divisor::Result places[kWordsPerThread];
  Unrolled<kWordsPerThread>([&](int i) { places[i] = row_words.Divide(first + i * kThreads); });
  AwaitPredecessor();

  Word words[kWordsPerThread];
  Unrolled<kWordsPerThread>([&](int i) {
    const auto [row, column] = places[i];
    const auto* source = static_cast<const uint8_t*>(op.source) + row * op.source_pitch;
    if (row < op.rows) words[i] = reinterpret_cast<const Word*>(source)[column];
  });
  Unrolled<kWordsPerThread>([&](int i) {
    const auto [row, column] = places[i];
    auto* target = static_cast<uint8_t*>(op.target) + row * op.target_pitch;
    if (row < op.rows) reinterpret_cast<Word*>(target)[column] = words[i];
  });
}

// Copies by the first of the words that every address and length is a multiple of.
template <class Word, class... Narrower>
cudaError_t LaunchWidest(const Copy& op, Context& context) {
  if constexpr (sizeof...(Narrower) > 0) {
    const uint64_t all = reinterpret_cast<uintptr_t>(op.source) | op.source_pitch |
                         reinterpret_cast<uintptr_t>(op.target) | op.target_pitch | op.row_bytes;
    if (all % sizeof(Word) != 0) return LaunchWidest<Narrower...>(op, context);
  }
  const int64_t row_words = op.row_bytes / sizeof(Word);
  const auto blocks =
      static_cast<unsigned>(CeilDiv(op.rows * row_words, kThreads * kWordsPerThread));
  return LaunchKernel(CopyWords<Word>, {blocks, kThreads}, context, op, Divisor(row_words));
}

}  // namespace

template <>
cudaError_t Launch(const Copy& op, Context& context, Scratch /*scratch*/) {
  if (op.row_bytes == 0) return cudaSuccess;
  return LaunchWidest<uint4, uint32_t, uint16_t, uint8_t>(op, context);
}

}  // namespace ballast::kernels::cuda
