// Vector types as wide as the instruction set that this build targets: AVX-512, AVX2 or 16 portable bytes.
#pragma once
#include <cstring>
#include <vector>

#include "../kernels.h"

namespace amnn {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Words = uint32_t __attribute__((vector_size(kVectorBytes), may_alias));
using Shorts8 = uint16_t __attribute__((vector_size(16), may_alias));

constexpr int64_t kParallelValues = 1 << 15;  // smaller tensors are not worth waking threads for

// One cache line of 16 words.
constexpr int kLineWords = 16;
constexpr int kLineVectors = 64 / kVectorBytes;
union alignas(64) Line {
  Words vectors[kLineVectors];
  uint32_t words[kLineWords];
};

// Lines for one line per activation index. The spare ones keep equal indices of neighbouring arrays out of one cache
// set.
constexpr int kPaddedLines = kTableSide + 5;

// Keeps the compiler from gathering table indices into vectors, which costs more than it saves.
AMNN_INLINE size_t scalar(size_t index) {
  asm("" : "+r"(index));
  return index;
}

#ifdef __clang__
#define AMNN_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define AMNN_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Shorts8{__VA_ARGS__})
#endif

// Three rounds of interleaving transpose an 8 x 8 block.
AMNN_INLINE void transpose(Shorts8 (&block)[8]) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Shorts8 next[8];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      next[2 * i] = AMNN_SHUFFLE(block[i], block[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      next[2 * i + 1] = AMNN_SHUFFLE(block[i], block[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) block[i] = next[i];
  }
}

}  // namespace amnn
