// Float images to padded NHWC indices and back, and what the backward pass does with clipped values.
// A thread takes 8 channels of one pixel. These kernels take any layout, and leave the usual one to dense.cu.
#include <array>

#include "dense.cuh"
#include "rounding.cuh"

namespace amnn {
namespace {

constexpr int kManyOutputs = 8192;  // short ones, as attention has them, are then better not given a block each

struct Position {
  int64_t image;
  int h, w;

  __device__ __forceinline__ Position(int64_t pixel, const Divisor& height, const Divisor& width) : image(pixel) {
    w = int(width.split(image)), h = int(height.split(image));
  }
};

// Returns the indices of an octet that has one grid, and sets a bit of `clipped` for each value that was.
template <Rounding kRounding>
__device__ __forceinline__ void round_octet(const float (&values)[kOctet], const Grid& grid, const Coded& codes,
                                            const SearchTree* tree, int (&indices)[kOctet], int& clipped) {
  clipped = 0;
  if constexpr (kRounding == kByStairs) {
    clipped = round_by_stairs(values, grid, codes.stairs, *tree, indices);
  } else if constexpr (kRounding == kEvenly) {
    float spoilt[kOctet];
    uint32_t words[kOctet / 4];
    memcpy(spoilt, values, sizeof(spoilt));
    clipped = EvenRounding(grid, codes.format).round(spoilt, words);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) indices[i] = words[i / 4] >> i % 4 * 8 & 255;
  } else {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const Quantized q = rounded<kRounding>(values[i], grid, codes.format, codes.columns, codes.stairs);
      indices[i] = int(q.index);
      clipped |= q.clipped() << i;
    }
  }
}

__device__ __forceinline__ int first_bits(int count) { return (1 << lesser(count, kOctet)) - 1; }

// Reads the block scales of the first `count` channels from this one on.
__device__ __forceinline__ void read_block_scales(const Blocks& blocks, int64_t padded_pixel, int channel, int count,
                                                  float (&scales)[kOctet]) {
  const bool is_one_block = (blocks.size | blocks.group_channels) % kOctet == 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i)
    scales[i] = i == 0 || (!is_one_block && i < count) ? blocks.at(padded_pixel, channel + i) : scales[0];
}

// A thread takes one block of one padded pixel.
__global__ void fit_block_scales(PixelSlices work, Divisor height, Divisor width, Image x, Coded out, bool fitted) {
  await_earlier_kernels();
  int64_t padded_pixel;
  int block;
  if (!work.locate(padded_pixel, block)) return;
  const Position at(padded_pixel, height, width);
  const Padding& pad = out.padding;
  const int h = pad.source(at.h - pad.top, x.height), w = pad.source(at.w - pad.left, x.width);
  const int64_t first = x.at((at.image * x.height + h) * x.width + w, out.blocks.first_channel(block));
  const int count = h >= 0 && w >= 0 ? out.blocks.channels_of(block) : 0;
  float peak = 0.f;
  for (int done = 0; done < count; done += kOctet) {
    float values[kOctet];
    load_floats(x.data, x.dtype, first + done * x.channel_stride(), x.channel_stride(), count - done, values);
#pragma unroll
    for (float value : values) peak = fmaxf(peak, fabsf(value));
  }
  out.blocks.scales[padded_pixel * work.slices + block] = fitted ? block_scale(peak, out.stairs) : 1.f;
}

template <Rounding kRounding>
__global__ void quantize_octets(PixelSlices work, Divisor height, Divisor width, Image x, Coded out) {
  await_earlier_kernels();
  const SearchTree* tree = planted_tree<kRounding>(out.stairs);
  int64_t padded_pixel;
  int octet;
  if (!work.locate(padded_pixel, octet)) return;
  const Position at(padded_pixel, height, width);
  const Padding& pad = out.padding;
  const int h = pad.source(at.h - pad.top, x.height), w = pad.source(at.w - pad.left, x.width);
  const int channel = octet * kOctet, count = x.channels - channel;
  const int64_t pixel = (at.image * x.height + h) * x.width + w;
  float values[kOctet] = {};
  if (h >= 0 && w >= 0) load_floats(x.data, x.dtype, x.at(pixel, channel), x.channel_stride(), count, values);
  if (out.scales.data && h >= 0 && w >= 0) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] /= out.scales.of(x, pixel, lesser(channel + i, x.channels - 1));
  }
  if (kRounding == kByStairs && out.blocks.scales) {
    float scales[kOctet];
    read_block_scales(out.blocks, padded_pixel, channel, count, scales);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] *= 1.f / scales[i];  // which is exact for a power of two
  }

  const auto grid_of = [&](int i) {
    const Grid& source = out.grids.at(at.image, lesser(channel + i, x.channels - 1));
    return Grid{source.scale, source.zero, source.offset, 0.f};  // other threads may be marking zero_value
  };
  int indices[kOctet], bits = 0;
  if (kRounding != kByStairs && out.grids.channel_stride) {
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const Quantized q = rounded<kRounding>(values[i], grid_of(i), out.format, out.columns, out.stairs);
      indices[i] = int(q.index);
      bits |= q.clipped() << i;
    }
  } else {
    round_octet<kRounding>(values, grid_of(0), out, tree, indices, bits);
  }
  store(out.indices + padded_pixel * x.channels + channel, 1, count, indices);
  if (h >= 0 && w >= 0 && h == at.h - pad.top && w == at.w - pad.left)
    out.clipped[pixel * work.slices + octet] = uint8_t(bits & first_bits(count));
  float poison = 0.f;
