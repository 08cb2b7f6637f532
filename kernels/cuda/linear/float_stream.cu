// Linear of F16 or BF16 weights for a few tokens of the same type on Hopper, with the RMS norm
// before it. Memory is fastest in long runs, so a stage of the ring is 2 KiB from each of 8 rows:
//
//   one warp      copies the stages, a row to a lane
//   eight warps   multiply an eighth of each stage's columns, by tokens that stay in shared memory
//   one warp      adds up their sums at the end of each *band* of 8 rows, and stores
//
// Each block has a run of bands. Those of a gate and of its partner take turns. As in
// stream_kernel.cuh, a block has half of a multiprocessor, and starts while the launch before ends.
#include <algorithm>
#include <functional>
#include <limits>

#include "kernels/cuda/linear/paths.h"
#include "kernels/cuda/linear/rms.cuh"
#include "kernels/cuda/linear/shared_halves.h"
#include "kernels/cuda/linear/tensor_map.cuh"
#include "kernels/cuda/linear/tile_ring.cuh"
#include "kernels/cuda/ops/sixteen_bits.cuh"
#include "kernels/cuda/ops/team.cuh"

namespace ballast::kernels::cuda {
namespace {

constexpr int kBandRows = 8;
constexpr int kMostTokens = 8;
constexpr int kWarps = 8;  // That multiply.
constexpr int kMultipliers = kWarps * kWarpSize;
constexpr int kThreads = kMultipliers + 2 * kWarpSize;
constexpr int kPacket = 8;          // Values in 16 bytes.
constexpr int kStagePackets = 128;  // Of a row.
constexpr int kPadding = 4;         // Packets, so that neighbouring rows differ in bank.
constexpr int kLeastStages = 3;
constexpr int kMostStages = 6;
constexpr int kNormPackets = 4;  // Of a row, for each thread.

using Stage = uint4[kBandRows][kStagePackets + kPadding];

struct Header {
  float2 sums[2][kWarps][kWarpSize];  // Of this band and the last.
  float squares[kMostTokens][kWarps];
  uint64_t filled[kMostStages];
  uint64_t drained[kMostStages];
  alignas(16) uint64_t has_tokens;
};

struct BandOperands {
  struct Product {
    const uint4* weight;
    Epilogue epilogue;
    int first_band = std::numeric_limits<int>::max();
  };
  Product products[kMaxProducts];
  const uint4* x;
  RmsNorm norm;
  Function join = Function::kCast;
  In other;
  int paired;  // 0 or 1.
  int m;
  int packets;  // Of k.
  int bands;    // A pair's count once.
  int stages;
};

// Of the tokens in shared memory, in packets.
BALLAST_HOST_DEVICE int TokenPitch(int packets) { return RoundUp(packets, 8) + kPadding; }

#ifdef BALLAST_HAS_WGMMA

class BandStream {
 public:
  BALLAST_DEVICE BandStream(const BandOperands& op, uint8_t* shared)
      : op_(op),
        header_(*reinterpret_cast<Header*>(shared)),
        ring_(reinterpret_cast<Stage*>(shared + sizeof(Header))),
        tokens_(ring_[op.stages][0]),
        first_(FirstBand(blockIdx.x)),
        end_(FirstBand(blockIdx.x + 1)) {}

  BALLAST_DEVICE void InitBarriers() const {
    for (int stage = 0; stage < op_.stages; ++stage) {
      ptx::InitBarrier(AddressOf(header_.filled[stage]), 1);
      ptx::InitBarrier(AddressOf(header_.drained[stage]), kWarps);
    }
    ptx::InitBarrier(AddressOf(header_.has_tokens), 1);
    ptx::FenceAsyncProxy();
  }

