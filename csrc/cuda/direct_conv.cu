// The table convolution with one lookup per product, from indices to finished output. It serves what slabs cannot:
// depthwise layers and narrow groups.
//
// A thread takes 4 pixels and 4 outputs; lanes run over outputs. Weights and their grids are first transposed to
// [channel][tap][output], and the table to [activation][weight], so that lanes which share an activation spread over
// the banks. The remaining bank conflicts bound the speed.
#include "epilogue.cuh"
#include "product.cuh"
#include "table.cuh"

namespace amnn {
namespace {

constexpr int kBlock = 512;
constexpr int kPixels = 4;

// Where the four outputs of a thread find their activations.
enum Sharing { kSameChannel, kAdjacentChannels, kAnyChannels };

struct Packed {
  uint16_t* table;
  uint32_t* w;  // [channel][tap][quad]
  Grid* grids;  // [grid][4][quad]
  int quads, grid_count;

  Packed(Workspace& workspace, const Geometry& shape, bool per_kernel)
      : quads(ceil_div(shape.outputs, kQuad)), grid_count(per_kernel ? shape.group_channels() : 1) {
    table = workspace.take<uint16_t>(kTableEntries);
    w = workspace.take<uint32_t>(shape.depth() * quads);
    grids = workspace.take<Grid>(int64_t(grid_count) * quads * kQuad);
  }
};

__global__ void pack(Geometry shape, Table table, Epilogue epilogue, const uint8_t* w, Packed packed) {
  await_earlier_kernels();
  int64_t item = item_index();
  if (item < kTableEntries) {
    packed.table[item] = stored_entry(table, epilogue.x_grid, int(item) / kTableSide, int(item) % kTableSide);
    return;
  }
  item -= kTableEntries;
  const int64_t k = item / packed.quads;
  if (k >= shape.depth()) return;
  const int quad = int(item % packed.quads), channel = int(k / shape.taps()), tap = int(k % shape.taps());
  uint8_t weights[kQuad];
  load(w + quad * kQuad * shape.depth() + int64_t(tap) * shape.group_channels() + channel, shape.depth(),
       shape.outputs - quad * kQuad, weights);
  store(reinterpret_cast<uint8_t*>(packed.w + item), 1, kQuad, weights);
  if (!epilogue.x_grid || tap != 0 || channel >= packed.grid_count) return;
  for (int i = 0; i < kQuad; ++i)
    packed.grids[(int64_t(channel) * kQuad + i) * packed.quads + quad] =
        epilogue.w_grids.at(lesser(quad * kQuad + i, shape.outputs - 1), channel);
}

template <Sharing kSharing, bool kSharedTable>
__global__ void __launch_bounds__(kBlock, 1)
    direct_sums(Geometry shape, Table table, Epilogue epilogue, const uint8_t* x, Packed packed) {
  await_earlier_kernels();
  uint16_t* shared_table = dynamic_shared<uint16_t>();
  if (kSharedTable) {
    copy_table(packed.table, table.rows, shared_table);
    __syncthreads();
  }
  const uint16_t* entries = kSharedTable ? shared_table : packed.table;
  const int64_t pixels = shape.out_pixels(), items = ceil_div<int64_t>(pixels, kPixels) * packed.quads;
  const int grid_channels = shape.group_channels() / packed.grid_count, depth = grid_channels * shape.taps();
  const Grid x_grid = epilogue.x_grid ? *epilogue.x_grid : Grid{};

  for (int64_t item = item_index(); item < items; item += int64_t(gridDim.x) * kBlock) {
    const int64_t run = item / packed.quads, first = run * kPixels;
    const int quad = int(item - run * packed.quads), output = quad * kQuad;
    int channels[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      channels[i] = kSharing == kAdjacentChannels
                        ? output + i
                        : lesser(output + i, shape.outputs - 1) / shape.group_outputs() * shape.group_channels();
    const uint8_t* corners[kPixels];
#pragma unroll
    for (int p = 0; p < kPixels; ++p)
      corners[p] = x + shape.corner(lesser(first + p, pixels - 1)) * shape.channels + channels[0];
    const uint32_t* w = packed.w + quad;
    float values[kPixels][kQuad] = {};

    for (int grid = 0; grid < packed.grid_count; ++grid) {
      int sums[kPixels][kQuad], windows[kPixels][kQuad], weight_sums[kQuad] = {};
#pragma unroll
      for (int p = 0; p < kPixels; ++p)
#pragma unroll
        for (int i = 0; i < kQuad; ++i)
          sums[p][i] = -depth * table_bias(table), windows[p][i] = -depth * int(x_grid.zero);
      for (int c = grid * grid_channels; c < (grid + 1) * grid_channels; ++c)
        for (int tap_h = 0; tap_h < shape.kernel_h; ++tap_h) {
          int64_t at = int64_t(tap_h * shape.dilation_h) * shape.width * shape.channels + c;
#pragma unroll 3
          for (int tap_w = 0; tap_w < shape.kernel_w;
               ++tap_w, w += packed.quads, at += int64_t(shape.dilation_w) * shape.channels) {
            const unsigned weights = __ldg(w);
#pragma unroll
            for (int i = 0; i < kQuad; ++i) weight_sums[i] = __dp4a(weights, 1u << (8 * i), unsigned(weight_sums[i]));
#pragma unroll
            for (int p = 0; p < kPixels; ++p) {
              unsigned word = 0;
              if (kSharing == kSameChannel) word = __ldg(corners[p] + at);
              if (kSharing == kAdjacentChannels) word = __ldg(reinterpret_cast<const unsigned*>(corners[p] + at));
#pragma unroll
              for (int i = 0; i < kQuad; ++i) {
                if (kSharing == kAnyChannels) word = __ldg(corners[p] + at + (channels[i] - channels[0]));
                const unsigned index = kSharing == kAdjacentChannels ? __byte_perm(word, 0, 0x4440 + i) : word;
                sums[p][i] += entries[index * kTableSide + __byte_perm(weights, 0, 0x4440 + i)];
                windows[p][i] += index;
              }
            }
          }
        }
      if (!epilogue.x_grid) {
#pragma unroll
        for (int p = 0; p < kPixels; ++p)
          if (first + p < pixels) store_sums(epilogue.out, first + p, output, sums[p]);
        break;
      }
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        const Terms<int> terms(
            table, x_grid, packed.grids[(int64_t(grid) * kQuad + i) * packed.quads + quad], depth, weight_sums[i],
            column_sums_at(epilogue, lesser(output + i, shape.outputs - 1), grid, packed.grid_count));
#pragma unroll
        for (int p = 0; p < kPixels; ++p) values[p][i] += terms.value(sums[p][i], windows[p][i]);
      }
    }
    if (!epilogue.x_grid) continue;
    float bias[kQuad];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) bias[i] = output_bias(epilogue, lesser(output + i, shape.outputs - 1));
#pragma unroll
    for (int p = 0; p < kPixels; ++p)
      if (first + p < pixels) store_values(epilogue, first + p, output, bias, values[p]);
  }
}

template <Sharing kSharing>
int launch_sums(const Device& device, const Geometry& shape, const Table& table, const Epilogue& epilogue,
                const uint8_t* x, const Packed& packed) {
  const bool fits = device.shared_bytes >= kTableBytes;
  const int64_t blocks = ceil_div<int64_t>(ceil_div<int64_t>(shape.out_pixels(), kPixels) * packed.quads, kBlock);
  return launch_early(device, fits ? direct_sums<kSharing, true> : direct_sums<kSharing, false>,
                      lesser<int64_t>(blocks, device.multiprocessors), kBlock, fits ? kTableBytes : 0, shape, table,
                      epilogue, x, packed);
}

}  // namespace

int64_t direct_conv_bytes(const Geometry& shape, bool per_kernel) {
  Workspace workspace{};
  Packed(workspace, shape, per_kernel);
  return workspace.bytes;
}

int direct_conv(const Device& device, const Geometry& shape, const Lookups& in, const Epilogue& epilogue,
                char* memory) {
  const Table& table = in.table;
  const uint8_t *x = in.x, *w = in.w;
  Workspace workspace{memory};
  const Packed packed(workspace, shape, epilogue.w_grids.channel_stride);
  AMNN_TRY(launch_items(device, pack, kTableEntries + shape.depth() * packed.quads, shape, table, epilogue, w, packed));
  if (shape.groups == 1 || shape.group_outputs() % kQuad == 0)
    return launch_sums<kSameChannel>(device, shape, table, epilogue, x, packed);
  const bool depthwise = shape.groups == shape.channels && shape.groups == shape.outputs;
  if (depthwise && (reinterpret_cast<uintptr_t>(x) | shape.channels) % kQuad == 0)
    return launch_sums<kAdjacentChannels>(device, shape, table, epilogue, x, packed);
  return launch_sums<kAnyChannels>(device, shape, table, epilogue, x, packed);
}

}  // namespace amnn
