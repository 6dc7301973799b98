// quantize.cu's work for the usual activation, which dense.cu does faster.
#pragma once
#include "octets.cuh"

namespace amnn {

constexpr int kLongestDenseRow = 8192;  // that one warp takes

// Both need one grid for the tensor and no blocks. Only the first rounds to a number format, and then without row
// scales.
int quantize_dense(const Device& device, const Image& x, const Coded& out);
// It also finds a scale for each image, which must have no padding.
int quantize_dense_rows(const Device& device, const Image& x, const Coded& out);

}  // namespace amnn
