// What makes the CUDA kernels a library: the passes, and the layout of the structs.
#include "../passes.h"
#include "../wide.h"
#include "attention.cuh"
#include "block_sums.cuh"
#include "limbs.cuh"
#include "pair_gradient.cuh"

#include "../binding.h"

namespace amnn {

// Takes the place of `multiply_quantized` where the sums have been made in limbs.
AMNN_EXPORT int finish_limbs(const Device& device, const Layer& layer, const Forward& call, const Limbs& limbs) {
  return join_limbs(device, limbs, epilogue_of(layer, call, coded(layer.x, call.saved).grids.data, nullptr));
}

}  // namespace amnn
