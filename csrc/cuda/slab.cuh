// Lookups in any table without bank conflicts, for slab_conv.cu, wide_slab.cu and kernel_scales_conv.cu.
//
// A step adds four terms to each of 16 outputs. A block expands its 64 weights into a slab in shared memory: line a
// holds T[a, w] for [4 terms][16 outputs], 128 bytes. A lane then reads 8 products with one 16-byte load. Neighbouring
// lanes visit the eight 16-byte columns in rotated order, so no load has a conflict, whatever the activations are.
#pragma once
#include "table.cuh"

namespace amnn {

constexpr int kSlabBlock = 512;
constexpr int kTileOutputs = 16, kStepTerms = 4;
constexpr int kLineBytes = 256;  // two slabs, side by side: one is read while the other is filled
constexpr int kSlabBytes = kTableSide * kLineBytes;

// Sums of eight outputs. Adding whole words sums the even outputs plus 65536 times the odd ones.
struct Sums {
  unsigned both[4], odd[4];

  __device__ __forceinline__ void add(uint4 a, uint4 b) {
    const unsigned first[4] = {a.x, a.y, a.z, a.w}, second[4] = {b.x, b.y, b.z, b.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      both[i] += first[i] + second[i];
      odd[i] = __dp2a_lo(first[i], 0x0100u, __dp2a_lo(second[i], 0x0100u, odd[i]));
    }
  }
  __device__ __forceinline__ unsigned at(int i) const { return i % 2 ? odd[i / 2] : both[i / 2] - (odd[i / 2] << 16); }
};

// Packs one item of the weights, [group][tile of outputs][step][4 channels][2 halves], which is half a tile's outputs
// at one channel. A step is four channels at one tap, and taps change fastest. What is missing becomes index 0.
template <typename Word>
__device__ __forceinline__ void pack_weights(const Geometry& shape, int steps, const uint8_t* w, int64_t item,
                                             Word* out) {
  constexpr int kHalf = sizeof(Word);
  const int channels = shape.group_channels(), outputs = shape.group_outputs(), tiles = ceil_div(outputs, 2 * kHalf);
  const int64_t tile = item / 8 / steps;
  const int step = int(item / 8 % steps), channel = step / shape.taps() * kStepTerms + int(item % 8) / 2;
  const int first = (int(tile % tiles) * 2 + int(item % 2)) * kHalf;
  const int64_t output = tile / tiles * outputs + first;
  uint8_t weights[kHalf];
  load(w + output * shape.depth() + int64_t(step % shape.taps()) * channels + channel, shape.depth(),
       channel < channels ? outputs - first : 0, weights);
  store(reinterpret_cast<uint8_t*>(out + item), 1, kHalf, weights);
}

// Walks over the steps of a thread's pixels, in one group's activations that lie as [quad of channels][input pixel].
template <typename Word, int kPixels>
class StepWalk {
 public:
  // `first_pixel` is the block's.
  __device__ __forceinline__ StepWalk(const Geometry& shape, const Word* x, int64_t first_pixel, int step)
      : shape_(shape), tap_h_(uniform(step % shape.taps() / shape.kernel_w)), tap_w_(uniform(step % shape.kernel_w)) {
    const int64_t corner = shape.corner(first_pixel);
    x_ = uniform(x + step / shape.taps() * shape.in_pixels() + corner);
    tap_offset_ = uniform(unsigned(shape.tap_offset(step % shape.taps())));
#pragma unroll
    for (int p = 0; p < kPixels; ++p)
      apart_[p] =
          unsigned(shape.corner(lesser(first_pixel + p * kSlabBlock + threadIdx.x, shape.out_pixels() - 1)) - corner);
  }

  // Loads the step, and moves on to the next.
  __device__ __forceinline__ void load(Word (&words)[kPixels]) {
#pragma unroll
    for (int p = 0; p < kPixels; ++p) words[p] = __ldg(x_ + (tap_offset_ + apart_[p]));
    tap_offset_ += shape_.dilation_w;
    if (++tap_w_ < shape_.kernel_w) return;
    tap_w_ = 0;
    if (++tap_h_ == shape_.kernel_h) {
      tap_h_ = 0;
      x_ += shape_.in_pixels();
    }
    tap_offset_ = tap_h_ * shape_.dilation_h * shape_.width;
  }

 private:
  const Geometry& shape_;
  const Word* x_;
  int tap_h_, tap_w_;
  unsigned tap_offset_, apart_[kPixels];
};

// One thread's view of the slabs. The table lies behind them in shared memory, if it fits.
template <bool kSharedTable>
struct Slabs {
  char* lines = dynamic_shared<char>();
  const char* entries;
  int fill_row = threadIdx.x % 64 * 4, fill_column = (threadIdx.x + threadIdx.x / 64) % 8;
  int half = threadIdx.x % 2, turn = threadIdx.x / 2 % 4;
  bool fills;

  // The block must synchronize before its first `fill`.
  __device__ __forceinline__ Slabs(const Table& table, const uint16_t* stored) : fills(fill_row < table.rows) {
    if (kSharedTable) copy_table(stored, table.columns, reinterpret_cast<uint16_t*>(lines + kSlabBytes));
    entries = (kSharedTable ? lines + kSlabBytes : reinterpret_cast<const char*>(stored)) + fill_row * sizeof(uint16_t);
  }

  // Fills 4 lines of the column of these eight weights, transposed in registers.
  __device__ __forceinline__ void fill(uint2 weights, int step) const {
    if (!fills) return;
    uint2 found[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned weight = __byte_perm(i < 4 ? weights.x : weights.y, 0, 0x4440 + i % 4);
      found[i] = *reinterpret_cast<const uint2*>(entries + weight * kTableSide * sizeof(uint16_t));
    }
    char* own = lines + fill_row * kLineBytes + step % 2 * 128 + fill_column * 16;
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const auto pair = [&](int i) {
        return line < 2 ? __byte_perm(found[i].x, found[i + 1].x, line % 2 ? 0x7632 : 0x5410)
                        : __byte_perm(found[i].y, found[i + 1].y, line % 2 ? 0x7632 : 0x5410);
      };
      *reinterpret_cast<uint4*>(own + line * kLineBytes) = make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
  }

  // A step's four indices, in the order in which this lane visits them.
  __device__ __forceinline__ unsigned rotated(unsigned indices) const {
    return __funnelshift_r(indices, indices, 8 * turn);
  }

  // Adds a step's products. The indices are rotated.
  template <int kPixels>
  __device__ __forceinline__ void add(int step, const unsigned (&indices)[kPixels], Sums (&sums)[kPixels][2]) const {
    const unsigned base = step % 2 * 128 + half * 16;
    const auto line = [&](unsigned at) { return *reinterpret_cast<const uint4*>(lines + at); };
#pragma unroll
    for (int term = 0; term < kStepTerms; term += 2) {
      const unsigned columns[2] = {base + (turn + term) % 4 * 32, base + (turn + term + 1) % 4 * 32};
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        const unsigned a = __byte_perm(indices[p], columns[0], 0x5504 + 16 * term);
        const unsigned b = __byte_perm(indices[p], columns[1], 0x5514 + 16 * term);
        sums[p][0].add(line(a), line(b));
        sums[p][1].add(line(a ^ 16), line(b ^ 16));
      }
    }
  }

  // Within the tile, of a pixel's `Sums` number `octet`.
  __device__ __forceinline__ int first_output(int octet) const { return (octet ^ half) * 8; }
};

}  // namespace amnn
