// What the delta rule and the selective scan share: a head's state S, [key_dim][value_dim], of which
// each column is a recurrence of its own.
//
// In memory, S is cut into tiles of kStateColumns, each [key_dim][its columns]. An item keeps one
// tile in the first-level cache, and makes one pass over it for each position of its chunk.
#pragma once

#include "elementary.h"
#include "formats.h"
#include "states.h"

namespace samebit {
namespace {

// max(x, 0) + log(1 + e), with e = exp(-|x|). As 2 atanh(e / (2 + e)) it is accurate for a tiny e,
// which is what a head with a long memory has.
SAMEBIT_INLINE Floats softplus(const Floats& x) {
  const Floats e = exp(0.0f - abs(x)), s = e / (2.0f + e);
  const Floats series =
      polynomial(s * s, 2.0f / 15, 2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  return fma(s, series, larger(0.0f, x));
}

struct TileRow {
  static constexpr int kVectors = kStateColumns / kLanes;
  Floats part[kVectors];
};

#define SAMEBIT_EACH_VECTOR SAMEBIT_UNROLL for (int v = 0; v < TileRow::kVectors; ++v)

class StateTile {
 public:
  StateTile(const HeadRecurrence& op, Index item, Workspace& workspace)
      : StateTile(op, item / ceil_div(op.value_dim, kStateColumns),
                  item % ceil_div(op.value_dim, kStateColumns) * kStateColumns, workspace) {}

 protected:
  static constexpr Index kRowsAhead = 3;

  const float* input(Index row, Index column) const {
    return row_of<float>(op_.qkv, chunk_.first_row + row) + column;
  }

  float* output(Index row) const {
    return row_of<float>(op_.out, chunk_.first_row + row) + out_column_;
  }

  // A column of `gates` in the 16 rows from `first`, one in each lane.
  Floats gates(Index first, Index column) const {
    float lanes[kLanes] = {};
    for (Index i = 0; i < min(kLanes, chunk_.count - first); ++i) {
      lanes[i] = row_of<float>(op_.gates, chunk_.first_row + first + i)[column];
    }
    return load(lanes);
  }

  Floats steps(Index first) const { return softplus(gates(first, head_) + op_.step_biases[head_]); }

  Floats decays(const Floats& steps) const {
    return exp(0.0f - exp(Floats(op_.log_rates[head_])) * steps);
  }

  // Unless it is inlined, GCC drops a call that does nothing but prefetch.
  SAMEBIT_INLINE void fetch(Index row) const {
    if (row >= chunk_.count) return;
    for (Index i = 0; i < dim_; i += kLanes) {
      prefetch(input(row, q_column_ + i)), prefetch(input(row, k_column_ + i));
    }
    for (Index i = 0; i < columns_; i += kLanes) {
      prefetch(input(row, v_column_ + i)), prefetch(output(row) + i);
    }
  }

  const HeadRecurrence& op_;
  const Chunk& chunk_;
  const Index head_, dim_, columns_, out_column_, q_column_, k_column_, v_column_;
  const ChunkStates states_;
  float* const tile_;  // room for [key_dim][kStateColumns]

 private:
  // `heads` counts the value heads of all chunks, and `first` is the tile's column in its head.
  StateTile(const HeadRecurrence& op, Index heads, Index first, Workspace& workspace)
      : op_(op),
        chunk_(op.recurrence.chunks[heads / op.value_heads]),
        head_(heads % op.value_heads),
        dim_(op.key_dim),
        columns_(min(kStateColumns, op.value_dim - first)),
        out_column_(head_ * op.value_dim + first),
        q_column_(head_ / (op.value_heads / op.key_heads) * dim_),
        k_column_(q_column_ + op.key_heads * dim_),
        v_column_(2 * op.key_heads * dim_ + out_column_),
        states_(op.recurrence, chunk_, out_column_ * dim_, workspace),
        tile_(reinterpret_cast<float*>(workspace.scratch)) {}
};

}  // namespace
}  // namespace samebit
