// Mamba-2's selective scan, one position after another, for prefill and decode alike.
//
// Order: with step = softplus(a + step_bias) and decay = exp(-(exp(log_rate) * step)), a position
// computes, for each column of a head's state S,
//   S[i] = fma(k[i], v * step, S[i] * decay)
//   out  = fma(skip, v, one chain of FMAs of q[i] * S[i], from i = 0 up)
//
// A position reads the tile where the one before left it, and writes it straight to the state that
// keeps it, if any does. So a decode step passes over its memory once.
#pragma once

#include "state_tile.h"

namespace samebit {
namespace {

class ScanTile : public StateTile {
 public:
  using StateTile::StateTile;

  void run() {
    const float* before = states_.initial();
    if (!before) before = static_cast<float*>(std::memset(tile_, 0, dim_ * columns_ * sizeof(float)));
    float step[kLanes], decay[kLanes];
    for (Index row = 0; row < chunk_.count; ++row) {
      const Index lane = row % kLanes;
      if (lane == 0) store(step, steps(row)), store(decay, decays(load(step)));
      fetch(row + kRowsAhead);
      float* const kept = states_.after(row);
      float* const after = kept ? kept : tile_;
      // With a constant width, the usual tiles need no masks.
      if (columns_ == kStateColumns) {
        advance(row, step[lane], decay[lane], before, after, kStateColumns);
      } else if (columns_ == kLanes) {
        advance(row, step[lane], decay[lane], before, after, kLanes);
      } else {
        advance(row, step[lane], decay[lane], before, after, columns_);
      }
      before = after;
    }
  }

 private:
  static constexpr Index kBytesAhead = 2048;

  SAMEBIT_INLINE void advance(Index row, float step, float decay, const float* before, float* after,
                              Index columns) const {
    const float *q = input(row, q_column_), *k = input(row, k_column_);
    const bool is_in_memory = before != tile_;
    TileRow value{{0.0f, 0.0f}}, change, sums{{0.0f, 0.0f}};
    SAMEBIT_EACH_VECTOR {
      const Index count = columns - v * kLanes;
      if (count > 0) value.part[v] = load(input(row, v_column_ + v * kLanes), count);
      change.part[v] = value.part[v] * step;
    }
    for (Index i = 0, dim = dim_; i < dim; ++i, before += columns, after += columns) {
      const Floats key = k[i], query = q[i];
      SAMEBIT_EACH_VECTOR {
        if (const Index count = columns - v * kLanes; count > 0) {
          if (is_in_memory) prefetch(before + v * kLanes, kBytesAhead);
          const Floats s = fma(key, change.part[v], load(before + v * kLanes, count) * decay);
          sums.part[v] = fma(query, s, sums.part[v]);
          store(after + v * kLanes, s, count);
        }
      }
    }
    SAMEBIT_EACH_VECTOR {
      if (const Index count = columns - v * kLanes; count > 0) {
        store(output(row) + v * kLanes, fma(op_.skips[head_], value.part[v], sums.part[v]), count);
      }
    }
  }
};

void selective_scan(const HeadRecurrence& op, Index item, Workspace& workspace) {
  ScanTile(op, item, workspace).run();
}

}  // namespace
}  // namespace samebit
