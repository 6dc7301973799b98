// Attention through a table in int8 factors, on tensor cores, without a matrix of scores in memory.
//
// A row is one query of one head, and the heads that share their keys take turns along the rows. A block takes 256 rows
// and walks over the tiles of keys twice. A probability's index depends on its row's peak, so the first walk finds
// that. The second makes the scores again, quantizes the probabilities, and mixes the values. A thread holds 16
// neighbouring keys of two rows, which are at once its share of the first product's result and its unit of the second's
// depth. It looks the planes of queries and probabilities up, and those of keys and values stream through the ring. A
// warpgroup skips the tiles that its rows cannot see. The instructions for each score bound the speed.
//
// The backward pass makes the same scores, and turns the gradient of the probabilities into that of the scores.
#include "attention.cuh"
#include "rounding.cuh"

namespace amnn {
namespace {

constexpr float kLog2E = 1.4426950408889634f;
constexpr uint32_t kEachByte = 0x01010101u;

using Tile = float[2][kLaneColumns];

struct Job {
  Attention call;
  QuantizedOperands operands;
  Divisor shared_heads, chunks;     // the heads that share their keys, and the chunks of a query's features
  Divisor key_stages, tile_stages;  // of one tile: those of its keys, and all of the second walk
  int rows, row_tiles;              // of one head of keys
  int replicas, slot_bits;
  int mix_packs, ring;  // places in shared memory, which starts with the packs of the queries
  int value_chunks;     // that have blocks of their own; 0 in the backward pass

  Job(const Device& device, const Attention& call, Workspace workspace, bool is_forward)
      : call(call),
        operands(call, workspace),
        shared_heads(call.heads / call.key_heads),
        chunks(operands.chunks),
        key_stages(operands.key_stages()),
        tile_stages(operands.key_stages() + (is_forward ? operands.value_stages() : 0)),
        rows(call.length * (call.heads / call.key_heads)),
        row_tiles(ceil_div(rows, kCoreRows)),
        value_chunks(is_forward ? operands.value_chunks : 0) {
    const bool has_two_tables = is_forward && call.mix.planes != call.scores.planes;
    for (replicas = kWarp;; replicas /= 2) {
      mix_packs = has_two_tables ? operands.score_packs.shared_bytes(replicas) : 0;
      ring = mix_packs + (has_two_tables ? operands.mix_packs : operands.score_packs).shared_bytes(replicas);
      if (ring + ring_bytes(kSide, kShortRing) <= device.shared_bytes || replicas == 1) break;
    }
    slot_bits = ring_slot_bits(kSide, device.shared_bytes - ring);
  }

  AMNN_INLINE int streams() const { return call.batch * call.key_heads * greater(value_chunks, 1); }

  // Returns how many tiles the rows before `end` see.
  __device__ __forceinline__ int seen_tiles(int end) const {
    const int queries = shared_heads.narrow_quotient(lesser(end, rows) - 1) + 1;
    return ceil_div(lesser(call.keys, greater(queries + call.diagonal, 0)), kSide);
  }
};

// What a block works on. Blocks start with the last rows, which under a causal mask take the longest.
struct Share {
  int key_head, chunk;  // the first counts over the batch
  int first_row, tiles;

  __device__ __forceinline__ explicit Share(const Job& job) {
    const unsigned stream = blockIdx.x % job.streams();
    key_head = stream / greater(job.value_chunks, 1);
    chunk = stream % greater(job.value_chunks, 1);
    first_row = (job.row_tiles - 1 - blockIdx.x / job.streams()) * kCoreRows;
    tiles = job.seen_tiles(first_row + kCoreRows);
  }
};

// The stages of both walks, for the ring.
struct Stages {
  const Job& job;
  const char *keys, *values;  // of the block's first tile
  unsigned first_walk;

  __device__ __forceinline__ Stages(const Job& job, const Share& share)
      : job(job),
        keys(job.operands.key_stage(int64_t(share.key_head) * job.operands.key_tiles, 0)),
        values(job.operands.value_stage(int64_t(share.key_head) * job.operands.key_tiles, share.chunk, 0)),
        first_walk(share.tiles * job.operands.key_stages()) {}

