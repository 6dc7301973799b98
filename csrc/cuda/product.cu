// The launches of one table convolution, and the memory between them.
//
// direct:   direct_conv.cu does everything.
// slab:     slab_conv.cu, then finish.cu.
// factored: expand.cu, the Triton kernel of amnn/ops/tensor_cores.py, then finish.cu.
#include "product.cuh"

namespace amnn {
namespace {

struct Memory {
  char* own = nullptr;  // of the direct or the slab kernel
  uint32_t *x_features = nullptr, *w_features = nullptr;
  int *partials = nullptr, parts = 0;
  int64_t* index_sums = nullptr;

  Memory(const Device& device, const Product& product, Workspace& workspace) {
    const Geometry& shape = product.shape;
    if (product.kernel == kDirect) {
      own = workspace.take<char>(direct_conv_bytes(shape, product.per_kernel));
      return;
    }
    if (product.kernel == kSlab) {
      own = workspace.take<char>(slab_conv_bytes(device, shape, product.table.rows));
      parts = slab_conv_parts(device, shape, product.table.rows);
    } else {
      int run_words = 0;
      for (int words : product.factors.level_words) run_words += words;
      x_features = workspace.take<uint32_t>(shape.in_pixels() * shape.groups * run_words);
      w_features = workspace.take<uint32_t>(int64_t(shape.outputs) * shape.taps() * run_words);
      parts = product.cores.parts;
    }
    partials = workspace.take<int>(parts * shape.out_pixels() * shape.outputs);
    index_sums = workspace.take<int64_t>(shape.outputs + shape.out_pixels() * shape.groups);
  }
};

// Triton adds addresses of scratch memory to a kernel's arguments, one or two by version. This kernel uses none.
int launch_tensor_cores(const Device& device, TensorCores cores, Memory memory) {
  using DriverLaunch = int (*)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                               cudaStream_t, void**, void**);
  constexpr int kAddresses = 3, kScratchAddresses = 4;
  void* none = nullptr;
  void* arguments[kAddresses + kMaxCoreArguments + kScratchAddresses] = {&memory.x_features, &memory.w_features,
                                                                         &memory.partials};
  for (int i = 0; i < kMaxCoreArguments + kScratchAddresses; ++i)
    arguments[kAddresses + i] = i < cores.argument_count ? static_cast<void*>(&cores.arguments[i]) : &none;
  return reinterpret_cast<DriverLaunch>(cores.driver_launch)(cores.function, cores.blocks, cores.parts, 1,
                                                             cores.threads, 1, 1, cores.shared_bytes, device.stream,
                                                             arguments, nullptr);
}

}  // namespace

AMNN_EXPORT int64_t product_bytes(const Device& device, const Product& product) {
  Workspace workspace{};
  Memory(device, product, workspace);
  return workspace.bytes;
}

int multiply(const Device& device, const Product& product, const uint8_t* x, const uint8_t* w, const Table& table,
             const void* planes, const Epilogue& epilogue, char* bytes) {
  Workspace workspace{bytes};
  const Memory memory(device, product, workspace);
  const Geometry& shape = product.shape;
  if (product.kernel == kDirect) return direct_conv(device, shape, x, w, table, epilogue, memory.own);
  if (product.kernel == kSlab) {
    AMNN_TRY(slab_conv(device, shape, x, w, table, epilogue.x_grid, memory.own, memory.partials));
  } else {
    Factors factors = product.factors;
    factors.planes = static_cast<const uint32_t*>(planes);
    AMNN_TRY(expand(device, shape, x, w, table, epilogue.x_grid, factors, memory.x_features, memory.w_features));
    AMNN_TRY(launch_tensor_cores(device, product.cores, memory));
  }
  return finish(device, shape, x, w, table, epilogue, memory.partials, memory.parts, memory.index_sums);
}

}  // namespace amnn
