// What makes the CPU kernels a library: the passes, and the layout of the structs.
#include "../passes.h"
#include "../wide.h"

#include "../binding.h"
