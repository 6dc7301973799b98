// The sums of wide.h with block scales, for a table in int8 factors, on tensor cores.
//
// A thread block takes 256 pixels and a tile of outputs. A step is one block of channels at one tap, in slices of 32
// channels. Its exact sum is made level by level, and then scaled and added to the total in float32. The weights'
// planes lie as stages of tensor_cores.cuh, [group][tile of outputs][step][pack][slice], and their scales as
// [...][step][output].
//
// The lookups and the scaling bound the speed.
#include "block_sums.cuh"
#include "lookups.cuh"

namespace amnn {
namespace {

// Sums of 64 bits leave a thread the registers for half as many.
template <typename Part>
constexpr int kColumnsFor = 64 * sizeof(int) / sizeof(Part);

struct Job {
  WideProduct product;
  Packs packs;
  int columns, output_tiles, blocks, steps, slices;  // the last is of a step
  int replicas, slot_bits;
  Divisor by_slices, by_packs;
  char* features;
  float* w_scales;

  Job(const Device& device, const WideProduct& product, const BlockFactors& factors, Workspace& workspace)
      : product(product), packs(factors.planes, factors.widths, factors.levels, factors.is_by_level) {
    const Geometry& shape = product.shape;
    columns = product.dtype == kInt32 ? kColumnsFor<int> : kColumnsFor<int64_t>;
    output_tiles = ceil_div(shape.group_outputs(), columns);
    blocks = block_count(product);
    steps = blocks * shape.taps();
    slices = ceil_div(lesser(product.block, shape.group_channels()), kTileDepth);
    by_slices = slices;
    by_packs = packs.count;
    replicas = kWarp;
    while (packs.shared_bytes(replicas) + ring_bytes(columns, kShortRing) > device.shared_bytes) replicas /= 2;
    slot_bits = ring_slot_bits(columns, device.shared_bytes - packs.shared_bytes(replicas));
    features = workspace.take<char>(streams() * stages() * stage_bytes(columns));
    w_scales = workspace.take<float>(streams() * steps * columns);
  }

  AMNN_INLINE int64_t streams() const { return int64_t(product.shape.groups) * output_tiles; }
  AMNN_INLINE int stages() const { return steps * packs.count * slices; }
  AMNN_INLINE int channels_of(int block) const {
    return lesser(product.block, product.shape.group_channels() - block * product.block);
  }
};

// A thread takes one half of a slice for one output. That is a word of each lane's eight channels.
template <int kColumns>
__global__ void expand_blocks(const __grid_constant__ Job job) {
  await_earlier_kernels();
  const WideProduct& product = job.product;
  const Geometry& shape = product.shape;
  const int half = threadIdx.x % 2, in_tile = threadIdx.x / 2 % kColumns;
  int64_t stream_step = item_index() / (2 * kColumns);
  const int slice = int(job.by_slices.split(stream_step));
  const int64_t stream = stream_step / job.steps;
  if (stream >= job.streams()) return;
  const int step = int(stream_step - stream * job.steps), block = step / shape.taps(), tap = step % shape.taps();
  const int in_group = lesser(int(stream % job.output_tiles) * kColumns + in_tile, shape.group_outputs() - 1);
  const int64_t output_tap = (stream / job.output_tiles * shape.group_outputs() + in_group) * shape.taps() + tap;
  if (slice == 0 && half == 0)
    job.w_scales[stream_step * kColumns + in_tile] = product.w_blocks[output_tap * job.blocks + block];

  const int first = slice * kTileDepth + 4 * half, count = job.channels_of(block) - first;
  const uint8_t* weights = product.w + output_tap * shape.group_channels() + block * product.block + first;
  int indices[4][4];
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) load(weights + 8 * lane, 1, count - 8 * lane, indices[lane]);
  char* out = job.features + (stream_step * job.packs.count * job.slices + slice) * stage_bytes(kColumns) +
              place_in_tile(LaneSums<kColumns>::column_of(in_tile), half);
  for (int pack = 0; pack < job.packs.count; ++pack, out += job.slices * stage_bytes(kColumns)) {
    uint32_t found[4][4];
#pragma unroll
    for (int lane = 0; lane < 4; ++lane)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        found[lane][i] = 8 * lane + i < count ? job.packs.word(true, pack, indices[lane][i]) : 0;
    store_planes(found, job.packs.planes[pack], kColumns, out);
  }
}

// Reads the lane's eight bytes of a slice for both of its rows. Those past the first `count` read as 0.
__device__ __forceinline__ void load_fragment(const uint8_t* bytes, const int64_t (&rows)[2], int count,
                                              Fragment& out) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const uint8_t* own = bytes + rows[row];
    uint2 words{};
    if (is_whole_pack<uint8_t, 8>(own, 1, count)) {
      words = __ldg(reinterpret_cast<const uint2*>(own));
    } else {
#pragma unroll 1
      for (int i = 0; i < lesser(count, 8); ++i) (i < 4 ? words.x : words.y) |= uint32_t(own[i]) << i % 4 * 8;
    }
    out[row] = words.x;
    out[2 + row] = words.y;
  }
}

