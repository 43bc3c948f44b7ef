// The formats of quantized weights, as kernels/block_formats.py describes them.
//
// A panel keeps its 32 columns' blocks as they were stored, but interleaved: the first 32-bit word
// of each, then the second, and so on. One or two bytes that fill no word, the loose field, come
// last. So a matrix takes its stored size, and each lane of a register decodes one column.
#pragma once

#include "byte_products.h"
#include "formats.h"

namespace samebit {
namespace {

// What a format has besides codes and scales.
enum class Term {
  none,
  offset,  // weight = scale * code + term
  zero,    // weight = scale * (code + term)
};

// 32 weights in each lane, four codes to a word. A group has 32 of them or 16.
struct Codes {
  WordRegister (&words)[8];
  FloatRegister (&scales)[2];
  FloatRegister (&terms)[2];
};

// One register's columns of one stored block. A format adds `read(out, j)`, which decodes the
// block's j-th 32 weights to unsigned codes: up to kLargest, and kZero more than their values.
template <int Weights, int Bytes, int LooseAt = 0>
class Stored {
 public:
  static constexpr int kWeights = Weights, kBytes = Bytes, kLooseAt = LooseAt;
  static constexpr int kWords = Bytes / 4, kLooseBytes = Bytes % 4;
  static constexpr int kGroups = 1, kZero = 0;  // groups in 32 weights
  static constexpr Term kTerm = Term::none;

  SAMEBIT_INLINE void open(const char* block, Index lane) {
    words_ = block + 4 * lane, loose_ = block + 4 * kWords * kPanel + kLooseBytes * lane;
  }

 protected:
  SAMEBIT_INLINE WordRegister word(Index i) const {
    return load_register<uint32_t>(words_ + 4 * kPanel * i);
  }
  SAMEBIT_INLINE FloatRegister loose_float16() const {
    return from_float16(load_register<uint16_t>(loose_));
  }
  SAMEBIT_INLINE WordRegister loose_integer() const {
    if constexpr (kLooseBytes == 2) return widen_halves(load_register<uint16_t>(loose_));
    return load_bytes(loose_);
  }

  // Q4_0's order: 16 bytes hold 16 codes in their low halves, then 16 in their high ones.
  SAMEBIT_INLINE WordRegister nibbles(Index first_word, int step) const {
    return word(first_word + step % 4) >> step / 4 * 4 & 0x0F0F0F0F;
  }

 private:
  const char *words_, *loose_;
};

// Bits [from, from + Bits) of each byte, moved to bit `to`.
template <int Bits>
SAMEBIT_INLINE WordRegister byte_fields(WordRegister word, int from, int to = 0) {
  const WordRegister moved = from < to ? word << (to - from) : word >> (from - to);
  return moved & (((1u << Bits) - 1) << to) * 0x01010101u;
}

// Bits [from, from + Bits) of each word.
template <int Bits>
SAMEBIT_INLINE WordRegister field(WordRegister word, int from) {
  return word >> from & ((1u << Bits) - 1);
}

SAMEBIT_INLINE FloatRegister as_number(WordRegister x) {
  return __builtin_convertvector((IntRegister)x, FloatRegister);
}

SAMEBIT_INLINE FloatRegister low_float16(WordRegister word) {
  return from_float16(__builtin_convertvector(word, HalfRegister));
}

#define SAMEBIT_EACH_STEP(expression) \
  SAMEBIT_UNROLL for (int step = 0; step < 8; ++step) out.words[step] = expression

struct Q4_0 : Stored<32, 18> {
  static constexpr int kLargest = 15, kZero = 8;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(nibbles(0, step));
    out.scales[0] = loose_float16();
  }
};

struct Q4_1 : Stored<32, 20> {
  static constexpr int kLargest = 15;
  static constexpr Term kTerm = Term::offset;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(nibbles(1, step));
    out.scales[0] = low_float16(word(0)), out.terms[0] = low_float16(word(0) >> 16);
  }
};

// Q5_0 and Q5_1 store code i's fifth bit as bit i of a word. `write_matrix` moves it to bit i / 4
// of byte i % 4, where a shift and a mask reach a step's four.
SAMEBIT_INLINE uint32_t transpose_fifth_bits(uint32_t bits) {
  uint32_t moved = 0;
  SAMEBIT_UNROLL for (int step = 0; step < 8; ++step) {
    moved |= ((bits >> 4 * step & 15) * 0x00204081 & 0x01010101) << step;
  }
  return moved;
}

