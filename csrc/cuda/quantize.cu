// Turns float images into padded NHWC indices. A thread takes 8 channels of one pixel, and memory bounds the speed.
// These kernels take any layout, and leave the usual one to dense.cu.
#include <array>

#include "dense.cuh"

namespace amnn {
namespace {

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

}  // namespace amnn
