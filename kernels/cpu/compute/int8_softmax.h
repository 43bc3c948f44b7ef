// One segment's softmax for one tile of queries, over the 8-bit cache.
//
// Order: none. Every sum here is exact, as kernels/reference/int8_attention.py defines it, so each
// instruction set uses what it has. With VNNI or `sdot`, a 14-bit code's two digits are two rows of
// bytes. Elsewhere it stays whole, and the cache's codes are widened to 16 bits.
#pragma once

#include "int8_cache.h"
#include "softmax_tile.h"

namespace samebit {
namespace {

constexpr int kDigitBits = 7, kLargestCode = (1 << 2 * kDigitBits) - 1;
constexpr float kNoScore = -3.0e38f;

#ifdef SAMEBIT_DOT_PRODUCT

using Factor = Code;  // an element of the left operand: a query's or a weight's code, or a digit of it
constexpr int kDigits = 2;

SAMEBIT_INLINE WordRegister load_codes(const Code* from) { return load_register<uint32_t>(from); }

// The high digits lie `stride` after the low ones.
SAMEBIT_INLINE void store_factors(Factor* to, Index stride, const Ints& codes) {
  store_bytes(to, codes & ((1 << kDigitBits) - 1));
  store_bytes(to + stride, codes >> kDigitBits);
}

#else

using Factor = int16_t;
constexpr int kDigits = 1;

SAMEBIT_INLINE WordRegister load_codes(const Code* from) {
#if SAMEBIT_REGISTER_BYTES == 64
  return (WordRegister)_mm512_cvtepi8_epi16(_mm256_loadu_si256((const __m256i*)from));
#elif SAMEBIT_REGISTER_BYTES == 32
  return (WordRegister)_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from));
#elif defined(__x86_64__)
  const __m128i codes = _mm_loadl_epi64((const __m128i*)from);
  return (WordRegister)_mm_srai_epi16(_mm_unpacklo_epi8(codes, codes), 8);
#else
  return (WordRegister)vmovl_s8(vld1_s8(from));
#endif
}

SAMEBIT_INLINE void store_factors(Factor* to, Index, const Ints& codes) {
#if SAMEBIT_REGISTER_BYTES == 32
  const __m256i mixed = _mm256_packs_epi32((__m256i)codes.part[0], (__m256i)codes.part[1]);
  store_register(to, _mm256_permute4x64_epi64(mixed, 0b11011000));
#else
  SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
    const auto narrow = __builtin_convertvector(codes.part[i], Register<Factor>);
    store_register(to + i * kRegisterLanes, narrow);
  }
#endif
}

// Adds both products of each lane's 16-bit halves.
SAMEBIT_INLINE IntRegister add_products(IntRegister sums, WordRegister a, WordRegister b) {
#if SAMEBIT_REGISTER_BYTES == 64
  return sums + (IntRegister)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif SAMEBIT_REGISTER_BYTES == 32
  return sums + (IntRegister)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__x86_64__)
  return sums + (IntRegister)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  const int32x4_t low = vmull_s16(vget_low_s16(x), vget_low_s16(y));
  return sums + (IntRegister)vpaddq_s32(low, vmull_high_s16(x, y));
#endif
}

#endif

constexpr int kTileQueries = kTileRows / kDigits;

// A few queries by 16 or 32 columns of dot products, held in registers.
template <int Queries>
struct Dots {
  static constexpr int kRows = Queries * kDigits, kVectors = kTileVectors<kRows>;
  Ints sums[kRows][kVectors];

  // Calls `body(query, vector, its products)`.
  template <class Body>
  SAMEBIT_INLINE void finish(Body body) {
    each([&](int r, int v) {
      if (r % kDigits) return;
      const Words high = view_as<uint32_t>(sums[r + kDigits - 1][v]) << kDigitBits;
      body(r / kDigits, v, convert<float>(kDigits == 2 ? sums[r][v] + view_as<int32_t>(high) : sums[r][v]));
    });
  }

  template <class Body>
  __attribute__((flatten)) SAMEBIT_INLINE void each(Body body) {
    SAMEBIT_UNROLL for (int r = 0; r < kRows; ++r) {
      SAMEBIT_UNROLL for (int v = 0; v < kVectors; ++v) body(r, v);
    }
  }

