// Vectors of 16 lanes, held in as many registers as the instruction set needs.
//
// Each operation here is exact or correctly rounded, so every instruction set gives the same bits.
// All of compute/ has internal linkage and uses no standard template, for the reason in ops.h.
#pragma once

#include <cstring>

#include "ops.h"

#if defined(__x86_64__)
// GCC 12 warns about the undefined values in its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// With the sanitizers' checks in every copy, the unrolled tiles would take minutes to compile.
#ifdef SAMEBIT_SANITIZE
#define SAMEBIT_INLINE inline
#define SAMEBIT_UNROLL
#else
#define SAMEBIT_INLINE inline __attribute__((always_inline))
#define SAMEBIT_UNROLL _Pragma("GCC unroll 16")
#endif

namespace samebit {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kRegisterLanes = SAMEBIT_REGISTER_BYTES / 4;
constexpr int kParts = kLanes / kRegisterLanes;

template <class T, int N>
struct Simd {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
using Register = typename Simd<T, kRegisterLanes>::Type;

SAMEBIT_INLINE Index min(Index a, Index b) { return a < b ? a : b; }
SAMEBIT_INLINE Index max(Index a, Index b) { return a > b ? a : b; }
SAMEBIT_INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class To, class From>
SAMEBIT_INLINE To bits_as(const From& x) {
  return __builtin_bit_cast(To, x);
}

template <class T>
SAMEBIT_INLINE T* row_of(const View& view, Index row) {
  return reinterpret_cast<T*>(view.data + row * view.stride);
}

#define SAMEBIT_EACH_PART(Result, expression)                                  \
  Result result;                                                               \
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) result.part[i] = expression; \
  return result

template <class T>
struct Vector {
  Register<T> part[kParts];

  Vector() = default;
  SAMEBIT_INLINE Vector(T value) {
    // Subtracting zero is the way to spell a broadcast that keeps the sign of -0.
    SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) part[i] = value - Register<T>{};
  }
  SAMEBIT_INLINE T operator[](Index lane) const {
    return part[lane / kRegisterLanes][lane % kRegisterLanes];
  }

#define SAMEBIT_OPERATOR(Result, op)                                           \
  friend SAMEBIT_INLINE Result operator op(const Vector & a, const Vector & b) { \
    SAMEBIT_EACH_PART(Result, a.part[i] op b.part[i]);                         \
  }
  SAMEBIT_OPERATOR(Vector, +)
  SAMEBIT_OPERATOR(Vector, -)
  SAMEBIT_OPERATOR(Vector, *)
  SAMEBIT_OPERATOR(Vector, /)
  SAMEBIT_OPERATOR(Vector, &)
  SAMEBIT_OPERATOR(Vector, |)
  SAMEBIT_OPERATOR(Vector, ^)
#undef SAMEBIT_OPERATOR
  SAMEBIT_INLINE Vector operator<<(int n) const { SAMEBIT_EACH_PART(Vector, part[i] << n); }
  SAMEBIT_INLINE Vector operator>>(int n) const { SAMEBIT_EACH_PART(Vector, part[i] >> n); }
};

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

template <class To, class From>
SAMEBIT_INLINE Vector<To> view_as(const Vector<From>& x) {
  SAMEBIT_EACH_PART(Vector<To>, (Register<To>)x.part[i]);
}

// Floats are cut towards zero, and must fit.
template <class To, class From>
SAMEBIT_INLINE Vector<To> convert(const Vector<From>& x) {
  SAMEBIT_EACH_PART(Vector<To>, __builtin_convertvector(x.part[i], Register<To>));
}

template <class T>
SAMEBIT_INLINE Register<T> load_register(const void* from) {
  Register<T> x;
  std::memcpy(&x, from, sizeof x);
  return x;
}

template <class R>
SAMEBIT_INLINE void store_register(void* to, R x) {
  std::memcpy(to, &x, sizeof x);
}

template <class T>
SAMEBIT_INLINE Vector<T> load_bits(const void* from) {
  SAMEBIT_EACH_PART(Vector<T>, load_register<T>(static_cast<const T*>(from) + i * kRegisterLanes));
}

template <class T>
SAMEBIT_INLINE void store_bits(void* to, const Vector<T>& x) {
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
    const Register<T> part = x.part[i];
    std::memcpy(static_cast<T*>(to) + i * kRegisterLanes, &part, sizeof part);
  }
}

SAMEBIT_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<int32_t>(kNumbers);
}

// The instructions that the compiler's vector extension cannot spell.

using FloatRegister = Register<float>;

#if SAMEBIT_REGISTER_BYTES == 64