#pragma unroll
  for (float value : values) poison += value * 0.f;
  // Grids that were fitted to the values themselves are marked already.
  if (poison != 0.f && out.grids.image_stride == 0) out.grids.data->zero_value = NAN;
}

// A block takes one output's weights, which it reads twice: for their extremes, and then from the cache.
template <Rounding kRounding>
__global__ void quantize_output(Image w, FitGrid fit, Coded out, ColumnSums* sums) {
  constexpr bool kChoosesColumns = kRounding == kByColumns;
  await_earlier_kernels();
  const SearchTree* tree = planted_tree<kRounding>(out.stairs);
  const int64_t output = blockIdx.x, depth = w.plane() * w.channels;
  const Extremes e = block_extremes(w.data, w.dtype, output * depth, (output + 1) * depth);
  if (threadIdx.x == 0) fit(output, e);
  __syncthreads();
  const Grid grid = fit.grids[output];
  const int taps = int(w.plane()), octets = ceil_div(w.channels, kOctet);
  ColumnSums own{};
  for (int item = threadIdx.x; item < taps * octets; item += blockDim.x) {
    const int tap = item / octets, channel = (item - tap * octets) * kOctet, count = w.channels - channel;
    const int64_t first = w.channels_last ? int64_t(tap) * w.channels + channel : int64_t(channel) * taps + tap;
    float values[kOctet];
    load_floats(w.data, w.dtype, output * depth + first, w.channel_stride(), count, values);
    int indices[kOctet], bits;
    round_octet<kRounding>(values, grid, out, tree, indices, bits);
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      if (kChoosesColumns && i < count) add_column(own, *out.columns, indices[i]);
    store(out.indices + output * depth + int64_t(tap) * w.channels + channel, 1, count, indices);
    out.clipped[output * taps * octets + item] = uint8_t(bits & first_bits(count));
  }
  if (!kChoosesColumns) return;
  own = {block_sum(own.at_zero), block_sum(own.levels)};
  if (threadIdx.x == 0) sums[output] = own;
}

// One operand's share of a launch for both.
struct DequantizationJob : Dequantization {
  PixelSlices work;
  Divisor height, width;

  DequantizationJob(const Dequantization& job)
      : Dequantization(job),
        work(out.data ? out.pixels() : 0, out.channels, kOctet, out.channels_last),
        height(out.height),
        width(out.width) {}
  int64_t thread_blocks() const { return ceil_div<int64_t>(work.items(), kThreads); }
};

__device__ __forceinline__ void dequantize_octet(const DequantizationJob& job, int64_t item) {
  const Divisor &height = job.height, &width = job.width;
  const Padding& crop = job.crop;
  const Grids& grids = job.grids;
  const Image& out = job.out;
  int64_t pixel;
  int octet;
  if (!job.work.locate(pixel, octet, item)) return;
  const Position at(pixel, height, width);
  const int64_t row = at.image * (out.height + crop.top + crop.bottom) + at.h + crop.top;
  const int64_t source = row * (out.width + crop.left + crop.right) + at.w + crop.left;
  const int channel = octet * kOctet, count = out.channels - channel;
  int indices[kOctet];
  load(job.indices + source * out.channels + channel, 1, count, indices);
  float values[kOctet];
  Grid grid;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i == 0 || (grids.channel_stride && i < count)) grid = grids.at(at.image, channel + i);
    values[i] = dequantize_index(indices[i], grid, job.levels);
    if (job.scales.data && i < count) values[i] *= job.scales.of(out, pixel, channel + i);
  }
  if (job.blocks.scales) {
    float scales[kOctet];
    read_block_scales(job.blocks, source, channel, count, scales);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] *= scales[i];
  }
  store_floats(out.data, out.dtype, out.at(pixel, channel), out.channel_stride(), count, values);
}

