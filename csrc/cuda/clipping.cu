// What the backward pass does with clipped values: it zeroes their gradients, and finds that of a learned range.
// A thread takes 8 channels of one pixel, and memory bounds the speed.
#include "octets.cuh"

namespace amnn {
namespace {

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

// The same as `sum_stretch_terms`, for one range of a dense activation.
template <typename T, typename Value>
__global__ void sum_dense_terms(Octets octets, Pack<T, kOctet>* grad, const Pack<Value, kOctet>* x, Coded codes,
                                StretchGradient range) {
  await_earlier_kernels();
  const Grid grid = *codes.grids.data;
  float sum = 0.f;
  for (unsigned item = blockIdx.x * kThreads + threadIdx.x; item < octets.count; item += gridDim.x * kThreads) {
    const uint2 indices = reinterpret_cast<const uint2*>(codes.indices)[Place(octets, item).other];
    const Pack<Value, kOctet> values = x[item];
    const int bits = codes.clipped[item];
    Pack<T, kOctet> grads = grad[item];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const float rounded = value_of(indices, i, grid);
      sum += float(grads.at[i]) * (bits >> i & 1 ? rounded : rounded - float(values.at[i]));
      if (bits >> i & 1) grads.at[i] = T(0.f);
    }
    if (bits) grad[item] = grads;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) range.parts[blockIdx.x] = sum * stretch_share(*range.stretch);
}

// Leaves `parts` partial sums in the range's workspace.
int sum_dense_stretch(const Device& device, const Image& grad, const Coded& in, const StretchGradient& range,
                      int parts) {
  return with_type(grad.dtype, [&](auto type) {
    return with_type(range.values.dtype, [&](auto value_type) {
      using T = decltype(type);
      using Value = decltype(value_type);
      return launch_early(device, sum_dense_terms<T, Value>, parts, kThreads, 0, Octets(grad, in.padding, 1),
                          static_cast<Pack<T, kOctet>*>(grad.data),
                          static_cast<const Pack<Value, kOctet>*>(range.values.data), in, range);
    });
  });
}

}  // namespace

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
