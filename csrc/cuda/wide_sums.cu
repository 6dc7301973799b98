// The sums of wide.h, with a thread for each. Neighbouring threads have neighbouring outputs, so they read the same
// activation and the same row of the table. The cache's rate of lookups bounds the speed.
#include "../wide.h"
#include "launch.cuh"

namespace amnn {
namespace {

template <typename Part>
__global__ void each_sum(WideProduct product) {
  await_earlier_kernels();
  const int64_t item = item_index();
  const int outputs = product.shape.outputs;
  if (item < product.shape.out_pixels() * outputs) wide_sum<Part>(product, item / outputs, int(item % outputs));
}

}  // namespace

int wide_sums(const Device& device, const WideProduct& product) {
  const int64_t items = product.shape.out_pixels() * product.shape.outputs;
  if (product.dtype == kInt32) return launch_items(device, each_sum<int32_t>, items, product);
  if (product.dtype == kInt64) return launch_items(device, each_sum<int64_t>, items, product);
  return launch_items(device, each_sum<float>, items, product);
}

}  // namespace amnn
