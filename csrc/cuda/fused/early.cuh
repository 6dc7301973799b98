// Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it in the stream still runs.
#pragma once
#include "../launch.cuh"

namespace amnn {

constexpr int kFirstEarlyArchitecture = 900;

// Every thread of a kernel that `launch_early` starts calls this before it touches global memory.
__device__ __forceinline__ void await_earlier_kernels() {
  if constexpr (__CUDA_ARCH_LIST__ >= kFirstEarlyArchitecture)
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
}

template <typename... Parameters, typename... Arguments>
int launch_early(const Device& device, void (*kernel)(Parameters...), int64_t blocks, int threads,
                 Arguments... arguments) {
  if (blocks == 0) return 0;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  AMNN_TRY(cudaSetDevice(device.index));
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = __CUDA_ARCH_LIST__ >= kFirstEarlyArchitecture;
  const cudaLaunchConfig_t config{unsigned(blocks), unsigned(threads), 0, device.stream, &early, attributes};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace amnn
