// exp, log, tanh and the activations, from additions, FMAs and true divisions. A maths library or
// a reciprocal estimate would give other bits on another machine. NaN passes through all but `log`.
#pragma once

#include "vectors.h"

namespace samebit {
namespace {

constexpr float kLog2E = 1.44269502f, kLog2ERest = 1.92596303e-8f;
// Adding this rounds to an integer, and leaves that integer's exponent field in the low bits.
constexpr float kRounder = 0x1.8p23f + 127;

// Coefficients run from the highest power down.
template <class... Rest>
SAMEBIT_INLINE Floats polynomial(const Floats& x, Floats sum, Rest... coefficients) {
  ((sum = fma(sum, x, coefficients)), ...);
  return sum;
}

// Minimax fits to 2^x on [-1/2, 1/2]. The rough one is for results that round to bfloat16.
template <bool rough>
SAMEBIT_INLINE Floats exp2_near_zero(const Floats& x) {
  if (rough) {
    return polynomial(x, 0.0550087579f, 0.242211387f, 0.693283021f, 1.0f);  // within 1.1e-4
  }
  return polynomial(x, 0.00132647459f, 0.00967152044f, 0.0555073395f, 0.240222424f, 0.693147004f,
                    1.0f);  // within 1e-7
}

// 2^n, where `rounded` is n + kRounder.
SAMEBIT_INLINE Floats power_of_two(const Floats& rounded) {
  return view_as<float>(view_as<uint32_t>(rounded) << 23);
}

// For x <= 127. Exactly 1 at 0, and exactly 0 below -126.
template <bool rough = false>
SAMEBIT_INLINE Floats exp2(Floats x) {
#if SAMEBIT_REGISTER_BYTES == 64
  // The same arithmetic in fewer instructions.
  Floats fraction;
  fraction.part[0] = _mm512_reduce_ps(x.part[0], _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  x.part[0] = _mm512_scalef_ps(exp2_near_zero<rough>(fraction).part[0], (x - fraction).part[0]);
  return x;
#else
  x = larger(-127.0f, x);
  const Floats rounded = x + kRounder;
  return power_of_two(rounded) * exp2_near_zero<rough>(x - (rounded - kRounder));
#endif
}

// Exactly 0 from -88 down, and infinite from 88.4 up.
SAMEBIT_INLINE Floats exp(Floats x) {
  x = smaller(88.5f, larger(-88.0f, x));
  const Floats rounded = fma(x, kLog2E, kRounder);
  const Floats fraction = fma(x, kLog2ERest, fma(x, kLog2E, kRounder - rounded));
  return power_of_two(rounded) * exp2_near_zero<false>(fraction);
}

// For finite x > 0. With x = 2^e * m and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)).
SAMEBIT_INLINE Floats log(const Floats& x) {
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  const Ints offset = view_as<int32_t>(x) - kRootOfHalf;
  const Floats m = view_as<float>((offset & 0x7FFFFF) + kRootOfHalf);
  const Floats s = (m - 1.0f) / (m + 1.0f);
  const Floats series = s * polynomial(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  return fma(convert<float>(offset >> 23), 0.693147182f, series);
}

SAMEBIT_INLINE Floats tanh(const Floats& x) {
  // Near 0, 1 - exp(-2x) cancels, so Lambert's continued fraction takes over.
  const Floats size = abs(x), square = x * x, decay = exp(size * -2.0f), edge = 0.625f;
  const Floats top =
      if_less(size, edge, size * polynomial(square, 1.0f, 105.0f, 945.0f), 1.0f - decay);
  const Floats bottom =
      if_less(size, edge, polynomial(square, 15.0f, 420.0f, 945.0f), 1.0f + decay);
  return view_as<float>(view_as<uint32_t>(top / bottom) | (view_as<uint32_t>(x) & 0x80000000u));
}

// top * sigmoid(x)
SAMEBIT_INLINE Floats times_sigmoid(const Floats& top, const Floats& x) {
  return top / (1.0f + exp(0.0f - x));
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). The fit is to log2 Phi(-|x|): Phi is within 5e-8.
SAMEBIT_INLINE Floats gelu(const Floats& x) {
  const Floats size = smaller(16.0f, abs(x));
  const Floats tail =
      exp2(polynomial(size, -9.9681256e-07f, 1.74128527e-05f, -8.47397387e-05f, -0.000368348992f,
                      0.00733956182f, -0.0526636168f, -0.459162563f, -1.15110922f, -1.0f));
  return larger(0.0f, x) - size * tail;
}

template <Activation kind>
SAMEBIT_INLINE Floats activate(const Floats& x) {
  switch (kind) {
    case Activation::silu:
      return times_sigmoid(x, x);
    case Activation::gelu:
      return gelu(x);
    case Activation::gelu_tanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return times_sigmoid(x, x * fma(x * x, 0.0713548163f, 1.59576912f));
    case Activation::relu:
      return larger(0.0f, x);
    case Activation::tanh:
      return tanh(x);
    case Activation::sigmoid:
      return times_sigmoid(1.0f, x);
    case Activation::identity:
      break;
  }
  return x;
}

// Calls `body.operator()<kind>()`.
template <class Body>
SAMEBIT_INLINE void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::identity:
      return body.template operator()<Activation::identity>();
    case Activation::silu:
      return body.template operator()<Activation::silu>();
    case Activation::gelu:
      return body.template operator()<Activation::gelu>();
    case Activation::gelu_tanh:
      return body.template operator()<Activation::gelu_tanh>();
    case Activation::relu:
      return body.template operator()<Activation::relu>();
    case Activation::tanh:
      return body.template operator()<Activation::tanh>();
    case Activation::sigmoid:
      return body.template operator()<Activation::sigmoid>();
  }
}

}  // namespace
}  // namespace samebit