SAMEBIT_INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
  return _mm512_fmadd_ps(a, b, c);
}
SAMEBIT_INLINE FloatRegister larger(FloatRegister a, FloatRegister b) { return _mm512_max_ps(a, b); }
SAMEBIT_INLINE FloatRegister smaller(FloatRegister a, FloatRegister b) { return _mm512_min_ps(a, b); }
SAMEBIT_INLINE uint32_t at_least(FloatRegister a, FloatRegister b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
}

#elif SAMEBIT_REGISTER_BYTES == 32

SAMEBIT_INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
  return _mm256_fmadd_ps(a, b, c);
}
SAMEBIT_INLINE FloatRegister larger(FloatRegister a, FloatRegister b) { return _mm256_max_ps(a, b); }
SAMEBIT_INLINE FloatRegister smaller(FloatRegister a, FloatRegister b) { return _mm256_min_ps(a, b); }
SAMEBIT_INLINE uint32_t at_least(FloatRegister a, FloatRegister b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

#else

#if defined(__x86_64__)
#define SAMEBIT_NO_FMA 1
using Doubles = Simd<double, 2>::Type;

// a * b + c, where the product is exact, rounded to the odd neighbour if the sum is not. Rounding
// that to float32 gives what rounding the true sum would (Boldo and Melquiond, 2008).
SAMEBIT_INLINE Doubles sum_to_odd(Doubles a, Doubles b, Doubles c) {
  using Bits = Simd<uint64_t, 2>::Type;
  const Doubles product = a * b, sum = product + c, from_c = sum - product;
  const Doubles error = (product - (sum - from_c)) + (c - from_c);
  const Bits inexact = (Bits)(error * error > 0.0) >> 63;
  const Bits too_far = (((Bits)error ^ (Bits)sum) >> 63) & inexact;
  return (Doubles)(((Bits)sum - too_far) | inexact);
}

template <class Operation>
SAMEBIT_INLINE FloatRegister in_doubles(FloatRegister a, FloatRegister b, FloatRegister c,
                                        Operation operation) {
  // Intrinsics, because GCC 12 drops a plain cast to float that is followed by a cast back.
  const auto low = [](FloatRegister x) { return _mm_cvtps_pd(x); };
  const auto high = [](FloatRegister x) { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); };
  return _mm_movelh_ps(_mm_cvtpd_ps(operation(low(a), low(b), low(c))),
                       _mm_cvtpd_ps(operation(high(a), high(b), high(c))));
}

__attribute__((noinline)) FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
  return in_doubles(a, b, c, [](Doubles x, Doubles y, Doubles z) { return sum_to_odd(x, y, z); });
}
#else
SAMEBIT_INLINE FloatRegister fma(FloatRegister a, FloatRegister b, FloatRegister c) {
  return FloatRegister{__builtin_fmaf(a[0], b[0], c[0]), __builtin_fmaf(a[1], b[1], c[1]),
                       __builtin_fmaf(a[2], b[2], c[2]), __builtin_fmaf(a[3], b[3], c[3])};
}
#endif

SAMEBIT_INLINE FloatRegister larger(FloatRegister a, FloatRegister b) { return a > b ? a : b; }
SAMEBIT_INLINE FloatRegister smaller(FloatRegister a, FloatRegister b) { return a < b ? a : b; }
SAMEBIT_INLINE uint32_t at_least(FloatRegister a, FloatRegister b) {
  const auto set = (a >= b) & Register<int32_t>{1, 2, 4, 8};
  return set[0] | set[1] | set[2] | set[3];
}

#endif

SAMEBIT_INLINE Floats fma(const Floats& a, const Floats& b, const Floats& c) {
  SAMEBIT_EACH_PART(Floats, fma(a.part[i], b.part[i], c.part[i]));
}

// Both give `b` on a tie and where either is NaN.
SAMEBIT_INLINE Floats larger(const Floats& a, const Floats& b) {
  SAMEBIT_EACH_PART(Floats, larger(a.part[i], b.part[i]));
}
SAMEBIT_INLINE Floats smaller(const Floats& a, const Floats& b) {
  SAMEBIT_EACH_PART(Floats, smaller(a.part[i], b.part[i]));
}

SAMEBIT_INLINE Floats abs(const Floats& x) {
  return view_as<float>(view_as<uint32_t>(x) & 0x7FFFFFFFu);
}

// a < b ? yes : no
template <class C, class T>
SAMEBIT_INLINE Vector<T> if_less(const Vector<C>& a, const Vector<C>& b, const Vector<T>& yes,
                                 const Vector<T>& no) {
  SAMEBIT_EACH_PART(Vector<T>, a.part[i] < b.part[i] ? yes.part[i] : no.part[i]);
}

// Bit i is set where a[i] >= b[i].
SAMEBIT_INLINE uint32_t at_least(const Floats& a, const Floats& b) {
  uint32_t lanes = 0;
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
    lanes |= at_least(a.part[i], b.part[i]) << (i * kRegisterLanes);
  }
  return lanes;
}

