// Block scales, as in the OCP's MX formats. amnn/kernels/numbers/stairs.py specifies them.
#pragma once
#include "stairs.h"

namespace amnn {

// A power of two for each run of `size` channels, as [padded pixel][group][block]. Other operands have no scales.
struct Blocks {
  float* scales;
  int size, groups, group_channels;

  AMNN_INLINE int per_group() const { return ceil_div(group_channels, size); }
  AMNN_INLINE int per_pixel() const { return groups * per_group(); }
  AMNN_INLINE int first_channel(int block) const {
    return block / per_group() * group_channels + block % per_group() * size;
  }
  AMNN_INLINE int channels_of(int block) const { return lesser(size, group_channels - block % per_group() * size); }
  AMNN_INLINE float at(int64_t padded_pixel, int channel) const {
    return scales[padded_pixel * per_pixel() + channel / group_channels * per_group() +
                  channel % group_channels / size];
  }
};

// Returns the power of two that puts a block's largest magnitude into the format's top octave.
AMNN_INLINE float block_scale(float peak, const Stairs& stairs) {
  constexpr int kBias = 127, kFractionBits = 23;
  const int exponent = (in_total_order(peak) >> kFractionBits) - (in_total_order(stairs.full_scale()) >> kFractionBits);
  const int biased = lesser(greater(exponent, -kBias), kBias) + kBias;
  const int pattern = biased ? biased << kFractionBits : 1 << (kFractionBits - 1);  // the least scale is subnormal
  float scale;
  memcpy(&scale, &pattern, sizeof(scale));
  return scale;
}

}  // namespace amnn
