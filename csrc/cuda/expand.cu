// Expands indices into the int8 features that the tensor-core convolution (amnn/ops/tensor_cores.py) multiplies.
//
// One run of features stands for one group's channels at one input pixel, or at one output's tap:
// [level][plane][channel], channels padded to 4 and each level to whole chunks. A thread takes four channels,
// looks up four planes at a time, and transposes them. Writing the features bounds the speed.
#include "product.cuh"

namespace amnn {
namespace {

constexpr int kMaxWidth = 48;  // as in amnn/ops/factorization.py
constexpr int kItemsPerThread = 4;

struct Runs {
  const uint8_t* indices;
  uint32_t* features;
  int64_t runs;
};

__device__ uint32_t one_hot_word(const Table& table, const Grid* x_grid, const Factors& factors, bool weights,
                                 int first, int index) {
  const bool narrow_rows = table.rows <= table.columns, two_bytes = factors.widths[kLevels - 2] != 0;
  const int side = factors.widths[kLevels - 1];
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) {
    const int other = (first + i) % side;
    int value = index == other;
    if (weights == narrow_rows) {
      const int entry = weights ? stored_entry(table, x_grid, other, index) : stored_entry(table, x_grid, index, other);
      value = (!two_bytes ? entry - table_bias(table) - table.low : first < side ? entry >> 8 : entry & 255) - 128;
    }
    word |= uint32_t(value & 255) << (8 * i);
  }
  return word;
}

__global__ void expand_quads(int channels, Table table, const Grid* x_grid, Factors factors, Runs x, Runs w,
                             int64_t x_blocks) {
  __shared__ uint32_t planes[kMaxWidth / 4][kTableSide];
  __shared__ int plane_words[kMaxWidth];
  const bool weights = blockIdx.x >= x_blocks;
  const Runs operand = weights ? w : x;
  const int quads = ceil_div(channels, 4);
  int width = 0, run_words = 0;
#pragma unroll
  for (int level = 0; level < kLevels; ++level) {
    if (int(threadIdx.x) < factors.widths[level]) plane_words[width + threadIdx.x] = run_words + threadIdx.x * quads;
    width += factors.widths[level], run_words += factors.level_words[level];
  }
  const int packs = ceil_div(width, 4);
  static_assert(kThreads == kTableSide);
  for (int pack = 0; pack < packs; ++pack)
    planes[pack][threadIdx.x] = factors.planes ? factors.planes[(weights * packs + pack) * kTableSide + threadIdx.x]
                                               : one_hot_word(table, x_grid, factors, weights, 4 * pack, threadIdx.x);

  const int64_t first = (blockIdx.x - (weights ? x_blocks : 0)) * (kThreads * kItemsPerThread) + threadIdx.x;
  int64_t runs[kItemsPerThread];
  int own_quads[kItemsPerThread], indices[kItemsPerThread][4];
#pragma unroll
  for (int n = 0; n < kItemsPerThread; ++n) {
    runs[n] = (first + n * kThreads) / quads, own_quads[n] = int(first + n * kThreads - runs[n] * quads);
    load(operand.indices + runs[n] * channels + 4 * own_quads[n], 1,
         runs[n] < operand.runs ? channels - 4 * own_quads[n] : 0, indices[n]);
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kItemsPerThread; ++n) {
    if (runs[n] >= operand.runs) break;
    uint32_t* out = operand.features + runs[n] * run_words + own_quads[n];
    const uint32_t present = ~0u >> (8 * greater(0, 4 * own_quads[n] + 4 - channels));
    for (int pack = 0; pack < packs; ++pack) {
      const uint32_t* plane = planes[pack];
      const uint32_t a = plane[indices[n][0]], b = plane[indices[n][1]], c = plane[indices[n][2]],
                     d = plane[indices[n][3]];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned pairs = i < 2 ? 0x5140 : 0x7362;
        const uint32_t word = __byte_perm(__byte_perm(a, b, pairs), __byte_perm(c, d, pairs), i % 2 ? 0x7632 : 0x5410);
        if (4 * pack + i < width) out[plane_words[4 * pack + i]] = word & present;
      }
    }
#pragma unroll
    for (int level = 0; level < kLevels; out += factors.level_words[level++])
      for (int word = factors.widths[level] * quads; word + own_quads[n] < factors.level_words[level]; word += quads)
        out[word] = 0;
  }
}

}  // namespace

int expand(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w, const Table& table,
           const Grid* x_grid, const Factors& factors, uint32_t* x_features, uint32_t* w_features) {
  const Runs activations{x, x_features, shape.in_pixels() * shape.groups},
      weights{w, w_features, int64_t(shape.outputs) * shape.taps()};
  const auto blocks = [&](const Runs& operand) {
    return ceil_div<int64_t>(operand.runs * ceil_div(shape.group_channels(), 4), kThreads * kItemsPerThread);
  };
  return launch(device, expand_quads, blocks(activations) + blocks(weights), kThreads, 0, shape.group_channels(), table,
                x_grid, factors, activations, weights, blocks(activations));
}

}  // namespace amnn
