// BatchNorm and GroupNorm with a residual and an activation, for tensors of any size and layout.
//
// Forward and backward each take three kernels: sums per channel and chunk of positions, a small one that turns sums
// into coefficients per channel, and an elementwise one. channel_walk.cuh has the layouts. Memory bounds the speed.
#include "resident_norm.cuh"

namespace amnn {
namespace {

// Blocks per multiprocessor. The coefficients of eight channels need more registers.
template <typename P, bool kChannelsLast>
constexpr int kBlocksAtOnce = kChannelsLast && kValues<P> == 8 ? 2 : 3;

template <typename P, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads) sum_moments(Plan plan, const void* x, Sums* sums) {
  using W = Walk<kValues<P>, kChannelsLast, true>;
  const W walk(plan);
  await_earlier_kernels();
  Moments<P, W::kChannels> moments;
  walk.template visit<2 * kUnroll>([&](int64_t at) { return read_pack<P>(x, at); },
                                   [&](int64_t at, const Fetched<P>& pack) { moments.add(pack, at == walk.first); });
  walk.store_sums(plan, [&](int c) { return moments.of(c, walk.count); }, sums);
}

// A block of the small kernels takes one statistic: a channel of the batch, or a group of one image.
struct Statistic {
  int64_t first_place, first_sum, rows;
  int channel, channels;
  double count, share;

  __device__ __forceinline__ explicit Statistic(const Plan& plan) {
    const Norm& norm = plan.norm;
    const int64_t set = norm.groups ? blockIdx.x / norm.groups : 0;
    channels = norm.groups ? norm.channels / norm.groups : 1;
    channel = int(blockIdx.x - set * norm.groups) * channels;
    rows = plan.chunks.value * (norm.groups ? 1 : plan.images);
    first_place = set * norm.channels, first_sum = set * rows * norm.channels + channel;
    count = double(norm.positions) * (norm.groups ? channels : norm.images), share = 1 / count;
  }

  __device__ __forceinline__ int64_t place(const Plan& plan, int c) const {
    return first_place + plan.place(channel + c);
  }
};

__device__ __forceinline__ Sums block_sum(Sums own) {
  __shared__ Sums warps[kThreads / kWarp];
  own = {warp_sum(own.first), warp_sum(own.second)};
  if (blockDim.x == kWarp) return own;
  __syncthreads();
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = own;
  __syncthreads();
  Sums total{};
  for (int i = 0; i < kThreads / kWarp; ++i) total.add(warps[i]);
  return total;
}

__global__ void make_coefficients(Plan plan, Parameters p, const Sums* sums, Coefficients* coefficients) {
  const Statistic s(plan);
  const double unbiased = s.count / (s.count - 1);
  await_earlier_kernels();
  const float2 affine = p.affine(s.channel + lesser<int>(threadIdx.x, s.channels - 1));  // in flight with the sums
  p.count_batch();
  Spread spread = p.running(s.channel);
  if (plan.norm.measured) {
    Sums own{};
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < s.rows * s.channels; i += blockDim.x) {
      const int64_t row = s.channels == 1 ? i : i / s.channels;
      own.add(sums[s.first_sum + row * (plan.norm.channels - s.channels) + i]);
    }
    const Spread batch = Spread::of(block_sum(own), s.share);
    __syncthreads();
    if (threadIdx.x == 0) p.move(s.channel, spread, batch, unbiased);
    spread = batch;
  }
  for (int c = threadIdx.x; c < s.channels; c += blockDim.x)
    coefficients[s.place(plan, c)] = p.coefficients(spread, c == threadIdx.x ? affine : p.affine(s.channel + c));
}

template <typename P, bool kChannelsLast, bool kResidual, typename Act>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<P, kChannelsLast>)
    normalize(Act activation, Plan plan, Tensors t) {
  using W = Walk<kValues<P>, kChannelsLast, false>;
  const W walk(plan);
  await_earlier_kernels();
  Coefficients k[W::kChannels];
  plan.fetch(t.coefficients, walk.coefficients, k);
  walk.visit([&](int64_t at) { return Loaded<P, kResidual>::at(t, at, false); },
             [&](int64_t at, const Loaded<P, kResidual>& in) { in.write_output(activation, k, t, at); });
}

template <typename P, bool kChannelsLast, bool kResidual, typename Act>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<P, kChannelsLast>)
    sum_gradients(Act activation, Plan plan, Tensors t, Sums* sums) {
  using W = Walk<kValues<P>, kChannelsLast, true>;
  const W walk(plan);
  await_earlier_kernels();
  Coefficients k[W::kChannels];
  plan.fetch(t.coefficients, walk.coefficients, k);
  GradientSums<W::kChannels> gradients;
  walk.visit([&](int64_t at) { return Loaded<P, kResidual>::at(t, at, true); },
             [&](int64_t, const Loaded<P, kResidual>& in) { gradients.add(activation, in, k); });
  walk.store_sums(plan, [&](int c) { return gradients.of(c); }, sums);
}

