// The table convolution for any table. It makes partial int32 sums, and leaves the rest to finish.cu.
//
// A block takes up to 2048 pixels and 16 outputs. A step of slab.cuh is four channels at one tap.
//
// Shared memory bandwidth bounds the speed: 64 products per clock and multiprocessor, less a fifth for the expansion.
#include "product.cuh"
#include "slab.cuh"

namespace amnn {
namespace {

constexpr int kMaxSteps = kInt32Depth / kStepTerms;

struct Plan {
  int pixels_per_thread, parts, part_steps;
  int quads, steps, output_tiles;  // per group
  int64_t pixel_tiles, jobs;
};

// The tile height and the split of the depth with the fewest estimated clocks.
Plan make_plan(const Device& device, const Geometry& shape, int rows) {
  Plan plan{}, best{};
  plan.quads = ceil_div(shape.group_channels(), kStepTerms);
  plan.steps = plan.quads * shape.taps();
  plan.output_tiles = ceil_div(shape.group_outputs(), kTileOutputs);
  double least = INFINITY;
  for (plan.pixels_per_thread = 4; plan.pixels_per_thread >= 1; plan.pixels_per_thread /= 2) {
    const int tile = kSlabBlock * plan.pixels_per_thread, fewest = ceil_div(plan.steps, kMaxSteps);
    const double pixels = double(lesser<int64_t>(tile, shape.out_pixels()));
    plan.pixel_tiles = ceil_div<int64_t>(shape.out_pixels(), tile);
    for (int parts = fewest; parts <= lesser(plan.steps, greater(fewest, 32)); ++parts) {
      plan.part_steps = ceil_div(plan.steps, parts);
      plan.parts = ceil_div(plan.steps, plan.part_steps);
      plan.jobs = plan.pixel_tiles * plan.output_tiles * shape.groups * plan.parts;
      const double job = plan.part_steps * (1.05 * pixels + 2 * rows + 200) + 5 * pixels + 2000;
      const double clocks = ceil_div<int64_t>(plan.jobs, device.multiprocessors) * job + 100 * plan.parts;
      if (clocks < least) least = clocks, best = plan;
    }
  }
  return best;
}

struct Packed {
  uint16_t* table;
  uint32_t* x;  // [group][quad][input pixel], four channels a word
  uint2* w;     // [group][output tile][step][4 channels][2 halves], eight outputs each
  int64_t x_words, w_words;
  PartialSums partial;

