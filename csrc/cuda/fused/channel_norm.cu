// BatchNorm and GroupNorm with a residual and an activation: y = act((x - mean) * scale + bias + residual).
//
// x is [image][channel][position] or [image][position][channel]. Forward and backward each take three kernels: sums
// per channel and chunk of positions, a small one that turns sums into coefficients per channel, and an elementwise
// one. A thread keeps to one pack of channels, so its coefficients stay in registers. The elementwise kernels walk
// backwards, to start with what is still in the L2 cache. Memory bounds the speed.
#include "packs.cuh"

namespace amnn {
namespace {

constexpr int kUnroll = 4;
constexpr int kBlocksPerMultiprocessor = 4;
constexpr int kPlanePacks = 16;  // per lane, where channels are planes

// BatchNorm has no groups. Without `measured`, it takes its statistics from the running ones.
struct Norm {
  int64_t images, positions;
  int channels, groups, dtype, channels_last, packed, activation, measured;
};

struct alignas(16) Coefficients {
  float mean, scale, bias, inverse_deviation;
};

// dx = scale * dz + slope * (x - mean) + constant
struct alignas(8) Correction {
  float slope, constant;
};

struct alignas(16) Sums {
  double first, second;
};

struct Plan {
  Norm norm;
  int64_t sets;    // images with coefficients of their own
  int64_t images;  // as walked: channels-last BatchNorm is one long image
  int64_t length;  // rows of an image, or packs of a plane
  int64_t chunk, chunks, blocks;
  int row_packs, lanes, tiles;

  Plan(const Device& device, const Norm& n) : norm(n), sets(n.groups ? n.images : 1) {
    const int values = n.packed ? (n.dtype == kFloat32 ? 4 : 8) : 1;
    if (n.channels_last) {
      images = sets, length = n.positions * n.images / sets, row_packs = n.channels / values;
      tiles = ceil_div(row_packs, kWarp), lanes = ceil_div(row_packs, tiles);
      const int64_t step = kThreads / lanes * kUnroll,
                    wanted = greater<int64_t>(1, kBlocksPerMultiprocessor * device.multiprocessors / (images * tiles));
      chunk = lesser<int64_t>(ceil_div(length, wanted * step), 64) * step;
      chunks = ceil_div(length, chunk), blocks = images * chunks * tiles;
    } else {
      images = n.images, length = n.positions / values, row_packs = tiles = 0;
      lanes = power_of_two_above(ceil_div<int64_t>(length, kUnroll), kWarp), chunk = lanes * kPlanePacks;
      chunks = ceil_div(length, chunk), blocks = ceil_div<int64_t>(images * n.channels * chunks * lanes, kThreads);
    }
  }

  int64_t sum_count() const { return images * chunks * norm.channels; }
};

// The packs of one thread: `count` of them, `stride` apart.
template <int kPackValues, bool kChannelsLast>
struct Walk {
  static constexpr int kChannels = kChannelsLast ? kPackValues : 1;
  int64_t first, stride, sums, coefficients;
  int count;
  bool inside;

  __device__ __forceinline__ Walk(const Plan& plan, bool backwards) {
    const unsigned block = backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const int channels = plan.norm.channels;
    int64_t image, chunk;
    int channel, lane, step;
    if (kChannelsLast) {
      const int column = block % plan.tiles * plan.lanes + threadIdx.x % plan.lanes;
      chunk = block / plan.tiles % unsigned(plan.chunks), image = block / plan.tiles / unsigned(plan.chunks);
      lane = threadIdx.x / plan.lanes, step = kThreads / plan.lanes, channel = column * kPackValues;
      inside = column < plan.row_packs && lane < step;
      first = (image * plan.length + chunk * plan.chunk + lane) * plan.row_packs + column,
      stride = int64_t(step) * plan.row_packs;
    } else {
      const int64_t piece = (int64_t(block) * kThreads + threadIdx.x) >> (__ffs(plan.lanes) - 1),
                    plane = piece / plan.chunks;
      chunk = piece - plane * plan.chunks, image = plane / channels, channel = int(plane - image * channels);
      lane = threadIdx.x & (plan.lanes - 1), step = plan.lanes, inside = image < plan.images;
      first = plane * plan.length + chunk * plan.chunk + lane, stride = step;
    }
    count = inside ? ceil_div(greater(0, int(lesser(plan.chunk, plan.length - chunk * plan.chunk)) - lane), step) : 0;
    sums = (image * plan.chunks + chunk) * channels + channel;
    coefficients = inside ? (plan.norm.groups ? image * channels : 0) + channel : 0;
  }

