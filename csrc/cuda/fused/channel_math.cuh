// The arithmetic of BatchNorm and GroupNorm: y = act(z), where z = (x - mean) * scale + bias + residual.
//
// A thread holds `kChannels` channels, and value i of its packs belongs to channel i % kChannels.
#pragma once
#include "packs.cuh"

namespace amnn {

struct alignas(16) Sums {
  double first, second;

  __device__ __forceinline__ void add(const Sums& other) { first += other.first, second += other.second; }
};

struct alignas(16) Coefficients {
  float mean, scale, bias, inverse_deviation;
};

// dx = scale * dz + slope * (x - mean) + constant
struct alignas(8) Correction {
  float slope, constant;

  // `weighted` has the sums of scale * dz and of scale * dz * (x - mean); `share` is one over their number of terms.
  __device__ __forceinline__ static Correction of(const Sums& weighted, double share, float inverse_deviation) {
    return {float(-share * weighted.second * inverse_deviation * inverse_deviation), float(-share * weighted.first)};
  }
};

struct Spread {
  double mean, variance;

  __device__ __forceinline__ static Spread of(const Sums& moments, double share) {
    const double mean = moments.first * share;
    return {mean, greater(0.0, moments.second * share - mean * mean)};
  }
};

// Any pointer may be null.
struct Parameters {
  const float *weight, *bias;
  float *running_mean, *running_variance;
  int64_t* batches;
  double momentum, epsilon;

  __device__ __forceinline__ float2 affine(int channel) const {
    return make_float2(weight ? weight[channel] : 1.f, bias ? bias[channel] : 0.f);
  }
  __device__ __forceinline__ Spread running(int channel) const {
    return {running_mean ? running_mean[channel] : 0, running_variance ? running_variance[channel] : 1};
  }
  __device__ __forceinline__ void move(int channel, const Spread& old, const Spread& batch, double unbiased) const {
    if (!running_mean) return;
    running_mean[channel] = float(old.mean + momentum * (batch.mean - old.mean));
    running_variance[channel] = float(old.variance + momentum * (batch.variance * unbiased - old.variance));
  }
  __device__ __forceinline__ void count_batch() const {
    if (batches && item_index() == 0) atomicAdd(reinterpret_cast<unsigned long long*>(batches), 1);
  }
  __device__ __forceinline__ Coefficients coefficients(const Spread& spread, float2 affine) const {
    const float inverse = 1.f / sqrtf(float(spread.variance + epsilon)), scale = inverse * affine.x;
    const float lost = float(spread.mean - float(spread.mean));
    return {float(spread.mean), scale, affine.y - lost * scale, inverse};
  }
};

// With a residual and a ReLU, `passed` has one byte per pack that says which values were positive; then the backward
// pass needs no residual.
struct Tensors {
  const void *x, *residual, *grad;
  uint8_t* passed;
  Coefficients* coefficients;
  void *out, *grad_residual;
};

// One pack of each input.
template <typename P, bool kResidual>
struct Loaded {
  Fetched<P> x, residual, grad;
  int passed;

  __device__ __forceinline__ static Loaded with(const Fetched<P>& x, const Tensors& t, int64_t at, bool backward) {
    Loaded loaded;
    loaded.x = x;
    if (kResidual) loaded.residual = read_pack<P>(t.residual, at);
    if (backward) loaded.grad = read_pack<P>(t.grad, at);
    if (backward) loaded.passed = t.passed ? t.passed[at] : -1;
    return loaded;
  }
  __device__ __forceinline__ static Loaded at(const Tensors& t, int64_t at, bool backward) {
    return with(read_pack<P>(t.x, at), t, at, backward);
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

  template <typename Act, int kChannels>
  __device__ __forceinline__ void write_output(Act activation, const Coefficients (&k)[kChannels], const Tensors& t,
                                               int64_t at) const {
    P out;
    int positive = 0;
#pragma unroll
    for (int i = 0; i < kValues<P>; ++i) {
      const float value = z(i, k[i % kChannels]);
      out.at[i] = activation(value), positive |= !(value <= 0.f) << i;
    }
    write_pack(t.out, at, out);
    if (kResidual && t.passed) t.passed[at] = uint8_t(positive);
  }

  template <typename Act, int kChannels>
  __device__ __forceinline__ void write_gradients(Act activation, const Coefficients (&k)[kChannels],
                                                  const Correction (&correction)[kChannels], const Tensors& t,
                                                  int64_t at) const {
    P of_x, of_z;
#pragma unroll
    for (int i = 0; i < kValues<P>; ++i) {
      const int c = i % kChannels;
      const float dz = grad_z(activation, i, k[c]);
      of_z.at[i] = dz;
      of_x.at[i] = __fmaf_rn(k[c].scale, dz, __fmaf_rn(correction[c].slope, centred(i, k[c]), correction[c].constant));
    }
    write_pack(t.out, at, of_x);
    if (t.grad_residual) write_pack(t.grad_residual, at, of_z);
  }
};

// The sums of x and its square. A thread adds up distances from its own first value, so a large mean costs float32 no
// precision.
template <typename P, int kChannels>
struct Moments {
  float origin[kChannels] = {}, first[kChannels] = {}, second[kChannels] = {};

  __device__ __forceinline__ void add(const Fetched<P>& pack, bool is_first) {
#pragma unroll
    for (int i = 0; i < kValues<P>; ++i) {
      const int c = i % kChannels;
      if (i == c && is_first) origin[c] = pack[i];
      const float distance = pack[i] - origin[c];
      first[c] += distance, second[c] = __fmaf_rn(distance, distance, second[c]);
    }
  }
  __device__ __forceinline__ Sums of(int c, int packs) const {
    const double n = packs * (kValues<P> / kChannels);
    return {n * origin[c] + first[c], second[c] + origin[c] * (2.0 * first[c] + n * origin[c])};
  }
};

// The sums of dz and of dz * (x - mean).
template <int kChannels>
struct GradientSums {
  float first[kChannels] = {}, second[kChannels] = {};

  // Returns dz.
  template <typename P, bool kResidual, typename Act>
  __device__ __forceinline__ P add(Act activation, const Loaded<P, kResidual>& in, const Coefficients (&k)[kChannels]) {
    P of_z;
#pragma unroll
    for (int i = 0; i < kValues<P>; ++i) {
      const int c = i % kChannels;
      const float dz = in.grad_z(activation, i, k[c]);
      first[c] += dz, second[c] = __fmaf_rn(dz, in.centred(i, k[c]), second[c]), of_z.at[i] = dz;
    }
    return of_z;
  }
  __device__ __forceinline__ Sums of(int c) const { return {first[c], second[c]}; }
};

}  // namespace amnn
