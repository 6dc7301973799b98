// Extremes of dense rows of float32, for the grids and moving ranges of ranges.h. Memory bounds the speed.
#include "vectors.h"

namespace amnn {
namespace {

Extremes extremes_of(const float* values, int64_t count, int threads) {
  float low = INFINITY, high = -INFINITY, poison = 0.f;
#pragma omp parallel for simd num_threads(threads) if (parallel : threads > 1 && count > kParallelValues) \
    reduction(min : low) reduction(max : high) reduction(+ : poison)
  for (int64_t i = 0; i < count; ++i)
    low = lesser(values[i], low), high = greater(values[i], high), poison += values[i] * 0.f;
  return {low, high, poison};
}

template <typename Sink>
int reduce_rows(const Device& device, const Values& values, int64_t rows, const Sink& sink) {
  const int64_t length = values.count / rows;
  const float* data = static_cast<const float*>(values.data);
#pragma omp parallel for num_threads(device.threads) if (rows > 1 && values.count > kParallelValues)
  for (int64_t row = 0; row < rows; ++row) {
    Extremes e;
    if (length > kLineWords)
      e = extremes_of(data + row * length, length, rows > 1 ? 1 : device.threads);
    else
      for (int64_t i = 0; i < length; ++i) e.add(data[row * length + i]);
    sink(row, e);
  }
  return 0;
}

}  // namespace

int fit_grids(const Device& device, const Values& values, int64_t rows, float*, const FitGrid& fit) {
  return reduce_rows(device, values, rows, fit);
}

int find_row_scales(const Device& device, const Values& values, int64_t rows, float*, const StoreScale& store) {
  return reduce_rows(device, values, rows, store);
}

int move_range(const Device& device, const Values& values, float*, const MoveRange& move) {
  move(0, extremes_of(static_cast<const float*>(values.data), values.count, device.threads));
  return 0;
}

}  // namespace amnn
