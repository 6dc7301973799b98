// The first and the last step of a table gradient in the fixed point of numerics.h: the norms of the outputs'
// gradients, and the floats that the totals stand for. Memory bounds both.
#include "table_gradient.cuh"

namespace amnn {
namespace {

// A block takes one chunk of 32 outputs. All blocks together clear the totals.
__global__ void sum_chunk_norms(Geometry shape, Binning binning, GradientOperands in) {
  constexpr int kSlices = kThreads / kWarp, kSlicePixels = Binning::kChunkPixels / kSlices;
  __shared__ double slices[kSlices][kWarp];
  await_earlier_kernels();
  for (int64_t i = item_index(); i <= binning.total_count(); i += int64_t(gridDim.x) * kThreads) binning.totals[i] = 0;
  const int tiles = ceil_div(shape.outputs, kWarp), lane = threadIdx.x % kWarp, slice = threadIdx.x / kWarp;
  const int output = blockIdx.x % tiles * kWarp + lane;
  const unsigned chunk = blockIdx.x / tiles;
  const int64_t span_start = int64_t(chunk / binning.span_chunks) * binning.span;
  const int64_t first = span_start + chunk % binning.span_chunks * Binning::kChunkPixels + slice * kSlicePixels;
  const int64_t end = lesser(span_start + binning.span, shape.out_pixels());
  const int count = output < shape.outputs ? int(lesser<int64_t>(kSlicePixels, end - first)) : 0;
  float values[kSlicePixels];
  load_floats(in.grad, in.dtype, first * shape.outputs + output, shape.outputs, count, values);
  double sum = 0;
#pragma unroll
  for (int i = 0; i < kSlicePixels; ++i) sum += fabsf(values[i]);
  slices[slice][lane] = sum;
  __syncthreads();
  if (slice != 0 || output >= shape.outputs) return;
  for (int i = 1; i < kSlices; ++i) sum += slices[i][lane];
  binning.chunk_norms[int64_t(chunk) * shape.outputs + output] = sum;
}

// A warp takes one output of one span.
__global__ void sum_span_norms(Geometry shape, Binning binning, GradientOperands in) {
  await_earlier_kernels();
  const int64_t item = item_index() / kWarp, span = item / shape.outputs;
  if (span >= binning.spans) return;
  const int output = int(item % shape.outputs), lane = threadIdx.x % kWarp;
  double norm = 0;
  for (int chunk = lane; chunk < binning.span_chunks; chunk += kWarp)
    norm += binning.chunk_norms[(span * binning.span_chunks + chunk) * shape.outputs + output];
  norm = warp_sum(norm);
  if (lane != 0) return;
  binning.norms[item] = norm;
  if (binning.sums) binning.sums[item] = 0;
  // Non-negative doubles are ordered like their bits.
  const double bound = column_bound(norm, in.w_grids, output, shape.group_channels());
  atomicMax(reinterpret_cast<long long*>(binning.bound), __double_as_longlong(bound));
}

__global__ void to_float(Binning binning, Table table, const Grid* x_grid, float* out) {
  await_earlier_kernels();
  const int item = int(item_index()), entries = binning.rows * binning.columns;
  if (item >= entries) return;
  const int row = item % binning.rows ^ (binning.skipped ? *binning.skipped : 0);
  unsigned long long total = 0;
  for (int copy = 0; copy < binning.copies; ++copy) total += binning.totals[copy * entries + item];
  out[row * binning.columns + item / binning.rows] =
      gradient_entry(int64_t(total), *binning.bound, binning.shift, table, x_grid, row);
}

}  // namespace

int start_binning(const Device& device, const Geometry& shape, const GradientOperands& in, const Binning& binning) {
  const int64_t blocks = binning.spans * binning.span_chunks * ceil_div(shape.outputs, kWarp);
  AMNN_TRY(launch_early(device, sum_chunk_norms, blocks, kThreads, 0, shape, binning, in));
  return launch_items(device, sum_span_norms, binning.spans * shape.outputs * kWarp, shape, binning, in);
}

int finish_binning(const Device& device, const Binning& binning, const Table& table, const Grid* x_grid, float* out) {
  return launch_items(device, to_float, binning.rows * binning.columns, binning, table, x_grid, out);
}

}  // namespace amnn
