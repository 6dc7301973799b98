// What amnn/kernels/pairs.py passes to pair_gradient.cu.
#pragma once
#include "launch.cuh"

namespace amnn {

// The part of the padded input that gets a gradient, and the zero-padded gradient [output][image][height][width].
struct Region {
  int top, left, height, width;
  int grad_top, grad_left, grad_height, grad_width;
};

struct PairOperands {
  const uint8_t* x;
  const uint32_t* w;  // [group][quad][tap][output], four channels a word
  const float* grad;
  const uint16_t* slopes;
  const float2* coefficients;  // [output], or with per-kernel scales [output][channel, padded to 4]
  float* out;
};

}  // namespace amnn
