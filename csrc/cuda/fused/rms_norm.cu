// RMSNorm over the rows of a dense matrix: y = act(x * weight / sqrt(mean(x^2) + epsilon)), with a float32 weight.
//
// A power of two of lanes shares a row. Each keeps its first packs in registers, so rows of up to 32 KB are read
// once; the rest of a longer row is read twice. Memory bounds the speed.
#include "packs.cuh"

namespace amnn {
namespace {

constexpr int kMaxLanes = 1024, kMaxBackwardLanes = 512;
constexpr int kKept = 2, kKeptValues = 16;  // packs of a lane in the forward pass, and values in the backward pass

AMNN_INLINE constexpr int backward_packs(int values) { return values == 1 ? 4 : kKeptValues / values; }

struct Plan {
  int64_t packs, blocks;
  int lanes, threads;

  Plan(const Device& device, const Rows& rows, bool backward) {
    const int values = pack_values(rows.dtype, rows.packed);
    packs = rows.width / values;
    lanes = power_of_two_above(ceil_div<int64_t>(packs, backward ? backward_packs(values) : kKept),
                               backward ? kMaxBackwardLanes : kMaxLanes);
    lanes = greater(lanes, power_of_two_above(packs, 4));
    threads = greater(lanes, kThreads), blocks = ceil_div<int64_t>(rows.count, threads / lanes);
    if (backward) blocks = lesser<int64_t>(blocks, device.multiprocessors * kMaxBackwardLanes / threads);
  }
};

// `turn` alternates, so that one barrier per sum is enough.
__device__ __forceinline__ float row_sum(float value, int lanes, int turn) {
  __shared__ float warps[2][kMaxLanes / kWarp];
  value = warp_sum(value, lesser(lanes, kWarp));
  if (lanes <= kWarp) return value;
  if (threadIdx.x % kWarp == 0) warps[turn][threadIdx.x / kWarp] = value;
  __syncthreads();
  const int count = lanes / kWarp;
  return warp_sum(warps[turn][(threadIdx.x & ~(lanes - 1)) / kWarp + (threadIdx.x & (count - 1))], count);
}

template <int N>
__device__ __forceinline__ Pack<float, N> weights_at(const float* weight, int64_t pack) {
  Pack<float, N> ones;
#pragma unroll
  for (int i = 0; i < N; ++i) ones.at[i] = 1.f;
  return weight ? reinterpret_cast<const Pack<float, N>*>(weight)[pack] : ones;
}

template <typename P, typename Act>
__global__ void __launch_bounds__(kMaxLanes) normalize_rows(Act activation, Rows rows, Plan plan, const Fetched<P>* x,
                                                            const float* weight, P* out, float* inverses) {
  const int lane = threadIdx.x & (plan.lanes - 1);
  const int64_t row = item_index() >> (__ffs(plan.lanes) - 1), packs = row < rows.count ? plan.packs : 0;
  x += row * plan.packs, out += row * plan.packs;
  Fetched<P> kept[kKept];
  float squares = 0.f;
  const auto add = [&](const Fetched<P>& pack) {
#pragma unroll
    for (int i = 0; i < kValues<P>; ++i) squares = __fmaf_rn(pack[i], pack[i], squares);
  };
#pragma unroll
  for (int k = 0; k < kKept; ++k)
    if (lane + k * plan.lanes < packs) kept[k] = x[lane + k * plan.lanes];
#pragma unroll
  for (int k = 0; k < kKept; ++k)
    if (lane + k * plan.lanes < packs) add(kept[k]);
  for (int64_t at = lane + kKept * plan.lanes; at < packs; at += plan.lanes) add(x[at]);

  const float inverse = rsqrtf(row_sum(squares, plan.lanes, 0) / float(rows.width) + rows.epsilon);
  if (lane == 0 && packs) inverses[row] = inverse;
  const auto write = [&](int64_t at, Fetched<P> pack) {
    P result;
    const auto weights = weights_at<kValues<P>>(weight, at);
#pragma unroll
    for (int i = 0; i < kValues<P>; ++i) result.at[i] = activation(pack[i] * inverse * weights.at[i]);
    out[at] = result;
  };
#pragma unroll
  for (int k = 0; k < kKept; ++k)
    if (lane + k * plan.lanes < packs) write(lane + k * plan.lanes, kept[k]);
  for (int64_t at = lane + kKept * plan.lanes; at < packs; at += plan.lanes) write(at, x[at]);
}

// The lanes of a row go on to further rows, and add up the weight's gradient in their own line of `weight_grads`.
template <typename P, typename Act>
__global__ void __launch_bounds__(kMaxBackwardLanes)
    row_gradients(Act activation, Rows rows, Plan plan, const Fetched<P>* x, const Fetched<P>* grad,
                  const float* weight, const float* inverses, P* grad_x, float* weight_grads) {
  constexpr int kCount = kValues<P>, kOwn = backward_packs(kCount);
  using Wide = Pack<float, kCount>;
  const int lane = threadIdx.x & (plan.lanes - 1), bits = __ffs(plan.lanes) - 1;
  const int64_t line = item_index() >> bits, lines = int64_t(gridDim.x) * blockDim.x >> bits,
                rest = lane + kOwn * plan.lanes;
  Wide* sums = reinterpret_cast<Wide*>(weight_grads) + line * plan.packs;
  Wide own[kOwn] = {};
  for (int64_t at = rest; weight_grads && at < plan.packs; at += plan.lanes) sums[at] = Wide{};

  Fetched<P> next[kOwn][2];
  float next_inverse = 0.f;
  const auto fetch = [&](int64_t row) {
    if (row >= rows.count) return;
    next_inverse = inverses[row];
#pragma unroll
    for (int k = 0; k < kOwn; ++k)
      if (const int at = lane + k * plan.lanes; at < plan.packs)
        next[k][0] = x[row * plan.packs + at], next[k][1] = grad[row * plan.packs + at];
  };
  fetch(line);
  int turn = 0;
  for (int64_t row = line; row - line < rows.count; row += lines, turn ^= 1) {
    const int64_t packs = row < rows.count ? plan.packs : 0, base = row * plan.packs;
    const float inverse = next_inverse;
    Fetched<P> kept[kOwn][2];
#pragma unroll
    for (int k = 0; k < kOwn; ++k) kept[k][0] = next[k][0], kept[k][1] = next[k][1];
    fetch(row + lines);
    // Calls use(i, normalized value, gradient of z, weight).
    const auto each = [&](int64_t at, const Fetched<P>& values, const Fetched<P>& grads, auto use) {
      const Wide weights = weights_at<kCount>(weight, at);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float unit = values[i] * inverse;
        use(i, unit, activation.before(unit * weights.at[i], grads[i]), weights.at[i]);
      }
    };
    float overlap = 0.f;
    const auto add = [&](int, float unit, float dz, float w) { overlap = __fmaf_rn(dz * w, unit, overlap); };
#pragma unroll
    for (int k = 0; k < kOwn; ++k)
      if (lane + k * plan.lanes < packs) each(lane + k * plan.lanes, kept[k][0], kept[k][1], add);
    for (int64_t at = rest; at < packs; at += plan.lanes) each(at, x[base + at], grad[base + at], add);
    overlap = row_sum(overlap, plan.lanes, turn) / float(rows.width);

    const auto write = [&](int64_t at, const Fetched<P>& values, const Fetched<P>& grads, Wide& sum) {
      P out;
      each(at, values, grads, [&](int i, float unit, float dz, float w) {
        out.at[i] = inverse * __fmaf_rn(-unit, overlap, dz * w), sum.at[i] = __fmaf_rn(dz, unit, sum.at[i]);
      });
      grad_x[base + at] = out;
    };
#pragma unroll
    for (int k = 0; k < kOwn; ++k)
      if (lane + k * plan.lanes < packs) write(lane + k * plan.lanes, kept[k][0], kept[k][1], own[k]);
    for (int64_t at = rest; at < packs; at += plan.lanes) {
      Wide sum = weight_grads ? sums[at] : Wide{};
      write(at, x[base + at], grad[base + at], sum);
      if (weight_grads) sums[at] = sum;
    }
  }
#pragma unroll
  for (int k = 0; k < kOwn; ++k)
    if (weight_grads && lane + k * plan.lanes < plan.packs) sums[lane + k * plan.lanes] = own[k];
}

}  // namespace

