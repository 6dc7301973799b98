// A block's int8 matrix product on tensor cores: rows that the threads make in registers, times columns that stream
// from global memory. The factored product, attention and the gradient over planes all use it.
//
// Each warp has 16 rows, and four neighbouring lanes share two of them, 8 apart. A tile of columns is 32 deep, as
// [column / 8][2 halves][column % 8][16 bytes]. Up to four tiles make a stage, and stages pass through a ring in shared
// memory. Hopper multiplies with warpgroups and copies in bulk; other cards from Ampere on use single warps for both.
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kCoreBlock = 512, kCoreWarps = kCoreBlock / kWarp, kCoreRows = 16 * kCoreWarps;
constexpr int kGroupThreads = 4 * kWarp, kGroupRows = 64;  // of a warpgroup
constexpr int kTileDepth = 32, kStageTiles = 4;
constexpr int kShortRing = 2, kLongRing = 3, kMostStages = 1 << kLongRing;  // a ring has 2^slot_bits slots
constexpr int kBarrierBytes = 2 * kMostStages * sizeof(uint64_t);           // at the start of a ring's memory
constexpr int kCoreStaticBytes = 4096;                                      // of shared memory, at most
constexpr bool kHasTensorCores = __CUDA_ARCH_LIST__ >= 800;

// A step is two tiles deep. Each of a row's four lanes loads one unit of it, and uses two words for each tile.
constexpr int kUnitBytes = 16, kStepUnits = 4, kStepDepth = kStepUnits * kUnitBytes;

AMNN_INLINE constexpr int tile_bytes(int columns) { return columns * kTileDepth; }
AMNN_INLINE constexpr int stage_bytes(int columns) { return kStageTiles * tile_bytes(columns); }
AMNN_INLINE constexpr int ring_bytes(int columns, int slot_bits) {
  return kBarrierBytes + (stage_bytes(columns) << slot_bits);
}

// Within its tile, of the 16 bytes that hold the word `word` of each of a step's units.
AMNN_INLINE int place_in_tile(int column, int word) { return column / 8 * 256 + word % 2 * 128 + column % 8 * 16; }

__device__ __forceinline__ int first_own_row() { return threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4; }

// Sums come in fours: two neighbouring columns of a thread's first row, then the same of its second.
__device__ __forceinline__ int own_column(int sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

// One tile's part of a thread's rows: a word of the first row and of the second, then the next word of both.
using Fragment = uint32_t[4];

}  // namespace amnn

#include "instructions.cuh"

namespace amnn {

// The first warps take turns in starting the copies, half a ring ahead of their use.
template <int kColumns, typename Source>
class Ring {
 public:
  // `source(n)` is the `Copy` of the stage n. The block synchronizes, and waits for earlier kernels.
  __device__ __forceinline__ Ring(char* memory, int slot_bits, int stages, Source source)
      : memory_(uniform(shared_address(memory) + kBarrierBytes)),
        warp_(uniform(threadIdx.x / kWarp)),
        slot_bits_(slot_bits),
        stages_(stages),
        source_(source) {
    if (threadIdx.x < kMostStages) {
      start_barrier(barrier(kFilled, threadIdx.x), kCopyArrivals);
      start_barrier(barrier(kEmptied, threadIdx.x), blockDim.x / kWarp);
    }
    __syncthreads();
    await_earlier_kernels();
    if (warp_ < ahead()) fill(warp_);
  }

  // Adds the products with the first kTiles tiles of the next stage.
  template <int kTiles>
  __device__ __forceinline__ void multiply(Fragment (&rows)[kStageTiles], int (&sums)[kColumns / 2]) {
    await_barrier(barrier(kFilled, slot(next_)), round(next_));
    add_products<kColumns, kTiles>(rows, memory_ + slot(next_) * stage_bytes(kColumns), sums);
    advance();
  }

  // Lets some stages pass. The four warps of a warpgroup all skip the same ones.
  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) {
      await_barrier(barrier(kFilled, slot(next_)), round(next_));
      __syncwarp();
      advance();
    }
  }

 private:
  enum Event { kFilled, kEmptied };
  static constexpr unsigned kCopyingWarps = 8;

  // Gives the last finished stage's slot back.
  __device__ __forceinline__ void advance() {
    if (threadIdx.x % kWarp == 0) arrive(barrier(kEmptied, slot(next_)));
    if (next_ % kCopyingWarps == warp_) fill(next_ + ahead());
    ++next_;
  }

  __device__ __forceinline__ unsigned barrier(Event event, int slot) const {
    return memory_ - kBarrierBytes + (event * kMostStages + slot) * sizeof(uint64_t);
  }
  __device__ __forceinline__ int slot(unsigned stage) const { return stage & ((1 << slot_bits_) - 1); }
  __device__ __forceinline__ unsigned round(unsigned stage) const { return stage >> slot_bits_; }
  __device__ __forceinline__ unsigned ahead() const { return 1 << (slot_bits_ - 1); }

  __device__ __forceinline__ void fill(unsigned stage) const {
    if (stage >= stages_) return;
    if (round(stage)) await_barrier(barrier(kEmptied, slot(stage)), round(stage) - 1);
    start_copy(source_(stage), memory_ + slot(stage) * stage_bytes(kColumns), barrier(kFilled, slot(stage)));
  }

  unsigned memory_, warp_, slot_bits_, stages_, next_ = 0;
  Source source_;
};

// The longer ring if it fits into this many bytes.
inline int ring_slot_bits(int columns, int bytes) {
  return ring_bytes(columns, kLongRing) <= bytes ? kLongRing : kShortRing;
}

}  // namespace amnn
