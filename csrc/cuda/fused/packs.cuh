// What the norm and padding kernels share: 16-byte packs of one float type, and the activations.
#pragma once
#include "../launch.cuh"

namespace amnn {

enum Activation : int { kNone, kRelu, kSilu };

// NaN stays NaN.
__device__ __forceinline__ float activate(int activation, float z) {
  if (activation == kRelu) return z < 0.f ? 0.f : z;
  return activation == kSilu ? __fdividef(z, 1.f + __expf(-z)) : z;
}

// The gradient of z, from that of the activation's output.
__device__ __forceinline__ float before_activation(int activation, float z, float grad) {
  if (activation == kRelu) return z <= 0.f ? 0.f : grad;
  if (activation == kNone) return grad;
  const float sigmoid = __fdividef(1.f, 1.f + __expf(-z));
  return grad * sigmoid * __fmaf_rn(z, 1.f - sigmoid, 1.f);
}

// `at` counts packs.
template <typename P>
__device__ __forceinline__ P read_pack(const void* data, int64_t at) {
  return static_cast<const P*>(data)[at];
}

template <typename P>
__device__ __forceinline__ void write_pack(void* data, int64_t at, const P& pack) {
  static_cast<P*>(data)[at] = pack;
}

template <typename P>
constexpr int kValues = sizeof(P) / sizeof(P::at[0]);

template <typename T, typename Body>
int with_width(bool packed, Body body) {
  return packed ? body(Pack<T, 16 / sizeof(T)>{}) : body(Pack<T, 1>{});
}

// Calls body with a pack of this type: 16 bytes if `packed`, or else one value.
template <typename Body>
int with_pack(int64_t dtype, bool packed, Body body) {
  if (dtype == kFloat32) return with_width<float>(packed, body);
  return dtype == kFloat16 ? with_width<__half>(packed, body) : with_width<__nv_bfloat16>(packed, body);
}

AMNN_INLINE int power_of_two_above(int64_t value, int most) {
  int power = 1;
  while (power < value && power < most) power *= 2;
  return power;
}

}  // namespace amnn
