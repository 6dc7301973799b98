// A layer's sums from a netlist, for the CPU and the GPU alike. amnn/kernels/sliced/source.py writes circuit.h, which
// has the circuit's sizes, and the functions `multiply` and `accumulate` with a statement for each gate.
//
// A `Word` holds one wire for 32 pixels in each of its lanes, so one instruction evaluates a gate for all of them. A
// weight is the same for all pixels, so each of its bits is a word of all zeros or all ones. A tile is kTileLanes
// lanes, and its pixel `bit * kTileLanes + lane` lies in that bit of that lane. On the CPU a word is a whole tile. On
// the GPU it is one lane, and a warp is a tile.
//
// One pass lays the activations out as [group][tile][tap][plane][lane]. A second keeps each sum in planes until its
// last tap. The number of logic instructions that a core can issue bounds the speed.
#pragma once
#include "words.h"

#include "../binding.h"

namespace amnn {
namespace {

// With a table, a tap's planes hold its pixels' codes as bytes instead. A mask is one more plane after them.
constexpr int kCodePlanes = kHasTable ? 8 : kActivationBits;
constexpr int kPlanes = kCodePlanes + kIsMasked;

AMNN_INLINE int64_t tile_count(const SlicedProduct& product) { return ceil_div<int64_t>(product.pixels, kTilePixels); }

// A row is one tap of one tile of one group.
AMNN_INLINE uint32_t* planes_of(const SlicedProduct& product, int64_t row) {
  return product.planes + row * kPlanes * kTileLanes;
}

// Turns 32 numbers of 16 bits in each lane into their 16 planes. `number(pixel)` gives that of a pixel of the tile.
template <typename Number>
AMNN_INLINE void slice(Word (&planes)[16], int first_lane, const Number& number) {
  AMNN_UNROLL
  for (int bit = 0; bit < 16; ++bit)
    planes[bit] = gathered(first_lane, [&](int lane) {
      return number(bit * kTileLanes + lane) | number((bit + 16) * kTileLanes + lane) << 16;
    });
  transpose(planes);
}

AMNN_INLINE void pack_row(const SlicedProduct& product, int64_t row, int first_lane) {
  const int64_t group_tile = row / product.taps;
  const int64_t group = group_tile / tile_count(product);
  const int32_t* corners = product.corners + group_tile % tile_count(product) * kTilePixels;
  const int64_t tap_offset = product.tap_offsets[group * product.taps + row % product.taps];
  const uint16_t* x = product.x + tap_offset;
  uint32_t* out = planes_of(product, row);
  Word planes[16];
  if constexpr (kHasTable) {
    for (int bit = 0; bit < 32; ++bit)
      for (int pixel = bit * kTileLanes + first_lane; pixel < bit * kTileLanes + first_lane + kWordLanes; ++pixel)
        reinterpret_cast<uint8_t*>(out)[pixel] = uint8_t(x[corners[pixel]]);
  } else {
    slice(planes, first_lane, [&](int pixel) { return uint32_t(x[corners[pixel]]); });
    AMNN_UNROLL
    for (int bit = 0; bit < kActivationBits; ++bit) word_at(out + bit * kTileLanes + first_lane) = planes[bit];
  }
  if constexpr (kIsMasked) {
    slice(planes, first_lane, [&](int pixel) { return uint32_t(product.active[tap_offset + corners[pixel]]); });
    word_at(out + kCodePlanes * kTileLanes + first_lane) = planes[0];
  }
}

AMNN_INLINE void find_product(const SlicedProduct& product, uint32_t* row, int first_lane, int weight,
                              Word (&out)[kProductPlanes]) {
  if constexpr (kHasTable) {
    const uint16_t* column = product.table + weight * kTableSide;
    const uint8_t* codes = reinterpret_cast<const uint8_t*>(row);
    Word planes[16];
    slice(planes, first_lane, [&](int pixel) { return uint32_t(column[codes[pixel]]); });
    AMNN_UNROLL
    for (int bit = 0; bit < kProductPlanes; ++bit) out[bit] = planes[bit % 16];
  } else {
    Word operands[kWeightBits + kActivationBits];
    AMNN_UNROLL
    for (int bit = 0; bit < kWeightBits; ++bit) operands[bit] = Word{} - uint32_t(weight >> bit & 1);
    AMNN_UNROLL
    for (int bit = 0; bit < kActivationBits; ++bit)
      operands[kWeightBits + bit] = word_at(row + bit * kTileLanes + first_lane);
    multiply(operands, out);
  }
}

// Computes the sums of one output at one word of pixels. The sums are [output][pixel], with whole tiles of pixels.
AMNN_INLINE void sum_word(const SlicedProduct& product, int64_t tile, int output, int first_lane) {
  const int group = output / (product.outputs / product.groups);
  const int64_t first_row = (group * tile_count(product) + tile) * product.taps;
  const int32_t* weights = product.w + int64_t(output) * product.taps;
  Word sum[64] = {};  // its planes or, for float sums, the floats of each of the 32 bits' pixels
  for (int tap = 0; tap < product.taps; ++tap) {
    uint32_t* row = planes_of(product, first_row + tap);
    const Word active = kIsMasked ? word_at(row + kCodePlanes * kTileLanes + first_lane) : ~Word{};
    Word bits[kProductPlanes];
    find_product(product, row, first_lane, weights[tap], bits);
    if constexpr (kHasFloatSums) {
      Word floats[32];
      AMNN_UNROLL
      for (int bit = 0; bit < 32; ++bit) floats[bit] = bits[bit % kProductPlanes] & active;
      transpose(floats);
      AMNN_UNROLL
      for (int bit = 0; bit < 32; ++bit) sum[bit] = float_sum(sum[bit], floats[bit]);
    } else {
      Word next[kSumBits];
      accumulate(bits, sum, next);
      AMNN_UNROLL
      for (int bit = 0; bit < kSumBits; ++bit) sum[bit] = (next[bit] & active) | (sum[bit] & ~active);
    }
  }

  const int64_t first_pixel = (output * tile_count(product) + tile) * kTilePixels + first_lane;
  if constexpr (kHasFloatSums) {
    AMNN_UNROLL
    for (int bit = 0; bit < 32; ++bit)
      word_at(static_cast<uint32_t*>(product.out) + first_pixel + bit * kTileLanes) = sum[bit];
  } else {
    const Word sign = kIsSumSigned ? sum[kSumBits - 1] : Word{};
    Word low[32], high[32];
    AMNN_UNROLL
    for (int bit = 0; bit < 32; ++bit) {
      low[bit] = bit < kSumBits ? sum[bit] : sign;
      high[bit] = bit + 32 < kSumBits ? sum[bit + 32] : sign;
    }
    transpose(low);
    transpose(high);
    uint64_t* out = static_cast<uint64_t*>(product.out) + first_pixel;
    AMNN_UNROLL
    for (int bit = 0; bit < 32; ++bit)
      for (int lane = 0; lane < kWordLanes; ++lane)
        out[bit * kTileLanes + lane] = uint64_t(lane_of(high[bit], lane)) << 32 | lane_of(low[bit], lane);
  }
}

// Each item is one word. Neighbouring items of the second pass share a tile, so that its planes stay in the cache.
constexpr int kTileWords = kTileLanes / kWordLanes;

AMNN_INLINE int64_t pack_items(const SlicedProduct& product) {
  return product.groups * tile_count(product) * product.taps * kTileWords;
}
AMNN_INLINE void pack_item(const SlicedProduct& product, int64_t item) {
  pack_row(product, item / kTileWords, int(item % kTileWords) * kWordLanes);
}
AMNN_INLINE int64_t sum_items(const SlicedProduct& product) {
  return tile_count(product) * product.outputs * kTileWords;
}
AMNN_INLINE void sum_item(const SlicedProduct& product, int64_t item) {
  const int64_t job = item / kTileWords;
  sum_word(product, job / product.outputs, int(job % product.outputs), int(item % kTileWords) * kWordLanes);
}

#ifdef __CUDACC__
constexpr int kBlock = 128;

__global__ void __launch_bounds__(kBlock) pack_all(SlicedProduct product) {
  const int64_t item = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (item < pack_items(product)) pack_item(product, item);
}

__global__ void __launch_bounds__(kBlock) sum_all(SlicedProduct product) {
  const int64_t item = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (item < sum_items(product)) sum_item(product, item);
}
#endif

}  // namespace

AMNN_EXPORT int64_t tile_pixels(const Device&) { return kTilePixels; }
AMNN_EXPORT int64_t planes_per_tap(const Device&) { return kPlanes; }

AMNN_EXPORT int sliced_sums(const Device& device, const SlicedProduct& product) {
#ifdef __CUDACC__
  if (const int error = cudaSetDevice(device.index)) return error;
  pack_all<<<unsigned(ceil_div<int64_t>(pack_items(product), kBlock)), kBlock, 0, device.stream>>>(product);
  sum_all<<<unsigned(ceil_div<int64_t>(sum_items(product), kBlock)), kBlock, 0, device.stream>>>(product);
  return cudaGetLastError();
#else
#pragma omp parallel for num_threads(device.threads)
  for (int64_t item = 0; item < pack_items(product); ++item) pack_item(product, item);
#pragma omp parallel for num_threads(device.threads)
  for (int64_t item = 0; item < sum_items(product); ++item) sum_item(product, item);
  return 0;
#endif
}

}  // namespace amnn
