// The values that cross from Python. amnn/ops/native.py packs them field by field, in this order.
#pragma once
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define AMNN_INLINE __host__ __device__ __forceinline__
#else
#define AMNN_INLINE inline __attribute__((always_inline))
#endif
#define AMNN_EXPORT extern "C" __attribute__((visibility("default")))

namespace amnn {

enum Dtype : int { kFloat32, kFloat16, kBfloat16, kInt32, kInt64 };
enum Scheme : int { kAffine, kSymmetric, kOffset };
enum PadMode : int { kZeros, kReflect, kReplicate, kCircular };

template <typename T>
AMNN_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <typename T>
AMNN_INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
AMNN_INLINE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}

// A dense tensor of four dimensions, stored as NCHW or NHWC.
struct Image {
  void* data;
  int dtype, channels_last;
  int batch, channels, height, width;

  AMNN_INLINE int64_t plane() const { return int64_t(height) * width; }
  AMNN_INLINE int64_t pixels() const { return batch * plane(); }
  AMNN_INLINE int64_t channel_stride() const { return channels_last ? 1 : plane(); }
  // `pixel` counts over batch, height and width.
  AMNN_INLINE int64_t at(int64_t pixel, int channel) const {
    if (channels_last) return pixel * channels + channel;
    return pixel + (pixel / plane() * (channels - 1) + channel) * plane();
  }
};

struct Padding {
  int left, right, top, bottom, mode;

  // The position that a padded position copies, or -1 for a zero.
  AMNN_INLINE int source(int position, int size) const {
    if (position >= 0 && position < size) return position;
    if (mode == kReflect) return position < 0 ? -position : 2 * (size - 1) - position;
    if (mode == kReplicate) return position < 0 ? 0 : size - 1;
    if (mode == kCircular) return position < 0 ? position + size : position - size;
    return -1;
  }
};

// A convolution of padded activation indices [batch][height][width][channels]
// with weight indices [outputs][kernel_h][kernel_w][channels / groups].
struct Geometry {
  int batch, height, width, channels;
  int outputs, kernel_h, kernel_w;
  int stride_h, stride_w, dilation_h, dilation_w, groups;
  int out_h, out_w;

  AMNN_INLINE int group_channels() const { return channels / groups; }
  AMNN_INLINE int group_outputs() const { return outputs / groups; }
  AMNN_INLINE int taps() const { return kernel_h * kernel_w; }
  AMNN_INLINE int64_t depth() const { return int64_t(taps()) * group_channels(); }
  AMNN_INLINE int64_t in_pixels() const { return int64_t(batch) * height * width; }
  AMNN_INLINE int64_t out_pixels() const { return int64_t(batch) * out_h * out_w; }
  // The input pixel under the first tap of an output pixel.
  AMNN_INLINE int64_t corner(int64_t pixel) const {
    const int64_t row = pixel / out_w, image = row / out_h;
    return (image * height + (row - image * out_h) * stride_h) * width + (pixel - row * out_w) * stride_w;
  }
  // Input pixels from the first tap to this one.
  AMNN_INLINE int64_t tap_offset(int tap) const {
    return int64_t(tap / kernel_w * dilation_h) * width + tap % kernel_w * dilation_w;
  }
};

struct CodeFormat {
  int lowest, highest, scheme;
};

// value = scale * (index - zero) + residual, where `zero` is the index of 0.0 and `residual` its value.
// `offset` is the value of code 0. A residual of NaN marks an operand that was not finite.
struct alignas(16) Grid {
  float scale, zero, offset, residual;
};

// One grid per tensor, per image (output channel, for weights) or per image and channel.
struct Grids {
  Grid* data;
  int image_stride, channel_stride;

  AMNN_INLINE Grid& at(int64_t image, int channel) const {
    return data[image * image_stride + int64_t(channel) * channel_stride];
  }
};

// Entries [rows][columns], int32 or float32. They are used rounded and clamped to [low, high].
struct Table {
  const void* entries;
  int dtype, rows, columns;
  int x_lowest, w_lowest, low, high;
  int skip_zeros;
};

// What turns integer sums into a layer's output. Without grids the sums themselves are stored.
struct Epilogue {
  Image out;
  const void* residual;  // laid out like `out`
  const float* bias;
  const float* check;  // the output is NaN unless this is finite
  const Grid* x_grid;
  Grids w_grids;
};

}  // namespace amnn
