// Attention through a table in int8 factors, on tensor cores, without a matrix of scores in memory.
//
// A block takes 64 queries and walks over the tiles of keys twice. A probability's index depends on its row's peak, so
// the first walk finds that. The second makes the scores again, quantizes the probabilities, looks their planes up and
// mixes the values. A thread holds 16 neighbouring keys of two queries, which are at once its share of the first
// product's result and of the second's rows. Tiles that the block's queries cannot see are skipped. The squares of
// attention.cuh stream through shared memory. Their traffic from L2 and the work on each score bound the speed.
//
// The backward pass makes the same scores, and turns the gradient of the probabilities into that of the scores.
#include "attention.cuh"

namespace amnn {
namespace {

constexpr int kBlock = 4 * kWarp;   // one warpgroup
constexpr int kStageSquares = 4;    // which is a pack of planes
constexpr int kSlots = 2;           // stages in shared memory
constexpr int kResidentBlocks = 3;  // on a multiprocessor
constexpr int kStageBytes = kStageSquares * kSquareUnits * sizeof(uint4);
constexpr int kMaskedIndex = kTableSide;  // whose planes are all 0
constexpr int kPackWords = kTableSide + 1;
constexpr float kLog2E = 1.4426950408889634f;

// It equals exp2f wherever the result is no subnormal number, and is 0 there.
__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// A thread's share of a product.
struct Sums {
  int all[kSide / 2] = {};

  __device__ __forceinline__ int& at(int row, int column) { return all[column / 2 * 4 + 2 * row + column % 2]; }

  __device__ __forceinline__ void shift(int bits) {
    if (bits == 0) return;
#pragma unroll
    for (int& sum : all) sum <<= bits;
  }

  // Adds the products of the thread's fragments with a square in shared memory.
  __device__ __forceinline__ void add(uint4 first, uint4 second, unsigned stage, int square) {
    Fragment rows[kStageTiles] = {{first.x, first.y, first.z, first.w}, {second.x, second.y, second.z, second.w}};
    multiply_tiles<kSide, 2>(rows, stage + square * kSquareUnits * sizeof(uint4), all);
  }

  // The same for the thread's 16 bytes of each of its two rows.
  __device__ __forceinline__ void add_rows(uint4 upper, uint4 lower, unsigned stage, int square) {
    add({upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}, stage, square);
  }
};

// The bits by which the sums move up before each plane, and after the last.
struct Shifts {
  uint8_t before[kMostPlanes + 1] = {};

  explicit Shifts(const FactoredTable& table) {
    int plane = 0;
    for (int width : table.widths) {
      if (plane > 0) before[plane] += 8;
      plane += width;
    }
  }
};

struct Job {
  Attention call;
  QuantizedOperands operands;
  Shifts score_shifts, mix_shifts;
};

// Brings the squares of both walks into shared memory, a stage at a time, while the block works on earlier stages.
class Stream {
 public:
  // In the second walk, a tile's keys are followed by `value_stages` stages of its `values`.
  __device__ __forceinline__ Stream(const Job& job, int64_t first_tile, int tiles, const uint4* values,
                                    int value_stages)
      : job_(job), first_tile_(first_tile), values_(values), tiles_(tiles), value_stages_(value_stages) {
    if (threadIdx.x < kSlots) start_barrier(barrier(threadIdx.x), kCopyArrivals);
    __syncthreads();
    for (int stage = 0; stage < kSlots - 1; ++stage) fill(stage, stage);
  }

  __device__ __forceinline__ int key_squares() const { return job_.call.scores.plane_count() * job_.operands.chunks; }
  __device__ __forceinline__ int key_stages() const { return ceil_div(key_squares(), kStageSquares); }

  // Returns the address of the next stage. The whole block calls this, once it is done with the last one.
  __device__ __forceinline__ unsigned next() {
    __syncthreads();
    fill(stage_ + kSlots - 1, (slot_ ? slot_ : kSlots) - 1);
    await_barrier(barrier(slot_), round_);
    const unsigned stage = address(slot_);
    ++stage_;
    if (++slot_ == kSlots) slot_ = 0, ++round_;
    return stage;
  }

  __device__ __forceinline__ void skip(int stages) {
    for (int i = 0; i < stages; ++i) next();
  }

  AMNN_INLINE static int bytes(int slots) { return kBarrierBytes + slots * kStageBytes; }

 private:
  __device__ __forceinline__ static unsigned barrier(int slot) {
    return shared_address(dynamic_shared<uint64_t>() + slot);
  }
  __device__ __forceinline__ static unsigned address(int slot) {
    return shared_address(dynamic_shared<char>() + bytes(slot));
  }

