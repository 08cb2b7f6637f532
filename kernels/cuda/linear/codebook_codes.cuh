// The codes of IQ1, IQ2 and IQ3 (see lane_codes.cuh), which are looked up as they are multiplied.
//
// A row of a slab has a word with the low bytes of each four indices, and then perhaps one of
// signs. There, the four octets are interleaved, so that one shift puts an octet's signs where they
// are wanted, and all four eighth signs would be the top nibble. If those follow from the others,
// the first step is there instead.
//
// The slab's scale field has all the rest. Each of its bytes starts with high bits of indices, and
// its spare bits hold the remaining steps, and then IQ1's shifts.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/linear/lane_codes.cuh"

namespace ballast::kernels::cuda {

// A codebook with a word for each entry. Four magnitudes are bytes in a quad's order, plus 128.
// Eight values are nibbles, which tell a byte permute which of three levels each has.
template <class F>
class DeviceCodebook {
  static constexpr int kEntries = std::size(F::kCodebook);
  static constexpr int kValues = F::kTiling.codebook.entry_values;

  struct alignas(16) Words {
    uint32_t at[kEntries];
  };

 public:
  // Lookups are scattered, which shared memory serves best. The block's first `threads` call these
  // two once, in turn.
  static BALLAST_DEVICE void StartCopy(int threads) {
#pragma unroll 1
    for (int i = 4 * static_cast<int>(threadIdx.x); i < kEntries; i += 4 * threads) {
      ptx::CopyAsync(Shared(i), Global() + i);
    }
    ptx::CommitCopies();
  }

  static BALLAST_DEVICE void AwaitCopy(int threads) {
    ptx::AwaitCopies<0>();
    ptx::SyncNamed(1, threads);
  }

  // The copy never changes, so the compiler is not told that this reads memory.
  static BALLAST_DEVICE uint32_t Entry(uint32_t index, bool from_copy) {
    if (!from_copy) return __ldg(Global() + index);
    uint32_t entry;
    asm("ld.shared.u32 %0, [%1];" : "=r"(entry) : "r"(Shared(index)));
    return entry;
  }

 private:
  static constexpr Words Convert() {
    Words words = {};
    for (int i = 0; i < kEntries * kValues; ++i) {
      const int column = i % kValues;
      const auto value = static_cast<uint8_t>(F::kCodebook[i / kValues] >> 8 * column);
      const int slot = column / 4 * 4 + QuadOrder(column % 4);
      uint32_t field = 128 + value;
      for (int level = 0; level < 3 && kValues == 8; ++level) {
        if (F::kTiling.codebook.entry_levels[level] == value) field = level;
      }
      words.at[i / kValues] |= field << slot * (32 / kValues);
    }
    return words;
  }

  static BALLAST_DEVICE const uint32_t* Global() {
    static constexpr Words kWords = Convert();
    return kWords.at;
  }

  static BALLAST_DEVICE uint32_t Shared(uint32_t index) {
    __shared__ Words copy;
    return ptx::SharedAddress(&copy) + 4 * index;
  }
};

template <class F>
class CodebookCodes {
  using T = Tile<F>;

  static constexpr int kEntryValues = F::kTiling.codebook.entry_values;
  static constexpr int kIndices = kSlabColumns / kEntryValues;
  static constexpr int kHighBits = F::kTiling.codebook.index_bits - 8;
  static constexpr int kSigns = F::kTiling.codebook.signs;
  static constexpr int kShifts = F::kTiling.codebook.shifts;
  static constexpr int kSteps = T::kScaling == formats::Scaling::kSteps ? T::kRuns : 0;
  static constexpr int kStepsInSigns = kSigns == 7 ? 1 : 0;
  static constexpr int kFieldBytes = T::kScaleBits > 8 ? 2 : 1;
  static constexpr int kFirstSpareBit = kIndices * kHighBits / kFieldBytes;  // Of a byte.
  static constexpr int kFirstShift = (kSteps - kStepsInSigns) * T::kStepBits;
  static_assert(T::kScaleBits == kIndices * kHighBits + kFirstShift + kShifts);

