// The table convolution. A task is a run of pixels and a tile of 32 outputs, from indices to finished output.
//
// slab:   for each tap, the table columns of the tile's 32 weights are transposed into a slab of 256 cache lines.
//         One line then holds 32 products of one activation. L2 bandwidth bounds the speed.
// direct: one scalar lookup per product, for depthwise layers, narrow groups and few pixels.
// factored: see factored.h.
#include <algorithm>
#include <memory>

#include "factored.h"

namespace amnn {
namespace {

constexpr int kTileOutputs = 2 * kLineWords;  // word i of a line holds outputs i and 16 + i
constexpr int kSlabTaps = 16;                 // slabs that are built together: 256 KB
constexpr int kSlabPixels = 4096, kDirectPixels = 256;
constexpr int kLanesAtOnce = 8, kSparePixels = 8;

struct alignas(64) Sums {
  int lane[kTileOutputs];
};

struct Problem {
  Geometry shape;
  Table table;
  Epilogue epilogue;
  const uint8_t *x, *w;
  const uint16_t* stored;
  bool slab;
  // Per product of one output, where its activation and weight lie. Products that share a weight grid are adjacent.
  std::vector<int64_t> x_offsets, w_offsets;
  int64_t grid_depth;
  const Features* features = nullptr;
};

// Int holds the sum of all taps that share a weight grid.
template <typename Int>
class Worker {
 public:
  Worker(const Problem& problem, int pixels)
      : p_(problem),
        corners_(pixels),
        sums_(new Sums[pixels + kSparePixels]),
        windows_(new Sums[pixels]),
        slabs_(new Line[p_.slab && !p_.features ? kSlabTaps * kPaddedLines : 0]()),
        totals_(sizeof(Int) > 4 ? pixels : 0),
        values_(new Values[pixels]),
        shared_windows_(pixels + kSparePixels) {}

  void run(int64_t first_pixel, int pixels, int first_output, int outputs) {
    const Geometry& shape = p_.shape;
    pixels_ = pixels, outputs_ = outputs;
    for (int i = 0; i < pixels; ++i) corners_[i] = p_.x + shape.corner(first_pixel + i) * shape.channels;
    for (int lane = 0; lane < kTileOutputs; ++lane) {
      output_[lane] = first_output + lesser(lane, outputs - 1);
      channel_[lane] = output_[lane] / shape.group_outputs() * shape.group_channels();
      weights_[lane] = p_.w + output_[lane] * shape.depth();
    }
    for (int64_t k = 0; k < shape.depth(); k += p_.grid_depth) {
      std::fill_n(totals_.begin(), sizeof(Int) > 4 ? pixels : 0, Totals{});
      for (int64_t part = k; part < k + p_.grid_depth; part += kInt32Depth) {
        const int64_t end = lesser(part + kInt32Depth, k + p_.grid_depth);
        p_.features ? sum_features() : p_.slab ? sum_slabs(part, end) : sum_directly(part, end);
        if constexpr (sizeof(Int) > 4) add_to_totals();
      }
      if (p_.epilogue.x_grid) scale(k);
    }
    store(first_pixel);
  }

 private:
  struct Totals {
    Int sum[kTileOutputs], window[kTileOutputs];
  };
  struct alignas(64) Values {
    float lane[kTileOutputs];
  };

  void fill_slab(int64_t k, Line* slab) const {
    for (int part = 0; part < 4; ++part) {
      const Shorts8* columns[8];
      for (int i = 0; i < 8; ++i) {
        const int weight = weights_[part * 4 + i / 2 + i % 2 * kLineWords][p_.w_offsets[k]];
        columns[i] = reinterpret_cast<const Shorts8*>(p_.stored + weight * kTableSide);
      }
      for (int a = 0; a < p_.table.rows; a += 8) {
        Shorts8 block[8];
        for (int i = 0; i < 8; ++i) block[i] = columns[i][a / 8];
        transpose(block);
        for (int i = 0; i < 8; ++i) reinterpret_cast<Shorts8*>(slab + a + i)[part] = block[i];
      }
    }
  }

