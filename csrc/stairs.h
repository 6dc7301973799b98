// Rounding to a number format, by a binary search among its thresholds. amnn/kernels/numbers/stairs.py specifies it.
#pragma once
#include <cstring>

#include "numerics.h"

namespace amnn {

// An integer that is in the order of the floats, in which -0.0 comes before 0.0.
AMNN_INLINE int in_total_order(float value) {
  int pattern;
  memcpy(&pattern, &value, sizeof(pattern));
  return pattern ^ (pattern >> 31 & 0x7fffffff);
}

// The rows of `Stairs` in stairs.py, each of `count` values, which is a power of two. Integer operands have no rows.
struct Stairs {
  const float* rows;
  int count;

  AMNN_INLINE const float* levels() const { return rows; }
  AMNN_INLINE float code(int step) const { return rows[count + step]; }
  AMNN_INLINE float threshold(int step) const { return rows[3 * count + step]; }
  AMNN_INLINE bool clips(float position) const {
    return (position < rows[4 * count]) | (position > rows[4 * count + 1]);
  }
  AMNN_INLINE float full_scale() const { return rows[4 * count + 2]; }

  // One round of the search, which finds the bit `half` of a position's step.
  AMNN_INLINE int narrowed(int step, int half, int key) const {
    return step + (half & -int(key > in_total_order(threshold(step + half - 1))));
  }

  AMNN_INLINE Grid grid(float reach, float poison) const {
    const float scale = reach / full_scale();
    return {poison == 0.f && scale > 0.f && full_scale() > 0.f ? scale : 1.f, 0.f, 0.f, poison};
  }

  AMNN_INLINE static float position_of(float value, const Grid& grid) {
    const float quotient = (value == 0.f ? grid.scale : value) / grid.scale;  // a GPU divides 0 on a slow path
    return value == 0.f ? value : quotient;
  }

  AMNN_INLINE Quantized quantized(float value, const Grid& grid) const {
    const float position = position_of(value, grid);
    int step = 0;
    for (int half = count / 2; half; half /= 2) step = narrowed(step, half, in_total_order(position));
    return {code(step), clips(position) ? -1.f : code(step)};
  }
};

}  // namespace amnn
