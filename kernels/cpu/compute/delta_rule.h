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
#pragma once

#include "state_tile.h"

namespace samebit {
namespace {

class DeltaTile : public StateTile {
 public:
  using StateTile::StateTile;

  void run() {
    const float* initial = states_.initial();
    // The next item's tile follows this one. Half of it arrives in `begin`, and half in `keep`.
    upcoming_ = initial ? initial + dim_ * columns_ : tile_;
    TileRow recalled = begin(initial);
    for (Index row = 0; row < chunk_.count; ++row) {
      if (row % kLanes == 0) open_gates(row);
      fetch(row + kRowsAhead);
      advance(row, recalled);
      if (float* kept = states_.after(row)) keep(kept);
    }
  }

 private:
  static constexpr float kEpsilon = 1e-6f;

  // Loads the tile, and returns what it recalls for the first key.
  TileRow begin(const float* initial) {
    const float* k = input(0, k_column_);
    float* const tile = tile_;
    const float* const upcoming = upcoming_;
    const Index dim = dim_, columns = columns_;
    TileRow recalled{{0.0f, 0.0f}};
    for (Index i = 0; i < dim; ++i) {
      prefetch(upcoming, i * kLanes * sizeof(float));
      SAMEBIT_EACH_VECTOR {
        const Index count = initial ? columns - v * kLanes : 0;
        const Floats s = count > 0 ? load(initial + i * columns + v * kLanes, count) : 0.0f;
        store(tile + i * kStateColumns + v * kLanes, s);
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
          store(kept + i * columns + v * kLanes, load(tile + i * kStateColumns + v * kLanes), count);
        }
      }
    }
  }

  // The gates of the next 16 rows, one in each lane.
  void open_gates(Index first) {
    store(decays_, decays(steps(first)));
    store(strengths_, times_sigmoid(1.0f, gates(first, op_.value_heads + head_)));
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
  SAMEBIT_INLINE void advance(Index row, TileRow& recalled) {
    const float *q = input(row, q_column_), *k = input(row, k_column_);
    const float* next_k = input(min(row + 1, chunk_.count - 1), k_column_);
    const float k_scale = 1 / __builtin_sqrtf(squared_length(k));
    const float q_scale = 1 / __builtin_sqrtf(squared_length(q) * float(dim_));
    const float decay = decays_[row % kLanes], strength = strengths_[row % kLanes];
    TileRow change, sums;
    SAMEBIT_EACH_VECTOR {
      const Index count = columns_ - v * kLanes;
      const Floats value = count > 0 ? load(input(row, v_column_ + v * kLanes), count) : 0.0f;
      change.part[v] = (value - recalled.part[v] * (decay * k_scale)) * (strength * k_scale);
      sums.part[v] = recalled.part[v] = 0.0f;
    }
    float* tile = tile_;
    for (Index i = 0, dim = dim_; i < dim; ++i, tile += kStateColumns) {
      const Floats key = k[i], query = q[i], next_key = next_k[i];
      SAMEBIT_EACH_VECTOR {
        const Floats s = fma(key, change.part[v], load(tile + v * kLanes) * decay);
        sums.part[v] = fma(query, s, sums.part[v]);
        recalled.part[v] = fma(next_key, s, recalled.part[v]);
        store(tile + v * kLanes, s);
      }
    }
    float* out = output(row);
    SAMEBIT_EACH_VECTOR {
      if (const Index count = columns_ - v * kLanes; count > 0) {
        store(out + v * kLanes, sums.part[v] * q_scale, count);
      }
    }
  }

  const float* upcoming_;
  float decays_[kLanes], strengths_[kLanes];
};

void delta_rule(const HeadRecurrence& op, Index item, Workspace& workspace) {
  DeltaTile(op, item, workspace).run();
}

}  // namespace
}  // namespace samebit
