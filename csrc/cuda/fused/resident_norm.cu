// BatchNorm in training as one kernel a pass, for x [row][channel] of up to a few times the GPU's shared memory.
//
// Each multiprocessor runs one block, which takes a tile of 32 channels and every so many rows. It sums its packs and
// keeps as many as fit in shared memory. All blocks then meet, each adds up its tile's sums, and it writes its results.
// Memory bounds the speed and, for the smallest tensors, that meeting does.
#include "resident_norm.cuh"

#include <cooperative_groups.h>

namespace amnn {
namespace {

constexpr int kBlock = 512, kWarps = kBlock / kWarp, kTile = kWarp;
constexpr int kFewestPacks = 2, kMostPacks = 128;  // of a thread
constexpr int kKeptBytes = 176 << 10;              // what is left is the L1 cache, which holds the loads in flight
constexpr int kOwnBytes = 9 << 10;                 // of shared memory, for the sums and coefficients

struct Tiling {
  int tiles, chunks, kept;
  int64_t hop, packs;  // rows between the packs of a thread, and the most packs that one has
  double share, unbiased;

  // A thread keeps its first `kept` packs of each of `tensors` tensors.
  Tiling(const Device& device, const Plan& plan, int tensors) : tiles(ceil_div(plan.norm.channels, kTile)) {
    const int rows = kBlock * plan.values / kTile;
    chunks = int(lesser<int64_t>(ceil_div<int64_t>(plan.length, rows * kFewestPacks),
                                 greater(1, device.multiprocessors / tiles)));
    hop = rows * chunks, packs = ceil_div(plan.length, hop);
    kept = int(lesser<int64_t>(packs, lesser(kKeptBytes, device.shared_bytes - kOwnBytes) / bytes(tensors)));
    share = 1.0 / plan.length, unbiased = plan.length / (plan.length - 1.0);
  }

  static int bytes(int packs) { return packs * kBlock * sizeof(uint4); }
};

// The packs of a thread, from the last row to the first: the kernel before has left the last in the L2 cache.
template <typename P>
struct Share : Run {
  static constexpr int kChannels = kValues<P>, kLanes = kTile / kChannels;
  int tile, chunk, column;
  int channel;  // that the thread finishes, if it is in the first warp; or else -1

  __device__ __forceinline__ Share(const Plan& plan, const Tiling& tiling)
      : tile(blockIdx.x % tiling.tiles),
        chunk(blockIdx.x / tiling.tiles),
        column(tile * kLanes + threadIdx.x % kLanes) {
    const int row = (chunk * kBlock + threadIdx.x) / kLanes, rows = int(plan.length), hop = int(tiling.hop);
    count = column < plan.row_packs && row < rows ? (rows - row - 1) / hop + 1 : 0;
    first = int64_t(rows - 1 - row) * plan.row_packs + column, stride = -tiling.hop * plan.row_packs;
    channel = tile * kTile + threadIdx.x;
    if (threadIdx.x >= kTile || channel >= plan.norm.channels) channel = -1;
  }

  // Packs `end - 1` down to `begin`.
  __device__ __forceinline__ Run reversed(int begin, int end) const {
    return {first + (end - 1) * stride, -stride, end - begin};
  }

  // The total of own(c) over all threads of all blocks, in a fixed order, for the thread that finishes that channel.
  template <typename Own>
  __device__ __forceinline__ Sums total(const Tiling& tiling, Own own, Sums* all) const {
    __shared__ Sums warps[kWarps][kTile];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const auto over_warps = [&] {
      __syncthreads();
      Sums sum{};
      if (warp == 0)
        for (int i = 0; i < kWarps; ++i) sum.add(warps[i][lane]);
      return sum;
    };
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      Sums sum = own(c);
#pragma unroll
      for (int distance = kLanes; distance < kWarp; distance *= 2)
        sum.add({__shfl_xor_sync(kAllLanes, sum.first, distance), __shfl_xor_sync(kAllLanes, sum.second, distance)});
      if (lane < kLanes) warps[warp][lane * kChannels + c] = sum;
    }
    Sums sum = over_warps();
    if (warp == 0) all[blockIdx.x * kTile + lane] = sum;
    cooperative_groups::this_grid().sync();
    sum = {};
#pragma unroll 4
    for (int i = warp; i < tiling.chunks; i += kWarps) sum.add(all[(i * tiling.tiles + tile) * kTile + lane]);
    warps[warp][lane] = sum;
    return over_warps();
  }

