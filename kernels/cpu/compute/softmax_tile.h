// One segment's softmax for one tile of queries.
//
// Order: scores and weighted values are chains as in tile.h. Scores are scaled to base 2, and a
// weight is exp2(score - largest). Weights are summed in 16 lanes, 32 positions at a time.
// A position bias joins the scaled score in one FMA, which scales it in the same way.
// A position that a query cannot see takes no part in its sums, whatever the cache holds there.
//
// Rounding: bfloat16 models round the weights to bfloat16 before they multiply the values.
#pragma once

#include "elementary.h"
#include "tile.h"

namespace samebit {
namespace {

constexpr Index kSegmentGroups = kSegment / kGroup;

// A softmax's state is `padded_dim` weighted sums, then a vector that starts with these two.
constexpr Index kLargestScore = 0, kTotalWeight = 1;

struct Span {
  Index begin, end;

  bool empty() const { return begin >= end; }
};

// One query's row of the position biases. Past either end, the last entry holds.
struct BiasRow {
  const float* entries;
  Index width;
  Index first;  // the entry for the key at position 0

  // For 16 keys from `position` on.
  SAMEBIT_INLINE Floats at(Index position) const {
    const Index entry = first + position;
    if (entry >= 0 && entry + kLanes <= width) return load(entries + entry);
    if (entry + kLanes <= 1) return entries[0];
    if (entry >= width - 1) return entries[width - 1];
    float clipped[kLanes];
    for (Index i = 0; i < kLanes; ++i) clipped[i] = entries[max(0, min(entry + i, width - 1))];
    return load(clipped);
  }
};

// A list of memory that will be needed next, handed to the multiply loops a stretch at a time.
class FetchList {
 public:
  void clear() { count_ = next_ = total_ = at_ = 0; }

  void add(const void* data, Index bytes) {
    pieces_[count_++] = {data, bytes};
    total_ += bytes;
  }

  // The last stretch of each piece overshoots, so aim to be done early.
  void spread_over(Index steps) { pace_ = min(128, ceil_div(total_ * 3 / 2, steps)); }

  SAMEBIT_INLINE Lookahead take(Index steps) {
    if (next_ == count_) return {this, 0, 0};
    const Lookahead stretch{pieces_[next_].data, at_, pace_};
    if ((at_ += steps * pace_) >= pieces_[next_].bytes) at_ = 0, ++next_;
    return stretch;
  }

 private:
  struct Piece {
    const void* data;
    Index bytes;
  };

  Index count_ = 0, next_ = 0, total_ = 0, at_ = 0, pace_ = 0;
  Piece pieces_[3 * kSegmentGroups + 2 * kMaxTaskQueries];  // groups, and rows of `q` and `out`
};

// Queries, scores and weights all have the layout of a left operand.
SAMEBIT_INLINE Index operand_index(Index depth, Index rows) {
  return (depth & -kDepth) * rows + (depth & (kDepth - 1));
}

// Turns a product into a score in base 2, or into the argument of the cap's tanh.
SAMEBIT_INLINE float score_factor(const Heads& heads) {
  return heads.soft_cap != 0 ? heads.scale / heads.soft_cap : heads.scale * kLog2E;
}

template <class T>
struct SoftmaxTile {
  static constexpr bool kKeepsNegativeZero = true;  // in a result

  // Fixed for a task.
  Index key_dim, dim;  // padded, of keys and of values
  float factor, soft_cap;
  float* scores;        // [kSegment / 32][rows][32]
  Operand<T>* weights;  // likewise
  // Set for each segment.
  const T *keys[kSegmentGroups], *values[kSegmentGroups];  // of each group
  Index origin;                                            // its first position
  FetchList upcoming;

  explicit SoftmaxTile(const Attention& op)
      : key_dim(op.heads.key_dim),
        dim(op.heads.padded_dim),
        factor(score_factor(op.heads)),
        soft_cap(op.heads.soft_cap) {}

