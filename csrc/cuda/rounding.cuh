// Rounds several values at once, to the indices that `rounded` gives for each, but faster.
#pragma once
#include "launch.cuh"

namespace amnn {

// Divides by one number many times, with the steps that the compiler's own division takes. The result is the rounded
// quotient as long as nothing leaves the range of normal floats.
struct Quotient {
  float divisor, inverse;

  __device__ __forceinline__ explicit Quotient(float number) : divisor(number), inverse(1.f / number) {}
  __device__ __forceinline__ bool is_safe() const { return divisor > 1e-12f && divisor < 1e12f; }
  __device__ __forceinline__ float of(float value) const {
    const float guess = value * inverse;
    return __fmaf_rn(__fmaf_rn(-divisor, guess, value), inverse, guess);
  }

  static __device__ __noinline__ float slowly(float value, float divisor) { return value / divisor; }

  template <int N>
  __device__ __forceinline__ void divide(float (&values)[N]) const {
    if (is_safe()) {
#pragma unroll
      for (float& value : values) value = of(value);
    } else {
#pragma unroll
      for (float& value : values) value = slowly(value, divisor);
    }
  }
};

constexpr float kRounder = 3 << 22;  // adding this rounds to an integer, which is then in the lowest bits
constexpr int kRounderBits = 0x4b400000;

struct EvenRounding {
  Quotient steps;
  float offset;
  int base, last;

  __device__ __forceinline__ EvenRounding(const Grid& grid, const CodeFormat& format)
      : steps(grid.scale),
        offset(format.scheme == kOffset ? grid.offset : 0.f),
        base((format.scheme == kOffset ? -format.lowest : int(grid.zero)) - kRounderBits),
        last(format.highest - format.lowest) {}

  // Packs the values' indices into `words`, and returns a bit for each that was clipped. It spoils the values.
  template <int N>
  __device__ __forceinline__ uint32_t round(float (&values)[N], uint32_t (&words)[N / 4]) const {
    const float reach = 4 * kTableSide * steps.divisor;
#pragma unroll
    for (float& value : values) value = fminf(fmaxf(value - offset, -reach), reach);
    steps.divide(values);
    uint32_t clipped = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int position = __float_as_int(values[i] + kRounder) + base, index = lesser(greater(position, 0), last);
      words[i / 4] = (i % 4 ? words[i / 4] : 0) + (uint32_t(index) << (i % 4 * 8));
      clipped |= uint32_t(index != position) << i;
    }
    return clipped;
  }
};

// A format's thresholds in shared memory. The node `n` leads to `2 n` and `2 n + 1`, which spreads each round of the
// search over the banks.
struct SearchTree {
  int thresholds[kTableSide];
  uint8_t codes[kTableSide];
};

// The whole block calls this. Other kinds of rounding need no tree.
template <Rounding kRounding>
__device__ __forceinline__ const SearchTree* planted_tree(const Stairs& stairs) {
  if constexpr (kRounding == kByStairs) {
    __shared__ SearchTree tree;
    for (int node = threadIdx.x; node < stairs.count; node += blockDim.x) {
      tree.codes[node] = uint8_t(int(stairs.code(node)));
      if (node == 0) continue;
      const int round = 31 - __clz(node), half = stairs.count >> (round + 1);
      tree.thresholds[node] = in_total_order(stairs.threshold((2 * (node - (1 << round)) + 1) * half - 1));
    }
    __syncthreads();
    return &tree;
  }
  return nullptr;
}

// Finds the values' indices, and returns a bit for each that was clipped. The searches go side by side, since each read
// waits for the one before.
template <int N>
__device__ __forceinline__ uint32_t round_by_stairs(const float (&values)[N], const Grid& grid, const Stairs& stairs,
                                                    const SearchTree& tree, int (&indices)[N]) {
  uint32_t clipped = 0;
  int keys[N], nodes[N];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float position = Stairs::position_of(values[i], grid);
    keys[i] = in_total_order(position);
    nodes[i] = 1;
    clipped |= uint32_t(stairs.clips(position)) << i;
  }
  for (int half = stairs.count / 2; half; half /= 2)
#pragma unroll
    for (int i = 0; i < N; ++i) nodes[i] = 2 * nodes[i] + (keys[i] > tree.thresholds[nodes[i]]);
#pragma unroll
  for (int i = 0; i < N; ++i) indices[i] = tree.codes[nodes[i] - stairs.count];
  return clipped;
}

// Returns one index of a word, less the grid's zero. In the lowest bits of 2^23 a byte is a float already.
__device__ __forceinline__ float centred_index(uint32_t indices, int byte, const Grid& grid) {
  constexpr float kHolder = 1 << 23;
  return __int_as_float(__byte_perm(indices, __float_as_int(kHolder), 0x7440 + byte)) - (kHolder + grid.zero);
}

}  // namespace amnn