  __device__ __forceinline__ Copy operator()(unsigned number) const {
    const QuantizedOperands& operands = job.operands;
    const unsigned key_stages = unsigned(job.key_stages.value);
    unsigned tile = number < first_walk ? number : number - first_walk;
    const unsigned stage = (number < first_walk ? job.key_stages : job.tile_stages).narrow_split(tile);
    if (stage < key_stages)
      return {keys + (tile * key_stages + stage) * stage_bytes(kSide),
              operands.score_packs.planes[job.chunks.narrow_quotient(stage / 2)] * tile_bytes(kSide)};
    const unsigned value_stage = stage - key_stages, pack = value_stage / 2;
    return {values + (tile * operands.value_chunks * operands.value_stages() + value_stage) * stage_bytes(kSide),
            (pack < operands.mix_packs.count ? operands.mix_packs.planes[pack] : 2) * tile_bytes(kSide)};
  }
};

using StageRing = Ring<kSide, Stages>;

// Starts the ring, and brings the packs into shared memory.
__device__ __forceinline__ StageRing start_block(const Job& job, const Share& share) {
  const int stages = share.tiles * int(job.key_stages.value + job.tile_stages.value);
  const StageRing ring(dynamic_shared<char>() + job.ring, job.slot_bits, stages, Stages(job, share));
  job.operands.score_packs.spread(dynamic_shared<uint32_t>(), job.replicas);
  if (job.mix_packs)
    job.operands.mix_packs.spread(reinterpret_cast<uint32_t*>(dynamic_shared<char>() + job.mix_packs), job.replicas);
  __syncthreads();
  return ring;
}

// A thread's two rows. Those past the last repeat it.
template <bool kHasMask>
struct Rows {
  const Job& job;
  const Share& share;
  int numbers[2];      // of their queries
  unsigned places[2];  // in [batch][head][query]
  QueryTerms terms[2];
  unsigned first_pack;  // the address of the lane's replica in the queries' first pack
  int group_tiles;      // that the warpgroup sees

  __device__ __forceinline__ Rows(const Job& job, const Share& share) : job(job), share(share) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      numbers[row] = job.shared_heads.narrow_quotient(lesser(own_row(row), job.rows - 1));
      places[row] = head(row) * job.call.length + numbers[row];
      terms[row] = job.operands.query_terms[places[row]];
    }
    first_pack = uniform(shared_address(dynamic_shared<char>())) + (threadIdx.x & (job.replicas - 1)) * 4;
    const int first = share.first_row + uniform(threadIdx.x / kGroupThreads) * kGroupRows;
    group_tiles = first < job.rows ? job.seen_tiles(first + kGroupRows) : 0;
  }

  __device__ __forceinline__ int own_row(int row) const { return share.first_row + first_own_row() + 8 * row; }
  __device__ __forceinline__ bool exists(int row) const { return own_row(row) < job.rows; }
  __device__ __forceinline__ static int first_column(int tile) { return tile * kSide + threadIdx.x % 4 * kLaneColumns; }

  // Heads count over the batch.
  __device__ __forceinline__ int head(int row) const {
    return (share.key_head - numbers[row]) * int(job.shared_heads.value) + lesser(own_row(row), job.rows - 1);
  }

  __device__ __forceinline__ void read_mask(int tile, int row, float (&values)[kLaneColumns]) const {
    const Mask& mask = job.call.mask;
    const int count = job.call.keys - first_column(tile);
    const int64_t at = head(row) / job.call.heads * mask.batch_stride + head(row) % job.call.heads * mask.head_stride +
                       numbers[row] * mask.query_stride + first_column(tile) * mask.key_stride;
    if (mask.is_boolean)
      load(static_cast<const uint8_t*>(mask.data) + at, mask.key_stride, count, values);
    else
      load_floats(mask.data, mask.dtype, at, mask.key_stride, count, values);
  }

