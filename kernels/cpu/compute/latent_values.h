// Latent attention's values are its keys, so its cache holds only the keys' layout of kv_cache.h.
// Attention turns a segment into the values' layout when it comes to it. No value changes.
//
// In both layouts 32 dimensions of a group's 16 positions lie together, and the two differ by a
// rotation of the bits of an element's index. Interleaving two halves rotates them by one.
#pragma once

#include "tile.h"

namespace samebit {
namespace {

// Lane i of the result is lane `source(i, lanes)` of `a` followed by `b`.
template <int (*source)(int, int), int... Lanes, class R>
SAMEBIT_INLINE R shuffle(R a, R b) {
  constexpr int kCount = sizeof a / sizeof a[0];
  if constexpr (sizeof...(Lanes) < kCount) {
    return shuffle<source, Lanes..., sizeof...(Lanes)>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, source(Lanes, kCount)...);
#else
    return __builtin_shuffle(a, b, R{source(Lanes, kCount)...});
#endif
  }
}

constexpr int low_halves(int i, int lanes) { return i / 2 + i % 2 * lanes; }
constexpr int high_halves(int i, int lanes) { return low_halves(i, lanes) + lanes / 2; }
constexpr int middles_swapped(int i, int) { return i / 4 * 4 + i % 2 * 2 + i / 2 % 2; }

// [Height][Width] units become [Width][Height].
template <class Unit, int Height, int Width, class Finish>
SAMEBIT_INLINE void transpose(void* to, const void* from, Finish finish) {
  using R = typename Simd<Unit, SAMEBIT_REGISTER_BYTES / sizeof(Unit)>::Type;
  constexpr int kHalf = Height * Width * sizeof(Unit) / sizeof(R) / 2;
  R x[2][2 * kHalf];
  SAMEBIT_UNROLL for (int i = 0; i < 2 * kHalf; ++i) {
    std::memcpy(&x[0][i], static_cast<const char*>(from) + i * sizeof(R), sizeof(R));
  }
  constexpr int kPasses = __builtin_ctz(Height);
  SAMEBIT_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
    SAMEBIT_UNROLL for (int i = 0; i < kHalf; ++i) {
      const R a = x[pass % 2][i], b = x[pass % 2][kHalf + i];
      x[1 - pass % 2][2 * i] = shuffle<low_halves>(a, b);
      x[1 - pass % 2][2 * i + 1] = shuffle<high_halves>(a, b);
    }
  }
  SAMEBIT_UNROLL for (int i = 0; i < 2 * kHalf; ++i) {
    store_register(static_cast<char*>(to) + i * sizeof(R), finish(x[kPasses % 2][i]));
  }
}

// The first `dim` dimensions of one group.
template <class T>
void keys_to_values(T* values, const T* keys, Index dim) {
  for (Index at = 0; at < dim * kGroup; at += kPanel * kGroup) {
    if constexpr (kIsBFloat16<T>) {
      // A unit is two dimensions of two positions, and is transposed in itself too.
      using Halves = Simd<uint16_t, SAMEBIT_REGISTER_BYTES / 2>::Type;
      transpose<uint64_t, kPanel / 2, kGroup / 2>(values + at, keys + at, [](auto x) {
        return shuffle<middles_swapped>((Halves)x, (Halves)x);
      });
    } else if constexpr (sizeof(T) == 2) {
      transpose<uint16_t, kPanel, kGroup>(values + at, keys + at, [](auto x) { return x; });
    } else {
      transpose<uint32_t, kPanel, kGroup>(values + at, keys + at, [](auto x) { return x; });
    }
  }
}

}  // namespace
}  // namespace samebit
