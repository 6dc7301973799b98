// The last step of every convolution kernel: four neighbouring outputs of one pixel go to memory.
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kQuad = 4;

template <typename Int>
__device__ __forceinline__ void store_sums(const Image& out, int64_t pixel, int output, const Int (&sums)[kQuad]) {
  const int64_t at = out.at(pixel, output);
  if (out.dtype == kInt32)
    store(static_cast<int*>(out.data) + at, out.channel_stride(), out.channels - output, sums);
  else
    store(static_cast<int64_t*>(out.data) + at, out.channel_stride(), out.channels - output, sums);
}

// Adds the residual. With kPacked the four outputs exist, lie side by side and are aligned; or else `count` do.
template <typename T, bool kPacked>
__device__ __forceinline__ void store_quad(const Epilogue& epilogue, int64_t at, int64_t stride, int count,
                                           float (&values)[kQuad]) {
  const T* residual = static_cast<const T*>(epilogue.residual);
  T* out = static_cast<T*>(epilogue.out.data);
  if constexpr (kPacked) {
    if (residual) {
      const auto added = *reinterpret_cast<const Pack<T, kQuad>*>(residual + at);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) values[i] += float(added.at[i]);
    }
    *reinterpret_cast<Pack<T, kQuad>*>(out + at) = {T(values[0]), T(values[1]), T(values[2]), T(values[3])};
  } else {
#pragma unroll
    for (int i = 0; i < kQuad; ++i, at += stride)
      if (i < count) out[at] = T(residual ? values[i] + float(residual[at]) : values[i]);
  }
}

// Whether quads that start at multiples of four outputs are packed.
AMNN_INLINE bool has_packed_quads(const Epilogue& epilogue) {
  return epilogue.out.channels_last && epilogue.out.channels % kQuad == 0 &&
         reinterpret_cast<uintptr_t>(epilogue.residual) % 16 == 0;
}

// Applies the rows' scales and the bias first.
__device__ __forceinline__ void store_values(const Epilogue& epilogue, int64_t pixel, int output,
                                             const float (&bias)[kQuad], float (&values)[kQuad]) {
  const Image& out = epilogue.out;
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (epilogue.scales.data) values[i] *= epilogue.scales.of(out, pixel, lesser(output + i, out.channels - 1));
    values[i] += bias[i];
  }
  const int64_t at = out.at(pixel, output);
  with_float_type(out.dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    if (has_packed_quads(epilogue))
      store_quad<T, true>(epilogue, at, 1, kQuad, values);
    else
      store_quad<T, false>(epilogue, at, out.channel_stride(), out.channels - output, values);
  });
}

}  // namespace amnn
