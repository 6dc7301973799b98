// The sums of wide.h on the CPU, and the search for a value's code among a format's thresholds.
//
// A job is a cache line of outputs for many pixels. For a run of taps it first expands the table into a slab, which
// has a line of entries for each tap and activation code. A pixel then adds one line for each tap, so the second-level
// cache bounds the speed. With few pixels a slab would hardly be read, and each product is looked up instead.
#include <algorithm>

#include "../wide.h"
#include "vectors.h"

namespace amnn {
namespace {

constexpr int kRunTaps = 32;      // of a slab, unless a block sets them
constexpr int kJobPixels = 4096;  // whose totals stay in the cache
constexpr int kPixelsAtOnce = 4;  // so that additions need not wait for each other

// One tap of a slab: where its activation lies from a pixel's corner, and its weight within an output's.
struct SlabTap {
  int64_t x, w;
};

template <int kCount>
struct FloatsOf {
  typedef float Vector __attribute__((vector_size(kCount * sizeof(float))));
};

template <typename Part>
struct SlabJob {
  static constexpr int kOutputs = 64 / sizeof(Part);
  typedef Part Parts __attribute__((vector_size(64)));
  using Totals = typename FloatsOf<kOutputs>::Vector;
  struct alignas(64) Cell {
    Parts parts;
  };
  struct alignas(64) ScaledCell {
    Totals totals;
  };

  const WideProduct& product;
  const Geometry& shape;
  int group, first_output, outputs;
  int64_t first_pixel;
  int pixels;
  int lines_per_tap = product.rows + 1;  // the last is of zeros, for taps that are not active
  std::vector<SlabTap> taps = {};
  std::vector<Cell> slab = {};
  std::vector<int64_t> corners = {};

  int output_at(int lane) const { return first_output + lesser(lane, outputs - 1); }

  void fill_slab() {
    const Part* table = static_cast<const Part*>(product.table);
    slab.resize(greater(slab.size(), taps.size() * lines_per_tap));
    for (size_t tap = 0; tap < taps.size(); ++tap) {
      int columns[kOutputs];
      for (int lane = 0; lane < kOutputs; ++lane)
        columns[lane] = product.w[output_at(lane) * shape.depth() + taps[tap].w];
      for (int row = 0; row < product.rows; ++row) {
        Part* line = reinterpret_cast<Part*>(&slab[tap * lines_per_tap + row]);
        for (int lane = 0; lane < kOutputs; ++lane) line[lane] = table[row * product.columns + columns[lane]];
      }
    }
  }

  void add_slab(int pixel, Cell* sums) const {
    const uint8_t* active = product.active;
    const Cell* lines = slab.data();
    Cell kept[kPixelsAtOnce];
    int64_t starts[kPixelsAtOnce];
    for (int i = 0; i < kPixelsAtOnce; ++i) {
      kept[i] = sums[i];
      starts[i] = corners[pixel + i] * shape.channels + group * shape.group_channels();
    }
    for (const SlabTap& tap : taps) {
#pragma GCC unroll 4
      for (int i = 0; i < kPixelsAtOnce; ++i) {
        const int64_t at = starts[i] + tap.x;
        kept[i].parts += lines[!active || active[at] ? product.x[at] : product.rows].parts;
      }
      lines += lines_per_tap;
    }
    std::copy_n(kept, kPixelsAtOnce, sums);
  }

  SlabTap tap_of(int tap, int channel) const {
    return {shape.tap_offset(tap) * shape.channels + channel, int64_t(tap) * shape.group_channels() + channel};
  }

  template <typename Total, typename Stored>
  void store(const std::vector<Stored>& totals) const {
    for (int pixel = 0; pixel < pixels; ++pixel)
      std::memcpy(static_cast<Total*>(product.out) + (first_pixel + pixel) * shape.outputs + first_output,
                  &totals[pixel], outputs * sizeof(Total));
  }

  void sum_without_blocks() {
    std::vector<Cell> totals(corners.size());
    for (int64_t first = 0; first < shape.depth(); first += kRunTaps) {
      taps.clear();
      for (int64_t step = first; step < lesser(first + kRunTaps, shape.depth()); ++step)
        taps.push_back(tap_of(int(step % shape.taps()), int(step / shape.taps())));
      fill_slab();
      for (int pixel = 0; pixel < pixels; pixel += kPixelsAtOnce) add_slab(pixel, &totals[pixel]);
    }
    store<Part>(totals);
  }

