// The table gradient of a large layer without groups. It bins like table_gradient.cu, but walks over the input, so that
// it can skip the most frequent index. That row of the table is each output's total less the other rows.
//
// A span is whole rows of the output, laid end to end as a line of slots and cut into runs of 16. A strand is what one
// channel shows to `kTaps` neighbouring taps along that line. A 3x3 layer without a stride has three taps to a strand,
// so one test of an index guards three atomics. Its rows have two more slots than outputs, unless they fit a run 1, 2
// or 4 times without those. The two border columns, which mostly hold padding, are then kept apart and tested together.
// Any other layer has one tap to a strand. Indices are stored XOR the skipped one. A run's gradients are 16 bits each
// and share a step, which halves the traffic from L2 and costs about 2e-5 of the norm. A block adds up its bins by
// column, in a fixed order, before they join the totals.
//
// Shared atomics and the tests bound the speed, and for layers with few pixels the emptying of the bins.
#include "table_gradient.cuh"

namespace amnn {
namespace {

constexpr int kBlock = 1024, kWarps = kBlock / kWarp;
constexpr int kMostSpanPixels = 1 << 16;  // with more, a gradient would keep fewer than 14 bits
constexpr int kFewestPixels = 1024, kFewestOutputs = 24;
constexpr int kEmptyingSlots = 2000;  // that take as long as a block needs to empty its bins
constexpr int kSamples = 1024;        // of the indices, to find the most frequent one
constexpr int kTapBytes = kTableSide * kBinStride * sizeof(int);
constexpr int kOwners = kWideTaps * kWarp;  // of a job's bins; each is one tap of one lane

// A job's owners are sorted by their columns, so that a warp can add up neighbours before they join the totals.
struct Owner {
  uint8_t column, number;
  float share;  // of a total, for each unit of its bins
  int sum;
};

// Returns the slots of a row of this many outputs whose borders are kept apart, or 0 if that saves no slots.
int short_pitch(int out_w) {
  for (int pitch = 4; pitch <= kRun; pitch *= 2)
    if (out_w == pitch || out_w + 1 == pitch) return pitch;
  return 0;
}

struct Plan : Binning {
  bool has_short_rows;
  int taps, pitch, span_rows, span_runs;
  int strands, strand_tiles, output_tiles;
  int64_t jobs;
  unsigned row_bytes[4];  // of the bins, in each byte of a word; as constants they would be loaded for every slot
  Divisor by_pitch, by_span_runs, by_height, by_outputs, by_quads, by_strand_tiles, by_output_tiles;
  uint4* indices;    // [run][strand]
  uint2* borders;    // of short rows, [run][strand]: a byte for each row, on the left and on the right
  uint4* gradients;  // [run][half][output]
  uint16_t* steps;   // [run][output]
  Owner* owners;     // [job][place]

  Plan(const Device& device, const Geometry& shape, const Table& table, Workspace& workspace) : Binning(table) {
    taps = has_rows_of_taps(shape) ? kRowTaps : 1;
    has_short_rows = taps == kRowTaps && short_pitch(shape.out_w);
    pitch = has_short_rows ? short_pitch(shape.out_w) : shape.out_w + taps - 1;
    strands = int(shape.depth() / taps);
    strand_tiles = ceil_div(strands, kWideTaps / taps);
    output_tiles = ceil_div(shape.outputs, kWarp);
    span_rows = fastest_span_rows(device, shape);
    span_runs = ceil_div(span_rows * pitch, kRun);
    lay_out(shape, span_rows * shape.out_w, workspace);
    jobs = spans * output_tiles * strand_tiles;
    for (int byte = 0; byte < 4; ++byte) row_bytes[byte] = unsigned(kBinStride * sizeof(int)) << 8 * byte;
    by_pitch = pitch;
    by_span_runs = span_runs;
    by_height = shape.out_h;
    by_outputs = shape.outputs;
    by_quads = strands / 4;
    by_strand_tiles = strand_tiles;
    by_output_tiles = output_tiles;
    indices = workspace.take<uint4>(runs() * strands);
    borders = workspace.take<uint2>(has_short_rows ? runs() * strands : 0);
    gradients = workspace.take<uint4>(runs() * 2 * shape.outputs);
    steps = workspace.take<uint16_t>(runs() * shape.outputs);
    sums = workspace.take<int>(spans * shape.outputs);
    skipped = workspace.take<int>(1);
    owners = workspace.take<Owner>(jobs * kOwners);
  }

