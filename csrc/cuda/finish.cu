// From partial int32 sums [part][pixel][output] to a layer's output: zero-point terms, scales, bias and residual.
// Another kernel sums the indices under each window and of each output's weights. Memory bounds both.
#include "epilogue.cuh"
#include "product.cuh"

namespace amnn {
namespace {

constexpr int kPixelsPerThread = 4;

// The first blocks give each output's weights a warp; the others give each window of a group `lanes` lanes.
__global__ void sum_windows(Geometry shape, const uint8_t* x, const uint8_t* w, const Grid* x_grid, int weight_blocks,
                            int lanes, int64_t* weights, int64_t* windows) {
  await_earlier_kernels();
  if (int(blockIdx.x) < weight_blocks) return sum_weights(shape, w, blockIdx.x, weights);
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
__global__ void finish_quads(PixelSlices work, Geometry shape, Table table, Epilogue epilogue, PartialSums in) {
  await_earlier_kernels();
  int64_t first;
  int quad;
  if (!work.locate(first, quad)) return;
  const int64_t pixels = shape.out_pixels();
  const int output = quad * kQuad;
  Int sums[kPixelsPerThread][kQuad] = {};
  for (int part = 0; part < in.parts; ++part)
#pragma unroll
    for (int p = 0; p < kPixelsPerThread; ++p) {
      const int64_t pixel = lesser(first + p * work.pixels, pixels - 1);
      int partial[kQuad];
      load(in.sums + (part * pixels + pixel) * shape.outputs + output, 1, shape.outputs - output, partial);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) sums[p][i] += partial[i];
    }

  float values[kPixelsPerThread][kQuad], bias[kQuad];
  if (epilogue.x_grid) {
    Int windows[kPixelsPerThread];
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      const int o = lesser(output + i, shape.outputs - 1), group = shape.groups == 1 ? 0 : o / shape.group_outputs();
      const Terms<Int> terms(table, *epilogue.x_grid, epilogue.w_grids.at(o, 0), Int(shape.depth()), Int(in.weights[o]),
                             column_sums_at(epilogue, o));
      bias[i] = output_bias(epilogue, o);
      for (int part = 0; part < in.window_parts && (i == 0 || shape.groups > 1); ++part)
#pragma unroll
        for (int p = 0; p < kPixelsPerThread; ++p) {
          const int64_t pixel = lesser(first + p * work.pixels, pixels - 1);
          windows[p] = (part ? windows[p] : 0) + Int(in.windows[(part * pixels + pixel) * shape.groups + group]);
        }
#pragma unroll
      for (int p = 0; p < kPixelsPerThread; ++p) values[p][i] = terms.value(sums[p][i], windows[p]);
    }
  }
#pragma unroll
  for (int p = 0; p < kPixelsPerThread; ++p) {
    const int64_t pixel = first + p * work.pixels;
    if (pixel >= pixels) break;
    if (epilogue.x_grid)
      store_values(epilogue, pixel, output, bias, values[p]);
    else
      store_sums(epilogue.out, pixel, output, sums[p]);
  }
}

}  // namespace

int sum_indices(const Device& device, const Geometry& shape, const Lookups& in, const PartialSums& out) {
  int lanes = 1;
  while (lanes < kWarp && 4 * lanes * kRunBytes <= shape.group_channels()) lanes *= 2;
  const int64_t items = int64_t(weight_sum_blocks(shape)) * kThreads + shape.out_pixels() * shape.groups * lanes;
  return launch_items(device, sum_windows, items, shape, in.x, in.w, in.x_grid, weight_sum_blocks(shape), lanes,
                      out.weights, out.windows);
}

int finish(const Device& device, const Geometry& shape, const Table& table, const Epilogue& epilogue,
           const PartialSums& partial) {
  const PixelSlices work(ceil_div<int64_t>(shape.out_pixels(), kPixelsPerThread), shape.outputs, kQuad,
                         epilogue.out.channels_last);
  return launch_items(device, shape.depth() <= kNarrowDepth ? finish_quads<int> : finish_quads<int64_t>, work.items(),
                      work, shape, table, epilogue, partial);
}

}  // namespace amnn
