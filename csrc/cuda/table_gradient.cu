// The table gradient of any layer, in the fixed point of numerics.h.
//
// A block takes a span of pixels, 32 outputs and a few taps, and bins the outputs' gradients by activation index in
// shared memory: [tap][index][lane]. Each lane owns one output, so the atomics never conflict; that also covers
// grouped and depthwise layers, where lanes read different channels. Each lane's bins then join the table column of
// its weight.
//
// With a value for each pair, the same bins give the weight's gradient: their dot product with the weight's column.
//
// Shared atomics bound the speed, and for layers with few pixels the global atomics of the last step.
#include "table_gradient.cuh"

namespace amnn {
namespace {

constexpr int kBlock = 1024;
constexpr int kMinSpan = 2048, kMaxSpan = 16384;
constexpr int kEnoughBlocks = 512;
constexpr int kPlanesLikeSkipping = 16;  // with more, skipping_gradient.cu is faster where three taps share a test
constexpr int kNarrowTaps = 1;           // of a block on a card with little shared memory

struct Plan : Binning {
  int lanes;  // outputs side by side in a warp; with fewer than 32, the other lanes take other pixels
  int output_tiles, taps, tap_tiles;
  int64_t runs;
  int4* fixed;     // [pixel / 4][output]
  uint4* indices;  // [run][tap][channel]

