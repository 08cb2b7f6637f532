// Linear decodes a panel of a few rows to floats, small enough to stay in L1, and multiplies a tile
// of tokens by it. So there is one kernel for all formats, and activations are always floats. For a
// token or two the panel does not pay, and dot.h multiplies straight from the blocks.
#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>
#include <span>
#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/dot.h"
#include "kernels/cpu/simd.h"
#include "kernels/fp8_activations.h"

namespace ballast::kernels::cpu {
namespace {

constexpr int kPanelRows = 4;  // 4 x 3 sums, 3 tokens and a weight fill 16 registers.
constexpr int kStepTokens = 3;
constexpr int kPanelColumns = 768;       // Whole blocks of any format.
constexpr int kTileRows = 32;            // A tile of the output is one thread's task.
constexpr int kTileTokens = 96;          // A panel's width of these stays in L2.
constexpr int64_t kRunValues = 1 << 20;  // Activations that are converted at a time.
constexpr int64_t kTaskProducts = 1 << 16;
constexpr int kMostDirectTokens = 2;

using Panel = float[kPanelRows][kPanelColumns];

// Beside 2^20 times a power of two, a float keeps three bits below that power, as an E4M3 does.
float NearestE4M3(float value) {
  constexpr float kLeastNormal = 0x1p-6F;
  const float magnitude = std::min(std::abs(value), kLargestE4M3);
  const uint32_t power = std::bit_cast<uint32_t>(std::max(magnitude, kLeastNormal)) & 0x7f800000;
  const float large = std::bit_cast<float>(power) * 0x1p20F;
  return std::copysign(magnitude + large - large, value);
}

void RoundToFp8(std::span<float> token) {
  uint32_t peak = 0;  // Its bits order as a magnitude does, with NaN above all.
  for (const float value : token) peak = std::max(peak, std::bit_cast<uint32_t>(std::abs(value)));
  const TokenScale scale(std::bit_cast<float>(peak));
  for (float& value : token) value = NearestE4M3(value * scale.in) * scale.out;
}

// Some tokens of x as floats, each aligned and padded with zeros to whole vectors.
class TokenRun {
 public:
  TokenRun(int64_t capacity, int64_t columns)
      : columns_(columns),
        // An odd number of lines, so that tokens do not compete for the same cache sets.
        token_lines_(CeilDiv(columns, kLineValues) | 1),
        lines_(std::make_unique_for_overwrite<Line[]>(capacity * token_lines_)) {}

  void Load(const Linear& op, int64_t first, int64_t tokens, ThreadPool& pool) {
    pool.ParallelFor(tokens, GrainFor(columns_), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        float* values = Token(token);
        LoadFloats(op.x, (first + token) * columns_, columns_, values);
        if (op.fp8_activations) RoundToFp8({values, values + columns_});
        std::fill(values + columns_, values + pitch(), 0.0F);
      }
    });
  }

  float* Token(int64_t token) const {
    return reinterpret_cast<float*>(lines_.get()) + token * pitch();
  }
  int64_t pitch() const { return token_lines_ * kLineValues; }

 private:
  static constexpr int kLineValues = kCacheLine / sizeof(float);
  struct alignas(kCacheLine) Line {
    float values[kLineValues];
  };

  int64_t columns_;
  int64_t token_lines_;
  std::unique_ptr<Line[]> lines_;
};

struct Tile {
  const float* x;
  int64_t x_pitch;
  int64_t first_token;
  int tokens;
  int64_t first_output;
  int outputs;
};

// Rows past `rows`, and columns up to a whole vector, become zeros.
void DecodePanel(const Matrix& weight, int64_t first_row, int rows, int64_t column, int width,
                 Panel& panel) {
  const int64_t row_bytes = ByteSize(weight.dtype, weight.columns);
  const int64_t bytes = ByteSize(weight.dtype, width);
  const auto* first = static_cast<const uint8_t*>(weight.data) + first_row * row_bytes +
                      ByteSize(weight.dtype, column);
  for (int row = 0; row < kPanelRows; ++row) {
    const int decoded = row < rows ? width : 0;
    for (int64_t i = 0; i < bytes; i += kCacheLine)
      Prefetch(first, (row + kPanelRows) * row_bytes + i);
    if (decoded > 0) Decode(weight.dtype, first + row * row_bytes, width, panel[row]);
    std::fill(panel[row] + decoded, panel[row] + RoundUp(width, kLanes), 0.0F);
  }
}

// sums[token][row] += x[token] . panel[row]
template <int kTokens>
void MultiplyStep(const Panel& panel, int width, const float* x, int64_t x_pitch, float* sums) {
  Floats products[kTokens][kPanelRows] = {};
  for (int column = 0; column < width; column += kLanes) {
    for (int row = 0; row < kPanelRows; ++row) {
      const Floats weights = LoadLanes(&panel[row][column]);
      for (int token = 0; token < kTokens; ++token) {
        products[token][row] += weights * LoadLanes(x + token * x_pitch + column);
      }
    }
  }
#pragma GCC unroll kStepTokens
  for (int token = 0; token < kTokens; ++token) {
#pragma GCC unroll kPanelRows
    for (int row = 0; row < kPanelRows; ++row) {
      sums[token * kTileRows + row] += SumLanes(products[token][row]);
    }
  }
}