struct Q5_0 : Stored<32, 22> {
  static constexpr int kLargest = 31, kZero = 16, kFifthBitsWord = 0;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(nibbles(1, step) | byte_fields<1>(word(0), step, 4));
    out.scales[0] = loose_float16();
  }
};

struct Q5_1 : Stored<32, 24> {
  static constexpr int kLargest = 31, kFifthBitsWord = 1;
  static constexpr Term kTerm = Term::offset;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(nibbles(2, step) | byte_fields<1>(word(1), step, 4));
    out.scales[0] = low_float16(word(0)), out.terms[0] = low_float16(word(0) >> 16);
  }
};

struct Q8_0 : Stored<32, 34> {
  static constexpr int kLargest = 255, kZero = 128;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(word(step) ^ 0x80808080);
    out.scales[0] = loose_float16();
  }
};

struct Q2_K : Stored<256, 84> {
  static constexpr int kLargest = 3, kGroups = 2;
  static constexpr Term kTerm = Term::offset;
  FloatRegister scale, offset;

  SAMEBIT_INLINE void open(const char* block, Index lane) {
    Stored::open(block, lane);
    scale = low_float16(word(20)), offset = -low_float16(word(20) >> 16);
  }
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<2>(word(4 + j / 4 * 8 + step), j % 4 * 2));
    const WordRegister pair = word(j / 2) >> j % 2 * 16;
    SAMEBIT_UNROLL for (int g = 0; g < 2; ++g) {
      out.scales[g] = scale * as_number(pair >> 8 * g & 15);
      out.terms[g] = offset * as_number(pair >> (8 * g + 4) & 15);
    }
  }
};

struct Q3_K : Stored<256, 110, 108> {
  static constexpr int kLargest = 7, kZero = 4, kGroups = 2;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<2>(word(8 + j / 4 * 8 + step), j % 4 * 2) |
                      byte_fields<1>(word(step), j, 2));
    const WordRegister pair = byte_fields<4>(word(24 + j / 2 % 2), j % 2 * 16 + j / 4 * 4) |
                              byte_fields<2>(word(26), j % 2 * 16 + j / 2 * 2, 4);
    SAMEBIT_UNROLL for (int g = 0; g < 2; ++g) {
      out.scales[g] = loose_float16() * as_number((pair >> 8 * g & 63) - 32);
    }
  }
};

// Q4_K and Q5_K start alike: two float16 factors, then eight 6-bit scales and as many minima.
template <int Bytes>
struct WithMinima : Stored<256, Bytes> {
  static constexpr Term kTerm = Term::offset;
  using Stored<256, Bytes>::word;
  FloatRegister scale, offset;
  WordRegister scales[2], minima[2];  // a byte each

  SAMEBIT_INLINE void open(const char* block, Index lane) {
    Stored<256, Bytes>::open(block, lane);
    scale = low_float16(word(0)), offset = -low_float16(word(0) >> 16);
    scales[0] = word(1) & 0x3F3F3F3F, minima[0] = word(2) & 0x3F3F3F3F;
    scales[1] = (word(3) & 0x0F0F0F0F) | (word(1) >> 2 & 0x30303030);
    minima[1] = (word(3) >> 4 & 0x0F0F0F0F) | (word(2) >> 2 & 0x30303030);
  }
  SAMEBIT_INLINE void read_scales(Codes out, int j) const {
    out.scales[0] = scale * as_number(field<8>(scales[j / 4], j % 4 * 8));
    out.terms[0] = offset * as_number(field<8>(minima[j / 4], j % 4 * 8));
  }
};

struct Q4_K : WithMinima<144> {
  static constexpr int kLargest = 15;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<4>(word(4 + j / 2 * 8 + step), j % 2 * 4));
    read_scales(out, j);
  }
};

struct Q5_K : WithMinima<176> {
  static constexpr int kLargest = 31;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<4>(word(12 + j / 2 * 8 + step), j % 2 * 4) |
                      byte_fields<1>(word(4 + step), j, 4));
    read_scales(out, j);
  }
};

