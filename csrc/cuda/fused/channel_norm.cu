// BatchNorm and GroupNorm with a residual and an activation: y = act((x - mean) * scale + bias + residual).
//
// Forward and backward each take three kernels: sums per channel and chunk of positions, a small one that turns sums
// into coefficients per channel, and an elementwise one. channel_walk.cuh has the layouts. Memory bounds the speed.
#include "channel_walk.cuh"
#include "early.cuh"

namespace amnn {
namespace {

struct alignas(16) Coefficients {
  float mean, scale, bias, inverse_deviation;
};

// dx = scale * dz + slope * (x - mean) + constant
struct alignas(8) Correction {
  float slope, constant;
};

// Blocks per multiprocessor. The coefficients of eight channels need more registers.
template <typename P, bool kChannelsLast>
constexpr int kResident = kChannelsLast && kValues<P> == 8 ? 2 : 3;

// A thread sums distances from its own first value, so a large mean costs float32 no precision.
template <typename P, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads) sum_moments(Plan plan, const void* x, Sums* sums) {
  using W = Walk<kValues<P>, kChannelsLast, true>;
  const W walk(plan);
  await_earlier_kernels();
  float origin[W::kChannels] = {}, first[W::kChannels] = {}, second[W::kChannels] = {};
  walk.template visit<2 * kUnroll>([&](int64_t at) { return read_pack<P>(x, at); },
                                   [&](int64_t at, const Fetched<P>& pack) {
#pragma unroll
                                     for (int i = 0; i < kValues<P>; ++i) {
                                       const int c = i % W::kChannels;
                                       if (i == c && at == walk.first) origin[c] = pack[i];
                                       const float distance = pack[i] - origin[c];
                                       first[c] += distance, second[c] = __fmaf_rn(distance, distance, second[c]);
                                     }
                                   });
  const double n = walk.count * (kValues<P> / W::kChannels);
  walk.store_sums(
      plan,
      [&](int c) { return Sums{n * origin[c] + first[c], second[c] + origin[c] * (2.0 * first[c] + n * origin[c])}; },
      sums);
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
  for (int i = 0; i < kThreads / kWarp; ++i) total.first += warps[i].first, total.second += warps[i].second;
  return total;
}

struct Parameters {
  const float *weight, *bias;
  float *running_mean, *running_variance;
  int64_t* batches;
  double momentum, epsilon;
};

__global__ void make_coefficients(Plan plan, Parameters p, const Sums* sums, Coefficients* coefficients) {
  const Statistic s(plan);
  const int channel = s.channel;
  const double unbiased = s.count / (s.count - 1);
  await_earlier_kernels();
  const auto affine = [&](int c) {
    return make_float2(p.weight ? p.weight[channel + c] : 1.f, p.bias ? p.bias[channel + c] : 0.f);
  };
  const float2 first_affine = affine(lesser<int>(threadIdx.x, s.channels - 1));  // in flight together with the sums
  if (p.batches && item_index() == 0) atomicAdd(reinterpret_cast<unsigned long long*>(p.batches), 1);
  double mean = p.running_mean ? p.running_mean[channel] : 0,
         variance = p.running_variance ? p.running_variance[channel] : 1;
  if (plan.norm.measured) {
    Sums own{};
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < s.rows * s.channels; i += blockDim.x) {
      const int64_t row = s.channels == 1 ? i : i / s.channels;
      const Sums part = sums[s.first_sum + row * (plan.norm.channels - s.channels) + i];
      own.first += part.first, own.second += part.second;
    }
    const Sums total = block_sum(own);
    const double old_mean = mean, old_variance = variance;
    mean = total.first * s.share, variance = greater(0.0, total.second * s.share - mean * mean);
    __syncthreads();
    if (p.running_mean && threadIdx.x == 0) {
      p.running_mean[channel] = float(old_mean + p.momentum * (mean - old_mean));
      p.running_variance[channel] = float(old_variance + p.momentum * (variance * unbiased - old_variance));
    }
  }
  const float inverse = 1.f / sqrtf(float(variance + p.epsilon));
  for (int c = threadIdx.x; c < s.channels; c += blockDim.x) {
    const auto [weight, bias] = c == threadIdx.x ? first_affine : affine(c);
    const float scale = inverse * weight, lost = float(mean - float(mean));
    coefficients[s.place(plan, c)] = {float(mean), scale, bias - lost * scale, inverse};
  }
}

// With a residual and a ReLU, `passed` has one byte per pack that says which values were positive; then the backward
// pass needs no residual.
struct Tensors {
  const void *x, *residual, *grad;
  uint8_t* passed;
  const Coefficients* coefficients;
  void *out, *grad_residual;
};

