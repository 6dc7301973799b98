// Quantizes weights that have one grid for each output, and makes a start on the input's range in the same launch.
//
// A block takes one output's weights, which it reads twice: for their extremes, and then from the cache. Further blocks
// take the input. Memory bounds the speed of large layers, and the launch that of others.
#include <array>

#include "octets.cuh"
#include "ranges.cuh"

namespace amnn {
namespace {

constexpr int kManyOutputs = 8192;  // short ones, as attention has them, are then better not given a block each

// The first pass over the input, or the only one if a single block takes it all.
struct InputPass {
  InputRange range{};
  int64_t length = 0;
  int blocks = 0;

  explicit InputPass(const InputRange* input) {
    if (!input) return;
    range = *input;
    if (!range.moves()) range.values = {range.move.motion.bounds, 2, kFloat32};
    length = part_length(range.values.count);
    blocks = length < range.values.count ? int(ceil_div(range.values.count, length)) : 1;
  }

  __device__ __forceinline__ void run(int block) const {
    const Values& values = range.values;
    const int64_t begin = block * length;
    const Extremes e = block_extremes(values.data, values.dtype, begin, lesser(values.count, begin + length));
    if (threadIdx.x != 0) return;
    if (blocks > 1)
      StorePair{range.pairs}(block, e);
    else if (range.moves())
      range.move(0, e);
    else
      range.move.fit(0, e);
  }

  int finish(const Device& device) const {
    return blocks > 1 ? move_range(device, {range.pairs, 2 * blocks, kFloat32}, nullptr, range.move) : 0;
  }
};

// Rounds an output whose weights lie in whole octets, in the order of their indices.
template <typename T>
__device__ __forceinline__ void round_dense_output(const T* weights, int octets, const Grid& grid, const Coded& out) {
  const int64_t first = int64_t(blockIdx.x) * octets;
  const Pack<T, kOctet>* packs = reinterpret_cast<const Pack<T, kOctet>*>(weights) + first;
  uint2* indices = reinterpret_cast<uint2*>(out.indices) + first;
  uint8_t* clipped = out.clipped + first;
  const EvenRounding rounding(grid, out.format);
#pragma unroll 2
  for (int octet = threadIdx.x; octet < octets; octet += blockDim.x) {
    const Pack<T, kOctet> pack = packs[octet];
    float values[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) values[i] = float(pack.at[i]);
    uint32_t words[2];
    clipped[octet] = uint8_t(rounding.round(values, words));
    indices[octet] = {words[0], words[1]};
  }
}

template <Rounding kRounding>
__device__ __forceinline__ void round_output(const Image& w, const Grid& grid, const Coded& out, ColumnSums* sums) {
  constexpr bool kChoosesColumns = kRounding == kByColumns;
  const SearchTree* tree = planted_tree<kRounding>(out.stairs);
  const int64_t output = blockIdx.x, depth = w.plane() * w.channels;
  const int taps = int(w.plane()), octets = ceil_div(w.channels, kOctet);
  ColumnSums own{};
  for (int item = threadIdx.x; item < taps * octets; item += blockDim.x) {
    const int tap = item / octets, channel = (item - tap * octets) * kOctet, count = w.channels - channel;
    const int64_t first = w.channels_last ? int64_t(tap) * w.channels + channel : int64_t(channel) * taps + tap;
    float values[kOctet];
    load_floats(w.data, w.dtype, output * depth + first, w.channel_stride(), count, values);
    int indices[kOctet], bits;
    round_octet<kRounding>(values, grid, out, tree, indices, bits);
#pragma unroll
    for (int i = 0; i < kOctet; ++i)
      if (kChoosesColumns && i < count) add_column(own, *out.columns, indices[i]);
    store(out.indices + output * depth + int64_t(tap) * w.channels + channel, 1, count, indices);
    out.clipped[output * taps * octets + item] = uint8_t(bits & first_bits(count));
  }
  if (!kChoosesColumns) return;
  own = {block_sum(own.at_zero), block_sum(own.levels)};
  if (threadIdx.x == 0) sums[output] = own;
}

template <Rounding kRounding, bool kIsDense = false>
__global__ void quantize_output(Image w, FitGrid fit, Coded out, ColumnSums* sums, InputPass input) {
  await_earlier_kernels();
  if (blockIdx.x >= w.batch) return input.run(blockIdx.x - w.batch);
  const int64_t output = blockIdx.x, depth = w.plane() * w.channels;
  const Extremes e = block_extremes(w.data, w.dtype, output * depth, (output + 1) * depth);
  if (threadIdx.x == 0) fit(output, e);
  __syncthreads();
  const Grid grid = fit.grids[output];
  if constexpr (kIsDense) {
    with_float_type(w.dtype, [&](auto* type) {
      round_dense_output(static_cast<decltype(type)>(w.data), int(depth / kOctet), grid, out);
    });
  } else {
    round_output<kRounding>(w, grid, out, sums);
  }
}

}  // namespace

int quantize_outputs(const Device& device, const Image& weight, const FitGrid& fit, const Coded& out, ColumnSums* sums,
                     const InputRange* input) {
  const int64_t items = weight.plane() * ceil_div(weight.channels, kOctet);
  if (!sums && items <= kWarp && weight.batch > kManyOutputs) {
    if (input) AMNN_TRY(fit_input(device, *input));
    const Values values{weight.data, weight.pixels() * weight.channels, weight.dtype};
    AMNN_TRY(fit_grids(device, values, weight.batch, nullptr, fit));
    return quantize(device, weight, out);
  }
  const InputPass pass(input);
  const int64_t busy_threads = greater(items, pass.length / kOctet);
  const int threads = int(lesser<int64_t>(kThreads, ceil_div<int64_t>(busy_threads, kWarp) * kWarp));
  const auto evenly = is_dense(weight, {}) ? quantize_output<kEvenly, true> : quantize_output<kEvenly>;
  const auto kernels = std::array{evenly, quantize_output<kByColumns>, quantize_output<kByStairs>};
  AMNN_TRY(launch_early(device, kernels[rounding_of(out)], int64_t(weight.batch) + pass.blocks, threads, 0, weight, fit,
                        out, sums, pass));
  return pass.finish(device);
}

}  // namespace amnn
