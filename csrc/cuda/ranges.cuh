// The first of the two passes that find the extremes of one long row. A block of it writes one pair of extremes.
#pragma once
#include "launch.cuh"

namespace amnn {

struct StorePair {
  float* pairs;

  __device__ void operator()(int64_t row, const Extremes& e) const {
    pairs[2 * row] = e.low + e.poison, pairs[2 * row + 1] = e.high;
  }
};

// Returns how many of the row's values a block takes. That is all of them if one pass will do.
inline int64_t part_length(int64_t count) {
  constexpr int kBlockValues = 8192;  // the least work for a block
  if (count <= 2 * kBlockValues) return count;
  return ceil_div<int64_t>(count, kMaxParts * kBlockValues) * kBlockValues;
}

}  // namespace amnn