__global__ void dequantize_octets(DequantizationJob x, DequantizationJob w, int64_t x_blocks) {
  await_earlier_kernels();
  if (blockIdx.x < x_blocks)
    dequantize_octet(x, item_index());
  else
    dequantize_octet(w, item_index() - x_blocks * kThreads);
}

AMNN_INLINE int64_t clipped_bytes(const Image& grad) {
  return grad.data ? grad.pixels() * ceil_div(grad.channels, kOctet) : 0;
}

// A thread takes 8 bytes of bits.
__device__ __forceinline__ void zero_clipped_values(const Image& grad, const uint8_t* clipped, int64_t item) {
  const int64_t first = item * kOctet, total = clipped_bytes(grad);
  if (first >= total) return;
  const int octets = ceil_div(grad.channels, kOctet);
  uint64_t bytes[kOctet], bits = 0;
  load(clipped + first, 1, int(lesser<int64_t>(kOctet, total - first)), bytes);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) bits |= bytes[i] << (8 * i);
  for (; bits; bits &= bits - 1) {
    const int bit = __ffsll(bits) - 1;
    const int64_t byte = first + bit / 8;
    const float zero[1] = {};
    store_floats(grad.data, grad.dtype, grad.at(byte / octets, int(byte % octets) * kOctet + bit % 8), 1, 1, zero);
  }
}

__global__ void zero_clipped_octets(Clipped x, Clipped w, int64_t x_items) {
  await_earlier_kernels();
  if (item_index() < x_items)
    zero_clipped_values(x.grad, x.bits, item_index());
  else
    zero_clipped_values(w.grad, w.bits, item_index() - x_items);
}

// A row of a learned range is `pixels` by `octets` items, and `parts` blocks share it.
struct RangeRows {
  Divisor pixels, octets, height, width;
  int parts;
};

__global__ void sum_stretch_terms(RangeRows rows, Image grad, Coded codes, StretchGradient range) {
  await_earlier_kernels();
  const Padding pad = codes.padding;
  const Image& x = range.values;
  const float* levels = codes.levels();
  const int row = blockIdx.x / rows.parts;
  float sum = 0.f;
  for (int64_t item = blockIdx.x % rows.parts * kThreads + threadIdx.x; item < rows.pixels.value * rows.octets.value;
       item += rows.parts * kThreads) {
    int64_t slow = item;
    const int64_t fast = (grad.channels_last ? rows.octets : rows.pixels).split(slow);
    const int64_t pixel = row * rows.pixels.value + (grad.channels_last ? slow : fast);
    const int octet = int(grad.channels_last ? fast : slow), channel = octet * kOctet, count = x.channels - channel;
    const Position at(pixel, rows.height, rows.width);
    const int64_t line = at.image * (x.height + pad.top + pad.bottom) + at.h + pad.top;
    const int64_t source = line * (x.width + pad.left + pad.right) + at.w + pad.left;
    int indices[kOctet];
    float grads[kOctet], values[kOctet];
    load(codes.indices + source * x.channels + channel, 1, count, indices);
    load_floats(grad.data, grad.dtype, grad.at(pixel, channel), grad.channel_stride(), count, grads);
    load_floats(x.data, x.dtype, x.at(pixel, channel), x.channel_stride(), count, values);
    const int bits = codes.clipped[pixel * rows.octets.value + octet];
    Grid grid;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i == 0 || (codes.grids.channel_stride && i < count)) grid = codes.grids.at(at.image, channel + i);
      const float rounded = dequantize_index(indices[i], grid, levels);
      sum += grads[i] * (bits >> i & 1 ? rounded : rounded - values[i]);
      if (bits >> i & 1) grads[i] = 0.f;
    }
    if (bits) store_floats(grad.data, grad.dtype, grad.at(pixel, channel), grad.channel_stride(), count, grads);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0)
    (rows.parts > 1 ? range.parts : range.out)[blockIdx.x] = sum * stretch_share(range.stretch[row]);
}

__global__ void sum_stretch_parts(int parts, StretchGradient range) {
  await_earlier_kernels();
  float sum = 0.f;
  for (int i = threadIdx.x; i < parts; i += kThreads) sum += range.parts[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *range.out = sum;
}

bool suits_dense(const Grids& grids, const RowScales& scales, const Image& image) {
  return !grids.image_stride && !grids.channel_stride && scales.groups * kOctet <= image.channels;
}

bool is_dense_input(const Image& x, const Coded& out) {
  const bool has_plain_stairs = rounding_of(out) == kByStairs && !out.scales.data && !out.blocks.scales;
  return is_dense(x, out.padding) && out.padding.mode == kZeros && suits_dense(out.grids, out.scales, x) &&
         (rounding_of(out) == kEvenly || has_plain_stairs);
}

}  // namespace

