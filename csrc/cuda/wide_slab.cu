// The int64 sums of a table in which each row is 32-bit integers times a power of two, as those of float formats are.
//
// It follows slab.cuh with entries twice as wide: a line holds [4 terms][8 outputs], and a lane reads 4 products with
// one load. A block takes 2048 pixels, 8 outputs and a part of the depth. A group's channels are a multiple of 4.
//
// A multiplication into 64 bits is slow, so each sum is two words. One holds its lowest 32 bits. The other adds up the
// entries without their lowest bits, which in a part that is short enough leaves it less than 2^32 below the sum.
//
// Shared memory bandwidth and the integer units both bound the speed, at 32 products per clock.
#include "slab.cuh"

namespace amnn {
namespace {

constexpr int kOutputs = 8, kPixels = 4, kTilePixels = kSlabBlock * kPixels;

struct Plan {
  int quads, steps, output_tiles;  // per group
  int parts, part_steps;
  int dropped_bits;  // of each entry, in the upper word of a sum
  int64_t pixel_tiles;
  int* table;       // [weight index][activation index]
  uint8_t* shifts;  // of each row
  uint2* x;         // [group][quad][input pixel]: four channels' indices, and the bits that their short entries drop
  uint32_t* w;      // [group][output tile][step][4 channels][2 halves], four outputs each

  Plan(const Device& device, const Geometry& shape, int entry_bits, Workspace& workspace)
      : quads(shape.group_channels() / kStepTerms),
        steps(quads * shape.taps()),
        output_tiles(ceil_div(shape.group_outputs(), kOutputs)),
        pixel_tiles(ceil_div<int64_t>(shape.out_pixels(), kTilePixels)) {
    constexpr int kMostParts = 16, kStoringSteps = 8;  // the second take as long as a block's start and its end
    const int part_bits = (64 - entry_bits) / 2;       // so that neither word can overflow
    const int fewest = ceil_div(steps, (1 << part_bits) / kStepTerms);
    dropped_bits = 32 - part_bits;
    int64_t least = INT64_MAX;
    for (int count = fewest; count <= lesser(steps, fewest + kMostParts); ++count) {
      const int64_t waves = ceil_div<int64_t>(tiles(shape) * count, device.multiprocessors);
      const int64_t time = waves * (ceil_div(steps, count) + kStoringSteps);
      if (time < least) least = time, part_steps = ceil_div(steps, count);
    }
    parts = ceil_div(steps, part_steps);
    table = workspace.take<int>(kTableEntries);
    shifts = workspace.take<uint8_t>(kTableSide);
    x = workspace.take<uint2>(x_count(shape));
    w = workspace.take<uint32_t>(w_count(shape));
  }

  AMNN_INLINE int64_t tiles(const Geometry& shape) const { return pixel_tiles * output_tiles * shape.groups; }
  AMNN_INLINE int64_t x_count(const Geometry& shape) const { return shape.in_pixels() * shape.groups * quads; }
  AMNN_INLINE int64_t w_count(const Geometry& shape) const { return int64_t(shape.groups) * output_tiles * steps * 8; }
};

// A block takes a row, and a thread an entry.
__global__ void shorten_rows(Plan plan, const double* entries, int rows, int columns) {
  __shared__ int shift;
  await_earlier_kernels();
  const int row = blockIdx.x, column = threadIdx.x;
  const int64_t entry = row < rows && column < columns ? int64_t(entries[row * columns + column]) : 0;
  const int bits = block_reduce(64 - __clzll(llabs(entry)), [](int a, int b) { return greater(a, b); });
  if (column == 0) plan.shifts[row] = uint8_t(shift = greater(bits - 31, 0));
  __syncthreads();
  plan.table[column * kTableSide + row] = int(entry >> shift);
}

__global__ void pack(Geometry shape, Plan plan, const uint8_t* x, const uint8_t* w) {
  await_earlier_kernels();
  int64_t item = item_index();
  if (item < plan.w_count(shape)) return pack_weights(shape, plan.steps, w, item, plan.w);
  item -= plan.w_count(shape);
  if (item >= plan.x_count(shape)) return;
  const int64_t quad = item / shape.in_pixels(), pixel = item - quad * shape.in_pixels();
  uint8_t indices[kStepTerms];
  load(x + pixel * shape.channels + quad * kStepTerms, 1, kStepTerms, indices);
  uint2 words{};
#pragma unroll
  for (int i = 0; i < kStepTerms; ++i)
    words.x |= indices[i] << 8 * i, words.y |= (plan.dropped_bits - plan.shifts[indices[i]]) << 8 * i;
  plan.x[item] = words;
}

// A thread fills 4 lines of the column of four weights.
__device__ __forceinline__ void fill(const uint4 (&found)[4], int column, int step) {
  char* own = dynamic_shared<char>() + threadIdx.x % 64 * 4 * kLineBytes + step % 2 * 128 + column * 16;
  const auto line = [own](int number) -> uint4& { return *reinterpret_cast<uint4*>(own + number * kLineBytes); };
  line(0) = make_uint4(found[0].x, found[1].x, found[2].x, found[3].x);
  line(1) = make_uint4(found[0].y, found[1].y, found[2].y, found[3].y);
  line(2) = make_uint4(found[0].z, found[1].z, found[2].z, found[3].z);
  line(3) = make_uint4(found[0].w, found[1].w, found[2].w, found[3].w);
}

__global__ void __launch_bounds__(kSlabBlock, 1) wide_slab_sums(Geometry shape, Plan plan, int64_t* out) {
  await_earlier_kernels();
  const int tiles = plan.output_tiles * shape.groups;
  const int tile = blockIdx.x % tiles, group = tile / plan.output_tiles;
  const int64_t pixels = shape.out_pixels();
  const int64_t first_pixel = blockIdx.x / tiles % plan.pixel_tiles * kTilePixels + threadIdx.x;
  const int begin = uniform(int(blockIdx.x / tiles / plan.pixel_tiles) * plan.part_steps);
  const int end = lesser(plan.steps, begin + plan.part_steps);
  const int column = (threadIdx.x + threadIdx.x / 64) % 8, half = threadIdx.x % 2, turn = threadIdx.x / 2 % 4;

  StepWalk<uint2, kPixels> walk(shape, plan.x + int64_t(group) * plan.quads * shape.in_pixels(),
                                first_pixel - threadIdx.x, begin);
  const uint32_t* w = uniform(plan.w + int64_t(tile) * plan.steps * 8);
  uint2 next[kPixels];
  uint4 found[4];
  const auto load_entries = [&](unsigned weights) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      found[i] =
          __ldg(reinterpret_cast<const uint4*>(plan.table + (weights >> 8 * i & 255) * kTableSide) + threadIdx.x % 64);
  };

