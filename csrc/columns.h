// The `table` scheme of docs/numerics.md: each column is fitted as a line in the activation, and a weight takes the
// column with the least expected error.
//
// ColumnMoments are summed in integers, from entries less the column's first one. So a column's fit is the same on
// every device, wherever the column stands and whatever constant it holds.
#pragma once
#include "numerics.h"

namespace amnn {

constexpr int kChoicesPerColumn = 16, kFewestChoices = 480;
constexpr float kTotalCount = 65536.f;  // what shares of activations are scaled to
constexpr float kSmallestScale = 1e-30f;
constexpr float kPastTheEnd = 1.000001f;  // the largest weight is not clipped, however its position was rounded

// The span of the levels is cut into this many intervals, and each has its column.
AMNN_INLINE int choice_count(int columns) { return greater(kChoicesPerColumn * (columns - 1), kFewestChoices); }

// Every index counts at least once.
AMNN_INLINE int64_t count_of(float share) { return int64_t(rintf(lesser(greater(share, 0.f), 1.f) * kTotalCount)) + 1; }

// Weighted sums over one column, of the index `a` and the entry `t`.
struct ColumnMoments {
  int64_t one = 0, a = 0, aa = 0, t = 0, ta = 0, tt = 0;

  AMNN_INLINE void add(int64_t count, int index, int64_t entry) {
    one += count, a += count * index, aa += count * index * index;
    t += count * entry, ta += count * entry * index, tt += count * entry * entry;
  }
  AMNN_INLINE double mean(int64_t sum) const { return double(sum) / double(one); }
  AMNN_INLINE double spread() const { return mean(aa) - mean(a) * mean(a); }
};

AMNN_INLINE int column_entry(const Table& table, int a, int column) {
  return stored_entry(table, nullptr, a, column) - table_bias(table);
}

// `zero` is the index of the activation 0.0.
AMNN_INLINE void store_fit(const ColumnMoments& m, const Table& table, int column, float zero, Columns& out) {
  const double slope = (m.mean(m.ta) - m.mean(m.t) * m.mean(m.a)) / m.spread();
  const double level = rint(slope * kColumnUnit) / kColumnUnit;
  out.levels[column] = float(level - table.w_lowest);
  out.noise[column] = float(greater((m.mean(m.tt) - m.mean(m.t) * m.mean(m.t)) / m.spread() - slope * slope, 0.0));
  out.at_zero[column] = int(rint((m.mean(m.t) + level * (zero - m.mean(m.a))) * kColumnUnit)) +
                        kColumnUnit * column_entry(table, 0, column);
}

// How much the entry in row `a` moves its column's `at_zero`.
AMNN_INLINE float lever_of(const ColumnMoments& m, float share, int a, float zero) {
  return float(m.mean(count_of(share)) * (1 + (zero - m.mean(m.a)) * (a - m.mean(m.a)) / m.spread()));
}

// A column with far more noise than the others cannot be an end of the span.
AMNN_INLINE float noise_limit(double total, int columns) { return float(8 * total / columns + 0.25); }

// The levels that a grid's weights are spread over.
struct Span {
  float centre, half;

  AMNN_INLINE float wanted_level(int choice, int choices) const {
    return centre + half * (float(2 * choice + 1) / float(choices) - 1.f);
  }
};

AMNN_INLINE Span span_between(float low, float high) { return {(low + high) / 2, (high - low) / 2}; }

AMNN_INLINE float column_error(float level, float noise, float wanted) {
  return (level - wanted) * (level - wanted) + noise;
}

// Of two equally good columns the lower level wins, so their order does not matter.
AMNN_INLINE bool is_better(float error, float level, float best_error, float best_level) {
  return (error < best_error) | ((error == best_error) & (level < best_level));
}

// Spreads weights from -reach to reach over the span. If all levels are equal, the grid is marked as not finite.
AMNN_INLINE Grid column_grid(const Columns& columns, const CodeFormat& format, float reach, float poison) {
  if (!(columns.half > 0.f)) return {1.f, 0.f, 0.f, NAN};
  const float scale = fmaxf(reach / columns.half, kSmallestScale), zero = rintf(columns.centre);
  const float lowest = float(format.lowest), offset = -scale * (columns.centre + lowest);
  return {scale, zero, offset, scale * (zero + lowest) + offset + poison};
}

AMNN_INLINE Quantized choose_column(float value, const Grid& grid, const CodeFormat& format, const Columns& columns) {
  const float choices = float(choice_count(format.highest - format.lowest + 1));
  const float place = value / (grid.scale * columns.half);
  const float index = columns.choices[int(lesser(greater(floorf((place + 1.f) * (choices / 2)), 0.f), choices - 1))];
  return {index, fabsf(place) <= kPastTheEnd ? index : -1.f};
}

AMNN_INLINE void add_column(ColumnSums& sums, const Columns& columns, int index) {
  sums.at_zero += columns.at_zero[index], sums.levels += int(columns.levels[index] * kColumnUnit);
}

}  // namespace amnn