  Plan(const Device& device, const Geometry& shape, const Table& table, Workspace& workspace) : Binning(table) {
    for (lanes = kWarp; lanes / 2 >= shape.outputs;) lanes /= 2;
    output_tiles = ceil_div(shape.outputs, lanes);
    taps = fits_wide_bins(device, rows) ? kWideTaps : kNarrowTaps;
    tap_tiles = int(ceil_div<int64_t>(shape.depth(), taps));
    const int64_t pixels = shape.out_pixels();
    int length = kMaxSpan;
    while (length > kMinSpan && int64_t(tap_tiles) * output_tiles * ceil_div<int64_t>(pixels, length) < kEnoughBlocks)
      length /= 2;
    lay_out(shape, length, workspace);
    runs = ceil_div<int64_t>(pixels, kRun);
    fixed = workspace.take<int4>(runs * (kRun / 4) * shape.outputs);
    indices = workspace.take<uint4>(runs * shape.taps() * shape.channels);
  }
};

struct Operands : GradientOperands {
  const float* values;  // [column][row]; with these, the weight's gradient is wanted
  float* parts;         // [span][lanes that share an output][output][tap][channel]
};

__global__ void fix_gradient(Geometry shape, Plan plan, Operands in) {
  await_earlier_kernels();
  const int64_t item = item_index(), run = item / shape.outputs, first = run * kRun;
  if (run >= plan.runs) return;
  const int output = int(item - run * shape.outputs);
  float values[kRun];
  load_floats(in.grad, in.dtype, first * shape.outputs + output, shape.outputs,
              int(lesser<int64_t>(kRun, shape.out_pixels() - first)), values);
  const double gain = fixed_point_gain(plan.norms[first / plan.span * shape.outputs + output]);
  const auto fix = [&](int i) { return __double2int_rn(values[i] * gain); };
#pragma unroll
  for (int i = 0; i < kRun; i += 4)
    plan.fixed[(first + i) / 4 * shape.outputs + output] = make_int4(fix(i), fix(i + 1), fix(i + 2), fix(i + 3));
}

template <int kTaps>
__global__ void __launch_bounds__(kBlock, 1) bin_gradient(Geometry shape, Plan plan, Operands in) {
  await_earlier_kernels();
  __shared__ int tap_offsets[kTaps], group_offsets[kWarp], shares[kTaps][kWarp], columns[kTaps][kWarp];
  const int tap_words = plan.rows * kBinStride, lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const unsigned tile = blockIdx.x / plan.tap_tiles, span = tile / plan.output_tiles;
  const int first_k = (blockIdx.x - tile * plan.tap_tiles) * kTaps,
            taps = int(lesser<int64_t>(kTaps, shape.depth() - first_k));
  const int output = (tile - span * plan.output_tiles) * plan.lanes + (lane & (plan.lanes - 1));

  // Warp t works out what concerns tap t, while the others clear the bins.
  if (warp < kTaps) {
    const int channels = shape.group_channels(), k = first_k + lesser(warp, taps - 1),
              o = lesser(output, shape.outputs - 1);
    const float scale = in.w_grids.data ? in.w_grids.at(o, k % channels).scale : 1.f;
    columns[warp][lane] = blockIdx.x % plan.copies * plan.columns + (in.w[o * shape.depth() + k] & (plan.columns - 1));
    shares[warp][lane] = column_share(plan.norms[int64_t(span) * shape.outputs + o], scale, *plan.bound);
    if (lane == 0) tap_offsets[warp] = k / channels * shape.channels + k % channels;
    if (warp == 0) group_offsets[lane] = o / shape.group_outputs() * channels;
  } else {
    for (int i = threadIdx.x - kTaps * kWarp; i < kTaps * tap_words / 4; i += kBlock - kTaps * kWarp)
      dynamic_shared<int4>()[i] = make_int4(0, 0, 0, 0);
  }
  __syncthreads();

  const int64_t first_run = int64_t(span) * (plan.span / kRun);
  const int runs = output < shape.outputs ? int(lesser<int64_t>(plan.span / kRun, plan.runs - first_run)) : 0;
  const int lane_bits = __ffs(plan.lanes) - 1;
  int offsets[kTaps];
#pragma unroll
  for (int t = 0; t < kTaps; ++t) offsets[t] = tap_offsets[t] + group_offsets[lane];
  for (int run = threadIdx.x >> lane_bits; run < runs; run += kBlock >> lane_bits) {
    const int4* run_grads = plan.fixed + (first_run + run) * (kRun / 4) * shape.outputs + output;
    const uint4* run_indices = plan.indices + (first_run + run) * (shape.taps() * shape.channels);
    int4 grads[kRun / 4];
    uint4 indices[kTaps];
#pragma unroll
    for (int i = 0; i < kRun / 4; ++i) grads[i] = __ldg(run_grads + i * shape.outputs);
#pragma unroll
    for (int t = 0; t < kTaps; ++t) indices[t] = __ldg(run_indices + offsets[t]);
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      if (t >= taps) break;
      const unsigned words[kRun / 4] = {indices[t].x, indices[t].y, indices[t].z, indices[t].w};
#pragma unroll
      for (int i = 0; i < kRun / 4; ++i) {
        const int values[4] = {grads[i].x, grads[i].y, grads[i].z, grads[i].w};
#pragma unroll
        for (int p = 0; p < 4; ++p) {
          // One instruction picks byte p, scales it to a row of bins and adds this lane's place.
          const unsigned at = __dp4a(words[i], unsigned(kBinStride * sizeof(int)) << (8 * p),
                                     unsigned((t * tap_words + lane) * sizeof(int)));
          atomicAdd(reinterpret_cast<int*>(dynamic_shared<char>() + at), values[p]);
        }
      }
    }
  }
  __syncthreads();