  int fastest_span_rows(const Device& device, const Geometry& shape) const {
    constexpr int kTriedCounts = 64;
    const int64_t all_rows = int64_t(shape.batch) * shape.out_h;
    const int64_t fewest = ceil_div<int64_t>(all_rows, kMostSpanPixels / shape.out_w);
    int64_t best = 0, least = INT64_MAX;
    for (int64_t count = fewest; count < fewest + kTriedCounts; ++count) {
      const int64_t height = ceil_div(all_rows, count);
      const int64_t waves = ceil_div<int64_t>(count * output_tiles * strand_tiles, device.multiprocessors);
      const int64_t time = waves * (height * pitch + kEmptyingSlots);
      if (time < least) least = time, best = height;
    }
    return int(best);
  }

  AMNN_INLINE int64_t runs() const { return spans * span_runs; }
};

// Walks over the slots of one run.
struct Slot {
  int64_t span;
  int row, column, end_row;  // rows count over all images

  __device__ __forceinline__ Slot(const Geometry& shape, const Plan& plan, int64_t run) : span(run) {
    unsigned place = unsigned(plan.by_span_runs.split(span)) * kRun;
    column = plan.by_pitch.narrow_split(place);
    row = int(span) * plan.span_rows + place;
    end_row = lesser(int(span + 1) * plan.span_rows, shape.batch * shape.out_h);
  }
  __device__ __forceinline__ bool exists() const { return row < end_row; }
  __device__ __forceinline__ void advance(const Plan& plan) {
    if (++column == plan.pitch) column = 0, ++row;
  }
};

// A whole block calls this.
__device__ __forceinline__ void find_skipped(const Geometry& shape, const Plan& plan, const uint8_t* x) {
  static_assert(kThreads == kTableSide);
  __shared__ int counts[kTableSide];
  counts[threadIdx.x] = 0;
  __syncthreads();
  constexpr uint64_t kScatter = 2654435761;  // a prime
#pragma unroll
  for (int first = 0; first < kSamples; first += kThreads)
    atomicAdd(counts + (x[(first + threadIdx.x) * kScatter % (shape.in_pixels() * shape.channels)] & (plan.rows - 1)),
              1);
  __syncthreads();
  const int key = counts[threadIdx.x] * kTableSide + threadIdx.x;
  const int most = block_reduce(key, [](int a, int b) { return greater(a, b); });
  if (threadIdx.x == 0) *plan.skipped = most % kTableSide;
}

// A thread takes one run of four strands, which are neighbouring channels.
__global__ void line_up_indices(Geometry shape, Plan plan, const uint8_t* x) {
  await_earlier_kernels();
  int64_t run = item_index();
  const int strand = int(plan.by_quads.split(run)) * 4;
  if (run >= plan.runs()) return;
  x += shape.tap_offset(strand / shape.channels * plan.taps) * shape.channels + strand % shape.channels;
  const uint32_t skipped = *plan.skipped * 0x01010101u, used_bits = (plan.rows - 1) * 0x01010101u;
  const auto read = [&](const Slot& slot, int column) {
    unsigned image = slot.row;
    const int out_row = plan.by_height.narrow_split(image);
    const int64_t line = int64_t(image) * shape.height + out_row * shape.stride_h;
    const uint8_t* at = x + (line * shape.width + column) * shape.channels;
    return slot.exists() && column < shape.width ? (__ldg(reinterpret_cast<const uint32_t*>(at)) ^ skipped) & used_bits
                                                 : 0;
  };
  Slot slot(shape, plan, run);
  Slot row = slot;
  uint32_t words[kRun / 4][4];
#pragma unroll
  for (int i = 0; i < kRun; ++i, slot.advance(plan))
    words[i / 4][i % 4] = read(slot, plan.has_short_rows ? slot.column + 1 : slot.column * shape.stride_w);
#pragma unroll
  for (auto& square : words) transpose_bytes(square);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    plan.indices[run * plan.strands + strand + i] = make_uint4(words[0][i], words[1][i], words[2][i], words[3][i]);
  if (!plan.has_short_rows) return;

  uint32_t left[4] = {}, right[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i, ++row.row)
    if (i * plan.pitch < kRun) left[i] = read(row, 0), right[i] = read(row, plan.pitch + 1);
  transpose_bytes(left);
  transpose_bytes(right);
#pragma unroll
  for (int i = 0; i < 4; ++i) plan.borders[run * plan.strands + strand + i] = {left[i], right[i]};
}

// Stores one run of one output's gradient, and returns its sum.
__device__ __forceinline__ int line_up_run(const Geometry& shape, const Plan& plan, const GradientOperands& in,
                                           int64_t run, int output) {
  Slot slot(shape, plan, run);
  float values[kRun];
  with_float_type(in.dtype, [&](auto* type) {
    const auto* grad = static_cast<const std::remove_pointer_t<decltype(type)>*>(in.grad) + output;
#pragma unroll
    for (int i = 0; i < kRun; ++i, slot.advance(plan)) {
      const int64_t pixel = int64_t(slot.row) * shape.out_w + slot.column;
      values[i] = slot.exists() && slot.column < shape.out_w ? float(grad[pixel * shape.outputs]) : 0.f;
    }
  });
  float peak = 0.f;
#pragma unroll
  for (float value : values) peak = fmaxf(peak, fabsf(value));
  const double gain = fixed_point_gain(plan.norms[slot.span * shape.outputs + output]);
  const int step = greater(__double2int_ru(peak * gain * (1.0 / INT16_MAX)), 1);
  const double own_gain = gain / step;
  unsigned words[kRun / 2];
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    const int first = __double2int_rn(values[i] * own_gain);
    const int second = __double2int_rn(values[i + 1] * own_gain);
    words[i / 2] = __byte_perm(first, second, 0x5410);
    sum += first + second;
  }
  plan.gradients[2 * run * shape.outputs + output] = make_uint4(words[0], words[1], words[2], words[3]);
  plan.gradients[(2 * run + 1) * shape.outputs + output] = make_uint4(words[4], words[5], words[6], words[7]);
  plan.steps[run * shape.outputs + output] = uint16_t(step);
  return sum * step;
}

// A thread takes one run of one output. The first block also finds the index to skip.
__global__ void line_up_gradients(Geometry shape, Plan plan, GradientOperands in) {
  __shared__ int run_sums[kThreads];
  await_earlier_kernels();
  if (blockIdx.x == 0) find_skipped(shape, plan, in.x);
  int64_t run = item_index();
  const int output = int(plan.by_outputs.split(run));
  run_sums[threadIdx.x] = run < plan.runs() ? line_up_run(shape, plan, in, run, output) : 0;
  __syncthreads();

  // With few outputs, all runs would queue for the same few sums. So an output's first thread in a span adds for all.
  int64_t span = run;
  const int64_t run_in_span = plan.by_span_runs.split(span);
  if (run >= plan.runs() || (threadIdx.x >= shape.outputs && run_in_span > 0)) return;
  const int64_t end = lesser<int64_t>(kThreads, threadIdx.x + (plan.span_runs - run_in_span) * shape.outputs);
  int sum = 0;
  for (int thread = threadIdx.x; thread < end; thread += shape.outputs) sum += run_sums[thread];
  atomicAdd(plan.sums + span * shape.outputs + output, sum);
}

__device__ __forceinline__ void add_to_shared(unsigned address, int value) {
  asm volatile("red.shared.add.s32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// It takes no branch, which an `if` around `atomicAdd` would.
__device__ __forceinline__ void add_unless_zero(unsigned long long* total, float value) {
  asm volatile("{ .reg .pred p; setp.neu.f32 p, %2, 0f00000000; @p red.global.add.u64 [%0], %1; }" ::"l"(total),
               "l"(__float2ll_rn(value)), "f"(value)
               : "memory");
}

__device__ __forceinline__ int first_of(unsigned word, int step) { return short(word) * step; }
__device__ __forceinline__ int second_of(unsigned word, int step) { return (int(word) >> 16) * step; }

// Adds the gradients of some of a slot's taps to the bins of its index, unless that is 0. All lanes have the same
// index.
__device__ __forceinline__ void bin_slot(const Plan& plan, unsigned indices, int byte, unsigned bins, const int* own,
                                         int first_tap, int end_tap) {
  if (!(indices & 0xffu << 8 * byte)) return;
  const unsigned at = __dp4a(indices, plan.row_bytes[byte], bins);
#pragma unroll
  for (int tap = first_tap; tap < end_tap; ++tap) add_to_shared(at + tap * kTapBytes, own[-tap]);
}

// A slot is one column to the right of its output, and leaves out the taps whose outputs would lie in another row.
template <int kPitch>
__device__ __forceinline__ void bin_short_rows(const Plan& plan, const unsigned (&quads)[4], uint2 sides, unsigned bins,
                                               const int* values) {
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    bin_slot(plan, quads[i / 4], i % 4, bins, values + i + 1, (i + 1) % kPitch ? 0 : 1,
             i % kPitch ? kRowTaps : kRowTaps - 1);
  if (!(sides.x | sides.y)) return;
#pragma unroll
  for (int row = 0; row < kRun / kPitch; ++row) {
    bin_slot(plan, sides.x, row, bins, values + row * kPitch, 0, 1);
    bin_slot(plan, sides.y, row, bins, values + (row + 1) * kPitch + 1, kRowTaps - 1, kRowTaps);
  }
}

// Bins a span for one output and the strands from `first_strand` on. Each warp takes a stretch of the runs.
template <int kTaps, int kShortPitch>
__device__ __forceinline__ void bin_span(const Plan& plan, int outputs, int64_t span, int output, int first_strand) {
  constexpr int kStrands = kWideTaps / kTaps, kEarlier = 2;
  const int warp = uniform(threadIdx.x / kWarp);
  const int begin = plan.span_runs * warp / kWarps, end = plan.span_runs * (warp + 1) / kWarps;
  const int64_t first_run = span * plan.span_runs + begin;
  const uint4* gradients = plan.gradients + 2 * first_run * outputs + output;
  const uint16_t* steps = plan.steps + first_run * outputs + output;
  const uint4* indices = plan.indices + first_run * plan.strands + first_strand;
  const uint2* borders = plan.borders + first_run * plan.strands + first_strand;
  const unsigned bins = unsigned(__cvta_generic_to_shared(dynamic_shared<int>() + threadIdx.x % kWarp));
  int values[kEarlier + kRun] = {};
  if (kTaps > 1 && !kShortPitch && begin > 0) {
    values[kRun] = first_of(gradients[-outputs].w, steps[-outputs]);
    values[kRun + 1] = second_of(gradients[-outputs].w, steps[-outputs]);
  }
#pragma unroll 1
  for (int run = begin; run < end; ++run, gradients += 2 * outputs, steps += outputs, indices += plan.strands) {
    const uint4 low = __ldg(gradients), high = __ldg(gradients + outputs);
    const int step = __ldg(steps);
    uint4 strands[kStrands];
#pragma unroll
    for (int i = 0; i < kStrands; ++i) strands[i] = first_strand + i < plan.strands ? __ldg(indices + i) : uint4{};
    uint2 sides[kStrands];
    if constexpr (kShortPitch > 0) {
#pragma unroll
      for (int i = 0; i < kStrands; ++i) sides[i] = first_strand + i < plan.strands ? __ldg(borders + i) : uint2{};
      borders += plan.strands;
    }
    const unsigned words[kRun / 2] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    values[0] = values[kRun];
    values[1] = values[kRun + 1];
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      values[kEarlier + i] = i % 2 ? second_of(words[i / 2], step) : first_of(words[i / 2], step);
#pragma unroll
    for (int strand = 0; strand < kStrands; ++strand) {
      const unsigned quads[4] = {strands[strand].x, strands[strand].y, strands[strand].z, strands[strand].w};
      const unsigned own_bins = bins + strand * kTaps * kTapBytes;
      if constexpr (kShortPitch > 0) {
        bin_short_rows<kShortPitch>(plan, quads, sides[strand], own_bins, values + kEarlier);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) bin_slot(plan, quads[i / 4], i % 4, own_bins, values + kEarlier + i, 0, kTaps);
      }
    }
  }
}

// A span, 32 outputs and the strands of six taps. Lanes past the last output repeat it, with a share of 0.
struct Job {
  int span, first_output, first_strand;

  __device__ __forceinline__ Job(const Plan& plan, unsigned number) {
    first_strand = plan.by_strand_tiles.narrow_split(number) * (kWideTaps / plan.taps);
    first_output = plan.by_output_tiles.narrow_split(number) * kWarp;
    span = number;
  }
};

// A block takes a job, and a thread an owner.
__global__ void sort_owners(Geometry shape, Plan plan, GradientOperands in) {
  constexpr int kColumnBits = 8;
  __shared__ unsigned lanes_with_bit[kWideTaps][kColumnBits];
  await_earlier_kernels();
  const Job job(plan, blockIdx.x);
  const int own_output = job.first_output + threadIdx.x % kWarp, output = lesser(own_output, shape.outputs - 1);
  const int bin = threadIdx.x / kWarp, own_strand = job.first_strand + bin / plan.taps;
  const int strand = lesser(own_strand, plan.strands - 1), channel = strand % shape.channels;
  const int tap = strand / shape.channels * plan.taps + bin % plan.taps;
  const int column = in.w[output * shape.depth() + tap * shape.channels + channel] & (plan.columns - 1);
#pragma unroll
  for (int bit = 0; bit < kColumnBits; ++bit) {
    const unsigned lanes = __ballot_sync(kAllLanes, column >> bit & 1);
    if (threadIdx.x % kWarp == 0) lanes_with_bit[bin][bit] = lanes;
  }
  const int64_t at = int64_t(job.span) * shape.outputs + output;
  const int share =
      column_share(plan.norms[at], in.w_grids.data ? in.w_grids.at(output, channel).scale : 1.f, *plan.bound);
  const bool exists = own_output == output && own_strand == strand;
  __syncthreads();
  int place = 0;
#pragma unroll
  for (int other = 0; other < kWideTaps; ++other) {
    // It compares with all of a warp's columns at once, from the lowest bit up. Equal ones keep their order.
    unsigned earlier = other == bin ? (1u << threadIdx.x % kWarp) - 1 : other < bin ? ~0u : 0;
#pragma unroll
    for (int bit = 0; bit < kColumnBits; ++bit) {
      const unsigned own = -(column >> bit & 1), others = lanes_with_bit[other][bit];
      earlier = (own & ~others) | (earlier & ~(own ^ others));
    }
    place += __popc(earlier);
  }
  plan.owners[int64_t(blockIdx.x) * kOwners + place] = {
      uint8_t(column), uint8_t(threadIdx.x), exists ? ldexpf(float(share), -plan.shift) : 0.f, plan.sums[at]};
}

// Moves the bins of the warp's owners into the totals, and leaves them at 0. A lane takes every 32nd row.
__device__ __forceinline__ void empty_bins(const Plan& plan, const Owner* owners) {
  constexpr int kLaneRows = kTableSide / kWarp, kWarpOwners = kOwners / kWarps;
  const int lane = threadIdx.x % kWarp;
  owners += threadIdx.x / kWarp * kWarpOwners;
  float merged[kLaneRows] = {};
#pragma unroll 2
  for (int i = 0; i < kWarpOwners; ++i) {
    const Owner owner = owners[i];
    int* bins = dynamic_shared<int>() + (owner.number / kWarp * kTableSide + lane) * kBinStride + owner.number % kWarp;
    int values[kLaneRows], others = 0;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      values[row] = atomicExch(bins + row * kWarp * kBinStride, 0);
      others += values[row];
    }
    others = warp_total(others);
    if (lane == 0) values[0] += owner.sum - others;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) merged[row] = __fmaf_rn(float(values[row]), owner.share, merged[row]);
    if (i + 1 < kWarpOwners && owners[i + 1].column == owner.column) continue;
    unsigned long long* totals =
        plan.totals + (blockIdx.x % plan.copies * plan.columns + owner.column) * plan.rows + lane;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      add_unless_zero(totals + row * kWarp, merged[row]);
      merged[row] = 0;
    }
  }
}