  Packed(Workspace& workspace, const Geometry& shape, const Plan& plan)
      : x_words(shape.in_pixels() * shape.groups * plan.quads),
        w_words(int64_t(shape.groups) * plan.output_tiles * plan.steps * 8) {
    table = workspace.take<uint16_t>(kTableEntries);
    x = workspace.take<uint32_t>(x_words);
    w = workspace.take<uint2>(w_words);
    partial = {workspace.take<int>(plan.parts * shape.out_pixels() * shape.outputs),
               workspace.take<int64_t>(shape.out_pixels() * shape.groups), workspace.take<int64_t>(shape.outputs),
               plan.parts, 1};
  }
};

// Missing channels become index 0 on both sides; slab_sums takes their products off again.
__global__ void pack(Geometry shape, Plan plan, Table table, const Grid* x_grid, const uint8_t* x, const uint8_t* w,
                     Packed packed) {
  await_earlier_kernels();
  const int channels = shape.group_channels();
  int64_t item = item_index();
  if (item < kTableEntries) {
    packed.table[item] = stored_entry(table, x_grid, int(item) % kTableSide, int(item) / kTableSide);
    return;
  }
  item -= kTableEntries;
  if (item < packed.w_words) return pack_weights(shape, plan.steps, w, item, packed.w);
  item -= packed.w_words;
  const int64_t pixels = shape.in_pixels(), slice = item / pixels, pixel = item - slice * pixels;
  const int slices = ceil_div(plan.quads, 4), group = int(slice / slices), quad = int(slice % slices) * 4;
  if (group >= shape.groups) return;
  uint32_t bytes[16];
  load(x + pixel * shape.channels + group * channels + quad * kStepTerms, 1, channels - quad * kStepTerms, bytes);
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[i] = bytes[4 * i] | bytes[4 * i + 1] << 8 | bytes[4 * i + 2] << 16 | bytes[4 * i + 3] << 24;
  store(packed.x + (int64_t(group) * plan.quads + quad) * pixels + pixel, pixels, plan.quads - quad, words);
}

template <int kPixels, bool kSharedTable>
__global__ void __launch_bounds__(kSlabBlock, 1) slab_sums(Geometry shape, Plan plan, Table table, Packed packed) {
  await_earlier_kernels();
  const Slabs<kSharedTable> slabs(table, packed.table);
  const int taps = shape.taps();
  const int64_t pixels = shape.out_pixels();

  for (int64_t job = blockIdx.x; job < plan.jobs; job += gridDim.x) {
    const int tiles = plan.output_tiles * shape.groups, tile = int(job % tiles), group = tile / plan.output_tiles;
    const int64_t first_pixel = job / tiles % plan.pixel_tiles * (kSlabBlock * kPixels) + threadIdx.x;
    const int part = int(job / tiles / plan.pixel_tiles);
    const int begin = part * plan.part_steps, end = lesser(plan.steps, begin + plan.part_steps);
    const bool reads = first_pixel - threadIdx.x % kWarp < pixels;

    StepWalk<uint32_t, kPixels> walk(shape, packed.x + int64_t(group) * plan.quads * shape.in_pixels(),
                                     first_pixel - threadIdx.x, begin);
    unsigned next[kPixels];
    const uint2* w = packed.w + int64_t(tile) * plan.steps * 8 + slabs.fill_column;

    walk.load(next);
    const uint2 first_weights = __ldg(w + int64_t(begin) * 8);
    uint2 weights = __ldg(w + int64_t(lesser(begin + 1, end - 1)) * 8);
    __syncthreads();
    slabs.fill(first_weights, begin);
    Sums sums[kPixels][2] = {};
    for (int step = begin; step < end; ++step) {
      unsigned indices[kPixels];
#pragma unroll
      for (int p = 0; p < kPixels; ++p) indices[p] = slabs.rotated(next[p]);
      __syncthreads();
      if (step + 1 < end) {
        walk.load(next);
        slabs.fill(weights, step + 1);
        weights = __ldg(w + int64_t(lesser(step + 2, end - 1)) * 8);
      }
      if (reads) slabs.add(step, indices, sums);
    }

    const unsigned missing =
        (plan.quads * kStepTerms - shape.group_channels()) * greater(0, end - greater(begin, plan.steps - taps));
    const unsigned bias = table_bias(table),
                   excess = missing * (packed.table[0] - bias) + (end - begin) * kStepTerms * bias;
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      const int64_t pixel = first_pixel + p * kSlabBlock;
      if (pixel >= pixels) break;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int output = tile % plan.output_tiles * kTileOutputs + slabs.first_output(h);
        unsigned values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = sums[p][h].at(i) - excess;
        store(packed.partial.sums + (part * pixels + pixel) * shape.outputs + group * shape.group_outputs() + output, 1,
              shape.group_outputs() - output, values);
      }
    }
  }
}

template <int kPixels>
int launch_sums(const Device& device, const Geometry& shape, const Plan& plan, const Table& table,
                const Packed& packed) {
  const bool fits = device.shared_bytes >= kSlabBytes + kTableBytes;
  return launch_early(device, fits ? slab_sums<kPixels, true> : slab_sums<kPixels, false>,
                      lesser<int64_t>(plan.jobs, device.multiprocessors), kSlabBlock,
                      kSlabBytes + (fits ? kTableBytes : 0), shape, plan, table, packed);
}

}  // namespace

int64_t slab_conv_bytes(const Device& device, const Geometry& shape, int rows) {
  Workspace workspace{};
  Packed(workspace, shape, make_plan(device, shape, rows));
  return workspace.bytes;
}

int slab_conv(const Device& device, const Geometry& shape, const Lookups& in, const Epilogue& epilogue, char* memory) {
  const Plan plan = make_plan(device, shape, in.table.rows);
  Workspace workspace{memory};
  const Packed packed(workspace, shape, plan);
  const int64_t items = kTableEntries + packed.w_words + shape.in_pixels() * shape.groups * ceil_div(plan.quads, 4);
  AMNN_TRY(launch_items(device, pack, items, shape, plan, in.table, in.x_grid, in.x, in.w, packed));
  if (in.x_grid) AMNN_TRY(sum_indices(device, shape, in, packed.partial));
  const auto sum = plan.pixels_per_thread == 4   ? launch_sums<4>
                   : plan.pixels_per_thread == 2 ? launch_sums<2>
                                                 : launch_sums<1>;
  AMNN_TRY(sum(device, shape, plan, in.table, packed));
  return finish(device, shape, in.table, epilogue, packed.partial);
}

}  // namespace amnn
