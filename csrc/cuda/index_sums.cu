// Adds float16 values up by activation index and counts them, for amnn/functional/narrow_weights.py.
//
// Every float16 is a multiple of 2^-24, so two integer limbs hold it exactly, and the order does not matter. A block
// bins a stretch of the values in shared memory, as [upper limb, lower limb or count][index][lane]. Memory bounds the
// speed.
#include "launch.cuh"

namespace amnn {
namespace {

constexpr int kBlock = 1024, kTotals = 3;
constexpr int kThreadValues = 64;  // so that a bin gets at most 2^11 limbs of 20 bits
constexpr int kBins = kTableSide * kWarp;
constexpr float kUpperUnits = 1 << 4, kLowerUnits = 1 << 20;  // in 1, and in an upper unit

__global__ void __launch_bounds__(kBlock)
    bin_values(const uint8_t* indices, const __half* values, int64_t count, int columns, unsigned long long* totals) {
  int* bins = dynamic_shared<int>();
  for (int i = threadIdx.x; i < kTotals * kBins; i += kBlock) bins[i] = 0;
  await_earlier_kernels();
  __syncthreads();
  constexpr int kAtOnce = 16;
  const int lane = threadIdx.x % kWarp, column_bits = __ffs(columns) - 1;
  const int64_t start = int64_t(blockIdx.x) * kThreadValues * kBlock;
  const int own_count = int(lesser<int64_t>(count - start, kThreadValues * kBlock));
  indices += start >> column_bits;
  values += start;
  for (int first = threadIdx.x; first < own_count; first += kAtOnce * kBlock) {
    int rows[kAtOnce];
    __half own[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int at = lesser(first + i * kBlock, own_count - 1);
      rows[i] = indices[at >> column_bits];
      own[i] = values[at];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float value = first + i * kBlock < own_count ? float(own[i]) * kUpperUnits : 0.f, upper = truncf(value);
      atomicAdd(bins + rows[i] * kWarp + lane, int(upper));
      atomicAdd(bins + kBins + rows[i] * kWarp + lane, int((value - upper) * kLowerUnits));
      if (first + i * kBlock < own_count) atomicAdd(bins + 2 * kBins + rows[i] * kWarp + lane, 1);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kTotals * kBins; i += kBlock) {
    int64_t sum = bins[i];
    for (int distance = columns; distance < kWarp; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (lane < columns && sum) atomicAdd(totals + i / kWarp * columns + lane, static_cast<unsigned long long>(sum));
  }
}

}  // namespace

// `values` is [index][column], and `totals` is [3][256][column]. The columns are a power of two.
AMNN_EXPORT int sum_by_index(const Device& device, const uint8_t* indices, const __half* values, int64_t count,
                             int columns, unsigned long long* totals) {
  return launch_early(device, bin_values, ceil_div<int64_t>(count, kThreadValues * kBlock), kBlock,
                      kTotals * kBins * sizeof(int), indices, values, count, columns, totals);
}

}  // namespace amnn
