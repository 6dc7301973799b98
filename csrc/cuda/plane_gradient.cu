// The table gradient on tensor cores, for an activation of few planes: its codes one-hot, or its bits and a constant.
//
// It is a matrix product over the pixels. A row is one plane of one tap, which a thread makes from the indices by
// comparing bytes. Its two rows belong to one tap, so that it loads those once. A column is one int8 limb of one
// output's gradient, scaled to that output's peak within a span of pixels. Each sum then joins the bin of its plane and
// its weight. All sums are integers, so their order does not matter.
//
// The tensor cores bound the speed, and for layers with few pixels the binning.
#include "table_gradient.cuh"
#include "tensor_cores.cuh"

namespace amnn {
namespace {

constexpr int kFewestOutputs = 8;
constexpr int kStagePixels = kStageTiles * kTileDepth, kStageRuns = kStagePixels / kRun;
constexpr int kExpectedStages = 3;  // by which the indices are brought into the cache ahead of their loads
constexpr int kMaxSpan = 8192;      // one peak then costs two limbs less than 1e-3 of the norm
constexpr int kPeakPixels = 256, kMinSpan = 2 * kPeakPixels;
constexpr int kTotalEntries = 1 << 15;  // over all copies, at least one of which is kept
constexpr int kOneHot = -128;           // what a plane holds where it is not 0

bool uses_bits(const Table& table) { return table.by_bits && !table.skip_zeros; }

int plane_count(const Table& table) {
  int bits = 0;
  while (1 << bits < table.rows) ++bits;
  return uses_bits(table) ? bits + 1 : table.rows;
}

struct Plan {
  int planes, plane_pairs, by_bits, rows, columns;
  int limbs, outputs, output_tiles, row_tiles;  // the last three are of a tile, and of a group
  int span, copies, unit_bits;
  int64_t stages, spans;
  char* digits;                // [group][tile of outputs][stage], as stages of tensor_cores.cuh
  uint4* indices;              // [run][tap][channel], with room for the loads that run ahead
  unsigned long long* totals;  // [copy][column][plane]; the next two follow, and are zeroed with them
  double* bound;               // the largest peak times its weight scale
  float* peaks;                // [span][output]
  int64_t zeroed_bytes;

  Plan(const Device& device, const Geometry& shape, const Table& table, bool coarse, Workspace& workspace)
      : planes(plane_count(table)),
        plane_pairs(ceil_div(planes, 2)),
        by_bits(uses_bits(table)),
        rows(table.rows),
        columns(table.columns),
        limbs(coarse ? 2 : 3) {
    for (outputs = coarse ? 64 : 32; outputs > 16 && outputs / 2 >= shape.group_outputs();) outputs /= 2;
    output_tiles = ceil_div(shape.group_outputs(), outputs);
    row_tiles = int(ceil_div<int64_t>(shape.depth() * 2 * plane_pairs, kCoreRows));
    const int64_t pixels = shape.out_pixels(), tiles = int64_t(shape.groups) * output_tiles;
    double least = INFINITY;
    for (int length = kMaxSpan; length >= kMinSpan; length -= kMinSpan) {
      constexpr int kBinningPixels = 1024;  // that take as long as a block's start and its binning
      const int64_t waves =
          ceil_div<int64_t>(tiles * row_tiles * ceil_div<int64_t>(pixels, length), device.multiprocessors);
      const double time = double(waves) * (lesser<int64_t>(length, pixels) + kBinningPixels);
      if (time < least) least = time, span = length;
    }
    stages = 2 * ceil_div<int64_t>(pixels, 2 * kStagePixels);  // the kernel takes them in pairs
    spans = ceil_div<int64_t>(pixels, span);
    copies = lesser(32, greater(1, kTotalEntries / bins()));
    // A product adds at most 2^unit_bits to a total.
    unit_bits = lesser(30, 62 - int(ceil(log2(double(pixels) * shape.depth() * shape.outputs + 1))));
    digits = workspace.take<char>(tiles * stages * stage_bytes(limbs * outputs));
    indices = workspace.take<uint4>((stages + 1 + kExpectedStages) * kStageRuns * shape.taps() * shape.channels);
    zeroed_bytes = (copies * bins() + 1) * sizeof(int64_t) + spans * shape.outputs * sizeof(float);
    totals = reinterpret_cast<unsigned long long*>(workspace.take<char>(zeroed_bytes));
    bound = reinterpret_cast<double*>(totals + copies * bins()), peaks = reinterpret_cast<float*>(bound + 1);
  }

