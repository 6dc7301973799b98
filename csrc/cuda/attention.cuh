// What the two files of attention share. attention_operands.cu quantizes the queries, keys and values, and attention.cu
// multiplies them. amnn/functional/attention_kernel.py says which arithmetic they follow.
//
// Features are cut into chunks of 64, and keys into tiles of 64. A query stays indices, with each chunk as the four
// units of a step of tensor_cores.cuh. Keys and values become the planes of their table's factors, as stages whose
// columns are keys or features in the order of `LaneSums`. Keys are [head][tile][pack][chunk][2 halves of the step].
// Values are [head][tile][chunk][pack][2 halves], and each chunk ends with one stage that holds their indices.
#pragma once
#include "lookups.cuh"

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
  Centres centres;
  CodeFormat x_codes, w_codes;
};

// What the backward pass makes, in the type of the output. Keys are padded to a multiple of kLaneColumns.
struct AttentionGradients {
  void *queries, *keys, *values;  // what the operands' indices are worth, [batch][head][position][feature]
  void* is_kept;                  // 1 for each value of a query that was not clipped, and otherwise 0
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

constexpr int kSide = kStepDepth;  // of a chunk and of a tile
constexpr int kValueCentre = 128;  // is taken off the values' indices, so that they fit a signed byte

using Sums = LaneSums<kSide>;
constexpr int kLaneColumns = Sums::kLaneColumns;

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

// The grids that all positions share, once they have been divided by their scales.
struct FixedGrids {
  Grid queries, probabilities, values;
};

struct QuantizedOperands {
  int query_tiles, key_tiles, chunks, value_chunks;
  Packs score_packs, mix_packs;
  uint4* queries;           // [head][position][chunk][unit]
  QueryTerms* query_terms;  // [head][position]
  KeyTerms* key_terms;      // [head][tile][column of a lane][lane]
  FixedGrids* grids;
  char *keys, *values = nullptr;  // the backward pass needs no planes of the values

  QuantizedOperands(const Attention& call, Workspace& workspace)
      : query_tiles(ceil_div(call.length, kSide)),
        key_tiles(ceil_div(call.keys, kSide)),
        chunks(ceil_div(call.width, kSide)),
        value_chunks(ceil_div(call.value_width, kSide)),
        score_packs(call.scores.planes, call.scores.widths, kLevels, false),
        mix_packs(call.mix.planes, call.mix.widths, kLevels, false) {
    const int64_t all_queries = int64_t(call.batch) * call.heads * call.length;
    queries = workspace.take<uint4>(all_queries * chunks * kStepUnits);
    query_terms = workspace.take<QueryTerms>(all_queries);
    key_terms = workspace.take<KeyTerms>(all_key_tiles(call) * kSide);
    grids = workspace.take<FixedGrids>(1);
    keys = workspace.take<char>(all_key_tiles(call) * key_stages() * stage_bytes(kSide));
    if (call.out)
      values = workspace.take<char>(all_key_tiles(call) * value_chunks * value_stages() * stage_bytes(kSide));
  }

  // These two are of one tile, and the second is of one chunk.
  AMNN_INLINE int key_stages() const { return 2 * score_packs.count * chunks; }
  AMNN_INLINE int value_stages() const { return 2 * mix_packs.count + 1; }

  // Tiles count over all heads.
  AMNN_INLINE char* key_stage(int64_t tile, int stage) const {
    return keys + (tile * key_stages() + stage) * stage_bytes(kSide);
  }
  AMNN_INLINE char* value_stage(int64_t tile, int chunk, int stage) const {
    return values + ((tile * value_chunks + chunk) * value_stages() + stage) * stage_bytes(kSide);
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
