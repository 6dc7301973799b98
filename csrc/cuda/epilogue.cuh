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

// `values` include the bias.
__device__ __forceinline__ void store_values(const Epilogue& epilogue, int64_t pixel, int output,
                                             float (&values)[kQuad]) {
  const Image& out = epilogue.out;
  const int64_t at = out.at(pixel, output);
  if (epilogue.residual) {
    float residual[kQuad];
    load_floats(epilogue.residual, out.dtype, at, out.channel_stride(), out.channels - output, residual);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) values[i] += residual[i];
  }
  store_floats(out.data, out.dtype, at, out.channel_stride(), out.channels - output, values);
}

}  // namespace amnn
