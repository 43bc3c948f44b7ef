// Quantized weights: writing them, multiplying by them, and reading a row back as an embedding.
//
// Order: kernels/reference/quantized.py is the definition. A column's sum starts at +0, and takes
// the groups of weights from left to right:
//   sum = fma(integer dot product, activation scale * weight scale, sum)
//   sum = fma(offset, activation scale * sum of activation codes, sum), if the format has offsets
// FP8 and F32 are one chain of FMAs over float32 weights. The epilogue is that of matmul.h.
//
// A slice, 32 weights of a few columns, is decoded into registers and stays there while all the
// rows pass. So one loop serves any number of rows, and the sums wait in the L1 cache.
#pragma once

#include "activations.h"
#include "block_formats.h"
#include "panels.h"

namespace samebit {
namespace {

constexpr int kPanelRegisters = kPanel / kRegisterLanes;

// The portable path is not worth the time that it takes to compile unrolled.
#if SAMEBIT_REGISTER_BYTES > 16 || defined(SAMEBIT_DOT_PRODUCT)
constexpr bool kTuned = true;
#else
constexpr bool kTuned = false;
#endif

template <class F>
struct OperandOf {
  using Block = QuantizedBlock<kSumming<F>, F::kGroups>;
  static constexpr int kRaised = F::kZero - kLowered<F>;
};
template <FloatFormat F>
struct OperandOf<F> {
  using Block = FloatBlock;
  static constexpr int kRaised = 0;
};
template <class F>
using Operand = typename OperandOf<F>::Block;

template <class F>
SAMEBIT_INLINE char* panel_of(const Weights& weights, Index panel) {
  return weights.data + panel * (weights.depth / F::kWeights) * F::kBytes * kPanel;
}

// Writes rows that are neighbours in one panel. `values` need not be aligned.
template <class F, int Rows>
void write_rows(const WriteMatrix& op, Index first) {
  const auto [panel, lane] = column_of(op.weights, op.first_row + first);
  const Index stride = op.values.stride;
  const char* from = row_of<char>(op.values, first);
  char* block = panel_of<F>(op.weights, panel);
  for (Index k = 0; k < op.weights.depth; k += F::kWeights) {
    for (int i = 0; i < F::kWords; ++i) {
      const char* const source = from + 4 * i + (4 * i >= F::kLooseAt ? F::kLooseBytes : 0);
      prefetch(block, 4 * (i * kPanel + lane) + (8 << 10));
      uint32_t line[Rows];
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) std::memcpy(line + r, source + r * stride, 4);
      if constexpr (requires { F::kFifthBitsWord; }) {
        if (i == F::kFifthBitsWord) {
          for (uint32_t& word : line) word = transpose_fifth_bits(word);
        }
      }
      std::memcpy(block + 4 * (i * kPanel + lane), line, sizeof line);
    }
    char* const loose = block + 4 * F::kWords * kPanel + F::kLooseBytes * lane;
    for (int r = 0; r < Rows; ++r) {
      std::memcpy(loose + F::kLooseBytes * r, from + r * stride + F::kLooseAt, F::kLooseBytes);
    }
    from += F::kBytes, block += F::kBytes * kPanel;
  }
}

// An item is 16 rows. As neighbours they fill whole cache lines, which are quicker to write.
template <class F>
void write_matrix(const WriteMatrix& op, Index item, Workspace&) {
  const Index first = item * kLanes, rows = min(kLanes, op.values.rows - first);
  const Column head = column_of(op.weights, op.first_row + first);
  const Column tail = column_of(op.weights, op.first_row + first + rows - 1);
  if (rows == kLanes && head.panel == tail.panel && tail.lane - head.lane == kLanes - 1) {
    return write_rows<F, kLanes>(op, first);
  }
  for (Index r = 0; r < rows; ++r) write_rows<F, 1>(op, first + r);
}

// One lane's j-th 32 weights.
template <class F>
SAMEBIT_INLINE void decode(float* values, const F& block, int j, Index lane) {
  WordRegister words[8];
  FloatRegister scales[2] = {}, terms[2] = {};
  block.read({words, scales, terms}, j);
  for (int i = 0; i < kDepth; ++i) {
    const int g = i * F::kGroups / kDepth;
    float code = int(words[i / 4][lane] >> i % 4 * 8 & 255) - F::kZero;
    if (F::kTerm == Term::zero) code += terms[g][lane];
    values[i] = scales[g][lane] * code;
    if (F::kTerm == Term::offset) values[i] += terms[g][lane];
  }
}

template <FloatFormat F>
SAMEBIT_INLINE void decode(float* values, const F& block, int, Index lane) {
  FloatRegister weights[kDepth];
  for (int step = 0; step < 8; ++step) block.read(weights + 4 * step, step);
  for (int i = 0; i < kDepth; ++i) values[i] = weights[i][lane];
}

template <class F>
void embed(const Embed& op, Index row, Workspace&) {
  const Index id = op.ids[row] - op.first_id;
  if (id < 0 || id >= op.table.columns) return;
  const Column column = column_of(op.table, id);
  const char* stored = panel_of<F>(op.table, column.panel);
  float* out = row_of<float>(op.out, row);
  for (Index k = 0; k < op.table.depth; k += F::kWeights, stored += F::kBytes * kPanel) {
    F block;
    block.open(stored, column.lane & -kRegisterLanes);
    for (int j = 0; j < F::kWeights / kDepth; ++j) {
      float values[kDepth];
      decode(values, block, j, column.lane % kRegisterLanes);
      for (Index i = 0; i < kDepth; i += kLanes, out += kLanes) {
        store(out, op.accumulate ? load(out) + load(values + i) : load(values + i));
      }
    }
  }
}

SAMEBIT_INLINE FloatRegister splat(float x) { return x - FloatRegister{}; }

// 32 weights of kTile registers of columns, decoded.
template <class F>
class Slice {
 public:
  SAMEBIT_INLINE Slice(const F* blocks, int j) {
    SAMEBIT_UNROLL for (int t = 0; t < kTile; ++t) {
      blocks[t].read({words_[t], scales_[t], terms_[t]}, j);
      SAMEBIT_UNROLL for (int i = 0; i < 8; ++i) words_[t][i] ^= kLowered<F> * 0x01010101u;
    }
  }