  // Takes kLaneCodes of the depth. `x` is [kRows][Stride], and the others point at 16 columns each.
  template <Index Stride, bool codes_are_unsigned>
  SAMEBIT_INLINE void step(const Factor* x, const Code* first, const Code* second) {
    WordRegister columns[kVectors][kParts];
    SAMEBIT_UNROLL for (int i = 0; i < kVectors * kParts; ++i) {
      const Code* const from = i < kParts ? first : second;
      columns[i / kParts][i % kParts] = load_codes(from + i % kParts * kRegisterLanes * kLaneCodes);
    }
    each([&](int r, int v) {
      uint32_t word;
      std::memcpy(&word, x + r * Stride, sizeof word);
      SAMEBIT_UNROLL for (int i = 0; i < kParts; ++i) {
        const WordRegister a = columns[v][i], b = broadcast(word);
        IntRegister& sum = sums[r][v].part[i];
        sum = settled(codes_are_unsigned ? add_products(sum, a, b) : add_products(sum, b, a));
      }
    });
  }
};

// The groups that will be needed next. The multiply loops fetch a few of their lines at a time.
class GroupFetcher {
 public:
  void clear(Index group_bytes) { group_bytes_ = group_bytes, count_ = next_ = left_ = 0; }
  void add(const Code* group) { groups_[count_++] = group; }
  void spread_over(Index steps) { pace_ = kLine * ceil_div(count_ * group_bytes_, steps * kLine); }

  SAMEBIT_INLINE void step() {
    for (Index wanted = pace_; wanted > 0;) {
      if (left_ == 0) {
        if (next_ == count_) return;
        at_ = groups_[next_++], left_ = group_bytes_;
      }
      const Index bytes = min(wanted, left_);
      for (Index line = 0; line < bytes; line += kLine) prefetch(at_, line);
      at_ += bytes, left_ -= bytes, wanted -= bytes;
    }
  }

 private:
  static constexpr Index kLine = 64;
  const Code *groups_[3 * kSegmentGroups], *at_;
  Index group_bytes_, count_, next_, left_, pace_;
};

constexpr Index kQueryStride = kMaxHeadDim + 64;  // so that rows spread over the L1 cache's sets
using QueryCodes = Factor[kDigits][kQueryStride];

struct QueryScale {
  float factor;   // turns a product into a score in base 2, or into the argument of the cap's tanh
  int32_t start;  // of a dot product: it takes away what the keys' codes were raised by
};

struct Int8Softmax {
  static constexpr bool kKeepsNegativeZero = false;  // in a result

  // Fixed for a task.
  Index dim;  // padded
  float soft_cap;
  // Set for each segment.
  const Code *keys[kSegmentGroups], *values[kSegmentGroups];  // of each group
  GroupFetcher upcoming;

  // Row r sees `spans[r]` of the segment; later rows never see earlier. Writes a state for each.
  void run(float* states, const QueryCodes* queries, const QueryScale* scales, const Span* spans,
           Index rows) {
    const Index size = dim + kLanes;
    const Span any{spans[0].begin & -kGroup, (spans[rows - 1].end + kGroup - 1) & -kGroup};
    with_rows<kTileQueries>(
        rows, [&]<int Rows>(Constant<Rows>) { score<Rows>(queries[0][0], scales, any); });
    // Row by row in each phase, so that one row's work hides another's wait for its largest.
    float largest[kTileQueries];
    for (Index r = 0; r < rows; ++r) largest[r] = prepare_scores(scores_[r], spans[r], any);
    for (Index r = 0; r < rows; ++r) {
      const Floats total = keep_lanes(1 << kTotalWeight, soften(r, any, largest[r]), 0.0f);
      store(states + r * size + dim, keep_lanes(1 << kLargestScore, largest[r], total));
    }
    for (Index r = 0; r < rows; ++r) encode_weights(r, any);
    with_rows<kTileQueries>(rows, [&]<int Rows>(Constant<Rows>) { weigh<Rows>(states, any); });
  }

 private:
  SAMEBIT_INLINE Floats scales_of(const Code* group) const {
    return load_bits<float>(group + kGroup * dim);
  }