  // Adding whole words sums the low halves plus 65536 times the high ones, which are summed apart as well.
  // kAdjacent promises kSlabTaps activations that lie side by side.
  template <bool kAdjacent>
  __attribute__((noinline)) void add_slabs(const int64_t* offsets, int count, bool first) {
    const int taps = kAdjacent ? kSlabTaps : count, pixels = pixels_;
    const uint32_t bias = taps * table_bias(p_.table);
    const Line* slabs = slabs_.get();
    for (int pixel = 0; pixel < pixels; ++pixel) {
      const uint8_t* x = corners_[pixel] + channel_[0] + (kAdjacent ? offsets[0] : 0);
      Words* sums = reinterpret_cast<Words*>(&sums_[pixel]);
      Words both[2][kLineVectors] = {}, high[2][kLineVectors] = {};  // two chains hide the adder's latency
      int window = first ? 0 : shared_windows_[pixel];
      const auto add = [&](int t, int chain) {
        const size_t index = scalar(x[kAdjacent ? t : offsets[t]]);
        window += index;
#pragma GCC unroll 4
        for (int v = 0; v < kLineVectors; ++v) {
          const Words products = (slabs + t * kPaddedLines)[index].vectors[v];
          both[chain][v] += products, high[chain][v] += products >> 16;
        }
      };
#pragma GCC unroll 8
      for (int t = 0; t + 1 < taps; t += 2) add(t, 0), add(t + 1, kLineVectors == 1);
      if (taps % 2) add(taps - 1, 0);
      shared_windows_[pixel] = window;
#pragma GCC unroll 4
      for (int v = 0; v < kLineVectors; ++v) {
        const Words upper = high[0][v] + high[1][v];
        sums[v] = (first ? Words{} : sums[v]) + both[0][v] + both[1][v] - (upper << 16) - bias;
        sums[kLineVectors + v] = (first ? Words{} : sums[kLineVectors + v]) + upper - bias;
      }
    }
  }

  void sum_slabs(int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; k += kSlabTaps) {
      const int taps = int(lesser<int64_t>(kSlabTaps, end - k));
      for (int t = 0; t < taps; ++t) fill_slab(k + t, &slabs_[t * kPaddedLines]);
      const int64_t* offsets = &p_.x_offsets[k];
      const bool adjacent = taps == kSlabTaps && std::adjacent_find(offsets, offsets + taps, [](int64_t a, int64_t b) {
                                                   return b != a + 1;
                                                 }) == offsets + taps;
      adjacent ? add_slabs<true>(offsets, taps, k == begin) : add_slabs<false>(offsets, taps, k == begin);
    }
    spread_windows();
  }

  void sum_features() {
#ifdef __AVX512BW__
    if (packed_output_ != output_[0]) p_.features->pack_weights(weights_, packed_);
    packed_output_ = output_[0];
    for (int pixel = 0; pixel < pixels_; pixel += Features::kPixels) {
      int64_t runs[Features::kPixels];
      for (int i = 0; i < Features::kPixels; ++i)
        runs[i] = (corners_[lesser(pixel + i, pixels_ - 1)] - p_.x + channel_[0]) / p_.shape.group_channels();
      p_.features->sum(runs, packed_.data(), reinterpret_cast<Line*>(&sums_[pixel]), &shared_windows_[pixel]);
    }
    spread_windows();
#endif
  }

  // All lanes of a tile inside one group see the same activations.
  void spread_windows() {
    if (!p_.epilogue.x_grid) return;
    for (int pixel = 0; pixel < pixels_; ++pixel)
      std::fill_n(windows_[pixel].lane, kTileOutputs, shared_windows_[pixel]);
  }

  // Per pixel, vector code forms the table positions of a few taps, and scalar code looks them up.
  __attribute__((noinline)) void sum_directly(int64_t begin, int64_t end) {
    const int outputs = outputs_;
    const bool depthwise =
        outputs == kTileOutputs && p_.shape.groups == p_.shape.outputs && p_.shape.group_channels() == 1;
    const uint16_t* stored = p_.stored;
    std::fill_n(sums_.get(), pixels_, Sums{});
    std::fill_n(windows_.get(), pixels_, Sums{});
    for (int64_t k = begin; k < end; k += kSlabTaps) {
      const int taps = int(lesser<int64_t>(kSlabTaps, end - k)), bias = taps * table_bias(p_.table);
      alignas(64) uint16_t columns[kSlabTaps][kTileOutputs], positions[kSlabTaps][kTileOutputs];
      for (int t = 0; t < taps; ++t)
        for (int lane = 0; lane < kTileOutputs; ++lane)
          columns[t][lane] = weights_[lane][p_.w_offsets[k + t]] * kTableSide;
      for (int pixel = 0; pixel < pixels_; ++pixel) {
        alignas(64) uint16_t window[kTileOutputs] = {};
        for (int t = 0; t < taps; ++t) {
          const uint8_t* x = corners_[pixel] + p_.x_offsets[k + t];
          uint8_t indices[kTileOutputs] = {};
          if (depthwise)
            std::memcpy(indices, x + channel_[0], kTileOutputs);
          else
            for (int lane = 0; lane < outputs; ++lane) indices[lane] = x[channel_[lane]];
#pragma omp simd
          for (int lane = 0; lane < kTileOutputs; ++lane)
            positions[t][lane] = columns[t][lane] + indices[lane], window[lane] += indices[lane];
        }
#pragma omp simd
        for (int lane = 0; lane < kTileOutputs; ++lane) windows_[pixel].lane[lane] += window[lane];
        for (int lane = 0; lane < outputs; lane += kLanesAtOnce) {
          int sums[kLanesAtOnce] = {};
          for (int t = 0; t < taps; ++t)
#pragma GCC unroll 8
            for (int i = 0; i < kLanesAtOnce; ++i) sums[i] += scalar(stored[positions[t][lane + i]]);
          for (int i = 0; i < kLanesAtOnce; ++i) sums_[pixel].lane[lane + i] += sums[i] - bias;
        }
      }
    }
  }

