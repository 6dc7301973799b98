// What the two files of attention share. attention_operands.cu quantizes the queries, keys and values, and attention.cu
// multiplies them. amnn/functional/attention_kernel.py says which arithmetic they follow.
//
// Each operand becomes the int8 planes of its table's factors, in squares of 64 x 64 bytes. Queries and keys are [head]
// [tile of positions][plane][chunk of features], and values [head][tile][chunk][plane]. A square of keys or values is
// two tiles of tensor_cores.cuh, whose columns are keys or features in the order of `slot_of`. That gives each thread
// 16 neighbouring columns of a product. A square of queries is [warp][2 tiles][lane] fragments.
#pragma once
#include "tensor_cores.cuh"

namespace amnn {

// [batch][head][position][feature], with the features side by side.
struct Positions {
  const void* data;
  int64_t batch_stride, head_stride, stride;
  int dtype;
};

// Of the scores' shape. A mask of floats is added to them, and masks a tap if it is at most `masked_below`.
struct Mask {
  const void* data;
  int64_t batch_stride, head_stride, query_stride, key_stride;
  int is_boolean, dtype;
  float masked_below;
};

// One of the two products. `planes` and `widths` are as for `multiply`, and `bounds` is the range of its rows.
struct FactoredTable {
  const uint32_t* planes;
  const float *bounds, *check;
  int widths[kLevels];
  CodeFormat x_codes, w_codes;

  AMNN_INLINE int plane_count() const { return widths[0] + widths[1] + widths[2] + widths[3]; }
  AMNN_INLINE int packs() const { return ceil_div(plane_count(), 4); }
};

// What the backward pass makes, in the type of the output. Keys are padded to a multiple of kLaneColumns.
struct AttentionGradients {
  void *queries, *keys, *values;  // what the operands' indices are worth, [batch][head][position][feature]
  uint8_t* is_kept;               // whether each value of a query was not clipped
  void* scores;                   // comes with the gradient of the probabilities, and gets that of the scores
  void* probabilities;            // as they were quantized, [batch][head][query][key] like the last
};

// A query sees the keys up to its own position plus `diagonal`. `out` is [batch][query][head][feature], and
// `softmaxes` has each query's peak and total, [batch][head][query].
struct Attention {
  Positions query, key, value;
  Mask mask;
  FactoredTable scores, mix;
  AttentionGradients gradients;
  void *out, *softmaxes;
  char* workspace;
  int out_dtype, batch, heads, key_heads, length, keys, width, value_width, diagonal;
  float scale, value_low, value_high;
};

constexpr int kSide = 64;         // of a square
constexpr int kLaneColumns = 16;  // of a square or a product, which four lanes share
constexpr int kSquareUnits = kSide * kSide / sizeof(uint4);
constexpr int kMostPlanes = 48;  // as in amnn/kernels/factorization.py

AMNN_INLINE int slot_of(int row) { return row % kLaneColumns / 2 * 8 + row / kLaneColumns * 2 + row % 2; }
AMNN_INLINE int padded_keys(const Attention& call) { return ceil_div(call.keys, kLaneColumns) * kLaneColumns; }

struct alignas(8) QueryTerms {
  float scale;
  int window;  // the sum of its indices, less their zero
};

// The first three are as `Terms` has them. The last is the logarithm of the scale of the key's value.
struct alignas(16) KeyTerms {
  float product;
  int zero, shift;
  float logarithm;
};

struct QuantizedOperands {
  int query_tiles, key_tiles, chunks, value_chunks;
  uint4 *queries, *keys, *values;  // the values have one more plane, which holds their indices less 128
  QueryTerms* query_terms;         // [head][position]
  KeyTerms* key_terms;             // [head][tile][column of a lane][lane]
  Grid* grids;                     // of the probabilities and of the values

  QuantizedOperands(const Attention& call, Workspace& workspace)
      : query_tiles(ceil_div(call.length, kSide)),
        key_tiles(ceil_div(call.keys, kSide)),
        chunks(ceil_div(call.width, kSide)),
        value_chunks(ceil_div(call.value_width, kSide)) {
    queries = workspace.take<uint4>(all_query_tiles(call) * chunks * call.scores.plane_count() * kSquareUnits);
    keys = workspace.take<uint4>(all_key_tiles(call) * chunks * call.scores.plane_count() * kSquareUnits);
    values = workspace.take<uint4>(all_key_tiles(call) * value_chunks * (call.mix.plane_count() + 1) * kSquareUnits);
    query_terms = workspace.take<QueryTerms>(all_query_tiles(call) * kSide);
    key_terms = workspace.take<KeyTerms>(all_key_tiles(call) * kSide);
    grids = workspace.take<Grid>(2);
  }

  AMNN_INLINE int64_t all_query_tiles(const Attention& call) const {
    return int64_t(call.batch) * call.heads * query_tiles;
  }
  AMNN_INLINE int64_t all_key_tiles(const Attention& call) const {
    return int64_t(call.batch) * call.key_heads * key_tiles;
  }
};

// It also makes the first four of the call's `gradients`, if those have addresses.
int quantize_attention(const Device& device, const Attention& call, const QuantizedOperands& out);

}  // namespace amnn
