// Dense NHWC activations to indices and back, and the gradient of their learned range.
//
// A thread takes several octets of channels, and loads all of them before it uses any. Memory bounds the speed.
#include "dense.cuh"
#include "rounding.cuh"

namespace amnn {
namespace {

constexpr int kItems = 2;

// The octets of an image, and where they lie in one that is larger by `border`.
struct Octets {
  unsigned count;
  Divisor channels, width, height;
  Padding border;
  unsigned other_width, other_height;

  // `sign` is 1 to walk over the image itself, and -1 to walk over the padded one.
  Octets(const Image& image, const Padding& pad, int sign)
      : channels(image.channels / kOctet),
        width(image.width + (sign < 0) * (pad.left + pad.right)),
        height(image.height + (sign < 0) * (pad.top + pad.bottom)),
        border{sign * pad.left, sign * pad.right, sign * pad.top, sign * pad.bottom},
        other_width(unsigned(width.value + border.left + border.right)),
        other_height(unsigned(height.value + border.top + border.bottom)) {
    count = unsigned(image.batch * height.value * width.value * channels.value);
  }
  int64_t blocks(int items) const { return ceil_div<int64_t>(count, kThreads * items); }
};

struct Place {
  unsigned image, pixel, octet;
  unsigned other_pixel, other;  // in the other image
  bool inside;                  // of both

  Place() = default;
  __device__ __forceinline__ Place(const Octets& octets, unsigned item) : pixel(item) {
    octet = octets.channels.narrow_split(pixel), image = pixel;
    const unsigned w = octets.width.narrow_split(image) + octets.border.left;
    const unsigned h = octets.height.narrow_split(image) + octets.border.top;
    other_pixel = (image * octets.other_height + h) * octets.other_width + w;
    other = other_pixel * unsigned(octets.channels.value) + octet;
    inside = item < octets.count && w < octets.other_width && h < octets.other_height;
  }
};

// The row scales of an octet, which lies in one group or in two.
struct OctetScales {
  float first, second;
  int boundary;

  OctetScales() = default;
  __device__ __forceinline__ OctetScales(const RowScales& scales, const Divisor& group_channels, unsigned image,
                                         unsigned pixel, unsigned octet) {
    unsigned group = octet * kOctet;
    boundary = int(group_channels.value - group_channels.narrow_split(group));
    first = scales.at(image, pixel, group), second = scales.at(image, pixel, group + (boundary < kOctet));
  }
};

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

// Returns what the index `i` of an octet is worth.
__device__ __forceinline__ float value_of(uint2 indices, int i, const Grid& grid, const float* levels = nullptr) {
  const uint32_t word = i < 4 ? indices.x : indices.y;
  if (levels) return dequantize_index(word >> i % 4 * 8 & 255, grid, levels);
  return grid.scale * centred_index(word, i % 4, grid) + grid.zero_value;
}

template <typename T, bool kHasScales>
__global__ void dequantize_dense_octets(Octets octets, Dequantization job, Divisor group_channels) {
  constexpr int kOwnItems = 2 * kItems;
  await_earlier_kernels();
  const unsigned first = blockIdx.x * (kThreads * kOwnItems) + threadIdx.x;
  uint2 indices[kOwnItems];
  OctetScales scales[kOwnItems];
#pragma unroll
  for (int n = 0; n < kOwnItems; ++n) {
    const Place at(octets, lesser(first + n * kThreads, octets.count - 1));
    indices[n] = reinterpret_cast<const uint2*>(job.indices)[at.other];
    if (kHasScales) scales[n] = OctetScales(job.scales, group_channels, at.image, at.pixel, at.octet);
  }
  const Grid grid = *job.grids.data;
#pragma unroll
  for (int n = 0; n < kOwnItems; ++n) {
    Pack<T, kOctet> pack;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      const float value = value_of(indices[n], i, grid, job.levels);
      pack.at[i] = T(kHasScales ? value * (i < scales[n].boundary ? scales[n].first : scales[n].second) : value);
    }
    if (first + n * kThreads < octets.count) static_cast<Pack<T, kOctet>*>(job.out.data)[first + n * kThreads] = pack;
  }
}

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

// Calls body with a value of the float type that `dtype` names.
template <typename Body>
int with_type(int dtype, Body body) {
  return dtype == kFloat32 ? body(float{}) : dtype == kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

Divisor group_channels(const RowScales& scales, const Image& image) {
  return image.channels / greater(scales.groups, 1);
}

}  // namespace

bool is_dense(const Image& image, const Padding& pad) {
  const int64_t padded = int64_t(image.height + pad.top + pad.bottom) * (image.width + pad.left + pad.right);
  return image.channels_last && image.channels % kOctet == 0 && reinterpret_cast<uintptr_t>(image.data) % 16 == 0 &&
         image.batch * padded * (image.channels / kOctet) < INT32_MAX / 2;
}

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

int dequantize_dense(const Device& device, const Dequantization& job) {
  const Octets octets(job.out, job.crop, 1);
  return with_type(job.out.dtype, [&](auto type) {
    using T = decltype(type);
    return launch_early(device, job.scales.data ? dequantize_dense_octets<T, true> : dequantize_dense_octets<T, false>,
                        octets.blocks(2 * kItems), kThreads, 0, octets, job, group_channels(job.scales, job.out));
  });
}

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

}  // namespace amnn
