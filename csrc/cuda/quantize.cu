// Float images to padded NHWC indices and back, and the gradient mask of clipped values.
// A thread takes 8 channels of one pixel. `clipped` holds one bit per unpadded value: [pixel][ceil(channels / 8)]
// bytes. Memory bounds the speed.
#include "launch.cuh"

namespace amnn {
namespace {

constexpr int kOctet = 8;

struct Position {
  int64_t image;
  int h, w;

  __device__ __forceinline__ Position(int64_t pixel, const Divisor& height, const Divisor& width) : image(pixel) {
    w = int(width.split(image)), h = int(height.split(image));
  }
};

__global__ void quantize_octets(PixelSlices work, Divisor height, Divisor width, Image x, Padding pad,
                                CodeFormat format, Grids grids, uint8_t* index, uint8_t* clipped) {
  int64_t padded_pixel;
  int octet;
  if (!work.locate(padded_pixel, octet)) return;
  const Position at(padded_pixel, height, width);
  const int h = pad.source(at.h - pad.top, x.height), w = pad.source(at.w - pad.left, x.width);
  const int channel = octet * kOctet, count = x.channels - channel;
  const int64_t pixel = (at.image * x.height + h) * x.width + w;
  float values[kOctet] = {};
  if (h >= 0 && w >= 0) load_floats(x.data, x.dtype, x.at(pixel, channel), x.channel_stride(), count, values);

  int indices[kOctet], bits = 0;
  float poison = 0.f;
  Grid grid;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i == 0 || (grids.channel_stride && i < count)) {
      const Grid& source = grids.at(at.image, channel + i);
      grid = {source.scale, source.zero, source.offset, 0.f};  // other threads may be marking the residual
    }
    const Quantized q = quantize_value(values[i], grid, format);
    indices[i] = int(q.index), bits |= (q.clipped() && i < count) << i, poison += values[i] * 0.f;
  }
  store(index + padded_pixel * x.channels + channel, 1, count, indices);
  if (h >= 0 && w >= 0 && h == at.h - pad.top && w == at.w - pad.left)
    clipped[pixel * work.slices + octet] = uint8_t(bits);
  // Grids that were fitted to the values themselves are marked already.
  if (poison != 0.f && grids.image_stride == 0) grids.data->residual = NAN;
}

__global__ void dequantize_octets(PixelSlices work, Divisor height, Divisor width, const uint8_t* index, Padding crop,
                                  Grids grids, const float* remap, Image out) {
  int64_t pixel;
  int octet;
  if (!work.locate(pixel, octet)) return;
  const Position at(pixel, height, width);
  const int64_t row = at.image * (out.height + crop.top + crop.bottom) + at.h + crop.top;
  const int64_t source = row * (out.width + crop.left + crop.right) + at.w + crop.left;
  const int channel = octet * kOctet, count = out.channels - channel;
  int indices[kOctet];
  load(index + source * out.channels + channel, 1, count, indices);
  float values[kOctet];
  Grid grid;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i == 0 || (grids.channel_stride && i < count)) grid = grids.at(at.image, channel + i);
    values[i] = dequantize_index(indices[i], grid, remap);
  }
  store_floats(out.data, out.dtype, out.at(pixel, channel), out.channel_stride(), count, values);
}

__global__ void zero_clipped_octets(Image grad, const uint8_t* clipped, int64_t total) {
  const int64_t first = item_index() * kOctet;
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

}  // namespace

AMNN_EXPORT int quantize(const Device& device, const Image& x, const Padding& pad, const CodeFormat& format,
                         const Grids& grids, uint8_t* index, uint8_t* clipped) {
  const Divisor height(x.height + pad.top + pad.bottom), width(x.width + pad.left + pad.right);
  const PixelSlices work(x.batch * height.value * width.value, x.channels, kOctet, x.channels_last);
  return launch_items(device, quantize_octets, work.items(), work, height, width, x, pad, format, grids, index,
                      clipped);
}

// `crop` is the border of `index` that `out` leaves away. `remap` is null or replaces each index.
AMNN_EXPORT int dequantize(const Device& device, const uint8_t* index, const Padding& crop, const Grids& grids,
                           const float* remap, const Image& out) {
  const PixelSlices work(out.pixels(), out.channels, kOctet, out.channels_last);
  return launch_items(device, dequantize_octets, work.items(), work, Divisor(out.height), Divisor(out.width), index,
                      crop, grids, remap, out);
}

AMNN_EXPORT int zero_clipped(const Device& device, const Image& grad, const uint8_t* clipped) {
  const int64_t total = grad.pixels() * ceil_div(grad.channels, kOctet);
  return launch_items(device, zero_clipped_octets, ceil_div<int64_t>(total, kOctet), grad, clipped, total);
}

}  // namespace amnn