  // The warps take turns in starting the copies.
  __device__ __forceinline__ void fill(int stage, int slot) const {
    if (stage % (kBlock / kWarp) != __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0)) return;
    const int first_walk = tiles_ * key_stages();
    const unsigned each = stage < first_walk ? key_stages() : key_stages() + value_stages_;
    const unsigned in_walk = stage < first_walk ? stage : stage - first_walk;
    const int tile = in_walk / each, in_tile = in_walk % each;
    if (tile >= tiles_) return;
    const uint4* squares = job_.operands.keys + (first_tile_ + tile) * key_squares() * kSquareUnits;
    int first = in_tile * kStageSquares, end = key_squares();
    if (in_tile >= key_stages()) {
      const int planes = job_.call.mix.plane_count();
      squares = values_ + int64_t(tile) * job_.operands.value_chunks * (planes + 1) * kSquareUnits;
      first = lesser((in_tile - key_stages()) * kStageSquares, planes);
      end = first == planes ? planes + 1 : planes;
    }
    const int bytes = lesser(end - first, kStageSquares) * kSquareUnits * sizeof(uint4);
    start_copy({reinterpret_cast<const char*>(squares + first * kSquareUnits), bytes}, address(slot), barrier(slot));
  }

  const Job& job_;
  int64_t first_tile_;
  const uint4* values_;
  int tiles_, value_stages_;
  int stage_ = 0, slot_ = 0, round_ = 0;
};

using Tile = float[2][kLaneColumns];

// A thread's two queries. Those past the last repeat it.
struct Queries {
  const Job& job;
  int head, first;  // heads count over the batch, and `first` is the block's first query
  int numbers[2];
  QueryTerms terms[2];
  int64_t first_key_tile;

  // Blocks start with the last queries, which under a causal mask take the longest.
  __device__ __forceinline__ Queries(const Job& job, unsigned block) : job(job) {
    const Attention& call = job.call;
    const int tiles = job.operands.query_tiles;
    head = block / tiles;
    first = (tiles - 1 - block % tiles) * kSide;
    first_key_tile = int64_t(head / (call.heads / call.key_heads)) * job.operands.key_tiles;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      numbers[row] = lesser(own_number(row), call.length - 1);
      terms[row] = job.operands.query_terms[int64_t(head) * job.operands.query_tiles * kSide + numbers[row]];
    }
  }

  __device__ __forceinline__ int own_number(int row) const { return first + first_own_row() + 8 * row; }
  __device__ __forceinline__ bool exists(int row) const { return own_number(row) < job.call.length; }
  __device__ __forceinline__ int64_t place(int row) const { return int64_t(head) * job.call.length + numbers[row]; }
  __device__ __forceinline__ static int first_column(int tile) { return tile * kSide + threadIdx.x % 4 * kLaneColumns; }

  __device__ __forceinline__ int seen_tiles() const {
    return ceil_div(lesser(job.call.keys, greater(first + kSide + job.call.diagonal, 0)), kSide);
  }

  __device__ __forceinline__ void read_mask(int tile, int row, float (&values)[kLaneColumns]) const {
    const Mask& mask = job.call.mask;
    const int count = job.call.keys - first_column(tile);
    const int64_t at = head / job.call.heads * mask.batch_stride + head % job.call.heads * mask.head_stride +
                       numbers[row] * mask.query_stride + first_column(tile) * mask.key_stride;
    if (mask.is_boolean)
      load(static_cast<const uint8_t*>(mask.data) + at, mask.key_stride, count, values);
    else
      load_floats(mask.data, mask.dtype, at, mask.key_stride, count, values);
  }

