// The gated delta rule, one position after another, for prefill and decode alike.
//
// Order: each column of a head's state S, [key_dim][value_dim], is a recurrence of its own. With q
// and k as they are given, a position computes
//   recalled = one chain of FMAs of k[i] * S[i], from i = 0 up
//   change   = (v - recalled * (decay * k_scale)) * (strength * k_scale)
//   S[i]     = fma(k[i], change, S[i] * decay)
//   out      = (one chain of FMAs of q[i] * S[i], from i = 0 up) * q_scale
// where k_scale is 1 / sqrt(|k|^2 + 1e-6), and q_scale is 1 / sqrt((|q|^2 + 1e-6) * key_dim). The
// squares are summed as in a norm.
//
// In memory, a head's state is cut into tiles of kDeltaColumns, each [key_dim][its columns]. An
// item keeps one tile in the first-level cache, and makes one pass over it for each position.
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

// One row of a tile.
struct DeltaRow {
  static constexpr int kVectors = kDeltaColumns / kLanes;
  Floats part[kVectors];
};

#define SAMEBIT_EACH_VECTOR SAMEBIT_UNROLL for (int v = 0; v < DeltaRow::kVectors; ++v)

class DeltaTile {
 public:
  DeltaTile(const DeltaRule& op, const Chunk& chunk, Index head, Index first, Workspace& workspace)
      : op_(op),
        chunk_(chunk),
        head_(head),
        dim_(op.key_dim),
        columns_(min(kDeltaColumns, op.value_dim - first)),
        out_column_(head * op.value_dim + first),
        q_column_(head / (op.value_heads / op.key_heads) * dim_),
        k_column_(q_column_ + op.key_heads * dim_),
        v_column_(2 * op.key_heads * dim_ + out_column_),
        states_(op.recurrence, chunk, out_column_ * dim_, workspace),
        tile_(reinterpret_cast<float*>(workspace.scratch)) {}

  void run() {
    const float* initial = states_.initial();
    // The next item's tile follows this one. Half of it arrives in `begin`, and half in `keep`.
    upcoming_ = initial ? initial + dim_ * columns_ : tile_;
    DeltaRow recalled = begin(initial);
    for (Index row = 0; row < chunk_.count; ++row) {
      if (row % kLanes == 0) open_gates(row);
      fetch(row + kRowsAhead);
      advance(row, recalled);
      if (float* kept = states_.after(row)) keep(kept);
    }
  }

 private:
  static constexpr Index kRowsAhead = 3;
  static constexpr float kEpsilon = 1e-6f;

  const float* input(Index row, Index column) const {
    return row_of<float>(op_.qkv, chunk_.first_row + row) + column;
  }

  // Loads the tile, and returns what it recalls for the first key.
  DeltaRow begin(const float* initial) {
    const float* k = input(0, k_column_);
    float* const tile = tile_;
    const float* const upcoming = upcoming_;
    const Index dim = dim_, columns = columns_;
    DeltaRow recalled{{0.0f, 0.0f}};
    for (Index i = 0; i < dim; ++i) {
      prefetch(upcoming, i * kLanes * sizeof(float));
      SAMEBIT_EACH_VECTOR {
        const Index count = initial ? columns - v * kLanes : 0;
        const Floats s = count > 0 ? load(initial + i * columns + v * kLanes, count) : 0.0f;
        store(tile + i * kDeltaColumns + v * kLanes, s);
        recalled.part[v] = fma(k[i], s, recalled.part[v]);
      }
    }
    return recalled;
  }

  void keep(float* kept) const {
    const float *const tile = tile_, *const upcoming = upcoming_;
    const Index dim = dim_, columns = columns_;
    for (Index i = 0; i < dim; ++i) {
      prefetch(upcoming, (dim + i) * kLanes * sizeof(float));
      SAMEBIT_EACH_VECTOR {
        if (const Index count = columns - v * kLanes; count > 0) {
          store(kept + i * columns + v * kLanes, load(tile + i * kDeltaColumns + v * kLanes), count);
        }
      }
    }
  }

