// Turns both operands' indices back into floats, in one launch.
//
// A thread takes 8 channels of one pixel, in any layout. Of a dense NHWC activation it takes several such octets, and
// loads all of them before it uses any. Memory bounds the speed.
#include "octets.cuh"

namespace amnn {
namespace {

constexpr int kDenseItems = 4;

// An operand of any layout.
struct AnyOperand : Dequantization {
  PixelSlices work;
  Divisor height, width;

  explicit AnyOperand(const Dequantization& job)
      : Dequantization(job),
        work(out.data ? out.pixels() : 0, out.channels, kOctet, out.channels_last),
        height(out.height),
        width(out.width) {}
  int64_t thread_blocks() const { return ceil_div<int64_t>(work.items(), kThreads); }

  __device__ __forceinline__ void dequantize(unsigned block) const {
    int64_t pixel;
    int octet;
    if (!work.locate(pixel, octet, int64_t(block) * kThreads + threadIdx.x)) return;
    const Position at(pixel, height, width);
    const int64_t row = at.image * (out.height + crop.top + crop.bottom) + at.h + crop.top;
    const int64_t source = row * (out.width + crop.left + crop.right) + at.w + crop.left;
    const int channel = octet * kOctet, count = out.channels - channel;
    int own[kOctet];
    load(indices + source * out.channels + channel, 1, count, own);
    float values[kOctet];
    Grid grid;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      if (i == 0 || (grids.channel_stride && i < count)) grid = grids.at(at.image, channel + i);
      values[i] = dequantize_index(own[i], grid, levels);
      if (scales.data && i < count) values[i] *= scales.of(out, pixel, channel + i);
    }
    if (blocks.scales) {
      float block_scales[kOctet];
      read_block_scales(blocks, source, channel, count, block_scales);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) values[i] *= block_scales[i];
    }
    store_floats(out.data, out.dtype, out.at(pixel, channel), out.channel_stride(), count, values);
  }
};

// A dense activation with one grid and no blocks.
template <typename T, bool kHasScales>
struct DenseOperand : Dequantization {
  Octets octets;
  Divisor channels;  // of a group

  explicit DenseOperand(const Dequantization& job)
      : Dequantization(job), octets(out, crop, 1), channels(group_channels(scales, out)) {}
  int64_t thread_blocks() const { return octets.blocks(kDenseItems); }

  __device__ __forceinline__ void dequantize(unsigned block) const {
    const unsigned first = block * (kThreads * kDenseItems) + threadIdx.x;
    uint2 own[kDenseItems];
    OctetScales rows[kDenseItems];
#pragma unroll
    for (int n = 0; n < kDenseItems; ++n) {
      const Place at(octets, lesser(first + n * kThreads, octets.count - 1));
      own[n] = reinterpret_cast<const uint2*>(indices)[at.other];
      if (kHasScales) rows[n] = OctetScales(scales, channels, at.image, at.pixel, at.octet);
    }
    const Grid grid = *grids.data;
#pragma unroll
    for (int n = 0; n < kDenseItems; ++n) {
      Pack<T, kOctet> pack;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const float value = value_of(own[n], i, grid, levels);
        pack.at[i] = T(kHasScales ? value * (i < rows[n].boundary ? rows[n].first : rows[n].second) : value);
      }
      if (first + n * kThreads < octets.count) static_cast<Pack<T, kOctet>*>(out.data)[first + n * kThreads] = pack;
    }
  }
};

template <typename Activation>
__global__ void dequantize_operands(Activation x, AnyOperand w, unsigned w_blocks) {
  await_earlier_kernels();
  if (blockIdx.x < w_blocks)
    w.dequantize(blockIdx.x);
  else
    x.dequantize(blockIdx.x - w_blocks);
}

template <typename Activation>
int launch_both(const Device& device, const Activation& x, const AnyOperand& w) {
  return launch_early(device, dequantize_operands<Activation>, x.thread_blocks() + w.thread_blocks(), kThreads, 0, x, w,
                      unsigned(w.thread_blocks()));
}

}  // namespace

int dequantize(const Device& device, const Dequantization& x, const Dequantization& w) {
  const AnyOperand weight(w);
  if (!x.out.data || !is_dense(x.out, x.crop) || x.blocks.scales || !suits_dense(x.grids, x.scales, x.out))
    return launch_both(device, AnyOperand(x), weight);
  return with_type(x.out.dtype, [&](auto type) {
    using T = decltype(type);
    if (x.scales.data) return launch_both(device, DenseOperand<T, true>(x), weight);
    return launch_both(device, DenseOperand<T, false>(x), weight);
  });
}

}  // namespace amnn