  // Hands what the first warp has made of each channel to the threads that hold this channel.
  template <typename T>
  __device__ __forceinline__ void hand_out(const T& made, T (&own)[kChannels]) const {
    __shared__ T shared[kTile];
    if (threadIdx.x < kTile) shared[threadIdx.x] = made;
    __syncthreads();
#pragma unroll
    for (int c = 0; c < kChannels; ++c) own[c] = shared[threadIdx.x % kLanes * kChannels + c];
  }
};

template <typename P, bool kResidual, typename Act>
__global__ void __launch_bounds__(kBlock, 1)
    forward(Act activation, Plan plan, Tiling tiling, Parameters p, Tensors t, Sums* sums) {
  using In = Loaded<P, kResidual>;
  const Share<P> share(plan, tiling);
  Fetched<P>* const kept = dynamic_shared<Fetched<P>>() + threadIdx.x;
  const float2 affine = p.affine(greater(share.channel, 0));
  const bool writes = share.chunk == 0 && share.channel >= 0;
  const Spread old = writes ? p.running(share.channel) : Spread{};
  p.count_batch();

  Moments<P, kValues<P>> moments;
  int slot = 0;
  share.template visit<2 * kUnroll>([&](int64_t at) { return read_pack<P>(t.x, at); },
                                    [&](int64_t at, const Fetched<P>& pack) {
                                      moments.add(pack, at == share.first);
                                      if (slot < tiling.kept) kept[slot++ * kBlock] = pack;
                                    });
  const Spread batch =
      Spread::of(share.total(tiling, [&](int c) { return moments.of(c, share.count); }, sums), tiling.share);
  Coefficients made{}, k[kValues<P>];
  if (share.channel >= 0) made = p.coefficients(batch, affine);
  share.hand_out(made, k);
  if (writes) t.coefficients[plan.place(share.channel)] = made, p.move(share.channel, old, batch, tiling.unbiased);

  const auto write = [&](int64_t at, const In& in) { in.write_output(activation, k, t, at); };
  share.reversed(slot, share.count).visit([&](int64_t at) { return In::at(t, at, false); }, write);
  share.reversed(0, slot).visit([&](int64_t at) { return In::with(kept[--slot * kBlock], t, at, false); }, write);
}

// Keeps x and dz.
template <typename P, bool kResidual, typename Act>
__global__ void __launch_bounds__(kBlock, 1)
    backward(Act activation, Plan plan, Tiling tiling, Tensors t, Sums* sums, float* parameter_grads) {
  using In = Loaded<P, kResidual>;
  const Share<P> share(plan, tiling);
  Fetched<P>* const kept = dynamic_shared<Fetched<P>>() + threadIdx.x;
  const Coefficients own = t.coefficients[plan.place(greater(share.channel, 0))];
  Coefficients k[kValues<P>];
  plan.fetch(t.coefficients, lesser(share.column, plan.row_packs - 1), k);

  GradientSums<kValues<P>> gradients;
  int slot = 0;
  const auto read = [&](int64_t at) { return In::at(t, at, true); };
  share.visit(read, [&](int64_t, const In& in) {
    const P of_z = gradients.add(activation, in, k);
    if (slot < tiling.kept) kept[2 * slot * kBlock] = in.x, write_pack(kept, (2 * slot++ + 1) * kBlock, of_z);
  });
  const Sums total = share.total(tiling, [&](int c) { return gradients.of(c); }, sums);
  Correction correction[kValues<P>];
  share.hand_out(
      Correction::of({own.scale * total.first, own.scale * total.second}, tiling.share, own.inverse_deviation),
      correction);
  if (share.chunk == 0 && share.channel >= 0) {
    parameter_grads[share.channel] = float(total.second * own.inverse_deviation);
    parameter_grads[plan.norm.channels + share.channel] = float(total.first);
  }

  share.reversed(slot, share.count).visit(read, [&](int64_t at, const In& in) {
    in.write_gradients(activation, k, correction, t, at);
  });
  share.reversed(0, slot).visit(
      [&](int64_t) {
        --slot;
        return Loaded<P, false>{kept[2 * slot * kBlock], {}, kept[(2 * slot + 1) * kBlock], -1};
      },
      [&](int64_t at, const Loaded<P, false>& in) {
        in.write_gradients(Activation<false>{NAN}, k, correction, t, at);
      });
}

// Calls body(pack, residual, activation, start), where start(kernel, arguments...) launches the kernel.
template <typename Body>
int with_tiling(const Device& device, const Plan& plan, int tensors, bool residual, int activation, Body body) {
  const Norm& norm = plan.norm;
  if (norm.groups || !norm.channels_last || !norm.packed || !norm.measured) return kNotResident;
  if (2 * norm.channels <= kTile) return kNotResident;  // half the lanes would idle
  const Tiling tiling(device, plan, tensors);
  if (2 * tiling.tiles > device.multiprocessors || tiling.packs > kMostPacks) return kNotResident;
  return with_variant(norm, residual, activation, [&](auto pack, auto, auto adds, auto function) -> int {
    if constexpr (kValues<decltype(pack)> == 1)
      return kNotResident;
    else
      return body(pack, adds, function, [&](auto kernel, auto... arguments) {
        return launch_as(kTogether, device, kernel, tiling.tiles * tiling.chunks, kBlock,
                         Tiling::bytes(tensors * tiling.kept), function, plan, tiling, arguments...);
      });
  });
}

}  // namespace

int64_t resident_sum_count(const Device& device) { return device.multiprocessors * kTile; }

int resident_norm(const Device& device, const Plan& plan, const Parameters& p, const Tensors& t, Sums* sums) {
  return with_tiling(device, plan, 1, t.residual, plan.norm.activation,
                     [&](auto pack, auto adds, auto act, auto start) {
                       return start(forward<decltype(pack), adds.value, decltype(act)>, p, t, sums);
                     });
}

int resident_norm_backward(const Device& device, const Plan& plan, int activation, const Tensors& t, Sums* sums,
                           float* parameter_grads) {
  return with_tiling(device, plan, 2, t.residual, activation, [&](auto pack, auto adds, auto act, auto start) {
    using Act = decltype(act);
    return start(backward < decltype(pack), adds.value && kNeedsZ<Act>, Act >, t, sums, parameter_grads);
  });
}

}  // namespace amnn
