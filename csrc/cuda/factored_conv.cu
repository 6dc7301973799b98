// The table convolution for a table in int8 factors, on tensor cores, from indices to finished output.
//
// A block takes 192 or 256 pixels at a time and up to 128 outputs. Each thread loads the activations' indices of its
// two pixels, looks their planes up in shared memory, and holds them in registers as its rows of the product. Lanes
// have copies of the planes in banks of their own. Levels run from the highest down, and the sums are multiplied by 256
// between them. A layer with too few tiles splits its depth, and leaves the rest to finish.cu.
//
// The tensor cores bound the speed; with few outputs or planes, the lookups do.
#include <array>
#include <map>

#include "epilogue.cuh"
#include "factored.cuh"

namespace amnn {
namespace {

constexpr int kMostColumns = 128, kFewestColumns = 16, kMostParts = 16, kFewestReplicas = 4;

int plane_bytes(const FactoredPlan& plan, int rows) {
  return ceil_div(plan.packs * rows * plan.replicas * 4, 128) * 128;
}

// Of the offset of each unit in a window, and the planes of each stage.
int list_bytes(const FactoredPlan& plan) {
  return (plan.part_steps + 1) * kStepUnits * sizeof(int) + plan.part_stages();
}

// Chooses the copies of the planes and the size of the ring, and says whether any will do.
bool fit_shared_memory(const Device& device, int rows, FactoredPlan& plan) {
  const int room = device.shared_bytes - kCoreStaticBytes - list_bytes(plan);
  for (plan.replicas = kWarp; plane_bytes(plan, rows) + ring_bytes(plan.columns, kShortRing) > room; plan.replicas /= 2)
    if (plan.replicas == kFewestReplicas) return false;
  plan.slot_bits = ring_slot_bits(plan.columns, room - plane_bytes(plan, rows));
  return true;
}

int64_t block_count(const FactoredPlan& plan, const Geometry& shape) {
  return int64_t(shape.groups) * plan.output_tiles * plan.parts * ceil_div(plan.pixel_tiles, plan.repeats);
}

// The constants are from an H100.
double estimated_clocks(const Device& device, const Geometry& shape, const FactoredPlan& plan) {
  int planes = 0;
  for (int width : plan.widths) planes += width;
  const double step = 2 * greater(2.2 * plan.columns * planes, 1.2 * plan.columns * planes + 330 * plan.packs);
  const double tile = (plan.part_steps * step + 1000 + 24 * plan.columns) * (plan.tile_rows < kCoreRows ? 0.8 : 1);
  const double block = 3000 + plan.repeats * tile;
  const double finish = 4000 + double(plan.parts) * shape.out_pixels() * shape.outputs / 400;
  return ceil_div<int64_t>(block_count(plan, shape), device.multiprocessors) * block + (plan.parts > 1 ? finish : 0);
}

FactoredPlan fastest_plan(const Device& device, const Product& product) {
  const Geometry& shape = product.shape;
  FactoredPlan plan{}, best{};
  for (int level = 0; level < kLevels; ++level) plan.packs += packs_of(plan.widths[level] = product.widths[level]);
  plan.unfolds = shape.group_channels() % kUnitBytes != 0;
  const int steps = int(ceil_div<int64_t>(shape.depth(), kStepDepth));
  double least = INFINITY;
  for (plan.columns = kMostColumns; plan.columns >= kFewestColumns; plan.columns /= 2)
    for (int parts = 1; parts <= lesser(steps, kMostParts); ++parts) {
      plan.output_tiles = ceil_div(shape.group_outputs(), plan.columns);
      plan.part_steps = ceil_div(steps, parts), plan.parts = ceil_div(steps, plan.part_steps);
      const int64_t streams = int64_t(shape.groups) * plan.output_tiles * plan.parts;
      if (!fit_shared_memory(device, product.table.rows, plan)) continue;
      for (plan.tile_rows = kCoreRows; plan.tile_rows >= kCoreRows - kGroupRows; plan.tile_rows -= kGroupRows)
        for (int waves = 1; waves <= 4; ++waves) {
          const int blocks = int(greater<int64_t>(waves * device.multiprocessors / streams, 1));
          plan.pixel_tiles = int(ceil_div<int64_t>(shape.out_pixels(), plan.tile_rows));
          plan.repeats = greater(ceil_div(plan.pixel_tiles, blocks), 1);
          if (const double clocks = estimated_clocks(device, shape, plan); clocks < least) least = clocks, best = plan;
        }
    }
  return best;
}

// The search takes as long as several launches, so each thread remembers its results.
FactoredPlan make_plan(const Device& device, const Product& product) {
  constexpr size_t kMostPlans = 4096;
  const Geometry& shape = product.shape;
  const int* widths = product.widths;
  const std::array<int64_t, 12> key{
      shape.out_pixels(), shape.outputs, shape.channels, shape.groups, shape.taps(),           product.table.rows,
      widths[0],          widths[1],     widths[2],      widths[3],    device.multiprocessors, device.shared_bytes};
  thread_local std::map<std::array<int64_t, 12>, FactoredPlan> plans;
  if (plans.size() >= kMostPlans) plans.clear();
  const auto [entry, is_new] = plans.try_emplace(key);
  if (is_new) entry->second = fastest_plan(device, product);
  return entry->second;
}

// Whether the kernel stops at the integer sums. Its own last step has 32 bits for the zero-point terms.
bool needs_finish(const FactoredPlan& plan, const Geometry& shape) {
  return plan.parts > 1 || shape.depth() > kNarrowDepth;
}

struct Memory : FactoredMemory {
  PartialSums partial{};

