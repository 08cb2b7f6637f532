// Runs and times ops on the first GPU, or on the CPU if there is none.
//
// The method: a case is a list of ops that differ only in which copy of their large operand they
// read, and the copies total kColdBytes or more, so that the cache is cold. The ops are chained in
// one CUDA graph. The time is the median over the graph's replays, divided by the number of ops.
// Failures throw std::runtime_error.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <variant>
#include <vector>

#include "kernels/cpu/cpu.h"
#include "kernels/ops.h"

#ifdef BALLAST_HAS_CUDA
#include "kernels/cuda/cuda.h"
#endif

namespace ballast::bench {

#ifdef BALLAST_HAS_CUDA
void Check(cudaError_t error);
#endif

// Memory on a Device, aligned as ops need it.
using Buffer = std::unique_ptr<uint8_t, void (*)(uint8_t*)>;

class Device {
 public:
  static constexpr int64_t kColdBytes = int64_t{512} << 20;

  // Says on standard error what it runs on.
  Device();

  bool on_gpu() const { return on_gpu_; }

  // How many copies of an operand a case should rotate over. One, on the CPU.
  int64_t ColdCopies(int64_t bytes) const;

  // The least time in which an H200 moves `bytes` and does `flops` of 16-bit tensor arithmetic.
  static double FloorMicroseconds(double bytes, double flops);

  // Every byte starts as 0xff, a NaN in any float.
  Buffer Allocate(int64_t bytes) const;

  // Between any two of host and device memory. Waits until it is done.
  void Copy(void* target, const void* source, int64_t bytes) const;

  template <class T>
  Buffer Upload(const std::vector<T>& values) const {
    const auto bytes = static_cast<int64_t>(values.size() * sizeof(T));
    Buffer buffer = Allocate(bytes);
    Copy(buffer.get(), static_cast<const void*>(values.data()), bytes);
    return buffer;
  }

  // Runs `op` to completion.
  template <class Op>
  void Run(const Op& op) {
    ReserveScratch(op);
    Enqueue(op);
    Finish();
  }

  // Microseconds for one of `ops`, on average.
  template <class Op>
  double Time(const std::vector<Op>& ops) {
    for (const Op& op : ops) ReserveScratch(op);
    const auto enqueue = [&] {
      for (const Op& op : ops) Enqueue(op);
    };
    return MedianMicroseconds(enqueue) / static_cast<double>(ops.size());
  }

  // Microseconds for the driver, or the C library, to copy `bytes` within the device.
  double TimeCopy(void* target, const void* source, int64_t bytes) const;

 private:
  template <class Op>
  void ReserveScratch([[maybe_unused]] const Op& op) {
#ifdef BALLAST_HAS_CUDA
    if (!on_gpu_) return;
    if (const int64_t bytes = kernels::cuda::ScratchBytes(op, *context_); bytes > scratch_bytes_) {
      scratch_ = Allocate(bytes);
      scratch_bytes_ = bytes;
    }
#endif
  }

  template <class... Ops>
  void ReserveScratch(const std::variant<Ops...>& op) {
    std::visit([this](const auto& kind) { this->ReserveScratch(kind); }, op);
  }

  template <class... Ops>
  void Enqueue(const std::variant<Ops...>& op) {
    std::visit([this](const auto& kind) { this->Enqueue(kind); }, op);
  }

  template <class Op>
  void Enqueue(const Op& op) {
#ifdef BALLAST_HAS_CUDA
    if (on_gpu_) {
      Check(kernels::cuda::Launch(op, *context_, {scratch_.get(), scratch_bytes_}));
      return;
    }
#endif
    kernels::cpu::Run(op, pool_);
  }

  void Finish() const;
  double MedianMicroseconds(const std::function<void()>& enqueue) const;

  bool on_gpu_;
  kernels::cpu::ThreadPool pool_;
#ifdef BALLAST_HAS_CUDA
  std::unique_ptr<kernels::cuda::Context> context_;
  Buffer scratch_{nullptr, nullptr};
  int64_t scratch_bytes_ = 0;
#endif
};

}  // namespace ballast::bench
