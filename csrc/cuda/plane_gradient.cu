// The table gradient on tensor cores, for an activation of few planes: its codes one-hot, or its bits and a constant.
//
// It is a matrix product over the pixels. A row is one plane of one tap, which a thread makes from the indices by
// comparing bytes. Its two rows belong to one tap, so that it loads those once. A column is one int8 limb of one
// output's gradient, scaled to that output's peak within a span of pixels. Each sum then joins the bin of its plane and
// its weight. All sums are integers, so their order does not matter. Pixels come in the order of runs.cuh.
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
constexpr int kMostCopiedBins = 1024;   // of which a block has a copy for each of a row's lanes
constexpr int kOneHot = -128;           // what a plane holds where it is not 0

bool uses_bits(const Table& table) { return table.by_bits && !table.skip_zeros; }

int plane_count(const Table& table) {
  int bits = 0;
  while (1 << bits < table.rows) ++bits;
  return uses_bits(table) ? bits + 1 : table.rows;
}

struct Plan {
  Runs runs;
  int planes, plane_pairs, by_bits, rows, columns;
  int limbs, outputs, output_tiles, row_tiles;  // the last three are of a tile, and of a group
  int span, copies, lane_copies, unit_bits;
  int64_t stages, spans;
  char* digits;                // [group][tile of outputs][stage], as stages of tensor_cores.cuh
  uint4* indices;              // as `runs` lays them out
  unsigned long long* totals;  // [copy][column][plane]; the next two follow, and are zeroed with them
  double* bound;               // the largest peak times its weight scale
  float* peaks;                // [span][output]
  Cleared cleared;

  Plan(const Device& device, const Geometry& shape, const Table& table, bool coarse, Workspace& workspace)
      : runs(shape),
        planes(plane_count(table)),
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
    lane_copies = bins() <= kMostCopiedBins ? kStepUnits : 1;
    // A product adds at most 2^unit_bits to a total.
    unit_bits = lesser(30, 62 - int(ceil(log2(double(pixels) * shape.depth() * shape.outputs + 1))));
    digits = workspace.take<char>(tiles * stages * stage_bytes(limbs * outputs));
    indices = workspace.take<uint4>(runs.size(shape));
    cleared.count = 2 * (copies * bins() + 1) + spans * shape.outputs;
    cleared.words = workspace.take<uint32_t>(cleared.count);
    totals = reinterpret_cast<unsigned long long*>(cleared.words);
    bound = reinterpret_cast<double*>(totals + copies * bins()), peaks = reinterpret_cast<float*>(bound + 1);
  }

  AMNN_INLINE int bins() const { return planes * columns; }
  AMNN_INLINE int block_bins() const { return columns * 2 * plane_pairs * lane_copies; }
  AMNN_INLINE double limit() const { return 127 << 8 * (limbs - 1); }
};

// Loads an output's gradient at N pixels of a run, from the one at `first` on. What does not exist reads as 0.
template <int N>
__device__ __forceinline__ void load_gradient(const Geometry& shape, const Runs& runs, const GradientOperands& in,
                                              int64_t run, int first, int output, bool exists, float (&values)[N]) {
  const int count = exists ? int(lesser<int64_t>(N, shape.out_pixels() - run * kRun - first)) : 0;
  const int64_t pixel = runs.first_pixel(run) + first * runs.pixel_stride;
  load_floats(in.grad, in.dtype, pixel * shape.outputs + output, runs.pixel_stride * shape.outputs, count, values);
}