  // sums[Rows][kPanel] += x . these weights
  template <int Rows>
  SAMEBIT_INLINE void multiply(float* sums, const Operand<F>* x) const {
    FloatRegister totals[Rows][kTile];
    add_group<0>(totals, sums, x);
    if constexpr (F::kGroups == 2) add_group<1>(totals, sums, x);
  }

 private:
  // The first group reads `sums`, and the last writes them.
  template <int G, int Rows>
  SAMEBIT_INLINE void add_group(FloatRegister (&totals)[Rows][kTile], float* sums,
                                const Operand<F>* x) const {
    IntRegister dots[Rows][kTile];
    find_dots<F, G>(dots, x, words_);
    each_sum<Rows>([&](int r, int t) {
      float* const at = sums + r * kPanel + t * kRegisterLanes;
      const auto& group = x[r].groups[G];
      FloatRegister dot = __builtin_convertvector(dots[r][t], FloatRegister);
      if (F::kTerm == Term::zero) dot = fma(terms_[t][G], splat(group.sum), dot);  // exact
      FloatRegister& total = totals[r][t];
      total = fma(dot, scales_[t][G] * x[r].scale, G ? total : load_register<float>(at));
      if (F::kTerm == Term::offset) total = fma(terms_[t][G], splat(group.scaled_sum), total);
      if (G == F::kGroups - 1) store_register(at, total);
    });
  }