// `Part` holds the sum of one step.
template <typename Part>
__global__ void __launch_bounds__(kCoreBlock, 1) sum_blocks(const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores) {
    constexpr int kColumns = kColumnsFor<Part>, kLaneColumns = kColumns / 4;
    constexpr bool kIsWide = sizeof(Part) > sizeof(int);
    const WideProduct& product = job.product;
    const Geometry& shape = product.shape;
    const Packs& packs = job.packs;
    const unsigned streams = unsigned(job.streams()), stream = blockIdx.x % streams;
    const auto source = [&job, stream](unsigned stage) {
      unsigned step = job.by_slices.narrow_quotient(stage);
      const int pack = job.by_packs.narrow_split(step);
      return Copy{job.features + (int64_t(stream) * job.stages() + stage) * stage_bytes(kColumns),
                  job.packs.planes[pack] * tile_bytes(kColumns)};
    };
    char* ring_memory = dynamic_shared<char>() + packs.shared_bytes(job.replicas);
    Ring<kColumns, decltype(source)> ring(ring_memory, job.slot_bits, job.stages(), source);
    packs.spread(dynamic_shared<uint32_t>(), job.replicas);
    __syncthreads();

    const int group = stream / job.output_tiles, quarter = threadIdx.x % 4;
    const int64_t first_pixel = int64_t(blockIdx.x / streams) * kCoreRows + first_own_row();
    int64_t runs[2], x_rows[2];  // a run is one group's channels at one pixel
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      runs[row] = shape.corner(lesser(first_pixel + 8 * row, shape.out_pixels() - 1)) * shape.groups + group;
      x_rows[row] = runs[row] * shape.group_channels() + 8 * quarter;
    }
    const unsigned stride = job.replicas * sizeof(uint32_t);
    const unsigned first_pack = shared_address(dynamic_shared<uint32_t>() + (threadIdx.x & (job.replicas - 1)));
    const float* w_scales = job.w_scales + int64_t(stream) * job.steps * kColumns + quarter * kLaneColumns;
    float totals[2][kLaneColumns] = {};

    // Adds the step of one block at the tap that lies `moved` pixels from the first.
    const auto add_step = [&](int block, int64_t moved) {
      const int64_t first = moved * shape.channels + block * product.block;
      const float* x_scales = product.x_blocks + moved * shape.groups * job.blocks + block;
      const float row_scales[2] = {__ldg(x_scales + runs[0] * job.blocks), __ldg(x_scales + runs[1] * job.blocks)};
      const auto column_scales = *reinterpret_cast<const Pack<float, kLaneColumns>*>(w_scales);
      w_scales += kColumns;
      LaneSums<kColumns> sums;
      Part higher_levels[kColumns / 2] = {};
      Fragment indices, kept;
#pragma unroll 1
      for (int pack = 0; pack < packs.count; ++pack) {
        const int shift = packs.shifts[pack];
        if (kIsWide && shift) {
#pragma unroll
          for (int i = 0; i < kColumns / 2; ++i) higher_levels[i] = (higher_levels[i] + sums.all[i]) << shift;
          sums = {};
        } else {
          sums.shift(shift);
        }
#pragma unroll 1
        for (int slice = 0; slice < job.slices; ++slice) {
          if (pack == 0 || job.slices > 1) {
            const int count = job.channels_of(block) - slice * kTileDepth - 8 * quarter;
            load_fragment(product.x + first + slice * kTileDepth, x_rows, count, indices);
            if (product.active) load_fragment(product.active + first + slice * kTileDepth, x_rows, count, kept);
          }
          with_plane_count(packs.planes[pack], [&](auto planes) {
            constexpr int kPlanes = decltype(planes)::value;
            Fragment rows[kStageTiles];
            const unsigned own_pack = first_pack + pack * kTableSide * stride;
            if (product.active)
              look_up<kPlanes>(indices, own_pack, stride, rows,
                               [&](int word, int byte) { return kept[word] >> 8 * byte & 1; });
            else
              look_up<kPlanes>(indices, own_pack, stride, rows);
            ring.template multiply<kPlanes>(rows, sums.all);
          });
        }
      }
#pragma unroll
      for (int row = 0; row < 2; ++row)
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i) {
          const Part part = (higher_levels[sums.place_of(row, i)] + sums.at(row, i)) * packs.unit;
          totals[row][i] += float(part) * (row_scales[row] * column_scales.at[i]);
        }
    };
#pragma unroll 1
    for (int block = 0; block < job.blocks; ++block)
#pragma unroll 1
      for (int tap_h = 0; tap_h < shape.kernel_h; ++tap_h)
#pragma unroll 1
        for (int tap_w = 0; tap_w < shape.kernel_w; ++tap_w)
          add_step(block, int64_t(tap_h * shape.dilation_h) * shape.width + tap_w * shape.dilation_w);

    const int in_group = stream % job.output_tiles * kColumns + quarter * kLaneColumns;
    float* out = static_cast<float*>(product.out) + group * shape.group_outputs() + in_group;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (const int64_t pixel = first_pixel + 8 * row; pixel < shape.out_pixels())
        store(out + pixel * shape.outputs, 1, shape.group_outputs() - in_group, totals[row]);
  }
}

template <typename Part>
int launch_blocks(const Device& device, const Job& job) {
  constexpr int kColumns = kColumnsFor<Part>;
  AMNN_TRY(launch_items(device, expand_blocks<kColumns>, job.streams() * job.steps * job.slices * 2 * kColumns, job));
  const int64_t pixel_tiles = ceil_div<int64_t>(job.product.shape.out_pixels(), kCoreRows);
  return launch_early(device, sum_blocks<Part>, pixel_tiles * job.streams(), kCoreBlock,
                      job.packs.shared_bytes(job.replicas) + ring_bytes(kColumns, job.slot_bits), job);
}

}  // namespace

AMNN_EXPORT int64_t block_sums_bytes(const Device& device, const WideProduct& product, const BlockFactors& factors) {
  Workspace workspace{};
  Job(device, product, factors, workspace);
  return workspace.bytes;
}

AMNN_EXPORT int block_sums(const Device& device, const WideProduct& product, const BlockFactors& factors,
                           char* memory) {
  Workspace workspace{memory};
  const Job job(device, product, factors, workspace);
  return product.dtype == kInt32 ? launch_blocks<int>(device, job) : launch_blocks<int64_t>(device, job);
}

}  // namespace amnn
