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

constexpr int kTile = 2;          // registers of columns that share each broadcast activation
constexpr int kByteTileRows = 4;  // so that eight chains hide the instructions' latency

// Calls `body(r, t)` for each sum of a tile. In a loop, GCC would keep dead stores of the sums.
template <int Rows, class Body>
__attribute__((flatten)) SAMEBIT_INLINE void each_sum(Body body) {
  static_assert(kTile == 2);
  if constexpr (Rows > 1) each_sum<Rows - 1>(body);
  body(Rows - 1, 0), body(Rows - 1, 1);
}

// Calls `body(r, t, codes[t][step])` for each sum of the tile whose activations are `x`.
template <int Rows, class Body>
__attribute__((flatten)) SAMEBIT_INLINE void each_product(const WordRegister (&codes)[kTile][8],
                                                          int step, [[maybe_unused]] const void* x,
                                                          Body body) {
  WordRegister held[kTile] = {codes[0][step], codes[1][step]};
#if SAMEBIT_REGISTER_BYTES == 32
  // The codes do not all fit in 16 registers. This loads them once a tile, and not once a row.
  if constexpr (Rows > 1) asm("" : "+v"(held[0]), "+v"(held[1]) : "r"(x));
#endif
  each_sum<Rows>([&](int r, int t) { body(r, t, held[t]); });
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

// How products are summed, which decides what the activations must bring.
enum class Summing {
  words,        // onto a 32-bit lane, if need be by way of its halves for a few steps
  pairs,        // two to each 16-bit half, for a whole group
  signs_apart,  // two to each half, for one step, with the activations' sizes unsigned
};

#ifdef SAMEBIT_DOT_PRODUCT

template <class F>
constexpr Summing kSumming = Summing::words;

// `sdot` takes signed codes, so those that may pass 127 are lowered by this much.
template <class F>
constexpr int kLowered = SAMEBIT_REGISTER_BYTES == 16 && F::kLargest > 127 ? 128 : 0;

SAMEBIT_INLINE IntRegister add_products(IntRegister sums, WordRegister codes, WordRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (IntRegister)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#elif SAMEBIT_REGISTER_BYTES == 32
  return (IntRegister)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
#else
  return (IntRegister)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)x);
#endif
}

// dots[r][t] = x[r] . (codes[t] + kLowered - kZero), over one group.
template <class F, int Group, int Rows, class Block>
SAMEBIT_INLINE void find_dots(IntRegister (&dots)[Rows][kTile], const Block* x,
                              const WordRegister (&codes)[kTile][8]) {
  constexpr int kSteps = 8 / F::kGroups;
  each_sum<Rows>([&](int r, int t) {
    dots[r][t] = IntRegister{} + (F::kZero != kLowered<F> ? x[r].groups[Group].start : 0);
  });
  SAMEBIT_UNROLL for (int step = Group * kSteps; step < (Group + 1) * kSteps; ++step) {
    each_product<Rows>(codes, step, x, [&](int r, int t, WordRegister code) {
      dots[r][t] = settled(add_products(dots[r][t], code, broadcast(x[r].words[step])));
    });
  }
}

#else

using PairRegister = Simd<uint16_t, 2 * kRegisterLanes>::Type;  // signed, but sums may wrap

// Halves a group's steps until their sum fits in 16 bits, with codes of up to this size.
constexpr int fitting(int steps, int size) {
  return steps * 2 * size * 127 <= INT16_MAX ? steps : fitting(steps / 2, size);
}

// A chain of steps may wrap on its way, if its final sum fits. A start in each half takes kZero
// from every code of the group, so only the size of what is left counts.
template <class F>
constexpr bool kStartsInHalves =
    F::kZero && fitting(8, F::kZero) >= 8 / F::kGroups &&
    fitting(8, F::kLargest - F::kZero) >= 8 / F::kGroups;

