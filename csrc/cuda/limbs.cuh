// The exact sums of a table whose entries are wider than 16 bits. amnn/kernels/numbers/limbs.py makes the calls.
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kMostLimbs = 8;

// NHWC integers of one type, which add up to a layer's sums once each is moved up by its shift. An entry is worth
// `entry_unit`.
struct Limbs {
  int64_t addresses[kMostLimbs];
  int shifts[kMostLimbs];
  int count, dtype;
  float entry_unit;
};

int join_limbs(const Device& device, const Limbs& limbs, const Epilogue& epilogue);

}  // namespace amnn
