// Looks up the factors of a table of low rank, before and after a float convolution that has a channel for each.
//
// `factors` is float32 [index][factor], and `stack` has `rank` floats for each index. Memory bounds both kernels.
#include "launch.cuh"

namespace amnn {
namespace {

constexpr int kPack = 8;

__global__ void spread_packs(const uint8_t* indices, int64_t count, const float* factors, Divisor rank, Floats stack) {
  await_earlier_kernels();
  const int64_t first = item_index() * kPack, left = count * rank.value - first;
  if (left <= 0) return;
  int64_t item = first;
  int factor = int(rank.split(item));
  const float* own = factors + indices[item] * rank.value;
  float values[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    values[i] = __ldg(own + factor);
    if (++factor == rank.value && item + 1 < count) own = factors + indices[++item] * rank.value;
    if (factor == rank.value) factor = 0;
  }
  store_floats(stack.data, stack.dtype, first, 1, int(lesser<int64_t>(left, kPack)), values);
}

__global__ void weigh_items(const uint8_t* indices, int64_t count, const float* factors, int rank, Floats stack,
                            Floats out) {
  await_earlier_kernels();
  const int64_t item = item_index();
  if (item >= count) return;
  float sum[1] = {};
  for (int first = 0; first < rank; first += kPack) {
    float values[kPack], weights[kPack];
    load_floats(stack.data, stack.dtype, item * rank + first, 1, rank - first, values);
    load(factors + indices[item] * rank + first, 1, rank - first, weights);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum[0] = __fmaf_rn(values[i], weights[i], sum[0]);
  }
  store_floats(out.data, out.dtype, item, 1, 1, sum);
}

}  // namespace

// Writes each index's factors into the stack.
AMNN_EXPORT int spread_factors(const Device& device, const uint8_t* indices, int64_t count, const float* factors,
                               int rank, const Floats& stack) {
  return launch_items(device, spread_packs, ceil_div<int64_t>(count * rank, kPack), indices, count, factors,
                      Divisor(rank), stack);
}

// Writes the dot product of each index's factors with its floats in the stack.
AMNN_EXPORT int weigh_by_factors(const Device& device, const uint8_t* indices, int64_t count, const float* factors,
                                 int rank, const Floats& stack, const Floats& out) {
  return launch_items(device, weigh_items, count, indices, count, factors, rank, stack, out);
}

}  // namespace amnn
