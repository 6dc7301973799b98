// Prepares the operands of factored_conv.cu, in the layout of factored.cuh.
//
// A thread takes 16 weights, and looks up four planes at a time. Writing the features bounds the
// speed.
#include "factored.cuh"

namespace amnn {
namespace {

constexpr int kBlocksPerMultiprocessor = 4;  // more of them would only build their planes more often

// Of the plane `plane`, which is the one at `position` within its level.
__device__ int plane_value(const FactoredPlan& plan, const Lookups& in, bool weights, int plane, int position,
                           int index) {
  const Table& table = in.table;
  if (in.planes) {
    int width = 0;
#pragma unroll
    for (int level = 0; level < kLevels; ++level) width += plan.widths[level];
    return in.planes[((weights * packs_of(width) + plane / 4) * kTableSide + index) * 4 + plane % 4];
  }
  if (weights != (table.rows <= table.columns)) return index == position;
  const int entry =
      weights ? stored_entry(table, in.x_grid, position, index) : stored_entry(table, in.x_grid, index, position);
  if (plan.widths[kLevels - 2] == 0) return entry - table_bias(table) - table.low - 128;
  return (plane == position ? entry >> 8 : entry & 255) - 128;
}

// `out` is [pack][kTableSide]. A thread takes one pack of one of the operand's indices at a time.
__device__ void pack_planes(const FactoredPlan& plan, const Lookups& in, bool weights, uint32_t* out) {
  const int index_bits = __ffs(weights ? in.table.columns : in.table.rows) - 1;
  for (int item = threadIdx.x; item < plan.packs << index_bits; item += kThreads) {
    const int pack = item >> index_bits, index = item - (pack << index_bits);
    int level = 0, before = 0, in_level = pack;
    for (; in_level >= packs_of(plan.widths[level]); ++level) {
      in_level -= packs_of(plan.widths[level]);
      before += plan.widths[level];
    }
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kPackPlanes; ++i) {
      const int position = lesser(in_level * kPackPlanes + i, plan.widths[level] - 1);
      word |= uint32_t(plane_value(plan, in, weights, before + position, position, index) & 255) << (8 * i);
    }
    out[pack * kTableSide + index] = word;
  }
}

// An item is one word of each of a step's units, for one column: [tile][step][column / 8][word][column % 8].
struct Items {
  int64_t count;
  Divisor octets, steps, part_steps, output_tiles;
  int blocks;
};

__device__ __forceinline__ void expand_item(const Geometry& shape, const FactoredPlan& plan, const Items& items,
                                            int64_t item, const Lookups& in, const uint32_t* planes, char* features) {
  const int word = item / 8 % 4;
  int64_t tile = item / kWarp;
  const int column = int(items.octets.split(tile)) * 8 + item % 8, step = int(items.steps.split(tile));
  int64_t group = tile, part = step;
  const int output = int(items.output_tiles.split(group)) * plan.columns + output_of_column(column);
  const int part_step = int(items.part_steps.split(part)), outputs = shape.group_outputs(), depth = int(shape.depth());
  int indices[kStepUnits][4];
  const int first_weight = step * kStepDepth + 4 * word, count = output < outputs ? depth - first_weight : 0;
#pragma unroll
  for (int unit = 0; unit < kStepUnits; ++unit) {
    load(in.w + (group * outputs + output) * depth + first_weight + unit * kUnitBytes, 1, count - unit * kUnitBytes,
         indices[unit]);
#pragma unroll
    for (int& index : indices[unit]) index &= in.table.columns - 1;
  }
  char* level_start = features + (tile * plan.parts + part) * plan.part_stages() * stage_bytes(plan.columns) +
                      word / 2 * stage_bytes(plan.columns) + place_in_tile(column, word);
#pragma unroll 1
  for (int level = 0; level < kLevels; ++level) {
    const int width = plan.widths[level], step_bytes = 2 * packs_of(width) * stage_bytes(plan.columns);
    char* out = level_start + int64_t(part_step) * step_bytes;
    for (int first = 0; first < width; first += kPackPlanes, planes += kTableSide) {
      uint32_t found[kStepUnits][4];
#pragma unroll
      for (int unit = 0; unit < kStepUnits; ++unit)
#pragma unroll
        for (int i = 0; i < 4; ++i) found[unit][i] = unit * kUnitBytes + i < count ? planes[indices[unit][i]] : 0;
      store_planes(found, lesser(width - first, kPackPlanes), plan.columns, out);
      out += 2 * stage_bytes(plan.columns);
    }
    level_start += int64_t(plan.part_steps) * step_bytes;
  }
}

// One block packs the activations' planes, some expand the weights, and the others sum them.
__global__ void expand_weights(Geometry shape, const __grid_constant__ FactoredPlan plan, Items items, Lookups in,
                               FactoredMemory memory, int64_t* weight_sums) {
  __shared__ uint32_t planes[kMaxPacks * kTableSide];
  await_earlier_kernels();
  const int block = int(blockIdx.x) - 1;
  if (block < 0) return pack_planes(plan, in, false, memory.x_planes);
  if (block >= items.blocks) return sum_weights(shape, in.w, block - items.blocks, weight_sums);
  pack_planes(plan, in, true, planes);
  __syncthreads();
  for (int64_t item = block * kThreads + threadIdx.x; item < items.count; item += items.blocks * kThreads)
    expand_item(shape, plan, items, item, in, planes, memory.w_features);
}

struct Windows {
  Divisor units, groups, out_w, out_h, channels, kernel_w;
};

// A thread copies one unit of one window. Past the depth it writes zeros.
__global__ void unfold_windows(Geometry shape, Windows windows, const uint8_t* x, uint8_t* unfolded) {
  await_earlier_kernels();
  int64_t rest = item_index();
  int64_t tap = windows.units.split(rest) * kUnitBytes;
  const int64_t group = windows.groups.split(rest), w = windows.out_w.split(rest), h = windows.out_h.split(rest);
  if (rest >= shape.batch) return;
  const int channels = int(windows.channels.value);
  int channel = int(windows.channels.split(tap)), tap_w = int(windows.kernel_w.split(tap)), tap_h = int(tap);
  const int64_t row = rest * shape.height + h * shape.stride_h + tap_h * shape.dilation_h;
  x += (row * shape.width + w * shape.stride_w + tap_w * shape.dilation_w) * shape.channels + group * channels;
  const int64_t next_tap = int64_t(shape.dilation_w) * shape.channels;
  const int64_t next_row = int64_t(shape.dilation_h) * shape.width * shape.channels - shape.kernel_w * next_tap;
  uint8_t bytes[kUnitBytes];
#pragma unroll
  for (int i = 0; i < kUnitBytes; ++i) {
    bytes[i] = tap_h < shape.kernel_h ? x[channel] : 0;
    if (++channel == channels) channel = 0, ++tap_w, x += next_tap;
    if (tap_w == shape.kernel_w) tap_w = 0, ++tap_h, x += next_row;
  }
  store(unfolded + item_index() * kUnitBytes, 1, kUnitBytes, bytes);
}

}  // namespace

int expand(const Device& device, const Geometry& shape, const FactoredPlan& plan, const Lookups& in,
           const FactoredMemory& memory, int64_t* weight_sums) {
  if (plan.unfolds) {
    const int units = plan.steps() * kStepUnits;
    const Windows windows{units, shape.groups, shape.out_w, shape.out_h, shape.group_channels(), shape.kernel_w};
    AMNN_TRY(launch_items(device, unfold_windows, shape.out_pixels() * shape.groups * units, shape, windows, in.x,
                          memory.unfolded));
  }
  const int64_t count = int64_t(shape.groups) * plan.output_tiles * plan.steps() * plan.columns * 4;
  const int blocks =
      int(lesser<int64_t>(ceil_div<int64_t>(count, kThreads), kBlocksPerMultiprocessor * device.multiprocessors));
  const Items items{count, plan.columns / 8, plan.steps(), plan.part_steps, plan.output_tiles, blocks};
  return launch_early(device, expand_weights, 1 + blocks + (weight_sums ? weight_sum_blocks(shape) : 0), kThreads, 0,
                      shape, plan, items, in, memory, weight_sums);
}

}  // namespace amnn
