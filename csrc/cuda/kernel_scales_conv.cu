// The table convolution with a weight grid for each input channel of each output, from indices to finished output.
//
// A block takes up to 1024 pixels and 16 outputs. A step of slab.cuh is four taps of one channel. After a channel's
// last step its sums are scaled and join the outputs' floats, in the order of the channels.
//
// Shared memory bandwidth bounds the speed. A 3x3 kernel leaves a quarter of its three steps unused.
#include "epilogue.cuh"
#include "product.cuh"
#include "slab.cuh"

namespace amnn {
namespace {

constexpr int kMostTaps = 128;  // amnn/kernels/choice.py keeps to this

// Of one channel for a tile of outputs, as `Terms` has them.
struct TileTerms {
  struct alignas(16) {
    float product, window, constant;
    int shift;
  } outputs[kTileOutputs];
  Pack<int, 8> zeros[2];
};
constexpr int kTermWords = sizeof(TileTerms) / sizeof(int), kStaticBytes = 2 * sizeof(TileTerms) + kMostTaps * 4;
static_assert(kSlabBytes == 65536 && kStaticBytes == 1152, "amnn/kernels/choice.py chooses by these sizes");

struct Packed {
  int quads, steps, output_tiles;  // of a channel's taps; and the other two per group
  int64_t tile_channels;
  uint16_t* table;
  uint8_t* x;        // [channel][input pixel]
  uint2* w;          // [group][output tile][channel][quad][4 taps][2 halves], eight outputs each
  TileTerms* terms;  // [group][output tile][channel]