// Two products with codes of up to 255 can overflow 16 bits. So those codes are lowered to be the
// signed factor. An activation's sign moves to the code as a complement, as -128 has no negative:
// x * code = |x| * ~code + |x| where x < 0.
template <class F>
constexpr Summing kSumming = F::kLargest > 127    ? Summing::signs_apart
                             : kStartsInHalves<F> ? Summing::pairs
                                                  : Summing::words;

template <class F>
constexpr int kLowered = F::kLargest > 127 ? 128 : 0;

// The sum of each two neighbouring products of unsigned and signed bytes, which must fit.
SAMEBIT_INLINE PairRegister multiply_pairs(WordRegister codes, WordRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (PairRegister)_mm512_maddubs_epi16((__m512i)codes, (__m512i)x);
#elif SAMEBIT_REGISTER_BYTES == 32
  return (PairRegister)_mm256_maddubs_epi16((__m256i)codes, (__m256i)x);
#else
  using Signed = Simd<int16_t, 2 * kRegisterLanes>::Type;
  const auto even = (Signed)(codes & 0x00FF00FF), odd = (Signed)(codes >> 8 & 0x00FF00FF);
  return (PairRegister)(even * ((Signed)(x << 8) >> 8) + odd * ((Signed)x >> 8));
#endif
}

// The sum of each lane's two halves.
SAMEBIT_INLINE IntRegister join_pairs(PairRegister pairs) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (IntRegister)_mm512_madd_epi16((__m512i)pairs, _mm512_set1_epi16(1));
#elif SAMEBIT_REGISTER_BYTES == 32
  return (IntRegister)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
#else
  return ((IntRegister)((WordRegister)pairs << 16) >> 16) + ((IntRegister)pairs >> 16);
#endif
}

// dots[r][t] = x[r] . (codes[t] + kLowered - kZero), over one group.
template <class F, int Group, int Rows, class Block>
SAMEBIT_INLINE void find_dots(IntRegister (&dots)[Rows][kTile], const Block* x,
                              const WordRegister (&codes)[kTile][8]) {
  constexpr int kSteps = 8 / F::kGroups, kFirst = Group * kSteps, kEnd = kFirst + kSteps;
  const auto start = [x](int r) { return broadcast(x[r].groups[Group].start); };
  if constexpr (kSumming<F> == Summing::signs_apart) {
    each_sum<Rows>([&](int r, int t) { dots[r][t] = (IntRegister)start(r); });
    SAMEBIT_UNROLL for (int step = kFirst; step < kEnd; ++step) {
      each_product<Rows>(codes, step, x, [&](int r, int t, WordRegister code) {
        const WordRegister flipped = code ^ broadcast(x[r].signs[step]);
        const PairRegister pairs = multiply_pairs(broadcast(x[r].words[step]), flipped);
        dots[r][t] = settled(dots[r][t] + join_pairs(pairs));
      });
    }
  } else {
    constexpr bool kInHalves = kStartsInHalves<F>;
    constexpr int kChain = kInHalves ? kSteps : fitting(kSteps, F::kLargest);
    each_sum<Rows>([&](int r, int t) {
      dots[r][t] = F::kZero && !kInHalves ? (IntRegister)start(r) : IntRegister{};
    });
    SAMEBIT_UNROLL for (int first = kFirst; first < kEnd; first += kChain) {
      PairRegister pairs[Rows][kTile];
      each_sum<Rows>([&](int r, int t) {
        pairs[r][t] = kInHalves ? (PairRegister)start(r) : PairRegister{};
      });
      SAMEBIT_UNROLL for (int step = first; step < first + kChain; ++step) {
        each_product<Rows>(codes, step, x, [&](int r, int t, WordRegister code) {
          pairs[r][t] = settled(pairs[r][t] + multiply_pairs(code, broadcast(x[r].words[step])));
        });
      }
      each_sum<Rows>([&](int r, int t) {
        dots[r][t] += join_pairs(pairs[r][t]);
        if constexpr (kChain <= 2) dots[r][t] = settled(dots[r][t]);
      });
    }
  }
}

#endif

}  // namespace
}  // namespace samebit
