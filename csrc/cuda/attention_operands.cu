// Quantizes attention's operands, in the layout of attention.cuh.
//
// A block takes a tile of 64 positions, and four lanes share a position. They keep its first chunk while they find its
// extremes, and read any others twice. The instructions for each value bound the speed.
#include "attention.cuh"
#include "rounding.cuh"

namespace amnn {
namespace {

constexpr int kLanes = kSide / kLaneColumns;
static_assert(kThreads == kSide * kLanes);

using Indices = uint32_t[kLaneColumns / 4];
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
  int head, number, width;  // heads count over the batch

  __device__ __forceinline__ Position(const Positions& operand, int64_t tile, int tiles, int heads, int count,
                                      int features)
      : operand(operand), number(unsigned(tile) % tiles * kSide + threadIdx.x / kLanes) {
    head = unsigned(tile) / tiles;
    start = head / heads * operand.batch_stride + head % heads * operand.head_stride + number * operand.stride;
    width = number < count ? features : 0;
  }

  __device__ __forceinline__ static int first_feature(int chunk) {
    return chunk * kSide + threadIdx.x % kLanes * kLaneColumns;
  }

  // Starts to bring the first chunk into the cache.
  __device__ __forceinline__ void expect() const {
    const int value_bytes = operand.dtype == kFloat32 ? 4 : 2;
    if (first_feature(0) < width)
      prefetch(static_cast<const char*>(operand.data) + (start + first_feature(0)) * value_bytes);
  }

  // Features that do not exist read as 0, which no range minds.
  __device__ __forceinline__ void read(int chunk, Features& values) const {
    const int count = width - first_feature(chunk);
    if (count > 0) {
      load_floats(operand.data, operand.dtype, start + first_feature(chunk), 1, count, values);
    } else {
#pragma unroll
      for (float& value : values) value = 0.f;
    }
  }

  // It leaves the first chunk in `values`.
  __device__ __forceinline__ Extremes extremes(int chunks, Features& values) const {
    Extremes found;
#pragma unroll 1
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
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
  void *data, *is_kept;
  int dtype, positions, width;
  int64_t head;
};

// Returns a word whose first `count` bytes, of those from `first` on, are 1.
__device__ __forceinline__ uint32_t existing_bytes(int count, int first) {
  return __funnelshift_lc(0x01010101u, 0, 8 * greater(count - first, 0));
}

// Quantizes a chunk of a position that is divided by `scale`. Returns the sum of the indices that exist. `values`
// comes with the first chunk.
template <bool kIsScaled>
__device__ __forceinline__ int quantize_chunk(const Position& position, int chunk, float scale, const Grid& grid,
                                              const CodeFormat& codes, const Worth& worth, Features& values,
                                              Indices& indices) {
  if (chunk > 0) position.read(chunk, values);
  const int count = position.width - Position::first_feature(chunk);
  if (kIsScaled) Quotient(scale).divide(values);
  const uint32_t clipped = EvenRounding(grid, codes).round(values, indices);
  unsigned sum = 0;
#pragma unroll
  for (int word = 0; word < 4; ++word) sum = __dp4a(indices[word], existing_bytes(count, 4 * word), sum);
  const int first = Position::first_feature(chunk);
  if (worth.data && position.number < worth.positions && first < worth.width) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) values[i] = grid.scale * centred_index(indices[i / 4], i % 4, grid) * scale;
    const int64_t at = (worth.head * worth.positions + position.number) * worth.width + first;
    store_floats(worth.data, worth.dtype, at, 1, worth.width - first, values);
    if (worth.is_kept) {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) values[i] = clipped >> i & 1 ? 0.f : 1.f;
      store_floats(worth.is_kept, worth.dtype, at, 1, worth.width - first, values);
    }
  }
  return int(sum);
}

