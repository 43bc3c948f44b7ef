// A short convolution along the positions, of each column by itself.
//
// Order: one chain of FMAs that starts from the bias, or from zero, and goes from the oldest input
// to the newest. Inputs before position 0 are zeros. The activation comes last.
//
// A state is the inputs that later positions will need: [taps - 1][columns], the oldest first.
#pragma once

#include "elementary.h"
#include "formats.h"
#include "states.h"

namespace samebit {
namespace {

template <Activation kind>
void convolve(const CausalConv& op, Index item, Workspace& workspace) {
  constexpr Index kRowsAhead = 6;
  const Index width = op.x.columns, blocks = ceil_div(width, kConvColumns);
  const Index first = item % blocks * kConvColumns, columns = min(kConvColumns, width - first);
  const Index reach = op.taps.rows - 1, bytes = columns * sizeof(float);
  const Chunk& chunk = op.recurrence.chunks[item / blocks];
  const ChunkStates states(op.recurrence, chunk, first, workspace);
  const View x = op.x, taps = op.taps;  // copies, which the stores below cannot alias
  const float* bias = op.bias ? op.bias + first : nullptr;

  // A copy, as the chunk may write the state that it read.
  float* history = reinterpret_cast<float*>(workspace.scratch);
  const float* initial = states.initial();
  for (Index j = 0; j < reach; ++j) {
    if (initial) std::memcpy(history + j * kConvColumns, initial + j * width, bytes);
    if (!initial) std::memset(history + j * kConvColumns, 0, bytes);
  }
  const auto input = [&](Index row) -> const float* {
    if (row < 0) return history + (reach + row) * kConvColumns;
    return row_of<float>(x, chunk.first_row + row) + first;
  };

  for (Index row = 0; row < chunk.count; ++row) {
    float* out = row_of<float>(op.out, chunk.first_row + row) + first;
    const auto lanes = [&]<int kVectors>(Index i, Index count) {
      Floats sums[kVectors];
      SAMEBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        prefetch(input(row) + i + v * kLanes, kRowsAhead * x.stride);
        prefetch(out + i + v * kLanes, kRowsAhead * op.out.stride);
        sums[v] = bias ? load(bias + i + v * kLanes, count) : 0.0f;
      }
      for (Index j = 0; j <= reach; ++j) {
        const float *tap = row_of<float>(taps, j) + first + i, *from = input(row - reach + j) + i;
        SAMEBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[v] = fma(load(tap + v * kLanes, count), load(from + v * kLanes, count), sums[v]);
        }
      }
      SAMEBIT_UNROLL for (int v = 0; v < kVectors; ++v) {
        store(out + i + v * kLanes, activate<kind>(sums[v]), count);
      }
    };
    constexpr int kAtOnce = 8 / kParts;
    Index i = 0;
    for (; i + kAtOnce * kLanes <= columns; i += kAtOnce * kLanes) {
      lanes.template operator()<kAtOnce>(i, kLanes);
    }
    for (; i < columns; i += kLanes) lanes.template operator()<1>(i, columns - i);

    if (float* kept = states.after(row)) {
      for (Index j = 0; j < reach; ++j) {
        std::memcpy(kept + j * width, input(row - reach + 1 + j), bytes);
      }
    }
  }
}

void causal_conv(const CausalConv& op, Index item, Workspace& workspace) {
  with_activation(op.activation, [&]<Activation kind>() { convolve<kind>(op, item, workspace); });
}

}  // namespace
}  // namespace samebit