template <typename P, bool kResidual>
struct Loaded {
  Fetched<P> x, residual, grad;
  int passed;

  __device__ __forceinline__ static Loaded at(const Tensors& t, int64_t at, bool backward) {
    Loaded loaded;
    loaded.x = read_pack<P>(t.x, at);
    if (kResidual) loaded.residual = read_pack<P>(t.residual, at);
    if (backward) loaded.grad = read_pack<P>(t.grad, at);
    if (backward) loaded.passed = t.passed ? t.passed[at] : -1;
    return loaded;
  }
  __device__ __forceinline__ float centred(int i, const Coefficients& k) const { return x[i] - k.mean; }
  __device__ __forceinline__ float z(int i, const Coefficients& k) const {
    const float normalized = __fmaf_rn(centred(i, k), k.scale, k.bias);
    return kResidual ? normalized + residual[i] : normalized;
  }
  template <bool kIsSilu>
  __device__ __forceinline__ float grad_z(Activation<kIsSilu> activation, int i, const Coefficients& k) const {
    return kIsSilu || passed >> i & 1 ? activation.before(z(i, k), grad[i]) : 0.f;
  }
};

template <typename P, bool kChannelsLast, bool kResidual, typename Act>
__global__ void __launch_bounds__(kThreads, kResident<P, kChannelsLast>)
    normalize(Act activation, Plan plan, Tensors t) {
  using W = Walk<kValues<P>, kChannelsLast, false>;
  const W walk(plan);
  await_earlier_kernels();
  Coefficients k[W::kChannels];
  walk.fetch(plan, t.coefficients, k);
  walk.visit([&](int64_t at) { return Loaded<P, kResidual>::at(t, at, false); },
             [&](int64_t at, const Loaded<P, kResidual>& in) {
               P out;
               int passed = 0;
#pragma unroll
               for (int i = 0; i < kValues<P>; ++i) {
                 const float z = in.z(i, k[i % W::kChannels]);
                 out.at[i] = activation(z), passed |= !(z <= 0.f) << i;
               }
               write_pack(t.out, at, out);
               if (kResidual && t.passed) t.passed[at] = uint8_t(passed);
             });
}

template <typename P, bool kChannelsLast, bool kResidual, typename Act>
__global__ void __launch_bounds__(kThreads, kResident<P, kChannelsLast>)
    sum_gradients(Act activation, Plan plan, Tensors t, Sums* sums) {
  using W = Walk<kValues<P>, kChannelsLast, true>;
  const W walk(plan);
  await_earlier_kernels();
  Coefficients k[W::kChannels];
  walk.fetch(plan, t.coefficients, k);
  float first[W::kChannels] = {}, second[W::kChannels] = {};
  walk.visit([&](int64_t at) { return Loaded<P, kResidual>::at(t, at, true); },
             [&](int64_t, const Loaded<P, kResidual>& in) {
#pragma unroll
               for (int i = 0; i < kValues<P>; ++i) {
                 const int c = i % W::kChannels;
                 const float dz = in.grad_z(activation, i, k[c]);
                 first[c] += dz, second[c] = __fmaf_rn(dz, in.centred(i, k[c]), second[c]);
               }
             });
  walk.store_sums(plan, [&](int c) { return Sums{first[c], second[c]}; }, sums);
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
    for (int64_t row = one ? threadIdx.x : 0; row < s.rows; row += one ? blockDim.x : 1) {
      const Sums part = sums[s.first_sum + row * plan.norm.channels + c];
      own.first += part.first, own.second += part.second;
    }
    if (one) own = block_sum(own);
    weighted.first += scale * own.first, weighted.second += scale * own.second;
    if (one && threadIdx.x) continue;
    parameter_grads[s.first_place + s.channel + c] = float(own.second * inverse);
    parameter_grads[plan.sets * plan.norm.channels + s.first_place + s.channel + c] = float(own.first);
  }
  if (!one) weighted = block_sum(weighted);
  const double share = plan.norm.measured ? -s.share : 0;
  for (int c = threadIdx.x; c < s.channels; c += blockDim.x)
    corrections[s.place(plan, c)] = {float(share * weighted.second * inverse * inverse), float(share * weighted.first)};
}