struct Q6_K : Stored<256, 210, 208> {
  static constexpr int kLargest = 63, kZero = 32, kGroups = 2;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<4>(word(j / 4 * 16 + j % 2 * 8 + step), j / 2 % 2 * 4) |
                      byte_fields<2>(word(32 + j / 4 * 8 + step), j % 4 * 2, 4));
    const WordRegister pair = word(48 + j / 2) >> j % 2 * 16;
    SAMEBIT_UNROLL for (int g = 0; g < 2; ++g) {
      const IntRegister factor = (IntRegister)(pair << (24 - 8 * g)) >> 24;
      out.scales[g] = loose_float16() * as_number((WordRegister)factor);
    }
  }
};

constexpr uint8_t kIq4Levels[16] = {1,   24,  45,  63,  79,  93,  106, 118,  // plus 128
                                    129, 141, 153, 166, 181, 197, 217, 241};

struct IQ4_NL : Stored<32, 18> {
  static constexpr int kLargest = 241, kZero = 128;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(look_up(kIq4Levels, nibbles(0, step)));
    out.scales[0] = loose_float16();
  }
};

struct IQ4_XS : Stored<256, 136> {
  static constexpr int kLargest = 241, kZero = 128;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(look_up(kIq4Levels, nibbles(2 + 4 * j, step)));
    const WordRegister factor = field<4>(word(1), 4 * j) | field<2>(word(0), 16 + 2 * j) << 4;
    out.scales[0] = low_float16(word(0)) * as_number(factor - 32);
  }
};

constexpr uint8_t kFp4Doubled[16] = {12, 13, 14, 15, 16, 18, 20, 24,  // plus 12
                                     12, 11, 10, 9,  8,  6,  4,  0};

struct MXFP4 : Stored<32, 17> {
  static constexpr int kLargest = 24, kZero = 12;
  SAMEBIT_INLINE void read(Codes out, int) const {
    SAMEBIT_EACH_STEP(look_up(kFp4Doubled, nibbles(0, step)));
    const WordRegister exponent = loose_integer();  // of twice the scale
    out.scales[0] = (FloatRegister)(exponent == 0 ? exponent : (exponent - 1) << 23);
  }
};

// The size of the E4M3 number in each word's top byte, with 480 for NaN.
SAMEBIT_INLINE FloatRegister unsigned_e4m3(WordRegister top) {
  const auto normal = (FloatRegister)((top >> 4 & 0x07F00000) + (120 << 23));
  // With the lowest exponent there is no leading 1, and only there is this the smaller.
  return smaller(normal, normal + normal - 0x1p-6f);
}

struct Nvfp4 : Stored<64, 41, 40> {
  static constexpr int kLargest = 24, kZero = 12, kGroups = 2;
  FloatRegister factor, divisor;  // the tensor's scale, and 1

  SAMEBIT_INLINE void open(const char* block, Index lane) {
    Stored::open(block, lane);
    const FloatRegister scale = (FloatRegister)word(0), one = FloatRegister{} + 1;
    factor = loose_integer() == 0 ? scale : one, divisor = loose_integer() == 0 ? one : scale;
  }
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(look_up(kFp4Doubled, nibbles(2 + 4 * j, step)));
    SAMEBIT_UNROLL for (int g = 0; g < 2; ++g) {
      out.scales[g] = unsigned_e4m3(word(1) << (24 - 16 * j - 8 * g)) * 0.5f * factor / divisor;
    }
  }
};

// The repacked IQ formats start with a 4-bit `s` for each group, and end with a float16.
// A group's scale is that float16 * (2 * s + 1) / Divisor.
template <int Bytes, int Groups, int Divisor>
struct WithOddScales : Stored<256, Bytes, Bytes - 2> {
  static constexpr int kGroups = Groups;
  FloatRegister scale;

  SAMEBIT_INLINE void open(const char* block, Index lane) {
    Stored<256, Bytes, Bytes - 2>::open(block, lane);
    scale = this->loose_float16() * (1.0f / Divisor);
  }
  SAMEBIT_INLINE void read_scales(Codes out, int j) const {
    SAMEBIT_UNROLL for (int g = 0; g < Groups; ++g) {
      const int group = Groups * j + g;
      const WordRegister s = field<4>(this->word(group / 8), group % 8 * 4);
      out.scales[g] = scale * as_number(s << 1 | 1);
    }
  }
};

