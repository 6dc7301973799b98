// Copies activation indices into the runs of runs.cuh. A lane gathers one run's bytes, and those loads bound the speed.
#include "runs.cuh"

namespace amnn {
namespace {

// A warp takes one run, and `slices` times 32 of its taps and channels.
__global__ void unfold_indices(Geometry shape, const uint8_t* indices, int rows, int slices, Divisor run_warps,
                               uint4* out, Cleared cleared) {
  await_earlier_kernels();
  for (int64_t i = item_index(); i < cleared.count; i += int64_t(gridDim.x) * kThreads) cleared.words[i] = 0;
  int64_t run = item_index() / kWarp;
  const int64_t first = run_warps.split(run) * slices * kWarp, count = int64_t(shape.taps()) * shape.channels;
  if (run * kRun >= shape.out_pixels()) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t own = shape.corner(lesser(run * kRun + lane % kRun, shape.out_pixels() - 1)) * shape.channels;
  int64_t corners[kRun];
#pragma unroll
  for (int p = 0; p < kRun; ++p) corners[p] = __shfl_sync(kAllLanes, own, p);
  const unsigned mask = (rows - 1) * 0x01010101u;
  for (int64_t k = first + lane; k < lesser<int64_t>(count, first + slices * kWarp); k += kWarp) {
    const int tap = int(k / shape.channels);
    const uint8_t* x = indices + (shape.tap_offset(tap) - tap) * shape.channels + k;
    unsigned words[kRun / 4] = {};
#pragma unroll
    for (int p = 0; p < kRun; ++p) words[p / 4] |= unsigned(__ldg(x + corners[p])) << (p % 4 * 8);
    const auto word = [&](int i) { return words[i] & mask; };
    out[run * count + k] = make_uint4(word(0), word(1), word(2), word(3));
  }
}

}  // namespace

int unfold_runs(const Device& device, const Geometry& shape, const uint8_t* x, int rows, uint4* out, Cleared cleared) {
  constexpr int kMostSlices = 8, kWarpsPerMultiprocessor = 32;
  const int64_t runs = ceil_div<int64_t>(shape.out_pixels(), kRun);
  const int64_t run_slices = ceil_div<int64_t>(int64_t(shape.taps()) * shape.channels, kWarp);
  const int64_t even_share = ceil_div<int64_t>(runs * run_slices, kWarpsPerMultiprocessor * device.multiprocessors);
  const int slices = int(lesser<int64_t>(kMostSlices, even_share));
  const int64_t run_warps = ceil_div<int64_t>(run_slices, slices);
  return launch_items(device, unfold_indices, runs * run_warps * kWarp, shape, x, rows, slices, Divisor(run_warps), out,
                      cleared);
}

}  // namespace amnn