// Copies the weight's packs into shared memory, as [pack][index].
__device__ __forceinline__ void fetch_packs(const Packs& packs, uint32_t* shared) {
  static_assert(kThreads == kTableSide);
  __syncthreads();
  for (int pack = 0; pack < packs.count; ++pack)
    shared[pack * kTableSide + threadIdx.x] = packs.word(true, pack, threadIdx.x);
  __syncthreads();
}

// Returns the place of the thread's 16 bytes in a tile. Its lane says which word of each unit they hold.
__device__ __forceinline__ int own_place() {
  return place_in_tile(Sums::column_of(threadIdx.x / kLanes), threadIdx.x % kLanes);
}

// Writes the planes of the indices, with 0 past the first `count`. `step` has the two stages of the first pack, and the
// next pack's lie `pack_stages` further on.
__device__ __forceinline__ void write_planes(const Indices& indices, int count, const Packs& packs,
                                             const uint32_t* shared, char* step, int pack_stages) {
  char* out = step + threadIdx.x % kLanes / 2 * stage_bytes(kSide) + own_place();
  for (int pack = 0; pack < packs.count; ++pack, shared += kTableSide, out += pack_stages * stage_bytes(kSide)) {
    uint32_t found[4][4];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      found[i / 4][i % 4] = i < count ? shared[indices[i / 4] >> i % 4 * 8 & 255] : 0;
    store_planes(found, packs.planes[pack], kSide, out);
  }
}

__device__ __forceinline__ void quantize_queries(const Attention& call, const QuantizedOperands& out, int64_t tile) {
  const FactoredTable& table = call.scores;
  const Position position(call.query, tile, out.query_tiles, call.heads, call.length, call.width);
  const Grid grid = out.grids->queries;
  Features values;
  float scale;
  StoreScale{&scale}(0, position.extremes(out.chunks, values));
  const int64_t head = position.head, place = head * call.length + position.number;
  const Worth worth{call.gradients.queries, call.gradients.is_kept, call.out_dtype, call.length, call.width, head};
  const bool exists = position.number < call.length;
  int sum = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < out.chunks; ++chunk) {
    Indices indices;
    sum += quantize_chunk<true>(position, chunk, scale, grid, table.x_codes, worth, values, indices);
    // Each unit gets one word, so that the features meet those of the keys.
    uint32_t* words = reinterpret_cast<uint32_t*>(out.queries + (place * out.chunks + chunk) * kStepUnits);
    if (exists) store(words + threadIdx.x % kLanes, kLanes, kStepUnits, indices);
  }
  const int window = warp_sum(sum, kLanes) - call.width * int(grid.zero);
  if (exists && threadIdx.x % kLanes == 0)
    out.query_terms[place] = {scale + grid.zero_value + *table.check * 0.f, window};
}

// Returns the terms of the thread's key, without the logarithm.
__device__ __forceinline__ KeyTerms quantize_keys(const Attention& call, const QuantizedOperands& out, int64_t tile,
                                                  uint32_t* packs) {
  const FactoredTable& table = call.scores;
  const Position position(call.key, tile, out.key_tiles, call.key_heads, call.keys, call.width);
  position.expect();
  fetch_packs(out.score_packs, packs);
  Features values;
  const Grid grid = grid_of(position.extremes(out.chunks, values), table.w_codes);
  const Worth worth{call.gradients.keys, nullptr, call.out_dtype, padded_keys(call), call.width, position.head};
  int sum = 0;
#pragma unroll 1
  for (int chunk = 0; chunk < out.chunks; ++chunk) {
    Indices indices;
    sum += quantize_chunk<false>(position, chunk, 1.f, grid, table.w_codes, worth, values, indices);
    write_planes(indices, call.width - Position::first_feature(chunk), out.score_packs, packs,
                 out.key_stage(tile, 2 * chunk), 2 * out.chunks);
  }
  // To the zero-point terms, centred codes are codes that start lower.
  Table lowest{};
  lowest.x_lowest = table.x_codes.lowest - table.centres.x;
  lowest.w_lowest = table.w_codes.lowest - table.centres.w;
  const Terms<int> terms(lowest, out.grids->queries, grid, call.width, warp_sum(sum, kLanes), nullptr);
  return {terms.product + grid.zero_value, terms.zero, terms.shift};
}