  // The gates of the next 16 rows, one in each lane.
  void open_gates(Index first) {
    float steps[kLanes] = {}, logits[kLanes] = {};
    for (Index i = 0; i < min(kLanes, chunk_.count - first); ++i) {
      const float* gates = row_of<float>(op_.gates, chunk_.first_row + first + i);
      steps[i] = gates[head_], logits[i] = gates[op_.value_heads + head_];
    }
    const Floats rate = exp(Floats(op_.log_rates[head_]));
    store(decays_, exp(0.0f - rate * softplus(load(steps) + op_.step_biases[head_])));
    store(strengths_, times_sigmoid(1.0f, load(logits)));
  }

  // Unless it is inlined, GCC drops a call that does nothing but prefetch.
  SAMEBIT_INLINE void fetch(Index row) const {
    if (row >= chunk_.count) return;
    for (Index i = 0; i < dim_; i += kLanes) {
      prefetch(input(row, q_column_ + i)), prefetch(input(row, k_column_ + i));
    }
    for (Index i = 0; i < columns_; i += kLanes) {
      prefetch(input(row, v_column_ + i));
      prefetch(row_of<float>(op_.out, chunk_.first_row + row) + out_column_ + i);
    }
  }

  float squared_length(const float* x) const {
    Floats sums = 0.0f;
    each_vector(dim_, [&](Index i, Index count) {
      const Floats some = load(x + i, count);
      sums = fma(some, some, sums);
    });
    return sum_lanes(sums) + kEpsilon;
  }

  // One position. The same pass leaves in `recalled` what the new state recalls for the next key.
  SAMEBIT_INLINE void advance(Index row, DeltaRow& recalled) {
    const float *q = input(row, q_column_), *k = input(row, k_column_);
    const float* next_k = input(min(row + 1, chunk_.count - 1), k_column_);
    const float k_scale = 1 / __builtin_sqrtf(squared_length(k));
    const float q_scale = 1 / __builtin_sqrtf(squared_length(q) * float(dim_));
    const float decay = decays_[row % kLanes], strength = strengths_[row % kLanes];
    DeltaRow change, sums;
    SAMEBIT_EACH_VECTOR {
      const Index count = columns_ - v * kLanes;
      const Floats value = count > 0 ? load(input(row, v_column_ + v * kLanes), count) : 0.0f;
      change.part[v] = (value - recalled.part[v] * (decay * k_scale)) * (strength * k_scale);
      sums.part[v] = recalled.part[v] = 0.0f;
    }
    float* tile = tile_;
    for (Index i = 0, dim = dim_; i < dim; ++i, tile += kDeltaColumns) {
      const Floats key = k[i], query = q[i], next_key = next_k[i];
      SAMEBIT_EACH_VECTOR {
        const Floats s = fma(key, change.part[v], load(tile + v * kLanes) * decay);
        sums.part[v] = fma(query, s, sums.part[v]);
        recalled.part[v] = fma(next_key, s, recalled.part[v]);
        store(tile + v * kLanes, s);
      }
    }
    float* out = row_of<float>(op_.out, chunk_.first_row + row) + out_column_;
    SAMEBIT_EACH_VECTOR {
      if (const Index count = columns_ - v * kLanes; count > 0) {
        store(out + v * kLanes, sums.part[v] * q_scale, count);
      }
    }
  }

  const DeltaRule& op_;
  const Chunk& chunk_;
  const Index head_, dim_, columns_, out_column_, q_column_, k_column_, v_column_;
  const ChunkStates states_;
  float* const tile_;  // [key_dim][kDeltaColumns]
  const float* upcoming_;
  float decays_[kLanes], strengths_[kLanes];
};

#undef SAMEBIT_EACH_VECTOR

void delta_rule(const DeltaRule& op, Index item, Workspace& workspace) {
  const Index tiles = ceil_div(op.value_dim, kDeltaColumns), head = item / tiles % op.value_heads;
  const Chunk& chunk = op.recurrence.chunks[item / tiles / op.value_heads];
  DeltaTile(op, chunk, head, item % tiles * kDeltaColumns, workspace).run();
}

}  // namespace
}  // namespace samebit
