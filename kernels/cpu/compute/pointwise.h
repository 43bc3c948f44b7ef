// The steps of a matmul's epilogue as an op of their own, with the same bits.
//
// Order: add the bias, activate, multiply, add, each in float32. Then round to the dtype of `out`.
#pragma once

#include "elementary.h"
#include "formats.h"

namespace samebit {
namespace {

template <class T, Activation kind>
void pointwise_row(const Pointwise& op, Index row) {
  const View out = op.out;  // a copy, which the stores below cannot alias
  const float *x = row_of<float>(op.x, row), *bias = op.bias;
  const float* plus = op.plus.columns ? row_of<float>(op.plus, row) : nullptr;
  const float* times = op.times.columns ? row_of<float>(op.times, row) : nullptr;
  const bool has_each = op.times.columns == out.columns;  // a factor for each column
  const Index span = times && !has_each ? out.columns / op.times.columns : out.columns;
  for (Index first = 0; first < out.columns; first += span) {
    const Floats factor = times ? times[first / span] : 1.0f;
    each_vector(span, [&](Index offset, Index count) {
      const Index i = first + offset;
      Floats y = activate<kind>(load(x + i, count) + (bias ? load(bias + i, count) : -0.0f));
      y = y * (has_each ? load(times + i, count) : factor);
      store_at<T>(out, row, i, plus ? load(plus + i, count) + y : y, count);
    });
  }
}

template <class T>
void pointwise(const Pointwise& op, Index row, Workspace&) {
  with_activation(op.activation, [&]<Activation kind>() { pointwise_row<T, kind>(op, row); });
}

}  // namespace
}  // namespace samebit
