// The arithmetic of docs/numerics.md, shared by the CPU and CUDA kernels. Both are built without
// contraction into fused multiply-adds, so they round exactly as amnn/kernels/reference.py does.
#pragma once
#include "interface.h"

namespace amnn {

constexpr int kTableEntries = kTableSide * kTableSide;
constexpr int kInt32Depth = 32768;  // entries of 16 bits that an int32 can sum
constexpr int kNarrowDepth = 8192;  // up to here an int32 also holds the zero-point terms

// Added to every stored entry, to make it unsigned.
AMNN_INLINE int table_bias(const Table& table) { return table.low < 0 ? 32768 : 0; }

// With skip_zeros the row of 0.0 holds exact products, which the zero-point terms then cancel.
AMNN_INLINE uint16_t stored_entry(const Table& table, const Grid* x_grid, int a, int b) {
  int value = 0;
  if (a >= table.rows || b >= table.columns) return 0;
  if (table.skip_zeros && a == x_grid->zero) {
    value = (a + table.x_lowest) * (b + table.w_lowest);
  } else if (table.dtype == kInt32) {
    value = static_cast<const int*>(table.entries)[a * table.columns + b];
  } else {
    const float entry = rintf(static_cast<const float*>(table.entries)[a * table.columns + b]);
    value = int(lesser(greater(entry, float(table.low)), float(table.high)));  // NaN becomes `low`
  }
  return uint16_t(value + table_bias(table));
}

struct Quantized {
  float index, position;

  AMNN_INLINE bool clipped() const { return index != position; }
};

AMNN_INLINE Quantized quantize_value(float value, const Grid& grid, const CodeFormat& format) {
  const bool offset = format.scheme == kOffset;
  const float distance = value - (offset ? grid.offset : 0.f);
  // A GPU divides 0 on a slow path. A quarter of a step rounds to 0 as well.
  const float position = rintf((distance == 0.f ? 0.25f * grid.scale : distance) / grid.scale) +
                         (offset ? float(-format.lowest) : grid.zero);
  const float index = lesser(greater(position, 0.f), float(format.highest - format.lowest));
  return {index, position};
}

AMNN_INLINE float dequantize_index(int index, const Grid& grid, const float* levels) {
  return grid.scale * ((levels ? levels[index] : float(index)) - grid.zero) + grid.zero_value;
}

// The value of `depth` taps that share one weight grid. Int is wide enough for their centred sum.
template <typename Int>
struct Terms {
  float product, window, constant;
  Int zero, shift;

  Terms() = default;
  AMNN_INLINE Terms(const Table& table, const Grid& x, const Grid& w, Int depth, Int weight_indices,
                    const ColumnSums* columns) {
    const Int x_zero = int(x.zero) + table.x_lowest, weights = weight_indices - depth * int(w.zero);
    zero = int(w.zero) + table.w_lowest;
    shift = -x_zero * (weights + depth * zero);
    product = x.scale * w.scale;
    window = x.scale * w.zero_value;
    constant = w.scale * x.zero_value * float(weights) + float(depth) * x.zero_value * w.zero_value;
    if (!columns) return;
    // Under the table scheme the columns' lines take the place of the weights' codes.
    const int64_t fraction = columns->at_zero & (kColumnUnit - 1);
    const float levels = float(columns->levels - int64_t(kColumnUnit) * depth * int(w.zero)) / kColumnUnit;
    shift = Int((fraction - columns->at_zero) / kColumnUnit);
    constant = w.scale * x.zero_value * levels + float(depth) * x.zero_value * w.zero_value -
               product * (float(fraction) / kColumnUnit);
  }

  // `activations` is the sum of (index - zero) over the taps.
  AMNN_INLINE float value(Int sum, Int activations) const {
    return value(product, window, constant, zero, shift, sum, activations);
  }
  AMNN_INLINE static float value(float product, float window, float constant, Int zero, Int shift, Int sum,
                                 Int activations) {
    return product * float(sum - zero * activations + shift) + window * float(activations) + constant;
  }
};

AMNN_INLINE const ColumnSums* column_sums_at(const Epilogue& epilogue, int output, int grid = 0, int grids = 1) {
  return epilogue.column_sums ? epilogue.column_sums + int64_t(output) * grids + grid : nullptr;
}

AMNN_INLINE float output_bias(const Epilogue& epilogue, int output) {
  return (epilogue.bias ? epilogue.bias[output] : 0.f) + (epilogue.check ? *epilogue.check * 0.f : 0.f);
}

// The table gradient is summed in integers, so its order does not matter. Over a span of pixels, each
// output's gradient is scaled to an L1 norm of kFixedOne: no int32 bin can overflow. A bin is then weighted
// by its column's share of `bound`, the largest norm times weight scale, and joins an int64 total.
constexpr int kFixedBits = 30;
constexpr double kFixedOne = 1 << kFixedBits;

AMNN_INLINE double fixed_point_gain(double norm) { return norm > 0 ? kFixedOne / norm : 0; }

AMNN_INLINE int column_share(double norm, float scale, double bound) {
  return bound > 0 && bound < INFINITY ? int(rint(norm * scale / bound * kFixedOne)) : 0;
}

// The bits to drop so that this many weighted columns fit an int64.
AMNN_INLINE int total_shift(int64_t columns) {
  int shift = 1;
  while ((int64_t(1) << (shift + 1)) < columns) ++shift;
  return shift;
}

AMNN_INLINE int64_t weighted_bin(int bin, int share, int shift) {
  return (int64_t(bin) * share + (int64_t(1) << (shift - 1))) >> shift;
}

// A bound of infinity stands for any non-finite gradient or scale.
AMNN_INLINE float gradient_entry(int64_t total, double bound, int shift, const Table& table, const Grid* x_grid,
                                 int a) {
  if (!(bound < INFINITY)) return NAN;
  if (table.skip_zeros && a == x_grid->zero) return 0.f;
  return float(double(total) * (bound * double(int64_t(1) << shift) / (kFixedOne * kFixedOne)) *
               (x_grid ? x_grid->scale : 1.f));
}

AMNN_INLINE double column_bound(double norm, const Grids& w_grids, int output, int channels) {
  double bound = 0;
  for (int c = 0; c < (w_grids.channel_stride ? channels : 1); ++c) {
    const double size = norm * fabsf(w_grids.data ? w_grids.at(output, c).scale : 1.f);
    bound = size < INFINITY ? greater(bound, size) : double(INFINITY);
  }
  return bound;
}

}  // namespace amnn
