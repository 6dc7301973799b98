// Reflection padding of [plane][height][width][inner], where `inner` is 1 for NCHW and the channels for NHWC.
//
// Both passes gather, so they need neither atomics nor shared memory and planes may have any size. A thread writes
// 16 bytes at a time: channels of one pixel or, in NCHW, a run of up to two rows. Memory bounds the speed.
#include "packs.cuh"

namespace amnn {
namespace {

constexpr int kPacksPerThread = 2;

// Of the tensor that is written. `inner` counts packs; `in_*` are the sizes of the tensor that is read.
struct Sizes {
  Divisor height, width, inner;
  int64_t values;
  int in_height, in_width;
  Padding pad;
};

// The position of the input that a position of the output copies.
__device__ __forceinline__ int mirrored(int position, int before, int size) {
  return size - 1 - abs(size - 1 - abs(position - before));
}

// Calls use(position) for each position of the output that copies this one of the input.
template <typename Use>
__device__ __forceinline__ void for_copies(int position, int before, int after, int size, Use use) {
  if (position > 0 && position <= before) use(before - position);
  use(before + position);
  if (position < size - 1 && position >= size - 1 - after) use(before + 2 * (size - 1) - position);
}

// Whether padding copies this position of the input.
__device__ __forceinline__ bool is_mirrored(int position, int before, int after, int size) {
  return position <= before || position + 1 >= size - after;
}

template <typename P>
__device__ __forceinline__ P sum_of_copies(const Sizes& s, const P* in, int64_t plane, int h, int w, int64_t inner) {
  float sums[kValues<P>] = {};
  for_copies(h, s.pad.top, s.pad.bottom, int(s.height.value), [&](int row) {
    for_copies(w, s.pad.left, s.pad.right, int(s.width.value), [&](int column) {
      const P pack = in[((plane * s.in_height + row) * s.in_width + column) * s.inner.value + inner];
#pragma unroll
      for (int i = 0; i < kValues<P>; ++i) sums[i] += float(pack.at[i]);
    });
  });
  P result;
#pragma unroll
  for (int i = 0; i < kValues<P>; ++i) result.at[i] = sums[i];
  return result;
}

// Where a pack starts in the tensor that is written.
struct Place {
  int64_t plane, inner;
  int h, w;
};

// Writes finish(place, read(place)) to this thread's packs, which in `kRows` run along the rows. `read` has no
// branches, so all its loads are in flight together.
template <bool kRows, typename P, typename Read, typename Finish>
__device__ __forceinline__ void fill_packs(const Sizes& s, P* out, Read read, Finish finish) {
  const int64_t first = int64_t(blockIdx.x) * kThreads * kPacksPerThread + threadIdx.x, packs = s.values / kValues<P>;
  Place places[kPacksPerThread];
  P made[kPacksPerThread];
#pragma unroll
  for (int n = 0; n < kPacksPerThread; ++n) {
    int64_t at = lesser(first + n * kThreads, packs - 1) * (kRows ? kValues<P> : 1);
    const int64_t inner = kRows ? 0 : s.inner.split(at);
    const int w = int(s.width.split(at)), h = int(s.height.split(at));
    places[n] = {at, inner, h, w};
  }
#pragma unroll
  for (int n = 0; n < kPacksPerThread; ++n) made[n] = read(places[n]);
#pragma unroll
  for (int n = 0; n < kPacksPerThread; ++n) made[n] = finish(places[n], made[n]);
#pragma unroll
  for (int n = 0; n < kPacksPerThread; ++n)
    if (first + n * kThreads < packs) out[first + n * kThreads] = made[n];
}

template <typename P, bool kBackward>
__global__ void pad_pixels(Sizes s, const P* in, P* out) {
  fill_packs<false>(
      s, out,
      [&](const Place& at) {
        const int row = kBackward ? at.h + s.pad.top : mirrored(at.h, s.pad.top, s.in_height);
        const int column = kBackward ? at.w + s.pad.left : mirrored(at.w, s.pad.left, s.in_width);
        return in[((at.plane * s.in_height + row) * s.in_width + column) * s.inner.value + at.inner];
      },
      [&](const Place& at, const P& own) {
        const bool more = kBackward && (is_mirrored(at.h, s.pad.top, s.pad.bottom, int(s.height.value)) ||
                                        is_mirrored(at.w, s.pad.left, s.pad.right, int(s.width.value)));
        return more ? sum_of_copies(s, in, at.plane, at.h, at.w, at.inner) : own;
      });
}

template <typename P>
using ValueOf = std::remove_reference_t<decltype(P{}.at[0])>;

// Rows are at least a pack wide, and whole packs fill the tensor.
template <typename P>
__global__ void pad_rows(Sizes s, const P* packs, P* out) {
  const auto* in = reinterpret_cast<const ValueOf<P>*>(packs);
  const int width = int(s.width.value), height = int(s.height.value);
  fill_packs<true>(
      s, out,
      [&](const Place& at) {
        const int w = at.w, next_h = at.h + 1 == height ? 0 : at.h + 1;
        const auto in_row = [&](int64_t p, int row) {
          return in + (p * s.in_height + mirrored(row, s.pad.top, s.in_height)) * s.in_width;
        };
        const auto *row = in_row(at.plane, at.h), *next_row = in_row(at.plane + (next_h == 0), next_h);
        P result;
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) {
          const bool wraps = w + i >= width;
          result.at[i] = (wraps ? next_row : row)[mirrored(w + i - (wraps ? width : 0), s.pad.left, s.in_width)];
        }
        return result;
      },
      [](const Place&, const P& pack) { return pack; });
}

// Rows are whole packs.
template <typename P>
__global__ void fold_rows(Sizes s, const P* packs, P* out) {
  const auto* in = reinterpret_cast<const ValueOf<P>*>(packs) + s.pad.left;
  const int last = int(s.width.value) - 1;
  fill_packs<true>(
      s, out,
      [&](const Place& at) {
        const auto* run = in + (at.plane * s.in_height + at.h + s.pad.top) * s.in_width + at.w;
        P own;
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) own.at[i] = run[i];
        return own;
      },
      [&](const Place& at, const P& own) {
        const int w = at.w;
        float sums[kValues<P>];
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) sums[i] = float(own.at[i]);
        for_copies(at.h, s.pad.top, s.pad.bottom, int(s.height.value), [&](int copy) {
          const auto* row = in + (at.plane * s.in_height + copy) * s.in_width;
          if (copy != at.h + s.pad.top)
#pragma unroll
            for (int i = 0; i < kValues<P>; ++i) sums[i] += float(row[w + i]);
          const auto *left = row - w, *right = row + (2 * last - w);
#pragma unroll
          for (int i = 0; i < kValues<P>; ++i) {
            if (i > greater(s.pad.left, s.pad.right)) break;  // values further from a pack's ends are never mirrored
            const int j = kValues<P> - 1 - i;
            sums[i] += unsigned(w + i - 1) < unsigned(s.pad.left) ? float(left[-i]) : 0.f;
            sums[j] += unsigned(last - 1 - w - j) < unsigned(s.pad.right) ? float(right[-j]) : 0.f;
          }
        });
        P result;
#pragma unroll
        for (int i = 0; i < kValues<P>; ++i) result.at[i] = sums[i];
        return result;
      });
}

}  // namespace

