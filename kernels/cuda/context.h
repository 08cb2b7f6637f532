// What kernels need of one GPU besides their operands. Used by one thread at a time.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <set>

struct cublasLtContext;

// Returns from the enclosing function if a CUDA call fails.
#define BALLAST_CUDA_TRY(call)                                              \
  do {                                                                      \
    if (const cudaError_t cuda_error = (call); cuda_error != cudaSuccess) { \
      return cuda_error;                                                    \
    }                                                                       \
  } while (false)

namespace ballast::kernels::cuda {

struct alignas(16) MailSlot {
  uint32_t words[4];
};

inline constexpr int kMostMembers = 16;  // Of the blocks that meet in the mailbox.

class Context {
 public:
  static constexpr int kCounters = 16384;
  static constexpr int kMailSlots = (9 << 20) / sizeof(MailSlot);
  static constexpr int kEmptyMailByte = 0xff;

  // For the calling thread's current device.
  static cudaError_t Create(int64_t scratch_allowance, std::unique_ptr<Context>& context);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  cudaStream_t stream() const { return stream_; }
  cublasLtContext* blas() const { return blas_; }
  int multiprocessors() const { return multiprocessors_; }
  int max_shared_bytes() const { return max_shared_bytes_; }  // For one block.
  int64_t scratch_allowance() const { return scratch_allowance_; }

  // What the loaded code was compiled for (80, 90, ...), which may be older than the card.
  int architecture() const { return architecture_; }

  // Whether that code has wgmma, which is in 90a and not in 90.
  bool has_wgmma() const { return has_wgmma_; }

  // kCounters words by which the blocks of a launch meet. Zero between launches.
  uint32_t* counters() const { return counters_; }

  // kMailSlots slots, empty between launches. See mailbox.cuh.
  MailSlot* mailbox() const { return mailbox_; }

  // The shared memory of a block of the latest launch, beside which the next one starts.
  int latest_shared_bytes() const { return latest_shared_bytes_; }
  void set_latest_shared_bytes(int bytes) { latest_shared_bytes_ = bytes; }

  // Lifts a kernel's limit of 48 KiB. Only the first call for a kernel reaches the driver.
  cudaError_t AllowAllSharedMemory(const void* kernel);

 private:
  Context() = default;

  cudaStream_t stream_ = nullptr;
  cublasLtContext* blas_ = nullptr;
  uint32_t* counters_ = nullptr;
  MailSlot* mailbox_ = nullptr;
  std::set<const void*> unlimited_kernels_;
  int latest_shared_bytes_ = 0;
  int multiprocessors_ = 0;
  int max_shared_bytes_ = 0;
  int architecture_ = 0;
  bool has_wgmma_ = false;
  int64_t scratch_allowance_ = 0;
};

}  // namespace ballast::kernels::cuda
