// Pooling over positions, and activations over a pooled row.
//
// Order: a column takes its positions one by one, in float32, and is divided once at the end.
// Sums along a row are as in rows.h.
#pragma once

#include "logits.h"
#include "rows.h"

namespace samebit {
namespace {

SAMEBIT_INLINE Floats fold_position(PoolMode mode, const Floats& so_far, const Floats& x,
                                    Index position) {
  if (position == 0 || mode == PoolMode::last) return x;
  if (mode == PoolMode::first) return so_far;
  if (mode == PoolMode::max) return keep_lanes(at_least(so_far, so_far), larger(so_far, x), so_far);
  return mode == PoolMode::weighted_mean ? fma(x, float(position + 1), so_far) : so_far + x;
}

float divisor_of(PoolMode mode, Index length) {
  if (mode == PoolMode::mean) return float(length);
  if (mode == PoolMode::mean_sqrt_len) return __builtin_sqrtf(float(length));
  return mode == PoolMode::weighted_mean ? float(length * (length + 1) / 2) : 1;
}

void pool(const Pool& op, Index item, Workspace&) {
  const Index column = item * kLanes, count = op.x.columns - column;
  for (Index i = 0; i < op.segments; ++i) {
    float* out = row_of<float>(op.out, op.targets[i]) + column;
    Floats so_far = load(out, count);
    for (Index r = 0; r < op.counts[i]; ++r) {
      const Floats x = load(row_of<float>(op.x, op.first_rows[i] + r) + column, count);
      so_far = fold_position(op.mode, so_far, x, op.starts[i] + r);
    }
    const bool finished = op.starts[i] + op.counts[i] == op.lengths[i];
    store(out, finished ? so_far / divisor_of(op.mode, op.lengths[i]) : so_far, count);
  }
}

void activate_rows(const ActivateRows& op, Index row, Workspace&) {
  float* x = row_of<float>(op.x, row);
  const Index width = op.x.columns;
  const auto apply = [&](auto function) {
    each_vector(width,
                [&](Index i, Index count) { store(x + i, function(load(x + i, count)), count); });
  };
  if (op.activation == RowActivation::softmax) {
    const float largest = largest_of(x, width), total = sum_of_exps(x, width, largest);
    apply([&](const Floats& y) { return exp(y - largest) / total; });
  } else if (op.activation == RowActivation::sigmoid) {
    apply([](const Floats& y) { return times_sigmoid(1.0f, y); });
  } else {
    const Floats length = larger(1e-12f, __builtin_sqrtf(sum_of_squares(x, width, 0)));
    apply([&](const Floats& y) { return y / length; });
  }
}

}  // namespace
}  // namespace samebit