template <int kTaps, int kShortPitch>
__global__ void __launch_bounds__(kBlock, 1) bin_strands(Plan plan, int outputs) {
  constexpr int kOwnerWords = kOwners * sizeof(Owner) / sizeof(int);
  __shared__ Owner owners[kOwners];
  for (int i = threadIdx.x; i < kWideTaps * kTableSide * kBinStride / 4; i += kBlock) dynamic_shared<int4>()[i] = {};
  await_earlier_kernels();
  for (unsigned number = blockIdx.x; number < plan.jobs; number += gridDim.x) {
    const Job job(plan, number);
    const int* owner_words = reinterpret_cast<const int*>(plan.owners + int64_t(number) * kOwners);
    const int owner_word = __ldg(owner_words + lesser<int>(threadIdx.x, kOwnerWords - 1));
    __syncthreads();
    bin_span<kTaps, kShortPitch>(plan, outputs, job.span,
                                 lesser<int>(job.first_output + threadIdx.x % kWarp, outputs - 1), job.first_strand);
    if (threadIdx.x < kOwnerWords) reinterpret_cast<int*>(owners)[threadIdx.x] = owner_word;
    __syncthreads();
    empty_bins(plan, owners);
  }
}

}  // namespace

bool suits_skipping(const Device& device, const Geometry& shape) {
  const bool is_large = shape.out_pixels() >= kFewestPixels && shape.outputs >= kFewestOutputs;
  const bool is_countable = shape.out_w <= kMostSpanPixels && shape.in_pixels() < INT32_MAX / 2 &&
                            shape.depth() * shape.outputs < INT32_MAX / 2;
  return shape.groups == 1 && shape.channels % 4 == 0 && is_large && is_countable && fits_wide_bins(device, kTableSide);
}