  template <int Rows>
  __attribute__((noinline)) void score(const Factor* queries, const QueryScale* scales, Span span) {
    constexpr Index kVectors = Dots<Rows>::kVectors;
    for (Index at = span.begin & -(kVectors * kGroup); at < span.end; at += kVectors * kGroup) {
      const Code* const* const groups = keys + at / kGroup;
      const Code *first = groups[0], *second = groups[kVectors - 1];
      Dots<Rows> dots;
      dots.each([&](int r, int v) {
        dots.sums[r][v] = kKeysRaised && r % kDigits == 0 ? scales[r / kDigits].start : 0;
      });
      for (Index strip = 0; strip < dim; strip += kGroup) {
        upcoming.step();
        _Pragma("GCC unroll 4") for (Index d = strip; d < strip + kGroup; d += kLaneCodes) {
          dots.template step<kQueryStride, true>(queries + d, first + d * kGroup,
                                                 second + d * kGroup);
        }
      }
      const Floats key_scales[] = {scales_of(first), scales_of(second)};
      dots.finish([&](int r, int v, const Floats& products) {
        store(scores_[r] + at + v * kLanes, products * key_scales[v] * scales[r].factor);
      });
    }
  }

  // Caps one row's scores, hides those that it cannot see, and gives the largest.
  SAMEBIT_INLINE float prepare_scores(float* scores, Span seen, Span any) const {
    for (Index at = any.begin; soft_cap != 0 && at < any.end; at += kLanes) {
      store(scores + at, tanh(load(scores + at)) * (soft_cap * kLog2E));
    }
    const auto hide = [&](Index at) {
      const uint32_t lanes = first_lanes(seen.end - at) & ~first_lanes(seen.begin - at);
      store(scores + at, keep_lanes(lanes, load(scores + at), -kInfinity));
    };
    for (Index at = any.begin; at < seen.begin; at += kLanes) hide(at);
    for (Index at = seen.end & -kLanes; at < any.end; at += kLanes) hide(at);
    Floats largest = kNoScore;
    for (Index at = any.begin; at < any.end; at += kLanes) {
      largest = larger(load(scores + at), largest);
    }
    return largest_lane(largest);
  }

  // Turns one row's scores into weights times their values' scales, and gives the weights' total.
  SAMEBIT_INLINE float soften(Index row, Span span, float largest) {
    constexpr float kTotalRounder = 0x1p7f;
    float* const scores = scores_[row];
    Floats total = 0.0f, heaviest = 0.0f;
    for (Index at = span.begin; at < span.end; at += kLanes) {
      const Floats weights = exp2<true>(load(scores + at) - largest);
      total = total + (weights + kTotalRounder - kTotalRounder);
      const Floats scaled = weights * scales_of(values[uint64_t(at) / kGroup]);
      heaviest = larger(scaled, heaviest);
      store(scores + at, scaled);
    }
    scales_[row] = largest_lane(heaviest) / kLargestCode;
    return sum_lanes(total);
  }

  // Where the scale is 0 or the total is NaN, the codes do not matter, and the mask bounds them.
  SAMEBIT_INLINE void encode_weights(Index row, Span span) {
    const Floats inverse = 1 / scales_[row];
    for (Index at = span.begin; at < span.end; at += kLanes) {
      const Ints codes = view_as<int32_t>(fma(load(scores_[row] + at), inverse, 0x1p23f));
      store_factors(weights_[row][0] + at, kSegment, codes & kLargestCode);
    }
  }

  template <int Rows>
  __attribute__((noinline)) void weigh(float* states, Span span) {
    constexpr int kVectors = Dots<Rows>::kVectors;
    const Factor* const x = weights_[0][0];
    for (Index column = 0; column < dim; column += kVectors * kLanes) {
      const Index offset = (column & -kPanel) * kGroup + (column & kLanes) * kLaneCodes;
      Dots<Rows> dots;
      dots.each([&](int r, int v) { dots.sums[r][v] = 0; });
      for (Index at = span.begin; at < span.end; at += kGroup) {
        upcoming.step();
        const Code* const strip = values[uint64_t(at) / kGroup] + offset;
        _Pragma("GCC unroll 4") for (Index k = 0; k < kGroup; k += kLaneCodes) {
          const Code* const codes = strip + k * kPanel;
          dots.template step<kSegment, false>(x + at + k, codes, codes + kLanes * kLaneCodes);
        }
      }
      dots.finish([&](int r, int v, const Floats& sums) {
        store(states + r * (dim + kLanes) + column + v * kLanes, sums * scales_[r]);
      });
    }
  }

  alignas(64) float scores_[kTileQueries][kSegment];
  alignas(64) Factor weights_[kTileQueries][kDigits][kSegment];
  float scales_[kTileQueries];  // of each row's weights
};

}  // namespace
}  // namespace samebit
