// Quantizes attention's operands, and writes their planes in the layout of attention.cuh.
//
// A block takes a tile of 64 positions, and four lanes share a position. They read it twice: for its extremes, and then
// from the cache. Writing the planes bounds the speed.
#include "attention.cuh"

namespace amnn {
namespace {

constexpr int kLanes = kSide / kLaneColumns;
static_assert(kThreads == kSide * kLanes);

using Indices = int[kLaneColumns];
using Features = float[kLaneColumns];

__device__ __forceinline__ Grid grid_of(const Extremes& extremes, const CodeFormat& codes) {
  Grid grid;
  FitGrid{&grid, codes}(0, extremes);
  return grid;
}

__device__ __forceinline__ Grid grid_of(float low, float high, const CodeFormat& codes) {
  Extremes extremes;
  extremes.add(low);
  extremes.add(high);
  return grid_of(extremes, codes);
}

// One lane's share of one position. A position past the last has no features.
struct Position {
  const Positions& operand;
  int64_t start;
  int number, width;

  __device__ __forceinline__ Position(const Positions& operand, int64_t tile, int tiles, int heads, int count,
                                      int features)
      : operand(operand), number(int(tile % tiles) * kSide + threadIdx.x / kLanes) {
    const int head = int(tile / tiles);
    start = head / heads * operand.batch_stride + head % heads * operand.head_stride + number * operand.stride;
    width = number < count ? features : 0;
  }

  __device__ __forceinline__ static int first_feature(int chunk) {
    return chunk * kSide + threadIdx.x % kLanes * kLaneColumns;
  }

  // Returns how many of them exist. The others read as 0, which no range minds.
  __device__ __forceinline__ int read(int chunk, Features& values) const {
    const int count = width - first_feature(chunk);
    load_floats(operand.data, operand.dtype, start + first_feature(chunk), 1, count, values);
    return count;
  }

  __device__ __forceinline__ Extremes extremes(int chunks) const {
    Extremes found;
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Features values;
      read(chunk, values);
#pragma unroll
      for (float value : values) found.add(value);
    }
    found.low = warp_reduce(found.low, [](float a, float b) { return fminf(a, b); }, kLanes);
    found.high = warp_reduce(found.high, [](float a, float b) { return fmaxf(a, b); }, kLanes);
    found.poison = warp_sum(found.poison, kLanes);
    return found;
  }
};

// Where the backward pass wants what a head's indices are worth.
struct Worth {
  void* data;
  uint8_t* is_kept;
  int dtype, positions, width;
  int64_t head;
};

// Quantizes a chunk of a position that is divided by `scale`. Returns the sum of the indices that exist.
template <bool kIsScaled>
__device__ __forceinline__ int quantize_chunk(const Position& position, int chunk, float scale, const Grid& grid,
                                              const CodeFormat& codes, const Worth& worth, Indices& indices) {
  Features values;
  const int count = position.read(chunk, values);
  uint8_t is_kept[kLaneColumns];
  int sum = 0;
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const float value = kIsScaled && values[i] != 0.f ? values[i] / scale : values[i];
    const Quantized quantized = quantize_value(value, grid, codes);
    indices[i] = int(quantized.index);
    is_kept[i] = !quantized.clipped();
    values[i] = grid.scale * (quantized.index - grid.zero) * scale;
    if (i < count) sum += indices[i];
  }
  if (worth.data && position.number < worth.positions) {
    const int first = Position::first_feature(chunk);
    const int64_t at = (worth.head * worth.positions + position.number) * worth.width + first;
    store_floats(worth.data, worth.dtype, at, 1, worth.width - first, values);
    if (worth.is_kept) store(worth.is_kept + at, 1, worth.width - first, is_kept);
  }
  return sum;
}

// Copies one operand's half of a table's planes into shared memory.
__device__ __forceinline__ void fetch_planes(const FactoredTable& table, bool is_weight, uint32_t* planes) {
  const int words = table.packs() * kTableSide;
  __syncthreads();
  for (int i = threadIdx.x; i < words; i += kThreads) planes[i] = table.planes[is_weight * words + i];
  __syncthreads();
}