SAMEBIT_INLINE uint32_t first_lanes(Index count) {
  return (1u << max(0, min(count, kLanes))) - 1;
}

// `x` in the lanes whose bit is set, and `fill` in the others.
SAMEBIT_INLINE Floats keep_lanes(uint32_t lanes, const Floats& x, const Floats& fill) {
  static constexpr int32_t kBits[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                      256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  return if_less(Ints(0), load_bits<int32_t>(kBits) & int32_t(lanes), x, fill);
}

#if SAMEBIT_REGISTER_BYTES == 32
// For each set of 8 lanes, the numbers of its members, a byte each.
constexpr struct LaneLists {
  uint64_t of[256] = {};
  constexpr LaneLists() {
    for (int set = 1; set < 256; ++set) of[set] = of[set & (set - 1)] << 8 | __builtin_ctz(set);
  }
} kLaneLists;
#endif

// Stores the lanes whose bit is set next to one another. May write all 16 places.
template <class T>
SAMEBIT_INLINE void store_lanes(T* to, const Vector<T>& x, uint32_t lanes) {
#if SAMEBIT_REGISTER_BYTES == 64
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(lanes, (__m512i)x.part[0]));
#elif SAMEBIT_REGISTER_BYTES == 32
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i, lanes >>= 8) {
    const __m256i order = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kLaneLists.of[lanes & 255]));
    _mm256_storeu_si256((__m256i*)to, _mm256_permutevar8x32_epi32((__m256i)x.part[i], order));
    to += __builtin_popcount(lanes & 255);
  }
#else
  for (; lanes; lanes &= lanes - 1) *to++ = x[__builtin_ctz(lanes)];
#endif
}

template <int N, class Combine>
SAMEBIT_INLINE float fold_halves(typename Simd<float, N>::Type x, Combine combine) {
  if constexpr (N == 2) {
    return combine(x[0], x[1]);
  } else {
    typename Simd<float, N / 2>::Type halves[2];
    std::memcpy(halves, &x, sizeof x);
    return fold_halves<N / 2>(combine(halves[0], halves[1]), combine);
  }
}

// The one reduction tree: lane i meets lane i + 8, then i + 4, i + 2 and i + 1.
template <class Combine>
SAMEBIT_INLINE float fold_lanes(Floats x, Combine combine) {
  SAMEBIT_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
    SAMEBIT_UNROLL for (int i = 0; i < half; ++i) x.part[i] = combine(x.part[i], x.part[i + half]);
  }
  return fold_halves<kRegisterLanes>(x.part[0], combine);
}

SAMEBIT_INLINE float sum_lanes(const Floats& x) {
  return fold_lanes(x, [](auto a, auto b) { return a + b; });
}
SAMEBIT_INLINE float largest_lane(const Floats& x) {
  return fold_lanes(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Stops the compiler from regrouping a chain of additions, which would spill its terms.
template <class T>
SAMEBIT_INLINE T settled(T sum) {
#if defined(__x86_64__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Calls `body(first, count)` for each vector of a row. Only the last can be short.
template <class Body>
__attribute__((flatten)) SAMEBIT_INLINE void each_vector(Index length, Body body) {
  Index first = 0;
  for (; first + kLanes <= length; first += kLanes) body(first, kLanes);
  if (first < length) body(first, length - first);
}

constexpr int kFirstLevel = 3, kSecondLevel = 2;  // caches, as `__builtin_prefetch` names them

template <int Cache = kSecondLevel>
SAMEBIT_INLINE void prefetch(const void* base, Index bytes = 0) {
  // In integers, because the address may lie past the end of the buffer.
  const auto address = reinterpret_cast<std::uintptr_t>(base) + bytes;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Cache);
}

// An Intel core reads memory a third faster from four pages at once than from one, because its own
// prefetcher then works on each. A matmul gains from that if it has so few rows that it waits.
SAMEBIT_INLINE bool should_interleave_pages([[maybe_unused]] Index rows) {
#ifdef __x86_64__
  return rows <= 8 && __builtin_cpu_is("intel");
#else
  return false;
#endif
}

// Called for each line of a stream, this too asks for each line once, but in another order: of the
// next four pages, a line of each in turn.
SAMEBIT_INLINE void prefetch_interleaved(const void* base, Index bytes) {
  constexpr std::uintptr_t kLine = 64, kPage = 4096, kPages = 4, kWindow = kPages * kPage;
  const auto at = reinterpret_cast<std::uintptr_t>(base) + bytes + kWindow;
  const auto address = at / kWindow * kWindow + at / kLine % kPages * kPage + at % kWindow / kPages;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace
}  // namespace samebit