  // Returns a bit for each of the thread's taps that is not masked, with its first row in the low half.
  template <bool kHasMask>
  __device__ __forceinline__ unsigned active_taps(int tile) const {
    const Attention& call = job.call;
    unsigned bits = 0;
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
      bits |= own << kLaneColumns * row;
    }
    return bits;
  }

  __device__ __forceinline__ KeyTerms key_terms(int tile, int column) const {
    const KeyTerms* own = job.operands.key_terms + (first_key_tile + tile) * kSide + threadIdx.x % 4;
    const uint4 words = __ldg(reinterpret_cast<const uint4*>(own + 4 * column));
    return {__uint_as_float(words.x), int(words.y), int(words.z), __uint_as_float(words.w)};
  }

  // Returns whether any query of the block sees the tile. Without a mask, one sees each of the `seen_tiles`.
  template <bool kHasMask>
  __device__ __forceinline__ static bool is_seen(unsigned active) {
    return !kHasMask || __syncthreads_or(active);
  }

  __device__ __forceinline__ Sums score_sums(Stream& stream) const {
    const int squares = stream.key_squares();
    const int64_t own_tile = int64_t(head) * job.operands.query_tiles + first / kSide;
    const uint4* rows = job.operands.queries + own_tile * squares * kSquareUnits + threadIdx.x / kWarp * 2 * kWarp +
                        threadIdx.x % kWarp;
    Sums sums;
    int plane = 0, chunk = 0;
#pragma unroll 1
    for (int left = squares; left > 0; left -= kStageSquares) {
      uint4 fragments[kStageSquares][2];
#pragma unroll
      for (int i = 0; i < kStageSquares; ++i, rows += kSquareUnits)
        if (i < left) fragments[i][0] = __ldg(rows), fragments[i][1] = __ldg(rows + kWarp);
      const unsigned stage = stream.next();
#pragma unroll
      for (int i = 0; i < kStageSquares; ++i) {
        if (i >= left) break;
        sums.add(fragments[i][0], fragments[i][1], stage, i);
        if (++chunk < job.operands.chunks) continue;
        chunk = 0;
        sums.shift(job.score_shifts.before[++plane]);
      }
    }
    return sums;
  }

  // Calls `use(row, column, logit, logarithm)` for each tap. The logit is in base 2, and -inf where the tap is masked.
  template <bool kHasMask, typename Use>
  __device__ __forceinline__ void for_logits(Stream& stream, int tile, unsigned active, Use use) const {
    Sums sums = score_sums(stream);
    Tile added = {};
    if (kHasMask && !job.call.mask.is_boolean) {
      read_mask(tile, 0, added[0]);
      read_mask(tile, 1, added[1]);
    }
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
      const KeyTerms key = key_terms(tile, column);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int centred = sums.at(row, column) - key.zero * terms[row].window + key.shift;
        float score = key.product * float(centred) * terms[row].scale * job.call.scale;
        if constexpr (kHasMask) score += added[row][column];
        use(row, column, is_set(active, row, column) ? score * kLog2E : -INFINITY, key.logarithm);
      }
    }
  }

  __device__ __forceinline__ static bool is_set(unsigned bits, int row, int column) {
    return bits >> (kLaneColumns * row + column) & 1;
  }
};

// Rounds the shares of a row's peak, from 0 to 1, as `quantize_value` does.
struct ShareGrid {
  float scale, reciprocal;
  int zero, last;

  __device__ __forceinline__ explicit ShareGrid(const Job& job)
      : scale(job.operands.grids[0].scale),
        reciprocal(1.f / scale),
        zero(int(job.operands.grids[0].zero)),
        last(job.call.mix.x_codes.highest - job.call.mix.x_codes.lowest) {}

  // One step of correction makes the product with the reciprocal the rounded quotient (Markstein, 1990).
  __device__ __forceinline__ int position(float share) const {
    constexpr float kWhole = 0x1.8p23f;  // whose last place is worth 1
    const float guess = share * reciprocal;
    const float quotient = __fmaf_rn(__fmaf_rn(-guess, scale, share), reciprocal, guess);
    return __float_as_int(fminf(quotient, 2.f * kTableSide) + kWhole) - __float_as_int(kWhole) + zero;
  }
};

// The probabilities' planes lie behind the stream's stages.
__device__ __forceinline__ uint32_t* shared_planes() {
  return reinterpret_cast<uint32_t*>(dynamic_shared<char>() + Stream::bytes(kSlots));
}

// Returns the sums of the entries of a tile's probabilities and values.
__device__ __forceinline__ Sums mix_sums(const Job& job, const int (&indices)[2][kLaneColumns], Stream& stream) {
  const int planes = job.call.mix.plane_count();
  const uint32_t* pack = shared_planes();
  Sums sums;
#pragma unroll 1
  for (int first = 0; first < planes; first += 4, pack += kPackWords) {
    uint32_t words[2][4][4];
#pragma unroll
    for (int row = 0; row < 2; ++row)
#pragma unroll
      for (int word = 0; word < 4; ++word) {
#pragma unroll
        for (int i = 0; i < 4; ++i) words[row][word][i] = pack[indices[row][4 * word + i]];
        transpose_bytes(words[row][word]);
      }
    const unsigned stage = stream.next();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first + i >= planes) break;
      const auto unit = [&](int row) {
        return make_uint4(words[row][0][i], words[row][1][i], words[row][2][i], words[row][3][i]);
      };
      sums.add_rows(unit(0), unit(1), stage, i);
      sums.shift(job.mix_shifts.before[first + i + 1]);
    }
  }
  return sums;
}

