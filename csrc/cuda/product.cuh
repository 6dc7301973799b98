// The parts of a table convolution on the GPU, which product.cu puts in order.
#pragma once
#include "launch.cuh"

namespace amnn {

// At most kNarrowDepth taps may share a weight grid.
int direct_conv(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w, const Table& table,
                const Epilogue& epilogue, char* memory);
int64_t direct_conv_bytes(const Geometry& shape, bool per_kernel);

// `partials` are int32 sums [part][pixel][output].
int slab_conv(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w, const Table& table,
              const Grid* x_grid, char* memory, int* partials);
int64_t slab_conv_bytes(const Device& device, const Geometry& shape, int rows);
int slab_conv_parts(const Device& device, const Geometry& shape, int rows);

int expand(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w, const Table& table,
           const Grid* x_grid, const Factors& factors, uint32_t* x_features, uint32_t* w_features);

// `index_sums` is workspace for outputs + pixels * groups values.
int finish(const Device& device, const Geometry& shape, const uint8_t* x, const uint8_t* w, const Table& table,
           const Epilogue& epilogue, const int* partials, int parts, int64_t* index_sums);

}  // namespace amnn