  AMNN_INLINE int bins() const { return planes * columns; }
  AMNN_INLINE double limit() const { return 127 << 8 * (limbs - 1); }
};

// A block takes kPeakPixels pixels of 32 outputs. Numbers that are not negative are ordered like their bits, NaN last.
__global__ void find_peaks(Geometry shape, Plan plan, GradientOperands in) {
  constexpr int kSlices = kThreads / kWarp, kSlicePixels = kPeakPixels / kSlices;
  __shared__ int slices[kSlices][kWarp];
  await_earlier_kernels();
  const int tiles = ceil_div(shape.outputs, kWarp), lane = threadIdx.x % kWarp, slice = threadIdx.x / kWarp;
  const int output = blockIdx.x % tiles * kWarp + lane;
  const int64_t first = int64_t(blockIdx.x / tiles) * kPeakPixels + slice * kSlicePixels;
  const int count = output < shape.outputs ? int(lesser<int64_t>(kSlicePixels, shape.out_pixels() - first)) : 0;
  float values[kSlicePixels];
  load_floats(in.grad, in.dtype, first * shape.outputs + output, shape.outputs, count, values);
  int peak = 0;
#pragma unroll
  for (int i = 0; i < kSlicePixels; ++i) peak = greater(peak, __float_as_int(values[i]) & INT32_MAX);
  slices[slice][lane] = peak;
  __syncthreads();
  if (slice != 0) return;
  for (int i = 1; i < kSlices; ++i) peak = greater(peak, slices[i][lane]);
  double bound = 0;
  if (output < shape.outputs) {
    atomicMax(reinterpret_cast<int*>(plan.peaks + first / plan.span * shape.outputs + output), peak);
    bound = column_bound(__int_as_float(peak), in.w_grids, output, 1);
  }
  bound = warp_reduce(bound, [](double a, double b) { return greater(a, b); });
  if (lane == 0) atomicMax(reinterpret_cast<long long*>(plan.bound), __double_as_longlong(bound));
}

// A thread takes one word of each of a step's units, for one output.
__global__ void split_limbs(Geometry shape, Plan plan, GradientOperands in, Divisor columns, Divisor group_columns) {
  await_earlier_kernels();
  int64_t rest = item_index();
  const int64_t column = columns.split(rest), step = rest / 4;
  if (step >= 2 * plan.stages) return;
  int64_t group = column;
  const int own = int(group_columns.split(group)), word = rest % 4, output = int(group) * shape.group_outputs() + own;
  const int64_t first = step * kStepDepth + 4 * word;
  const bool exists = own < shape.group_outputs() && first < shape.out_pixels();
  float values[kStepUnits][4];
#pragma unroll
  for (int unit = 0; unit < kStepUnits; ++unit) {
    const int64_t pixel = first + unit * kUnitBytes;
    load_floats(in.grad, in.dtype, pixel * shape.outputs + output, shape.outputs,
                exists ? int(lesser<int64_t>(4, shape.out_pixels() - pixel)) : 0, values[unit]);
  }
  const float peak =
      exists ? plan.peaks[unsigned(first / kMinSpan) / (plan.span / kMinSpan) * int64_t(shape.outputs) + output] : 0.f;
  const double gain = peak > 0.f ? plan.limit() / peak : 0;
  // With 128 added to each, the bytes of a number are its limbs from -128 to 127.
  uint32_t limbs[kStepUnits][4];
#pragma unroll
  for (int unit = 0; unit < kStepUnits; ++unit) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      limbs[unit][i] = (unsigned(__double2int_rn(values[unit][i] * gain)) + 0x808080u) ^ 0x808080u;
    transpose_bytes(limbs[unit]);
  }
  const int width = plan.limbs * plan.outputs, in_tile = int(column) & (plan.outputs - 1);
  char* out = plan.digits + ((column >> (__ffs(plan.outputs) - 1)) * plan.stages * kStageTiles + 2 * step + word / 2) *
                                tile_bytes(width);
#pragma unroll
  for (int limb = 0; limb < 3; ++limb)
    if (limb < plan.limbs)
      *reinterpret_cast<uint4*>(out + place_in_tile(limb * plan.outputs + in_tile, word)) =
          make_uint4(limbs[0][limb], limbs[1][limb], limbs[2][limb], limbs[3][limb]);
}

// A plane is kOneHot where the bits of `mask` in an index equal `key`. Both hold the same byte four times.
struct Plane {
  uint32_t mask, key;

