// What the two files of the factored product share. expand.cu prepares its operands, and factored_conv.cu multiplies.
//
// Planes are looked up in packs of up to four of one level. The depth, [tap][channel], is cut into steps and these into
// equal parts. The weights' features lie in the order of their use, as stages of tensor_cores.cuh:
// [group][tile of outputs][part][level][step][pack][2 halves of the step][tile].
#pragma once
#include "lookups.cuh"
#include "product.cuh"

namespace amnn {

constexpr int kMaxPacks = 48 / kPackPlanes + kLevels - 1;  // amnn/kernels/factorization.py allows 48 planes

// Columns are in an order that gives each thread four neighbouring outputs.
AMNN_INLINE int output_of_column(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

struct FactoredPlan {
  int widths[kLevels], packs;
  int columns, output_tiles;  // outputs in a tile, and tiles in a group
  int parts, part_steps;
  int tile_rows;             // the pixels of a tile
  int pixel_tiles, repeats;  // a block takes `repeats` tiles of pixels, one after the other
  int replicas, slot_bits;   // copies of the activations' planes in shared memory, and the ring's size
  bool unfolds;              // whether a tap's channels are no whole units, so that windows are copied out first

  AMNN_INLINE int steps() const { return parts * part_steps; }
  AMNN_INLINE int part_stages() const { return 2 * part_steps * packs; }
};

struct FactoredMemory {
  uint32_t* x_planes;  // [pack][index]
  char* w_features;
  uint8_t* unfolded;  // [pixel][group][steps * kStepDepth]
};

// It also sums each output's weight indices, if `weight_sums` is not null.
int expand(const Device& device, const Geometry& shape, const FactoredPlan& plan, const Lookups& in,
           const FactoredMemory& memory, int64_t* weight_sums);

}  // namespace amnn
