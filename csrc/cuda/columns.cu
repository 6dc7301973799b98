// The `table` scheme of columns.h on the GPU. All of these kernels are small, so their latency bounds the speed.
#include "launch.cuh"

namespace amnn {
namespace {

// A warp takes a column. Those past the table's last one clear their entries, since any byte may index them.
__global__ void fit_lines(Table table, const Grid* x_grid, const float* shares, Columns* out) {
  await_earlier_kernels();
  const int column = int(item_index() / kWarp), lane = threadIdx.x % kWarp;
  if (column >= table.columns) {
    if (lane == 0) out->levels[column] = out->noise[column] = 0.f, out->at_zero[column] = 0;
    return;
  }
  const int first = column_entry(table, 0, column);
  ColumnMoments m;
#pragma unroll
  for (int i = 0; i < kTableSide / kWarp; ++i)
    if (const int a = i * kWarp + lane; a < table.rows)
      m.add(count_of(shares[a]), a, column_entry(table, a, column) - first);
  m = {warp_sum(m.one), warp_sum(m.a), warp_sum(m.aa), warp_sum(m.t), warp_sum(m.ta), warp_sum(m.tt)};
  if (lane == 0) store_fit(m, table, column, x_grid->zero, *out);
  for (int a = column + lane * table.columns; a < table.rows; a += kWarp * table.columns)
    out->levers[a] = lever_of(m, shares[a], a, x_grid->zero);
}

// Eight lanes share an interval of the span, and the table's columns among them.
constexpr int kChoiceLanes = 8;

struct Candidate {
  float error, level;
  int column;
};

__global__ void choose_columns(int columns, Columns* out) {
  await_earlier_kernels();
  __shared__ float levels[kTableSide], noise[kTableSide], limit;
  __shared__ Span span;
  static_assert(kThreads == kTableSide);
  const float level = levels[threadIdx.x] = out->levels[threadIdx.x],
              own = noise[threadIdx.x] = out->noise[threadIdx.x];
  const double total = block_sum(double(own));
  if (threadIdx.x == 0) limit = noise_limit(total, columns);
  __syncthreads();
  const bool usable = int(threadIdx.x) < columns && own <= limit;
  const float low = block_reduce(usable ? level : INFINITY, [](float a, float b) { return fminf(a, b); });
  const float high = block_reduce(usable ? level : -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  if (threadIdx.x == 0) span = span_between(low, high);
  __syncthreads();

  const int choice = int(item_index()) / kChoiceLanes, choices = choice_count(columns);
  const float wanted = span.wanted_level(choice, choices);
  Candidate best{INFINITY, INFINITY, 0};
  const auto consider = [&](const Candidate& other) {
    const bool same = other.error == best.error && other.level == best.level;
    if (same ? other.column < best.column : is_better(other.error, other.level, best.error, best.level)) best = other;
  };
  for (int column = threadIdx.x % kChoiceLanes; column < columns; column += kChoiceLanes)
    consider({column_error(levels[column], noise[column], wanted), levels[column], column});
  for (int distance = kChoiceLanes / 2; distance > 0; distance /= 2)
    consider({__shfl_xor_sync(kAllLanes, best.error, distance), __shfl_xor_sync(kAllLanes, best.level, distance),
              __shfl_xor_sync(kAllLanes, best.column, distance)});
  if (choice < choices && threadIdx.x % kChoiceLanes == 0) out->choices[choice] = uint8_t(best.column);
  if (item_index() == 0) out->centre = span.centre, out->half = span.half;
}

// A block takes the weights of one output that share a grid.
__global__ void sum_chosen(int64_t depth, int grids, const uint8_t* w, const Columns* columns, ColumnSums* out) {
  await_earlier_kernels();
  const uint8_t* indices = w + blockIdx.x / grids * depth;
  ColumnSums sums{};
#pragma unroll 4
  for (int64_t k = blockIdx.x % grids + int64_t(threadIdx.x) * grids; k < depth; k += int64_t(blockDim.x) * grids)
    add_column(sums, *columns, indices[k]);
  sums = {block_sum(sums.at_zero), block_sum(sums.levels)};
  if (threadIdx.x == 0) out[blockIdx.x] = sums;
}

// A warp takes a column.
__global__ void centre_columns(int rows, int width, const Columns* columns, float* grad) {
  await_earlier_kernels();
  const int column = int(item_index() / kWarp), lane = threadIdx.x % kWarp;
  if (column >= width) return;
  double total = 0;
  for (int a = lane; a < rows; a += kWarp) total += grad[a * width + column];
  total = warp_sum(total);
  for (int a = lane; a < rows; a += kWarp) grad[a * width + column] -= float(total) * columns->levers[a];
}

}  // namespace

int fit_columns(const Device& device, const Table& table, const Grid* x_grid, const float* shares, Columns* out) {
  AMNN_TRY(launch_items(device, fit_lines, kTableSide * kWarp, table, x_grid, shares, out));
  return launch_items(device, choose_columns, choice_count(table.columns) * kChoiceLanes, table.columns, out);
}

int sum_columns(const Device& device, const Geometry& shape, bool per_kernel, const Coded& w, ColumnSums* out) {
  const int grids = per_kernel ? shape.group_channels() : 1;
  return launch_early(device, sum_chosen, int64_t(shape.outputs) * grids,
                      shape.depth() / grids > kThreads ? kThreads : kWarp, 0, shape.depth(), grids, w.indices,
                      w.columns, out);
}

int centre_gradient(const Device& device, const Table& table, const Columns* columns, float* grad) {
  return launch_items(device, centre_columns, table.columns * kWarp, table.rows, table.columns, columns, grad);
}

}  // namespace amnn