// Calls `write(plane, unit)` with each plane of the indices. Past the first `count` of those, the planes hold 0.
template <typename Write>
__device__ __forceinline__ void for_planes(const Indices& indices, int count, const uint32_t* planes, int plane_count,
                                           Write write) {
  for (int first = 0; first < plane_count; first += 4, planes += kTableSide) {
    uint32_t words[4][4];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) words[i / 4][i % 4] = i < count ? planes[indices[i]] : 0;
#pragma unroll
    for (auto& square : words) transpose_bytes(square);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < plane_count) write(first + i, make_uint4(words[0][i], words[1][i], words[2][i], words[3][i]));
  }
}

// Returns the place of the thread's unit in a square of keys or values.
__device__ __forceinline__ int own_unit() {
  const int quarter = threadIdx.x % kLanes;
  return (quarter / 2 * tile_bytes(kSide) + place_in_tile(slot_of(threadIdx.x / kLanes), quarter)) / kUnitBytes;
}

// Each word of a query's unit belongs to the fragment of another lane.
__device__ __forceinline__ void store_fragments(uint4* square, uint4 unit) {
  const int query = threadIdx.x / kLanes, quarter = threadIdx.x % kLanes;
  uint4* fragments = square + (query / 16 * 2 + quarter / 2) * kWarp + query % 8 * kLanes;
  uint32_t* words = reinterpret_cast<uint32_t*>(fragments) + quarter % 2 * 2 + query / 8 % 2;
  words[0] = unit.x, words[4] = unit.y, words[8] = unit.z, words[12] = unit.w;
}

__device__ __forceinline__ void quantize_queries(const Attention& call, const QuantizedOperands& out, int64_t tile,
                                                 uint32_t* planes) {
  const FactoredTable& table = call.scores;
  fetch_planes(table, false, planes);
  const Position position(call.query, tile, out.query_tiles, call.heads, call.length, call.width);
  const Grid grid = grid_of(table.bounds[0], table.bounds[1], table.x_codes);
  float scale;
  StoreScale{&scale}(0, position.extremes(out.chunks));
  const Worth worth{call.gradients.queries, call.gradients.is_kept, call.out_dtype, call.length, call.width,
                    tile / out.query_tiles};
  int sum = 0;
  for (int chunk = 0; chunk < out.chunks; ++chunk) {
    Indices indices;
    sum += quantize_chunk<true>(position, chunk, scale, grid, table.x_codes, worth, indices);
    uint4* squares = out.queries + (tile * table.plane_count() * out.chunks + chunk) * kSquareUnits;
    for_planes(indices, call.width - Position::first_feature(chunk), planes, table.plane_count(),
               [&](int plane, uint4 unit) { store_fragments(squares + plane * out.chunks * kSquareUnits, unit); });
  }
  const int window = warp_sum(sum, kLanes) - call.width * int(grid.zero);
  if (threadIdx.x % kLanes == 0)
    out.query_terms[tile * kSide + threadIdx.x / kLanes] = {scale + grid.zero_value + *table.check * 0.f, window};
}

// Returns the terms of the thread's key, without the logarithm.
__device__ __forceinline__ KeyTerms quantize_keys(const Attention& call, const QuantizedOperands& out, int64_t tile,
                                                  uint32_t* planes) {
  const FactoredTable& table = call.scores;
  fetch_planes(table, true, planes);
  const Position position(call.key, tile, out.key_tiles, call.key_heads, call.keys, call.width);
  const Grid grid = grid_of(position.extremes(out.chunks), table.w_codes);
  const Worth worth{call.gradients.keys, nullptr, call.out_dtype, padded_keys(call), call.width, tile / out.key_tiles};
  int sum = 0;
  for (int chunk = 0; chunk < out.chunks; ++chunk) {
    Indices indices;
    sum += quantize_chunk<false>(position, chunk, 1.f, grid, table.w_codes, worth, indices);
    uint4* units = out.keys + (tile * table.plane_count() * out.chunks + chunk) * kSquareUnits + own_unit();
    for_planes(indices, call.width - Position::first_feature(chunk), planes, table.plane_count(),
               [&](int plane, uint4 unit) { units[plane * out.chunks * kSquareUnits] = unit; });
  }
  Table lowest{};
  lowest.x_lowest = table.x_codes.lowest;
  lowest.w_lowest = table.w_codes.lowest;
  const Grid x_grid = grid_of(table.bounds[0], table.bounds[1], table.x_codes);
  const Terms<int> terms(lowest, x_grid, grid, call.width, warp_sum(sum, kLanes), nullptr);
  return {terms.product + grid.zero_value, terms.zero, terms.shift};
}

