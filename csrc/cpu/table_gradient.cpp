// The table gradient, in the fixed point of numerics.h.
// A task is a span of pixels, a tile of 16 outputs and a few taps. Per tap it bins the outputs' gradients by
// activation index, one cache line at a time, and then adds each output's bins to the column of its weight.
// Stores to L1 bound the speed.
#include <algorithm>

#include "vectors.h"

namespace amnn {
namespace {

constexpr int kSpanPixels = 16384;
constexpr int kTapsAtOnce = 8;  // independent bins hide the latency of a repeated index
constexpr int kTaskTaps = 16;

struct Tile {
  int first, outputs;
};

// Tiles stay inside a group unless groups are narrow.
std::vector<Tile> make_tiles(const Geometry& shape) {
  const int span = shape.group_outputs() >= kLineWords / 4 ? shape.group_outputs() : shape.outputs;
  std::vector<Tile> tiles;
  for (int start = 0; start < shape.outputs; start += span)
    for (int o = 0; o < span; o += kLineWords) tiles.push_back({start + o, lesser(kLineWords, span - o)});
  return tiles;
}

// One span and tile of an NHWC gradient as fixed point; `norms` gets each output's L1 norm.
void fix_span(const float* grad, int stride, int pixels, int outputs, double* norms, Line* fixed) {
  double sums[kLineWords] = {}, gains[kLineWords];
  for (int64_t p = 0; p < pixels; ++p)
    for (int lane = 0; lane < outputs; ++lane) sums[lane] += fabsf(grad[p * stride + lane]);
  for (int lane = 0; lane < outputs; ++lane) norms[lane] = sums[lane], gains[lane] = fixed_point_gain(sums[lane]);
  for (int64_t p = 0; p < pixels; ++p) {
    fixed[p] = Line{};
    for (int lane = 0; lane < outputs; ++lane) fixed[p].words[lane] = int(rint(grad[p * stride + lane] * gains[lane]));
  }
}

// All lanes see the same activations.
__attribute__((noinline)) void bin_together(const uint8_t* x, const int64_t* corners, const int64_t (&at)[kTapsAtOnce],
                                            const Line* fixed, int pixels, Line* bins) {
  const uint8_t* taps[kTapsAtOnce];
  for (int t = 0; t < kTapsAtOnce; ++t) taps[t] = x + at[t];
  for (int p = 0; p < pixels; ++p) {
    const Line grad = fixed[p];
    const int64_t corner = corners[p];
#pragma GCC unroll 8
    for (int t = 0; t < kTapsAtOnce; ++t) {
      Line& bin = bins[t * kPaddedLines + taps[t][corner]];
      for (int v = 0; v < kLineVectors; ++v) bin.vectors[v] += grad.vectors[v];
    }
  }
}

// Each lane has a channel of its own.
void bin_apart(const uint8_t* x, const int64_t* corners, const int (&channels)[kLineWords], const Line* fixed,
               int pixels, Line* bins) {
  for (int p = 0; p < pixels; ++p) {
    const uint8_t* indices = x + corners[p];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLineWords; ++lane) bins[indices[channels[lane]]].words[lane] += fixed[p].words[lane];
  }
}

int used_rows(const Line* bins, int rows, int* used) {
  int count = 0;
  for (int a = 0; a < rows; ++a) {
    uint32_t any = 0;
    for (int lane = 0; lane < kLineWords; ++lane) any |= bins[a].words[lane];
    used[count] = a;
    count += any != 0;
  }
  return count;
}

}  // namespace

AMNN_EXPORT int64_t table_gradient_bytes(const Device&, const Geometry& shape, const Table&) {
  return int64_t(make_tiles(shape).size()) * shape.out_pixels() * sizeof(Line);
}

