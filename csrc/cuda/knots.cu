// The gradient of a format's knots, which amnn/kernels/numbers/stairs.py specifies.
//
// A thread sums in registers for eight of the gaps between the knots, so the result is the same from run to run.
// `parts` is [block][lower or upper knot][gap]. Memory bounds the speed.
#include "launch.cuh"

namespace amnn {
namespace {

constexpr int kGaps = 8;

__global__ void sum_pulls(const float* positions, const float* pulls, int64_t count, const float* knots, int gaps,
                          int part_count, float* parts) {
  await_earlier_kernels();
  const int part = blockIdx.x % part_count, first = blockIdx.x / part_count * kGaps;
  float ends[kGaps + 1], inverse_widths[kGaps], wholes[kGaps] = {}, uppers[kGaps] = {};
#pragma unroll
  for (int i = 0; i <= kGaps; ++i) ends[i] = knots[lesser(first + i, gaps)];
#pragma unroll
  for (int i = 0; i < kGaps; ++i) inverse_widths[i] = 1.f / (ends[i + 1] - ends[i]);
#pragma unroll 4
  for (int64_t item = part * kThreads + threadIdx.x; item < count; item += part_count * kThreads) {
    const float position = positions[item], pull = pulls[item];
#pragma unroll
    for (int i = 0; i < kGaps; ++i)
      if (position > ends[i] && position <= ends[i + 1])
        wholes[i] += pull, uppers[i] += pull * ((position - ends[i]) * inverse_widths[i]);
  }
#pragma unroll
  for (int i = 0; i < kGaps; ++i) {
    const float lower = block_sum(wholes[i] - uppers[i]), upper = block_sum(uppers[i]);
    if (threadIdx.x == 0 && first + i < gaps)
      parts[2 * part * gaps + first + i] = lower, parts[(2 * part + 1) * gaps + first + i] = upper;
  }
}

}  // namespace

AMNN_EXPORT int knot_gradient(const Device& device, const float* positions, const float* pulls, int64_t count,
                              const float* knots, int gaps, int part_count, float* parts) {
  return launch_early(device, sum_pulls, part_count * ceil_div(gaps, kGaps), kThreads, 0, positions, pulls, count,
                      knots, gaps, part_count, parts);
}

}  // namespace amnn