  // Row r sees `spans[r]` of the segment; later rows never see earlier. Writes a state for each.
  // `biases` has one entry a row, or is null.
  void run(float* states, const Operand<T>* queries, const Span* spans, const BiasRow* biases,
           Index rows) {
    const Index size = dim + kLanes;
    const Span any{spans[0].begin, spans[rows - 1].end};
    if (!any.empty()) with_rows(rows, [&]<int Rows>(Constant<Rows>) { score<Rows>(queries, any); });
    for (Index r = 0; biases && r < rows; ++r) add_biases(r, rows, spans[r], biases[r]);
    float largest[kTileRows];
    for (Index r = 0; r < rows; ++r) largest[r] = prepare_scores(r, rows, spans[r]);
    for (Index r = 0; r < rows; ++r) {
      const Floats total =
          keep_lanes(1 << kTotalWeight, soften(r, rows, spans[r], largest[r]), 0.0f);
      store(states + r * size + dim, keep_lanes(1 << kLargestScore, largest[r], total));
    }
    if (any.empty()) return;

    // The tile takes what all its rows see. Each row takes what it sees before and after that.
    Span all{(spans[rows - 1].begin + kStep<T> - 1) & -kStep<T>, spans[0].end & -kStep<T>};
    if (all.empty()) all = {kSegment, kSegment};
    const bool ragged = any.begin < all.begin;
    for (Index r = 0; ragged && r < rows; ++r) {
      for (Index d = 0; d < dim; d += kLanes) store(states + r * size + d, 0.0f);
      weigh_edge(states + r * size, r, rows, {spans[r].begin, min(spans[r].end, all.begin)});
    }
    with_rows(rows, [&]<int Rows>(Constant<Rows>) { weigh<Rows>(states, ragged, all); });
    for (Index r = 0; all.end < any.end && r < rows; ++r) {
      weigh_edge(states + r * size, r, rows, {all.end, spans[r].end});
    }
  }

 protected:
  static constexpr Index kHalfPanel = kLanes * kStep<T>;  // elements in a step of 16 columns

  // Two groups at a time, seen or not.
  template <int Rows>
  __attribute__((noinline)) void score(const Operand<T>* queries, Span span) {
    constexpr int kVectors = kTileVectors<Rows>;

    const Operand<T>* const end = queries + key_dim * Rows;
    for (Index at = span.begin & -kPanel; at < span.end; at += kVectors * kGroup) {
      Tile<T, Rows, kVectors> tile(nullptr, 0);
      const T *first = keys[at / kGroup], *second = keys[at / kGroup + kVectors - 1];
      for (const Operand<T>* x = queries; x < end; x += Rows * kDepth) {
        Lookahead ahead = upcoming.take(kDepth / kStep<T>);
        for (Index k = 0; k < kDepth; k += kStep<T>, first += kHalfPanel, second += kHalfPanel) {
          ahead.step();
          tile.step(x + k, first, second);
        }
      }
      const Floats times = factor;  // read here, so that it takes no register from the loop
      tile.each([&](int r, int v) { tile.sums[r][v] = tile.sums[r][v] * times; });
      tile.save(scores + operand_index(at, Rows), kPanel);
    }
  }

  static Span whole_panels(Span span) {
    return {span.begin & -kPanel, (span.end + kPanel - 1) & -kPanel};
  }

  void add_biases(Index row, Index rows, Span span, const BiasRow biases) const {
    const Floats unit = soft_cap != 0 ? 1 / soft_cap : kLog2E;
    float* const first = scores + row * kPanel;
    const Index start = origin;
    for (Index at = span.begin & -kLanes; !span.empty() && at < span.end; at += kLanes) {
      float* x = first + operand_index(at, rows);
      store(x, fma(biases.at(start + at), unit, load(x)));
    }
  }