 public:
  template <class Pair>
  static BALLAST_DEVICE void ForEachBit(int slab, int row, Pair pair) {
    const auto in_word = [&](int word, int bit) {
      return 8 * T::CodeWordAt(slab, row % 8, row / 8 * T::kCodeBits + word) + bit;
    };
    const auto in_field = [&](int bit) {
      return 8 * T::kScalesAt + T::Scales::Bit(slab, row, bit);
    };
    const auto each = [&](int count, auto file_bit, auto tile_bit) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) pair(file_bit(i), tile_bit(i), false);
    };
#pragma unroll 1
    for (int i = 0; i < kIndices; ++i) {
      each(
          8 + kHighBits, [&](int bit) { return F::IndexBit(slab * kIndices + i, bit); },
          [&](int bit) {
            return bit < 8 ? in_word(i / 4, i % 4 * 8 + bit) : in_field(HighAt(i) + bit - 8);
          });
    }
    if constexpr (kSigns > 0) {
      each(
          4 * kSigns, [&](int i) { return F::SignBit(4 * slab + i / kSigns, i % kSigns); },
          [&](int i) { return in_word(kSignWord, SignAt(i / kSigns * 8 + i % kSigns)); });
    } else {
      each(
          kShifts, [&](int i) { return F::ShiftBit(slab * kShifts + i); },
          [&](int i) { return in_field(SpareAt(kFirstShift + i)); });
    }
    if constexpr (kSteps > 0) {
      each(
          kSteps * T::kStepBits, [&](int bit) { return F::ScaleBit(slab, bit); },
          [&](int bit) {
            const int spare = bit - kStepsInSigns * T::kStepBits;
            return spare < 0 ? in_word(kSignWord, 28 + bit) : in_field(SpareAt(spare));
          });
    }
  }

  BALLAST_DEVICE CodebookCodes(const uint8_t* tile, const LanePlace<F>& place, int half)
      : words_(tile, place, half), has_codebook_(place.has_codebook) {}

  // 128 + each value. `fields` has the scale fields of both rows.
  BALLAST_DEVICE uint32_t Unmasked(int quad, int row, uint32_t fields) const {
    const int octet = quad / 2;
    const uint32_t entry =
        DeviceCodebook<F>::Entry(Index(4 * quad / kEntryValues, row, fields), has_codebook_);
    if constexpr (kEntryValues == 4) {
      const uint32_t negative = Signs(row) >> SignAt(4 * quad) % 8 & 0x01010101;
      return (entry ^ negative * 0xff) + negative;
    } else if constexpr (kSigns > 0) {
      constexpr uint32_t kPlus = Levels(1, 0);
      constexpr uint32_t kMinus = Levels(-1, 0);
      const uint32_t signs = octet < 3 ? Signs(row) << (2 - octet & 31) : Signs(row) >> 1;
      return ptx::Permute(kPlus, kMinus, ptx::MaskOr(signs, 0x44444444, entry) >> quad % 2 * 16);
    } else {
      // In eighths: the digit less 1, and plus or minus an eighth.
      constexpr uint32_t kPlus = Levels(8, -7);
      constexpr uint32_t kMinus = Levels(8, -9);
      const uint32_t minus = fields & 1U << (16 * row + SpareAt(kFirstShift + octet * kShifts / 4));
      return ptx::Permute(minus != 0 ? kMinus : kPlus, 0, entry >> quad % 2 * 16);
    }
  }

  // Of both rows, in the low bits of each half of the word.
  BALLAST_DEVICE uint32_t Steps(int run, uint32_t fields) const {
    if (run < kStepsInSigns) {
      return __byte_perm(words_.at[kSignWord], words_.at[T::kCodeBits + kSignWord], 0x7733) >> 4;
    }
    const int first = (run - kStepsInSigns) * T::kStepBits;
    constexpr int kTogether = 8 - kFirstSpareBit;
    if (T::kStepBits <= kTogether) return fields >> SpareAt(first);
    return ptx::Select(((1U << kTogether) - 1) * 0x00010001, fields >> SpareAt(first),
                       fields >> (SpareAt(first + kTogether) - kTogether));
  }

 private:
  static constexpr int kSignWord = T::kCodeBits - 1;

  // Places in the scale field.
  static constexpr BALLAST_DEVICE int HighAt(int index) {
    return index % kFieldBytes * 8 + index / kFieldBytes * kHighBits;
  }
  static constexpr BALLAST_DEVICE int SpareAt(int bit) {
    return bit / (8 - kFirstSpareBit) * 8 + kFirstSpareBit + bit % (8 - kFirstSpareBit);
  }

  // In the nibble of a permute's selector, or in the byte of a quad, that the column has.
  static constexpr BALLAST_DEVICE int SignAt(int column) {
    const int byte = QuadOrder(column % 4);
    const int quad = column / 4 % 2;
    return 4 * (kEntryValues == 8 ? 4 * quad + byte : 2 * byte + quad) + column / 8;
  }

  // 128 + factor * level + addend, a byte for each of an entry's levels.
  static constexpr uint32_t Levels(int factor, int addend) {
    uint32_t bytes = 0;
    for (int i = 0; i < 3; ++i) {
      bytes |= (128 + factor * F::kTiling.codebook.entry_levels[i] + addend) << 8 * i;
    }
    return bytes;
  }

  // The upper two bytes repeat the sign of the second, which is 0.
  BALLAST_DEVICE uint32_t Index(int i, int row, uint32_t fields) const {
    const uint32_t highs = fields >> HighAt(i) % 8 & ((1U << kHighBits) - 1) * 0x01010101;
    const uint32_t high_byte = 4 + 2 * row + HighAt(i) / 8;
    return ptx::Permute(words_.at[row * T::kCodeBits + i / 4], highs,
                        0x8800 + 0x1110 * high_byte + i % 4);
  }

  BALLAST_DEVICE uint32_t Signs(int row) const {
    const uint32_t stored = words_.at[row * T::kCodeBits + kSignWord];
    if (kSigns == 8) return stored;
    uint32_t parities = stored << 4;
    parities ^= parities << 16;
    parities ^= parities << 8;
    parities ^= parities << 4;
    return ptx::Select(0xf0000000, parities, stored);
  }

  LaneWords<F> words_;
  bool has_codebook_;
};

}  // namespace ballast::kernels::cuda