  Packed(Workspace& workspace, const Geometry& shape)
      : quads(ceil_div(shape.taps(), kStepTerms)),
        steps(quads * shape.group_channels()),
        output_tiles(ceil_div(shape.group_outputs(), kTileOutputs)),
        tile_channels(int64_t(output_tiles) * shape.channels) {
    table = workspace.take<uint16_t>(kTableEntries);
    x = workspace.take<uint8_t>(shape.in_pixels() * shape.channels);
    w = workspace.take<uint2>(tile_channels * quads * 8);
    terms = workspace.take<TileTerms>(tile_channels);
  }
};

// One output's kernel for one channel. Missing taps become index 0 on both sides, and the shift takes them off again.
__device__ void pack_kernel(const Geometry& shape, const Lookups& in, const Epilogue& epilogue, const Packed& packed,
                            int64_t tile_channel, int column) {
  const int channels = shape.group_channels(), outputs = shape.group_outputs(), taps = shape.taps();
  const int tile = int(tile_channel / channels), channel = int(tile_channel % channels);
  const int output =
      tile / packed.output_tiles * outputs + lesser(tile % packed.output_tiles * kTileOutputs + column, outputs - 1);
  uint8_t* weights = reinterpret_cast<uint8_t*>(packed.w + tile_channel * packed.quads * 8) + column;
  int sum = 0;
  for (int tap = 0; tap < packed.quads * kStepTerms; ++tap)
    sum += weights[tap * kTileOutputs] = tap < taps ? in.w[(int64_t(output) * taps + tap) * channels + channel] : 0;
  const Terms<int> terms(in.table, *in.x_grid, epilogue.w_grids.at(output, channel), taps, sum,
                         column_sums_at(epilogue, output, channel, channels));
  const int excess =
      (packed.quads * kStepTerms - taps) * stored_entry(in.table, in.x_grid, 0, 0) + taps * table_bias(in.table);
  packed.terms[tile_channel].outputs[column] = {terms.product, terms.window, terms.constant, terms.shift - excess};
  packed.terms[tile_channel].zeros[column / 8].at[column % 8] = terms.zero;
}

__global__ void pack(Geometry shape, Lookups in, Epilogue epilogue, Packed packed) {
  await_earlier_kernels();
  int64_t item = item_index();
  if (item < kTableEntries) {
    packed.table[item] = stored_entry(in.table, in.x_grid, int(item) % kTableSide, int(item) / kTableSide);
    return;
  }
  item -= kTableEntries;
  if (item < packed.tile_channels * kTileOutputs)
    return pack_kernel(shape, in, epilogue, packed, item / kTileOutputs, int(item % kTileOutputs));
  item -= packed.tile_channels * kTileOutputs;
  const int64_t pixels = shape.in_pixels(), pixel = item % pixels, channel = item / pixels * kRunBytes;
  if (channel >= shape.channels) return;
  uint8_t bytes[kRunBytes];
  load(in.x + pixel * shape.channels + channel, 1, shape.channels - int(channel), bytes);
  store(packed.x + channel * pixels + pixel, pixels, shape.channels - int(channel), bytes);
}

template <int kPixels, bool kSharedTable>
__global__ void __launch_bounds__(kSlabBlock, 1)
    scaled_sums(Geometry shape, Table table, Epilogue epilogue, Packed packed, int64_t jobs) {
  __shared__ TileTerms terms[2];
  __shared__ int tap_offsets[kMostTaps];  // -1 for a missing tap
  await_earlier_kernels();
  const Slabs<kSharedTable> slabs(table, packed.table);
  const int channels = shape.group_channels(), zeros = shape.taps() * int(epilogue.x_grid->zero);
  const int64_t pixels = shape.out_pixels();
  if (threadIdx.x < kMostTaps)
    tap_offsets[threadIdx.x] = int(threadIdx.x) < shape.taps() ? int(shape.tap_offset(threadIdx.x)) : -1;

  for (int64_t job = blockIdx.x; job < jobs; job += gridDim.x) {
    const int tiles = packed.output_tiles * shape.groups, tile = int(job % tiles), group = tile / packed.output_tiles;
    const int64_t first_pixel = job / tiles * (kSlabBlock * kPixels) + threadIdx.x;
    const uint8_t* x[kPixels];
#pragma unroll
    for (int p = 0; p < kPixels; ++p)
      x[p] = packed.x + group * channels * shape.in_pixels() +
             shape.corner(lesser(first_pixel + p * kSlabBlock, pixels - 1));
    unsigned next[kPixels][kStepTerms];
    const auto load_step = [&](int quad) {
#pragma unroll
      for (int i = 0; i < kStepTerms; ++i) {
        const int offset = tap_offsets[quad * kStepTerms + i];
#pragma unroll
        for (int p = 0; p < kPixels; ++p) next[p][i] = offset < 0 ? 0 : __ldg(x[p] + offset);
      }
#pragma unroll
      for (int p = 0; p < kPixels; ++p) x[p] += quad + 1 < packed.quads ? 0 : shape.in_pixels();
    };
    const auto load_weights = [&](int step) {
      return __ldg(packed.w + (int64_t(tile) * packed.steps + lesser(step, packed.steps - 1)) * 8 + slabs.fill_column);
    };
    const auto load_term = [&](int channel) {
      const TileTerms* own = packed.terms + int64_t(tile) * channels + lesser(channel, channels - 1);
      return threadIdx.x < kTermWords ? __ldg(reinterpret_cast<const int*>(own) + threadIdx.x) : 0;
    };
    const auto stage_term = [&](int channel, int word) {
      if (threadIdx.x < kTermWords) reinterpret_cast<int*>(terms + channel % 2)[threadIdx.x] = word;
    };

    __syncthreads();
    load_step(0);
    slabs.fill(load_weights(0), 0);
    stage_term(0, load_term(0));
    uint2 weights = load_weights(1);
    float values[kPixels][2][8] = {};
    for (int channel = 0, step = 0; channel < channels; ++channel) {
      const int term = load_term(channel + 1);
      Sums sums[kPixels][2] = {};
      int windows[kPixels] = {};
      for (int quad = 0; quad < packed.quads; ++quad, ++step) {
        unsigned indices[kPixels];
#pragma unroll
        for (int p = 0; p < kPixels; ++p) {
          indices[p] = slabs.rotated(next[p][0] | next[p][1] << 8 | next[p][2] << 16 | next[p][3] << 24);
          windows[p] = __dp4a(indices[p], 0x01010101u, unsigned(windows[p]));
        }
        __syncthreads();
        if (step + 1 < packed.steps) {
          load_step(quad + 1 < packed.quads ? quad + 1 : 0);
          slabs.fill(weights, step + 1);
          weights = load_weights(step + 2);
        }
        slabs.add(step, indices, sums);
      }
      stage_term(channel + 1, term);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Pack<int, 8> zero = terms[channel % 2].zeros[slabs.first_output(h) / 8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const auto own = terms[channel % 2].outputs[slabs.first_output(h) + i];
#pragma unroll
          for (int p = 0; p < kPixels; ++p)
            values[p][h][i] += Terms<int>::value(own.product, own.window, own.constant, zero.at[i], own.shift,
                                                 int(sums[p][h].at(i)), windows[p] - zeros);
        }
      }
    }

#pragma unroll
    for (int quad = 0; quad < kTileOutputs / kQuad; ++quad) {
      const int own = tile % packed.output_tiles * kTileOutputs + slabs.first_output(quad / 2) + quad % 2 * kQuad;
      const int output = group * shape.group_outputs() + own;
      if (own >= shape.group_outputs()) continue;
      float bias[kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) bias[i] = output_bias(epilogue, lesser(output + i, shape.outputs - 1));
#pragma unroll
      for (int p = 0; p < kPixels; ++p) {
        const float* found = values[p][quad / 2] + quad % 2 * kQuad;
        float four[kQuad] = {found[0], found[1], found[2], found[3]};
        if (first_pixel + p * kSlabBlock < pixels)
          store_values(epilogue, first_pixel + p * kSlabBlock, output, bias, four);
      }
    }
  }
}

template <int kPixels>
int launch_sums(const Device& device, const Geometry& shape, const Table& table, const Epilogue& epilogue,
                const Packed& packed) {
  const bool fits = device.shared_bytes >= kSlabBytes + kTableBytes + kStaticBytes;
  const int64_t jobs = ceil_div<int64_t>(shape.out_pixels(), kSlabBlock * kPixels) * packed.output_tiles * shape.groups;
  return launch_early(device, fits ? scaled_sums<kPixels, true> : scaled_sums<kPixels, false>,
                      lesser<int64_t>(jobs, device.multiprocessors), kSlabBlock, kSlabBytes + (fits ? kTableBytes : 0),
                      shape, table, epilogue, packed, jobs);
}

}  // namespace

int64_t kernel_scales_conv_bytes(const Geometry& shape) {
  Workspace workspace{};
  Packed(workspace, shape);
  return workspace.bytes;
}

int kernel_scales_conv(const Device& device, const Geometry& shape, const Lookups& in, const Epilogue& epilogue,
                       char* memory) {
  Workspace workspace{memory};
  const Packed packed(workspace, shape);
  const int64_t items =
      kTableEntries + packed.tile_channels * kTileOutputs + shape.in_pixels() * ceil_div(shape.channels, kRunBytes);
  AMNN_TRY(launch_items(device, pack, items, shape, in, epilogue, packed));
  const int64_t small_jobs = ceil_div<int64_t>(shape.out_pixels(), kSlabBlock) * packed.output_tiles * shape.groups;
  return (small_jobs > device.multiprocessors ? launch_sums<2> : launch_sums<1>)(device, shape, in.table, epilogue,
                                                                                 packed);
}

}  // namespace amnn
