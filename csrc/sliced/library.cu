// What makes a generated kernel a library for the GPU. The build writes circuit.h.
#include "words.h"

#include "circuit.h"

#include "kernel.h"