template <typename P, bool kChannelsLast, bool kResidual, typename Act>
__global__ void __launch_bounds__(kThreads, kResident<P, kChannelsLast>)
    input_gradients(Act activation, Plan plan, Tensors t, const Correction* corrections) {
  using W = Walk<kValues<P>, kChannelsLast, false>;
  const W walk(plan);
  await_earlier_kernels();
  Coefficients k[W::kChannels];
  Correction correction[W::kChannels];
  walk.fetch(plan, t.coefficients, k), walk.fetch(plan, corrections, correction);
  walk.visit([&](int64_t at) { return Loaded<P, kResidual>::at(t, at, true); },
             [&](int64_t at, const Loaded<P, kResidual>& in) {
               P grad_x, grad_z;
#pragma unroll
               for (int i = 0; i < kValues<P>; ++i) {
                 const int c = i % W::kChannels;
                 const float dz = in.grad_z(activation, i, k[c]);
                 grad_z.at[i] = dz;
                 grad_x.at[i] = __fmaf_rn(k[c].scale, dz,
                                          __fmaf_rn(correction[c].slope, in.centred(i, k[c]), correction[c].constant));
               }
               write_pack(t.out, at, grad_x);
               if (t.grad_residual) write_pack(t.grad_residual, at, grad_z);
             });
}

template <typename Kernel, typename... Arguments>
int launch_statistics(const Device& device, const Plan& plan, Kernel kernel, Arguments... arguments) {
  const Norm& norm = plan.norm;
  const int64_t sums =
      norm.groups ? plan.chunks.value * (norm.channels / norm.groups) : plan.chunks.value * plan.images;
  return launch_early(device, kernel, norm.groups ? norm.images * norm.groups : norm.channels,
                      sums > 4 * kWarp ? kThreads : kWarp, plan, arguments...);
}

// Calls body(pack, channels last, residual, activation), whose types choose a kernel.
template <typename Body>
int with_variant(const Norm& norm, bool residual, int activation, Body body) {
  return with_pack(norm.dtype, norm.packed, [&](auto pack) {
    return with_flag(norm.channels_last, [&](auto last) {
      return with_flag(residual, [&](auto adds) {
        return with_activation(activation, [&](auto function) { return body(pack, last, adds, function); });
      });
    });
  });
}

}  // namespace

AMNN_EXPORT int64_t channel_norm_bytes(const Device& device, const Norm& norm) {
  const Plan plan(device, norm, true);
  return plan.sum_count() * sizeof(Sums) + plan.sets * norm.channels * sizeof(Correction);
}

AMNN_EXPORT int channel_norm_statistics(const Device& device, const Norm& norm, const void* x,
                                        const Parameters& parameters, Sums* sums, Coefficients* coefficients) {
  const Plan plan(device, norm, true);
  const auto sum = [&](auto pack, auto last, auto, auto) {
    return launch_early(device, sum_moments<decltype(pack), last.value>, plan.blocks, kThreads, plan, x, sums);
  };
  if (norm.measured) AMNN_TRY(with_variant(norm, false, kNone, sum));
  return launch_statistics(device, plan, make_coefficients, parameters, sums, coefficients);
}

AMNN_EXPORT int channel_norm(const Device& device, const Norm& norm, const Tensors& t) {
  const Plan plan(device, norm, false);
  return with_variant(norm, t.residual, norm.activation, [&](auto pack, auto last, auto adds, auto activation) {
    return launch_early(device, normalize<decltype(pack), last.value, adds.value, decltype(activation)>, plan.blocks,
                        kThreads, activation, plan, t);
  });
}

// Only SiLU needs the residual again. With `passed`, those bits take the place of the ReLU.
AMNN_EXPORT int channel_norm_backward(const Device& device, const Norm& norm, const Tensors& t, Sums* sums,
                                      float* parameter_grads) {
  const Plan summing(device, norm, true), plan(device, norm, false);
  Correction* corrections = reinterpret_cast<Correction*>(sums + summing.sum_count());
  const int name = t.passed ? kNone : norm.activation;
  return with_variant(norm, t.residual, name, [&](auto pack, auto last, auto adds, auto activation) {
    using P = decltype(pack);
    using Act = decltype(activation);
    constexpr bool kLast = last.value, kResidual = adds.value && std::is_same_v<Act, Activation<true>>;
    AMNN_TRY(launch_early(device, sum_gradients<P, kLast, kResidual, Act>, summing.blocks, kThreads, activation,
                          summing, t, sums));
    AMNN_TRY(launch_statistics(device, summing, make_corrections, sums, t.coefficients, corrections, parameter_grads));
    return launch_early(device, input_gradients<P, kLast, kResidual, Act>, plan.blocks, kThreads, activation, plan, t,
                        corrections);
  });
}

}  // namespace amnn
