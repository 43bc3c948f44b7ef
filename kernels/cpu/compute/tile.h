// The multiply loop that matmuls and attention share: a few rows by 32 columns, held in registers.
//
// Order: each output is one chain of float32 FMAs along the depth, starting from +0. float16 and
// float32 go 0, 1, 2, 3, ...; bfloat16 goes 1, 0, 3, 2, ..., because `vdpbf16ps` does. Lanes are
// columns, so neither the tile's shape nor an output's place in it can change a bit.
#pragma once

#include "formats.h"

namespace samebit {
namespace {

// How many elements along the depth share a lane of packed memory, and so one step.
template <class T>
constexpr Index kStep = kIsBFloat16<T> ? 2 : 1;

// Where element (depth, column) lies in packed memory that is `width` columns wide.
template <class T>
SAMEBIT_INLINE Index packed_index(Index depth, Index column, Index width) {
  return depth / kStep<T> * kStep<T> * width + column * kStep<T> + depth % kStep<T>;
}

// The left operand is packed as [depth / kDepth][row][kDepth], so that a tile reads all its rows
// through one pointer. It is widened once, there, unless the CPU multiplies bfloat16 itself.
template <class T>
struct OperandOf {
  using Type = float;
};
#ifdef SAMEBIT_BF16
template <>
struct OperandOf<BFloat16> {
  using Type = BFloat16;
};
#endif
template <class T>
using Operand = typename OperandOf<T>::Type;

// Stores 32 elements of a left operand that was computed in float32. Only bfloat16 rounds them.
template <class T>
SAMEBIT_INLINE void store_operand(Operand<T>* to, Floats low, Floats high) {
  if constexpr (kIsBFloat16<T>) {
#ifdef SAMEBIT_BF16
    return _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(high.part[0], low.part[0]));
#else
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
      low.part[i] = (FloatRegister)round_to_bfloat16(low.part[i]);
      high.part[i] = (FloatRegister)round_to_bfloat16(high.part[i]);
    }
#endif
  }
  store(to, low);
  store(to + kLanes, high);
}

constexpr int kTileRows = kParts == 1 ? 12 : kParts == 2 ? 6 : 4;

// With narrow registers, a tall tile takes the 32 columns in two passes.
constexpr int kOnePassRows = kParts == 1 ? kTileRows : 2;
template <int Rows>
constexpr int kTileVectors = Rows <= kOnePassRows ? 2 : 1;

SAMEBIT_INLINE Floats fma_of_bfloat16(const Floats& a, const Floats& b, const Floats& c) {
#ifdef SAMEBIT_NO_FMA
  // The product has 16 bits, and for so few, rounding to double first does no harm.
  const auto sum = [](Doubles x, Doubles y, Doubles z) { return x * y + z; };
  SAMEBIT_EACH_PART(Floats, in_doubles(a.part[i], b.part[i], c.part[i], sum));
#else
  return fma(a, b, c);
#endif
}

template <class T, int Rows, int Vectors>
struct Tile {
  Floats sums[Rows][Vectors];

  // `from` is [row][stride] floats, or null for zeros.
  SAMEBIT_INLINE Tile(const float* from, Index stride) {
    if (from) {
      each([&](int r, int v) { sums[r][v] = load(from + r * stride + v * kLanes); });
    } else {
      each([&](int r, int v) { sums[r][v] = 0.0f; });
    }
  }

  template <class Body>
  SAMEBIT_INLINE void each(Body body) {
    SAMEBIT_UNROLL for (int r = 0; r < Rows; ++r) {
      SAMEBIT_UNROLL for (int v = 0; v < Vectors; ++v) body(r, v);
    }
  }

  SAMEBIT_INLINE void save(float* to, Index stride) {
    each([&](int r, int v) { store(to + r * stride + v * kLanes, sums[r][v]); });
  }

  // `x` points into row 0 of the left operand; `first` and `second` at 16 packed columns each.
  SAMEBIT_INLINE void step(const Operand<T>* x, const T* first, const T* second) {
    if constexpr (!kIsBFloat16<T>) {
      const Floats w[] = {load(first), load(Vectors > 1 ? second : first)};
      each([&](int r, int v) { sums[r][v] = fma(x[r * kDepth], w[v], sums[r][v]); });
    } else {
      const Words pairs[] = {load_bits<uint32_t>(first),
                             load_bits<uint32_t>(Vectors > 1 ? second : first)};
#ifdef SAMEBIT_BF16
      each([&](int r, int v) {
        int32_t pair;
        std::memcpy(&pair, x + r * kDepth, sizeof pair);
        auto& sum = sums[r][v].part[0];
        sum = _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(pair), (__m512bh)pairs[v].part[0]);
      });
#else
      each([&](int r, int v) {
        const Floats odd = view_as<float>(pairs[v] & 0xFFFF0000u);
        sums[r][v] = fma_of_bfloat16(x[r * kDepth + 1], odd, sums[r][v]);
      });
      each([&](int r, int v) {
        sums[r][v] = fma_of_bfloat16(x[r * kDepth], view_as<float>(pairs[v] << 16), sums[r][v]);
      });
#endif
    }
  }
};

// Memory to fetch while a tile multiplies: `pace` bytes with each step, two cache lines at most.
// A CPU drops prefetches that come in bursts.
struct Lookahead {
  const void* base;
  Index offset, pace;

  SAMEBIT_INLINE void step(bool interleaved = false) {
    if (interleaved) {
      prefetch_interleaved(base, offset), prefetch_interleaved(base, offset + (pace >> 1));
    } else {
      prefetch(base, offset), prefetch(base, offset + (pace >> 1));
    }
    offset += pace;
  }
};

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body(Constant<rows>())`, for 1 <= rows <= kTileRows.
template <int Rows = kTileRows, class Body>
SAMEBIT_INLINE void with_rows(Index rows, Body body) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_rows<Rows - 1>(rows, body);
  }
  body(Constant<Rows>());
}

// Calls `body(tile, first_row, rows)` for tiles of nearly equal height, as a short one is slow.
template <class Body>
SAMEBIT_INLINE void each_tile(Index rows, Body body) {
  const Index tiles = ceil_div(rows, kTileRows), least = rows / tiles, taller = rows % tiles;
  for (Index tile = 0, first = 0; tile < tiles; ++tile) {
    const Index height = least + (tile < taller);
    body(tile, first, height);
    first += height;
  }
}

}  // namespace
}  // namespace samebit
