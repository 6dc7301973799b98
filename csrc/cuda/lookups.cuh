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
  int last_shift = 0;                              // the bits by which the sums move up after the last pack
  uint8_t planes[kMostPacks], shifts[kMostPacks];  // the second has those bits before each pack
  uint8_t first_planes[2][kMostPacks];             // in `words`, for the activation and for the weight

  // `words` is [operand][plane / 4][256] or, with `is_by_level`, one such array for each level.
  Packs(const uint32_t* words, const int* widths, int levels, bool is_by_level) : words(words) {
    int all_planes = 0, first = 0;
    for (int level = 0; level < levels; ++level) all_planes += widths[level];
    for (int level = 0; level < levels; ++level) {
      const int width = widths[level], operand_planes = packs_of(is_by_level ? width : all_planes) * kPackPlanes;
      if (count) last_shift += 8;
      for (int plane = 0; plane < width; plane += kPackPlanes, ++count, last_shift = 0) {
        planes[count] = uint8_t(lesser(width - plane, kPackPlanes));
        shifts[count] = uint8_t(last_shift);
        first_planes[0][count] = uint8_t(first + plane);
        first_planes[1][count] = uint8_t(first + plane + operand_planes);
      }
      first += is_by_level ? 2 * operand_planes : width;
    }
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

// Makes a tile of each plane. `pack` is the address of the lane's replica of index 0, and `stride` leads to the next.
template <int kPlanes>
__device__ __forceinline__ void look_up(const Fragment& indices, unsigned pack, unsigned stride,
                                        Fragment (&rows)[kStageTiles]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    uint32_t found[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) found[i] = shared_word(__dp4a(indices[word], stride << (8 * i), pack));
    transpose_bytes(found);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) rows[plane][word] = found[plane];
  }
}

// Leaves taps out of the first kPlanes tiles. `kept` has a byte of 1 for each tap that counts, and of 0 for the others.
template <int kPlanes>
__device__ __forceinline__ void keep_taps(const Fragment& kept, Fragment (&rows)[kStageTiles]) {
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane)
#pragma unroll
    for (int word = 0; word < 4; ++word) rows[plane][word] &= kept[word] * 255;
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
template <int kColumns>
__device__ __forceinline__ void store_planes(uint32_t (&found)[4][4], int planes, char* out) {
#pragma unroll
  for (auto& square : found) transpose_bytes(square);
#pragma unroll
  for (int i = 0; i < kPackPlanes; ++i)
    if (i < planes)
      *reinterpret_cast<uint4*>(out + i * tile_bytes(kColumns)) =
          make_uint4(found[0][i], found[1][i], found[2][i], found[3][i]);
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
