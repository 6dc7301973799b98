// Turns dense NHWC activations into indices.
//
// A thread takes several octets of channels, and loads all of them before it uses any. Memory bounds the speed.
#include "dense.cuh"

namespace amnn {
namespace {

constexpr int kItems = 2;

template <typename T, bool kHasScales, Rounding kRounding>
__global__ void quantize_dense_octets(Octets octets, const Pack<T, kOctet>* x, Coded out, Divisor group_channels) {
  await_earlier_kernels();
  const unsigned first = blockIdx.x * (kThreads * kItems) + threadIdx.x;
  Place places[kItems];
  Pack<T, kOctet> packs[kItems];
  OctetScales scales[kItems];
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    const Place& at = places[n] = Place(octets, first + n * kThreads);
    packs[n] = at.inside ? x[at.other] : Pack<T, kOctet>{};
    if (kHasScales)
      scales[n] = OctetScales(at.inside ? out.scales : RowScales{}, group_channels, at.image, at.other_pixel, at.octet);
  }
  const SearchTree* tree = planted_tree<kRounding>(out.stairs);
  const Grid grid{out.grids.data->scale, out.grids.data->zero, out.grids.data->offset, 0.f};
  const EvenRounding evenly(grid, out.format);
  float poison = 0.f;
#pragma unroll
  for (int n = 0; n < kItems; ++n) {
    float values[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = float(packs[n].at[i]);
    if (kHasScales) {
      const Quotient one(scales[n].first), other(scales[n].second);
      if (one.is_safe() && other.is_safe()) {
#pragma unroll
        for (int i = 0; i < kOctet; ++i) values[i] = (i < scales[n].boundary ? one : other).of(values[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kOctet; ++i)
          values[i] = Quotient::slowly(values[i], i < scales[n].boundary ? one.divisor : other.divisor);
      }
    }
#pragma unroll
    for (float value : values) poison = __fmaf_rn(value, 0.f, poison);
    uint32_t words[2] = {}, bits;
    if constexpr (kRounding == kByStairs) {
      int indices[kOctet];
      bits = round_by_stairs(values, grid, out.stairs, *tree, indices);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) words[i / 4] |= uint32_t(indices[i]) << i % 4 * 8;
    } else {
      bits = evenly.round(values, words);
    }
    if (first + n * kThreads < octets.count)
      reinterpret_cast<uint2*>(out.indices)[first + n * kThreads] = {words[0], words[1]};
    if (places[n].inside) out.clipped[places[n].other] = uint8_t(bits);
  }
  if (poison != 0.f) out.grids.data->zero_value = NAN;
}

// A warp takes an image, which it reads twice: for its extremes, and then from the cache.
template <typename T>
__global__ void quantize_rows(int rows, int octets, const Pack<T, kOctet>* x, Coded out) {
  await_earlier_kernels();
  const int row = int(item_index() / kWarp), lane = threadIdx.x % kWarp;
  if (row >= rows) return;
  const int first = row * octets, end = first + octets;
  float peak = 0.f, poison = 0.f;
#pragma unroll 4
  for (int octet = first + lane; octet < end; octet += kWarp) {
    const Pack<T, kOctet> pack = x[octet];
#pragma unroll
    for (const T value : pack.at) {
      peak = fmaxf(peak, fabsf(float(value)));
      poison = __fmaf_rn(float(value), 0.f, poison);
    }
  }
  peak = warp_reduce(peak, [](float a, float b) { return fmaxf(a, b); });
  float scale;
  StoreScale{&scale}(0, {-peak, peak, warp_sum(poison)});
  if (lane == 0) out.scales.data[row] = scale;
  const Quotient by_scale(scale);
  const EvenRounding rounding(*out.grids.data, out.format);
#pragma unroll 2
  for (int octet = first + lane; octet < end; octet += kWarp) {
    const Pack<T, kOctet> pack = x[octet];
    float values[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = float(pack.at[i]);
    by_scale.divide(values);
    uint32_t words[2];
    out.clipped[octet] = uint8_t(rounding.round(values, words));
    reinterpret_cast<uint2*>(out.indices)[octet] = {words[0], words[1]};
  }
  if (poison != 0.f) out.grids.data->zero_value = NAN;
}

}  // namespace

int quantize_dense(const Device& device, const Image& x, const Coded& out) {
  const Octets octets(x, out.padding, -1);
  return with_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    auto kernel = out.scales.data ? quantize_dense_octets<T, true, kEvenly> : quantize_dense_octets<T, false, kEvenly>;
    if (rounding_of(out) == kByStairs) kernel = quantize_dense_octets<T, false, kByStairs>;
    return launch_early(device, kernel, octets.blocks(kItems), kThreads, 0, octets,
                        static_cast<const Pack<T, kOctet>*>(x.data), out, group_channels(out.scales, x));
  });
}

int quantize_dense_rows(const Device& device, const Image& x, const Coded& out) {
  return with_type(x.dtype, [&](auto type) {
    using T = decltype(type);
    return launch_items(device, quantize_rows<T>, int64_t(x.batch) * kWarp, x.batch,
                        int(x.plane() * x.channels / kOctet), static_cast<const Pack<T, kOctet>*>(x.data), out);
  });
}

}  // namespace amnn
