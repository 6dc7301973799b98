// From partial int32 sums [part][pixel][output] to a layer's output: zero-point terms, scales, bias and residual.
// A first kernel sums the indices under each window and of each output's weights. Memory bounds both.
#include "epilogue.cuh"
#include "product.cuh"

namespace amnn {
namespace {

constexpr int kPixelsPerThread = 4;
constexpr int kRunBytes = 16;

// This lane's share of the sum of `count` bytes.
__device__ __forceinline__ int64_t sum_bytes(const uint8_t* bytes, int64_t count, int lane, int lanes) {
  int64_t sum = 0;
  if ((reinterpret_cast<uintptr_t>(bytes) | count) % kRunBytes == 0) {
    constexpr unsigned kOnes = 0x01010101u;
#pragma unroll 1
    for (int64_t i = lane; i < count / kRunBytes; i += lanes) {
      const uint4 run = reinterpret_cast<const uint4*>(bytes)[i];
      sum += __dp4a(run.x, kOnes, __dp4a(run.y, kOnes, __dp4a(run.z, kOnes, __dp4a(run.w, kOnes, 0u))));
    }
  } else {
#pragma unroll 1
    for (int64_t i = lane; i < count; i += lanes) sum += bytes[i];
  }
  return sum;
}

// The first blocks give each output's weights a warp; the others give each window of a group `lanes` lanes.
__global__ void sum_indices(Geometry shape, const uint8_t* x, const uint8_t* w, const Grid* x_grid, int weight_blocks,
                            int lanes, int64_t* weights, int64_t* windows) {
  if (int(blockIdx.x) < weight_blocks) {
    const int output = int(item_index() / kWarp), lane = threadIdx.x % kWarp;
    const bool inside = output < shape.outputs;
    const int64_t sum = warp_sum(inside ? sum_bytes(w + output * shape.depth(), shape.depth(), lane, kWarp) : 0);
    if (inside && lane == 0) weights[output] = sum;
    return;
  }
  const int64_t window = (item_index() - int64_t(weight_blocks) * kThreads) >> (__ffs(lanes) - 1);
  const int64_t pixel = shape.groups == 1 ? window : window / shape.groups;
  const int lane = threadIdx.x & (lanes - 1), channels = shape.group_channels();
  const bool inside = pixel < shape.out_pixels();
  int64_t sum = 0;
  if (inside) {
    const uint8_t* corner = x + shape.corner(pixel) * shape.channels + (window - pixel * shape.groups) * channels;
    const int together = shape.groups == 1 && shape.dilation_w == 1 ? shape.kernel_w : 1;  // taps that are one run
    for (int i = 0; i < shape.kernel_h; ++i)
      for (int j = 0; j < shape.kernel_w; j += together) {
        const int64_t moved = int64_t(i * shape.dilation_h) * shape.width + j * shape.dilation_w;
        sum += sum_bytes(corner + moved * shape.channels, int64_t(together) * channels, lane, lanes);
      }
  }
  sum = warp_sum(sum, lanes);
  if (inside && lane == 0) windows[window] = sum - shape.depth() * int(x_grid->zero);
}

// Int holds the centred sum of one output.
template <typename Int>
__global__ void finish_quads(PixelSlices work, Geometry shape, Table table, Epilogue epilogue, const int* partials,
                             int parts, const int64_t* weights, const int64_t* windows) {
  int64_t first;
  int quad;
  if (!work.locate(first, quad)) return;
  const int64_t pixels = shape.out_pixels();
  const int output = quad * kQuad;
  Int sums[kPixelsPerThread][kQuad] = {};
  for (int part = 0; part < parts; ++part)
#pragma unroll
    for (int p = 0; p < kPixelsPerThread; ++p) {
      const int64_t pixel = lesser(first + p * work.pixels, pixels - 1);
      int partial[kQuad];
      load(partials + (part * pixels + pixel) * shape.outputs + output, 1, shape.outputs - output, partial);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) sums[p][i] += partial[i];
    }

  float values[kPixelsPerThread][kQuad];
  if (epilogue.x_grid) {
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int o = lesser(output + i, shape.outputs - 1), group = shape.groups == 1 ? 0 : o / shape.group_outputs();
      const Terms<Int> terms(table, *epilogue.x_grid, epilogue.w_grids.at(o, 0), Int(shape.depth()), Int(weights[o]),
                             column_sums_at(epilogue, o));
      const float bias = output_bias(epilogue, o);
#pragma unroll
      for (int p = 0; p < kPixelsPerThread; ++p) {
        const int64_t pixel = lesser(first + p * work.pixels, pixels - 1);
        values[p][i] = terms.value(sums[p][i], Int(windows[pixel * shape.groups + group])) + bias;
      }
    }
  }
#pragma unroll
  for (int p = 0; p < kPixelsPerThread; ++p) {
    const int64_t pixel = first + p * work.pixels;
    if (pixel >= pixels) break;
    if (epilogue.x_grid)
      store_values(epilogue, pixel, output, values[p]);
    else
      store_sums(epilogue.out, pixel, output, sums[p]);
  }
}

}  // namespace

int finish(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w, const Table& table,
           const Epilogue& epilogue, const int* partials, int parts, int64_t* index_sums) {
  int64_t* windows = index_sums + shape.outputs;
  if (epilogue.x_grid) {
    int lanes = 1;
    while (lanes < kWarp && 4 * lanes * kRunBytes <= shape.group_channels()) lanes *= 2;
    const int weight_blocks = ceil_div(shape.outputs, kThreads / kWarp);
    const int64_t items = int64_t(weight_blocks) * kThreads + shape.out_pixels() * shape.groups * lanes;
    AMNN_TRY(launch_items(device, sum_indices, items, shape, x, w, epilogue.x_grid, weight_blocks, lanes, index_sums,
                          windows));
  }
  const PixelSlices work(ceil_div<int64_t>(shape.out_pixels(), kPixelsPerThread), shape.outputs, kQuad,
                         epilogue.out.channels_last);
  return launch_items(device, shape.depth() <= kNarrowDepth ? finish_quads<int> : finish_quads<int64_t>, work.items(),
                      work, shape, table, epilogue, partials, parts, index_sums, windows);
}

}  // namespace amnn