  BALLAST_DEVICE void CopyWeights() {
    const int lane = LaneIndex();
    int asked = 0;
#pragma unroll 1
    for (int band = first_; band < end_; ++band) {
      const auto [product, first_row] = Find(band);
      const int row = min(first_row + lane, static_cast<int>(product.epilogue.n) - 1);
      const uint4* source = product.weight + int64_t{row} * op_.packets;
#pragma unroll 1
      for (int start = 0; start < op_.packets; start += kStagePackets, at_.Advance(op_.stages)) {
        const uint32_t filled = AddressOf(header_.filled[at_.stage]);
        const int bytes = min(op_.packets - start, kStagePackets) * sizeof(uint4);
        if (asked++ == op_.stages) AwaitPredecessor();
        ptx::AwaitPhase(AddressOf(header_.drained[at_.stage]), at_.parity ^ 1);
        if (lane == 0) ptx::ArriveExpecting(filled, kBandRows * bytes);
        __syncwarp();
        if (lane < kBandRows) {
          ptx::CopyBulkOnce(ptx::SharedAddress(ring_[at_.stage][lane]), source + start, bytes,
                            filled);
        }
      }
    }
    AwaitEarlierWrites();
  }

  template <class T>
  BALLAST_DEVICE void Multiply(int warp) {
    const int lane = LaneIndex();
    const int own = warp * (kStagePackets / kWarps) + lane % 4;
    const uint4* token = tokens_ + lane / 4 * TokenPitch(op_.packets) + own;
    ReadyTokens<T>(warp);
#pragma unroll 1
    for (int band = first_; band < end_; ++band) {
      float sums[2][4] = {};
#pragma unroll 1
      for (int start = 0; start < op_.packets; start += kStagePackets, at_.Advance(op_.stages)) {
        uint4 x[4];
        uint4 w[4];
        const auto exists = [&](int i) { return start + own + 4 * i < op_.packets; };
        Unrolled<4>(
            [&](int i) { x[i] = lane / 4 < op_.m && exists(i) ? token[start + 4 * i] : uint4{}; });
        ptx::AwaitPhase(AddressOf(header_.filled[at_.stage]), at_.parity);
        Unrolled<4>(
            [&](int i) { w[i] = exists(i) ? ring_[at_.stage][lane / 4][own + 4 * i] : uint4{}; });
        Unrolled<4>([&](int i) {
          ptx::Mma<T>(sums[0], {x[i].x, 0, x[i].y, 0}, w[i].x, w[i].y);
          ptx::Mma<T>(sums[1], {x[i].z, 0, x[i].w, 0}, w[i].z, w[i].w);
        });
        __syncwarp();
        if (lane == 0) ptx::Arrive(AddressOf(header_.drained[at_.stage]));
      }
      header_.sums[band % 2][warp][lane] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
      ptx::SyncNamed(1, kMultipliers + kWarpSize);
    }
  }

  // Lane (g, t) has rows 2t and 2t + 1 of token g.
  BALLAST_DEVICE void Store() const {
    const int lane = LaneIndex();
    AwaitPredecessor();
    float others[2] = {};
#pragma unroll 1
    for (int band = first_; band < end_; ++band) {
      const auto [product, first_row] = Find(band);
      const Epilogue& epilogue = product.epilogue;
      const int column = first_row + lane % 4 * 2;
      const int64_t place = lane / 4 * epilogue.n + column;
      const auto exists = [&](int i) { return lane / 4 < op_.m && epilogue.Covers(column + i); };
      float values[2] = {};
      Unrolled<2>([&](int i) {
        if (!exists(i)) return;
        values[i] = epilogue.Bias(column + i);
        if (op_.other.data != nullptr)
          others[i] = LoadFloat(op_.other.data, op_.other.dtype, place + i);
      });
      ptx::SyncNamed(1, kMultipliers + kWarpSize);
      Unrolled<kWarps>([&](int warp) {
        values[0] += header_.sums[band % 2][warp][lane].x;
        values[1] += header_.sums[band % 2][warp][lane].y;
      });
      Unrolled<2>([&](int i) {
        if (op_.paired != 0 && band % 2 == 0) {
          others[i] = values[i];
        } else if (exists(i)) {
          StoreFloat(epilogue.y.data, epilogue.y.dtype, place + i, Joined(others[i], values[i]));
        }
      });
    }
  }

 private:
  struct Band {
    const BandOperands::Product& product;
    int first_row;
  };