AMNN_EXPORT int rms_norm(const Device& device, const Rows& rows, const void* x, const float* weight, void* out,
                         float* inverses) {
  const Plan plan(device, rows, false);
  return with_pack(rows.dtype, rows.packed, [&](auto pack) {
    using P = decltype(pack);
    return with_activation(rows.activation, [&](auto activation) {
      return launch(device, normalize_rows<P, decltype(activation)>, plan.blocks, plan.threads, 0, activation, rows,
                    plan, static_cast<const Fetched<P>*>(x), weight, static_cast<P*>(out), inverses);
    });
  });
}

AMNN_EXPORT int64_t rms_norm_lines(const Device& device, const Rows& rows) {
  const Plan plan(device, rows, true);
  return plan.blocks * (plan.threads / plan.lanes);
}

// `weight_grads` is null or [rms_norm_lines][width], for the caller to sum.
AMNN_EXPORT int rms_norm_backward(const Device& device, const Rows& rows, const void* x, const void* grad,
                                  const float* weight, const float* inverses, void* grad_x, float* weight_grads) {
  const Plan plan(device, rows, true);
  return with_pack(rows.dtype, rows.packed, [&](auto pack) {
    using P = decltype(pack);
    return with_activation(rows.activation, [&](auto activation) {
      return launch(device, row_gradients<P, decltype(activation)>, plan.blocks, plan.threads, 0, activation, rows,
                    plan, static_cast<const Fetched<P>*>(x), static_cast<const Fetched<P>*>(grad), weight, inverses,
                    static_cast<P*>(grad_x), weight_grads);
    });
  });
}

}  // namespace amnn
