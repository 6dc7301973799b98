// Hands a table convolution to the kernel that amnn/kernels/choice.py has chosen.
#include "product.cuh"

namespace amnn {

AMNN_EXPORT int64_t product_bytes(const Device& device, const Product& product) {
  if (product.kernel == kDirect) return direct_conv_bytes(product.shape, product.per_kernel);
  if (product.per_kernel) return kernel_scales_conv_bytes(product.shape);
  if (product.kernel == kSlab) return slab_conv_bytes(device, product.shape, product.table.rows);
  return factored_conv_bytes(device, product);
}

int multiply(const Device& device, const Product& product, const uint8_t* x, const uint8_t* w, const Table& table,
             const void* planes, const Epilogue& epilogue, char* memory) {
  const Lookups in{x, w, table, epilogue.x_grid, static_cast<const int8_t*>(planes)};
  if (product.kernel == kDirect) return direct_conv(device, product.shape, in, epilogue, memory);
  if (product.per_kernel) return kernel_scales_conv(device, product.shape, in, epilogue, memory);
  if (product.kernel == kSlab) return slab_conv(device, product.shape, in, epilogue, memory);
  return factored_conv(device, product, in, epilogue, memory);
}

}  // namespace amnn
