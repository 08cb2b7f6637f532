// ggml's kernels as a peer, timed in the same run as Ballast's and by the method of timing.h.
//
// This header needs no ggml. What does is in peer/, which is built only if CMake finds one.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "bench/flags.h"
#include "bench/timing.h"
#include "kernels/dtype.h"

namespace ballast::bench {

// An NMSE that tells a wrong result from a rough one: ggml rounds activations to 8 bits, and may
// add attention's values in F16.
inline constexpr double kPeerBound = 1e-2;

// Operands are in host memory.
class Peer {
 public:
  // y [m, n] = x [m, k] W^T, with the weight as a file holds it.
  struct Linear {
    DType format;
    int64_t n;
    int64_t k;
    int64_t m;
    const void* weight;
    const void* x;  // F32.
    int64_t copies;
  };

  // A mixture's block, from its router to its weighted sum. The three weights stack their experts.
  struct Experts {
    DType format;
    int experts;
    int used;
    int64_t width;
    int64_t hidden;
    int64_t m;
    const void* router;  // F32, like x.
    const void* gate;
    const void* up;
    const void* down;
    const void* x;
    int64_t copies;
  };

  // Causal. Arrays are [batch, tokens, heads, size]; q and the result are F32.
  struct Attention {
    DType dtype;
    int64_t batch;
    int64_t queries;
    int64_t keys;
    int heads;
    int kv_heads;
    int size;
    float scale;
    const void* q;
    const void* k;
    const void* v;
    int64_t copies;
  };

  // Is given the result before anything is timed. Returns its NMSE, or throws if it is wrong.
  using Check = std::function<double(float* result)>;

  struct Timing {
    double microseconds;
    double nmse;
  };

  virtual ~Peer() = default;

  // Nothing, if ggml does not have the op for these types on this device.
  virtual std::optional<Timing> Time(const Linear& op, const Check& check) = 0;
  virtual std::optional<Timing> Time(const Experts& op, const Check& check) = 0;
  virtual std::optional<Timing> Time(const Attention& op, const Check& check) = 0;
};

// The ggml device that --peer names, such as CUDA0 or CPU, or null without that flag. Throws if
// this build has no ggml, or if only one of the two devices is a GPU.
std::unique_ptr<Peer> TakePeer(Flags& flags, const Device& device);

// Defined only in a build with ggml.
std::unique_ptr<Peer> OpenGgml(const std::string& name, bool on_gpu);

}  // namespace ballast::bench