  Memory(Workspace& workspace, const Geometry& shape, const FactoredPlan& plan) {
    const int64_t streams = int64_t(shape.groups) * plan.output_tiles * plan.parts, pixels = shape.out_pixels();
    x_planes = workspace.take<uint32_t>(plan.packs * kTableSide);
    w_features = workspace.take<char>(streams * plan.part_stages() * stage_bytes(plan.columns));
    unfolded = workspace.take<uint8_t>(plan.unfolds ? pixels * shape.groups * plan.steps() * kStepDepth : 0);
    partial.weights = workspace.take<int64_t>(shape.outputs);
    if (!needs_finish(plan, shape)) return;
    partial.parts = partial.window_parts = plan.parts;
    partial.sums = workspace.take<int>(plan.parts * pixels * shape.outputs);
    partial.windows = workspace.take<int64_t>(plan.parts * pixels * shape.groups);
  }
};

// The activations' indices as the kernel walks them, which is in units.
struct Walk {
  const uint4* units;
  Divisor out_w, out_h, plane;
  unsigned image, row, column, group;     // from one to the next
  int tap_units, kernel_w, tap_row, tap;  // the last two are distances as well
  int window_units;
};

Walk walk_of(const Geometry& shape, const FactoredPlan& plan, const uint8_t* x) {
  Walk walk{reinterpret_cast<const uint4*>(x), shape.out_w, shape.out_h, int64_t(shape.out_h) * shape.out_w};
  walk.group = walk.tap_units = plan.unfolds ? plan.steps() * kStepUnits : shape.group_channels() / kUnitBytes;
  walk.window_units = walk.tap_units * (plan.unfolds ? 1 : shape.taps()), walk.kernel_w = shape.kernel_w;
  const unsigned pixel = walk.group * shape.groups, line = pixel * (plan.unfolds ? shape.out_w : shape.width);
  walk.image = line * (plan.unfolds ? shape.out_h : shape.height);
  walk.row = line * (plan.unfolds ? 1 : shape.stride_h), walk.column = pixel * (plan.unfolds ? 1 : shape.stride_w);
  walk.tap_row = line * shape.dilation_h, walk.tap = pixel * shape.dilation_w;
  return walk;
}

struct Job {
  Geometry shape;
  FactoredPlan plan;
  Walk walk;
  Table table;
  Epilogue epilogue;
  Memory memory;
  Divisor stages;  // of a part
  int group_outputs, plane_bytes;
  Centres centres;
  int constant;  // what one-hot planes or the centres leave out of each sum
};

// Of one column, as `Terms` has them.
struct alignas(16) FloatTerms {
  float product, window, constant, bias;
};
struct alignas(8) IntegerTerms {
  int zero, shift;
};

__device__ __forceinline__ int planes_of_stage(const FactoredPlan& plan, int stage) {
  int level = 0, pack = stage / 2;
  while (pack >= plan.part_steps * packs_of(plan.widths[level]))
    pack -= plan.part_steps * packs_of(plan.widths[level++]);
  return lesser(plan.widths[level] - pack % packs_of(plan.widths[level]) * kPackPlanes, kPackPlanes);
}

// The sum that belongs to the output `i` of a thread's quad number `quad`, in its row `row`.
__device__ __forceinline__ constexpr int sum_at(int quad, int row, int i) {
  return 8 * quad + i / 2 * 4 + 2 * row + i % 2;
}

// `outputs` says how many there are from `output` on. Each sum gets the row's constant and its column's shift.
template <int kSums>
__device__ __forceinline__ void store_integers(const Image& out, int64_t pixel, int output, int outputs, int row,
                                               int constant, const IntegerTerms* integers, const int (&sums)[kSums]) {
  int* at = static_cast<int*>(out.data) + out.at(pixel, output);
#pragma unroll
  for (int quad = 0; quad < kSums / 8; ++quad) {
    int own[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      own[i] = sums[sum_at(quad, row, i)] + constant + integers[own_column(sum_at(quad, 0, i))].shift;
    store(at + 16 * quad * out.channel_stride(), out.channel_stride(), outputs - 16 * quad, own);
  }
}

// With kPacked, every quad is whole, aligned and in one piece.
template <typename T, bool kPacked, int kSums>
__device__ __forceinline__ void store_outputs(const Job& job, unsigned first_pixel, int group, int output, int outputs,
                                              const FloatTerms* floats, const IntegerTerms* integers,
                                              const int (&windows)[2], const int (&sums)[kSums]) {
  const Epilogue& epilogue = job.epilogue;
  const int64_t stride = kPacked ? 1 : epilogue.out.channel_stride();
  int64_t at[2];
  float scales[2];
  bool inside[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const unsigned pixel = first_pixel + 8 * row;
    inside[row] = pixel < job.shape.out_pixels();
    at[row] = kPacked ? int64_t(pixel) * job.shape.outputs + output : epilogue.out.at(pixel, output);
    scales[row] = inside[row] ? epilogue.scales.at(job.walk.plane.narrow_quotient(pixel), pixel, group) : 0.f;
  }
#pragma unroll
  for (int quad = 0; quad < kSums / 8; ++quad) {
    if (16 * quad >= outputs) break;
    float values[2][kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const FloatTerms f = floats[own_column(sum_at(quad, 0, i))];
      const IntegerTerms n = integers[own_column(sum_at(quad, 0, i))];
#pragma unroll
      for (int row = 0; row < 2; ++row)
        values[row][i] = Terms<int>::value(f.product, f.window, f.constant, n.zero, n.shift, sums[sum_at(quad, row, i)],
                                           windows[row]) *
                             scales[row] +
                         f.bias;
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (inside[row]) store_quad<T, kPacked>(epilogue, at[row], stride, outputs - 16 * quad, values[row]);
      at[row] += 16 * stride;
    }
  }
}

template <int kColumns>
__global__ void __launch_bounds__(kCoreBlock, 1) factored_sums(const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores) {
    __shared__ FloatTerms floats[kColumns];
    __shared__ IntegerTerms integers[kColumns];
    const Geometry& shape = job.shape;
    const FactoredPlan& plan = job.plan;
    const Walk& walk = job.walk;
    const Epilogue& epilogue = job.epilogue;
    const unsigned streams = shape.groups * plan.output_tiles * plan.parts, stream = blockIdx.x % streams;
    const int part = stream % plan.parts, tile = stream / plan.parts, group = tile / plan.output_tiles;
    const int first_output = tile % plan.output_tiles * kColumns, first_tile = blockIdx.x / streams * plan.repeats;
    const int tiles = lesser(plan.repeats, plan.pixel_tiles - first_tile);
    const unsigned pixels = unsigned(shape.out_pixels());

    // Shared memory holds the activations' planes, the ring, and the two lists.
    char* ring_memory = dynamic_shared<char>() + job.plane_bytes;
    int* offsets = reinterpret_cast<int*>(ring_memory + ring_bytes(kColumns, plan.slot_bits));
    uint8_t* stage_planes = reinterpret_cast<uint8_t*>(offsets + (plan.part_steps + 1) * kStepUnits);
    for (int i = threadIdx.x; i < (plan.part_steps + 1) * kStepUnits; i += blockDim.x) {
      const int unit = part * plan.part_steps * kStepUnits + i, tap = unit / walk.tap_units;
      const bool is_used = unit < walk.window_units && i < plan.part_steps * kStepUnits;
      offsets[i] =
          is_used ? tap / walk.kernel_w * walk.tap_row + tap % walk.kernel_w * walk.tap + unit % walk.tap_units : -1;
    }
    for (int i = threadIdx.x; i < plan.part_stages(); i += blockDim.x) stage_planes[i] = planes_of_stage(plan, i);
    const auto source = [&job, stream, stage_planes](unsigned number) {
      const unsigned stage = job.stages.narrow_split(number);
      return Copy{job.memory.w_features + (stream * job.stages.value + stage) * stage_bytes(kColumns),
                  stage_planes[stage] * tile_bytes(kColumns)};
    };
    Ring<kColumns, decltype(source)> ring(ring_memory, plan.slot_bits, tiles * plan.part_stages(), source);

    const int row_bits = __ffs(job.table.rows) - 1, quad_bits = __ffs(plan.replicas / 4) - 1;
#pragma unroll 8
    for (int i = threadIdx.x; i < plan.packs << (row_bits + quad_bits); i += blockDim.x) {
      const int entry = i >> quad_bits;
      const uint32_t word = job.memory.x_planes[(entry >> row_bits) * kTableSide + (entry & (job.table.rows - 1))];
      dynamic_shared<uint4>()[i] = make_uint4(word, word, word, word);
    }
    if (threadIdx.x < kColumns) {
      const int output =
          group * job.group_outputs + lesser(first_output + output_of_column(threadIdx.x), job.group_outputs - 1);
      const int weights = epilogue.x_grid || job.centres.x ? int(job.memory.partial.weights[output]) : 0;
      const int left_out = job.constant + job.centres.x * weights, depth = int(shape.depth());
      integers[threadIdx.x] = {0, part == 0 ? left_out : 0};
      if (epilogue.x_grid && !job.memory.partial.sums) {
        const Terms<int> terms(job.table, *epilogue.x_grid, epilogue.w_grids.at(output, 0), depth, weights,
                               column_sums_at(epilogue, output));
        floats[threadIdx.x] = {terms.product, terms.window, terms.constant, output_bias(epilogue, output)};
        integers[threadIdx.x] = {terms.zero - job.centres.w,
                                 terms.shift + left_out + job.centres.w * depth * int(epilogue.x_grid->zero)};
      }
    }
    __syncthreads();

    const unsigned stride = plan.replicas * 4;
    for (int repeat = 0; repeat < tiles; ++repeat) {
      const unsigned first_pixel = (first_tile + repeat) * plan.tile_rows + first_own_row();
      unsigned corners[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        unsigned image = lesser(first_pixel + 8 * row, pixels - 1);
        const unsigned w = walk.out_w.narrow_split(image), h = walk.out_h.narrow_split(image);
        corners[row] = image * walk.image + h * walk.row + w * walk.column + group * walk.group;
      }
      uint4 next[2];
      int offset;
      const auto load_step = [&](int step) {
        offset = offsets[step * kStepUnits + threadIdx.x % kStepUnits];
#pragma unroll
        for (int row = 0; row < 2; ++row) next[row] = __ldg(walk.units + (corners[row] + greater(offset, 0)));
      };

      int sums[kColumns / 2] = {}, windows[2] = {};
      unsigned planes = shared_address(dynamic_shared<char>()) + (threadIdx.x & (plan.replicas - 1)) * 4;
      unsigned counted = 0x01010101u;  // the windows are summed in the first level alone
#pragma unroll 1
      for (int level = 0; level < kLevels; ++level) {
        if (!counted) {
#pragma unroll
          for (int& sum : sums) sum = int(unsigned(sum) << 8);
        }
        const int width = plan.widths[level];
        if (width == 0) continue;
        load_step(0);
#pragma unroll 1
        for (int step = 0; step < plan.part_steps; ++step) {
          const unsigned used_bits = offset < 0 ? 0 : (job.table.rows - 1) * 0x01010101u;
          uint4 units[2];
#pragma unroll
          for (int row = 0; row < 2; ++row) {
            const uint4 u = units[row] = {next[row].x & used_bits, next[row].y & used_bits, next[row].z & used_bits,
                                          next[row].w & used_bits};
            windows[row] = __dp4a(
                u.x, counted, __dp4a(u.y, counted, __dp4a(u.z, counted, __dp4a(u.w, counted, unsigned(windows[row])))));
          }
          load_step(step + 1);
          unsigned pack = planes;
#pragma unroll 1
          for (int i = width / kPackPlanes; i > 0; --i, pack += stride << row_bits)
            multiply_step<4>(units, pack, stride, ring, sums);
          if (width % kPackPlanes == 3) multiply_step<3>(units, pack, stride, ring, sums);
          if (width % kPackPlanes == 2) multiply_step<2>(units, pack, stride, ring, sums);
          if (width % kPackPlanes == 1) multiply_step<1>(units, pack, stride, ring, sums);
        }
        planes += packs_of(width) * (stride << row_bits), counted = 0;
      }

      const int own_output = first_output + threadIdx.x % 4 * kQuad, outputs = job.group_outputs - own_output;
      const int output = group * job.group_outputs + own_output;
      const int zeros = epilogue.x_grid && part == 0 ? int(shape.depth()) * int(epilogue.x_grid->zero) : 0;
#pragma unroll
      for (int row = 0; row < 2; ++row) windows[row] = warp_sum(windows[row], 4) - zeros;
      const PartialSums& partial = job.memory.partial;
      if (partial.sums || !epilogue.x_grid) {
        Image out = epilogue.out;
        if (partial.sums) out.data = partial.sums + int64_t(part) * pixels * shape.outputs, out.channels_last = true;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const unsigned pixel = first_pixel + 8 * row;
          if (pixel >= pixels) continue;
          store_integers(out, pixel, output, outputs, row, job.centres.w * (windows[row] + zeros), integers, sums);
          if (partial.sums && own_output == 0)
            partial.windows[(int64_t(part) * pixels + pixel) * shape.groups + group] = windows[row];
        }
      } else {
        const bool is_packed = has_packed_quads(epilogue) && job.group_outputs % kQuad == 0;
        with_float_type(epilogue.out.dtype, [&](auto* type) {
          using T = std::remove_pointer_t<decltype(type)>;
          if (is_packed)
            store_outputs<T, true>(job, first_pixel, group, output, outputs, floats, integers, windows, sums);
          else
            store_outputs<T, false>(job, first_pixel, group, output, outputs, floats, integers, windows, sums);
        });
      }
      __syncwarp();
    }
  }
}

// One-hot planes hold the entries less the centre of one byte, or of two.
int one_hot_constant(const Product& product, const Table& table) {
  const int centre = 128 + (product.widths[kLevels - 2] == 0 ? table.low : 32768 - table_bias(table));
  return centre * int(product.shape.depth());
}

}  // namespace

