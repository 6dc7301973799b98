// From the limbs of wide sums to a layer's output: scales, bias and residual. Memory bounds the speed.
#include "epilogue.cuh"
#include "limbs.cuh"

namespace amnn {
namespace {

template <typename Int>
__global__ void join_quads(PixelSlices work, const __grid_constant__ Limbs limbs, Epilogue epilogue) {
  await_earlier_kernels();
  int64_t pixel;
  int quad;
  if (!work.locate(pixel, quad)) return;
  const int output = quad * kQuad, outputs = epilogue.out.channels;
  int64_t sums[kQuad] = {};
#pragma unroll
  for (int limb = 0; limb < kMostLimbs; ++limb) {
    if (limb >= limbs.count) break;
    int64_t own[kQuad];
    load(reinterpret_cast<const Int*>(limbs.addresses[limb]) + pixel * outputs + output, 1, outputs - output, own);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) sums[i] += own[i] << limbs.shifts[limb];
  }
  // The product of the two factors could be too small for float32.
  const float x_factor = epilogue.x_grid->scale * limbs.entry_unit + epilogue.x_grid->zero_value;
  float values[kQuad], bias[kQuad];
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const int own_output = lesser(output + i, outputs - 1);
    const Grid w_grid = epilogue.w_grids.at(own_output, 0);
    values[i] = float(sums[i]) * x_factor * (w_grid.scale + w_grid.zero_value);
    bias[i] = output_bias(epilogue, own_output);
  }
  store_values(epilogue, pixel, output, bias, values);
}

}  // namespace

int join_limbs(const Device& device, const Limbs& limbs, const Epilogue& epilogue) {
  const PixelSlices work(epilogue.out.pixels(), epilogue.out.channels, kQuad, epilogue.out.channels_last);
  return launch_items(device, limbs.dtype == kInt32 ? join_quads<int> : join_quads<int64_t>, work.items(), work, limbs,
                      epilogue);
}

}  // namespace amnn
