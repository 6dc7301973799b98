// Extremes of dense rows of floats, for the grids and moving ranges of ranges.h.
// Long rows take two passes, the first into one pair per block. Memory bounds the speed.
#include "ranges.cuh"

namespace amnn {
namespace {

constexpr int kShortRow = 32, kWarpRow = 4096;  // up to here one thread takes a row, or one warp

template <typename Sink>
__global__ void long_rows(Values values, int64_t length, Sink sink) {
  await_earlier_kernels();
  const int64_t begin = blockIdx.x * length;
  const Extremes e = block_extremes(values.data, values.dtype, begin, lesser(values.count, begin + length));
  if (threadIdx.x == 0) sink(blockIdx.x, e);
}

template <typename Sink>
__global__ void warp_rows(Values values, int64_t length, Sink sink) {
  await_earlier_kernels();
  const int64_t row = item_index() / kWarp, begin = row * length;
  if (begin >= values.count) return;
  const Extremes e = warp_extremes(values.data, values.dtype, begin, begin + length, threadIdx.x % kWarp, kWarp);
  if (threadIdx.x % kWarp == 0) sink(row, e);
}

template <typename Sink>
__global__ void short_rows(Values values, int64_t length, Sink sink) {
  await_earlier_kernels();
  const int64_t row = item_index();
  if (row * length >= values.count) return;
  Extremes e;
  for (int i = 0; i < length; ++i) {
    float value[1];
    load_floats(values.data, values.dtype, row * length + i, 1, 1, value);
    e.add(value[0]);
  }
  sink(row, e);
}

template <typename Sink>
int reduce_rows(const Device& device, Values values, int64_t rows, float* pairs, Sink sink) {
  if (const int64_t length = part_length(values.count); rows == 1 && length < values.count) {
    const int64_t blocks = ceil_div(values.count, length);
    AMNN_TRY(launch_early(device, long_rows<StorePair>, blocks, kThreads, 0, values, length, StorePair{pairs}));
    values = {pairs, 2 * blocks, kFloat32};
  }
  const int64_t length = values.count / rows;
  if (length <= kShortRow) return launch_items(device, short_rows<Sink>, rows, values, length, sink);
  if (length <= kWarpRow && rows > 1) return launch_items(device, warp_rows<Sink>, rows * kWarp, values, length, sink);
  return launch_early(device, long_rows<Sink>, rows, kThreads, 0, values, length, sink);
}

}  // namespace

int fit_grids(const Device& device, const Values& values, int64_t rows, float* pairs, const FitGrid& fit) {
  return reduce_rows(device, values, rows, pairs, fit);
}

int find_row_scales(const Device& device, const Values& values, int64_t rows, float* pairs, const StoreScale& store) {
  return reduce_rows(device, values, rows, pairs, store);
}

int move_range(const Device& device, const Values& values, float* pairs, const MoveRange& move) {
  return reduce_rows(device, values, 1, pairs, move);
}

}  // namespace amnn
