// Text for the error codes that the other files return.
#include "launch.cuh"

AMNN_EXPORT const char* error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
