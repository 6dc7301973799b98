// How the kernels of channel_norm.cu share out x, which is [image][channel][position] or [image][position][channel].
//
// A thread keeps to one channel, or one pack of channels, so its coefficients and sums stay in registers. Kernels that
// sum walk backwards and elementwise ones forwards, so that each starts with what is still in the L2 cache.
#pragma once
#include "channel_math.cuh"

namespace amnn {

constexpr int kUnroll = 4, kSiluPacks = 16;
constexpr int kPlanePacks = 8;                    // that a lane sums, where channels are planes
constexpr int kFewSummed = 64, kMaxSummed = 256;  // packs that a thread adds up in float32, where channels are last
constexpr int kFewBlocks = 2, kManyBlocks = 6;    // per multiprocessor; the former while threads sum few packs

// BatchNorm has no groups. Without `measured`, it takes its statistics from the running ones.
struct Norm {
  int64_t images, positions;
  int channels, groups, dtype, channels_last, packed, activation, measured;
};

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

// A block takes a chunk of an image's rows and a tile of their packs; in planes, `step` lanes take a chunk of one
// plane.
struct Plan {
  Norm norm;
  int64_t sets;    // images with coefficients of their own
  int64_t images;  // as walked: channels-last BatchNorm is one long image
  int64_t length;  // rows of an image, or packs of a plane
  int64_t chunk, blocks;
  Divisor chunks, channels, tiles, lanes, hop;
  int values, row_packs, step;

  Plan(const Device& device, const Norm& n, bool sums)
      : norm(n), sets(n.groups ? n.images : 1), channels(n.channels), values(pack_values(n.dtype, n.packed)) {
    if (n.channels_last) {
      images = sets, length = n.positions * n.images / sets, row_packs = n.channels / values;
      tiles = ceil_div(row_packs, kWarp), lanes = ceil_div<int64_t>(row_packs, tiles.value);
      step = kThreads / int(lanes.value);
      const auto packs_for = [&](int per_multiprocessor) {
        return ceil_div(
            length, step * greater<int64_t>(1, per_multiprocessor * device.multiprocessors / (images * tiles.value)));
      };
      const int64_t share = packs_for(packs_for(kFewBlocks) <= kFewSummed ? kFewBlocks : kManyBlocks);
      // With SiLU on half-precision packs, instructions bound the speed, so a thread spreads its set-up over more
      // packs.
      const int64_t most = sums ? kMaxSummed : values == 8 && n.activation == kSilu ? kSiluPacks : kUnroll;
      chunk = step * lesser(greater<int64_t>(kUnroll, share), most);
      chunks = ceil_div(length, chunk), blocks = images * chunks.value * tiles.value;
      hop = sums ? step * chunks.value : step;  // summed chunks interleave, so all blocks sweep the memory together
    } else {
      images = n.images, length = n.positions / values, row_packs = 0;
      hop = step = power_of_two_above(ceil_div<int64_t>(length, kUnroll), kWarp);
      chunk = step * (sums ? kPlanePacks : kUnroll), chunks = ceil_div(length, chunk);
      blocks = ceil_div<int64_t>(images * n.channels * chunks.value * step, kThreads);
    }
  }

  int64_t sum_count() const { return images * chunks.value * norm.channels; }

  // A channel's place in a set of coefficients. Neighbouring threads read neighbouring places.
  __device__ __forceinline__ int place(int channel) const {
    return norm.channels_last ? (channel & (values - 1)) * row_packs + (channel >> (__ffs(values) - 1)) : channel;
  }

  // What `all` holds for the channels of a pack, whose first channel has the place `first`.
  template <typename T, typename Index, int kChannels>
  __device__ __forceinline__ void fetch(const T* all, Index first, T (&own)[kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) own[c] = all[first + c * row_packs];
  }
};

// The packs of one thread: `count` of them, `stride` apart.
struct Run {
  int64_t first, stride;
  int count;

  // Calls use(position, read(position)) for each pack in turn, with several reads in flight.
  template <int kAtOnce = kUnroll, typename Read, typename Use>
  __device__ __forceinline__ void visit(Read read, Use use) const {
    int64_t at = first;
#pragma unroll 1
    for (int done = 0; done < count; done += kAtOnce, at += kAtOnce * stride) {
      decltype(read(at)) loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (done + i < count) loaded[i] = read(at + i * stride);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (done + i < count) use(at + i * stride, loaded[i]);
    }
  }
};

template <int kPackValues, bool kChannelsLast, bool kSums>
struct Walk : Run {
  static constexpr int kChannels = kChannelsLast ? kPackValues : 1;
  int64_t sums, coefficients;
  int tile;
  bool inside;

  __device__ __forceinline__ explicit Walk(const Plan& plan) {
    constexpr bool kInterleaved = kSums && kChannelsLast;
    const int channels = plan.norm.channels;
    int64_t image = kSums ? gridDim.x - 1 - blockIdx.x : blockIdx.x, chunk, row;
    int place;
    if (kChannelsLast) {
      int64_t lane = threadIdx.x;
      tile = int(plan.tiles.split(image)), chunk = plan.chunks.split(image);
      place = tile * int(plan.lanes.value) + int(plan.lanes.split(lane));
      inside = place < plan.row_packs && lane < plan.step, row = chunk * (kInterleaved ? plan.step : plan.chunk) + lane;
      first = (image * plan.length + row) * plan.row_packs + place, stride = plan.hop.value * plan.row_packs;
    } else {
      image = (image * kThreads + threadIdx.x) >> (__ffs(plan.step) - 1), chunk = plan.chunks.split(image);
      row = chunk * plan.chunk + (threadIdx.x & (plan.step - 1)), first = image * plan.length + row, stride = plan.step;
      place = int(plan.channels.split(image)), inside = image < plan.images;
    }
    const int64_t end = kInterleaved ? plan.length : lesser(plan.length, (chunk + 1) * plan.chunk);
    count = inside && row < end ? int(plan.hop.quotient(end - row - 1)) + 1 : 0;
    if (kSums) first += (count - 1) * stride, stride = -stride;
    sums = (image * plan.chunks.value + chunk) * channels + (kChannelsLast ? 0 : place);
    coefficients = inside ? (plan.norm.groups ? image * channels : 0) + place : 0;
  }

  // Adds up the threads that share channels and chunk, in a fixed order.
  template <typename Own>
  __device__ __forceinline__ void store_sums(const Plan& plan, Own own, Sums* all) const {
    if (kChannelsLast) {
      __shared__ Sums shared[kChannels][kThreads + 1];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) shared[c][threadIdx.x] = own(c);
      __syncthreads();
      const int lanes = int(plan.lanes.value), c = threadIdx.x % kChannels, column = threadIdx.x / kChannels,
                first_column = tile * lanes;
      if (column >= lanes || first_column + column >= plan.row_packs) return;
      Sums total{};
#pragma unroll 4
      for (int t = column; t < kThreads; t += lanes) total.add(shared[c][t]);
      all[sums + first_column * kChannels + threadIdx.x] = total;
    } else {
      const Sums mine = own(0), total{warp_sum(mine.first, plan.step), warp_sum(mine.second, plan.step)};
      if (inside && (threadIdx.x & (plan.step - 1)) == 0) all[sums] = total;
    }
  }
};

}  // namespace amnn
