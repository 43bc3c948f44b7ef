// How a matmul is cut into panels of columns and blocks of rows, whatever its weights' format.
#pragma once

#include "vectors.h"

namespace samebit {
namespace {

// A row of the matrix is a column of a panel.
struct Column {
  Index panel, lane;
};

SAMEBIT_INLINE Column column_of(const Weights& weights, Index row) {
  const Index width = weights.gated ? kPanel / 2 : kPanel;
  const bool partner = row >= weights.columns;
  const Index column = partner ? row - weights.columns : row;
  return {column / width, column % width + (partner ? width : 0)};
}

struct LinearItem {
  Index block, panel, first_row, rows;
};

SAMEBIT_INLINE LinearItem linear_item(const Linear& op, Index item) {
  const Index block = item / op.weights.panels, first_row = op.rows * block / op.row_blocks;
  const Index end = op.rows * (block + 1) / op.row_blocks;
  return {block, item % op.weights.panels, first_row, end - first_row};
}

SAMEBIT_INLINE void prefetch_outputs(const Linear& op, Index panel, Index first_row, Index rows) {
  const Index bytes = (op.weights.gated ? kLanes : kPanel) * (op.out.type == Type::float32 ? 4 : 2);
  for (Index r = 0; r < rows; ++r) {
    const char* out = row_of<char>(op.out, first_row + r);
    prefetch(out, panel * bytes);
    prefetch(out, (panel + 1) * bytes - 1);
  }
}

}  // namespace
}  // namespace samebit