  void sum_blocks() {
    const int blocks = block_count(product);
    std::vector<ScaledCell> totals(corners.size());
    for (int block = 0; block < blocks; ++block)
      for (int tap = 0; tap < shape.taps(); ++tap) {
        taps.clear();
        const int end = lesser((block + 1) * product.block, shape.group_channels());
        for (int channel = block * product.block; channel < end; ++channel) taps.push_back(tap_of(tap, channel));
        fill_slab();
        Totals w_scales = {};
        for (int lane = 0; lane < kOutputs; ++lane)
          w_scales[lane] = product.w_blocks[(int64_t(output_at(lane)) * shape.taps() + tap) * blocks + block];
        const float* x_scales = product.x_blocks + (shape.tap_offset(tap) * shape.groups + group) * blocks + block;
        for (int pixel = 0; pixel < pixels; pixel += kPixelsAtOnce) {
          Cell sums[kPixelsAtOnce] = {};
          add_slab(pixel, sums);
          for (int i = 0; i < kPixelsAtOnce; ++i) {
            const float x_scale = x_scales[corners[pixel + i] * shape.groups * blocks];
            totals[pixel + i].totals += __builtin_convertvector(sums[i].parts, Totals) * (x_scale * w_scales);
          }
        }
      }
    store<float>(totals);
  }

  void run() {
    for (int pixel = 0; pixel < ceil_div(pixels, kPixelsAtOnce) * kPixelsAtOnce; ++pixel)
      corners.push_back(shape.corner(first_pixel + lesser(pixel, pixels - 1)));
    product.block ? sum_blocks() : sum_without_blocks();
  }
};

template <typename Part>
void all_sums(const Device& device, const WideProduct& product) {
  const Geometry& shape = product.shape;
  const int64_t pixels = shape.out_pixels();
  const int lanes = SlabJob<Part>::kOutputs;
  if (2 * pixels < product.rows || 4 * shape.group_outputs() <= lanes) {
#pragma omp parallel for num_threads(device.threads)
    for (int64_t item = 0; item < pixels * shape.outputs; ++item)
      wide_sum<Part>(product, item / shape.outputs, int(item % shape.outputs));
    return;
  }
  const int tiles = ceil_div(shape.group_outputs(), lanes);
  const int64_t spans = ceil_div<int64_t>(pixels, kJobPixels);
  const int64_t span = ceil_div(pixels, spans);
#pragma omp parallel for num_threads(device.threads)
  for (int64_t job = 0; job < spans * shape.groups * tiles; ++job) {
    const int group = int(job / tiles % shape.groups);
    const int first = int(job % tiles) * lanes;
    const int64_t first_pixel = job / tiles / shape.groups * span;
    const int outputs = lesser(lanes, shape.group_outputs() - first);
    const int first_output = group * shape.group_outputs() + first;
    SlabJob<Part>{product, shape, group, first_output, outputs, first_pixel, int(lesser(span, pixels - first_pixel))}
        .run();
  }
}

}  // namespace

int wide_sums(const Device& device, const WideProduct& product) {
  if (product.dtype == kInt32) all_sums<int32_t>(device, product);
  if (product.dtype == kInt64) all_sums<int64_t>(device, product);
  if (product.dtype == kFloat32) all_sums<float>(device, product);
  return 0;
}

// `values` are float32 patterns. The `steps` thresholds ascend, as integers in the floats' total order, and `steps` is
// a power of two. Several searches go side by side, since each of their reads waits for the one before it.
AMNN_EXPORT int find_codes(const Device& device, const int32_t* values, int64_t count, const int32_t* thresholds,
                           const int32_t* codes, int steps, int32_t* out) {
  constexpr int kSearches = 64;
#pragma omp parallel for num_threads(device.threads) if (count > kParallelValues)
  for (int64_t first = 0; first < count; first += kSearches) {
    const int searches = int(lesser<int64_t>(kSearches, count - first));
    int32_t keys[kSearches];
    int32_t places[kSearches] = {};
    for (int i = 0; i < searches; ++i) keys[i] = values[first + i] ^ (values[first + i] >> 31 & 0x7fffffff);
    for (int half = steps / 2; half; half /= 2)
      for (int i = 0; i < searches; ++i) places[i] += half & -int(keys[i] > thresholds[places[i] + half - 1]);
    for (int i = 0; i < searches; ++i) out[first + i] = codes[places[i]];
  }
  return 0;
}

}  // namespace amnn