__device__ __forceinline__ void quantize_values(const Attention& call, const QuantizedOperands& out, int64_t tile,
                                                const Position& position, uint32_t* packs, KeyTerms& terms) {
  __shared__ uint32_t by_feature[kSide][kSide / 4 + 1];
  const FactoredTable& table = call.mix;
  if (out.values && table.planes != call.scores.planes) fetch_packs(out.mix_packs, packs);
  Features values;
  const Extremes extremes = position.extremes(out.value_chunks, values);
  const float largest = fmaxf(-extremes.low, extremes.high);
  const float scale = largest > 0.f && extremes.poison == 0.f ? largest : 1.f;
  terms.logarithm = log2f(scale);
  terms.product += extremes.poison;
  const Grid grid = out.grids->values;
  const Worth worth{call.gradients.values, nullptr, call.out_dtype, padded_keys(call), call.value_width, position.head};
  const int row = threadIdx.x / kLanes, quarter = threadIdx.x % kLanes;
#pragma unroll 1
  for (int chunk = 0; chunk < out.value_chunks; ++chunk) {
    Indices indices;
    quantize_chunk<true>(position, chunk, scale, grid, table.w_codes, worth, values, indices);
    if (!out.values) continue;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i)
      reinterpret_cast<uint8_t*>(by_feature[quarter * kLaneColumns + i])[row] = uint8_t(indices[i / 4] >> i % 4 * 8);
    __syncthreads();
    Indices centred;
#pragma unroll
    for (int unit = 0; unit < kStepUnits; ++unit) {  // from here on, `row` is a feature
      indices[unit] = by_feature[row][4 * unit + quarter];
      centred[unit] = indices[unit] ^ kValueCentre * 0x01010101u;
    }
    write_planes(indices, kLaneColumns, out.mix_packs, packs, out.value_stage(tile, chunk, 0), 2);
    char* last_stage = out.value_stage(tile, chunk, out.value_stages() - 1);
    store(reinterpret_cast<uint32_t*>(last_stage + quarter / 2 * tile_bytes(kSide) + own_place()), 1, 4, centred);
  }
}

__global__ void fit_fixed_grids(const __grid_constant__ Attention call, FixedGrids* out) {
  await_earlier_kernels();
  *out = {grid_of(call.scores.bounds[0], call.scores.bounds[1], call.scores.x_codes),
          grid_of(call.mix.bounds[0], call.mix.bounds[1], call.mix.x_codes),
          grid_of(call.value_low, call.value_high, call.mix.w_codes)};
}

__global__ void __launch_bounds__(kThreads, 4)
    quantize_tiles(const __grid_constant__ Attention call, const __grid_constant__ QuantizedOperands out) {
  __shared__ uint32_t packs[kMostPacks * kTableSide];
  await_earlier_kernels();
  const int64_t tile = blockIdx.x;
  if (tile >= out.all_key_tiles(call)) return quantize_queries(call, out, tile - out.all_key_tiles(call));
  const Position value(call.value, tile, out.key_tiles, call.key_heads, call.keys, call.value_width);
  value.expect();
  KeyTerms terms = quantize_keys(call, out, tile, packs);
  quantize_values(call, out, tile, value, packs, terms);
  const int key = threadIdx.x / kLanes;
  if (threadIdx.x % kLanes == 0) out.key_terms[tile * kSide + key % kLaneColumns * kLanes + key / kLaneColumns] = terms;
}

}  // namespace

int quantize_attention(const Device& device, const Attention& call, const QuantizedOperands& out) {
  AMNN_TRY(launch_early(device, fit_fixed_grids, 1, 1, 0, call, out.grids));
  const int64_t tiles = out.all_key_tiles(call) + out.all_query_tiles(call);
  return launch_early(device, quantize_tiles, tiles, kThreads, 0, call, out);
}

}  // namespace amnn