  template <typename T>
  __device__ __forceinline__ void fetch(const T* all, T (&own)[kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) own[c] = all[coefficients + c];
  }

  // Calls use(position, read(position)) for each pack, with several reads in flight.
  // With the coefficients of eight channels, registers run short for the backward pass's three tensors.
  template <bool kGradient = false, typename Read, typename Use>
  __device__ __forceinline__ void visit(bool backwards, Read read, Use use) const {
    constexpr int kUnroll = kGradient && kChannels == 8 ? 2 : amnn::kUnroll;
    const int64_t step = backwards ? -stride : stride;
    int64_t at = backwards ? first + (count - 1) * stride : first;
    for (int done = 0; done < count; done += kUnroll, at += kUnroll * step) {
      decltype(read(at)) loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        if (done + i < count) loaded[i] = read(at + i * step);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        if (done + i < count) use(at + i * step, loaded[i]);
    }
  }

  // Adds up the threads that share channels and chunk, in a fixed order.
  template <typename Own>
  __device__ __forceinline__ void store_sums(const Plan& plan, Own own, Sums* all) const {
    if (kChannelsLast) {
      __shared__ Sums shared[kChannels][kThreads + 1];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) shared[c][threadIdx.x] = own(c);
      __syncthreads();
      const int c = threadIdx.x % kChannels, column = threadIdx.x / kChannels,
                first_column = blockIdx.x % plan.tiles * plan.lanes;
      if (column >= plan.lanes || first_column + column >= plan.row_packs) return;
      Sums total{};
      for (int t = column; t < kThreads; t += plan.lanes)
        total.first += shared[c][t].first, total.second += shared[c][t].second;
      all[int64_t(blockIdx.x / plan.tiles) * plan.norm.channels + first_column * kChannels + threadIdx.x] = total;
    } else {
      const Sums mine = own(0), total{warp_sum(mine.first, plan.lanes), warp_sum(mine.second, plan.lanes)};
      if (inside && (threadIdx.x & (plan.lanes - 1)) == 0) all[sums] = total;
    }
  }
};

// A thread sums distances from its own first value, so a large mean costs float32 no precision.
template <typename P, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads) sum_moments(Plan plan, const void* x, Sums* sums) {
  using W = Walk<kValues<P>, kChannelsLast>;
  const W walk(plan, false);
  float origin[W::kChannels] = {}, first[W::kChannels] = {}, second[W::kChannels] = {};
  walk.visit(
      false, [&](int64_t at) { return read_pack<P>(x, at); },
      [&](int64_t at, const P& pack) {
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) {
          const int c = i % W::kChannels;
          if (i == c && at == walk.first) origin[c] = float(pack.at[i]);
          const float distance = float(pack.at[i]) - origin[c];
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
  int64_t coefficients, first_sum, rows;
  int channel, channels;
  double count;

  __device__ __forceinline__ explicit Statistic(const Plan& plan) {
    const Norm& norm = plan.norm;
    const int64_t set = norm.groups ? blockIdx.x / norm.groups : 0;
    channels = norm.groups ? norm.channels / norm.groups : 1;
    channel = int(blockIdx.x - set * norm.groups) * channels;
    rows = plan.chunks * (norm.groups ? 1 : plan.images);
    coefficients = set * norm.channels + channel, first_sum = set * rows * norm.channels + channel;
    count = double(norm.positions) * (norm.groups ? channels : norm.images);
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
  double momentum, epsilon;
};

__global__ void make_coefficients(Plan plan, Parameters p, const Sums* sums, Coefficients* coefficients) {
  const Statistic s(plan);
  const int channel = s.channel;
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
    mean = total.first / s.count, variance = greater(0.0, total.second / s.count - mean * mean);
    __syncthreads();
    if (p.running_mean && threadIdx.x == 0) {
      p.running_mean[channel] = float(old_mean + p.momentum * (mean - old_mean));
      p.running_variance[channel] =
          float(old_variance + p.momentum * (variance * s.count / (s.count - 1) - old_variance));
    }
  }
  const float inverse = 1.f / sqrtf(float(variance + p.epsilon));
  for (int c = threadIdx.x; c < s.channels; c += blockDim.x) {
    const float scale = inverse * (p.weight ? p.weight[channel + c] : 1.f), lost = float(mean - float(mean));
    coefficients[s.coefficients + c] = {float(mean), scale, (p.bias ? p.bias[channel + c] : 0.f) - lost * scale,
                                        inverse};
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

template <typename P>
struct Loaded {
  P x, residual, grad;
  int passed;

  __device__ __forceinline__ static Loaded at(const Tensors& t, int64_t at, bool backward) {
    Loaded loaded;
    loaded.x = read_pack<P>(t.x, at);
    if (t.residual) loaded.residual = read_pack<P>(t.residual, at);
    if (backward) loaded.grad = read_pack<P>(t.grad, at);
    if (backward && t.passed) loaded.passed = t.passed[at];
    return loaded;
  }
  __device__ __forceinline__ float centred(int i, const Coefficients& k) const { return float(x.at[i]) - k.mean; }
  __device__ __forceinline__ float z(const Tensors& t, int i, const Coefficients& k) const {
    return __fmaf_rn(centred(i, k), k.scale, k.bias) + (t.residual ? float(residual.at[i]) : 0.f);
  }
  __device__ __forceinline__ float grad_z(const Tensors& t, int activation, int i, const Coefficients& k) const {
    if (t.passed) return passed >> i & 1 ? float(grad.at[i]) : 0.f;
    return before_activation(activation, z(t, i, k), float(grad.at[i]));
  }
};

template <typename P, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, 2) normalize(Plan plan, Tensors t) {
  using W = Walk<kValues<P>, kChannelsLast>;
  const W walk(plan, true);
  Coefficients k[W::kChannels];
  walk.fetch(t.coefficients, k);
  walk.visit(
      true, [&](int64_t at) { return Loaded<P>::at(t, at, false); },
      [&](int64_t at, const Loaded<P>& in) {
        P out;
        int passed = 0;
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) {
          const float z = in.z(t, i, k[i % W::kChannels]);
          out.at[i] = activate(plan.norm.activation, z), passed |= !(z <= 0.f) << i;
        }
        write_pack(t.out, at, out);
        if (t.passed) t.passed[at] = uint8_t(passed);
      });
}

template <typename P, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, 2) sum_gradients(Plan plan, Tensors t, Sums* sums) {
  using W = Walk<kValues<P>, kChannelsLast>;
  const W walk(plan, false);
  Coefficients k[W::kChannels];
  walk.fetch(t.coefficients, k);
  float first[W::kChannels] = {}, second[W::kChannels] = {};
  walk.template visit<true>(
      false, [&](int64_t at) { return Loaded<P>::at(t, at, true); },
      [&](int64_t, const Loaded<P>& in) {
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) {
          const int c = i % W::kChannels;
          const float dz = in.grad_z(t, plan.norm.activation, i, k[c]);
          first[c] += dz, second[c] = __fmaf_rn(dz, in.centred(i, k[c]), second[c]);
        }
      });
  walk.store_sums(plan, [&](int c) { return Sums{first[c], second[c]}; }, sums);
}

