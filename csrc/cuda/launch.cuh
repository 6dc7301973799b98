// Launching, and loads and stores of every float type. Exported functions return 0 or a CUDA error code.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <set>
#include <type_traits>

#include "../kernels.h"

namespace amnn {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr int kThreads = 256;                  // of every kernel that memory bounds
constexpr int kUnaskedSharedBytes = 32 << 10;  // of the 48 KB that need no request; the rest is for static arrays

// How a kernel starts. kEarly: from Hopper on, it is set up while the kernel before it in the stream still
// runs. kTogether: all its blocks run at once, so they may wait for each other.
enum Start { kInOrder, kEarly, kTogether };
constexpr int kFirstEarlyArchitecture = 900;

// Every thread of a kernel that starts early calls this before it touches global memory.
__device__ __forceinline__ void await_earlier_kernels() {
  if constexpr (__CUDA_ARCH_LIST__ >= kFirstEarlyArchitecture)
    asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
}

// The caller has made the device current, but a thread that has not used it yet has no context.
inline int use_device(const Device& device) {
  thread_local int used = -1;
  if (used != device.index) AMNN_TRY(cudaSetDevice(device.index));
  used = device.index;
  return 0;
}

// Lets a kernel have all the shared memory there is. Asking takes as long as a launch, so each thread asks once.
inline int allow_shared_bytes(const Device& device, const void* kernel) {
  thread_local std::set<std::pair<int, const void*>> allowed;
  if (allowed.count({device.index, kernel})) return 0;
  cudaFuncAttributes own;
  AMNN_TRY(cudaFuncGetAttributes(&own, kernel));
  AMNN_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                device.shared_bytes - int(own.sharedSizeBytes)));
  allowed.insert({device.index, kernel});
  return 0;
}

template <typename... Parameters, typename... Arguments>
int launch_as(Start start, const Device& device, void (*kernel)(Parameters...), int64_t blocks, int threads,
              int shared_bytes, Arguments... arguments) {
  if (blocks == 0) return 0;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  AMNN_TRY(use_device(device));
  if (shared_bytes > kUnaskedSharedBytes) AMNN_TRY(allow_shared_bytes(device, reinterpret_cast<const void*>(kernel)));
  cudaLaunchAttribute attribute{start == kEarly ? cudaLaunchAttributeProgrammaticStreamSerialization
                                                : cudaLaunchAttributeCooperative};
  (start == kEarly ? attribute.val.programmaticStreamSerializationAllowed : attribute.val.cooperative) = 1;
  const unsigned attributes = start == kTogether || (start == kEarly && __CUDA_ARCH_LIST__ >= kFirstEarlyArchitecture);
  const cudaLaunchConfig_t config{unsigned(blocks), unsigned(threads), size_t(shared_bytes),
                                  device.stream,    &attribute,        attributes};
  cudaLaunchKernelEx(&config, kernel, arguments...);
  return cudaGetLastError();
}

template <typename... Arguments>
int launch(const Device& device, Arguments... arguments) {
  return launch_as(kInOrder, device, arguments...);
}

template <typename... Arguments>
int launch_early(const Device& device, Arguments... arguments) {
  return launch_as(kEarly, device, arguments...);
}

// One thread per item. The kernel starts early.
template <typename Kernel, typename... Arguments>
int launch_items(const Device& device, Kernel kernel, int64_t items, Arguments... arguments) {
  return launch_early(device, kernel, ceil_div<int64_t>(items, kThreads), kThreads, 0, arguments...);
}

__device__ __forceinline__ int64_t item_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

template <typename T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// Starts to bring a line of global memory into the cache.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Divides by a number that the host knows, with a multiplication wherever the operands are below 2^31.
struct Divisor {
  int64_t value;
  unsigned magic = 0, shift = 0;

  Divisor(int64_t divisor = 1) : value(divisor) {
    while ((int64_t(1) << shift) < value) ++shift;
    if (shift < 32 && value > 0) magic = unsigned((((uint64_t(1) << shift) - value) << 32) / value + 1);
  }