struct Iq1 : WithOddScales<78, 2, 8> {
  static constexpr int kLargest = 26, kZero = 9;
  SAMEBIT_INLINE WordRegister shift(int bit) const {
    return (WordRegister)((IntRegister)(word(2) << (31 - bit)) >> 31) & 0x02020202;
  }
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<2>(word(3 + 2 * j + step % 2), step / 2 * 2, 3) |
                      shift(4 * j + step / 2));
    read_scales(out, j);
  }
};

struct Iq2 : WithOddScales<106, 2, 8> {
  static constexpr int kLargest = 86, kZero = 43;
  static constexpr uint8_t kLevels[16] = {0, 0, 18, 35, 51, 68, 86, 86};
  SAMEBIT_INLINE WordRegister ranks(int first, int step) const {
    if (step < 6) return byte_fields<3>(word(first + step % 3), step / 3 * 3);
    return byte_fields<2>(word(first + step - 6), 6) | byte_fields<1>(word(first + 2), step, 2);
  }
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(look_up(kLevels, ranks(2 + 3 * j, step)));
    read_scales(out, j);
  }
};

struct Iq3Xxs : WithOddScales<134, 1, 2> {
  static constexpr int kLargest = 62, kZero = 31;
  static constexpr uint8_t kLevels[16] = {0,  5,  9,  13, 17, 21, 25, 29,
                                          33, 37, 41, 45, 49, 53, 57, 62};
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(look_up(kLevels, nibbles(1 + 4 * j, step)));
    read_scales(out, j);
  }
};

struct Iq3S : WithOddScales<134, 1, 1> {
  static constexpr int kLargest = 30, kZero = 15;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(byte_fields<4>(word(1 + 4 * j + step % 4), step / 4 * 4, 1));
    read_scales(out, j);
  }
};

template <int Weights>
struct Int4 : Stored<Weights, 5 + Weights / 2, 4> {
  static constexpr int kLargest = 15;
  static constexpr Term kTerm = Term::zero;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(this->nibbles(1 + 4 * j, step));
    out.scales[0] = (FloatRegister)this->word(0), out.terms[0] = as_number(-this->loose_integer());
  }
};

template <int Weights>
struct Int8 : Stored<Weights, 6 + Weights, 4> {
  static constexpr int kLargest = 255;
  static constexpr Term kTerm = Term::zero;
  SAMEBIT_INLINE void read(Codes out, int j) const {
    SAMEBIT_EACH_STEP(this->word(1 + 8 * j + step) ^ 0x80808080);
    const IntRegister zero = (IntRegister)(this->loose_integer() << 16) >> 16;
    out.scales[0] = (FloatRegister)this->word(0);
    out.terms[0] = as_number((WordRegister)(-128 - zero));
  }
};

#undef SAMEBIT_EACH_STEP

// A format whose codes are no integers. Its `read` gives weights 4 * step to 4 * step + 3.
template <class F>
concept FloatFormat = !requires { F::kLargest; };

struct Float32 : Stored<32, 128> {
  SAMEBIT_INLINE void read(FloatRegister* weights, Index step) const {
    SAMEBIT_UNROLL for (int i = 0; i < 4; ++i) weights[i] = (FloatRegister)word(4 * step + i);
  }
};

// E4M3
struct Fp8 : Stored<32, 36> {
  SAMEBIT_INLINE FloatRegister scale() const { return (FloatRegister)word(0); }

  // The value of code 4 * step + i.
  SAMEBIT_INLINE FloatRegister code(Index step, int i) const {
    const WordRegister top = word(1 + step) << (24 - 8 * i);
    const FloatRegister size = unsigned_e4m3(top);
    const WordRegister bits = size == 480.0f ? broadcast(0x7FC00000) : (WordRegister)size;
    return (FloatRegister)(bits | (top & 0x80000000));
  }

  SAMEBIT_INLINE void read(FloatRegister* weights, Index step) const {
    SAMEBIT_UNROLL for (int i = 0; i < 4; ++i) weights[i] = scale() * code(step, i);
  }
};

}  // namespace
}  // namespace samebit
