// What the ways to a table's gradient share. table_gradient.cu takes any layer and chooses among them.
// plane_gradient.cu is faster for an activation of few planes, and skipping_gradient.cu for large layers.
#pragma once
#include "runs.cuh"

namespace amnn {

constexpr int kBinStride = kWarp + 1;  // words; odd, so that a column reads without conflicts too
constexpr int kWideTaps = 6;           // whose bins a block holds, as [tap][index][lane]

inline int bin_bytes(int taps, int rows) { return taps * rows * kBinStride * sizeof(int); }

inline bool fits_wide_bins(const Device& device, int rows) {
  constexpr int kStaticBytes = 4096;
  return bin_bytes(kWideTaps, rows) + kStaticBytes <= device.shared_bytes;
}

struct GradientOperands {
  const uint8_t *x, *w;
  const void* grad;  // NHWC
  int dtype;
  Grids w_grids;
};

// The norms and the totals of the fixed point that numerics.h describes.
struct Binning {
  static constexpr int kChunkPixels = 256;  // of one partial norm

  int rows, columns, copies, shift;
  int span, span_chunks;  // the pixels and the chunks of a span
  int64_t spans;
  double *chunk_norms, *norms;  // [span][chunk][output] and [span][output]
  unsigned long long* totals;   // [copy][column][row], then the bound: zeroed together
  double* bound;
  int* sums = nullptr;     // of the gradients, [span][output], where an index is skipped
  int* skipped = nullptr;  // if there is such an index, the totals' rows are stored XOR that

  explicit Binning(const Table& table)
      : rows(table.rows), columns(table.columns), copies(lesser(64, 4 * kTableEntries / (rows * columns))) {}

  void lay_out(const Geometry& shape, int span_pixels, Workspace& workspace) {
    span = span_pixels;
    span_chunks = int(ceil_div<int64_t>(lesser<int64_t>(span, shape.out_pixels()), kChunkPixels));
    spans = ceil_div<int64_t>(shape.out_pixels(), span);
    shift = total_shift(spans * shape.depth() * shape.outputs);
    chunk_norms = workspace.take<double>(spans * span_chunks * shape.outputs);
    norms = workspace.take<double>(spans * shape.outputs);
    totals = workspace.take<unsigned long long>(total_count() + 1);
    bound = reinterpret_cast<double*>(totals + total_count());
  }

  AMNN_INLINE int total_count() const { return copies * rows * columns; }
};

// The first clears the totals and the sums, and finds the norms. The second turns the totals into the gradient.
int start_binning(const Device& device, const Geometry& shape, const GradientOperands& in, const Binning& binning);
int finish_binning(const Device& device, const Binning& binning, const Table& table, const Grid* x_grid, float* out);

constexpr int kMostPlanes = __CUDA_ARCH_LIST__ == 900 ? 32 : 16;  // with more, table_gradient.cu is as fast

bool has_few_planes(const Geometry& shape, const Table& table, int most_planes);

// Each output has one weight grid at most.
int plane_gradient(const Device& device, const Geometry& shape, const GradientOperands& in, const Table& table,
                   const Grid* x_grid, bool coarse, char* memory, float* out);
int64_t plane_gradient_bytes(const Device& device, const Geometry& shape, const Table& table, bool coarse);

constexpr int kRowTaps = 3;

inline bool has_rows_of_taps(const Geometry& shape) {
  return shape.kernel_w == kRowTaps && shape.stride_w == 1 && shape.dilation_w == 1;
}

bool suits_skipping(const Device& device, const Geometry& shape);

int skipping_gradient(const Device& device, const Geometry& shape, const GradientOperands& in, const Table& table,
                      const Grid* x_grid, char* memory, float* out);
int64_t skipping_gradient_bytes(const Device& device, const Geometry& shape, const Table& table);

}  // namespace amnn
