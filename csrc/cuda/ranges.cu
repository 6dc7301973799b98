// Extremes of dense rows of floats, and what is made of them: quantization grids and the moving activation range.
// Long rows take two passes, the first into one pair per block. Memory bounds the speed.
#include "launch.cuh"

namespace amnn {
namespace {

constexpr int kShortRow = 32;       // up to here one thread takes a row
constexpr int kBlockValues = 8192;  // least work for a block of the first pass
constexpr int kMaxPairs = 1024;     // amnn/ops/cuda.py allocates this many

struct Values {
  const void* data;
  int64_t count;
  int dtype;
};

// `poison` stays 0 while all values are finite, and is NaN otherwise.
struct Extremes {
  float low = INFINITY, high = -INFINITY, poison = 0.f;

  __device__ __forceinline__ void add(float value) {
    low = fminf(low, value), high = fmaxf(high, value), poison += value * 0.f;
  }
};

struct StorePair {
  float* pairs;

  __device__ void operator()(int64_t row, const Extremes& e) const {
    pairs[2 * row] = e.low + e.poison, pairs[2 * row + 1] = e.high;
  }
};

struct FitGrid {
  Grid* grids;
  CodeFormat format;

  __device__ void operator()(int64_t row, const Extremes& e) const {
    float low = e.poison == 0.f ? e.low : 0.f, high = e.poison == 0.f ? e.high : 0.f;
    const float lowest = float(format.lowest), levels = float(format.highest - format.lowest);
    if (format.scheme != kOffset || low == high) low = fminf(low, 0.f), high = fmaxf(high, 0.f);
    float scale = format.scheme == kSymmetric ? fmaxf(-low, high) / float(format.highest) : (high - low) / levels;
    if (scale == 0.f) scale = 1.f;
    const float base = low - scale * lowest;
    float zero = -lowest;
    if (format.scheme == kAffine) zero = -rintf(low / scale);
    if (format.scheme == kOffset) zero = rintf(-base / scale) - lowest;
    zero = lesser(greater(zero, 0.f), levels);
    const float zero_value = scale * (zero + lowest), offset = format.scheme == kOffset ? base : -zero_value;
    grids[row] = {scale, zero, offset, zero_value + offset + e.poison};
  }
};

// `seen` gets the new range, then the batch's extremes.
struct MoveRange {
  float *range, *seen;
  const float* shrink;
  float momentum;
  bool holds_zero;

  __device__ void operator()(int64_t, const Extremes& e) const {
    const float batch[2] = {holds_zero ? fminf(e.low, 0.f) : e.low, holds_zero ? fmaxf(e.high, 0.f) : e.high};
    const bool started = range[0] <= range[1];
    const float target[2] = {batch[0] * shrink[0], batch[1] * shrink[1]};
    for (int i = 0; i < 2; ++i) {
      if (e.poison == 0.f) range[i] = started ? range[i] + momentum * (target[i] - range[i]) : target[i];
      seen[i] = range[i], seen[2 + i] = batch[i] + e.poison;
    }
  }
};

template <typename Sink>
__global__ void long_rows(Values values, int64_t length, Sink sink) {
  constexpr int kPack = 8;
  __shared__ float partial[3][kThreads / kWarp];
  const int64_t end = lesser(values.count, (blockIdx.x + int64_t(1)) * length);
  Extremes e;
  for (int64_t at = blockIdx.x * length + threadIdx.x * kPack; at < end; at += kThreads * kPack) {
    const int count = int(lesser<int64_t>(kPack, end - at));
    float pack[kPack];
    load_floats(values.data, values.dtype, at, 1, count, pack);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (i < count) e.add(pack[i]);
  }
  e.low = warp_reduce(e.low, [](float a, float b) { return fminf(a, b); });
  e.high = warp_reduce(e.high, [](float a, float b) { return fmaxf(a, b); });
  e.poison = warp_sum(e.poison);
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) partial[0][warp] = e.low, partial[1][warp] = e.high, partial[2][warp] = e.poison;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int i = 1; i < kThreads / kWarp; ++i)
    e.low = fminf(e.low, partial[0][i]), e.high = fmaxf(e.high, partial[1][i]), e.poison += partial[2][i];
  sink(blockIdx.x, e);
}

template <typename Sink>
__global__ void short_rows(Values values, int64_t length, Sink sink) {
  const int64_t row = item_index();
  if (row * length >= values.count) return;
  Extremes e;
  for (int i = 0; i < length; ++i) {
    float value[1];
    load_floats(values.data, values.dtype, row * length + i, 1, 1, value);
    e.add(value[0]);
  }
  sink(row, e);
}

template <typename Sink>
int reduce_rows(const Device& device, Values values, int64_t rows, float* pairs, Sink sink) {
  if (rows == 1 && values.count > 2 * kBlockValues) {
    const int64_t length = ceil_div<int64_t>(values.count, kMaxPairs * kBlockValues) * kBlockValues;
    const int64_t blocks = ceil_div(values.count, length);
    AMNN_TRY(launch(device, long_rows<StorePair>, blocks, kThreads, 0, values, length, StorePair{pairs}));
    values = {pairs, 2 * blocks, kFloat32};
  }
  const int64_t length = values.count / rows;
  if (length <= kShortRow) return launch_items(device, short_rows<Sink>, rows, values, length, sink);
  return launch(device, long_rows<Sink>, rows, kThreads, 0, values, length, sink);
}

}  // namespace

AMNN_EXPORT int fit_grids(const Device& device, const void* values, int64_t dtype, int64_t count, int64_t rows,
                          const CodeFormat& format, float* pairs, Grid* grids) {
  return reduce_rows(device, {values, count, int(dtype)}, rows, pairs, FitGrid{grids, format});
}

AMNN_EXPORT int track_range(const Device& device, const void* values, int64_t dtype, int64_t count, float* range,
                            const float* shrink, const float& momentum, int64_t holds_zero, float* pairs, float* seen) {
  return reduce_rows(device, {values, count, int(dtype)}, 1, pairs,
                     MoveRange{range, seen, shrink, momentum, holds_zero != 0});
}

}  // namespace amnn
