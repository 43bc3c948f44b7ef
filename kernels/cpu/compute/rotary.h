// Rotary position embeddings.
//
// Rounding: a pair (a, b) becomes fma(a, cos, -(b * sin)) and fma(b, cos, a * sin).
#pragma once

#include "formats.h"

namespace samebit {
namespace {

// Lane 2i changes places with lane 2i + 1.
SAMEBIT_INLINE Floats swap_neighbours(const Floats& x) {
  using Pairs = Simd<uint64_t, kRegisterLanes / 2>::Type;
  SAMEBIT_EACH_PART(Floats, (FloatRegister)((Pairs)x.part[i] << 32 | (Pairs)x.part[i] >> 32));
}

// One row's angles, to turn each of its heads by.
class Rotation {
 public:
  Rotation(const Rotary& rotary, Index row, Index position)
      : angles_(row_of<float>(rotary.angles, rotary.by_row ? row : position)),
        half_(rotary.angles.columns / 2),
        interleaved_(rotary.interleaved) {
    for (Index i = 0; interleaved_ && i < half_; ++i) {
      cosines_[2 * i] = cosines_[2 * i + 1] = angles_[i];
      sines_[2 * i] = -angles_[half_ + i], sines_[2 * i + 1] = angles_[half_ + i];
    }
  }

  // Writes only the elements that turn. `out` may be `x`.
  template <class Out>
  void turn(Out* out, const float* x) const {
    const float* const angles = angles_;
    const Index half = half_;
    if (interleaved_) {
      return each_vector(2 * half, [&](Index i, Index count) {
        const Floats pairs = load(x + i, count);
        const Floats partners = swap_neighbours(pairs) * load(sines_ + i, count);
        store(out + i, fma(pairs, load(cosines_ + i, count), partners), count);
      });
    }
    each_vector(half, [&](Index i, Index count) {
      const Floats cos = load(angles + i, count), sin = load(angles + half + i, count);
      const Floats a = load(x + i, count), b = load(x + half + i, count);
      store(out + i, fma(a, cos, -0.0f - b * sin), count);
      store(out + half + i, fma(b, cos, a * sin), count);
    });
  }

 private:
  const float* angles_;
  Index half_;
  bool interleaved_;
  float cosines_[kMaxHeadDim], sines_[kMaxHeadDim];  // for each element, if interleaved
};

template <class Out>
void rotate_row(const Rotate& op, Index row) {
  const Rotation rotation(op.rotary, row, op.places[row].position);
  const Index turned = op.rotary.angles.columns;
  for (Index head = 0; head < op.x.columns; head += op.head_dim) {
    Out* out = row_of<Out>(op.out, row) + head;
    const float* x = row_of<float>(op.x, row) + head;
    rotation.turn(out, x);
    each_vector(op.head_dim - turned, [&](Index i, Index count) {
      store(out + turned + i, load(x + turned + i, count), count);
    });
  }
}

template <class T>
void rotate(const Rotate& op, Index row, Workspace&) {
  op.out.type == Type::float32 ? rotate_row<float>(op, row) : rotate_row<T>(op, row);
}

}  // namespace
}  // namespace samebit