  void add_to_totals() {
    for (int pixel = 0; pixel < pixels_; ++pixel)
      for (int lane = 0; lane < outputs_; ++lane) {
        totals_[pixel].sum[lane] += sums_[pixel].lane[lane];
        if (p_.epilogue.x_grid) totals_[pixel].window[lane] += windows_[pixel].lane[lane];
      }
  }

  const Int* sums(int pixel) const {
    if constexpr (sizeof(Int) > 4)
      return totals_[pixel].sum;
    else
      return sums_[pixel].lane;
  }
  const Int* windows(int pixel) const {
    if constexpr (sizeof(Int) > 4)
      return totals_[pixel].window;
    else
      return windows_[pixel].lane;
  }

  // Adds the value of the taps from `k` on that share a weight grid.
  void scale(int64_t k) {
    const Grid x_grid = *p_.epilogue.x_grid;
    const Int depth = Int(p_.grid_depth), centre = depth * int(x_grid.zero);
    float product[kTileOutputs], window[kTileOutputs], constant[kTileOutputs];
    Int zero[kTileOutputs], shift[kTileOutputs];
    for (int lane = 0; lane < outputs_; ++lane) {
      Int weights = 0;
      for (int64_t i = k; i < k + depth; ++i) weights += weights_[lane][p_.w_offsets[i]];
      const int grid = int(k / depth), grids = int(p_.shape.depth() / depth);
      const Terms<Int> t(p_.table, x_grid, p_.epilogue.w_grids.at(output_[lane], grid), depth, weights,
                         column_sums_at(p_.epilogue, output_[lane], grid, grids));
      product[lane] = t.product, window[lane] = t.window, constant[lane] = t.constant;
      zero[lane] = t.zero, shift[lane] = t.shift;
    }
    if (k == 0) std::fill_n(values_.get(), pixels_, Values{});
    const int outputs = outputs_;
    for (int pixel = 0; pixel < pixels_; ++pixel) {
      const Int *sum = sums(pixel), *indices = windows(pixel);
      float* values = values_[pixel].lane;
#pragma omp simd
      for (int lane = 0; lane < outputs; ++lane)
        values[lane] += Terms<Int>::value(product[lane], window[lane], constant[lane], zero[lane], shift[lane],
                                          sum[lane], indices[lane] - centre);
    }
  }

  // Calls write(position, pixel, lane) for every output, in an order that suits the output's layout.
  template <typename Write>
  void for_each_output(int64_t first_pixel, Write write) const {
    constexpr int kRun = 64;
    const Image& out = p_.epilogue.out;
    const int64_t plane = out.plane();
    const int outputs = outputs_;
    for (int pixel = 0, run = 1; pixel < pixels_; pixel += run) {
      const int64_t position = out.at(first_pixel + pixel, output_[0]);
      if (out.channels_last) {
        for (int lane = 0; lane < outputs; ++lane) write(position + lane, pixel, lane);
        continue;
      }
      run = int(lesser<int64_t>(lesser(kRun, pixels_ - pixel), plane - (first_pixel + pixel) % plane));
      for (int lane = 0; lane < outputs; ++lane)
        for (int i = 0; i < run; ++i) write(position + lane * plane + i, pixel + i, lane);
    }
  }

