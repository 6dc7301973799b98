// quantize.cu's work for the usual activation, which dense.cu does faster.
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kOctet = 8;
constexpr int kLongestDenseRow = 8192;  // that one warp takes

// Whether it is NHWC in whole octets, aligned, and small enough for positions of 32 bits.
bool is_dense(const Image& image, const Padding& padding);

// All four need one grid for the tensor and no blocks, and only `dequantize_dense` takes stand-ins for the indices.
// Of them, only `quantize_dense` rounds to a number format, and then without row scales.
int quantize_dense(const Device& device, const Image& x, const Coded& out);
// It also finds a scale for each image, which must have no padding.
int quantize_dense_rows(const Device& device, const Image& x, const Coded& out);
int dequantize_dense(const Device& device, const Dequantization& job);
// Leaves `parts` partial sums in the range's workspace.
int sum_dense_stretch(const Device& device, const Image& grad, const Coded& in, const StretchGradient& range,
                      int parts);

}  // namespace amnn