// Writes `out`: the padded tensor, or with `backward` the input's gradient. Both tensors are aligned to 16 bytes.
AMNN_EXPORT int reflection_pad(const Device& device, const void* in, const Padding& pad, const Image& out,
                               bool backward) {
  const int values = pack_values(out.dtype), inner = out.channels_last ? out.channels : 1, sign = backward ? 1 : -1;
  const int64_t total = out.pixels() * out.channels;
  const bool by_rows = inner == 1 && out.width >= values && (backward ? out.width : total) % values == 0;
  const bool packed = by_rows || inner % values == 0;
  const Sizes sizes{out.height,
                    out.width,
                    packed && !by_rows ? inner / values : inner,
                    total,
                    out.height + sign * (pad.top + pad.bottom),
                    out.width + sign * (pad.left + pad.right),
                    pad};
  return with_pack(out.dtype, packed, [&](auto pack) {
    using P = decltype(pack);
    const auto kernel =
        by_rows ? (backward ? fold_rows<P> : pad_rows<P>) : (backward ? pad_pixels<P, true> : pad_pixels<P, false>);
    return launch(device, kernel, ceil_div<int64_t>(total / kValues<P>, kPacksPerThread * kThreads), kThreads, 0, sizes,
                  static_cast<const P*>(in), static_cast<P*>(out.data));
  });
}

}  // namespace amnn