void MultiplyPanel(const Panel& panel, int width, const Tile& tile, int64_t column, float* sums) {
  Vectorized([&] {
    for (int64_t token = 0; token < tile.tokens; token += kStepTokens) {
      const float* x = tile.x + token * tile.x_pitch + column;
      float* step_sums = sums + token * kTileRows;
      if (tile.tokens - token == 1) {
        MultiplyStep<1>(panel, width, x, tile.x_pitch, step_sums);
      } else if (tile.tokens - token == 2) {
        MultiplyStep<2>(panel, width, x, tile.x_pitch, step_sums);
      } else {
        MultiplyStep<kStepTokens>(panel, width, x, tile.x_pitch, step_sums);
      }
    }
  });
}

void LoadBias(const Linear& op, int64_t first, int64_t count, float* target) {
  if (op.bias.data != nullptr) {
    LoadFloats(op.bias, first, count, target);
  } else {
    std::fill_n(target, count, 0.0F);
  }
}

void ComputeTile(const Linear& op, const Tile& tile) {
  alignas(kCacheLine) Panel panel;
  float sums[kTileTokens * kTileRows];
  float bias[kTileRows] = {};
  LoadBias(op, tile.first_output, tile.outputs, bias);
  for (int64_t token = 0; token < tile.tokens; ++token) {
    std::ranges::copy(bias, sums + token * kTileRows);
  }

  for (int64_t column = 0; column < op.weight.columns; column += kPanelColumns) {
    const auto width =
        static_cast<int>(std::min<int64_t>(kPanelColumns, op.weight.columns - column));
    for (int row = 0; row < tile.outputs; row += kPanelRows) {
      DecodePanel(op.weight, op.first_row + tile.first_output + row, tile.outputs - row, column,
                  width, panel);
      MultiplyPanel(panel, width, tile, column, sums + row);
    }
  }

  for (int64_t token = 0; token < tile.tokens; ++token) {
    StoreFloats(sums + token * kTileRows, tile.outputs, op.y,
                (tile.first_token + token) * op.n + tile.first_output);
  }
}

void RunDirect(const Linear& op, ThreadPool& pool) {
  std::vector<DotInput> tokens;
  tokens.reserve(op.m);
  for (int64_t token = 0; token < op.m; ++token) {
    tokens.emplace_back(op.x, token * op.weight.columns, op.weight.columns);
  }
  const int64_t grain = std::min(CeilDiv(kTaskProducts, op.weight.columns + 1), kPiece);
  pool.ParallelFor(op.n, grain, [&](int64_t begin, int64_t end) {
    float sums[kPiece];
    for (int64_t token = 0; token < op.m; ++token) {
      LoadBias(op, begin, end - begin, sums);
      AddDots(op.weight, op.first_row + begin, end - begin, tokens[token], sums);
      StoreFloats(sums, end - begin, op.y, token * op.n + begin);
    }
  });
}

void RunTiled(const Linear& op, ThreadPool& pool) {
  const int64_t columns = std::max<int64_t>(op.weight.columns, 1);
  const int64_t capacity =
      std::min(op.m, RoundUp(CeilDiv(kRunValues, RoundUp(columns, 32)), kTileTokens));
  const int64_t row_tiles = CeilDiv(op.n, kTileRows);
  TokenRun run(capacity, op.weight.columns);

  for (int64_t first = 0; first < op.m; first += capacity) {
    const int64_t tokens = std::min(capacity, op.m - first);
    run.Load(op, first, tokens, pool);
    const int64_t token_tiles = CeilDiv(tokens, kTileTokens);
    const int64_t tile_tokens = RoundUp(CeilDiv(tokens, token_tiles), kStepTokens);  // Even shares.
    const int64_t grain = CeilDiv(kTaskProducts, tile_tokens * kTileRows * columns);
    pool.ParallelFor(
        CeilDiv(tokens, tile_tokens) * row_tiles, grain, [&](int64_t begin, int64_t end) {
          for (int64_t i = begin; i < end; ++i) {
            const int64_t token = i / row_tiles * tile_tokens;
            const int64_t output = i % row_tiles * kTileRows;
            ComputeTile(op,
                        {.x = run.Token(token),
                         .x_pitch = run.pitch(),
                         .first_token = first + token,
                         .tokens = static_cast<int>(std::min(tile_tokens, tokens - token)),
                         .first_output = output,
                         .outputs = static_cast<int>(std::min<int64_t>(kTileRows, op.n - output))});
          }
        });
  }
}

}  // namespace

template <>
void Run(const Linear& op, ThreadPool& pool) {
  if (op.m == 0 || op.n == 0) return;
  if (op.m <= kMostDirectTokens && !op.fp8_activations) {
    RunDirect(op, pool);
  } else {
    RunTiled(op, pool);
  }
}

}  // namespace ballast::kernels::cpu