  // Returns whether the warpgroup sees the tile. `active` gets a bit for each of the thread's taps that is not masked,
  // with its first row in the low half.
  __device__ __forceinline__ bool sees(int tile, unsigned& active) const {
    if (tile >= group_tiles) return false;
    const Attention& call = job.call;
    active = 0;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int seen = lesser(call.keys, numbers[row] + call.diagonal + 1) - first_column(tile);
      unsigned own = (1u << lesser(greater(seen, 0), kLaneColumns)) - 1;
      if constexpr (kHasMask) {
        float values[kLaneColumns];
        read_mask(tile, row, values);
#pragma unroll
        for (int i = 0; i < kLaneColumns; ++i)
          if (values[i] <= call.mask.masked_below) own &= ~(1u << i);
      }
      active |= own << kLaneColumns * row;
    }
    return !kHasMask || any_in_warpgroup(active);
  }

  __device__ __forceinline__ const KeyTerms* key_terms(int tile) const {
    return job.operands.key_terms + (int64_t(share.key_head) * job.operands.key_tiles + tile) * kSide;
  }

  // Returns the sums of the entries of the queries and a tile's keys, in the unit of the last pack.
  __device__ __forceinline__ Sums score_sums(StageRing& ring, int tile) const {
    prefetch(key_terms(tile) + threadIdx.x % kWarp * (kSide / kWarp));
    Sums sums;
    const Packs& packs = job.operands.score_packs;
    const unsigned chunks = job.operands.chunks;
    uint4 units[2];
#pragma unroll 1
    for (int pack = 0; pack < packs.count; ++pack) {
      sums.shift(packs.shifts[pack]);
      const unsigned own_pack = first_pack + pack * kTableSide * 4 * job.replicas;
#pragma unroll 1
      for (unsigned chunk = 0; chunk < chunks; ++chunk) {
        if (pack == 0 || chunks > 1) {
#pragma unroll
          for (int row = 0; row < 2; ++row)
            units[row] = __ldg(job.operands.queries + (int64_t(places[row]) * chunks + chunk) * 4 + threadIdx.x % 4);
        }
        with_plane_count(packs.planes[pack], [&](auto planes) {
          multiply_step<decltype(planes)::value>(units, own_pack, 4 * job.replicas, ring, sums.all);
        });
      }
    }
    return sums;
  }

  // Calls `use(row, column, logit, logarithm)` for each tap. The logit is in base 2, and -inf where the tap is masked.
  template <typename Use>
  __device__ __forceinline__ void for_logits(Sums sums, int tile, unsigned active, Use use) const {
    const KeyTerms* keys = key_terms(tile);
    const int unit = job.operands.score_packs.unit;
    const auto finish = [&](auto is_whole) {
      Tile added = {};
      if (kHasMask && !job.call.mask.is_boolean) {
        read_mask(tile, 0, added[0]);
        read_mask(tile, 1, added[1]);
      }
#pragma unroll
      for (int column = 0; column < kLaneColumns; ++column) {
        const uint4 words = __ldg(reinterpret_cast<const uint4*>(keys + threadIdx.x % 4 + 4 * column));
        const KeyTerms key{__uint_as_float(words.x), int(words.y), int(words.z), __uint_as_float(words.w)};
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int centred = sums.at(row, column) * unit + (key.shift - key.zero * terms[row].window);
          float score = key.product * float(centred) * terms[row].scale * job.call.scale;
          if constexpr (kHasMask) score += added[row][column];
          const bool is_active = decltype(is_whole)::value || active >> (kLaneColumns * row + column) & 1;
          use(row, column, is_active ? score * kLog2E : -INFINITY, key.logarithm);
        }
      }
    };
    if (!kHasMask && __all_sync(kAllLanes, active == ~0u))
      finish(std::true_type{});
    else
      finish(std::false_type{});
  }
};

// Rounds the shares of a row's peak, from 0 to 1, as `quantize_value` does.
struct ShareGrid {
  Quotient steps;
  float most_steps;  // from the index of 0 to the last

  __device__ __forceinline__ explicit ShareGrid(const Job& job)
      : steps(job.operands.grids->probabilities.scale),
        most_steps(float(job.call.mix.x_codes.highest - job.call.mix.x_codes.lowest) -
                   job.operands.grids->probabilities.zero) {}

  // Returns a word whose lowest byte is the index less that of 0.
  __device__ __forceinline__ uint32_t clamped_steps(float share) const {
    return __float_as_uint(fminf(steps.of(share), most_steps) + kRounder);
  }
  __device__ __forceinline__ float rounded_steps(float share) const { return steps.of(share) + kRounder - kRounder; }
};

// Returns the place among the active taps' bits of a word in one half of a step.
__device__ __forceinline__ int first_tap(int half, int word) {
  return word % 2 * kLaneColumns + half * 8 + word / 2 * 4;
}

// Returns one half of a step as a `Fragment` with a byte of 1 for each active tap.
__device__ __forceinline__ void spread_bits(unsigned active, int half, Fragment& out) {
#pragma unroll
  for (int word = 0; word < 4; ++word) out[word] = (active >> first_tap(half, word) & 15) * 0x00204081u & kEachByte;
}

