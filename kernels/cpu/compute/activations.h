// A quantized matmul's left operand: each 32 activations as int8 codes and one scale.
//
// Rounding: the scale is largest / 127, and a code is x * (127 / largest) rounded to float32 and
// then to the nearest integer, ties to even. Where the scale is zero, or is NaN because the block
// holds NaN or infinity, the codes are zero.
#pragma once

#include "byte_products.h"
#include "formats.h"

namespace samebit {
namespace {

// 32 activations, on their way to a block.
struct Activations {
  Floats halves[2];
  float largest;  // of their sizes, and infinite where one is NaN
};

template <Summing>
struct ActivationCodes {
  uint32_t words[8];  // four codes each
};
template <>
struct ActivationCodes<Summing::signs_apart> {
  uint32_t words[8], signs[8];  // the codes' sizes, and a byte of ones for each negative code
};

template <Summing How, int Groups>
struct QuantizedBlock : ActivationCodes<How> {
  float scale;
  struct {
    int32_t start;  // of a dot product: it undoes the raising and complementing of weights' codes
    float sum, scaled_sum;
  } groups[Groups];

  SAMEBIT_INLINE void set(const Activations& x, int32_t raised) {
    constexpr float kRounder = 0x1.8p23f;
    constexpr bool kSignsApart = How == Summing::signs_apart;
    scale = x.largest < kInfinity ? x.largest / 127 : __builtin_nanf("");
    Floats codes[2] = {0.0f, 0.0f};
    if (scale > 0) {
      const Floats inverse = 127 / x.largest;
      codes[0] = x.halves[0] * inverse + kRounder - kRounder;
      codes[1] = x.halves[1] * inverse + kRounder - kRounder;
    }
    SAMEBIT_UNROLL for (int half = 0; half < 2; ++half) {
      const Floats& code = codes[half];
      store_bytes(this->words + 4 * half, convert<int32_t>(kSignsApart ? abs(code) : code));
      if constexpr (kSignsApart) store_bytes(this->signs + 4 * half, convert<int32_t>(code) >> 31);
    }
    SAMEBIT_UNROLL for (int g = 0; g < Groups; ++g) {
      const Floats first = codes[g], second = Groups == 1 ? codes[1] : 0.0f;
      const float sum = sum_lanes(first + second);
      int32_t start = -raised * int32_t(sum);
      if constexpr (kSignsApart) {
        start -= int32_t(sum_lanes(smaller(first, 0.0f) + smaller(second, 0.0f)));
      } else if constexpr (How == Summing::pairs) {  // each half of the word has a start of its own
        const int32_t low = -raised * int32_t(sum_lanes(keep_lanes(0x3333, first + second, 0.0f)));
        start = int32_t(uint16_t(low) | uint32_t(start - low) << 16);
      }
      groups[g] = {start, sum, scale * sum};
    }
  }
};

// For weights that are no integers.
struct FloatBlock {
  float values[kDepth];

  SAMEBIT_INLINE void set(const Activations& x, int32_t) {
    store(values, x.halves[0]), store(values + kLanes, x.halves[1]);
  }
};

// Rounds to float16, but for the values that would become infinite.
SAMEBIT_INLINE Floats round_where_finite(const Floats& wide) {
  Float16 stored[kLanes];
  store(stored, wide);
  const Floats narrow = load(stored);
  return if_less(abs(narrow), Floats(kInfinity), narrow, wide);
}

// Reads the activations of a row that meet the weights from `k` on.
template <class T>
SAMEBIT_INLINE void read_activations(Activations& to, const T* row, Index k,
                                     const Weights& weights) {
  const int32_t* order = weights.column_order;
  T gathered[kDepth];
  for (Index i = 0; order && i < kDepth; ++i) gathered[i] = row[order[k + i]];
  const bool rounds = sizeof(T) == sizeof(float) && weights.rounds_to_float16;
  Floats sizes = 0.0f;
  SAMEBIT_UNROLL for (int half = 0; half < 2; ++half) {
    const Floats values = load((order ? gathered : row + k) + half * kLanes);
    to.halves[half] = rounds ? round_where_finite(values) : values;
    sizes = larger(sizes, smaller(abs(to.halves[half]), kInfinity));
  }
  to.largest = largest_lane(sizes);
}

// One block's steps are a long chain. The CPU overlaps more of them in two short loops than in one.
template <class T, class Block>
void prepare_rows(Block* to, const Linear& op, Index first_row, Index rows, int32_t raised) {
  constexpr Index kRun = 16;
  const Index blocks = op.x.columns / kDepth;
  for (Index r = 0; r < rows; ++r) {
    const T* row = row_of<T>(op.x, first_row + r);
    for (Index first = 0; first < blocks; first += kRun) {
      const Index count = min(kRun, blocks - first);
      Activations run[kRun];
      for (Index i = 0, k = first * kDepth; i < count; ++i, k += kDepth) {
        prefetch(row + k, op.x.stride), prefetch(row + k + kLanes, op.x.stride);
        read_activations(run[i], row, k, op.weights);
      }
      for (Index i = 0; i < count; ++i) to[(first + i) * rows + r].set(run[i], raised);
    }
  }
}

// Lays the rows out as [depth / 32][row].
template <class Block>
void prepare_rows(Block* to, const Linear& op, Index first_row, Index rows, int32_t raised) {
  if (op.x.type == Type::bfloat16) return prepare_rows<BFloat16>(to, op, first_row, rows, raised);
  if (op.x.type == Type::float16) return prepare_rows<Float16>(to, op, first_row, rows, raised);
  prepare_rows<float>(to, op, first_row, rows, raised);
}

}  // namespace
}  // namespace samebit