  WordRegister words_[kTile][8];
  FloatRegister scales_[kTile][2], terms_[kTile][2];
};

// sums[row][kPanel] += x . the j-th 32 weights of the blocks
template <class F>
SAMEBIT_INLINE void multiply_slice(float* sums, const Operand<F>* x, Index rows, const F* blocks,
                                   int j) {
  const Slice<F> slice(blocks, j);
  constexpr int kRows = kTuned ? kByteTileRows / F::kGroups : 1;  // each group is a chain of its own
  const auto advance = [&](int done) { rows -= done, x += done, sums += done * kPanel; };
  for (; rows >= kRows; advance(kRows)) slice.template multiply<kRows>(sums, x);
  if constexpr (kRows > 2 && SAMEBIT_REGISTER_BYTES == 32) {  // few registers make a lone row slow
    if (rows >= 2) slice.template multiply<2>(sums, x), advance(2);
  }
  for (; rows > 0; advance(1)) slice.template multiply<1>(sums, x);
}

template <FloatFormat F>
SAMEBIT_INLINE void multiply_slice(float* sums, const Operand<F>* x, Index rows, const F* blocks,
                                   int) {
  for (int step = 0; step < 8; step += 2) {
    FloatRegister weights[kTile][8];
    SAMEBIT_UNROLL for (int t = 0; t < kTile; ++t) {
      blocks[t].read(weights[t], step), blocks[t].read(weights[t] + 4, step + 1);
    }
    for (Index r = 0; r < rows; ++r) {
      SAMEBIT_UNROLL for (int t = 0; t < kTile; ++t) {
        float* const at = sums + r * kPanel + t * kRegisterLanes;
        FloatRegister total = load_register<float>(at);
        SAMEBIT_UNROLL for (int i = 0; i < 8; ++i) {
          total = fma(splat(x[r].values[4 * step + i]), weights[t][i], total);
        }
        store_register(at, total);
      }
    }
  }
}

// Asks for bytes that lie a few KiB past `offset`. With few rows, an AMD core reads a third faster
// if each line is asked for several times, as it seems to drop a prefetch while memory is busy.
// But for one row a Zen 5 is a quarter faster if it asks `Once`, in a loop that has no branches.
template <int Bytes, bool Once>
SAMEBIT_INLINE void fetch(const char* base, Index offset, Index rows, bool interleaved) {
  constexpr Index kGap = 2 << 10;
  if constexpr (Once) {
#pragma GCC unroll 20
    for (int at = 0; at < Bytes; at += 64) prefetch<kFirstLevel>(base, offset + 3 * kGap + at);
    return;
  }
  if (interleaved) {
#pragma GCC unroll 20
    for (int at = 0; at < Bytes; at += 64) prefetch_interleaved(base, offset + 3 * kGap + at);
    return;
  }
  for (Index tries = SAMEBIT_REGISTER_BYTES > 16 ? max(5 - rows, 1) : 1; tries > 0; --tries) {
#pragma GCC unroll 20
    for (int at = 0; at < Bytes; at += 64) prefetch(base, offset + (2 + tries) * kGap + at);
  }
}

// sums[row][kPanel] += x . panel. `Rows` is `rows` where that is known here, and otherwise 0.
template <class F, int Rows, bool FetchesOnce = false>
__attribute__((noinline)) void multiply(float* __restrict sums, const Operand<F>* x, Index rows,
                                        const char* stored, Index depth) {
  // A block is not read in order, so all of the next one must be under way.
  constexpr Index kStreamAhead = F::kBytes * kPanel;
  constexpr int kSlices = F::kWeights / kDepth, kPasses = kPanelRegisters / kTile;
  constexpr int kShare = F::kBytes * kPanel / (kSlices * kPasses);  // bytes to fetch each time
  // One row is mostly decoding, which gains from constant shifts. More rows gain from a short loop.
  constexpr int kUnrolled = !kTuned ? 1 : Rows == 1 || kSlices <= 2 ? kSlices : 2 * F::kGroups;
  if (Rows) rows = Rows;
  const bool interleaved = should_interleave_pages(rows);
  for (Index k = 0; k < depth; k += F::kWeights, stored += F::kBytes * kPanel) {
    for (Index pass = 0; pass < kPasses; ++pass) {
      const Index lane = pass * kTile * kRegisterLanes;
      F blocks[kTile];
      SAMEBIT_UNROLL for (int t = 0; t < kTile; ++t) {
        blocks[t].open(stored, lane + t * kRegisterLanes);
      }
      for (int round = 0; round < kSlices / kUnrolled; ++round) {
        SAMEBIT_UNROLL for (int i = 0; i < kUnrolled; ++i) {
          const int j = round * kUnrolled + i;
          const Index ahead = kStreamAhead + (pass * kSlices + j) * kShare;
          fetch<kShare, FetchesOnce>(stored, ahead, rows, interleaved);
          // Or the compiler gathers a block's prefetches into one burst, and the CPU drops them.
          asm volatile("" ::: "memory");
          multiply_slice(sums + lane, x + j * rows, rows, blocks, j);
        }
      }
    }
    x += kSlices * rows;
  }
}

template <class F>
SAMEBIT_INLINE auto choose_multiply(Index rows) {
#if SAMEBIT_REGISTER_BYTES == 64 && defined(SAMEBIT_DOT_PRODUCT)
  const bool is_after_zen4 = __builtin_cpu_is("amd") && !__builtin_cpu_is("amdfam19h");
  if (rows == 1 && is_after_zen4) return multiply<F, 1, true>;
#endif
  return kTuned && rows == 1 ? multiply<F, 1> : multiply<F, 0>;
}

// A thread quantizes a block's rows once, and keeps them for as long as its items share that block.
template <class F>
void linear(const Linear& op, Index item, Workspace& workspace) {
  const auto [block, panel, first_row, rows] = linear_item(op, item);
  float* sums = reinterpret_cast<float*>(workspace.scratch);  // [rows][kPanel]
  auto* x = reinterpret_cast<Operand<F>*>(sums + kMaxBlockRows * kPanel);
  if (workspace.tag != block) {
    prepare_rows(x, op, first_row, rows, OperandOf<F>::kRaised);
    workspace.tag = block;
  }
  for (Index i = 0; i < rows * kPanel; i += kLanes) store(sums + i, 0.0f);
  prefetch_outputs(op, panel, first_row, rows);
  choose_multiply<F>(rows)(sums, x, rows, panel_of<F>(op.weights, panel), op.weights.depth);
  op.finish(op, sums, panel, first_row, rows);
}

}  // namespace
}  // namespace samebit