// Adds a tile's products of probabilities and values to `mixed`, less `x_zero` times the active values' indices.
__device__ __forceinline__ void mix_tile(const Job& job, unsigned first_pack, const Fragment (&indices)[2],
                                         unsigned active, int x_zero, StageRing& ring, Sums& mixed) {
  const Packs& packs = job.operands.mix_packs;
  const bool is_whole = __all_sync(kAllLanes, active == ~0u);
  Fragment rows[kStageTiles];
  Sums entries;
#pragma unroll 1
  for (int pack = 0; pack < packs.count; ++pack) {
    entries.shift(packs.shifts[pack]);
    const unsigned own_pack = first_pack + pack * kTableSide * 4 * job.replicas;
    with_plane_count(packs.planes[pack], [&](auto planes) {
      constexpr int kPlanes = decltype(planes)::value;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto is_active = [&](int word, int byte) { return active >> (first_tap(half, word) + byte) & 1; };
        if (is_whole)
          look_up<kPlanes>(indices[half], own_pack, 4 * job.replicas, rows);
        else
          look_up<kPlanes>(indices[half], own_pack, 4 * job.replicas, rows, is_active);
        ring.multiply<kPlanes>(rows, entries.all);
      }
    });
  }
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) mixed.all[i] += entries.all[i] * packs.unit;
  if (x_zero == 0) return ring.skip(1);
  Sums values;
  spread_bits(active, 0, rows[0]);
  spread_bits(active, 1, rows[1]);
  ring.multiply<2>(rows, values.all);
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) mixed.all[i] -= x_zero * values.all[i];
}

template <bool kHasMask>
__device__ __forceinline__ void find_outputs(const Job& job) {
  const Attention& call = job.call;
  const QuantizedOperands& operands = job.operands;
  const Share share(job);
  StageRing ring = start_block(job, share);
  const Rows<kHasMask> rows(job, share);
  unsigned active;

  float peaks[2] = {-INFINITY, -INFINITY};
  for (int tile = 0; tile < share.tiles; ++tile) {
    if (!rows.sees(tile, active)) {
      ring.skip(operands.key_stages());
      continue;
    }
    rows.for_logits(rows.score_sums(ring, tile), tile, active, [&](int row, int, float logit, float logarithm) {
      peaks[row] = fmaxf(peaks[row], logit + logarithm);
    });
  }
#pragma unroll
  for (float& peak : peaks) {
    peak = warp_reduce(peak, [](float a, float b) { return fmaxf(a, b); }, 4);
    if (peak == -INFINITY) peak = 0.f;
  }

  const ShareGrid grid(job);
  const int zero = int(operands.grids->probabilities.zero),
            x_zero = zero + call.mix.x_codes.lowest - call.mix.centres.x;
  double totals[2] = {};
  unsigned windows[2] = {}, depths = 0;  // the last has a half for each row
  Sums mixed;
  for (int tile = 0; tile < share.tiles; ++tile) {
    if (!rows.sees(tile, active)) {
      ring.skip(int(job.tile_stages.value));
      continue;
    }
    Fragment indices[2] = {};
    rows.for_logits(rows.score_sums(ring, tile), tile, active, [&](int row, int column, float logit, float logarithm) {
      totals[row] += power_of_two(logit - peaks[row]);
      uint32_t& word = indices[column / 8][column / 4 % 2 * 2 + row];
      word = __byte_perm(word, grid.clamped_steps(power_of_two(logit + logarithm - peaks[row])), 0x4321);
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      windows[i % 2] = __dp4a(indices[i / 4][i % 4], kEachByte, windows[i % 2]);
      indices[i / 4][i % 4] += zero * kEachByte;
    }
    depths += __popc(active & 0xffff) + (__popc(active >> 16) << 16);
    mix_tile(job, rows.first_pack + job.mix_packs, indices, active, x_zero, ring, mixed);
  }

  const Grid value_grid = operands.grids->values;
  const float product = operands.grids->probabilities.scale * value_grid.scale +
                        operands.grids->probabilities.zero_value + *call.mix.check * 0.f;
  const int w_lowest = call.mix.w_codes.lowest - call.mix.centres.w, first_feature = rows.first_column(share.chunk);
  depths = warp_sum(depths, 4);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = float(warp_sum(totals[row], 4)), total = sum == 0.f ? 1.f : sum;
    const int64_t offset = int64_t(int(value_grid.zero) + w_lowest) * warp_sum(windows[row], 4) +
                           int64_t(x_zero) * (kValueCentre + w_lowest) * (depths >> 16 * row & 0xffff);
    if (!rows.exists(row)) continue;
    float out[kLaneColumns];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) out[i] = product * float(mixed.at(row, i) - offset);
    Quotient(total).divide(out);
    const int64_t position = int64_t(rows.head(row) / call.heads) * call.length + rows.numbers[row];
    const int64_t at = (position * call.heads + rows.head(row) % call.heads) * call.value_width + first_feature;
    store_floats(call.out, call.out_dtype, at, 1, call.value_width - first_feature, out);
    if (first_feature == 0) static_cast<float2*>(call.softmaxes)[rows.places[row]] = {peaks[row], total};
  }
}

