// What the two ways to a table's gradient share. table_gradient.cu takes any table, and plane_gradient.cu is faster.
#pragma once
#include "launch.cuh"

namespace amnn {

constexpr int kRun = 16;  // pixels whose indices at one tap are loaded together

struct GradientOperands {
  const uint8_t *x, *w;
  const void* grad;  // NHWC
  int dtype;
  Grids w_grids;
};

// `out` is [run][tap][channel]. Runs past the last pixel repeat it.
int unfold_runs(const Device& device, const Geometry& shape, const uint8_t* x, int rows, int64_t runs, uint4* out);

bool has_few_planes(const Geometry& shape, const Table& table);

// Each output has one weight grid at most.
int plane_gradient(const Device& device, const Geometry& shape, const GradientOperands& in, const Table& table,
                   const Grid* x_grid, bool coarse, char* memory, float* out);
int64_t plane_gradient_bytes(const Device& device, const Geometry& shape, const Table& table, bool coarse);

}  // namespace amnn
