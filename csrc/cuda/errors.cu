// Whether the library can run at all, and text for the error codes that the other files return.
#include "launch.cuh"

namespace amnn {

__global__ void empty_kernel() {}

// Fails if the driver is older than this library's runtime, or if the library has no code for the card.
AMNN_EXPORT int probe(const Device& device) {
  AMNN_TRY(use_device(device));
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, empty_kernel);
}

}  // namespace amnn

AMNN_EXPORT const char* error_text(int error) { return cudaGetErrorString(cudaError_t(error)); }
