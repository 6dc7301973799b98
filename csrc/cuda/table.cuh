// The stored table of numerics.h, in global and in shared memory.
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kTableBytes = kTableEntries * sizeof(uint16_t);

// Copies the lines in use; the caller synchronizes.
__device__ __forceinline__ void copy_table(const uint16_t* stored, int lines, uint16_t* shared) {
#pragma unroll 8
  for (int i = threadIdx.x; i < lines * kTableSide / 8; i += blockDim.x)
    reinterpret_cast<uint4*>(shared)[i] = reinterpret_cast<const uint4*>(stored)[i];
}

}  // namespace amnn
