// Ops on one row at a time: look-ups, copies and norms.
//
// Order: element i is added to lane i % 16 from left to right, and the lanes meet in the tree of
// vectors.h. A layer norm takes the mean first, then the squares of the differences. A norm is
// ((x - mean) * (1 / sqrt(variance + eps))) * weight + bias, and rounds once more to fit `out`.
#pragma once

#include "formats.h"

namespace samebit {
namespace {

[[maybe_unused]] void lookup(const Lookup& op, Index row, Workspace&) {
  op.out[row] = row_of<int32_t>(op.table, op.places[row].slot)[op.places[row].position];
}

SAMEBIT_INLINE Index element_bytes(const View& view) {
  return view.type == Type::float32 || view.type == Type::int32 ? 4 : 2;
}
SAMEBIT_INLINE Index row_bytes(const View& view) { return view.columns * element_bytes(view); }

[[maybe_unused]] void take_part(const TakePart& op, Index row, Workspace& workspace) {
  if (op.ids[row] < 0) return;
  const Index part = op.ids[row] / op.ids_per_part, bytes = row_bytes(op.out);
  if ((part + 1) * bytes > row_bytes(op.parts)) {
    workspace.fault = Fault::part_id;
    return;
  }
  std::memmove(row_of<char>(op.out, row), row_of<char>(op.parts, row) + part * bytes, bytes);
}

template <class T>
void copy_rows(const CopyRows& op, Index row, Workspace& workspace) {
  const Index source = op.index ? op.index[row] : row;
  if (source < 0 || source >= op.x.rows) {
    workspace.fault = Fault::row_index;
  } else if (op.out.type == op.x.type) {
    std::memmove(row_of<char>(op.out, row), row_of<char>(op.x, source), row_bytes(op.out));
  } else {
    T* out = row_of<T>(op.out, row);
    const float* x = row_of<float>(op.x, source);
    each_vector(op.x.columns,
                [&](Index i, Index count) { store(out + i, load(x + i, count), count); });
  }
}

[[maybe_unused]] float sum_of_squares(const float* x, Index width, float mean) {
  Floats sums = 0.0f;
  each_vector(width, [&](Index i, Index count) {
    const Floats difference = load_or(x + i, count, mean) - mean;
    sums = fma(difference, difference, sums);
  });
  return sum_lanes(sums);
}

template <bool accumulate = false, class Out>
void normalize(Out* out, const float* x, Index width, const Norm norm) {
  float mean = 0;
  if (norm.centred) {
    Floats sums = 0.0f;
    each_vector(width, [&](Index i, Index count) { sums = sums + load(x + i, count); });
    mean = sum_lanes(sums) / float(width);
  }
  const float scale = 1 / __builtin_sqrtf(sum_of_squares(x, width, mean) / float(width) + norm.eps);
  each_vector(width, [&](Index i, Index count) {
    Floats y = (load(x + i, count) - mean) * scale * load(norm.weight + i, count);
    if (norm.bias) y = y + load(norm.bias + i, count);
    store(out + i, accumulate ? load(out + i, count) + y : y, count);
  });
}

template <class T>
void norm(const NormRows& op, Index row, Workspace&) {
  for (Index first = 0; first < op.x.columns; first += op.width) {
    const float* x = row_of<float>(op.x, row) + first;
    if (op.accumulate) {
      normalize<true>(row_of<float>(op.out, row) + first, x, op.width, op.norm);
    } else if (op.out.type == Type::float32) {
      normalize(row_of<float>(op.out, row) + first, x, op.width, op.norm);
    } else {
      normalize(row_of<T>(op.out, row) + first, x, op.width, op.norm);
    }
  }
}

}  // namespace
}  // namespace samebit