  // Warp i now takes the bins of lane i, with its lanes over indices.
  for (int t = 0; in.values && t < taps; ++t) {
    const int* bins = dynamic_shared<int>() + t * tap_words + warp;
    const float* values = in.values + (columns[t][warp] & (plan.columns - 1)) * plan.rows;
    float sum = 0.f;
#pragma unroll 8
    for (int a = lane; a < plan.rows; a += kWarp) sum = __fmaf_rn(float(bins[a * kBinStride]), __ldg(values + a), sum);
    sum = warp_sum(sum);
    const int own = output + (warp & (plan.lanes - 1));
    if (lane != 0 || own >= shape.outputs) continue;
    const int64_t part = (int64_t(span) << (5 - lane_bits)) + (warp >> lane_bits);
    in.parts[(part * shape.outputs + own) * shape.depth() + first_k + t] =
        float(sum * (plan.norms[int64_t(span) * shape.outputs + own] / kFixedOne));
  }
  for (int t = 0; !in.values && t < taps; ++t) {
    const int* bins = dynamic_shared<int>() + t * tap_words + lane * kBinStride + warp;
    unsigned long long* totals = plan.totals + columns[t][warp] * plan.rows + lane;
    const int share = shares[t][warp];
    int values[kTableSide / kWarp];
#pragma unroll
    for (int i = 0; i < kTableSide / kWarp; ++i)
      values[i] = i * kWarp + lane < plan.rows ? bins[i * kWarp * kBinStride] : 0;
#pragma unroll
    for (int i = 0; i < kTableSide / kWarp; ++i)
      if (values[i])
        atomicAdd(totals + i * kWarp, static_cast<unsigned long long>(weighted_bin(values[i], share, plan.shift)));
  }
}

int bin(const Device& device, const Geometry& shape, const Plan& plan, const Operands& in) {
  AMNN_TRY(start_binning(device, shape, in, plan));
  AMNN_TRY(launch_items(device, fix_gradient, plan.runs * shape.outputs, shape, plan, in));
  AMNN_TRY(unfold_runs(device, shape, in.x, plan.rows, plan.indices));
  AMNN_TRY(launch_early(device, plan.taps == kWideTaps ? bin_gradient<kWideTaps> : bin_gradient<kNarrowTaps>,
                        plan.spans * plan.tap_tiles * plan.output_tiles, kBlock, bin_bytes(plan.taps, plan.rows), shape,
                        plan, in));
  return 0;
}

}  // namespace

// Enough for any of the ways, at either precision.
AMNN_EXPORT int64_t table_gradient_bytes(const Device& device, const Geometry& shape, const Table& table) {
  Workspace workspace{};
  Plan(device, shape, table, workspace);
  if (suits_skipping(device, shape))
    workspace.bytes = greater(workspace.bytes, skipping_gradient_bytes(device, shape, table));
  if (!has_few_planes(shape, table, kMostPlanes)) return workspace.bytes;
  return greater(workspace.bytes, greater(plane_gradient_bytes(device, shape, table, false),
                                          plane_gradient_bytes(device, shape, table, true)));
}

AMNN_EXPORT int table_gradient(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                               const Floats& grad, const Table& table, const Grid* x_grid, const Grids& w_grids,
                               bool coarse, char* memory, float* out) {
  const Operands in{{x, w, grad.data, grad.dtype, w_grids}, nullptr, nullptr};
  const bool can_skip = suits_skipping(device, shape);
  const int most_planes = can_skip && has_rows_of_taps(shape) ? kPlanesLikeSkipping : kMostPlanes;
  if (has_few_planes(shape, table, most_planes) && !w_grids.channel_stride)
    return plane_gradient(device, shape, in, table, x_grid, coarse, memory, out);
  if (can_skip) return skipping_gradient(device, shape, in, table, x_grid, memory, out);
  Workspace workspace{memory};
  const Plan plan(device, shape, table, workspace);
  AMNN_TRY(bin(device, shape, plan, in));
  return finish_binning(device, plan, table, x_grid, out);
}

AMNN_EXPORT int64_t pair_weight_gradient_parts(const Device& device, const Geometry& shape, const Table& table) {
  Workspace workspace{};
  const Plan plan(device, shape, table, workspace);
  return plan.spans * (kWarp / plan.lanes);
}

AMNN_EXPORT int pair_weight_gradient(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                                     const Floats& grad, const Table& table, const float* values, char* memory,
                                     float* parts) {
  Workspace workspace{memory};
  return bin(device, shape, Plan(device, shape, table, workspace),
             {{x, w, grad.data, grad.dtype, Grids{}}, values, parts});
}

}  // namespace amnn
