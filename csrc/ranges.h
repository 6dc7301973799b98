// What is made of a row's extremes: its quantization grid, its scale, or the next state of a moving range.
#pragma once
#include <cfloat>

#include "blocks.h"
#include "columns.h"

namespace amnn {

constexpr int kMaxParts = 1024;  // of a reduction that takes two steps

// Dense floats, which are split into equal rows.
struct Values {
  const void* data;
  int64_t count;
  int dtype;
};

// `poison` stays 0 while all values are finite, and is NaN otherwise.
struct Extremes {
  float low = INFINITY, high = -INFINITY, poison = 0.f;

  AMNN_INLINE void add(float value) { low = fminf(low, value), high = fmaxf(high, value), poison += value * 0.f; }
};

// A learned range is multiplied by this. It is close to exp(stretch), and rounds alike on every device.
AMNN_INLINE float gain_of(float stretch) { return stretch >= 0.f ? 1.f + stretch : 1.f / (1.f - stretch); }

// From the gradient of the gain's logarithm to that of the stretch.
AMNN_INLINE float stretch_share(float stretch) { return 1.f / (1.f + fabsf(stretch)); }

struct FitGrid {
  Grid* grids;
  CodeFormat format;
  const float* stretch;  // null, or one value for every `stretch_rows` rows
  int64_t stretch_rows;
  const Columns* columns;  // under the table scheme
  Stairs stairs;
  bool has_blocks;  // whose scales take the place of the grid's

  AMNN_INLINE void operator()(int64_t row, Extremes e) const {
    if (stretch) {
      const float gain = gain_of(stretch[row / stretch_rows]);
      e.low *= gain, e.high *= gain, e.poison += gain * 0.f;
    }
    float low = e.poison == 0.f ? e.low : 0.f, high = e.poison == 0.f ? e.high : 0.f;
    if (format.scheme == kTable) {
      grids[row] = column_grid(*columns, format, fmaxf(-low, high), e.poison);
      return;
    }
    if (format.scheme == kThresholds) {
      grids[row] = stairs.grid(has_blocks ? 0.f : fmaxf(-low, high), e.poison);
      return;
    }
    const float lowest = float(format.lowest), levels = float(format.highest - format.lowest);
    if (format.scheme != kOffset || low == high) low = fminf(low, 0.f), high = fmaxf(high, 0.f);
    float scale = format.scheme == kSymmetric ? fmaxf(-low, high) / float(format.highest) : (high - low) / levels;
    if (scale == 0.f) scale = 1.f;
    const float base = low - scale * lowest;
    float zero = -lowest;
    if (format.scheme == kAffine) zero = -rintf(low / scale);
    if (format.scheme == kOffset) zero = rintf(-base / scale) - lowest;
    zero = lesser(greater(zero, 0.f), levels);
    const float zero_value = scale * (zero + lowest), offset = format.scheme == kOffset ? base : -zero_value;
    grids[row] = {scale, zero, offset, zero_value + offset + e.poison};
  }
};

// That of a row under token ranges.
struct StoreScale {
  float* scales;

  AMNN_INLINE void operator()(int64_t row, const Extremes& e) const {
    scales[row] = fmaxf(fmaxf(-e.low, e.high), FLT_MIN) + e.poison;
  }
};

// Moves the range and, if `fit` has grids, fits one to the result.
struct MoveRange {
  Motion motion;
  FitGrid fit;

  AMNN_INLINE void operator()(int64_t, const Extremes& e) const {
    const Motion& m = motion;
    const float batch[2] = {m.holds_zero ? fminf(e.low, 0.f) : e.low, m.holds_zero ? fmaxf(e.high, 0.f) : e.high};
    const bool started = m.bounds[0] <= m.bounds[1];
    const float target[2] = {batch[0] * m.shrink[0], batch[1] * m.shrink[1]};
    Extremes moved;
    for (int i = 0; i < 2; ++i) {
      if (e.poison == 0.f) m.bounds[i] = started ? m.bounds[i] + m.momentum * (target[i] - m.bounds[i]) : target[i];
      m.seen[i] = m.bounds[i], m.seen[2 + i] = batch[i] + e.poison;
      moved.add(m.bounds[i]);
    }
    if (fit.grids) fit(0, moved);
  }
};

}  // namespace amnn