// `parameter_grads` is [weight or bias][set][channel]. BatchNorm spreads a block over rows, GroupNorm over channels.
__global__ void make_corrections(Plan plan, const Sums* sums, const Coefficients* coefficients, Correction* corrections,
                                 float* parameter_grads) {
  const Statistic s(plan);
  const bool one = s.channels == 1;
  const float inverse = coefficients[s.coefficients].inverse_deviation;
  Sums weighted{};
  for (int c = one ? 0 : threadIdx.x; c < s.channels; c += blockDim.x) {
    Sums own{};
#pragma unroll 4
    for (int64_t row = one ? threadIdx.x : 0; row < s.rows; row += one ? blockDim.x : 1) {
      const Sums part = sums[s.first_sum + row * plan.norm.channels + c];
      own.first += part.first, own.second += part.second;
    }
    if (one) own = block_sum(own);
    const float scale = coefficients[s.coefficients + c].scale;
    weighted.first += scale * own.first, weighted.second += scale * own.second;
    if (one && threadIdx.x) continue;
    parameter_grads[s.coefficients + c] = float(own.second * inverse);
    parameter_grads[plan.sets * plan.norm.channels + s.coefficients + c] = float(own.first);
  }
  if (!one) weighted = block_sum(weighted);
  const double share = plan.norm.measured ? -1 / s.count : 0;
  for (int c = threadIdx.x; c < s.channels; c += blockDim.x)
    corrections[s.coefficients + c] = {float(share * weighted.second * inverse * inverse),
                                       float(share * weighted.first)};
}