// Returns 16 bits as bytes of 0 or 1.
__device__ __forceinline__ uint4 spread_bits(unsigned bits) {
  const auto word = [bits](int number) { return (bits >> 4 * number & 15) * 0x00204081u & 0x01010101u; };
  return make_uint4(word(0), word(1), word(2), word(3));
}

template <bool kHasMask>
__device__ __forceinline__ void find_outputs(const Job& job) {
  const Attention& call = job.call;
  const QuantizedOperands& operands = job.operands;
  await_earlier_kernels();
  for (int i = threadIdx.x; i < call.mix.packs() * kPackWords; i += blockDim.x) {
    const int index = i % kPackWords;
    shared_planes()[i] = index == kMaskedIndex ? 0 : call.mix.planes[i / kPackWords * kTableSide + index];
  }
  const int chunk = blockIdx.x % operands.value_chunks;
  const Queries queries(job, blockIdx.x / operands.value_chunks);
  const ShareGrid grid(job);
  const int tiles = queries.seen_tiles(), x_zero = grid.zero + call.mix.x_codes.lowest;
  const int64_t first_square = (queries.first_key_tile * operands.value_chunks + chunk) * (call.mix.plane_count() + 1);
  const int value_stages = call.mix.packs() + (x_zero != 0);
  Stream stream(job, queries.first_key_tile, tiles, operands.values + first_square * kSquareUnits, value_stages);

  float peaks[2] = {-INFINITY, -INFINITY};
  for (int tile = 0; tile < tiles; ++tile) {
    const unsigned active = queries.active_taps<kHasMask>(tile);
    if (!Queries::is_seen<kHasMask>(active)) {
      stream.skip(stream.key_stages());
      continue;
    }
    queries.for_logits<kHasMask>(stream, tile, active, [&](int row, int, float logit, float logarithm) {
      peaks[row] = fmaxf(peaks[row], logit + logarithm);
    });
  }
#pragma unroll
  for (float& peak : peaks) {
    peak = warp_reduce(peak, [](float a, float b) { return fmaxf(a, b); }, 4);
    if (peak == -INFINITY) peak = 0.f;
  }

  double totals[2] = {};
  int windows[2] = {}, depths[2] = {};
  Sums mixed;
  for (int tile = 0; tile < tiles; ++tile) {
    const unsigned active = queries.active_taps<kHasMask>(tile);
    if (!Queries::is_seen<kHasMask>(active)) {
      stream.skip(stream.key_stages() + value_stages);
      continue;
    }
    int indices[2][kLaneColumns];
    queries.for_logits<kHasMask>(stream, tile, active, [&](int row, int column, float logit, float logarithm) {
      totals[row] += power_of_two(logit - peaks[row]);
      const int index = lesser(grid.position(power_of_two(logit + logarithm - peaks[row])), grid.last);
      windows[row] += index - grid.zero;
      indices[row][column] = Queries::is_set(active, row, column) ? index : kMaskedIndex;
    });
    depths[0] += __popc(active & 0xffff);
    depths[1] += __popc(active >> 16);
    const Sums entries = mix_sums(job, indices, stream);
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) mixed.all[i] += entries.all[i];
    if (x_zero == 0) continue;
    Sums values;
    values.add_rows(spread_bits(active), spread_bits(active >> 16), stream.next(), 0);
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i) mixed.all[i] -= x_zero * values.all[i];
  }

  const Grid value_grid = operands.grids[1];
  const float product = grid.scale * value_grid.scale + operands.grids[0].zero_value + *call.mix.check * 0.f;
  const int w_lowest = call.mix.w_codes.lowest, first_feature = Queries::first_column(chunk);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float sum = float(warp_sum(totals[row], 4)), total = sum == 0.f ? 1.f : sum;
    const int64_t offset = int64_t(int(value_grid.zero) + w_lowest) * warp_sum(windows[row], 4) +
                           int64_t(x_zero) * (128 + w_lowest) * warp_sum(depths[row], 4);
    if (!queries.exists(row)) continue;
    float out[kLaneColumns];
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) out[i] = product * float(mixed.at(row, i) - offset) / total;
    const int64_t position = int64_t(queries.head / call.heads) * call.length + queries.numbers[row];
    const int64_t at = (position * call.heads + queries.head % call.heads) * call.value_width + first_feature;
    store_floats(call.out, call.out_dtype, at, 1, call.value_width - first_feature, out);
    if (first_feature == 0) static_cast<float2*>(call.softmaxes)[queries.place(row)] = {peaks[row], total};
  }
}

