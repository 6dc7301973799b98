// Operand gradients from a float32 table [256][256] with a value for each pair of indices. `grad` is NHWC.
// Threads take images or outputs, so no two write one value. One scalar lookup per product bounds the speed.
#include <algorithm>

#include "vectors.h"

namespace amnn {

// out[input pixel][channel] = sum of grad * (scale * slopes[x][w] + offset), for the whole padded input.
AMNN_EXPORT int pair_input_gradient(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                                    const float* grad, const float* slopes, const Grids& grids, float* out) {
  const int channels = shape.group_channels();
  const int64_t plane = int64_t(shape.out_h) * shape.out_w,
                values = int64_t(shape.height) * shape.width * shape.channels;
#pragma omp parallel for num_threads(device.threads)
  for (int64_t image = 0; image < shape.batch; ++image) {
    std::fill_n(out + image * values, values, 0.f);
    for (int64_t pixel = image * plane; pixel < (image + 1) * plane; ++pixel)
      for (int tap = 0; tap < shape.taps(); ++tap) {
        const int64_t corner = (shape.corner(pixel) + shape.tap_offset(tap)) * shape.channels;
        for (int o = 0; o < shape.outputs; ++o) {
          const int64_t at = corner + o / shape.group_outputs() * channels;
          const uint8_t* weights = w + o * shape.depth() + tap * channels;
          const float g = grad[pixel * shape.outputs + o];
          for (int c = 0; c < channels; ++c) {
            const Grid& grid = grids.at(o, c);
            out[at + c] += g * (grid.scale * slopes[x[at + c] * kTableSide + weights[c]] + grid.offset);
          }
        }
      }
  }
  return 0;
}

// out[output][tap][channel] = sum of grad * values[x][w].
AMNN_EXPORT int pair_weight_gradient(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                                     const float* grad, const float* values, float* out) {
  const int channels = shape.group_channels();
#pragma omp parallel for num_threads(device.threads)
  for (int o = 0; o < shape.outputs; ++o) {
    std::vector<double> sums(shape.depth());
    const uint8_t* weights = w + o * shape.depth();
    for (int64_t pixel = 0; pixel < shape.out_pixels(); ++pixel) {
      const uint8_t* corner = x + shape.corner(pixel) * shape.channels + o / shape.group_outputs() * channels;
      const float g = grad[pixel * shape.outputs + o];
      for (int tap = 0, k = 0; tap < shape.taps(); ++tap) {
        const uint8_t* indices = corner + shape.tap_offset(tap) * shape.channels;
        for (int c = 0; c < channels; ++c, ++k) sums[k] += g * values[indices[c] * kTableSide + weights[k]];
      }
    }
    std::copy(sums.begin(), sums.end(), out + o * shape.depth());
  }
  return 0;
}

}  // namespace amnn
