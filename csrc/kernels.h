// What csrc/cpu and csrc/cuda each provide, and passes.h puts in order. Functions return 0 or an error code.
//
// Activation indices are padded and NHWC, and weight indices OHWI. `clipped` holds one bit per unpadded value, as
// [pixel][ceil(channels / 8)] bytes.
#pragma once
#include "ranges.h"

#define AMNN_TRY(...) \
  if (const int error = (__VA_ARGS__)) return error

namespace amnn {

// Carves aligned arrays out of one allocation. Without memory it only adds up their sizes.
struct Workspace {
  char* memory;
  int64_t bytes = 0;

  template <typename T>
  T* take(int64_t count) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(memory) + bytes;
    bytes += ceil_div<int64_t>(count * sizeof(T), 256) * 256;
    return reinterpret_cast<T*>(address);
  }
};

// A quantized operand.
struct Coded {
  uint8_t *indices, *clipped;
  Grids grids;
  Padding padding;
  CodeFormat format;
  const Columns* columns;  // under the table scheme
  RowScales scales;
  Stairs stairs;
  Blocks blocks;

  // What stands in for each index when it is turned into a value, or null if nothing does.
  AMNN_INLINE const float* levels() const { return columns ? columns->levels : stairs.levels(); }
};

// How values become indices. Kernels take it as a template argument.
enum Rounding { kEvenly, kByColumns, kByStairs };

AMNN_INLINE Rounding rounding_of(const Coded& codes) {
  return codes.columns ? kByColumns : codes.stairs.rows ? kByStairs : kEvenly;
}

template <Rounding kRounding>
AMNN_INLINE Quantized rounded(float value, const Grid& grid, const CodeFormat& format, const Columns* columns,
                              const Stairs& stairs) {
  if constexpr (kRounding == kByColumns) return choose_column(value, grid, format, *columns);
  if constexpr (kRounding == kByStairs) return stairs.quantized(value, grid);
  return quantize_value(value, grid, format);
}

// `crop` is the border of the indices that `out` leaves away. `levels` is null or has a stand-in for each index.
struct Dequantization {
  const uint8_t* indices;
  Grids grids;
  Padding crop;
  const float* levels;
  Image out;
  RowScales scales;
  Blocks blocks;
};

struct Clipped {
  Image grad;
  const uint8_t* bits;
};

// The gradient of a learned range, with one stretch for each of `rows` equal shares of the images.
struct StretchGradient {
  Image values;
  const float* stretch;
  int rows;
  float *parts, *out;  // the first is workspace for kMaxParts values
};

// `pairs` is workspace for 2 * kMaxParts values.
int fit_grids(const Device& device, const Values& values, int64_t rows, float* pairs, const FitGrid& fit);
int find_row_scales(const Device& device, const Values& values, int64_t rows, float* pairs, const StoreScale& store);
int move_range(const Device& device, const Values& values, float* pairs, const MoveRange& move);

// The activation's range in one call. It moves with the `values` if its motion has `seen`.
struct InputRange {
  Values values;
  float* pairs;
  MoveRange move;

  AMNN_INLINE bool moves() const { return move.motion.seen; }
};

// Moves the range if it is to move, and fits the activation's grid to it.
inline int fit_input(const Device& device, const InputRange& input) {
  if (input.moves()) return move_range(device, input.values, input.pairs, input.move);
  return fit_grids(device, {input.move.motion.bounds, 2, kFloat32}, 1, input.pairs, input.move.fit);
}

// Finds the block scales or, unless they are `fitted`, sets them to 1.
int fit_blocks(const Device& device, const Image& values, const Coded& out, bool fitted);

// Whether `quantize` finds the scales of these values' rows by itself.
bool finds_row_scales(const Image& values, const Coded& out);
int quantize(const Device& device, const Image& values, const Coded& out);
// Fits the grids, quantizes and, if there are `sums`, sums the columns. Each output has one grid, of its own extremes.
// With an `input`, it also does the work of `fit_input`, which saves a GPU one launch.
int quantize_outputs(const Device& device, const Image& weight, const FitGrid& fit, const Coded& out, ColumnSums* sums,
                     const InputRange* input);
// These two take both operands at once, and leave out one without an address.
int dequantize(const Device& device, const Dequantization& x, const Dequantization& w);
int zero_clipped(const Device& device, const Clipped& x, const Clipped& w);
// Also does what zero_clipped does.
int stretch_gradient(const Device& device, const Image& grad, const Coded& in, const StretchGradient& range);

int fit_columns(const Device& device, const Table& table, const Grid* x_grid, const float* shares, Columns* out);
// `out` is [output][1, or with `per_kernel` each channel of its group].
int sum_columns(const Device& device, const Geometry& shape, bool per_kernel, const Coded& w, ColumnSums* out);
// Takes from a table's gradient what would only move the columns' constants.
int centre_gradient(const Device& device, const Table& table, const Columns* columns, float* grad);

// `planes` are int8 [operand][plane / 4][256][4]. Without them, a GPU factors a narrow table by itself: the narrower
// operand is one-hot, and the other one holds the entries.
int multiply(const Device& device, const Product& product, const uint8_t* x, const uint8_t* w, const Table& table,
             const void* planes, const Epilogue& epilogue, char* memory);
AMNN_EXPORT int64_t product_bytes(const Device& device, const Product& product);

// `grad` is NHWC. Missing grids count as a scale of 1. With `coarse`, the error may be 1e-3 of the norm instead of
// 1e-4.
AMNN_EXPORT int table_gradient(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w,
                               const Floats& grad, const Table& table, const Grid* x_grid, const Grids& w_grids,
                               bool coarse, char* memory, float* out);
AMNN_EXPORT int64_t table_gradient_bytes(const Device& device, const Geometry& shape, const Table& table);

}  // namespace amnn