  // Caps one row's scores, hides those that it cannot see, and gives the largest.
  SAMEBIT_INLINE float prepare_scores(Index row, Index rows, Span span) const {
    if (span.empty()) return 0;
    float* const first = scores + row * kPanel;
    const auto [begin, end] = whole_panels(span);
    for (Index at = begin; soft_cap != 0 && at < end; at += kLanes) {
      float* x = first + operand_index(at, rows);
      store(x, tanh(load(x)) * (soft_cap * kLog2E));
    }
    const auto hide = [&](Index at) {
      float* x = first + operand_index(at, rows);
      const uint32_t seen = first_lanes(span.end - at) & ~first_lanes(span.begin - at);
      store(x, keep_lanes(seen, load(x), -kInfinity));
    };
    if (begin < span.begin) hide(begin), hide(begin + kLanes);
    if (span.end < end) hide(end - kPanel), hide(end - kLanes);
    Floats low = -kInfinity, high = -kInfinity;
    for (Index at = begin * rows; at < end * rows; at += kPanel * rows) {
      low = larger(load(first + at), low);
      high = larger(load(first + at + kLanes), high);
    }
    return largest_lane(larger(low, high));
  }

  // Turns one row's scores into weights, and gives their total.
  SAMEBIT_INLINE float soften(Index row, Index rows, Span span, float largest) const {
    if (span.empty()) return 0;
    const float* const from = scores + row * kPanel;
    Operand<T>* const to = weights + row * kDepth;
    const auto [begin, end] = whole_panels(span);
    Floats total = 0.0f;
    for (Index at = begin * rows; at < end * rows; at += kPanel * rows) {
      const Floats low = exp2<kIsBFloat16<T>>(load(from + at) - largest);
      const Floats high = exp2<kIsBFloat16<T>>(load(from + at + kLanes) - largest);
      total = total + (low + high);
      store_operand<T>(to + at, low, high);
    }
    return sum_lanes(total);
  }

  // Where the step that starts at position `at` has its values for `column`.
  SAMEBIT_INLINE const T* values_at(Index at, Index column) const {
    const T* strip = values[uint64_t(at) / kGroup] + (column & -kPanel) * kGroup;
    return strip + (at & (kGroup - 1)) * kPanel + (column & kLanes) * kStep<T>;
  }

  // states += weights . values, over whole steps that every row sees.
  template <int Rows>
  __attribute__((noinline)) void weigh(float* states, bool resume, Span span) {
    constexpr int kVectors = kTileVectors<Rows>;
    const Index size = dim + kLanes;
    for (Index column = 0; column < dim; column += kVectors * kLanes) {
      Tile<T, Rows, kVectors> tile(resume ? states + column : nullptr, size);
      for (Index at = span.begin, end; at < span.end; at = end) {
        end = min(span.end, (at & -kGroup) + kGroup);
        Lookahead ahead = upcoming.take(kGroup / kStep<T>);
        const T* v = values_at(at, column);
        const Operand<T>* x = weights + operand_index(at, Rows);
        for (Index k = 0; k < end - at; k += kStep<T>, v += 2 * kHalfPanel) {
          ahead.step();
          tile.step(x + k, v, v + kHalfPanel);
        }
      }
      tile.save(states + column, size);
    }
  }

  // The same for one row and any span. The unseen half of a bfloat16 pair counts as 0 * 0.
  void weigh_edge(float* state, Index row, Index rows, Span span) const {
    for (Index column = 0; !span.empty() && column < dim; column += kPanel) {
      Tile<T, 1, 2> tile(state + column, 0);
      for (Index at = span.begin & -kStep<T>; at < span.end; at += kStep<T>) {
        const T* v = values_at(at, column);
        T masked[2 * kHalfPanel];
        if constexpr (kIsBFloat16<T>) {
          const uint32_t seen =
              (at >= span.begin ? 0xFFFFu : 0) | (at + 1 < span.end ? 0xFFFF0000u : 0);
          store_bits(masked, load_bits<uint32_t>(v) & seen);
          store_bits(masked + kHalfPanel, load_bits<uint32_t>(v + kHalfPanel) & seen);
          v = masked;
        }
        tile.step(weights + row * kDepth + operand_index(at, rows), v, v + kHalfPanel);
      }
      tile.save(state + column, 0);
    }
  }
};

}  // namespace
}  // namespace samebit
