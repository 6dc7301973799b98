// What makes the CUDA kernels a library: the passes, and the layout of the structs.
#include "../passes.h"
#include "../wide.h"
#include "pair_gradient.cuh"

#include "../binding.h"
