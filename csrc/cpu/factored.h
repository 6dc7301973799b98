// Sums of a low-rank table as int8 dot products (AVX-512 VNNI), from the planes of amnn/kernels/factorization.py.
//
// Activations are expanded once, to [pixel][group][plane][channel] with 128 added, because the instruction takes one
// unsigned operand; the weights' sums take that off again. It adds without saturating and so does everything here,
// so a result that fits an int32 is exact. Two dot products per clock bound the speed.
#pragma once
#include <memory>

#include "vectors.h"

#ifdef __AVX512BW__
#include <immintrin.h>
#endif

namespace amnn {

struct Factors {
  const uint32_t* planes;  // [operand][plane / 4][256], four planes a word
  Centres centres;
  int constant;  // that the centres leave out of each entry
  int widths[kLevels];
};

#ifdef __AVX512BW__

inline bool has_dot_products() { return __builtin_cpu_supports("avx512vnni"); }

class Features {
 public:
  static constexpr int kPixels = 8;  // times two vectors of outputs

  Features(int threads, const Geometry& shape, const uint8_t* x, const Factors& factors)
      : shape_(shape), factors_(factors), quads_(ceil_div(shape.group_channels(), 4)) {
    for (int width : factors.widths) width_ += width;
    const int channels = shape.group_channels(), packs = ceil_div(width_, 4);
    const int64_t runs = shape.in_pixels() * shape.groups;
    words_.reset(new uint32_t[runs * width_ * quads_]);
    index_sums_.reset(new int[runs]);
    const uint32_t* planes = factors.planes;
#pragma omp parallel for num_threads(threads)
    for (int64_t run = 0; run < runs; ++run) {
      __m512i sums = _mm512_setzero_si512();
      for (int c = 0; c < channels; c += 16) {
        const __mmask16 present = (1u << lesser(16, channels - c)) - 1;
        const __m512i indices = _mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(present, x + run * channels + c));
        sums = _mm512_add_epi32(sums, indices);
        for (int pack = 0; pack < packs; ++pack) {
          Words four = Words(_mm512_i32gather_epi32(indices, planes + pack * kTableSide, 4)) ^ 0x80808080u;
          for (int plane = 4 * pack; plane < lesser(width_, 4 * pack + 4); ++plane, four >>= 8)
            _mm_mask_storeu_epi32(&words_[(run * width_ + plane) * quads_ + c / 4],
                                  (1u << lesser(4, quads_ - c / 4)) - 1, _mm512_cvtepi32_epi8(__m512i(four)));
        }
      }
      index_sums_[run] = _mm512_reduce_add_epi32(sums);
    }
  }

  // The features of 32 outputs' weights: [level][tap][plane][quad][2 lines], then what to take off each sum.
  void pack_weights(const uint8_t* const* weights, std::vector<Line>& lines) const {
    const int channels = shape_.group_channels();
    const int8_t* planes = reinterpret_cast<const int8_t*>(factors_.planes + ceil_div(width_, 4) * kTableSide);
    lines.assign(2 * (shape_.taps() * width_ * quads_ + 1), Line{});
    for (int lane = 0; lane < 2 * kLineWords; ++lane) {
      int8_t* out = reinterpret_cast<int8_t*>(lines.data()) + 4 * lane;
      uint32_t total = 0;
      for (int level = 0, first = 0; level < kLevels; first += factors_.widths[level++]) {
        total <<= 8;
        for (int tap = 0; tap < shape_.taps(); ++tap)
          for (int plane = first; plane < first + factors_.widths[level]; ++plane, out += quads_ * 2 * sizeof(Line))
            for (int c = 0; c < channels; ++c)
              total += out[c / 4 * 2 * sizeof(Line) + c % 4] =
                  planes[(plane / 4 * kTableSide + weights[lane][tap * channels + c]) * 4 + plane % 4];
      }
      total *= 128;
      for (int64_t k = 0; k < shape_.depth(); ++k) total -= factors_.centres.x * weights[lane][k] + factors_.constant;
      std::memcpy(out, &total, sizeof total);
    }
  }

  // `runs` are the positions of kPixels windows' first taps; each gets 32 sums and the sum of its indices.
  __attribute__((target("avx512vnni"), noinline)) void sum(const int64_t* runs, const Line* weights, Line* sums,
                                                           int* windows) const {
    __m512i low[kPixels] = {}, high[kPixels] = {};
    const int64_t run_words = width_ * quads_;
    for (int level = 0, first = 0; level < kLevels; first += factors_.widths[level++]) {
      const int words = factors_.widths[level] * quads_;
#pragma GCC unroll 8
      for (int p = 0; p < kPixels; ++p) low[p] = _mm512_slli_epi32(low[p], 8), high[p] = _mm512_slli_epi32(high[p], 8);
      for (int tap = 0; words && tap < shape_.taps(); ++tap) {
        const uint32_t* x = &words_[shape_.tap_offset(tap) * shape_.groups * run_words + first * quads_];
        for (int word = 0; word < words; ++word, weights += 2) {
          const __m512i a = __m512i(weights[0].vectors[0]), b = __m512i(weights[1].vectors[0]);
#pragma GCC unroll 8
          for (int p = 0; p < kPixels; ++p) {
            const __m512i features = _mm512_set1_epi32(x[runs[p] * run_words + word]);
            low[p] = _mm512_dpbusd_epi32(low[p], features, a), high[p] = _mm512_dpbusd_epi32(high[p], features, b);
          }
        }
      }
    }
    for (int p = 0; p < kPixels; ++p) windows[p] = 0;
    for (int tap = 0; tap < shape_.taps(); ++tap) {
      const int* index_sums = &index_sums_[shape_.tap_offset(tap) * shape_.groups];
      for (int p = 0; p < kPixels; ++p) windows[p] += index_sums[runs[p]];
    }
#pragma GCC unroll 8
    for (int p = 0; p < kPixels; ++p) {
      const uint32_t left_out = factors_.centres.w * windows[p];
      sums[2 * p].vectors[0] = Words(low[p]) - weights[0].vectors[0] + left_out;
      sums[2 * p + 1].vectors[0] = Words(high[p]) - weights[1].vectors[0] + left_out;
    }
  }

 private:
  const Geometry shape_;
  const Factors factors_;
  int quads_, width_ = 0;
  std::unique_ptr<uint32_t[]> words_;
  std::unique_ptr<int[]> index_sums_;
};

#else

class Features;

inline bool has_dot_products() { return false; }

#endif

}  // namespace amnn
