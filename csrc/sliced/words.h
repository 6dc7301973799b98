// The words on which a generated kernel computes, and its one argument. kernel.h explains the layout.
#pragma once
#include <cstring>

#include "../interface.h"

#ifdef __CUDACC__
#define AMNN_UNROLL _Pragma("unroll")
#else
#define AMNN_UNROLL _Pragma("GCC unroll 64")
#endif

namespace amnn {

// `x` and `active` are padded NCHW, and an operand of a netlist is its bit pattern. The activation of a tap at a pixel
// is `x[corners[pixel] + tap_offsets[group][tap]]`, where `corners` fills whole tiles. `w` is [output][tap], `table` is
// [weight index][kTableSide], and `planes` is workspace.
struct SlicedProduct {
  const uint16_t* x;
  const uint8_t* active;
  const int32_t *corners, *tap_offsets, *w;
  const uint16_t* table;
  uint32_t* planes;
  void* out;
  int pixels, groups, outputs, taps;
};

// AMNN_GPU_WORDS lets the CPU run the GPU's form, so that it is tested where there is no GPU.
#if defined(__CUDACC__) || defined(AMNN_GPU_WORDS)
constexpr int kTileLanes = 32, kWordLanes = 1;
using Word = uint32_t;
using Floats32 = float;

AMNN_INLINE uint32_t lane_of(Word word, int) { return word; }
#else
#if defined(__AVX512BW__)
constexpr int kTileLanes = 16;
#elif defined(__AVX2__)
constexpr int kTileLanes = 8;
#else
constexpr int kTileLanes = 4;
#endif
constexpr int kWordLanes = kTileLanes;
using Word = uint32_t __attribute__((vector_size(4 * kWordLanes), may_alias));
using Floats32 = float __attribute__((vector_size(4 * kWordLanes)));

AMNN_INLINE uint32_t lane_of(const Word& word, int lane) { return word[lane]; }
#endif

constexpr int kTilePixels = 32 * kTileLanes;

AMNN_INLINE Word& word_at(uint32_t* address) { return *reinterpret_cast<Word*>(address); }

// Returns the word whose lanes are `value(lane)`, from `first_lane` on.
template <typename Value>
AMNN_INLINE Word gathered(int first_lane, const Value& value) {
  uint32_t lanes[kWordLanes];
  for (int lane = 0; lane < kWordLanes; ++lane) lanes[lane] = value(first_lane + lane);
  Word word;
  memcpy(&word, lanes, sizeof(word));
  return word;
}

AMNN_INLINE Word float_sum(Word left, Word right) {
  Floats32 total, term;
  memcpy(&total, &left, sizeof(total));
  memcpy(&term, &right, sizeof(term));
  total += term;
  memcpy(&left, &total, sizeof(left));
  return left;
}

// Transposes the bits of each lane, as one square of 32 or as two of 16 side by side. Each round swaps the corners of
// squares that are half as large as those of the round before.
template <int kSide, int kHalf = kSide / 2>
AMNN_INLINE void transpose(Word (&rows)[kSide]) {
  constexpr uint32_t kLowBits = 0xffffffffu / ((1u << kHalf) + 1);
  AMNN_UNROLL
  for (int row = 0; row < kSide; ++row)
    if (!(row & kHalf)) {
      const Word moved = (rows[row] >> kHalf ^ rows[row | kHalf]) & kLowBits;
      rows[row | kHalf] ^= moved;
      rows[row] ^= moved << kHalf;
    }
  if constexpr (kHalf > 1) transpose<kSide, kHalf / 2>(rows);
}

}  // namespace amnn
