// The values that cross from Python. amnn/native/structs.py has their twins, and binding.h checks that they agree.
#pragma once
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define AMNN_INLINE __host__ __device__ __forceinline__
#else
#define AMNN_INLINE inline __attribute__((always_inline))
#endif
#define AMNN_EXPORT extern "C" __attribute__((visibility("default")))

struct CUstream_st;

namespace amnn {

enum Dtype : int { kFloat32, kFloat16, kBfloat16, kInt32, kInt64 };
enum Scheme : int { kAffine, kSymmetric, kOffset, kTable, kThresholds };
enum KernelName : int { kFactored, kSlab, kDirect };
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

// Kernels keep the table as uint16 [weight index][activation index], whatever its real size,
// so that no byte can index outside it.
constexpr int kTableSide = 256;

// The stream and the limits are a GPU's, and `threads` is the CPU's.
struct Device {
  CUstream_st* stream;
  int index, multiprocessors, shared_bytes, threads;
};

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

// value = scale * (index - zero) + zero_value, where `zero` is the index of 0.0.
// `offset` is the value of code 0. A zero_value of NaN marks an operand that was not finite.
struct alignas(16) Grid {
  float scale, zero, offset, zero_value;
};

// One grid per tensor, per image (output channel, for weights) or per image and channel.
struct Grids {
  Grid* data;
  int image_stride, channel_stride;

  AMNN_INLINE Grid& at(int64_t image, int channel) const {
    return data[image * image_stride + int64_t(channel) * channel_stride];
  }
};

// Under token ranges, each row of the activation is divided by its largest magnitude. A row is an image or, with
// `groups`, one group's channels at one pixel.
struct RowScales {
  float* data;
  int groups;

  AMNN_INLINE float at(int64_t image, int64_t pixel, int group) const {
    return !data ? 1.f : data[groups ? pixel * groups + group : image];
  }
  // For a channel of the layer's input or output.
  AMNN_INLINE float of(const Image& image, int64_t pixel, int channel) const {
    return groups ? at(0, pixel, channel / (image.channels / groups)) : at(pixel / image.plane(), 0, 0);
  }
};

// Entries [rows][columns], int32 or float32. They are used rounded and clamped to [low, high].
struct Table {
  const void* entries;
  int dtype, rows, columns;
  int x_lowest, w_lowest, low, high;
  int skip_zeros;
  int by_bits;  // whether it can only change linearly in the bits of the activation's index
};

// A table's columns as lines in the activation; columns.h makes it. Levels count from the lowest weight code, so a
// level can stand in for an index.
constexpr int kColumnUnit = 256;  // levels and `at_zero` are multiples of one over this
constexpr int kMaxChoices = 4080;

struct Columns {
  float levels[kTableSide];
  float noise[kTableSide];  // the mean squared error of the line, over the variance of the activation
  int at_zero[kTableSide];  // the line at the code of 0.0, times kColumnUnit
  float levers[kTableSide];
  float centre, half;  // of the span of usable levels
  uint8_t choices[kMaxChoices];
};

// Over the weights of one output that share a grid, times kColumnUnit.
struct ColumnSums {
  int64_t at_zero, levels;
};

// What turns integer sums into a layer's output. Without grids the sums themselves are stored.
struct Epilogue {
  Image out;
  const void* residual;  // laid out like `out`
  const float* bias;
  const float* check;  // the output is NaN unless this is finite
  const Grid* x_grid;
  Grids w_grids;
  const ColumnSums* column_sums;  // under the table scheme, [output][grid of that output]
  RowScales scales;
};

constexpr int kLevels = 4;  // of the factors of amnn/kernels/factorization.py

// Planes may multiply codes less these centres, which then fit a signed byte. An entry is what the planes give, plus
// `w` times the activation's index, `x` times the weight's, and a constant.
struct Centres {
  int x, w;

  AMNN_INLINE int constant(const Table& table) const { return w * table.x_lowest + x * table.w_lowest - x * w; }
};

// A table convolution of given shapes, with everything worked out but the addresses.
struct Product {
  Geometry shape;
  Table table;
  int widths[kLevels];  // planes, highest level first
  Centres centres;
  int kernel, per_kernel;
};

// An operand's NCHW or OIHW shape, how it is quantized, and where the results lie in a layer's saved bytes.
struct Operand {
  int batch, channels, height, width;
  Padding padding;
  CodeFormat codes;
  int grid_images, grid_channels;
  int rows, row_groups;     // of its `RowScales`; without rows it has none
  int block, block_groups;  // of its `Blocks`; without a size it has none
  int64_t indices, clipped, grids, scales, stairs, blocks;
};

struct Layer {
  Product product;
  Operand x, w;
  int64_t columns;  // their place in the saved bytes
};

// A dense tensor whose shape the layer knows.
struct Floats {
  void* data;
  int dtype, channels_last;
};

struct Entries {
  const void* data;
  int dtype;
};

// An activation range. With `seen` it moves first; that gets the new bounds, then the batch's extremes.
struct Motion {
  float* bounds;
  const float* shrink;
  float* seen;
  float momentum;
  int holds_zero;
};

// The addresses of one forward pass. Those that a layer does not need are null.
struct Forward {
  Floats x, weight, out;
  Entries entries;
  Motion motion;
  const void *residual, *planes;
  const float *bias, *check, *x_stretch, *w_stretch, *w_bounds, *shares;
  char *saved, *workspace;
};

struct Backward {
  Floats grad, x_values, w_values;
  const float *x_levels, *w_levels;
  float* table_grad;
  char *saved, *workspace;
  int crops;   // whether `x_values` leaves the padding away
  int coarse;  // as for `table_gradient`
};

// The last three are for a learned range.
struct OperandGradient {
  Floats grad, values;
  const float* stretch;
  float* stretch_grad;
};

}  // namespace amnn