  __device__ __forceinline__ int64_t quotient(int64_t n) const {
    if ((n | value) >> 31) return n / value;
    return narrow_quotient(unsigned(n));
  }
  // Returns the remainder and leaves the quotient in `n`.
  __device__ __forceinline__ int64_t split(int64_t& n) const {
    const int64_t whole = n;
    n = quotient(whole);
    return whole - n * value;
  }

  // These two are for operands that are known to be below 2^31.
  __device__ __forceinline__ unsigned narrow_quotient(unsigned n) const { return (__umulhi(n, magic) + n) >> shift; }
  __device__ __forceinline__ unsigned narrow_split(unsigned& n) const {
    const unsigned whole = n;
    n = narrow_quotient(whole);
    return whole - n * unsigned(value);
  }
};

// Spreads (pixel, slice of channels) pairs over threads so that both an NHWC and an NCHW tensor are
// touched in whole sectors: `inner` neighbouring slices, then pixels, then the remaining slices.
struct PixelSlices {
  int64_t pixels;
  int slices;
  Divisor inner, middle;

  PixelSlices(int64_t pixel_count, int channels, int slice_channels, bool channels_last)
      : pixels(pixel_count),
        slices(ceil_div(channels, slice_channels)),
        inner(channels_last ? slices : lesser(slices, slice_channels / 2)),
        middle(pixels) {}
  int64_t items() const { return pixels * ceil_div<int64_t>(slices, inner.value) * inner.value; }

  __device__ __forceinline__ bool locate(int64_t& pixel, int& slice, int64_t item = item_index()) const {
    slice = int(inner.split(item));
    pixel = middle.split(item);
    slice += int(item) * int(inner.value);
    return slice < slices;
  }
};

template <typename T, int N>
struct alignas(lesser<int>(sizeof(T) * N, 16)) Pack {
  T at[N];
};

// Calls body with a null pointer to the float type that `dtype` names.
template <typename Body>
__device__ __forceinline__ void with_float_type(int dtype, Body body) {
  if (dtype == kFloat32)
    body(static_cast<float*>(nullptr));
  else if (dtype == kFloat16)
    body(static_cast<__half*>(nullptr));
  else
    body(static_cast<__nv_bfloat16*>(nullptr));
}

template <typename T, int N>
__device__ __forceinline__ bool is_whole_pack(const T* data, int64_t stride, int count) {
  return stride == 1 && count >= N && reinterpret_cast<uintptr_t>(data) % alignof(Pack<T, N>) == 0;
}

// The first `count` of N values that lie `stride` apart, as one access where possible. The rest read as 0.
template <typename T, typename Value, int N>
__device__ __forceinline__ void load(const T* data, int64_t stride, int count, Value (&values)[N]) {
  if (is_whole_pack<T, N>(data, stride, count)) {
    const Pack<T, N> pack = *reinterpret_cast<const Pack<T, N>*>(data);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = Value(pack.at[i]);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = i < count ? Value(data[i * stride]) : Value(0);
  }
}

template <typename T, typename Value, int N>
__device__ __forceinline__ void store(T* data, int64_t stride, int count, const Value (&values)[N]) {
  Pack<T, N> pack;
#pragma unroll
  for (int i = 0; i < N; ++i) pack.at[i] = T(values[i]);
  if (is_whole_pack<T, N>(data, stride, count)) {
    *reinterpret_cast<Pack<T, N>*>(data) = pack;
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      if (i < count) data[i * stride] = pack.at[i];
  }
}

template <int N>
__device__ __forceinline__ void load_floats(const void* data, int dtype, int64_t at, int64_t stride, int count,
                                            float (&values)[N]) {
  with_float_type(dtype, [&](auto* type) {
    load(static_cast<decltype(type)>(const_cast<void*>(data)) + at, stride, count, values);
  });
}

template <int N>
__device__ __forceinline__ void store_floats(void* data, int dtype, int64_t at, int64_t stride, int count,
                                             const float (&values)[N]) {
  with_float_type(dtype, [&](auto* type) { store(static_cast<decltype(type)>(data) + at, stride, count, values); });
}

