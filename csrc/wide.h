// Sums of table entries that are wider than 16 bits, or that have block scales. amnn/kernels/numbers/sums.py specifies
// them, with their order.
//
// Indices are padded NHWC and OHWI, the table is [row][column], and block scales are [pixel or output and tap][group]
// [block]. The sums are NHWC.
#pragma once
#include "interface.h"

namespace amnn {

// `active` is null, or has a byte for each activation. `block` is 0 without block scales.
struct WideProduct {
  Geometry shape;
  const uint8_t *x, *w, *active;
  const void* table;
  const float *x_blocks, *w_blocks;
  void* out;
  int dtype, rows, columns, block;
};

AMNN_INLINE int block_count(const WideProduct& product) {
  return ceil_div(product.shape.group_channels(), product.block);
}

// Computes one sum, with a lookup for each product. `Part` is the table's type.
template <typename Part>
AMNN_INLINE void wide_sum(const WideProduct& product, int64_t pixel, int output) {
  const Geometry& shape = product.shape;
  const Part* table = static_cast<const Part*>(product.table);
  const int channels = shape.group_channels();
  const int group = output / shape.group_outputs();
  const int64_t corner = shape.corner(pixel);
  // Adds some channels of one tap to `part`.
  const auto add = [&](Part part, int tap, int first, int end) {
    const int64_t x_at = (corner + shape.tap_offset(tap)) * shape.channels + group * channels;
    const uint8_t* weights = product.w + (int64_t(output) * shape.taps() + tap) * channels;
    for (int channel = first; channel < end; ++channel)
      if (!product.active || product.active[x_at + channel])
        part += table[product.x[x_at + channel] * product.columns + weights[channel]];
    return part;
  };

  if (!product.block) {
    // Integers come out the same in any order, and so do floats if there is only one tap.
    const int run = product.dtype == kFloat32 && shape.taps() > 1 ? 1 : channels;
    Part total = 0;
    for (int first = 0; first < channels; first += run)
      for (int tap = 0; tap < shape.taps(); ++tap) total = add(total, tap, first, first + run);
    static_cast<Part*>(product.out)[pixel * shape.outputs + output] = total;
    return;
  }
  const int blocks = block_count(product);
  float total = 0;
  for (int block = 0; block < blocks; ++block)
    for (int tap = 0; tap < shape.taps(); ++tap) {
      const Part part = add(0, tap, block * product.block, lesser((block + 1) * product.block, channels));
      const float x_scale =
          product.x_blocks[((corner + shape.tap_offset(tap)) * shape.groups + group) * blocks + block];
      const float w_scale = product.w_blocks[(int64_t(output) * shape.taps() + tap) * blocks + block];
      total += float(part) * (x_scale * w_scale);
    }
  static_cast<float*>(product.out)[pixel * shape.outputs + output] = total;
}

AMNN_EXPORT int wide_sums(const Device& device, const WideProduct& product);

}  // namespace amnn