int64_t skipping_gradient_bytes(const Device& device, const Geometry& shape, const Table& table) {
  Workspace workspace{};
  Plan(device, shape, table, workspace);
  return workspace.bytes;
}

int skipping_gradient(const Device& device, const Geometry& shape, const GradientOperands& in, const Table& table,
                      const Grid* x_grid, char* memory, float* out) {
  Workspace workspace{memory};
  const Plan plan(device, shape, table, workspace);
  AMNN_TRY(start_binning(device, shape, in, plan));
  AMNN_TRY(launch_items(device, line_up_gradients, plan.runs() * shape.outputs, shape, plan, in));
  AMNN_TRY(launch_items(device, line_up_indices, plan.runs() * (plan.strands / 4), shape, plan, in.x));
  AMNN_TRY(launch_early(device, sort_owners, plan.jobs, kOwners, 0, shape, plan, in));
  const auto kernel = plan.taps == 1         ? bin_strands<1, 0>
                      : !plan.has_short_rows ? bin_strands<kRowTaps, 0>
                      : plan.pitch == 4      ? bin_strands<kRowTaps, 4>
                      : plan.pitch == 8      ? bin_strands<kRowTaps, 8>
                                             : bin_strands<kRowTaps, 16>;
  AMNN_TRY(launch_early(device, kernel, lesser<int64_t>(plan.jobs, device.multiprocessors), kBlock,
                        bin_bytes(kWideTaps, kTableSide), plan, shape.outputs));
  return finish_binning(device, plan, table, x_grid, out);
}

}  // namespace amnn
