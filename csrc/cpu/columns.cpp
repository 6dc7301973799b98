// The `table` scheme of columns.h on the CPU. The search for each interval's best column bounds the speed.
#include <numeric>

#include "vectors.h"

namespace amnn {

int fit_columns(const Device&, const Table& table, const Grid* x_grid, const float* shares, Columns* out) {
  *out = Columns{};
  ColumnMoments moments;
  std::vector<int64_t> counts(table.rows);
  for (int a = 0; a < table.rows; ++a) counts[a] = count_of(shares[a]);
  for (int column = 0; column < table.columns; ++column) {
    const int first = column_entry(table, 0, column);
    moments = ColumnMoments{};
    for (int a = 0; a < table.rows; ++a) moments.add(counts[a], a, column_entry(table, a, column) - first);
    store_fit(moments, table, column, x_grid->zero, *out);
  }
  for (int a = 0; a < table.rows; ++a) out->levers[a] = lever_of(moments, shares[a], a, x_grid->zero);

  const float limit = noise_limit(std::accumulate(out->noise, out->noise + table.columns, 0.0), table.columns);
  Extremes usable;
  for (int column = 0; column < table.columns; ++column)
    if (out->noise[column] <= limit) usable.add(out->levels[column]);
  const Span span = span_between(usable.low, usable.high);
  const int choices = choice_count(table.columns);
  std::vector<float> wanted(choices), errors(choices, INFINITY), levels(choices, INFINITY);
  std::vector<int> best(choices);
  for (int i = 0; i < choices; ++i) wanted[i] = span.wanted_level(i, choices);
  for (int column = 0; column < table.columns; ++column) {
    const float level = out->levels[column], noise = out->noise[column];
#pragma omp simd
    for (int i = 0; i < choices; ++i) {
      const float error = column_error(level, noise, wanted[i]), best_error = errors[i], best_level = levels[i];
      const int best_column = best[i];
      const bool better = is_better(error, level, best_error, best_level);
      errors[i] = better ? error : best_error, levels[i] = better ? level : best_level;
      best[i] = better ? column : best_column;
    }
  }
  for (int i = 0; i < choices; ++i) out->choices[i] = uint8_t(best[i]);
  out->centre = span.centre, out->half = span.half;
  return 0;
}

int sum_columns(const Device& device, const Geometry& shape, bool per_kernel, const Coded& w, ColumnSums* out) {
  const int grids = per_kernel ? shape.group_channels() : 1;
#pragma omp parallel for num_threads(device.threads) if (shape.outputs * shape.depth() > kParallelValues)
  for (int64_t row = 0; row < int64_t(shape.outputs) * grids; ++row) {
    const uint8_t* indices = w.indices + row / grids * shape.depth();
    ColumnSums sums{};
    for (int64_t k = row % grids; k < shape.depth(); k += grids) add_column(sums, *w.columns, indices[k]);
    out[row] = sums;
  }
  return 0;
}

int centre_gradient(const Device&, const Table& table, const Columns* columns, float* grad) {
  std::vector<double> totals(table.columns);
  for (int a = 0; a < table.rows; ++a)
    for (int b = 0; b < table.columns; ++b) totals[b] += grad[a * table.columns + b];
  for (int a = 0; a < table.rows; ++a)
    for (int b = 0; b < table.columns; ++b) grad[a * table.columns + b] -= float(totals[b]) * columns->levers[a];
  return 0;
}

}  // namespace amnn
