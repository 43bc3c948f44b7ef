// Matmuls and adapters in a GPU's arithmetic, on the packed weights of the CPU's own kernels.
//
// Order: a dot product is a chain of the steps in tensor_cores.h, from +0. With FP8 weights each 32
// codes have a chain of their own, and a column takes those as fma(dot product, scale, sum). All
// that follows a sum is as in matmul.h and low_rank.h.
#pragma once

#include "block_formats.h"
#include "low_rank.h"
#include "panels.h"
#include "tensor_cores.h"

namespace samebit {
namespace {

constexpr Index kFragmentBytes = kDepth / kLanes * sizeof(RowFragment);  // of kDepth activations

SAMEBIT_INLINE void clear(float* sums, Index rows) {
  std::memset(sums, 0, rows * kPanel * sizeof(float));
}

// Writes one row of a left operand, which is laid out as [depth / 16][rows].
template <class T>
void pack_fragments(RowFragment* to, Index rows, const T* x, Index depth, const int32_t* order) {
  for (Index k = 0; k < depth; k += kLanes, to += rows) {
    T gathered[kLanes];
    for (Index i = 0; order && i < kLanes; ++i) gathered[i] = x[order[k + i]];
    to->set<T>(load(order ? gathered : x + k, depth - k));
  }
}

// sums[rows][kPanel] = x . w, where `second` and `width` are as in PanelFragment::read.
template <class T>
void multiply_packed(const Cores& cores, float* sums, const RowFragment* x, Index rows, const T* w,
                     Index second, Index width, Index depth) {
  clear(sums, rows);
  PanelFragment fragment;
  for (Index k = 0; k < depth; k += kLanes, x += rows, w += kLanes * width) {
    fragment.read(w, w + second, width, depth - k);
    multiply_fragments(cores, sums, kPanel, x, rows, fragment);
  }
}

template <class T>
void multiply_floats(const Linear& op, float* sums, const RowFragment* x, Index rows, Index panel) {
  const T* w =
      reinterpret_cast<const T*>(op.weights.data) + panel * op.weights.padded_depth * kPanel;
  multiply_packed(op.cores, sums, x, rows, w, kLanes * kStep<T>, kPanel, op.weights.depth);
}

template <class T>
void multiply_fp8(const Linear& op, float* sums, const RowFragment* x, Index rows, Index panel) {
  constexpr Index kBlockBytes = Fp8::kBytes * kPanel;
  const Index blocks = op.weights.depth / Fp8::kWeights;
  const char* stored = op.weights.data + panel * blocks * kBlockBytes;
  float dots[kMaxBlockRows * kPanel];
  clear(sums, rows);
  for (Index block = 0; block < blocks; ++block, stored += kBlockBytes) {
    PanelFragment halves[2];
    Floats scales[2];
    for (int i = 0; i < 2 * kParts; ++i) {
      Fp8 columns;
      columns.open(stored, i * kRegisterLanes);
      scales[i / kParts].part[i % kParts] = columns.scale();
      for (int k = 0; k < kDepth; ++k) {
        halves[k / kLanes].values[k % kLanes][i / kParts].part[i % kParts] =
            columns.code(k / 4, k % 4);
      }
    }
    clear(dots, rows);
    for (PanelFragment& half : halves) {
      half.find_codes<T>();
      multiply_fragments(op.cores, dots, kPanel, x, rows, half);
      x += rows;
    }
    for (Index i = 0; i < rows * kPanel; i += kLanes) {
      store(sums + i, fma(load(dots + i), scales[i / kLanes % 2], load(sums + i)));
    }
  }
}

// A thread packs a block's rows once, and keeps them for as long as its items share that block.
template <class T, auto multiply>
void linear_on_cores(const Linear& op, Index item, Workspace& workspace) {
  const auto [block, panel, first_row, rows] = linear_item(op, item);
  float* sums = reinterpret_cast<float*>(workspace.scratch);  // [rows][kPanel]
  auto* x = reinterpret_cast<RowFragment*>(sums + kMaxBlockRows * kPanel);
  for (Index r = 0; workspace.tag != block && r < rows; ++r) {
    pack_fragments(x + r, rows, row_of<T>(op.x, first_row + r), op.x.columns,
                   op.weights.column_order);
  }
  workspace.tag = block;
  multiply(op, sums, x, rows, panel);
  op.finish(op, sums, panel, first_row, rows);
}

// out[rows] += B(Ax) * scale, for one tile of rows.
template <class T>
void add_update(const AddLowRank& op, const LowRankSlot& slot, const Index* rows, Index count,
                RowFragment* x) {
  const Index depth = padded(op.x.columns, kDepth), rank = slot.rank, strip = depth * kLanes;
  for (Index r = 0; r < count; ++r) {
    pack_fragments(x + r, count, row_of<T>(op.x, rows[r]), op.x.columns, nullptr);
  }
  RowFragment* const inner = x + depth / kLanes * count;
  float sums[kTileRows * kPanel];

  // A panel is two strips of A, and the last strip may have to stand in for its partner.
  const T* const a = reinterpret_cast<const T*>(slot.data);
  for (Index first = 0; first < rank; first += kPanel) {
    const Index second = first + kLanes < rank ? strip : 0;
    multiply_packed(op.cores, sums, x, count, a + first * depth, second, kLanes, op.x.columns);
    for (Index at = first; at < min(rank, first + kPanel); at += kLanes) {
      for (Index r = 0; r < count; ++r) {
        const Floats y =
            keep_lanes(first_lanes(rank - at), load(sums + r * kPanel + at - first), 0.0f);
        inner[at / kLanes * count + r].set<T>(rounded_to<T>(y));
      }
    }
  }

  const T* const b = a + ceil_div(rank, kLanes) * strip;
  for (Index first = 0; first < op.out.columns; first += kPanel) {
    const T* panel = b + first * padded(rank, kStep<T>);
    multiply_packed(op.cores, sums, inner, count, panel, kLanes * kStep<T>, kPanel, rank);
    for (Index r = 0; r < count; ++r) {
      float* const y = row_of<float>(op.out, rows[r]) + first;
      each_vector(min(kPanel, op.out.columns - first), [&](Index i, Index lanes) {
        store(y + i, load(y + i, lanes) + load(sums + r * kPanel + i) * slot.scale, lanes);
      });
    }
  }
}

template <class T>
void add_low_rank_on_cores(const AddLowRank& op, Index item, Workspace& workspace) {
  const SlotRows chosen(op, item);
  if (chosen.count == 0) return;
  each_tile(chosen.count, [&](Index, Index first, Index height) {
    auto* x = reinterpret_cast<RowFragment*>(workspace.scratch);
    add_update<T>(op, chosen.slot, chosen.rows + first, height, x);
  });
}

}  // namespace
}  // namespace samebit
