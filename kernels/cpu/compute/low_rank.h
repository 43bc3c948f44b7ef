// An adapter's update to a matmul's result: out += B(Ax) * scale, for the rows of each slot.
//
// Order: that of two matmuls, to the bit. Ax is summed as in tile.h and rounded to the model dtype,
// B times that is summed as in tile.h, and the product with the scale rounds before it is added.
#pragma once

#include "tile.h"

namespace samebit {
namespace {

constexpr Index kLowRankAhead = 2 << 10;  // bytes. A and B are read as one stream.

SAMEBIT_INLINE Index padded(Index size, Index multiple) {
  return ceil_div(size, multiple) * multiple;
}

// Packs `values` into strips of `width` columns, and returns the end of the last.
template <class T>
T* write_strips(T* to, const View& values, Index width, Index depth) {
  const Index size = padded(values.rows, width) * depth;
  std::memset(to, 0, size * sizeof(T));
  for (Index row = 0; row < values.rows; ++row) {
    const char* from = row_of<char>(values, row);  // need not be aligned
    T* strip = to + row / width * width * depth;
    for (Index k = 0, lane = row % width; k < values.columns; ++k) {
      std::memcpy(strip + packed_index<T>(k, lane, width), from + k * sizeof(T), sizeof(T));
    }
  }
  return to + size;
}

template <class T>
void write_low_rank(const WriteLowRank& op, Index, Workspace&) {
  T* b = write_strips(reinterpret_cast<T*>(op.data), op.a, kLanes, padded(op.a.columns, kDepth));
  write_strips(b, op.b, kPanel, padded(op.b.columns, kStep<T>));
}

// Copies the chosen rows into the layout of a left operand.
template <class T>
void gather_rows(Operand<T>* to, const View& x, const Index* rows, Index count) {
  const Index depth = x.columns;
  for (Index r = 0; r < count; ++r) {
    const T* from = row_of<T>(x, rows[r]);
    for (Index k = 0; k < depth; k += kDepth) {
      Operand<T>* block = to + k * count + r * kDepth;
      if (sizeof(T) == sizeof(Operand<T>) && k + kDepth <= depth) {
        std::memcpy(block, from + k, kDepth * sizeof(T));
      } else {
        store(block, load(from + k, depth - k));
        store(block + kLanes, load(from + min(k + kLanes, depth), depth - k - kLanes));
      }
    }
  }
}

// inner = left . A, rounded, as the next left operand. Returns the end of A.
template <class T, int Rows>
const T* shrink(Operand<T>* inner, const Operand<T>* left, const T* w, Index depth, Index rank) {
  for (Index first = 0; first < rank; first += kLanes) {
    Tile<T, Rows, 1> tile(nullptr, 0);
    for (const Operand<T>* x = left; x < left + depth * Rows; x += Rows * kDepth) {
      for (Index k = 0; k < kDepth; k += kStep<T>, w += kLanes * kStep<T>) {
        prefetch(w, kLowRankAhead);
        tile.step(x + k, w, w);
      }
    }
    Operand<T>* to = inner + first / kDepth * kDepth * Rows + first % kDepth;
    tile.each([&](int r, int) {
      T rounded[kLanes];
      store(rounded, keep_lanes(first_lanes(rank - first), tile.sums[r][0], 0.0f));
      store(to + r * kDepth, load(rounded));
    });
  }
  return w;
}

// out[rows] += inner . B * scale
template <class T, int Rows>
void expand(const View& out, const Index* rows, const Operand<T>* inner, const T* b,
            const LowRankSlot& slot) {
  constexpr int kVectors = kTileVectors<Rows>;
  const Index depth = padded(slot.rank, kStep<T>), columns = out.columns;
  const float scale = slot.scale;
  // A matmul pads its depth with zeros, and adding those turns a sum of -0 into +0.
  const float padding = slot.rank % kDepth ? 0.0f : -0.0f;
  float* targets[Rows];
  for (int r = 0; r < Rows; ++r) targets[r] = row_of<float>(out, rows[r]);
  for (Index column = 0; column < columns; column += kVectors * kLanes) {
    Tile<T, Rows, kVectors> tile(nullptr, 0);
    const T* w = b + column / kPanel * kPanel * depth + column % kPanel * kStep<T>;
    for (Index k = 0; k < depth; k += kStep<T>, w += kPanel * kStep<T>) {
      prefetch(w, kLowRankAhead);
      prefetch(w + kLanes * kStep<T>, kLowRankAhead);
      tile.step(inner + (k & -kDepth) * Rows + (k & (kDepth - 1)), w, w + kLanes * kStep<T>);
    }
    const auto add = [&](Index count) __attribute__((always_inline)) {
      tile.each([&](int r, int v) __attribute__((always_inline)) {
        if (const Index left = count - v * kLanes; left > 0) {
          float* y = targets[r] + column + v * kLanes;
          store(y, load(y, left) + (tile.sums[r][v] + padding) * scale, left);
        }
      });
    };
    columns - column >= kVectors * kLanes ? add(kVectors * kLanes) : add(columns - column);
  }
}

// An item's slot, and the rows of its block that name that slot. An empty slot has none.
struct SlotRows {
  const LowRankSlot& slot;
  Index rows[kLowRankBlockRows], count = 0;

  SlotRows(const AddLowRank& op, Index item) : slot(op.slots[item % op.num_slots]) {
    const Index number = item % op.num_slots, first = item / op.num_slots * kLowRankBlockRows;
    for (Index row = first; slot.rank && row < min(op.rows, first + kLowRankBlockRows); ++row) {
      if (op.slot_of_row[row] == number) rows[count++] = row;
    }
  }
};

template <class T>
void add_low_rank(const AddLowRank& op, Index item, Workspace& workspace) {
  const SlotRows chosen(op, item);
  if (chosen.count == 0) return;

  const LowRankSlot& slot = chosen.slot;
  for (Index at = 0; at < kLowRankAhead; at += 64) prefetch(slot.data, at);
  const Index depth = padded(op.x.columns, kDepth);
  auto* left = reinterpret_cast<Operand<T>*>(workspace.scratch);
  Operand<T>* inner = left + kTileRows * depth;
  each_tile(chosen.count, [&](Index, Index first, Index height) {
    gather_rows<T>(left, op.x, chosen.rows + first, height);
    with_rows(height, [&]<int Rows>(Constant<Rows>) {
      const T* b = shrink<T, Rows>(inner, left, reinterpret_cast<T*>(slot.data), depth, slot.rank);
      expand<T, Rows>(op.out, chosen.rows + first, inner, b, slot);
    });
  });
}

}  // namespace
}  // namespace samebit
