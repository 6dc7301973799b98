// The input's gradient from a value of dT/dx for each pair of indices. The weight's comes from table_gradient.cu.
//
// The values are 16-bit fixed point, [weight][activation], so that they fit shared memory; coefficients per output and
// channel turn them into scale * dT/dx + offset. A thread takes 4 input pixels and 4 channels, and lanes run over
// pixels. Pixels are sorted by their position within the stride, so that a warp agrees on which taps reach them.
// Bank conflicts of the lookups bound the speed.
#include "pair_gradient.cuh"
#include "table.cuh"

namespace amnn {
namespace {

constexpr int kBlock = 512, kMinBlock = 128, kPixels = 4, kChannels = 4;
constexpr int kWarpPixels = kWarp * kPixels;

// A warp's job is a slice of channels, a tile of pixels and their position within the stride.
struct Jobs {
  int rows, columns, quads, slices;
  int64_t pixels, tiles, count;

  AMNN_INLINE Jobs(const Geometry& shape, const Region& r) {
    rows = ceil_div(r.height, shape.stride_h), columns = ceil_div(r.width, shape.stride_w);
    quads = ceil_div(shape.group_channels(), kChannels), slices = quads * shape.groups;
    pixels = int64_t(shape.batch) * rows * columns, tiles = ceil_div<int64_t>(pixels, kWarpPixels);
    count = tiles * slices * shape.stride_h * shape.stride_w;
  }
};

template <bool kSharedTable, bool kPerKernel>
__global__ void __launch_bounds__(kBlock, 1) input_gradient(Geometry shape, Region r, PairOperands in) {
  if (kSharedTable) {
    copy_table(in.slopes, kTableSide, dynamic_shared<uint16_t>());
    __syncthreads();
  }
  const char* table = kSharedTable ? dynamic_shared<char>() : reinterpret_cast<const char*>(in.slopes);
  const auto [rows, columns, quads, slices, pixels, tiles, jobs] = Jobs(shape, r);
  const int outputs = shape.group_outputs(), channels = shape.group_channels();
  const int64_t grad_plane = int64_t(shape.batch) * r.grad_height * r.grad_width;

  for (int64_t job = item_index() / kWarp; job < jobs; job += int64_t(gridDim.x) * (blockDim.x / kWarp)) {
    const int slice = int(job % slices), group = slice / quads, channel = slice % quads * kChannels;
    const int phase = int(job / slices / tiles), phase_h = phase / shape.stride_w, phase_w = phase % shape.stride_w;
    int64_t targets[kPixels];
    const float* grads[kPixels];
    unsigned offsets[kPixels][kChannels];
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
      const int64_t pixel = job / slices % tiles * kWarpPixels + p * kWarp + threadIdx.x % kWarp,
                    inside = lesser(pixel, pixels - 1);
      const int64_t image = inside / columns / rows;
      const int u = int(inside / columns % rows), v = int(inside % columns), h = u * shape.stride_h + phase_h,
                w = v * shape.stride_w + phase_w;
      const bool exists = pixel < pixels && h < r.height && w < r.width;
      targets[p] = exists ? (image * r.height + h) * r.width + w : -1;
      grads[p] = in.grad + group * outputs * grad_plane + (image * r.grad_height + u + r.grad_top) * r.grad_width + v +
                 r.grad_left;
      load(in.x + ((image * shape.height + h + r.top) * shape.width + w + r.left) * shape.channels + group * channels +
               channel,
           1, exists ? channels - channel : 0, offsets[p]);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) offsets[p][c] *= sizeof(uint16_t);
    }
    float sums[kPixels][kChannels] = {}, common[kPixels] = {};
    for (int tap = 0; tap < shape.taps(); ++tap) {
      const int down = phase_h + r.top - tap / shape.kernel_w * shape.dilation_h,
                right = phase_w + r.left - tap % shape.kernel_w * shape.dilation_w;
      if (down % shape.stride_h || right % shape.stride_w) continue;
      int64_t at = down / shape.stride_h * r.grad_width + right / shape.stride_w;
      const uint32_t* weights = in.w + (int64_t(slice) * shape.taps() + tap) * outputs;
#pragma unroll 4
      for (int o = 0; o < outputs; ++o, at += grad_plane) {
        const unsigned word = __ldg(weights + o);
        const float2* own = in.coefficients + (kPerKernel ? int64_t(group * outputs + o) * quads * kChannels + channel
                                                          : group * outputs + o);
        float2 k = __ldg(own);
        float g[kPixels];
#pragma unroll
        for (int p = 0; p < kPixels; ++p) {
          g[p] = __ldg(grads[p] + at);
          if (!kPerKernel) common[p] = __fmaf_rn(g[p], k.y, common[p]), g[p] *= k.x;
        }
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const char* row = table + __byte_perm(word, 0, 0x4440 + c) * (kTableSide * sizeof(uint16_t));
          if (kPerKernel) k = __ldg(own + c);
#pragma unroll
          for (int p = 0; p < kPixels; ++p) {
            // Setting the exponent of 2^23 converts without the slow conversion unit.
            const float slope = __uint_as_float(*reinterpret_cast<const uint16_t*>(row + offsets[p][c]) | 0x4b000000u) -
                                (0x1p23f + 0x1p15f);
            sums[p][c] = __fmaf_rn(g[p], kPerKernel ? __fmaf_rn(slope, k.x, k.y) : slope, sums[p][c]);
          }
        }
      }
    }
#pragma unroll
    for (int p = 0; p < kPixels; ++p) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[p][c] += common[p];
      if (targets[p] >= 0)
        store(in.out + targets[p] * shape.channels + group * channels + channel, 1, channels - channel, sums[p]);
    }
  }
}

}  // namespace

AMNN_EXPORT int pair_input_gradient(const Device& device, const Geometry& shape, const Region& region,
                                    const PairOperands& operands, bool per_kernel) {
  const bool fits = device.shared_bytes >= kTableBytes;
  const auto kernel = fits ? (per_kernel ? input_gradient<true, true> : input_gradient<true, false>)
                           : (per_kernel ? input_gradient<false, true> : input_gradient<false, false>);
  // A small layer gets smaller blocks, so that its warps spread over all multiprocessors.
  const int64_t jobs = Jobs(shape, region).count;
  const int threads = int(
      lesser<int64_t>(kBlock, greater<int64_t>(kMinBlock, kWarp * ceil_div<int64_t>(jobs, device.multiprocessors))));
  return launch(device, kernel, device.multiprocessors, threads, fits ? kTableBytes : 0, shape, region, operands);
}

}  // namespace amnn
