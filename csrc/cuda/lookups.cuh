// Turns a thread's indices into its rows of a product on tensor cores, by looking their planes up in shared memory.
//
// A word holds a pack, which is up to four planes of one level. Packs lie as [pack][index][replica], and neighbouring
// lanes read different replicas, so that they keep to banks of their own.
#pragma once
#include "tensor_cores.cuh"

namespace amnn {

constexpr int kPackPlanes = kStageTiles;
constexpr int kMostPacks = 20;  // amnn/kernels/numbers/block_sums.py has the same limit

AMNN_INLINE int packs_of(int planes) { return unsigned(planes + kPackPlanes - 1) / kPackPlanes; }

// The planes of a fixed table, cut into packs. The highest level comes first.
struct Packs {
  const uint32_t* words;
  int count = 0;
  int unit;                                        // what the sums are worth after the last pack
  uint8_t planes[kMostPacks], shifts[kMostPacks];  // the second has the bits by which the sums move up before it
  uint8_t first_planes[2][kMostPacks];             // in `words`, for the activation and for the weight

  // `words` is [operand][plane / 4][256] or, with `is_by_level`, one such array for each level.
  Packs(const uint32_t* words, const int* widths, int levels, bool is_by_level) : words(words) {
    int all_planes = 0, first = 0, shift = 0;
    for (int level = 0; level < levels; ++level) all_planes += widths[level];
    for (int level = 0; level < levels; ++level) {
      const int width = widths[level], operand_planes = packs_of(is_by_level ? width : all_planes) * kPackPlanes;
      if (count) shift += 8;
      for (int plane = 0; plane < width; plane += kPackPlanes, ++count, shift = 0) {
        planes[count] = uint8_t(lesser(width - plane, kPackPlanes));
        shifts[count] = uint8_t(shift);
        first_planes[0][count] = uint8_t(first + plane);
        first_planes[1][count] = uint8_t(first + plane + operand_planes);
      }
      first += is_by_level ? 2 * operand_planes : width;
    }
    unit = 1 << shift;
  }

  __device__ __forceinline__ uint32_t word(bool is_weight, int pack, int index) const {
    const int first = first_planes[is_weight][pack], skipped = first % kPackPlanes;
    const uint32_t* own = words + first / kPackPlanes * kTableSide + index;
    const uint32_t next = skipped + planes[pack] > kPackPlanes ? __ldg(own + kTableSide) : 0;
    return __funnelshift_r(__ldg(own), next, 8 * skipped);
  }

  AMNN_INLINE int shared_bytes(int replicas) const { return count * kTableSide * replicas * sizeof(uint32_t); }

  // Copies the activation's packs into shared memory. The caller synchronizes.
  __device__ __forceinline__ void spread(uint32_t* shared, int replicas) const {
    for (int entry = threadIdx.x; entry < count * kTableSide; entry += blockDim.x) {
      const uint32_t own = word(false, entry / kTableSide, entry % kTableSide);
      for (int i = 0; i < replicas; ++i) shared[entry * replicas + ((threadIdx.x + i) & (replicas - 1))] = own;
    }
  }
};

// Calls `body(planes)` with the number of a pack's planes as a constant.
template <typename Body>
__device__ __forceinline__ void with_plane_count(int planes, Body body) {
  if (planes == 4)
    body(std::integral_constant<int, 4>{});
  else if (planes == 3)
    body(std::integral_constant<int, 3>{});
  else if (planes == 2)
    body(std::integral_constant<int, 2>{});
  else
    body(std::integral_constant<int, 1>{});
}

// Closes the gaps between the kPlanes bytes that four indices have in a pack, which leaves them in the first kPlanes
// words. Each of those goes into a tile of its own. Both operands do the same, so the bytes' order does not matter.
template <int kPlanes>
__device__ __forceinline__ void close_gaps(uint32_t (&found)[4]) {
  if constexpr (kPlanes == 3) {
#pragma unroll
    for (int i = 0; i < 3; ++i) found[i] = __byte_perm(found[i], found[3], 0x4210 + (i << 12));
  } else if constexpr (kPlanes < 3) {
    found[0] = __byte_perm(found[0], found[2], 0x5140);
    found[1] = __byte_perm(found[1], found[3], 0x5140);
    if constexpr (kPlanes == 1) found[0] = __byte_perm(found[0], found[1], 0x5140);
  }
}

struct EveryTap {
  __device__ __forceinline__ bool operator()(int, int) const { return true; }
};

// Makes a tile for each plane. `pack` is the address of the lane's replica of index 0, and `stride` leads to the next.
// A tap is left out unless `counts(word, byte)` holds.
template <int kPlanes, typename Counts = EveryTap>
__device__ __forceinline__ void look_up(const Fragment& indices, unsigned pack, unsigned stride,
                                        Fragment (&rows)[kStageTiles], Counts counts = {}) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    uint32_t found[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      found[i] = shared_word(__dp4a(indices[word], stride << (8 * i), pack));
      if (!counts(word, i)) found[i] = 0;
    }
    close_gaps<kPlanes>(found);
#pragma unroll
    for (int tile = 0; tile < kPlanes; ++tile) rows[tile][word] = found[tile];
  }
}

// Adds the products of one pack for a step, which is two stages. `units` are those of the thread's two rows.
template <int kPlanes, typename Ring, int kSums>
__device__ __forceinline__ void multiply_step(const uint4 (&units)[2], unsigned pack, unsigned stride, Ring& ring,
                                              int (&sums)[kSums]) {
  Fragment rows[kStageTiles];
  look_up<kPlanes>({units[0].x, units[1].x, units[0].y, units[1].y}, pack, stride, rows);
  ring.template multiply<kPlanes>(rows, sums);
  look_up<kPlanes>({units[0].z, units[1].z, units[0].w, units[1].w}, pack, stride, rows);
  ring.template multiply<kPlanes>(rows, sums);
}

// Writes 16 bytes of a column into each tile of a stage. `found` has a pack's word for each of the 16 indices.
__device__ __forceinline__ void store_planes(uint32_t (&found)[4][4], int planes, int columns, char* out) {
  with_plane_count(planes, [&](auto count) {
    constexpr int kPlanes = decltype(count)::value;
#pragma unroll
    for (auto& quad : found) close_gaps<kPlanes>(quad);
#pragma unroll
    for (int tile = 0; tile < kPlanes; ++tile)
      *reinterpret_cast<uint4*>(out + tile * tile_bytes(columns)) =
          make_uint4(found[0][tile], found[1][tile], found[2][tile], found[3][tile]);
  });
}

// A thread's share of a product whose columns are in the order of `column_of`, which makes them neighbours.
template <int kColumns>
struct LaneSums {
  static constexpr int kLaneColumns = kColumns / 4;

  int all[kColumns / 2] = {};

  // Returns the place in a tile of the output with this number.
  AMNN_INLINE static int column_of(int output) {
    return output % kLaneColumns / 2 * 8 + output / kLaneColumns * 2 + output % 2;
  }

  AMNN_INLINE static int place_of(int row, int column) { return column / 2 * 4 + 2 * row + column % 2; }
  __device__ __forceinline__ int& at(int row, int column) { return all[place_of(row, column)]; }

  __device__ __forceinline__ void shift(int bits) {
    if (bits == 0) return;
#pragma unroll
    for (int& sum : all) sum <<= bits;
  }
};

}  // namespace amnn
