// Packed weights: writing them, multiplying by them, and reading a row back as an embedding.
//
// Order: that of tile.h, over the whole depth. Then, in float32: add the bias, activate, multiply
// by the gated partner, then by the scale, add to `out`. The only other rounding is to the dtype
// of `out`.
#pragma once

#include "elementary.h"
#include "panels.h"
#include "tile.h"

namespace samebit {
namespace {

// The first element of a row of the matrix.
template <class T>
SAMEBIT_INLINE T* packed_column(const Weights& weights, Index row) {
  const auto [panel, lane] = column_of(weights, row);
  return reinterpret_cast<T*>(weights.data) + panel * weights.padded_depth * kPanel +
         lane * kStep<T>;
}

// An item is 16 rows, which fill whole cache lines. `values` need not be aligned.
template <class T>
void write_matrix(const WriteMatrix& op, Index item, Workspace&) {
  constexpr Index kUnit = kStep<T> * sizeof(T);
  const Index first = item * kLanes, rows = min(kLanes, op.values.rows - first);
  const Index depth = op.weights.depth, whole = depth / kStep<T> * kStep<T>;
  T* to[kLanes];
  const char* from[kLanes];
  for (Index r = 0; r < rows; ++r) {
    to[r] = packed_column<T>(op.weights, op.first_row + first + r);
    from[r] = row_of<char>(op.values, first + r);
  }
  for (Index block = 0; block < whole; block += kDepth) {
    const Index end = min(whole, block + kDepth);
    for (Index r = 0; r < rows; ++r) {
      T* const column = to[r];
      const char* const row = from[r];
      for (Index k = block; k < end; k += kStep<T>) {
        std::memcpy(column + k * kPanel, row + k * sizeof(T), kUnit);
      }
    }
  }
  for (Index r = 0; r < rows && whole < depth; ++r) {
    std::memcpy(to[r] + whole * kPanel, from[r] + whole * sizeof(T), sizeof(T));
  }
}

template <class T>
void embed(const Embed& op, Index row, Workspace&) {
  const Index id = op.ids[row] - op.first_id;
  if (id < 0 || id >= op.table.columns) return;
  const T* column = packed_column<T>(op.table, id);
  float* out = row_of<float>(op.out, row);
  // Each step lies in a cache line of its own.
  for (Index k = 0; k < op.table.depth; k += kStep<T>) prefetch(column + k * kPanel);
  each_vector(op.table.depth, [&](Index first, Index count) {
    T values[kLanes];  // reading into the padding is harmless
    for (Index k = 0; k < kLanes; ++k) {
      values[k] = column[first * kPanel + packed_index<T>(k, 0, kPanel)];
    }
    const Floats x = load(values);
    store(out + first, op.accumulate ? load(out + first, count) + x : x, count);
  });
}

// Copies a tile's rows into the layout of a left operand.
template <class T>
void pack_rows(Operand<T>* to, const View& x, Index first_row, Index rows, Index padded_depth) {
  const Index depth = x.columns;
  for (Index r = 0; r < rows; ++r) {
    const T* from = row_of<T>(x, first_row + r);
    for (Index k = 0; k < padded_depth; k += kDepth) {
      Operand<T>* block = to + k * rows + r * kDepth;
      if (sizeof(T) == sizeof(Operand<T>) && k + kDepth <= depth) {
        for (Index i = 0; i < kDepth; i += 64 / sizeof(T)) {
          prefetch(from + k + i, 4 * x.stride);
          store_bits(block + i, load_bits<uint32_t>(from + k + i));
        }
      } else {
        prefetch(from + k, 4 * x.stride);
        store(block, load(from + k, depth - k));
        store(block + kLanes, load(from + min(k + kLanes, depth), depth - k - kLanes));
      }
    }
  }
}

// sums[row][kPanel] (+)= left . panel, over one slice of the depth.
template <class T, int Rows>
__attribute__((noinline)) void multiply(float* sums, bool resume, const Operand<T>* left,
                                        const T* panel, Index depth, const Lookahead& upcoming,
                                        bool stream) {
  constexpr int kVectors = kTileVectors<Rows>;
  const bool interleaved = Rows <= kOnePassRows && stream && should_interleave_pages(Rows);
  Lookahead ahead{upcoming.base, upcoming.offset, ceil_div(upcoming.pace * kVectors, 2)};
  for (Index column = 0; column < kPanel; column += kVectors * kLanes) {
    Tile<T, Rows, kVectors> tile(resume ? sums + column : nullptr, kPanel);
    const T* w = panel + column * kStep<T>;
    for (const Operand<T>* x = left; x < left + depth * Rows; x += Rows * kDepth) {
      for (Index k = 0; k < kDepth; k += kStep<T>, w += kPanel * kStep<T>) {
        ahead.step(interleaved);
        tile.step(x + k, w, w + kLanes * kStep<T>);
      }
    }
    tile.save(sums + column, kPanel);
  }
}

template <class T, Activation kind>
__attribute__((noinline)) void finish_rows(const Linear& op, const float* sums, Index panel,
                                           Index first_row, Index rows) {
  // Copies, which the stores below cannot alias.
  const View out = op.out;
  const bool gated = op.weights.gated, accumulate = op.accumulate;
  const float scale = op.scale;
  const Index columns = op.weights.columns, width = gated ? kLanes : kPanel;
  for (Index lane = 0; lane < width && panel * width + lane < columns; lane += kLanes) {
    const Index column = panel * width + lane, count = columns - column;
    // Adding -0 changes no value, not even a zero's sign.
    const Floats bias = op.bias ? load(op.bias + column, count) : -0.0f;
    const Floats partner_bias = op.bias && gated ? load(op.bias + columns + column, count) : -0.0f;
    for (Index r = 0; r < rows; ++r) {
      const float* sum = sums + r * kPanel + lane;
      Floats y = activate<kind>(load(sum) + bias);
      if (gated) y = y * (load(sum + kLanes) + partner_bias);
      y = y * scale;
      if (accumulate) y = load(row_of<float>(out, first_row + r) + column, count) + y;
      store_at<T>(out, first_row + r, column, y, count);
    }
  }
}

template <class T>
void finish(const Linear& op, const float* sums, Index panel, Index first_row, Index rows) {
  with_activation(op.activation, [&]<Activation kind>() {
    finish_rows<T, kind>(op, sums, panel, first_row, rows);
  });
}

// A thread packs a block's rows once, and keeps them for as long as its items share that block.
template <class T>
void linear(const Linear& op, Index item, Workspace& workspace) {
  constexpr Index kSliceBytes = 40 << 10, kStreamAhead = 4 << 10;

  const LinearItem at = linear_item(op, item);
  const Index block = at.block, panel = at.panel, first_row = at.first_row, rows = at.rows;
  const Index depth = op.weights.padded_depth, tiles = ceil_div(rows, kTileRows);
  float* sums = reinterpret_cast<float*>(workspace.scratch);  // [rows][kPanel]
  auto* left = reinterpret_cast<Operand<T>*>(sums + kMaxBlockRows * kPanel);
  if (workspace.tag != block) {
    each_tile(rows, [&](Index, Index first, Index height) {
      pack_rows<T>(left + first * depth, op.x, first_row + first, height, depth);
    });
    workspace.tag = block;
  }

  // A few rows read the panel once, as a stream. More take it a slice at a time: all their passes
  // use one slice while it is in the cache, and fetch the next between them.
  const bool stream = rows <= kOnePassRows;
  const Index slices = stream ? 1 : ceil_div(depth * kPanel * sizeof(T), kSliceBytes);
  const Index slice = ceil_div(depth / kDepth, slices) * kDepth;
  const Index pace = ceil_div(kPanel * kStep<T> * sizeof(T), tiles);
  for (Index k = 0; k < depth; k += slice) {
    const Index length = min(slice, depth - k), bytes = length * kPanel * sizeof(T);
    const T* w = reinterpret_cast<const T*>(op.weights.data) + (panel * depth + k) * kPanel;
    const bool last = k + length == depth;
    each_tile(rows, [&](Index tile, Index first, Index height) {
      if (last) prefetch_outputs(op, panel, first_row + first, height);
      const Lookahead ahead{w, stream ? kStreamAhead : bytes + bytes * tile / tiles, pace};
      float* tile_sums = sums + first * kPanel;
      with_rows(height, [&]<int Rows>(Constant<Rows>) {
        const Operand<T>* x = left + first * depth + k * Rows;
        multiply<T, Rows>(tile_sums, k > 0, x, w, length, ahead, stream);
      });
      if (last) finish<T>(op, tile_sums, panel, first_row + first, height);
    });
  }
}

}  // namespace
}  // namespace samebit