template <typename P, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, 2) input_gradients(Plan plan, Tensors t, const Correction* corrections) {
  using W = Walk<kValues<P>, kChannelsLast>;
  const W walk(plan, true);
  Coefficients k[W::kChannels];
  Correction correction[W::kChannels];
  walk.fetch(t.coefficients, k), walk.fetch(corrections, correction);
  walk.template visit<true>(
      true, [&](int64_t at) { return Loaded<P>::at(t, at, true); },
      [&](int64_t at, const Loaded<P>& in) {
        P grad_x, grad_z;
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) {
          const int c = i % W::kChannels;
          const float dz = in.grad_z(t, plan.norm.activation, i, k[c]);
          grad_z.at[i] = dz;
          grad_x.at[i] =
              __fmaf_rn(k[c].scale, dz, __fmaf_rn(correction[c].slope, in.centred(i, k[c]), correction[c].constant));
        }
        write_pack(t.out, at, grad_x);
        if (t.grad_residual) write_pack(t.grad_residual, at, grad_z);
      });
}

template <typename Kernel, typename... Arguments>
int launch_statistics(const Device& device, const Plan& plan, Kernel kernel, Arguments... arguments) {
  const Norm& norm = plan.norm;
  const int64_t sums = norm.groups ? plan.chunks * (norm.channels / norm.groups) : plan.chunks * plan.images;
  return launch(device, kernel, norm.groups ? norm.images * norm.groups : norm.channels,
                sums > 4 * kWarp ? kThreads : kWarp, 0, plan, arguments...);
}

#define AMNN_WALK(kernel, ...)                                                                                     \
  with_pack(norm.dtype, norm.packed, [&](auto pack) {                                                              \
    using P = decltype(pack);                                                                                      \
    return launch(device, norm.channels_last ? kernel<P, true> : kernel<P, false>, plan.blocks, kThreads, 0, plan, \
                  __VA_ARGS__);                                                                                    \
  })

}  // namespace

AMNN_EXPORT int64_t channel_norm_bytes(const Device& device, const Norm& norm) {
  const Plan plan(device, norm);
  return plan.sum_count() * sizeof(Sums) + plan.sets * norm.channels * sizeof(Correction);
}

AMNN_EXPORT int channel_norm_statistics(const Device& device, const Norm& norm, const void* x,
                                        const Parameters& parameters, Sums* sums, Coefficients* coefficients) {
  const Plan plan(device, norm);
  if (norm.measured) AMNN_TRY(AMNN_WALK(sum_moments, x, sums));
  return launch_statistics(device, plan, make_coefficients, parameters, sums, coefficients);
}

AMNN_EXPORT int channel_norm(const Device& device, const Norm& norm, const Tensors& tensors) {
  const Plan plan(device, norm);
  return AMNN_WALK(normalize, tensors);
}

AMNN_EXPORT int channel_norm_backward(const Device& device, const Norm& norm, const Tensors& tensors, Sums* sums,
                                      float* parameter_grads) {
  const Plan plan(device, norm);
  Correction* corrections = reinterpret_cast<Correction*>(sums + plan.sum_count());
  AMNN_TRY(AMNN_WALK(sum_gradients, tensors, sums));
  AMNN_TRY(launch_statistics(device, plan, make_corrections, sums, tensors.coefficients, corrections, parameter_grads));
  return AMNN_WALK(input_gradients, tensors, corrections);
}

}  // namespace amnn
