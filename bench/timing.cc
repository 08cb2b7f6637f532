#include "bench/timing.h"

#include <chrono>
#include <cstdio>
#include <cstring>
#include <new>
#include <stdexcept>
#include <thread>

#include "kernels/common.h"

namespace ballast::bench {
namespace {

constexpr int kPoison = 0xff;
constexpr std::align_val_t kHostAlignment{kernels::kAlignment};

// The median of `repeats` calls, after one to warm up.
double Median(int repeats, const std::function<double()>& measure) {
  measure();
  std::vector<double> times(repeats);
  std::ranges::generate(times, measure);
  std::ranges::sort(times);
  return times[repeats / 2];
}

double TimeOnHost(const std::function<void()>& run) {
  return Median(3, [&] {
    const auto start = std::chrono::steady_clock::now();
    run();
    const auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::micro>(elapsed).count();
  });
}

#ifdef BALLAST_HAS_CUDA
constexpr int64_t kScratchAllowance = int64_t{256} << 20;

double TimeAsGraph(cudaStream_t stream, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  Check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
  enqueue();
  Check(cudaStreamEndCapture(stream, &graph));
  cudaGraphExec_t replay = nullptr;
  Check(cudaGraphInstantiate(&replay, graph, 0));
  cudaEvent_t start = nullptr;
  cudaEvent_t stop = nullptr;
  Check(cudaEventCreate(&start));
  Check(cudaEventCreate(&stop));

  const double median = Median(7, [&] {
    Check(cudaEventRecord(start, stream));
    Check(cudaGraphLaunch(replay, stream));
    Check(cudaEventRecord(stop, stream));
    Check(cudaEventSynchronize(stop));
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, start, stop));
    return 1e3 * milliseconds;
  });

  Check(cudaEventDestroy(start));
  Check(cudaEventDestroy(stop));
  Check(cudaGraphExecDestroy(replay));
  Check(cudaGraphDestroy(graph));
  return median;
}
#endif

bool HasGpu() {
  int count = 0;
#ifdef BALLAST_HAS_CUDA
  if (cudaGetDeviceCount(&count) != cudaSuccess) return false;
#endif
  return count > 0;
}

}  // namespace

#ifdef BALLAST_HAS_CUDA
void Check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}
#endif

Device::Device()
    : on_gpu_(HasGpu()),
      pool_(on_gpu_ ? 1 : std::max(1, static_cast<int>(std::thread::hardware_concurrency()))) {
#ifdef BALLAST_HAS_CUDA
  if (on_gpu_) {
    Check(kernels::cuda::Context::Create(kScratchAllowance, context_));
    cudaDeviceProp properties{};
    Check(cudaGetDeviceProperties(&properties, 0));
    std::fprintf(stderr, "Timing %s, with code for sm_%d\n", properties.name,
                 context_->architecture());
    return;
  }
#endif
  std::fprintf(stderr, "No GPU: timing the CPU backend, on %d threads\n", pool_.threads());
}

int64_t Device::ColdCopies(int64_t bytes) const { return on_gpu_ ? CeilDiv(kColdBytes, bytes) : 1; }

double Device::FloorMicroseconds(double bytes, double flops) {
  // Measured, not the data sheet's: a device-to-device copy, and a large cuBLAS product.
  constexpr double kBytesPerMicrosecond = 4.3e6;
  constexpr double kFlopsPerMicrosecond = 750e6;
  return std::max(bytes / kBytesPerMicrosecond, flops / kFlopsPerMicrosecond);
}

Buffer Device::Allocate(int64_t bytes) const {
#ifdef BALLAST_HAS_CUDA
  if (on_gpu_) {
    void* data = nullptr;
    Check(cudaMalloc(&data, bytes));
    Buffer buffer(static_cast<uint8_t*>(data), [](uint8_t* pointer) { cudaFree(pointer); });
    Check(cudaMemset(data, kPoison, bytes));
    Finish();
    return buffer;
  }
#endif
  Buffer buffer(static_cast<uint8_t*>(::operator new(bytes, kHostAlignment)),
                [](uint8_t* pointer) { ::operator delete(pointer, kHostAlignment); });
  std::memset(buffer.get(), kPoison, bytes);
  return buffer;
}

void Device::Copy(void* target, const void* source, int64_t bytes) const {
#ifdef BALLAST_HAS_CUDA
  if (on_gpu_) {
    Check(cudaMemcpy(target, source, bytes, cudaMemcpyDefault));
    Finish();
    return;
  }
#endif
  std::memcpy(target, source, bytes);
}

double Device::TimeCopy(void* target, const void* source, int64_t bytes) const {
#ifdef BALLAST_HAS_CUDA
  // Outside a graph, where the driver picks its fastest way.
  if (on_gpu_) {
    constexpr int kCopies = 32;
    return TimeOnHost([&] {
             for (int i = 0; i < kCopies; ++i) {
               Check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, context_->stream()));
             }
             Finish();
           }) /
           kCopies;
  }
#endif
  return TimeOnHost([&] { std::memcpy(target, source, bytes); });
}

void Device::Finish() const {
#ifdef BALLAST_HAS_CUDA
  if (on_gpu_) Check(cudaDeviceSynchronize());
#endif
}

double Device::MedianMicroseconds(const std::function<void()>& enqueue) const {
#ifdef BALLAST_HAS_CUDA
  if (on_gpu_) return TimeAsGraph(context_->stream(), enqueue);
#endif
  return TimeOnHost(enqueue);
}

}  // namespace ballast::bench
