// The parts of a table convolution on the GPU, which product.cu puts in order.
#pragma once
#include "launch.cuh"

namespace amnn {

// All that a convolution looks up. `planes` are the table's factors, if it has any of its own.
struct Lookups {
  const uint8_t *x, *w;
  Table table;
  const Grid* x_grid;
  const int8_t* planes;
};

// What `finish` makes a layer's output from.
struct PartialSums {
  int* sums;         // of entries, [part][pixel][output]
  int64_t* windows;  // of the activations' indices less their zero, [window part][pixel][group]
  int64_t* weights;  // of each output's indices
  int parts, window_parts;
};

// At most kNarrowDepth taps may share a weight grid.
int direct_conv(const Device& device, const Geometry& shape, const Lookups& in, const Epilogue& epilogue, char* memory);
int64_t direct_conv_bytes(const Geometry& shape, bool per_kernel);

int slab_conv(const Device& device, const Geometry& shape, const Lookups& in, const Epilogue& epilogue, char* memory);
int64_t slab_conv_bytes(const Device& device, const Geometry& shape, int rows);

// The slab kernel for per-kernel scales. With several groups, each has a multiple of four outputs.
int kernel_scales_conv(const Device& device, const Geometry& shape, const Lookups& in, const Epilogue& epilogue,
                       char* memory);
int64_t kernel_scales_conv_bytes(const Geometry& shape);

int factored_conv(const Device& device, const Product& product, const Lookups& in, const Epilogue& epilogue,
                  char* memory);
int64_t factored_conv_bytes(const Device& device, const Product& product);

// Fills in `windows`, as one part, and `weights`.
int sum_indices(const Device& device, const Geometry& shape, const Lookups& in, const PartialSums& out);
int finish(const Device& device, const Geometry& shape, const Table& table, const Epilogue& epilogue,
           const PartialSums& partial);

constexpr int kRunBytes = 16;

// This lane's share of the sum of `count` bytes.
__device__ __forceinline__ int64_t sum_bytes(const uint8_t* bytes, int64_t count, int lane, int lanes) {
  int64_t sum = 0;
  if ((reinterpret_cast<uintptr_t>(bytes) | count) % kRunBytes == 0) {
    constexpr unsigned kOnes = 0x01010101u;
#pragma unroll 3
    for (int64_t i = lane; i < count / kRunBytes; i += lanes) {
      const uint4 run = reinterpret_cast<const uint4*>(bytes)[i];
      sum += __dp4a(run.x, kOnes, __dp4a(run.y, kOnes, __dp4a(run.z, kOnes, __dp4a(run.w, kOnes, 0u))));
    }
  } else {
#pragma unroll 3
    for (int64_t i = lane; i < count; i += lanes) sum += bytes[i];
  }
  return sum;
}

inline int weight_sum_blocks(const Geometry& shape) { return ceil_div(shape.outputs, kThreads / kWarp); }

// The work of one of those blocks. A warp takes an output.
__device__ __forceinline__ void sum_weights(const Geometry& shape, const uint8_t* w, int block, int64_t* sums) {
  const int output = block * (kThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (output >= shape.outputs) return;
  const int64_t sum = warp_sum(sum_bytes(w + output * shape.depth(), shape.depth(), lane, kWarp));
  if (lane == 0) sums[output] = sum;
}

}  // namespace amnn