// The first walk writes the quantized probabilities, and finds the mean of their gradient. The second takes that off.
template <bool kHasMask>
__device__ __forceinline__ void find_score_gradients(const Job& job) {
  const Attention& call = job.call;
  await_earlier_kernels();
  const Queries queries(job, blockIdx.x);
  const ShareGrid grid(job);
  const int pitch = padded_keys(call), tiles = queries.seen_tiles();
  Stream stream(job, queries.first_key_tile, tiles, nullptr, 0);
  float peaks[2], inverse_totals[2], means[2] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float2 softmax = static_cast<const float2*>(call.softmaxes)[queries.place(row)];
    peaks[row] = softmax.x;
    inverse_totals[row] = 1.f / softmax.y;
  }
#pragma unroll
  for (int walk = 0; walk < 2; ++walk) {
    for (int tile = 0; tile < job.operands.key_tiles; ++tile) {
      const unsigned active = queries.active_taps<kHasMask>(tile);
      const int first_column = Queries::first_column(tile);
      const auto count = [&](int row) { return queries.exists(row) ? pitch - first_column : 0; };
      const auto place = [&](int row) { return queries.place(row) * pitch + first_column; };
      Tile values = {};
      if (tile < tiles && Queries::is_seen<kHasMask>(active)) {
#pragma unroll
        for (int row = 0; row < 2; ++row)
          load_floats(call.gradients.scores, call.out_dtype, place(row), 1, count(row), values[row]);
        queries.for_logits<kHasMask>(stream, tile, active, [&](int row, int column, float logit, float logarithm) {
          const float probability = power_of_two(logit - peaks[row]) * inverse_totals[row];
          const int position = grid.position(power_of_two(logit + logarithm - peaks[row]));
          const float gradient = position > grid.last ? 0.f : values[row][column];
          if (walk == 0) {
            means[row] += probability * gradient;
            const float share = grid.scale * float(lesser(position, grid.last) - grid.zero);
            values[row][column] = share * power_of_two(-logarithm) * inverse_totals[row];
          } else {
            values[row][column] = probability * (gradient - means[row]) * call.scale;
          }
        });
      } else if (tile < tiles) {
        stream.skip(stream.key_stages());
      }
      void* out = walk == 0 ? call.gradients.probabilities : call.gradients.scores;
#pragma unroll
      for (int row = 0; row < 2; ++row) store_floats(out, call.out_dtype, place(row), 1, count(row), values[row]);
    }
#pragma unroll
    for (float& mean : means) mean = warp_sum(mean, 4);
  }
}

// Each chunk of the values' features has blocks of its own.
template <bool kHasMask>
__global__ void __launch_bounds__(kBlock, kResidentBlocks) attend(const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores) find_outputs<kHasMask>(job);
}

template <bool kHasMask>
__global__ void __launch_bounds__(kBlock, kResidentBlocks) score_gradients(const __grid_constant__ Job job) {
  if constexpr (kHasTensorCores) find_score_gradients<kHasMask>(job);
}

int launch_queries(const Device& device, void (*kernel)(Job), const Job& job, int repeats, int plane_bytes) {
  const int64_t blocks = job.operands.all_query_tiles(job.call) * repeats;
  return launch_early(device, kernel, blocks, kBlock, Stream::bytes(kSlots) + plane_bytes, job);
}

Job job_of(const Attention& call) {
  Workspace workspace{call.workspace};
  return {call, QuantizedOperands(call, workspace), Shifts(call.scores), Shifts(call.mix)};
}

}  // namespace

AMNN_EXPORT int64_t attention_bytes(const Device&, const Attention& call) {
  Workspace workspace{};
  QuantizedOperands(call, workspace);
  return workspace.bytes;
}

AMNN_EXPORT int attention(const Device& device, const Attention& call) {
  const Job job = job_of(call);
  AMNN_TRY(quantize_attention(device, call, job.operands));
  return launch_queries(device, call.mask.data ? attend<true> : attend<false>, job, job.operands.value_chunks,
                        call.mix.packs() * kPackWords * sizeof(uint32_t));
}

// The backward pass is these two calls, with the same workspace, before and after torch's first matrix product.
AMNN_EXPORT int start_attention_backward(const Device& device, const Attention& call) {
  return quantize_attention(device, call, job_of(call).operands);
}

AMNN_EXPORT int finish_attention_backward(const Device& device, const Attention& call) {
  return launch_queries(device, call.mask.data ? score_gradients<true> : score_gradients<false>, job_of(call), 1, 0);
}

}  // namespace amnn