  BALLAST_DEVICE int FirstBand(unsigned block) const {
    return (op_.bands / gridDim.x * block + min(block, op_.bands % gridDim.x)) << op_.paired;
  }

  BALLAST_DEVICE Band Find(int band) const {
    const int place = band >> op_.paired;
    const int owner = (place >= op_.products[1].first_band) + (place >= op_.products[2].first_band);
    return {op_.products[owner + (band & op_.paired)],
            (place - op_.products[owner].first_band) * kBandRows};
  }

  // An activation is the gate of a one.
  BALLAST_DEVICE float Joined(float other, float value) const {
    using enum Function;
    const Function join = op_.join;
    if (join == kCast) return value;
    if (join == kAdd) return other + value;
    if (join == kRelu) return Apply<kRelu>(value, 0);
    const float gate = IsJoin(join) ? other : value;
    const float up = IsJoin(join) ? value : 1;
    if (join == kSwiGlu || join == kSilu) return Apply<kSwiGlu>(gate, up);
    return join == kGeGlu || join == kGelu ? Apply<kGeGlu>(gate, up) : Apply<kGeGluTanh>(gate, up);
  }

  template <class Visit>
  BALLAST_DEVICE void ForEachOwnPacket(Visit visit) const {
    Unrolled<kNormPackets>([&](int i) {
      const int packet = i * kMultipliers + static_cast<int>(threadIdx.x);
      if (packet < op_.packets) visit(i, packet);
    });
  }

  template <class T>
  BALLAST_DEVICE void ReadyTokens(int warp) const {
    const RmsNorm& norm = op_.norm;
    const int pitch = TokenPitch(op_.packets);
    const uint32_t arrived = AddressOf(header_.has_tokens);
    if (norm.weight != nullptr) Prefetch(norm, op_.packets * kPacket);
    AwaitPredecessor();
    if (threadIdx.x == 0) {
      const int bytes = op_.packets * sizeof(uint4);
      ptx::ArriveExpecting(arrived, op_.m * bytes);
      for (int token = 0; token < op_.m; ++token) {
        ptx::CopyBulk(ptx::SharedAddress(tokens_ + token * pitch), op_.x + token * op_.packets,
                      bytes, arrived);
      }
    }
    __syncwarp();
    if (norm.weight == nullptr) return ptx::AwaitPhase(arrived, 0);

    Packet<kPacket> fetched[kNormPackets];
    ForEachOwnPacket(
        [&](int i, int packet) { fetched[i].Fetch({norm.weight, norm.dtype}, packet * kPacket); });
    Values<kPacket> weights[kNormPackets];
    ForEachOwnPacket([&](int i, int /*packet*/) { weights[i] = fetched[i].Widen(norm.dtype); });
    ptx::AwaitPhase(arrived, 0);
#pragma unroll 1
    for (int token = 0; token < op_.m; ++token) {
      float squares = 0;
      ForEachOwnPacket([&](int /*i*/, int packet) {
        for (const float x : Widened<T>(tokens_[token * pitch + packet]).at) squares += x * x;
      });
      squares = WarpSum(squares);
      if (LaneIndex() == 0) header_.squares[token][warp] = squares;
    }
    ptx::SyncNamed(2, kMultipliers);
#pragma unroll 1
    for (int token = 0; token < op_.m; ++token) {
      const RmsFactor factor = FactorOfToken<T>(token);
      ForEachOwnPacket([&](int i, int packet) {
        uint4& own = tokens_[token * pitch + packet];
        const Values<kPacket> x = Widened<T>(own);
        own = Rounded<T>([&](int j) { return factor.Apply(x.at[j], weights[i].at[j]); });
      });
    }
    ptx::SyncNamed(2, kMultipliers);
  }

