// What makes the norms and the padding a library: the layout of their structs.
#include "channel_walk.cuh"

#include "../../binding.h"