int64_t factored_conv_bytes(const Device& device, const Product& product) {
  Workspace workspace{};
  Memory(workspace, product.shape, make_plan(device, product));
  return workspace.bytes;
}

int factored_conv(const Device& device, const Product& product, const Lookups& in, const Epilogue& epilogue,
                  char* bytes) {
  const Geometry& shape = product.shape;
  const FactoredPlan plan = make_plan(device, product);
  Workspace workspace{bytes};
  const Memory memory(workspace, shape, plan);
  const Centres centres = product.centres;
  AMNN_TRY(expand(device, shape, plan, in, memory, in.x_grid || centres.x ? memory.partial.weights : nullptr));
  const Job job{shape,
                plan,
                walk_of(shape, plan, plan.unfolds ? memory.unfolded : in.x),
                in.table,
                epilogue,
                memory,
                plan.part_stages(),
                shape.group_outputs(),
                plane_bytes(plan, in.table.rows),
                centres,
                in.planes ? centres.constant(in.table) * int(shape.depth()) : one_hot_constant(product, in.table)};
  const auto kernel = plan.columns == 128  ? factored_sums<128>
                      : plan.columns == 64 ? factored_sums<64>
                      : plan.columns == 32 ? factored_sums<32>
                                           : factored_sums<16>;
  const int shared_bytes = job.plane_bytes + ring_bytes(plan.columns, plan.slot_bits) + list_bytes(plan);
  AMNN_TRY(launch_early(device, kernel, block_count(plan, shape), plan.tile_rows / kGroupRows * kGroupThreads,
                        shared_bytes, job));
  return memory.partial.sums ? finish(device, shape, in.table, epilogue, memory.partial) : 0;
}

}  // namespace amnn