  template <class T>
  BALLAST_DEVICE RmsFactor FactorOfToken(int token) const {
    const int k = op_.packets * kPacket;
    const float epsilon = op_.norm.epsilon;
    float squares = 0;
    for (const float part : header_.squares[token]) squares += part;
    if (IsTrustworthy(squares, epsilon)) return {rsqrtf(squares / k + epsilon), 1};

    double exact = 0;
#pragma unroll 1
    for (int packet = LaneIndex(); packet < op_.packets; packet += kWarpSize) {
      for (const double x : Widened<T>(op_.x[token * op_.packets + packet]).at) exact += x * x;
    }
    exact = internal::ReduceLanes(exact, kAllLanes, kWarpSize, std::plus());
    const auto root = static_cast<float>(sqrt(rsqrt(exact / k + epsilon)));
    return {root, root};
  }

  const BandOperands& op_;
  Header& header_;
  Stage* ring_;
  uint4* tokens_;
  int first_;
  int end_;
  RingCursor at_;
};

#endif  // BALLAST_HAS_WGMMA

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    MultiplyBands([[maybe_unused]] const __grid_constant__ BandOperands op) {
#ifdef BALLAST_HAS_WGMMA
  extern __shared__ __align__(128) uint8_t band_shared[];
  BandStream stream(op, band_shared);
  if (threadIdx.x == 0) stream.InitBarriers();
  __syncthreads();
  const int warp = WarpIndex();
  if (warp < kWarps) {
    stream.Multiply<T>(warp);
  } else if (warp == kWarps) {
    stream.CopyWeights();
  } else {
    stream.Store();
  }
#else
  __trap();  // Never chosen for other architectures.
#endif
}

// As many as the tokens leave room for.
int StagesOf(const Products& op, const Context& context) {
  const int64_t token_bytes = op.m() * TokenPitch(static_cast<int>(op.k() / kPacket)) * 16;
  const int64_t room = SharedHalves({}, context).lesser - token_bytes - int64_t{sizeof(Header)};
  return static_cast<int>(std::min<int64_t>(room / int64_t{sizeof(Stage)}, kMostStages));
}

}  // namespace

bool SuitsFloatStream(const Products& op, const Context& context) {
  constexpr int64_t kLeastColumns = 512;  // Shorter rows would leave most of the ring empty.
  constexpr int64_t kMostExtent = 1 << 24;
  const DType type = op.x().dtype;
  const int64_t most_columns =
      op.norm.weight != nullptr ? kNormPackets * kMultipliers * kPacket : kMostExtent;
  return context.has_wgmma() && type != DType::kF32 && op.m() <= kMostTokens &&
         op.k() % kPacket == 0 && op.k() >= kLeastColumns && op.k() <= most_columns &&
         StagesOf(op, context) >= kLeastStages &&
         std::ranges::all_of(op.linears, [&](const Linear& linear) {
           return linear.weight.dtype == type && linear.n <= kMostExtent;
         });
}

cudaError_t LaunchFloatStream(const Products& op, Context& context) {
  BandOperands operands = {.x = static_cast<const uint4*>(op.x().data),
                           .norm = op.norm,
                           .paired = op.paired() ? 1 : 0,
                           .m = static_cast<int>(op.m()),
                           .packets = static_cast<int>(op.k() / kPacket),
                           .stages = StagesOf(op, context)};
  for (int i = 0; i < std::ssize(op.linears); ++i) {
    const Linear& linear = op.linears[i];
    BandOperands::Product& product = operands.products[i];
    product.weight =
        static_cast<const uint4*>(linear.weight.data) + linear.first_row * operands.packets;
    product.epilogue = EpilogueOf(linear);
    if (op.join) product.epilogue.y = op.join->out;
    if (i >= op.shares()) continue;
    product.first_band = operands.bands;
    operands.bands += static_cast<int>(CeilDiv(linear.n, kBandRows));
  }
  if (op.join) {
    operands.join = op.join->function;
    if (!op.paired()) operands.other = op.join->other;
  }
  const int blocks = std::min(operands.bands, context.multiprocessors());
  const Grid grid = {.blocks = Blocks(blocks),
                     .threads = kThreads,
                     .shared_bytes = SharedHalves({}, context).Next(blocks, context),
                     .most_shared = true};
  return LaunchKernel(op.x().dtype == DType::kF16 ? MultiplyBands<Half> : MultiplyBands<BFloat16>,
                      grid, context, operands);
}

}  // namespace ballast::kernels::cuda