// The first walk writes the quantized probabilities, and finds the mean of their gradient. The second takes that off.
template <bool kHasMask>
__device__ __forceinline__ void find_score_gradients(const Job& job) {
  const Attention& call = job.call;
  const Share share(job);
  StageRing ring = start_block(job, share);
  const Rows<kHasMask> rows(job, share);
  const ShareGrid grid(job);
  const int pitch = padded_keys(call), value_bytes = call.out_dtype == kFloat32 ? 4 : 2;
  float peaks[2], inverse_totals[2], means[2] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float2 softmax = static_cast<const float2*>(call.softmaxes)[rows.places[row]];
    peaks[row] = softmax.x;
    inverse_totals[row] = 1.f / softmax.y;
  }
#pragma unroll
  for (int walk = 0; walk < 2; ++walk) {
    for (int tile = 0; tile < job.operands.key_tiles; ++tile) {
      const int first_column = rows.first_column(tile);
      const auto exists = [&](int row) { return rows.exists(row) && first_column < pitch; };
      const auto place = [&](int row) { return int64_t(rows.places[row]) * pitch + first_column; };
      Tile values = {};
      if (unsigned active; rows.sees(tile, active)) {
#pragma unroll
        for (int row = 0; row < 2; ++row)
          if (exists(row)) prefetch(static_cast<char*>(call.gradients.scores) + place(row) * value_bytes);
        const Sums sums = rows.score_sums(ring, tile);
#pragma unroll
        for (int row = 0; row < 2; ++row)
          if (exists(row)) load_floats(call.gradients.scores, call.out_dtype, place(row), 1, kLaneColumns, values[row]);
        rows.for_logits(sums, tile, active, [&](int row, int column, float logit, float logarithm) {
          const float probability = power_of_two(logit - peaks[row]) * inverse_totals[row];
          const float steps = grid.rounded_steps(power_of_two(logit + logarithm - peaks[row]));
          const float gradient = steps > grid.most_steps ? 0.f : values[row][column];
          if (walk == 0) {
            means[row] = __fmaf_rn(probability, gradient, means[row]);
            const float step = grid.steps.divisor * inverse_totals[row];
            values[row][column] = fminf(steps, grid.most_steps) * step * power_of_two(-logarithm);
          } else {
            values[row][column] = probability * (gradient - means[row]) * call.scale;
          }
        });
      } else if (tile < share.tiles) {
        ring.skip(job.operands.key_stages());
      }
      void* out = walk == 0 ? call.gradients.probabilities : call.gradients.scores;
#pragma unroll
      for (int row = 0; row < 2; ++row)
        if (exists(row)) store_floats(out, call.out_dtype, place(row), 1, kLaneColumns, values[row]);
      __syncwarp();
    }
#pragma unroll
    for (float& mean : means) mean = warp_sum(mean, 4);
  }
}

template <bool kHasMask>
__global__ void __launch_bounds__(kCoreBlock, 1) attend(const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores) find_outputs<kHasMask>(job);
}

template <bool kHasMask>
__global__ void __launch_bounds__(kCoreBlock, 1) score_gradients(const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores) find_score_gradients<kHasMask>(job);
}

int launch_rows(const Device& device, void (*kernel)(Job), const Job& job) {
  return launch_early(device, kernel, int64_t(job.streams()) * job.row_tiles, kCoreBlock,
                      job.ring + ring_bytes(kSide, job.slot_bits), job);
}

}  // namespace

AMNN_EXPORT int64_t attention_bytes(const Device&, const Attention& call) {
  Workspace workspace{};
  QuantizedOperands(call, workspace);
  return workspace.bytes;
}

AMNN_EXPORT int attention(const Device& device, const Attention& call) {
  const Job job(device, call, {call.workspace}, true);
  AMNN_TRY(quantize_attention(device, call, job.operands));
  return launch_rows(device, call.mask.data ? attend<true> : attend<false>, job);
}

// The backward pass is these two calls, with the same workspace, before and after torch's first matrix product.
AMNN_EXPORT int start_attention_backward(const Device& device, const Attention& call) {
  Workspace workspace{call.workspace};
  return quantize_attention(device, call, QuantizedOperands(call, workspace));
}

AMNN_EXPORT int finish_attention_backward(const Device& device, const Attention& call) {
  const Job job(device, call, {call.workspace}, false);
  return launch_rows(device, call.mask.data ? score_gradients<true> : score_gradients<false>, job);
}

}  // namespace amnn