// A block takes kPeakPixels pixels of 32 outputs. Numbers that are not negative are ordered like their bits, NaN last.
__global__ void find_peaks(Geometry shape, Plan plan, GradientOperands in) {
  constexpr int kSlices = kThreads / kWarp, kSlicePixels = kPeakPixels / kSlices;
  __shared__ int slices[kSlices][kWarp];
  await_earlier_kernels();
  const int tiles = ceil_div(shape.outputs, kWarp), lane = threadIdx.x % kWarp, slice = threadIdx.x / kWarp;
  const int output = blockIdx.x % tiles * kWarp + lane;
  const int64_t first = int64_t(blockIdx.x / tiles) * kPeakPixels + slice * kSlicePixels;
  float values[kSlicePixels / kRun][kRun];
#pragma unroll
  for (int run = 0; run < kSlicePixels / kRun; ++run)
    load_gradient(shape, plan.runs, in, first / kRun + run, 0, output, output < shape.outputs, values[run]);
  int peak = 0;
#pragma unroll
  for (int i = 0; i < kSlicePixels; ++i) peak = greater(peak, __float_as_int(values[i / kRun][i % kRun]) & INT32_MAX);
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
  for (int unit = 0; unit < kStepUnits; ++unit)
    load_gradient(shape, plan.runs, in, step * kStepUnits + unit, 4 * word, output, exists, values[unit]);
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

// A block's bins, as [column][row of a thread][pair of planes][copy], so that a warp's lanes keep to banks of their
// own. Shared memory has no quick atomics of 64 bits, so each bin is two words.
struct Bins {
  const Plan& plan;
  unsigned *low, *high;

  __device__ __forceinline__ Bins(const Plan& plan, char* memory)
      : plan(plan), low(reinterpret_cast<unsigned*>(memory)), high(low + plan.block_bins()) {}

  __device__ __forceinline__ int place(int column, int plane, int copy) const {
    return ((column * 2 + plane % 2) * plan.plane_pairs + plane / 2) * plan.lane_copies + copy;
  }

  // All the low words go first, since each high one waits for its carry.
  template <int N>
  __device__ __forceinline__ void add(const int (&places)[N], const int64_t (&values)[N]) const {
    unsigned before[N];
#pragma unroll
    for (int i = 0; i < N; ++i) before[i] = atomicAdd(low + places[i], unsigned(values[i]));
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(high + places[i], unsigned((uint64_t(values[i]) + before[i]) >> 32));
  }

  __device__ __forceinline__ uint64_t total(int column, int plane) const {
    uint64_t sum = 0;
    for (int copy = 0; copy < plan.lane_copies; ++copy)
      sum += uint64_t(high[place(column, plane, copy)]) << 32 | low[place(column, plane, copy)];
    return sum;
  }
};

template <int kLimbs, int kOutputs>
__global__ void __launch_bounds__(kCoreBlock, 1)
    bin_planes(Geometry shape, const __grid_constant__ Plan plan, GradientOperands in, int slot_bits) {
  if constexpr (kHasTensorCores) {
    constexpr int kColumns = kLimbs * kOutputs;
    __shared__ float shares[kOutputs];
    __shared__ unsigned run_places[kMaxSpan / kRun + (1 + kExpectedStages) * kStageRuns];  // from the span's first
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
    const int64_t first_place = plan.runs.place(shape, first_stage * kStageRuns);
    for (int run = threadIdx.x; run < (stages + 1 + kExpectedStages) * kStageRuns; run += kCoreBlock)
      run_places[run] = unsigned(plan.runs.place(shape, first_stage * kStageRuns + run) - first_place);
    Ring<kColumns, decltype(source), true> ring(dynamic_shared<char>(), slot_bits, stages, source);

    const int depth = int(shape.depth()), channels = shape.group_channels();
    const int pair = (blockIdx.x % plan.row_tiles * kCoreBlock + threadIdx.x) / kStepUnits;
    const int own_k = pair / plan.plane_pairs, k = lesser(own_k, depth - 1), first_plane = pair % plan.plane_pairs * 2;
    const Plane planes[2] = {plane_at(plan, first_plane), plane_at(plan, first_plane + 1)};
    const uint4* own_indices =
        plan.indices + first_place + plan.runs.tap_place(shape, k / channels) + group * channels + k % channels;
    const unsigned* place = run_places + threadIdx.x % kStepUnits;
    uint4 next[2];
    const auto load_stage = [&] {
#pragma unroll
      for (int step = 0; step < 2; ++step, place += kStepUnits) {
        next[step] = __ldg(own_indices + *place);
        prefetch(own_indices + place[kExpectedStages * kStageRuns]);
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

    // The bins take the ring's place.
    uint8_t weights[kOutputs / 2];
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i)
      weights[i] = in.w[int64_t(first_output + lesser(own_column(i), outputs - 1)) * depth + k];
    const Bins bins(plan, dynamic_shared<char>() + kBarrierBytes);
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * plan.block_bins(); i += kCoreBlock) bins.low[i] = 0;
    __syncthreads();
    // Outputs past the last have sums of 0, and the bins of a plane past the last are never read.
    constexpr int kAtOnce = 8;
    const int copy = threadIdx.x & (plan.lane_copies - 1);
#pragma unroll
    for (int first = 0; first < kOutputs / 2; first += kAtOnce) {
      int places[kAtOnce];
      int64_t values[kAtOnce];
#pragma unroll
      for (int i = first; i < first + kAtOnce; ++i) {
        float sum = 0.f;
#pragma unroll
        for (int limb = kLimbs - 1; limb >= 0; --limb) sum = sum * 256.f + float(sums[limb * kOutputs / 2 + i]);
        places[i - first] = bins.place(weights[i] & (plan.columns - 1), first_plane + i / 2 % 2, copy);
        values[i - first] = __float2ll_rn(sum * shares[own_column(i)]);
      }
      if (own_k < depth) bins.add(places, values);
    }
    __syncthreads();
    unsigned long long* totals = plan.totals + blockIdx.x % plan.copies * plan.bins();
    for (int i = threadIdx.x; i < plan.bins(); i += kCoreBlock)
      if (const unsigned long long bin = bins.total(i / plan.planes, i % plan.planes)) atomicAdd(totals + i, bin);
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
  AMNN_TRY(plan.runs.lay_out(device, shape, in.x, plan.rows, plan.indices, plan.cleared));
  const int64_t chunks = ceil_div<int64_t>(shape.out_pixels(), kPeakPixels);
  AMNN_TRY(launch_early(device, find_peaks, chunks * ceil_div(shape.outputs, kWarp), kThreads, 0, shape, plan, in));
  const int64_t group_columns = plan.output_tiles * plan.outputs, columns = shape.groups * group_columns;
  AMNN_TRY(launch_items(device, split_limbs, 2 * plan.stages * 4 * columns, shape, plan, in, Divisor(columns),
                        Divisor(group_columns)));
  const auto kernel = !coarse              ? plan.outputs == 32 ? bin_planes<3, 32> : bin_planes<3, 16>
                      : plan.outputs == 64 ? bin_planes<2, 64>
                      : plan.outputs == 32 ? bin_planes<2, 32>
                                           : bin_planes<2, 16>;
  const int width = plan.limbs * plan.outputs,
            slot_bits = ring_slot_bits(width, device.shared_bytes - kCoreStaticBytes);
  const int shared_bytes =
      greater<int>(ring_bytes(width, slot_bits), kBarrierBytes + plan.block_bins() * sizeof(int64_t));
  AMNN_TRY(launch_early(device, kernel, plan.spans * shape.groups * plan.output_tiles * plan.row_tiles, kCoreBlock,
                        shared_bytes, shape, plan, in, slot_bits));
  return launch_items(device, to_float, plan.bins() * kWarp, plan, table, x_grid, out);
}

}  // namespace amnn