  void store(int64_t first_pixel) const {
    void* out = p_.epilogue.out.data;
    if (p_.epilogue.out.dtype == kInt32)
      return for_each_output(
          first_pixel, [&](int64_t at, int pixel, int lane) { static_cast<int*>(out)[at] = int(sums(pixel)[lane]); });
    if (p_.epilogue.out.dtype == kInt64)
      return for_each_output(
          first_pixel, [&](int64_t at, int pixel, int lane) { static_cast<int64_t*>(out)[at] = sums(pixel)[lane]; });
    float bias[kTileOutputs];
    for (int lane = 0; lane < outputs_; ++lane) bias[lane] = output_bias(p_.epilogue, output_[lane]);
    const float* residual = static_cast<const float*>(p_.epilogue.residual);
    Values* values = values_.get();
    for (int pixel = 0; p_.epilogue.scales.data && pixel < pixels_; ++pixel)
      for (int lane = 0; lane < outputs_; ++lane)
        values[pixel].lane[lane] *= p_.epilogue.scales.of(p_.epilogue.out, first_pixel + pixel, output_[lane]);
    for_each_output(first_pixel, [&](int64_t at, int pixel, int lane) {
      const float value = values[pixel].lane[lane] + bias[lane];
      static_cast<float*>(out)[at] = residual ? value + residual[at] : value;
    });
  }

  const Problem& p_;
  std::vector<const uint8_t*> corners_;
  std::unique_ptr<Sums[]> sums_, windows_;  // of table entries and of activation indices
  std::unique_ptr<Line[]> slabs_;
  std::vector<Totals> totals_;
  std::unique_ptr<Values[]> values_;
  std::vector<int> shared_windows_;
  std::vector<Line> packed_;
  int packed_output_ = -1;
  int pixels_ = 0, outputs_ = 0, output_[kTileOutputs], channel_[kTileOutputs];
  const uint8_t* weights_[kTileOutputs];
};

template <typename Int>
void run_tasks(const Problem& problem, int threads) {
  const Geometry& shape = problem.shape;
  // A slab serves one group; direct tiles may cross groups.
  const int span = problem.slab ? shape.group_outputs() : shape.outputs, span_tiles = ceil_div(span, kTileOutputs);
  const int64_t tiles = int64_t(shape.outputs / span) * span_tiles, total = shape.out_pixels();
  const int64_t runs =
      greater(ceil_div<int64_t>(total, problem.slab ? kSlabPixels : kDirectPixels), ceil_div<int64_t>(threads, tiles));
  const int pixels = int(ceil_div(total, runs));
#pragma omp parallel num_threads(threads)
  {
    Worker<Int> worker(problem, pixels);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < ceil_div<int64_t>(total, pixels) * tiles; ++task) {
      const int64_t first_pixel = task / tiles * pixels;
      const int tile = int(task % tiles), within = tile % span_tiles * kTileOutputs;
      worker.run(first_pixel, int(lesser<int64_t>(pixels, total - first_pixel)), tile / span_tiles * span + within,
                 lesser(kTileOutputs, span - within));
    }
  }
}

}  // namespace

AMNN_EXPORT int64_t can_factor(const Device&) { return has_dot_products(); }

AMNN_EXPORT int64_t product_bytes(const Device&, const Product&) { return 0; }

// For the factored kernel, the depth is at most kInt32Depth and weights have no per-kernel grids.
int multiply(const Device& device, const Product& product, const uint8_t* x, const uint8_t* w, const Table& table,
             const void* planes, const Epilogue& epilogue, char*) {
  const Geometry& shape = product.shape;
  const int threads = device.threads;
  std::vector<Line> lines(kTableEntries / kTileOutputs);
  uint16_t* stored = reinterpret_cast<uint16_t*>(lines.data());
  for (int a0 = 0; a0 < table.rows; a0 += 4)
    for (int b = 0; b < table.columns; ++b)
      for (int a = a0; a < a0 + 4; ++a) stored[b * kTableSide + a] = stored_entry(table, epilogue.x_grid, a, b);

  const bool per_kernel = product.per_kernel;
  const int taps = shape.taps(), channels = shape.group_channels();
  Problem problem{
      shape, table, epilogue, x, w, stored, product.kernel != kDirect, {}, {}, per_kernel ? taps : shape.depth()};
  for (int64_t k = 0; k < shape.depth(); ++k) {
    const int tap = int(per_kernel ? k % taps : k / channels), channel = int(per_kernel ? k / taps : k % channels);
    problem.x_offsets.push_back(shape.tap_offset(tap) * shape.channels + channel);
    problem.w_offsets.push_back(int64_t(tap) * channels + channel);
  }
#ifdef __AVX512BW__
  Factors factors{static_cast<const uint32_t*>(planes), product.centres, product.centres.constant(table)};
  std::memcpy(factors.widths, product.widths, sizeof(factors.widths));
  const std::unique_ptr<Features> features(product.kernel == kFactored ? new Features(threads, shape, x, factors)
                                                                       : nullptr);
  problem.features = features.get();
#endif
  problem.grid_depth <= kNarrowDepth ? run_tasks<int>(problem, threads) : run_tasks<int64_t>(problem, threads);
  return 0;
}

}  // namespace amnn