// Of a matrix of 4 x 4 bytes, whose rows are words.
__device__ __forceinline__ void transpose_bytes(uint32_t (&words)[4]) {
  const uint32_t low[2] = {__byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140)};
  const uint32_t high[2] = {__byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
  words[0] = __byte_perm(low[0], low[1], 0x5410), words[1] = __byte_perm(low[0], low[1], 0x7632);
  words[2] = __byte_perm(high[0], high[1], 0x5410), words[3] = __byte_perm(high[0], high[1], 0x7632);
}

// Returns a value that all lanes hold. The compiler then keeps it in a register that they share.
__device__ __forceinline__ unsigned uniform(unsigned value) { return __shfl_sync(kAllLanes, value, 0); }

template <typename T>
__device__ __forceinline__ T* uniform(T* address) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<unsigned long long>(address), 0));
}

// Reduces over aligned groups of `lanes` lanes, a power of two. Every lane gets the result.
template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine, int lanes = kWarp) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

template <typename T>
__device__ __forceinline__ T warp_sum(T value, int lanes = kWarp) {
  return warp_reduce(value, [](T a, T b) { return a + b; }, lanes);
}

// The sum over a whole warp, which from Ampere on is one instruction.
__device__ __forceinline__ int warp_total(int value) {
#if __CUDA_ARCH_LIST__ >= 800
  return __reduce_add_sync(kAllLanes, value);
#else
  return warp_sum(value);
#endif
}

// Reduces over a block of whole warps, in a fixed order. Only the first thread gets the result.
template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  __shared__ T parts[kWarp];
  value = warp_reduce(value, combine);
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = value;
  __syncthreads();
  for (int i = 1; threadIdx.x == 0 && i < int(blockDim.x) / kWarp; ++i) value = combine(value, parts[i]);
  __syncthreads();
  return value;
}

template <typename T>
__device__ __forceinline__ T block_sum(T value) {
  return block_reduce(value, [](T a, T b) { return a + b; });
}

// The extremes of the values from `begin` to `end`, which `threads` threads share. Each warp gets those of its part.
__device__ __forceinline__ Extremes warp_extremes(const void* data, int dtype, int64_t begin, int64_t end, int thread,
                                                  int threads) {
  Extremes e;
  with_float_type(dtype, [&](auto* type) {
    using T = std::remove_pointer_t<decltype(type)>;
    constexpr int kPack = 16 / sizeof(T);
    const T* values = static_cast<const T*>(data) + begin;
    const int64_t count = end - begin, packs = reinterpret_cast<uintptr_t>(values) % 16 ? 0 : count / kPack;
#pragma unroll 4
    for (int64_t at = thread; at < packs; at += threads) {
      const Pack<T, kPack> pack = reinterpret_cast<const Pack<T, kPack>*>(values)[at];
#pragma unroll
      for (int i = 0; i < kPack; ++i) e.add(float(pack.at[i]));
    }
#pragma unroll 4
    for (int64_t at = packs * kPack + thread; at < count; at += threads) e.add(float(values[at]));
  });
  e.low = warp_reduce(e.low, [](float a, float b) { return fminf(a, b); });
  e.high = warp_reduce(e.high, [](float a, float b) { return fmaxf(a, b); });
  e.poison = warp_sum(e.poison);
  return e;
}

// The same for a whole block, in its first thread.
__device__ __forceinline__ Extremes block_extremes(const void* data, int dtype, int64_t begin, int64_t end) {
  Extremes e = warp_extremes(data, dtype, begin, end, threadIdx.x, blockDim.x);
  __shared__ float parts[3][kWarp];
  const int warp = threadIdx.x / kWarp;
  if (threadIdx.x % kWarp == 0) parts[0][warp] = e.low, parts[1][warp] = e.high, parts[2][warp] = e.poison;
  __syncthreads();
  for (int i = 1; threadIdx.x == 0 && i < int(blockDim.x) / kWarp; ++i)
    e.low = fminf(e.low, parts[0][i]), e.high = fmaxf(e.high, parts[1][i]), e.poison += parts[2][i];
  return e;
}

}  // namespace amnn
