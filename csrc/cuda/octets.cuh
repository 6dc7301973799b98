// What the kernels that quantize and dequantize share. Their threads take octets, which are 8 channels of one pixel.
#pragma once
#include "rounding.cuh"

namespace amnn {

constexpr int kOctet = 8;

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

// Returns whether it is NHWC in whole octets, aligned, and small enough for the positions of `Octets`.
inline bool is_dense(const Image& image, const Padding& pad) {
  const int64_t padded = int64_t(image.height + pad.top + pad.bottom) * (image.width + pad.left + pad.right);
  return image.channels_last && image.channels % kOctet == 0 && reinterpret_cast<uintptr_t>(image.data) % 16 == 0 &&
         image.batch * padded * (image.channels / kOctet) < INT32_MAX / 2;
}

inline bool suits_dense(const Grids& grids, const RowScales& scales, const Image& image) {
  return !grids.image_stride && !grids.channel_stride && scales.groups * kOctet <= image.channels;
}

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

// Returns what the index `i` of an octet is worth.
__device__ __forceinline__ float value_of(uint2 indices, int i, const Grid& grid, const float* levels = nullptr) {
  const uint32_t word = i < 4 ? indices.x : indices.y;
  if (levels) return dequantize_index(word >> i % 4 * 8 & 255, grid, levels);
  return grid.scale * centred_index(word, i % 4, grid) + grid.zero_value;
}

// Calls body with a value of the float type that `dtype` names.
template <typename Body>
int with_type(int dtype, Body body) {
  return dtype == kFloat32 ? body(float{}) : dtype == kFloat16 ? body(__half{}) : body(__nv_bfloat16{});
}

inline Divisor group_channels(const RowScales& scales, const Image& image) {
  return image.channels / greater(scales.groups, 1);
}

}  // namespace amnn