  walk.load(next);
  load_entries(__ldg(w + int64_t(begin) * 8 + column));
  unsigned weights = __ldg(w + int64_t(lesser(begin + 1, end - 1)) * 8 + column);
  fill(found, column, begin);
  unsigned lows[kPixels][2][4] = {};
  int highs[kPixels][2][4] = {};
  for (int step = begin; step < end; ++step) {
    __syncthreads();
    if (threadIdx.x < kTableSide)  // the entries are needed halfway through the step, and no registers are free before
      prefetch(plan.table + (weights >> threadIdx.x / 64 * 8 & 255) * kTableSide + threadIdx.x % 64 / 8 * kWarp);
    load_entries(weights);
    weights = __ldg(w + int64_t(lesser(step + 2, end - 1)) * 8 + column);
    uint2 rotated[kPixels];
#pragma unroll
    for (int p = 0; p < kPixels; ++p)
      rotated[p] = {__funnelshift_r(next[p].x, next[p].x, 8 * turn), __funnelshift_r(next[p].y, next[p].y, 8 * turn)};
#pragma unroll
    for (int term = 0; term < kStepTerms; ++term) {
      if (term == kStepTerms / 2) {  // the entries have arrived by now, and their registers then serve the indices
        fill(found, column, step + 1);
        if (step + 1 < end) walk.load(next);
      }
      const unsigned place = step % 2 * 128 + half * 16 + (turn + term) % 4 * 32;
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        const unsigned at = __byte_perm(rotated[p].x, place, 0x5504 + 16 * term);
        const unsigned dropped = __byte_perm(rotated[p].y, 0, 0x4440 + term);
        const unsigned power = 1u << plan.dropped_bits >> dropped;
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          const int4 entries = *reinterpret_cast<const int4*>(dynamic_shared<char>() + (at ^ 16 * side));
          const int own[4] = {entries.x, entries.y, entries.z, entries.w};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            lows[p][side][i] += own[i] * power;
            highs[p][side][i] += own[i] >> dropped;
          }
        }
      }
    }
  }

#pragma unroll
  for (int p = 0; p < kPixels; ++p)
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int64_t pixel = first_pixel + p * kSlabBlock;
      const int output = tile % plan.output_tiles * kOutputs + (side ^ half) * 4;
      const int count = pixel < pixels ? shape.group_outputs() - output : 0;
      int64_t* own = out + pixel * shape.outputs + group * shape.group_outputs() + output;
      int64_t sums[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int64_t below = int64_t(highs[p][side][i]) << plan.dropped_bits;
        sums[i] = below + (lows[p][side][i] - unsigned(below));
      }
      if (plan.parts == 1) store(own, 1, count, sums);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (plan.parts > 1 && i < count) atomicAdd(reinterpret_cast<unsigned long long*>(own + i), sums[i]);
    }
}

}  // namespace

AMNN_EXPORT int64_t wide_slab_bytes(const Device& device, const Geometry& shape, int entry_bits) {
  Workspace workspace{};
  Plan(device, shape, entry_bits, workspace);
  return workspace.bytes;
}

// `entries` is float64 [rows][columns], whole numbers of 33 to 48 bits with their sign, and `out` is NHWC.
AMNN_EXPORT int wide_slab(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                          const double* entries, int rows, int columns, int entry_bits, int64_t* out, char* memory) {
  Workspace workspace{memory};
  const Plan plan(device, shape, entry_bits, workspace);
  AMNN_TRY(use_device(device));
  if (plan.parts > 1)
    AMNN_TRY(cudaMemsetAsync(out, 0, shape.out_pixels() * shape.outputs * sizeof(int64_t), device.stream));
  AMNN_TRY(launch_early(device, shorten_rows, kTableSide, kTableSide, 0, plan, entries, rows, columns));
  AMNN_TRY(launch_items(device, pack, plan.w_count(shape) + plan.x_count(shape), shape, plan, x, w));
  return launch_early(device, wide_slab_sums, plan.tiles(shape) * plan.parts, kSlabBlock, kSlabBytes, shape, plan, out);
}

}  // namespace amnn
