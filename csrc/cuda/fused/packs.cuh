// What the norm and padding kernels share: 16-byte packs of one float type, the activations, and the choice of
// variants.
#pragma once
#include <type_traits>

#include "../launch.cuh"

namespace amnn {

enum ActivationName : int { kNone, kRelu, kSilu };

// The matrix that RMSNorm works on.
struct Rows {
  int64_t count, width;
  int dtype, packed, activation;
  float epsilon;
};

// SiLU, or else a floor. No activation is a floor of NaN, since no value compares below that. NaN stays NaN.
template <bool kIsSilu>
struct Activation {
  float floor;

  __device__ __forceinline__ float operator()(float z) const {
    return kIsSilu ? __fdividef(z, 1.f + __expf(-z)) : z < floor ? floor : z;
  }

  // The gradient of z, from that of the output.
  __device__ __forceinline__ float before(float z, float grad) const {
    if (!kIsSilu) return z <= floor ? 0.f : grad;
    const float sigmoid = __fdividef(1.f, 1.f + __expf(-z));
    return grad * sigmoid * __fmaf_rn(z, 1.f - sigmoid, 1.f);
  }
};

// Whether the backward pass needs z itself, and with it the residual. For a ReLU after a residual, bits are saved.
template <typename Act>
constexpr bool kNeedsZ = std::is_same_v<Act, Activation<true>>;

template <typename Body>
int with_activation(int name, Body body) {
  return name == kSilu ? body(Activation<true>{}) : body(Activation<false>{name == kRelu ? 0.f : NAN});
}

template <typename Body>
int with_flag(bool flag, Body body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

constexpr int pack_values(int dtype, bool packed = true) { return !packed ? 1 : dtype == kFloat32 ? 4 : 8; }

// A pack as it was read. Half-precision values stay two to a register until they are used.
template <typename P>
struct Fetched {
  using Bits = std::conditional_t<sizeof(P) == sizeof(uint4), uint4, P>;
  Bits bits;

  __device__ __forceinline__ float operator[](int i) const {
    P pack;
    memcpy(&pack, &bits, sizeof(P));
    return float(pack.at[i]);
  }
};

// `at` counts packs.
template <typename P>
__device__ __forceinline__ Fetched<P> read_pack(const void* data, int64_t at) {
  return static_cast<const Fetched<P>*>(data)[at];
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
