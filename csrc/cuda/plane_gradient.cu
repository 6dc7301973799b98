// The table gradient on tensor cores, for an activation of few planes: for each code whether the index reaches it, or
// the index's bits and a constant.
//
// It is a matrix product over the pixels. A row is one plane of one tap, which a thread makes from the indices in
// registers. Its two rows belong to one tap, so that it loads those once. A column is one int8 limb of one
// output's gradient, scaled to that output's peak within a span of pixels. Each sum then joins the bin of its plane and
// its weight. All sums are integers, so their order does not matter. Pixels come in the order of runs.cuh.
//
// One span of one tile of outputs is a stream. Its blocks take equal shares of its tiles of rows, one after the other,
// so that a share can begin or end within a tile. The tensor cores bound the speed, and with few pixels the binning.
#include "table_gradient.cuh"
#include "tensor_cores.cuh"

namespace amnn {
namespace {

constexpr int kFewestOutputs = 8;
constexpr int kStagePixels = kStageTiles * kTileDepth, kStageRuns = kStagePixels / kRun;
constexpr int kLoadedStages = 2;  // whose indices a thread holds ahead of their use
constexpr int kMaxSpan = 8192;    // one peak then costs two limbs less than 1e-3 of the norm
constexpr int kPeakPixels = 256, kMinSpan = 2 * kPeakPixels;
constexpr int kStaticBytes = 2560;      // of shared memory, at most
constexpr int kTotalEntries = 1 << 15;  // over all copies, at least one of which is kept
constexpr int kMostCopiedBins = 1024;   // of which a block has a copy for each of a row's lanes
constexpr int kPlaneValue = -128;       // what a plane holds where it is not 0

bool uses_bits(const Table& table) { return table.by_bits && !table.skip_zeros; }

int plane_count(const Table& table) {
  int bits = 0;
  while (1 << bits < table.rows) ++bits;
  return uses_bits(table) ? bits + 1 : table.rows;
}

// Returns the number of blocks that should share each stream.
int fastest_sharing(const Device& device, int64_t streams, int row_tiles, int stages) {
  constexpr int kFewestBlocks = 8;  // with fewer, the streams that run at once would not fit into the cache
  constexpr int kStartStages = 8;   // that take as long as a block's start and its end
  constexpr int kTriedWaves = 8;
  const int64_t work = int64_t(row_tiles) * stages;
  const int64_t fewest_waves = ceil_div<int64_t>(streams * lesser(kFewestBlocks, row_tiles), device.multiprocessors);
  int64_t least_time = INT64_MAX, best = 1;
  for (int64_t waves = fewest_waves; waves < fewest_waves + kTriedWaves; ++waves) {
    const int64_t blocks = lesser(waves * device.multiprocessors / streams, work / kLoadedStages);
    const int64_t time = waves * (ceil_div(work, blocks) + kStartStages);
    if (time < least_time) least_time = time, best = blocks;
  }
  return int(best);
}

struct Plan {
  Runs runs;
  int planes, plane_pairs, by_bits, rows, columns;
  Divisor pairs_of_tap;
  int limbs, outputs, output_tiles, row_tiles;  // the last three are of a tile, and of a group
  int span, stream_blocks, copies, lane_copies, unit_bits;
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
        pairs_of_tap(plane_pairs),
        limbs(coarse ? 2 : 3) {
    for (outputs = coarse ? 64 : 32; outputs > 16 && outputs / 2 >= shape.group_outputs();) outputs /= 2;
    output_tiles = ceil_div(shape.group_outputs(), outputs);
    row_tiles = int(ceil_div<int64_t>(shape.depth() * 2 * plane_pairs, kCoreRows));
    const int64_t pixels = shape.out_pixels(), tiles = int64_t(shape.groups) * output_tiles;
    const int64_t fewest_spans = greater<int64_t>(ceil_div<int64_t>(pixels, kMaxSpan), 1);
    span = kMinSpan * int(greater<int64_t>(ceil_div(pixels, fewest_spans * kMinSpan), 1));
    stages = kLoadedStages * ceil_div<int64_t>(pixels, kLoadedStages * kStagePixels);
    spans = ceil_div<int64_t>(pixels, span);
    stream_blocks = fastest_sharing(device, greater<int64_t>(spans * tiles, 1), row_tiles, span / kStagePixels);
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

// A plane of four indices takes two instructions, which bring each one's answer into its highest bit and keep that.
struct Plane {
  uint32_t factor, addend;

  __device__ __forceinline__ uint32_t of(uint32_t indices) const { return (indices * factor + addend) & 0x80808080u; }
};

// Either kind of planes begins with the constant.
__device__ __forceinline__ Plane plane_at(const Plan& plan, int number) {
  if (number == 0) return {0, 0x80808080u};
  if (plan.by_bits) return {0x100u >> number, 0};
  return {1, (0x80u - number) * 0x01010101u};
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

// A thread's two rows in a tile of rows.
struct OwnRows {
  int k, first_plane;
  bool exist;

  __device__ __forceinline__ OwnRows(const Plan& plan, int depth, unsigned row_tile) {
    unsigned pair = (row_tile * kCoreBlock + threadIdx.x) / kStepUnits;
    first_plane = 2 * plan.pairs_of_tap.narrow_split(pair);
    exist = int(pair) < depth;
    k = lesser<int>(pair, depth - 1);
  }
};

// Adds a thread's sums to their bins. `weights` are those of the tile's first output, and `outputs` exist from there
// on. Any further ones have sums of 0, and the bins of a plane past the last are never read.
template <int kLimbs, int kOutputs>
__device__ __forceinline__ void bin_sums(const Bins& bins, const OwnRows& own, const uint8_t* weights, int depth,
                                         int outputs, const float* shares, const int (&sums)[kLimbs * kOutputs / 2]) {
  constexpr int kAtOnce = 8;
  uint8_t columns[kOutputs / 2];
#pragma unroll
  for (int i = 0; i < kOutputs / 2; ++i)
    columns[i] = __ldg(weights + (lesser(own_column(i), outputs - 1) * depth + own.k));
  const int copy = threadIdx.x & (bins.plan.lane_copies - 1);
#pragma unroll
  for (int first = 0; first < kOutputs / 2; first += kAtOnce) {
    int places[kAtOnce];
    int64_t values[kAtOnce];
#pragma unroll
    for (int i = first; i < first + kAtOnce; ++i) {
      float sum = 0.f;
#pragma unroll
      for (int limb = kLimbs - 1; limb >= 0; --limb) sum = sum * 256.f + float(sums[limb * kOutputs / 2 + i]);
      places[i - first] = bins.place(columns[i] & (bins.plan.columns - 1), own.first_plane + i / 2 % 2, copy);
      values[i - first] = __float2ll_rn(sum * shares[own_column(i)]);
    }
    if (own.exist) bins.add(places, values);
  }
}

template <int kLimbs, int kOutputs>
__global__ void __launch_bounds__(kCoreBlock, 1)
    bin_planes(const __grid_constant__ Geometry shape, const __grid_constant__ Plan plan, GradientOperands in,
               int slot_bits) {
  if constexpr (kHasTensorCores) {
    constexpr int kColumns = kLimbs * kOutputs;
    __shared__ float shares[kOutputs];
    __shared__ unsigned run_places[kMaxSpan / kRun + kLoadedStages * kStageRuns];  // from the span's first
    static_assert(sizeof(shares) + sizeof(run_places) <= kStaticBytes);
    const unsigned stream = blockIdx.x / plan.stream_blocks, tiles = shape.groups * plan.output_tiles;
    const int span = stream / tiles, tile = stream % tiles, group = tile / plan.output_tiles;
    const int outputs = shape.group_outputs() - tile % plan.output_tiles * kOutputs;
    const int first_output = (group + 1) * shape.group_outputs() - outputs;
    const int64_t first_stage = int64_t(span) * (plan.span / kStagePixels);
    const unsigned stages = unsigned(lesser<int64_t>(plan.span / kStagePixels, plan.stages - first_stage));

    // The block's share counts the stages of all tiles of rows.
    const int64_t rounds = int64_t(plan.row_tiles) * (stages / kLoadedStages), share = blockIdx.x % plan.stream_blocks;
    const unsigned begin = kLoadedStages * unsigned(rounds * share / plan.stream_blocks);
    const unsigned end = kLoadedStages * unsigned(rounds * (share + 1) / plan.stream_blocks);
    const char* digits = plan.digits + (tile * plan.stages + first_stage) * stage_bytes(kColumns);
    const auto source = [digits, begin, stages](unsigned number) {
      return Copy{digits + (begin + number) % stages * stage_bytes(kColumns), stage_bytes(kColumns)};
    };
    const int64_t first_place = plan.runs.place(shape, first_stage * kStageRuns);
    for (int run = threadIdx.x; run < (stages + kLoadedStages) * kStageRuns; run += kCoreBlock)
      run_places[run] = unsigned(plan.runs.place(shape, first_stage * kStageRuns + run) - first_place);
    const Bins bins(plan, dynamic_shared<char>() + ring_bytes(kColumns, slot_bits));
    for (int i = threadIdx.x; i < 2 * plan.block_bins(); i += kCoreBlock) bins.low[i] = 0;
    Ring<kColumns, decltype(source)> ring(dynamic_shared<char>(), slot_bits, end - begin, source);

    const int depth = int(shape.depth()), channels = shape.group_channels();
    const uint4* own_indices = nullptr;
    const unsigned* place = nullptr;
    uint4 next[kLoadedStages][2];
    const auto load_stage = [&](uint4(&units)[2]) {
#pragma unroll
      for (int step = 0; step < 2; ++step, place += kStepUnits) units[step] = __ldg(own_indices + *place);
    };
    const auto start_tile = [&](unsigned row_tile, unsigned stage) {
      const int k = OwnRows(plan, depth, row_tile).k;
      own_indices =
          plan.indices + first_place + plan.runs.tap_place(shape, k / channels) + group * channels + k % channels;
      place = run_places + stage * kStageRuns + threadIdx.x % kStepUnits;
#pragma unroll
      for (auto& units : next) load_stage(units);
    };
    start_tile(begin / stages, begin % stages);

    if (threadIdx.x < kOutputs) {
      const int output = first_output + lesser<int>(threadIdx.x, outputs - 1);
      const double size = double(plan.peaks[int64_t(span) * shape.outputs + output]) *
                          (in.w_grids.data ? in.w_grids.at(output, 0).scale : 1.f);
      shares[threadIdx.x] =
          size != 0 ? float(size / *plan.bound * (1 << plan.unit_bits) / (kPlaneValue * plan.limit())) : 0.f;
    }

    const uint8_t* weights = in.w + int64_t(first_output) * depth;
#pragma unroll 1
    for (unsigned row_tile = begin / stages, stage = begin; stage < end; ++row_tile) {
      const bool is_first = stage == begin;
      const int first_plane = OwnRows(plan, depth, row_tile).first_plane;
      const Plane planes[2] = {plane_at(plan, first_plane), plane_at(plan, first_plane + 1)};
      int sums[kColumns / 2] = {};
      const auto multiply_stage = [&](uint4(&units)[2]) {
        Fragment rows[kStageTiles];
#pragma unroll
        for (int step = 0; step < 2; ++step)
#pragma unroll
          for (int row = 0; row < 2; ++row) {
            const uint4 unit = units[step];
            rows[2 * step][row] = planes[row].of(unit.x), rows[2 * step][2 + row] = planes[row].of(unit.y);
            rows[2 * step + 1][row] = planes[row].of(unit.z), rows[2 * step + 1][2 + row] = planes[row].of(unit.w);
          }
        load_stage(units);
        ring.template multiply<kStageTiles>(rows, sums);
      };
      const unsigned tile_end = lesser(end, (row_tile + 1) * stages);
#pragma unroll 1
      for (; stage < tile_end; stage += kLoadedStages) {
#pragma unroll
        for (auto& units : next) multiply_stage(units);
      }
      if (stage < end) start_tile(row_tile + 1, 0);
      if (is_first) __syncthreads();  // for the shares
      bin_sums<kLimbs, kOutputs>(bins, OwnRows(plan, depth, row_tile), weights, depth, outputs, shares, sums);
    }

    __syncthreads();
    unsigned long long* totals = plan.totals + blockIdx.x % plan.copies * plan.bins();
    for (int i = threadIdx.x; i < plan.bins(); i += kCoreBlock)
      if (const unsigned long long bin = bins.total(i / plan.planes, i % plan.planes)) atomicAdd(totals + i, bin);
  }
}

// A code's total is that of its plane less that of the next one. By bits, each bit's total stands in the row of that
// bit alone, and row 0 makes up the constant's. Every table that is linear in the bits has the same inner product with
// this as with the true gradient. A warp takes one bin, and its lanes the copies. Each thread also takes one entry, in
// case no bin belongs to that.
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
    if (!plan.by_bits && plane + 1 < plan.planes) total -= bins[plane + 1];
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
  const int width = plan.limbs * plan.outputs, bin_bytes = plan.block_bins() * sizeof(int64_t);
  const int slot_bits = ring_slot_bits(width, device.shared_bytes - kStaticBytes - bin_bytes);
  AMNN_TRY(launch_early(device, kernel, plan.spans * shape.groups * plan.output_tiles * plan.stream_blocks, kCoreBlock,
                        ring_bytes(width, slot_bits) + bin_bytes, shape, plan, in, slot_bits));
  return launch_items(device, to_float, plan.bins() * kWarp, plan, table, x_grid, out);
}

}  // namespace amnn