int fit_blocks(const Device& device, const Image& x, const Coded& out, bool fitted) {
  const Padding& pad = out.padding;
  const Divisor height(x.height + pad.top + pad.bottom), width(x.width + pad.left + pad.right);
  const PixelSlices work(x.batch * height.value * width.value, out.blocks.per_pixel() * kOctet, kOctet,
                         x.channels_last);
  return launch_items(device, fit_block_scales, work.items(), work, height, width, x, out, fitted);
}

bool finds_row_scales(const Image& x, const Coded& out) {
  const Padding& pad = out.padding;
  const bool has_short_images = !out.scales.groups && x.plane() * x.channels <= kLongestDenseRow;
  return out.scales.data && has_short_images && !(pad.left | pad.right | pad.top | pad.bottom) &&
         is_dense_input(x, out);
}

int quantize(const Device& device, const Image& x, const Coded& out) {
  if (finds_row_scales(x, out)) return quantize_dense_rows(device, x, out);
  if (is_dense_input(x, out)) return quantize_dense(device, x, out);
  const Padding& pad = out.padding;
  const Divisor height(x.height + pad.top + pad.bottom), width(x.width + pad.left + pad.right);
  const PixelSlices work(x.batch * height.value * width.value, x.channels, kOctet, x.channels_last);
  const auto kernels = std::array{quantize_octets<kEvenly>, quantize_octets<kByColumns>, quantize_octets<kByStairs>};
  return launch_items(device, kernels[rounding_of(out)], work.items(), work, height, width, x, out);
}

int quantize_outputs(const Device& device, const Image& weight, const FitGrid& fit, const Coded& out,
                     ColumnSums* sums) {
  const int64_t items = weight.plane() * ceil_div(weight.channels, kOctet);
  if (!sums && items <= kWarp && weight.batch > kManyOutputs) {
    AMNN_TRY(
        fit_grids(device, {weight.data, weight.pixels() * weight.channels, weight.dtype}, weight.batch, nullptr, fit));
    return quantize(device, weight, out);
  }
  const int threads = int(lesser<int64_t>(kThreads, ceil_div<int64_t>(items, kWarp) * kWarp));
  const auto kernels = std::array{quantize_output<kEvenly>, quantize_output<kByColumns>, quantize_output<kByStairs>};
  return launch_early(device, kernels[rounding_of(out)], weight.batch, threads, 0, weight, fit, out, sums);
}

int dequantize(const Device& device, const Dequantization& x, const Dequantization& w) {
  Dequantization rest = x;
  if (x.out.data && is_dense(x.out, x.crop) && !x.blocks.scales && suits_dense(x.grids, x.scales, x.out)) {
    AMNN_TRY(dequantize_dense(device, x));
    rest.out.data = nullptr;
  }
  const DequantizationJob first(rest), second(w);
  return launch_early(device, dequantize_octets, first.thread_blocks() + second.thread_blocks(), kThreads, 0, first,
                      second, first.thread_blocks());
}

int stretch_gradient(const Device& device, const Image& grad, const Coded& in, const StretchGradient& range) {
  const int64_t pixels = grad.pixels() / range.rows, octets = ceil_div(grad.channels, kOctet);
  const int parts = range.rows > 1 ? 1 : int(lesser<int64_t>(kMaxParts, ceil_div<int64_t>(pixels * octets, kThreads)));
  const RangeRows rows{pixels, octets, grad.height, grad.width, parts};
  const bool dense = parts > 1 && is_dense(grad, in.padding) && is_dense(range.values, in.padding) &&
                     rounding_of(in) == kEvenly && suits_dense(in.grids, {}, grad);
  AMNN_TRY(
      dense ? sum_dense_stretch(device, grad, in, range, parts)
            : launch_early(device, sum_stretch_terms, int64_t(range.rows) * parts, kThreads, 0, rows, grad, in, range));
  return parts > 1 ? launch_early(device, sum_stretch_parts, 1, kThreads, 0, parts, range) : 0;
}

int zero_clipped(const Device& device, const Clipped& x, const Clipped& w) {
  const auto items = [](const Clipped& job) { return ceil_div<int64_t>(clipped_bytes(job.grad), kOctet); };
  return launch_items(device, zero_clipped_octets, items(x) + items(w), x, w, items(x));
}

}  // namespace amnn
