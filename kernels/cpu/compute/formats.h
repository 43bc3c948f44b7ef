// Loads and stores of the three float types. Widening is exact. Narrowing rounds to nearest, ties
// to even; float32 denormals become zero, while float16 keeps its own.
#pragma once

#include "vectors.h"

namespace samebit {
namespace {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr bool kIsBFloat16 = __is_same(T, BFloat16);

using HalfRegister = Register<uint16_t>;

SAMEBIT_INLINE Register<uint32_t> widen_halves(HalfRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (Register<uint32_t>)_mm512_cvtepu16_epi32((__m256i)x);
#elif SAMEBIT_REGISTER_BYTES == 32
  return (Register<uint32_t>)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Register<uint32_t>);
#endif
}

SAMEBIT_INLINE FloatRegister from_float16(HalfRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return _mm512_cvtph_ps((__m256i)x);
#elif SAMEBIT_REGISTER_BYTES == 32
  return _mm256_cvtph_ps((__m128i)x);
#else
  const auto bits = widen_halves(x), size = bits & 0x7FFF;
  const auto small = __builtin_convertvector((Register<int32_t>)size, FloatRegister) * 0x1p-24f;
  const auto moved = size < 0x7C00 ? (size << 13) + (112u << 23) : (size << 13) | 0x7F800000;
  return (FloatRegister)((size < 0x400 ? (Register<uint32_t>)small : moved) | (bits ^ size) << 16);
#endif
}

SAMEBIT_INLINE HalfRegister to_float16(FloatRegister x) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (HalfRegister)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif SAMEBIT_REGISTER_BYTES == 32
  return (HalfRegister)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  using Bits = Register<uint32_t>;
  const Bits size = (Bits)x & 0x7FFFFFFF;
  // Adding a half makes the hardware round to a multiple of 2^-24, the step between denormals.
  const Bits small = (Bits)((FloatRegister)size + 0.5f) - 0x3F000000;
  const Bits normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Bits huge = size > 0x7F800000 ? (size >> 13 & 0x3FF) | 0x7E00 : Bits{} + 0x7C00;
  const Bits half = size < (113u << 23) ? small : size < (143u << 23) ? normal : huge;
  return __builtin_convertvector(half | ((Bits)x ^ size) >> 16, HalfRegister);
#endif
}

// The nearest bfloat16, in the upper half of each word.
SAMEBIT_INLINE Register<uint32_t> round_to_bfloat16(FloatRegister x) {
  const auto bits = (Register<uint32_t>)x;
  const auto rounded = x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
  return (bits & 0x7F800000) == 0 ? bits & 0x80000000 : rounded & 0xFFFF0000;
}

SAMEBIT_INLINE HalfRegister to_bfloat16(FloatRegister x) {
#ifdef SAMEBIT_BF16
  return (HalfRegister)_mm512_cvtneps_pbh(x);
#else
  return __builtin_convertvector(round_to_bfloat16(x) >> 16, HalfRegister);
#endif
}

SAMEBIT_INLINE Floats load(const float* from) { return load_bits<float>(from); }
SAMEBIT_INLINE Floats load(const BFloat16* from) {
  SAMEBIT_EACH_PART(
      Floats,
      (FloatRegister)(widen_halves(load_register<uint16_t>(from + i * kRegisterLanes)) << 16));
}
SAMEBIT_INLINE Floats load(const Float16* from) {
  SAMEBIT_EACH_PART(Floats, from_float16(load_register<uint16_t>(from + i * kRegisterLanes)));
}

SAMEBIT_INLINE void store(float* to, const Floats& x) { store_bits(to, x); }
template <class Half>
SAMEBIT_INLINE void store(Half* to, const Floats& x) {
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
    const HalfRegister part = kIsBFloat16<Half> ? to_bfloat16(x.part[i]) : to_float16(x.part[i]);
    std::memcpy(to + i * kRegisterLanes, &part, sizeof part);
  }
}

// These two touch the first `count` elements only. The other lanes load as zero.
template <class T>
SAMEBIT_INLINE Floats load(const T* from, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}
template <class T>
SAMEBIT_INLINE void store(T* to, const Floats& x, Index count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  T padded[kLanes];
  store(padded, x);
  if (count > 0) std::memcpy(to, padded, count * sizeof(T));
}

SAMEBIT_INLINE Floats load_or(const float* from, Index count, float fill) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  return keep_lanes(first_lanes(count), load(from, count), fill);
}

// Stores into a buffer that has the model dtype T or is float32.
template <class T>
SAMEBIT_INLINE void store_at(const View& out, Index row, Index column, const Floats& x, Index count) {
  if (out.type == Type::float32) return store(row_of<float>(out, row) + column, x, count);
  store(row_of<T>(out, row) + column, x, count);
}

}  // namespace
}  // namespace samebit