// `memory` is aligned to a cache line.
AMNN_EXPORT int table_gradient(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                               const Floats& floats, const Table& table, const Grid* x_grid, const Grids& w_grids, bool,
                               char* memory, float* out) {
  const int threads = device.threads;
  const float* grad = static_cast<const float*>(floats.data);
  Line* fixed = reinterpret_cast<Line*>(memory);
  const std::vector<Tile> tiles = make_tiles(shape);
  const int64_t total = shape.out_pixels(), depth = shape.depth(), tile_count = tiles.size();
  const int64_t spans = ceil_div<int64_t>(total, kSpanPixels), chunks = ceil_div<int64_t>(depth, kTaskTaps);
  const int channels = shape.group_channels(), shift = total_shift(spans * depth * shape.outputs);
  const auto span_pixels = [&](int64_t span) { return int(lesser<int64_t>(kSpanPixels, total - span * kSpanPixels)); };
  std::vector<double> norms(spans * shape.outputs);
  std::vector<int64_t> totals(table.columns * table.rows);
  double bound = 0;

#pragma omp parallel for num_threads(threads) reduction(max : bound)
  for (int64_t task = 0; task < spans * tile_count; ++task) {
    const int64_t span = task / tile_count, first = span * kSpanPixels;
    const Tile tile = tiles[task % tile_count];
    double* norm = &norms[span * shape.outputs + tile.first];
    fix_span(grad + first * shape.outputs + tile.first, shape.outputs, span_pixels(span), tile.outputs, norm,
             fixed + task % tile_count * total + first);
    for (int lane = 0; lane < tile.outputs; ++lane)
      bound = greater(bound, column_bound(norm[lane], w_grids, tile.first + lane, channels));
  }

#pragma omp parallel num_threads(threads)
  {
    std::vector<int64_t> own(totals.size()), corners(span_pixels(0));
    std::vector<Line> bins(kTapsAtOnce * kPaddedLines);
    int64_t current_span = -1;
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < spans * tile_count * chunks; ++task) {
      const int64_t span = task / chunks / tile_count, tile_index = task / chunks % tile_count;
      const int64_t begin = task % chunks * kTaskTaps, end = lesser(depth, begin + kTaskTaps);
      const Tile tile = tiles[tile_index];
      const int pixels = span_pixels(span);
      const Line* tile_grad = fixed + tile_index * total + span * kSpanPixels;
      if (span != current_span)
        for (int p = 0; p < pixels; ++p) corners[p] = shape.corner(span * kSpanPixels + p) * shape.channels;
      current_span = span;
      int first_channel[kLineWords];
      for (int lane = 0; lane < kLineWords; ++lane)
        first_channel[lane] = (tile.first + lesser(lane, tile.outputs - 1)) / shape.group_outputs() * channels;

      for (int64_t k0 = begin; k0 < end; k0 += kTapsAtOnce) {
        const int taps = int(lesser<int64_t>(kTapsAtOnce, end - k0));
        int64_t at[kTapsAtOnce];
        for (int t = 0; t < kTapsAtOnce; ++t) {
          const int64_t k = lesser(k0 + t, end - 1);
          at[t] = shape.tap_offset(int(k / channels)) * shape.channels + k % channels;
          std::fill_n(&bins[t * kPaddedLines], table.rows, Line{});
        }
        if (first_channel[0] == first_channel[kLineWords - 1]) {
          bin_together(x + first_channel[0], corners.data(), at, tile_grad, pixels, bins.data());
        } else {
          for (int t = 0; t < taps; ++t)
            bin_apart(x + at[t], corners.data(), first_channel, tile_grad, pixels, &bins[t * kPaddedLines]);
        }
        for (int t = 0; t < taps; ++t) {
          const Line* tap_bins = &bins[t * kPaddedLines];
          int used[kTableSide];
          const int count = used_rows(tap_bins, table.rows, used);
          for (int lane = 0; lane < tile.outputs; ++lane) {
            const int output = tile.first + lane;
            const float scale = w_grids.data ? w_grids.at(output, int((k0 + t) % channels)).scale : 1.f;
            const int share = column_share(norms[span * shape.outputs + output], scale, bound);
            int64_t* column = &own[(w[output * depth + k0 + t] & (table.columns - 1)) * table.rows];
            for (int i = 0; i < count; ++i)
              column[used[i]] += weighted_bin(int(tap_bins[used[i]].words[lane]), share, shift);
          }
        }
      }
    }
#pragma omp critical
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += own[i];
  }
  for (int a = 0; a < table.rows; ++a)
    for (int b = 0; b < table.columns; ++b)
      out[a * table.columns + b] = gradient_entry(totals[b * table.rows + a], bound, shift, table, x_grid, a);
  return 0;
}

}  // namespace amnn
