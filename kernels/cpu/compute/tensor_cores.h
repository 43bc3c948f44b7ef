// The sums of a GPU's tensor cores, for a few rows by 32 columns by 16 along the depth.
//
// Order: kernels/reference/tensor_cores.py is the definition. A step finds its largest exponent E,
// cuts each product and the accumulator to a whole number of quanta, 2^(E - kept bits), adds those
// as integers, and cuts the sum to float32.
//
// Vectors do this in float32, where a product of two 16-bit floats is exact. A lane that comes near
// either end of float32's range is done again in integers, as these kernels flush denormals.
#pragma once

#include "tile.h"

namespace samebit {
namespace {

// Exponents are kept as 16-bit codes, so that one addition serves two products. A zero has the code
// 0, and so a product of zero has a code under 2 * kNonzero.
constexpr int32_t kNonzero = 512;                     // plus the exponent's field in a float32
constexpr int32_t kUnusual = 4096;                    // infinity, NaN, or a denormal of bfloat16
constexpr int32_t kCodeOfOne = 2 * (kNonzero + 127);  // as a product

template <class T>
constexpr int32_t kLeastField = kIsBFloat16<T> ? 1 : 127 - 14;  // which T's denormals count as

template <class T>
SAMEBIT_INLINE Words exponent_codes(const Floats& x) {
  const Ints size = view_as<int32_t>(abs(x)), field = size >> 23, least = kLeastField<T>;
  const Ints code = if_less(field, least, least, field) + kNonzero;
  const Ints checked = if_less((field + 1) & 0xFF, Ints(2), Ints(kUnusual), code);
  return view_as<uint32_t>(if_less(size, Ints(1), Ints(0), checked));
}

template <class T>
SAMEBIT_INLINE Floats rounded_to(const Floats& x) {
  T narrow[kLanes];
  store(narrow, x);
  return load(narrow);
}

// 16 elements of one row of the left operand.
struct RowFragment {
  float values[kLanes];
  uint16_t codes[kLanes];
  uint32_t present;  // an element whose bit is clear is zero, and hides even a NaN that it meets

  // `x` holds values of T.
  template <class T>
  SAMEBIT_INLINE void set(const Floats& x, uint32_t lanes = ~0u) {
    store(values, x);
    const Words wide = exponent_codes<T>(x);
    SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
      store_register(codes + i * kRegisterLanes,
                     __builtin_convertvector(wide.part[i], HalfRegister));
    }
    present = lanes;
  }
};

// 16 elements of each of 32 columns of the right operand.
struct PanelFragment {
  Floats values[kLanes][2];
  Words codes[kLanes / 2][2];  // of two neighbours along the depth
  int32_t least_field;

  // Call this once `values` holds values of T.
  template <class T>
  __attribute__((noinline)) void find_codes() {
    least_field = kLeastField<T>;
    for (Index k = 0; k < kLanes; k += 2) {
      SAMEBIT_UNROLL for (int v = 0; v < 2; ++v) {
        codes[k / 2][v] = exponent_codes<T>(values[k][v]) | exponent_codes<T>(values[k + 1][v]) << 16;
      }
    }
  }

  // Reads memory that is packed as in tile.h, `width` columns wide. `first` and `second` point at
  // 16 columns each. Past `depth`, nothing is read and the elements are zeros.
  template <class T>
  __attribute__((noinline)) void read(const T* first, const T* second, Index width,
                                      Index depth = kLanes) {
    if (depth < kLanes) std::memset(static_cast<void*>(values), 0, sizeof values);
    for (Index k = 0; k < min(depth, kLanes); k += kStep<T>) {
      SAMEBIT_UNROLL for (int v = 0; v < 2; ++v) {
        const T* from = (v ? second : first) + k * width;
        if constexpr (kIsBFloat16<T>) {
          const Words pairs = load_bits<uint32_t>(from);
          values[k][v] = view_as<float>(pairs << 16);
          values[k + 1][v] = view_as<float>(pairs & 0xFFFF0000u);
        } else {
          values[k][v] = load(from);
        }
      }
    }
    find_codes<T>();
  }
};

// A float32 as sign * fraction * 2^(field - 150). No float instruction touches it.
struct Unpacked {
  Index sign, fraction, field;

