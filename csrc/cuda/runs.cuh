// Lays a layer's pixels out in runs of 16, whose activation indices at one tap and channel are one load.
//
// Where the images allow it, a run is one position in 16 of them. The input is then only transposed, as
// [16 images][row][column][channel], and a tap is a distance within that. Otherwise a run is 16 neighbouring pixels,
// and each tap gets a copy, as [run][tap][channel].
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kRun = 16;

// Words that a kernel sets to 0 on the side, which saves a launch.
struct Cleared {
  uint32_t* words;
  int64_t count;
};

// `out` is [run][tap][channel]. The last run repeats the last pixel where it is not full.
int unfold_runs(const Device& device, const Geometry& shape, const uint8_t* x, int rows, uint4* out,
                Cleared cleared = {});

struct Runs {
  bool crosses_images;
  int64_t count;
  Divisor out_w, out_h;
  int64_t pixel_stride;  // between the pixels of a run

  explicit Runs(const Geometry& shape)
      : crosses_images(shape.batch % kRun == 0 && shape.taps() > 1 && shape.in_pixels() * shape.channels <= INT32_MAX),
        count(ceil_div<int64_t>(shape.out_pixels(), kRun)),
        out_w(shape.out_w),
        out_h(shape.out_h),
        pixel_stride(crosses_images ? shape.out_h * shape.out_w : 1) {}

  // Returns the number of loads that hold all indices.
  int64_t size(const Geometry& shape) const {
    return (crosses_images ? shape.in_pixels() / kRun : count * shape.taps()) * shape.channels;
  }

  int lay_out(const Device& device, const Geometry& shape, const uint8_t* x, int rows, uint4* out,
              Cleared cleared) const {
    if (!crosses_images) return unfold_runs(device, shape, x, rows, out, cleared);
    const int features = shape.height * shape.width * shape.channels;
    const Geometry as_linear_layer{shape.batch, 1, 1, features, shape.outputs, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    return unfold_runs(device, as_linear_layer, x, rows, out, cleared);
  }

  // Returns the run's first pixel of the output.
  __device__ __forceinline__ int64_t first_pixel(int64_t run) const {
    if (!crosses_images) return run * kRun;
    const unsigned images = out_h.narrow_quotient(out_w.narrow_quotient(unsigned(run)));
    return run + images * (kRun - 1) * pixel_stride;
  }

  // Returns the place of the run's first tap and channel. Runs past the last one repeat it.
  __device__ __forceinline__ int64_t place(const Geometry& shape, int64_t run) const {
    run = lesser(run, count - 1);
    if (!crosses_images) return run * shape.taps() * shape.channels;
    unsigned images = unsigned(run);
    const unsigned column = out_w.narrow_split(images) * shape.stride_w;
    const unsigned row = out_h.narrow_split(images) * shape.stride_h;
    return ((images * shape.height + row) * shape.width + column) * shape.channels;
  }

  // Returns the distance from there to a tap.
  __device__ __forceinline__ unsigned tap_place(const Geometry& shape, int tap) const {
    return unsigned(crosses_images ? shape.tap_offset(tap) : tap) * shape.channels;
  }
};

}  // namespace amnn
