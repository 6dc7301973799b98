// Float32 images to padded NHWC indices and back, and what the backward pass does with clipped values.
// Threads take image rows, as flat [width][channels] runs that the compiler vectorizes. Memory bounds the speed.
#include <array>
#include <numeric>

#include "vectors.h"

namespace amnn {
namespace {

// Returns whether every value was finite.
template <Rounding kRounding>
bool quantize_run(const float* __restrict values, int64_t count, const Grid grid, const Coded codes,
                  uint8_t* __restrict index, uint8_t* __restrict flags) {
  int bad = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Quantized q = rounded<kRounding>(values[i], grid, codes.format, codes.columns, codes.stairs);
    index[i] = uint8_t(int(q.index));
    flags[i] = q.clipped();
    bad |= !(fabsf(values[i]) < INFINITY);
  }
  return !bad;
}

// Several searches go side by side, since each of their reads waits for the one before it.
template <>
bool quantize_run<kByStairs>(const float* __restrict values, int64_t count, const Grid grid, const Coded codes,
                             uint8_t* __restrict index, uint8_t* __restrict flags) {
  constexpr int kSearches = 64;
  const Stairs stairs = codes.stairs;
  int bad = 0;
  for (int64_t first = 0; first < count; first += kSearches) {
    const int searches = int(lesser<int64_t>(kSearches, count - first));
    int keys[kSearches], steps[kSearches] = {};
    for (int i = 0; i < searches; ++i) {
      const float position = values[first + i] / grid.scale;
      keys[i] = in_total_order(position);
      flags[first + i] = stairs.clips(position);
      bad |= !(fabsf(values[first + i]) < INFINITY);
    }
    for (int half = stairs.count / 2; half; half /= 2)
      for (int i = 0; i < searches; ++i) steps[i] = stairs.narrowed(steps[i], half, keys[i]);
    for (int i = 0; i < searches; ++i) index[first + i] = uint8_t(int(stairs.code(steps[i])));
  }
  return !bad;
}

// Eight flag bytes, each 0 or 1, as the bits of one byte.
uint8_t pack_flags(const uint8_t* flags, int count) {
  uint64_t bytes;
  std::memcpy(&bytes, flags, 8);
  return uint8_t((bytes * 0x0102040810204080ull) >> 56) & ((1 << lesser(count, 8)) - 1);
}

// Calls `use(channel, scale)` for each channel of a padded pixel.
template <typename Use>
void for_block_scales(const Blocks& blocks, int64_t padded_pixel, Use use) {
  for (int block = 0; block < blocks.per_pixel(); ++block) {
    const float scale = blocks.scales[padded_pixel * blocks.per_pixel() + block];
    const int first = blocks.first_channel(block), end = first + blocks.channels_of(block);
    for (int channel = first; channel < end; ++channel) use(channel, scale);
  }
}

}  // namespace

int fit_blocks(const Device& device, const Image& x, const Coded& codes, bool fitted) {
  const Padding pad = codes.padding;
  const Blocks blocks = codes.blocks;
  const int64_t height = x.height + pad.top + pad.bottom, width = x.width + pad.left + pad.right;
#pragma omp parallel for num_threads(device.threads) if (x.pixels() * x.channels > kParallelValues)
  for (int64_t padded = 0; padded < x.batch * height * width; ++padded) {
    const int h = pad.source(int(padded / width % height) - pad.top, x.height);
    const int w = pad.source(int(padded % width) - pad.left, x.width);
    const int64_t pixel = (padded / width / height * x.height + h) * x.width + w, stride = x.channel_stride();
    for (int block = 0; block < blocks.per_pixel(); ++block) {
      float peak = 0.f;
      if (h >= 0 && w >= 0) {
        const float* values = static_cast<const float*>(x.data) + x.at(pixel, blocks.first_channel(block));
        for (int i = 0, count = blocks.channels_of(block); i < count; ++i)
          peak = greater(fabsf(values[i * stride]), peak);
      }
      blocks.scales[padded * blocks.per_pixel() + block] = fitted ? block_scale(peak, codes.stairs) : 1.f;
    }
  }
  return 0;
}

bool finds_row_scales(const Image&, const Coded&) { return false; }

