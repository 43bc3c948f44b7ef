// Exact dot products of unsigned weight codes with signed 8-bit activations.
//
// Each 32-bit lane is one column, and a step takes four of its codes. Integer sums are exact in any
// order, so each instruction set uses what it has: VNNI's `vpdpbusd`, Arm's `sdot`, or else
// products summed in pairs in 16 bits, as by `pmaddubsw`.
#pragma once

#include "vectors.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace samebit {
namespace {

using WordRegister = Register<uint32_t>;
using IntRegister = Register<int32_t>;

constexpr int kTile = 2;  // registers of columns that share each broadcast activation

template <int Rows, class Body>
__attribute__((flatten)) SAMEBIT_INLINE void each_sum(Body body) {
  SAMEBIT_UNROLL for (int r = 0; r < Rows; ++r) {
    SAMEBIT_UNROLL for (int t = 0; t < kTile; ++t) body(r, t);
  }
}

SAMEBIT_INLINE WordRegister broadcast(uint32_t word) { return word + WordRegister{}; }

SAMEBIT_INLINE WordRegister load_bytes(const char* from) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (WordRegister)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from));
#elif SAMEBIT_REGISTER_BYTES == 32
  return (WordRegister)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  return __builtin_convertvector(load_register<uint8_t>(from), WordRegister);
#endif
}

// Each lane, which must fit, becomes an int8.
SAMEBIT_INLINE void store_bytes(void* to, const Ints& x) {
#if SAMEBIT_REGISTER_BYTES == 64
  store_register(to, _mm512_cvtepi32_epi8((__m512i)x.part[0]));
#elif SAMEBIT_REGISTER_BYTES == 32
  const __m256i mixed = _mm256_packs_epi32((__m256i)x.part[0], (__m256i)x.part[1]);
  const __m128i bytes =
      _mm_packs_epi16(_mm256_castsi256_si128(mixed), _mm256_extracti128_si256(mixed, 1));
  store_register(to, _mm_shuffle_epi32(bytes, 0b11011000));
#else
  for (int i = 0; i < kLanes; ++i) static_cast<char*>(to)[i] = char(x[i]);
#endif
}

// Each byte, from 0 to 15, becomes that entry of the table.
SAMEBIT_INLINE WordRegister look_up(const uint8_t (&table)[16], WordRegister indices) {
#if SAMEBIT_REGISTER_BYTES == 64
  const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return (WordRegister)_mm512_shuffle_epi8(entries, (__m512i)indices);
#elif SAMEBIT_REGISTER_BYTES == 32
  const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (WordRegister)_mm256_shuffle_epi8(entries, (__m256i)indices);
#elif defined(__aarch64__)
  return (WordRegister)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_register<uint32_t>(bytes);
#endif
}

#ifdef SAMEBIT_DOT_PRODUCT

constexpr int kByteTileRows = 4;  // so that eight chains hide the instruction's latency

template <int Largest>
constexpr int kPlanes = 1;

// `sdot` takes signed codes, so those that may pass 127 are lowered by this much.
template <int Largest>
constexpr int kLowered = SAMEBIT_REGISTER_BYTES == 16 && Largest > 127 ? 128 : 0;

SAMEBIT_INLINE IntRegister add_products(IntRegister sums, WordRegister codes, WordRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (IntRegister)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#elif SAMEBIT_REGISTER_BYTES == 32
  return (IntRegister)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
#else
  return (IntRegister)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)x);
#endif
}

// sums[r][t] += x[r] . (codes[t] - kLowered), over `Steps` steps from `first`.
template <int Largest, int Steps, int Rows, class Activations>
SAMEBIT_INLINE void add_dots(IntRegister (&sums)[Rows][kTile], const Activations* x,
                             const WordRegister (&codes)[kTile][8], int first) {
  SAMEBIT_UNROLL for (int step = first; step < first + Steps; ++step) {
    each_sum<Rows>([&](int r, int t) {
      const WordRegister lowered = codes[t][step] ^ kLowered<Largest> * 0x01010101u;
      sums[r][t] = settled(add_products(sums[r][t], lowered, broadcast(x[r].words[0][step])));
    });
  }
}

#else

using PairRegister = Simd<int16_t, 2 * kRegisterLanes>::Type;

constexpr int kByteTileRows = 2;

// Two products of 8-bit codes can overflow 16 bits. For those, an activation is split in two
// planes, as low + 16 * high with both from -8 to 8.
template <int Largest>
constexpr int kPlanes = Largest > 127 ? 2 : 1;

template <int Largest>
constexpr int kLowered = 0;

// The sum of each two neighbouring products, which must fit.
SAMEBIT_INLINE PairRegister multiply_pairs(WordRegister codes, WordRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (PairRegister)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif SAMEBIT_REGISTER_BYTES == 32
  return (PairRegister)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  const auto even = (PairRegister)(codes & 0x00FF00FF);
  const auto odd = (PairRegister)(codes >> 8 & 0x00FF00FF);
  return even * ((PairRegister)(x << 8) >> 8) + odd * ((PairRegister)x >> 8);
#endif
}

// The sum of each lane's two halves, times a factor.
SAMEBIT_INLINE IntRegister join_pairs(PairRegister pairs, int16_t factor) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (IntRegister)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(factor));
#elif SAMEBIT_REGISTER_BYTES == 32
  return (IntRegister)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(factor));
#else
  return (((IntRegister)((WordRegister)pairs << 16) >> 16) + ((IntRegister)pairs >> 16)) * factor;
#endif
}

// sums[r][t] += x[r] . codes[t], over `Steps` steps from `first`.
template <int Largest, int Steps, int Rows, class Activations>
SAMEBIT_INLINE void add_dots(IntRegister (&sums)[Rows][kTile], const Activations* x,
                             const WordRegister (&codes)[kTile][8], int first) {
  constexpr int kFitting = INT16_MAX / (2 * Largest * (kPlanes<Largest> == 2 ? 8 : 127));
  constexpr int kChain = kFitting >= Steps ? Steps : kFitting >= 4 ? 4 : 2;  // steps in 16 bits
  static_assert(kChain <= kFitting);
  SAMEBIT_UNROLL for (int plane = 0; plane < kPlanes<Largest>; ++plane) {
    SAMEBIT_UNROLL for (int chain = first; chain < first + Steps; chain += kChain) {
      PairRegister pairs[Rows][kTile];
      SAMEBIT_UNROLL for (int step = chain; step < chain + kChain; ++step) {
        each_sum<Rows>([&](int r, int t) {
          const auto next = multiply_pairs(codes[t][step], broadcast(x[r].words[plane][step]));
          pairs[r][t] = step == chain ? next : settled(pairs[r][t] + next);
        });
      }
      each_sum<Rows>([&](int r, int t) { sums[r][t] += join_pairs(pairs[r][t], plane ? 16 : 1); });
    }
  }
}

#endif

}  // namespace
}  // namespace samebit
