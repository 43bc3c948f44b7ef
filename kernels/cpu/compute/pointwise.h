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
  const float* times = op.times.columns > 1 ? row_of<float>(op.times, row) : nullptr;
  const Floats factor = op.times.columns == 1 ? *row_of<float>(op.times, row) : 1.0f;
  each_vector(out.columns, [&](Index i, Index count) {
    Floats y = activate<kind>(load(x + i, count) + (bias ? load(bias + i, count) : -0.0f));
    y = y * (times ? load(times + i, count) : factor);
    store_at<T>(out, row, i, plus ? load(plus + i, count) + y : y, count);
  });
}

template <class T>
void pointwise(const Pointwise& op, Index row, Workspace&) {
  with_activation(op.activation, [&]<Activation kind>() { pointwise_row<T, kind>(op, row); });
}

}  // namespace
}  // namespace samebit
