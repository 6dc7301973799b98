// The instructions behind tensor_cores.cuh, which includes this file.
#pragma once

namespace amnn {

struct Copy {
  const char* from;
  int bytes;
};

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint32_t shared_word(unsigned address) {
  return *static_cast<const uint32_t*>(__cvta_shared_to_generic(address));
}

__device__ __forceinline__ void start_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  if constexpr (__CUDA_ARCH_LIST__ >= 900) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void arrive(unsigned barrier) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(barrier) : "memory");
}

// Returns whether this is true for any thread of the warpgroup, all of which call it.
__device__ __forceinline__ bool any_in_warpgroup(bool own) {
  unsigned any;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, %2, %3, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(unsigned(own)), "r"(1 + threadIdx.x / kGroupThreads), "n"(kGroupThreads)
               : "memory");
  return any;
}

// It equals exp2f wherever the result is no subnormal number, and is 0 there.
__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define AMNN_WAIT "try_wait"
#else
#define AMNN_WAIT "test_wait"
#endif

// Until the barrier has completed the round with this number.
__device__ __forceinline__ void await_barrier(unsigned barrier, unsigned round) {
  asm volatile("{ .reg .pred done; again: mbarrier." AMNN_WAIT
               ".parity.shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),
               "r"(round & 1)
               : "memory");
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kCopyArrivals = 1;

// A whole warp calls this.
__device__ __forceinline__ void start_copy(Copy copy, unsigned to, unsigned barrier) {
  if (threadIdx.x % kWarp == 0)
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(copy.from), "r"(copy.bytes), "r"(barrier)
        : "memory");
  __syncwarp();
}

// The names of the first n sums in the instruction, and their operands.
#define AMNN_NAMES_8 "%5, %6, %7, %8, %9, %10, %11, %12"
#define AMNN_NAMES_16 AMNN_NAMES_8 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define AMNN_NAMES_24 AMNN_NAMES_16 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define AMNN_NAMES_32 AMNN_NAMES_24 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define AMNN_NAMES_48 AMNN_NAMES_32 ", %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52"
#define AMNN_NAMES_64 AMNN_NAMES_48 ", %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68"
#define AMNN_FOUR(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define AMNN_SUMS_8 AMNN_FOUR(0), AMNN_FOUR(4)
#define AMNN_SUMS_16 AMNN_SUMS_8, AMNN_FOUR(8), AMNN_FOUR(12)
#define AMNN_SUMS_24 AMNN_SUMS_16, AMNN_FOUR(16), AMNN_FOUR(20)
#define AMNN_SUMS_32 AMNN_SUMS_24, AMNN_FOUR(24), AMNN_FOUR(28)
#define AMNN_SUMS_48 AMNN_SUMS_32, AMNN_FOUR(32), AMNN_FOUR(36), AMNN_FOUR(40), AMNN_FOUR(44)
#define AMNN_SUMS_64 AMNN_SUMS_48, AMNN_FOUR(48), AMNN_FOUR(52), AMNN_FOUR(56), AMNN_FOUR(60)
#define AMNN_MULTIPLY(columns, count)                                                                          \
  __device__ __forceinline__ void multiply_tile(Fragment& rows, uint64_t tile, int (&sums)[count]) {           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.s32.s8.s8 {" AMNN_NAMES_##count             \
                 "}, {%0, %1, %2, %3}, %4, 1;"                                                                 \
                 : "+r"(rows[0]), "+r"(rows[1]), "+r"(rows[2]), "+r"(rows[3]), "+l"(tile), AMNN_SUMS_##count); \
  }

AMNN_MULTIPLY(16, 8)
AMNN_MULTIPLY(32, 16)
AMNN_MULTIPLY(48, 24)
AMNN_MULTIPLY(64, 32)
AMNN_MULTIPLY(96, 48)
AMNN_MULTIPLY(128, 64)

// Keeps the compiler from moving work on these registers past this point.
template <typename T, int N>
__device__ __forceinline__ void pin(T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Adds the products with the first kTiles tiles at the shared address `tiles`.
template <int kColumns, int kTiles>
__device__ __forceinline__ void add_products(Fragment (&rows)[kStageTiles], unsigned tiles, int (&sums)[kColumns / 2]) {
  // A descriptor counts in 16 bytes: the address, the distance to the second half, and that to the next 8 columns.
  constexpr uint64_t kStrides = uint64_t(128 / 16) << 16 | uint64_t(256 / 16) << 32;
  const uint64_t first = kStrides + (tiles / 16 & 0x3fff);
#pragma unroll
  for (int i = 0; i < kTiles; ++i) pin(rows[i]);
  pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < kTiles; ++i) multiply_tile(rows[i], first + i * tile_bytes(kColumns) / 16, sums);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(sums);
}

#else

constexpr int kCopyArrivals = kWarp;

// A whole warp calls this.
__device__ __forceinline__ void start_copy(Copy copy, unsigned to, unsigned barrier) {
  for (int i = threadIdx.x % kWarp * 16; i < copy.bytes; i += kWarp * 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + i), "l"(copy.from + i) : "memory");
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
  __syncwarp();
}

template <int kColumns, int kTiles>
__device__ __forceinline__ void add_products(Fragment (&rows)[kStageTiles], unsigned tiles, int (&sums)[kColumns / 2]) {
#pragma unroll
  for (int i = 0; i < kTiles; ++i)
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t halves[4];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(halves[0]), "=r"(halves[1]), "=r"(halves[2]), "=r"(halves[3])
                   : "r"(tiles + i * tile_bytes(kColumns) + column * kTileDepth + threadIdx.x % kWarp * 16)
                   : "memory");
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        int* own = sums + column / 2 + 4 * j;
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
            "{%0, %1, %2, %3};"
            : "+r"(own[0]), "+r"(own[1]), "+r"(own[2]), "+r"(own[3])
            : "r"(rows[i][0]), "r"(rows[i][1]), "r"(rows[i][2]), "r"(rows[i][3]), "r"(halves[2 * j]),
              "r"(halves[2 * j + 1]));
      }
    }
  __syncwarp();
}

#endif

}  // namespace amnn