  explicit Unpacked(float x) {
    const uint32_t bits = bits_as<uint32_t>(x), stored = bits >> 23 & 0xFF;
    sign = bits >> 31 ? -1 : 1, field = max(stored, 1);
    fraction = (bits & 0x7FFFFF) | (stored ? 0x800000 : 0);
  }

  // Infinity and NaN stay. Of any other value only its sign remains, or that it is zero.
  float outline() const {
    if (field < 0xFF) return fraction ? float(sign) : 0;
    return fraction == 0x800000 ? float(sign) * kInfinity : __builtin_nanf("");
  }
};

// quanta * 2^exponent, cut toward zero.
float cut_to_float32(Index quanta, Index exponent) {
  if (quanta == 0) return 0;
  const uint64_t size = quanta < 0 ? -quanta : quanta;
  const Index field = max(1, 63 - __builtin_clzll(size) + exponent + 127);
  const Index dropped = field - 150 - exponent;
  const uint64_t fraction = dropped > 0 ? size >> dropped : size << -dropped;
  const uint32_t bits = field >= 0xFF ? 0x7F800000 : ((field - 1) << 23) + fraction;
  return bits_as<float>(bits && quanta < 0 ? bits | 0x80000000 : bits);
}

// One step of one column, from element `first` on, whatever its values are.
__attribute__((noinline)) float exact_step(const Cores& cores, float sum, const RowFragment& x,
                                           const PanelFragment& w, Index first, Index column) {
  const auto each_term = [&](auto body) {
    body(Unpacked(sum), Unpacked(1), 1);
    for (Index k = first; k < first + cores.products; ++k) {
      const float weight = w.values[k][column / kLanes][column % kLanes];
      if (x.present >> k & 1) body(Unpacked(x.values[k]), Unpacked(weight), w.least_field);
    }
  };
  Index largest = cores.least_exponent, quanta = 0;
  float outline = 0;
  each_term([&](const Unpacked& a, const Unpacked& b, Index least) {
    outline += a.outline() * b.outline();
    if (!a.fraction || !b.fraction) return;
    largest = max(largest, max(a.field, least) + max(b.field, least) - 2 * 127);
  });
  if (!(__builtin_fabsf(outline) < kInfinity)) return outline;
  const Index quantum = largest - cores.kept_bits;
  each_term([&](const Unpacked& a, const Unpacked& b, Index) {
    const Index dropped = max(0, min(63, quantum - (a.field + b.field - 2 * 150)));
    quanta += a.sign * b.sign * (a.fraction * b.fraction >> dropped);
  });
  return cut_to_float32(quanta, quantum);
}

using CodeRegister = Simd<int16_t, 2 * kRegisterLanes>::Type;

// In each 16-bit half, the larger one.
SAMEBIT_INLINE Words larger_codes(const Words& a, const Words& b) {
  const auto halves = [](Register<uint32_t> x) { return (CodeRegister)x; };
  const auto larger = [](CodeRegister x, CodeRegister y) { return x > y ? x : y; };
  SAMEBIT_EACH_PART(Words, (Register<uint32_t>)larger(halves(a.part[i]), halves(b.part[i])));
}

// One step of 16 columns. A lane that needs `exact_step` becomes NaN.
template <int Products>
SAMEBIT_INLINE Floats vector_step(int32_t kept_bits, const Floats& sums, const RowFragment& x,
                                  const PanelFragment& w, Index first, int v) {
  // Between these, a quantum is no denormal and no sum overflows.
  constexpr int32_t kLowest = kCodeOfOne - 100, kHighest = kCodeOfOne + 120;
  constexpr int32_t kMostQuanta = 62 << 25;  // any sum that wraps around seems larger than this

  const Ints size = view_as<int32_t>(abs(sums));
  const Ints carried = if_less(Ints(0), size, (size >> 23) + (kCodeOfOne - 127), Ints(0));
  Words codes = view_as<uint32_t>(carried);
  SAMEBIT_UNROLL for (Index k = first; k < first + Products; k += 2) {
    uint32_t pair;
    std::memcpy(&pair, x.codes + k, sizeof pair);
    codes = larger_codes(codes, w.codes[k / 2][v] + pair);
  }
  codes = larger_codes(codes, codes << 16) >> 16;
  const Words quantum = (larger_codes(codes, kLowest) - (kCodeOfOne - 127 + kept_bits)) << 23;
  const Floats per_quantum = view_as<float>((254u << 23) - quantum);

  const auto cut = [&](const Floats& y) {
    return view_as<uint32_t>(convert<int32_t>(y * per_quantum));
  };
  Words quanta = cut(sums);
  SAMEBIT_UNROLL for (Index k = first; k < first + Products; ++k) {
    quanta = quanta + cut(w.values[k][v] * x.values[k]);
    SAMEBIT_UNROLL for (auto& part : quanta.part) part = settled(part);
  }

  // Clearing the bit after the leading 24 makes the conversion round down.
  const Ints total = view_as<int32_t>(quanta), zero = 0, all = -1;
  const Words count = if_less(total, zero, 0u - quanta, quanta);
  const Floats rounded = convert<float>(view_as<int32_t>(count & (count >> 24 ^ ~0u)));
  const Floats result = rounded * view_as<float>(quantum | (quanta & 0x80000000u));

  const Ints code = view_as<int32_t>(codes);
  const Ints unusual = (if_less(Ints(2 * kNonzero), code, all, zero) & (code - kLowest)) |
                       (kHighest - code) | view_as<int32_t>(uint32_t(kMostQuanta) - count);
  return view_as<float>(view_as<int32_t>(result) | unusual >> 31);
}

// Stores a step's results for 16 columns, of which some are NaN and must be done again.
__attribute__((noinline)) void mend_step(const Cores& cores, float* sums, Floats after,
                                         const RowFragment& x, const PanelFragment& w, Index first,
                                         int v) {
  for (Index i = 0; i < kLanes; ++i) {
    const bool done = after[i] == after[i];
    sums[i] = done ? after[i] : exact_step(cores, sums[i], x, w, first, v * kLanes + i);
  }
}

template <int Products, Index First>
SAMEBIT_INLINE void take_step(const Cores& cores, float* sums, Index stride, const RowFragment* x,
                              Index rows, const PanelFragment& w) {
  const int32_t kept_bits = cores.kept_bits;
  for (const RowFragment* const end = x + rows; x < end; ++x, sums += stride) {
    SAMEBIT_UNROLL for (int v = 0; v < 2; ++v) {
      float* const at = sums + v * kLanes;
      const Floats after = vector_step<Products>(kept_bits, load(at), *x, w, First, v);
      if (__builtin_expect(at_least(after, after) == first_lanes(kLanes), 1)) {
        store(at, after);
      } else {
        mend_step(cores, at, after, *x, w, First, v);
      }
    }
  }
}

// sums[row][32 of `stride`] += x[row] . w
__attribute__((noinline)) void multiply_fragments(const Cores& cores, float* sums, Index stride,
                                                  const RowFragment* x, Index rows,
                                                  const PanelFragment& w) {
  if (cores.products == 16) return take_step<16, 0>(cores, sums, stride, x, rows, w);
  take_step<8, 0>(cores, sums, stride, x, rows, w);
  take_step<8, 8>(cores, sums, stride, x, rows, w);
}

}  // namespace
}  // namespace samebit
