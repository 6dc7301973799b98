// What block_sums.cu takes besides the product. amnn/kernels/numbers/block_sums.py makes the call.
#pragma once
#include "../wide.h"
#include "limbs.cuh"

namespace amnn {

// A table's factors, as `Packs` of lookups.cuh takes them.
struct BlockFactors {
  const uint32_t* planes;
  int widths[kMostLimbs];
  int levels, is_by_level;
};

}  // namespace amnn