  __device__ __forceinline__ uint32_t of(uint32_t indices) const {
    return (0x80808080u - ((indices ^ key) & mask)) & 0x80808080u;
  }
};

// Of the planes by bits, the first is the constant.
__device__ __forceinline__ Plane plane_at(const Plan& plan, int number) {
  const uint32_t bit = 1u << number >> 1;
  return {(plan.by_bits ? bit : 0x7fu) * 0x01010101u, (plan.by_bits ? bit : number) * 0x01010101u};
}

// Shared memory has no quick atomics of 64 bits.
__device__ __forceinline__ void add_to_bin(uint2& bin, int64_t value) {
  const unsigned low = unsigned(value), before = atomicAdd(&bin.x, low);
  atomicAdd(&bin.y, unsigned(value >> 32) + (before + low < low));
}

template <int kLimbs, int kOutputs>
__global__ void __launch_bounds__(kCoreBlock, 1)
    bin_planes(Geometry shape, Plan plan, GradientOperands in, int slot_bits) {
  if constexpr (kHasTensorCores) {
    constexpr int kColumns = kLimbs * kOutputs;
    __shared__ float shares[kOutputs];
    const unsigned stream = blockIdx.x / plan.row_tiles, tiles = shape.groups * plan.output_tiles;
    const int span = stream / tiles, tile = stream % tiles, group = tile / plan.output_tiles;
    const int outputs = shape.group_outputs() - tile % plan.output_tiles * kOutputs;
    const int first_output = (group + 1) * shape.group_outputs() - outputs;
    const int64_t first_stage = int64_t(span) * (plan.span / kStagePixels);
    const int stages = int(lesser<int64_t>(plan.span / kStagePixels, plan.stages - first_stage));
    const char* digits = plan.digits + (tile * plan.stages + first_stage) * stage_bytes(kColumns);
    const auto source = [digits](unsigned stage) {
      return Copy{digits + stage * stage_bytes(kColumns), stage_bytes(kColumns)};
    };
    Ring<kColumns, decltype(source), true> ring(dynamic_shared<char>(), slot_bits, stages, source);

    const int depth = int(shape.depth()), channels = shape.group_channels(), run_length = shape.taps() * shape.channels;
    const int pair = (blockIdx.x % plan.row_tiles * kCoreBlock + threadIdx.x) / kStepUnits;
    const int own_k = pair / plan.plane_pairs, k = lesser(own_k, depth - 1), first_plane = pair % plan.plane_pairs * 2;
    const Plane planes[2] = {plane_at(plan, first_plane), plane_at(plan, first_plane + 1)};
    const uint4* runs = plan.indices + first_stage * kStageRuns * run_length;
    const unsigned step_length = kStepUnits * run_length;
    unsigned place =
        threadIdx.x % kStepUnits * run_length + group * channels + k / channels * shape.channels + k % channels;
    uint4 next[2];
    const auto load_stage = [&] {
#pragma unroll
      for (int step = 0; step < 2; ++step, place += step_length) {
        next[step] = __ldg(runs + place);
        prefetch(runs + (place + 2 * kExpectedStages * step_length));
      }
    };
    load_stage();
    if (threadIdx.x < kOutputs) {
      const int output = first_output + lesser<int>(threadIdx.x, outputs - 1);
      const double size = double(plan.peaks[int64_t(span) * shape.outputs + output]) *
                          (in.w_grids.data ? in.w_grids.at(output, 0).scale : 1.f);
      shares[threadIdx.x] =
          size != 0 ? float(size / *plan.bound * (1 << plan.unit_bits) / (kOneHot * plan.limit())) : 0.f;
    }

    int sums[kColumns / 2] = {};
    const auto multiply_stage = [&] {
      Fragment rows[kStageTiles];
#pragma unroll
      for (int step = 0; step < 2; ++step)
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const uint4 unit = next[step];
          rows[2 * step][row] = planes[row].of(unit.x), rows[2 * step][2 + row] = planes[row].of(unit.y);
          rows[2 * step + 1][row] = planes[row].of(unit.z), rows[2 * step + 1][2 + row] = planes[row].of(unit.w);
        }
      load_stage();
      ring.template multiply<kStageTiles>(rows, sums);
    };
#pragma unroll 1
    for (int stage = 0; stage < stages; stage += 2) {  // so that neighbouring stages have registers of their own
      multiply_stage();
      multiply_stage();
    }
    ring.finish(sums);

    // The bins, [column][plane], take the ring's place.
    uint8_t weights[kOutputs / 2];
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i)
      weights[i] = in.w[int64_t(first_output + lesser(own_column(i), outputs - 1)) * depth + k];
    uint2* bins = reinterpret_cast<uint2*>(dynamic_shared<char>() + kBarrierBytes);
    __syncthreads();
    for (int i = threadIdx.x; i < plan.bins(); i += kCoreBlock) bins[i] = {};
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i) {
      const int plane = first_plane + i / 2 % 2;
      float sum = 0.f;
#pragma unroll
      for (int limb = kLimbs - 1; limb >= 0; --limb) sum = sum * 256.f + float(sums[limb * kOutputs / 2 + i]);
      if (own_k < depth && plane < plan.planes && own_column(i) < outputs)
        add_to_bin(bins[(weights[i] & (plan.columns - 1)) * plan.planes + plane],
                   __float2ll_rn(sum * shares[own_column(i)]));
    }
    __syncthreads();
    unsigned long long* totals = plan.totals + blockIdx.x % plan.copies * plan.bins();
    for (int i = threadIdx.x; i < plan.bins(); i += kCoreBlock)
      if (const unsigned long long bin = reinterpret_cast<unsigned long long*>(bins)[i]) atomicAdd(totals + i, bin);
  }
}