int quantize(const Device& device, const Image& x, const Coded& codes) {
  const Padding pad = codes.padding;
  const Grids grids = codes.grids;
  uint8_t *index = codes.indices, *clipped = codes.clipped;
  const auto quantize_values =
      std::array{quantize_run<kEvenly>, quantize_run<kByColumns>, quantize_run<kByStairs>}[rounding_of(codes)];
  const int channels = x.channels, octets = ceil_div(channels, 8);
  const int height = x.height + pad.top + pad.bottom, width = x.width + pad.left + pad.right;
  const int64_t run = int64_t(x.width) * channels, plane = x.plane();
  bool finite = true;
#pragma omp parallel num_threads(device.threads) if (x.pixels() * channels > kParallelValues) reduction(&& : finite)
  {
    std::vector<float> gathered(x.channels_last && !codes.scales.data && !codes.blocks.scales ? 0 : run);
    std::vector<uint8_t> flags(run + 8);
#pragma omp for
    for (int64_t row = 0; row < int64_t(x.batch) * height; ++row) {
      const int64_t image = row / height;
      const int h = int(row % height) - pad.top, source = pad.source(h, x.height);
      const Grid& grid = grids.at(image, 0);
      const int zero = int(codes.stairs.rows ? codes.stairs.quantized(0.f, grid).index : grid.zero);
      uint8_t* out = index + (row * width + pad.left) * channels;
      if (source < 0) {
        std::memset(out - int64_t(pad.left) * channels, zero, int64_t(width) * channels);
        continue;
      }
      const int64_t pixel = (image * x.height + source) * x.width;
      const float* values = static_cast<const float*>(x.data) + x.at(pixel, 0);
      if (!x.channels_last) {
        for (int c = 0; c < channels; ++c)
          for (int64_t w = 0; w < x.width; ++w) gathered[w * channels + c] = values[c * plane + w];
        values = gathered.data();
      }
      if (codes.scales.data) {
        const int groups = greater(codes.scales.groups, 1), length = channels / groups;
        for (int64_t part = 0; part < int64_t(x.width) * groups; ++part) {
          const float scale = codes.scales.at(image, pixel + part / groups, int(part % groups));
          for (int64_t i = part * length; i < (part + 1) * length; ++i) gathered[i] = values[i] / scale;
        }
        values = gathered.data();
      }
      if (codes.blocks.scales) {
        for (int64_t w = 0; w < x.width; ++w)
          for_block_scales(codes.blocks, row * width + pad.left + w,
                           [&](int c, float scale) { gathered[w * channels + c] = values[w * channels + c] / scale; });
        values = gathered.data();
      }
      if (grids.channel_stride == 0) {
        finite &= quantize_values(values, run, grid, codes, out, flags.data());
      } else {
        for (int64_t i = 0; i < run; ++i)
          finite &= quantize_values(values + i, 1, grids.at(image, i % channels), codes, out + i, &flags[i]);
      }
      const auto pad_column = [&](int64_t w) {
        const int64_t from = pad.source(int(w), x.width);
        if (from < 0)
          std::memset(out + w * channels, zero, channels);
        else
          std::memcpy(out + w * channels, out + from * channels, channels);
      };
      for (int w = -pad.left; w < 0; ++w) pad_column(w);
      for (int w = x.width; w < x.width + pad.right; ++w) pad_column(w);
      if (source != h) continue;
      for (int64_t w = 0; w < x.width; ++w)
        for (int i = 0; i < octets; ++i)
          clipped[(pixel + w) * octets + i] = pack_flags(&flags[w * channels + 8 * i], channels - 8 * i);
    }
  }
  // Grids that were fitted to the values themselves are marked already.
  if (!finite && grids.image_stride == 0) grids.data->zero_value = NAN;
  return 0;
}

int quantize_outputs(const Device& device, const Image& weight, const FitGrid& fit, const Coded& out, ColumnSums* sums,
                     const InputRange* input) {
  if (input) AMNN_TRY(fit_input(device, *input));
  AMNN_TRY(
      fit_grids(device, {weight.data, weight.pixels() * weight.channels, weight.dtype}, weight.batch, nullptr, fit));
  AMNN_TRY(quantize(device, weight, out));
  const Geometry shape{0, 0, 0, weight.channels, weight.batch, weight.height, weight.width, 1, 1, 1, 1, 1};
  return sums ? sum_columns(device, shape, false, out, sums) : 0;
}