__device__ __forceinline__ void quantize_values(const Attention& call, const QuantizedOperands& out, int64_t tile,
                                                uint32_t* planes, KeyTerms& terms) {
  __shared__ uint8_t by_feature[kSide][kSide + 4];
  const FactoredTable& table = call.mix;
  fetch_planes(table, true, planes);
  const Position position(call.value, tile, out.key_tiles, call.key_heads, call.keys, call.value_width);
  const Extremes extremes = position.extremes(out.value_chunks);
  const float largest = fmaxf(-extremes.low, extremes.high);
  const float scale = largest > 0.f && extremes.poison == 0.f ? largest : 1.f;
  terms.logarithm = log2f(scale);
  terms.product += extremes.poison;
  const Grid grid = grid_of(call.value_low, call.value_high, table.w_codes);
  if (tile == 0 && threadIdx.x == 0) {
    out.grids[0] = grid_of(table.bounds[0], table.bounds[1], table.x_codes);
    out.grids[1] = grid;
  }
  const Worth worth{call.gradients.values, nullptr,          call.out_dtype,
                    padded_keys(call),     call.value_width, tile / out.key_tiles};
  const int row = threadIdx.x / kLanes, quarter = threadIdx.x % kLanes;
  for (int chunk = 0; chunk < out.value_chunks; ++chunk) {
    Indices indices;
    quantize_chunk<true>(position, chunk, scale, grid, table.w_codes, worth, indices);
    if (worth.data) continue;  // the backward pass needs no planes of the values
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) by_feature[quarter * kLaneColumns + i][row] = uint8_t(indices[i]);
    __syncthreads();
    uint8_t centred[kLaneColumns];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) {
      indices[i] = by_feature[row][i / 4 * kLaneColumns + quarter * 4 + i % 4];  // a word of each lane's keys
      centred[i] = uint8_t(indices[i] - 128);
    }
    uint4* units =
        out.values + (tile * out.value_chunks + chunk) * (table.plane_count() + 1) * kSquareUnits + own_unit();
    for_planes(indices, kLaneColumns, planes, table.plane_count(),
               [&](int plane, uint4 unit) { units[plane * kSquareUnits] = unit; });
    store(reinterpret_cast<uint8_t*>(units + table.plane_count() * kSquareUnits), 1, kLaneColumns, centred);
  }
}

__global__ void __launch_bounds__(kThreads, 3)
    quantize_tiles(const __grid_constant__ Attention call, const __grid_constant__ QuantizedOperands out) {
  __shared__ uint32_t planes[kMostPlanes / 4 * kTableSide];
  await_earlier_kernels();
  const int64_t tile = blockIdx.x;
  if (tile >= out.all_key_tiles(call)) return quantize_queries(call, out, tile - out.all_key_tiles(call), planes);
  KeyTerms terms = quantize_keys(call, out, tile, planes);
  quantize_values(call, out, tile, planes, terms);
  const int key = threadIdx.x / kLanes;
  if (threadIdx.x % kLanes == 0) out.key_terms[tile * kSide + key % kLaneColumns * kLanes + key / kLaneColumns] = terms;
}

}  // namespace

int quantize_attention(const Device& device, const Attention& call, const QuantizedOperands& out) {
  const int64_t tiles = out.all_key_tiles(call) + out.all_query_tiles(call);
  return launch_early(device, quantize_tiles, tiles, kThreads, 0, call, out);
}

}  // namespace amnn
