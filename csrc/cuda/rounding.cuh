// Rounds several values at once, to the indices that `quantize_value` gives, but without a division for each.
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

// Returns one index of a word, less the grid's zero. In the lowest bits of 2^23 a byte is a float already.
__device__ __forceinline__ float centred_index(uint32_t indices, int byte, const Grid& grid) {
  constexpr float kHolder = 1 << 23;
  return __int_as_float(__byte_perm(indices, __float_as_int(kHolder), 0x7440 + byte)) - (kHolder + grid.zero);
}

}  // namespace amnn