static void dequantize(const Device& device, const Dequantization& job) {
  const uint8_t* index = job.indices;
  const Grids grids = job.grids;
  const Padding crop = job.crop;
  const float* levels = job.levels;
  const Image out = job.out;
  const int channels = out.channels;
  const int height = out.height + crop.top + crop.bottom, width = out.width + crop.left + crop.right;
#pragma omp parallel for num_threads(device.threads) if (out.pixels() * channels > kParallelValues)
  for (int64_t row = 0; row < int64_t(out.batch) * out.height; ++row) {
    const int64_t image = row / out.height, count = out.width;
    const int64_t padded_pixel = (image * height + row % out.height + crop.top) * width + crop.left;
    const uint8_t* __restrict in = index + padded_pixel * channels;
    float* __restrict values = static_cast<float*>(out.data) + out.at(row * count, 0);
    const int64_t step = out.channels_last ? channels : 1, channel_stride = out.channel_stride();
    if (job.blocks.scales) {
      const Grid grid = grids.at(image, 0);
      for (int64_t w = 0; w < count; ++w)
        for_block_scales(job.blocks, padded_pixel + w, [&](int c, float scale) {
          values[c * channel_stride + w * step] = dequantize_index(in[w * channels + c], grid, levels) * scale;
        });
      continue;
    }
    if (out.channels_last && grids.channel_stride == 0 && job.scales.groups == 0) {
      const Grid grid = grids.at(image, 0);
      const float scale = job.scales.at(image, 0, 0);
      for (int64_t i = 0; i < count * channels; ++i) values[i] = dequantize_index(in[i], grid, levels) * scale;
      continue;
    }
    for (int c = 0; c < channels; ++c) {
      const Grid grid = grids.at(image, c);
      const int group = c * int64_t(job.scales.groups) / channels;
      for (int64_t w = 0; w < count; ++w)
        values[c * channel_stride + w * step] =
            dequantize_index(in[w * channels + c], grid, levels) * job.scales.at(image, row * count + w, group);
    }
  }
}

int dequantize(const Device& device, const Dequantization& x, const Dequantization& w) {
  for (const Dequantization& job : {x, w})
    if (job.out.data) dequantize(device, job);
  return 0;
}

static void zero_clipped(const Device& device, const Image& grad, const uint8_t* clipped) {
  const int octets = ceil_div(grad.channels, 8), bytes = grad.dtype == kFloat32 ? 4 : 2;
  const int64_t count = grad.pixels() * octets;
#pragma omp parallel for num_threads(device.threads) if (count > kParallelValues)
  for (int64_t i = 0; i < count; ++i)
    for (int bits = clipped[i]; bits; bits &= bits - 1) {
      const int channel = int(i % octets) * 8 + __builtin_ctz(bits);
      std::memset(static_cast<char*>(grad.data) + grad.at(i / octets, channel) * bytes, 0, bytes);
    }
}

int zero_clipped(const Device& device, const Clipped& x, const Clipped& w) {
  for (const Clipped& job : {x, w})
    if (job.grad.data) zero_clipped(device, job.grad, job.bits);
  return 0;
}

// Images are summed apart and then in order, so the number of threads does not change the result.
int stretch_gradient(const Device& device, const Image& grad, const Coded& codes, const StretchGradient& range) {
  const Padding pad = codes.padding;
  const Image& x = range.values;
  const int channels = x.channels, octets = ceil_div(channels, 8);
  const int64_t height = x.height + pad.top + pad.bottom, width = x.width + pad.left + pad.right;
  const int64_t grad_stride = grad.channel_stride(), value_stride = x.channel_stride();
  const float* levels = codes.levels();
  std::vector<double> sums(x.batch);
#pragma omp parallel for num_threads(device.threads) if (x.pixels() * channels > kParallelValues)
  for (int64_t image = 0; image < x.batch; ++image)
    for (int64_t h = 0, pixel = image * x.plane(); h < x.height; ++h)
      for (int64_t w = 0; w < x.width; ++w, ++pixel) {
        const uint8_t* indices = codes.indices + ((image * height + h + pad.top) * width + w + pad.left) * channels;
        float* grads = static_cast<float*>(grad.data) + grad.at(pixel, 0);
        const float* values = static_cast<const float*>(x.data) + x.at(pixel, 0);
        float sum = 0.f;
        for (int c = 0; c < channels; ++c) {
          const bool clipped = codes.clipped[pixel * octets + c / 8] >> c % 8 & 1;
          const float rounded = dequantize_index(indices[c], codes.grids.at(image, c), levels);
          sum += grads[c * grad_stride] * (clipped ? rounded : rounded - values[c * value_stride]);
          if (clipped) grads[c * grad_stride] = 0.f;
        }
        sums[image] += sum;
      }
  const int images = x.batch / range.rows;
  for (int row = 0; row < range.rows; ++row)
    range.out[row] = float(std::accumulate(&sums[row * images], &sums[row * images] + images, 0.0)) *
                     stretch_share(range.stretch[row]);
  return 0;
}

}  // namespace amnn