// `parameter_grads` is [weight or bias][set][channel]. BatchNorm spreads a block over rows, GroupNorm over channels.
__global__ void make_corrections(Plan plan, const Sums* sums, const Coefficients* coefficients, Correction* corrections,
                                 float* parameter_grads) {
  const Statistic s(plan);
  await_earlier_kernels();
  const bool one = s.channels == 1;
  const float inverse = coefficients[s.place(plan, 0)].inverse_deviation;
  Sums weighted{};
  for (int c = one ? 0 : threadIdx.x; c < s.channels; c += blockDim.x) {
    const float scale = coefficients[s.place(plan, c)].scale;
    Sums own{};
#pragma unroll 4
    for (int64_t row = one ? threadIdx.x : 0; row < s.rows; row += one ? blockDim.x : 1)
      own.add(sums[s.first_sum + row * plan.norm.channels + c]);
    if (one) own = block_sum(own);
    weighted.add({scale * own.first, scale * own.second});
    if (one && threadIdx.x) continue;
    parameter_grads[s.first_place + s.channel + c] = float(own.second * inverse);
    parameter_grads[plan.sets * plan.norm.channels + s.first_place + s.channel + c] = float(own.first);
  }
  if (!one) weighted = block_sum(weighted);
  for (int c = threadIdx.x; c < s.channels; c += blockDim.x)
    corrections[s.place(plan, c)] = Correction::of(weighted, plan.norm.measured ? s.share : 0, inverse);
}

template <typename P, bool kChannelsLast, bool kResidual, typename Act>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce<P, kChannelsLast>)
    input_gradients(Act activation, Plan plan, Tensors t, const Correction* corrections) {
  using W = Walk<kValues<P>, kChannelsLast, false>;
  const W walk(plan);
  await_earlier_kernels();
  Coefficients k[W::kChannels];
  Correction correction[W::kChannels];
  plan.fetch(t.coefficients, walk.coefficients, k), plan.fetch(corrections, walk.coefficients, correction);
  walk.visit([&](int64_t at) { return Loaded<P, kResidual>::at(t, at, true); },
             [&](int64_t at, const Loaded<P, kResidual>& in) { in.write_gradients(activation, k, correction, t, at); });
}

template <typename Kernel, typename... Arguments>
int launch_statistics(const Device& device, const Plan& plan, Kernel kernel, Arguments... arguments) {
  const Norm& norm = plan.norm;
  const int64_t sums =
      norm.groups ? plan.chunks.value * (norm.channels / norm.groups) : plan.chunks.value * plan.images;
  return launch_early(device, kernel, norm.groups ? norm.images * norm.groups : norm.channels,
                      sums > 4 * kWarp ? kThreads : kWarp, 0, plan, arguments...);
}

}  // namespace

AMNN_EXPORT int64_t channel_norm_bytes(const Device& device, const Norm& norm) {
  const Plan plan(device, norm, true);
  return greater(plan.sum_count(), resident_sum_count(device)) * sizeof(Sums) +
         plan.sets * norm.channels * sizeof(Correction);
}

AMNN_EXPORT int channel_norm(const Device& device, const Norm& norm, const Parameters& parameters, const Tensors& t,
                             Sums* sums) {
  const Plan summing(device, norm, true), plan(device, norm, false);
  if (const int result = resident_norm(device, plan, parameters, t, sums); result != kNotResident) return result;
  return with_variant(norm, t.residual, norm.activation, [&](auto pack, auto last, auto adds, auto activation) {
    using P = decltype(pack);
    if (norm.measured)
      AMNN_TRY(launch_early(device, sum_moments<P, last.value>, summing.blocks, kThreads, 0, summing, t.x, sums));
    AMNN_TRY(launch_statistics(device, summing, make_coefficients, parameters, sums, t.coefficients));
    return launch_early(device, normalize<P, last.value, adds.value, decltype(activation)>, plan.blocks, kThreads, 0,
                        activation, plan, t);
  });
}

// With `passed`, those bits take the place of the ReLU.
AMNN_EXPORT int channel_norm_backward(const Device& device, const Norm& norm, const Tensors& t, Sums* sums,
                                      float* parameter_grads) {
  const Plan summing(device, norm, true), plan(device, norm, false);
  const int name = t.passed ? kNone : norm.activation;
  if (const int result = resident_norm_backward(device, plan, name, t, sums, parameter_grads); result != kNotResident)
    return result;
  Correction* corrections = reinterpret_cast<Correction*>(sums + summing.sum_count());
  return with_variant(norm, t.residual, name, [&](auto pack, auto last, auto adds, auto activation) {
    using P = decltype(pack);
    using Act = decltype(activation);
    constexpr bool kLast = last.value, kResidual = adds.value && kNeedsZ<Act>;
    AMNN_TRY(launch_early(device, sum_gradients<P, kLast, kResidual, Act>, summing.blocks, kThreads, 0, activation,
                          summing, t, sums));
    AMNN_TRY(launch_statistics(device, summing, make_corrections, sums, t.coefficients, corrections, parameter_grads));
    return launch_early(device, input_gradients<P, kLast, kResidual, Act>, plan.blocks, kThreads, 0, activation, plan,
                        t, corrections);
  });
}

}  // namespace amnn
