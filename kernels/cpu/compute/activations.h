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

template <int Planes, int Groups>
struct QuantizedBlock {
  uint32_t words[Planes][8];  // four codes each
  float scale;
  struct {
    int32_t start;  // of a dot product: it takes away what the weights' codes were raised by
    float sum, scaled_sum;
  } groups[Groups];

  SAMEBIT_INLINE void set(const Floats& low, const Floats& high, int32_t raised) {
    constexpr float kRounder = 0x1.8p23f;
    const auto size = [](const Floats& x) { return smaller(abs(x), kInfinity); };  // NaN too
    const float largest = largest_lane(larger(size(low), size(high)));
    scale = largest < kInfinity ? largest / 127 : __builtin_nanf("");
    Floats halves[2] = {0.0f, 0.0f};
    if (scale > 0) {
      const Floats inverse = 127 / largest;
      halves[0] = low * inverse + kRounder - kRounder;
      halves[1] = high * inverse + kRounder - kRounder;
    }
    SAMEBIT_UNROLL for (int half = 0; half < 2; ++half) {
      const Ints codes = convert<int32_t>(halves[half]), upper = (codes + 8) >> 4;
      store_bytes(words[0] + 4 * half, Planes == 2 ? codes - upper * 16 : codes);
      if constexpr (Planes == 2) store_bytes(words[1] + 4 * half, upper);
    }
    SAMEBIT_UNROLL for (int g = 0; g < Groups; ++g) {
      const float sum = sum_lanes(Groups == 2 ? halves[g] : halves[0] + halves[1]);
      groups[g] = {-raised * int32_t(sum), sum, scale * sum};
    }
  }
};

// For weights that are no integers.
struct FloatBlock {
  float values[kDepth];

  SAMEBIT_INLINE void set(const Floats& low, const Floats& high, int32_t) {
    store(values, low), store(values + kLanes, high);
  }
};

// Rounds kDepth values to float16, but for those that would become infinite. `to` may be `from`.
SAMEBIT_INLINE void round_where_finite(float* to, const float* from) {
  Float16 halves[kDepth];
  float rounded[kDepth];
  for (Index i = 0; i < kDepth; i += kLanes) {
    store(halves + i, load(from + i));
    store(rounded + i, load(halves + i));
  }
  for (Index i = 0; i < kDepth; ++i) {
    const float wide = from[i], narrow = rounded[i];
    to[i] = __builtin_fabsf(narrow) < kInfinity ? narrow : wide;
  }
}

template <class T, class Block>
void prepare_rows(Block* to, const Linear& op, Index first_row, Index rows, int32_t raised) {
  const int32_t* order = op.weights.column_order;
  for (Index r = 0; r < rows; ++r) {
    const T* x = row_of<T>(op.x, first_row + r);
    for (Index k = 0, depth = op.x.columns; k < depth; k += kDepth) {
      T gathered[kDepth];
      for (Index i = 0; order && i < kDepth; ++i) gathered[i] = x[order[k + i]];
      const T* from = order ? gathered : x + k;
      if constexpr (sizeof(T) == sizeof(float)) {
        if (op.weights.rounds_to_float16) round_where_finite(gathered, from), from = gathered;
      }
      prefetch(x + k, op.x.stride);
      to[k / kDepth * rows + r].set(load(from), load(from + kLanes), raised);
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