// By bits, each bit's total stands in the row of that bit alone, and row 0 makes up the constant's. Every table that is
// linear in the bits has the same inner product with this as with the true gradient.
// A warp takes one bin, and its lanes the copies. Each thread also takes one entry, in case no bin belongs to that.
__global__ void to_float(Plan plan, Table table, const Grid* x_grid, float* out) {
  await_earlier_kernels();
  const auto entry = [&](int64_t total, int a) {
    return gradient_entry(total, *plan.bound, kFixedBits * 2 - plan.unit_bits, table, x_grid, a);
  };
  const int item = int(item_index()), own_row = item / plan.columns;
  if (plan.by_bits && own_row < plan.rows && (own_row & (own_row - 1))) out[item] = entry(0, own_row);
  const int plane = item / kWarp / plan.columns, column = item / kWarp % plan.columns, copy = item % kWarp;
  if (plane >= plan.planes) return;
  unsigned long long total = 0;
  if (copy < plan.copies) {
    const unsigned long long* bins = plan.totals + copy * plan.bins() + column * plan.planes;
    total = bins[plane];
    for (int bit = 1; plan.by_bits && plane == 0 && bit < plan.planes; ++bit) total -= bins[bit];
  }
  total = warp_sum(total);
  const int a = plan.by_bits ? 1 << plane >> 1 : plane;
  if (copy == 0) out[a * plan.columns + column] = entry(int64_t(total), a);
}

}  // namespace

bool has_few_planes(const Geometry& shape, const Table& table, int most_planes) {
  return kHasTensorCores && plane_count(table) <= most_planes && shape.group_outputs() >= kFewestOutputs &&
         int64_t(shape.taps()) * shape.channels < INT32_MAX / (2 * kMaxSpan / kRun);
}

int64_t plane_gradient_bytes(const Device& device, const Geometry& shape, const Table& table, bool coarse) {
  Workspace workspace{};
  Plan(device, shape, table, coarse, workspace);
  return workspace.bytes;
}

int plane_gradient(const Device& device, const Geometry& shape, const GradientOperands& in, const Table& table,
                   const Grid* x_grid, bool coarse, char* memory, float* out) {
  Workspace workspace{memory};
  const Plan plan(device, shape, table, coarse, workspace);
  AMNN_TRY(use_device(device));
  AMNN_TRY(cudaMemsetAsync(plan.totals, 0, plan.zeroed_bytes, device.stream));
  const int64_t chunks = ceil_div<int64_t>(shape.out_pixels(), kPeakPixels);
  AMNN_TRY(launch_early(device, find_peaks, chunks * ceil_div(shape.outputs, kWarp), kThreads, 0, shape, plan, in));
  const int64_t group_columns = plan.output_tiles * plan.outputs, columns = shape.groups * group_columns;
  AMNN_TRY(launch_items(device, split_limbs, 2 * plan.stages * 4 * columns, shape, plan, in, Divisor(columns),
                        Divisor(group_columns)));
  AMNN_TRY(unfold_runs(device, shape, in.x, plan.rows, plan.stages * kStageRuns, plan.indices));
  const auto kernel = !coarse              ? plan.outputs == 32 ? bin_planes<3, 32> : bin_planes<3, 16>
                      : plan.outputs == 64 ? bin_planes<2, 64>
                      : plan.outputs == 32 ? bin_planes<2, 32>
                                           : bin_planes<2, 16>;
  const int width = plan.limbs * plan.outputs,
            slot_bits = ring_slot_bits(width, device.shared_bytes - kCoreStaticBytes);
  const int shared_bytes = greater<int>(ring_bytes(width, slot_bits), kBarrierBytes + plan.bins() * sizeof(int64_t));
  AMNN_TRY(launch_early(device, kernel, plan.spans * shape.groups * plan.output_tiles * plan.row_tiles, kCoreBlock,
                        shared_bytes, shape, plan, in, slot_bits));
  return launch_items(device, to_float, plan.bins() * kWarp, plan, table, x_grid, out);
}

}  // namespace amnn
