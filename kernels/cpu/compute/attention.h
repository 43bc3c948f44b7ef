// Attention, for prefill, decode and encoders alike.
//
// Order: positions fall into segments of 256, counted from position 0. Each segment gets a softmax
// of its own: scores and weighted values are chains as in tile.h, and weights are summed in 16
// lanes. Segments are then folded from left to right, so it does not matter who computed them.
// A position that a query cannot see takes no part in its sums, whatever the cache holds there.
//
// Rounding: bfloat16 models round queries and softmax weights to bfloat16; the others keep float32.
// The result rounds to the model dtype.
#pragma once

#include "elementary.h"
#include "kv_cache.h"

namespace samebit {
namespace {

constexpr Index kSegmentGroups = kSegment / kGroup;

// A softmax over some positions is `padded_dim` weighted sums, then these. Scores are in base 2.
constexpr Index kLargestScore = 0, kTotalWeight = 1;
SAMEBIT_INLINE Index state_size(const Heads& heads) { return heads.padded_dim + kLanes; }

struct Span {
  Index begin, end;
};

// Folds the next segment into a query's running softmax. A total of 0 means no positions.
SAMEBIT_INLINE void fold_segment(float* state, const float* next, Index dim) {
  if (next[dim + kTotalWeight] == 0) return;
  if (state[dim + kTotalWeight] == 0) {
    for (Index d = 0; d <= dim; d += kLanes) store(state + d, load(next + d));
    return;
  }
  const Floats ours = state[dim + kLargestScore], theirs = next[dim + kLargestScore];
  const Floats largest = larger(ours, theirs);
  const Floats old_share = exp2(ours - largest), new_share = exp2(theirs - largest);
  for (Index d = 0; d <= dim; d += kLanes) {
    const Floats sum = fma(load(next + d), new_share, load(state + d) * old_share);
    store(state + d, d < dim ? sum : keep_lanes(1 << kLargestScore, largest, sum));
  }
}

// Where a task's query lies in `q` and `out`.
struct QueryPlace {
  Index row, column;
};

SAMEBIT_INLINE QueryPlace place_of(const Heads& heads, const AttentionTask& task, Index query) {
  const uint32_t group = uint32_t(heads.queries) / uint32_t(heads.kv), number = task.first + query;
  return {task.chunk_row + number / group, (task.kv_head * group + number % group) * heads.dim};
}

template <class T>
void write_result(const Attention& op, const AttentionTask& task, Index query, const float* state) {
  const QueryPlace place = place_of(op.heads, task, query);
  T* out = row_of<T>(op.out, place.row) + place.column;
  const float scale = 1 / state[op.heads.padded_dim + kTotalWeight];
  each_vector(op.heads.dim,
              [&](Index d, Index count) { store(out + d, load(state + d) * scale, count); });
}

// The packed groups of one segment.
template <class T>
struct Segment {
  const T* keys[kSegmentGroups];
  const T* upcoming[kSegmentGroups];  // the keys that will be needed next
  Index values_offset;
};

// scores[row][32] = factor * queries . keys, for two groups.
template <class T, int Rows>
SAMEBIT_INLINE void score_groups(float* scores, const Operand<T>* queries, const T* first,
                                 const T* second, Index dim, float factor, Index fetch_offset) {
  constexpr int kVectors = kTileVectors<Rows>;
  for (Index column = 0; column < kPanel; column += kVectors * kLanes) {
    Tile<T, Rows, kVectors> tile(nullptr, 0);
    const T *a = column ? second : first, *b = second;
    for (const Operand<T>* x = queries; x < queries + dim * Rows; x += Rows * kDepth) {
#pragma GCC unroll 2
      for (Index k = 0; k < kDepth; k += kStep<T>, a += kGroup * kStep<T>, b += kGroup * kStep<T>) {
        prefetch(a, fetch_offset);
        if (kVectors > 1) prefetch(b, fetch_offset);
        tile.step(x + k, a, b);
      }
    }
    tile.each([&](int r, int v) {
      store(scores + r * kPanel + column + v * kLanes, tile.sums[r][v] * factor);
    });
  }
}

// Scores and weights are both [position / 32][row][32].
SAMEBIT_INLINE Index score_index(Index position, Index rows) {
  return (position & -kDepth) * rows + (position & (kDepth - 1));
}

template <class T, int Rows>
__attribute__((noinline)) void score(float* scores, const Operand<T>* queries,
                                     const Segment<T>& segment, Span span, Index dim, float factor,
                                     bool fetch) {
  const Index fetch_offset = fetch ? segment.values_offset * sizeof(T) : 0;
  for (Index at = span.begin & -kPanel; at < span.end; at += kPanel) {
    const T* const* keys = segment.keys + at / kGroup;
    score_groups<T, Rows>(scores + at * Rows, queries, keys[0], keys[1], dim, factor, fetch_offset);
  }
}

// states[row] += weights . values, over a span of whole steps that every row sees.
template <class T, int Rows>
__attribute__((noinline)) void weigh(float* states, bool resume, const Operand<T>* weights,
                                     const Segment<T>& segment, Span span, Index dim, bool fetch) {
  constexpr int kVectors = kTileVectors<Rows>;
  for (Index column = 0; column < dim; column += kVectors * kLanes) {
    Tile<T, Rows, kVectors> tile(resume ? states + column : nullptr, dim + kLanes);
    const Index strip = (column & -kPanel) * kGroup + (column & kLanes) * kStep<T>;
    for (Index at = span.begin; at < span.end;) {
      const Index group = at / kGroup, end = min(span.end, (group + 1) * kGroup);
      const Index offset = strip + (at & (kGroup - 1)) * kPanel;
      const T* v = segment.keys[group] + segment.values_offset + offset;
      const T* ahead = fetch ? segment.upcoming[group] + offset : v;
      const Operand<T>* x = weights + score_index(at, Rows);
      for (Index k = 0; k < end - at; k += kStep<T>) {
        prefetch(ahead + k * kPanel);
        if (kVectors > 1) prefetch(ahead + k * kPanel + kLanes * kStep<T>);
        tile.step(x + k, v + k * kPanel, v + k * kPanel + kLanes * kStep<T>);
      }
      at = end;
    }
    tile.save(states + column, dim + kLanes);
  }
}

// The same for one row and any span. Where half of a bfloat16 pair is unseen, it counts as 0 * 0.
template <class T>
void weigh_edge(float* state, const Operand<T>* weights, Index rows, const Segment<T>& segment,
                Span span, Index dim) {
  if (span.begin >= span.end) return;
  for (Index column = 0; column < dim; column += kPanel) {
    Tile<T, 1, 2> tile(state + column, 0);
    for (Index at = span.begin & -kStep<T>; at < span.end; at += kStep<T>) {
      const T* v = segment.keys[at / kGroup] + segment.values_offset + column * kGroup +
                   at % kGroup * kPanel;
      T masked[kPanel * kStep<T>];
      if constexpr (kIsBFloat16<T>) {
        const uint32_t seen =
            (at >= span.begin ? 0xFFFFu : 0) | (at + 1 < span.end ? 0xFFFF0000u : 0);
        store_bits(masked, load_bits<uint32_t>(v) & seen);
        store_bits(masked + kPanel, load_bits<uint32_t>(v + kPanel) & seen);
        v = masked;
      }
      tile.step(weights + score_index(at, rows), v, v + kLanes * kStep<T>);
    }
    tile.save(state + column, 0);
  }
}

// Turns one row's scores into weights, and gives the end of its state.
template <class T>
SAMEBIT_INLINE Floats soften(Operand<T>* weights, float* scores, Index rows, Span span, float cap) {
  if (span.begin >= span.end) return 0.0f;
  const Index begin = span.begin & -kPanel, end = (span.end + kPanel - 1) & -kPanel;
  const auto hide = [&](Index at) {
    float* x = scores + score_index(at, rows);
    store(x, keep_lanes(first_lanes(span.end - at) & ~first_lanes(span.begin - at), load(x),
                        -kInfinity));
  };
  for (Index at = begin; cap != 0 && at < end; at += kLanes) {
    float* x = scores + score_index(at, rows);
    store(x, tanh(load(x)) * (cap * kLog2E));
  }
  if (begin < span.begin) hide(begin), hide(begin + kLanes);
  if (span.end < end) hide(end - kPanel), hide(end - kLanes);

  Floats low = -kInfinity, high = -kInfinity, total = 0.0f;
  for (Index at = begin * rows; at < end * rows; at += kPanel * rows) {
    low = larger(load(scores + at), low);
    high = larger(load(scores + at + kLanes), high);
  }
  const Floats largest = largest_lane(larger(low, high));
  for (Index at = begin * rows; at < end * rows; at += kPanel * rows) {
    const Floats a = exp2(load(scores + at) - largest),
                 b = exp2(load(scores + at + kLanes) - largest);
    total = total + (a + b);
    store_operand<T>(weights + at, a);
    store_operand<T>(weights + at + kLanes, b);
  }
  return keep_lanes(1 << kLargestScore, largest,
                    keep_lanes(1 << kTotalWeight, sum_lanes(total), 0.0f));
}

// A thread's scratch memory, and the steps of one task.
template <class T>
class Attender {
 public:
  static Index scratch_bytes(const Heads& heads) {
    const Index floats = 2 * kMaxTileRows * kSegment + kMaxTaskQueries * heads.padded_dim +
                         (kMaxTileRows + kMaxTaskQueries) * state_size(heads);
    return floats * sizeof(float) + 2 * kSegment * heads.padded_dim * sizeof(T);
  }

  Attender(const Attention& op, Index item, Workspace& workspace)
      : op_(op),
        task_(op.tasks[item]),
        next_task_(op.tasks[min(item + 1, op.num_tasks - 1)]),
        workspace_(workspace),
        dim_(op.heads.padded_dim),
        size_(state_size(op.heads)) {
    float* memory = reinterpret_cast<float*>(workspace.scratch);
    const auto take = [&](Index floats) { return (memory += floats) - floats; };
    scores_ = take(kMaxTileRows * kSegment);
    weights_ = reinterpret_cast<Operand<T>*>(take(kMaxTileRows * kSegment));
    queries_ = reinterpret_cast<Operand<T>*>(take(kMaxTaskQueries * dim_));
    fresh_ = take(kMaxTileRows * size_);
    states_ = take(kMaxTaskQueries * size_);
    gathered_ = reinterpret_cast<T*>(memory);
  }

  void run() {
    read_queries();
    for (Index number = task_.first_segment; number < task_.end_segment; ++number) {
      const Index origin = number * kSegment;
      if (!find_segment(number)) return;
      each_tile(task_.count, [&](Index tile, Index first, Index rows) {
        if (task_.partial >= 0) {
          const Index index = task_.partial + (number - task_.first_segment) * task_.count + first;
          return attend_tile(op_.partials + index * size_, first, rows, origin, tile == 0);
        }
        float* states = states_ + first * size_;
        if (number == task_.first_segment)
          return attend_tile(states, first, rows, origin, tile == 0);
        attend_tile(fresh_, first, rows, origin, tile == 0);
        for (Index r = 0; r < rows; ++r) fold_segment(states + r * size_, fresh_ + r * size_, dim_);
      });
    }
    for (Index query = 0; task_.partial < 0 && query < task_.count; ++query) {
      write_result<T>(op_, task_, query, states_ + query * size_);
    }
  }

 private:
  void read_queries() {
    const Heads& heads = op_.heads;
    each_tile(task_.count, [&](Index, Index first, Index rows) {
      for (Index r = 0; r < rows; ++r) {
        const QueryPlace place = place_of(heads, task_, first + r);
        const Index position = task_.chunk_start + place.row - task_.chunk_row;
        seen_[first + r] = {max(0, position - heads.window + 1),
                            op_.cache.data ? position + 1 : task_.chunk_length};
        for (Index d = 0; d < dim_; d += kLanes) {
          const Floats q =
              op_.cache.data
                  ? load(row_of<float>(op_.q, place.row) + place.column + d, heads.dim - d)
                  : load(row_of<T>(op_.q, place.row) + place.column + d, heads.dim - d);
          store_operand<T>(queries_ + first * dim_ + r * kDepth + score_index(d, rows), q);
        }
      }
    });
  }

  // What a run of queries sees of the segment that starts at `origin`.
  Span clip(Index first, Index last, Index origin) const {
    return {min(kSegment, max(0, seen_[first].begin - origin)),
            max(0, min(kSegment, seen_[last].end - origin))};
  }

  bool find_segment(Index number) {
    const Span span = clip(0, task_.count - 1, number * kSegment);
    if (!op_.cache.data || op_.cache.block_size % kGroup != 0) return gather_segment(number, span);
    segment_.values_offset = values_offset<T>(op_.cache);
    const Index first = span.begin / kGroup, last = (span.end - 1) / kGroup;
    if (!find_groups(segment_.keys, task_, number, first, last, workspace_)) return false;

    // The guess may name blocks that nobody will read, so a bad number there is no fault.
    const bool more = number + 1 < task_.end_segment;
    const AttentionTask& task = more ? task_ : next_task_;
    const Index upcoming = more ? number + 1 : task.first_segment;
    const Index length = min(kSegment, task.chunk_start + task.chunk_length - upcoming * kSegment);
    Workspace ignored{};
    if (!find_groups(segment_.upcoming, task, upcoming, 0, (length - 1) / kGroup, ignored)) {
      std::memcpy(segment_.upcoming, segment_.keys, sizeof segment_.keys);
    }
    return true;
  }

  // Groups outside [first, last] repeat the nearest inside: they are read, but never seen.
  bool find_groups(const T** keys, const AttentionTask& task, Index number, Index first, Index last,
                   Workspace& workspace) const {
    const int32_t* blocks = row_of<int32_t>(op_.block_table, task.slot);
    const Index per_block = op_.cache.block_size / kGroup, start = number * kSegmentGroups + first;
    Index block = start / per_block, within = start % per_block;
    for (Index group = first; group <= last; ++group) {
      const T* slab = slab_of<T>(op_.cache, blocks[block], task.kv_head, workspace);
      if (!slab) return false;
      keys[group] = slab + within * kGroup * dim_;
      if (++within == per_block) ++block, within = 0;
    }
    for (Index group = 0; group < first; ++group) keys[group] = keys[first];
    for (Index group = last + 1; group < kSegmentGroups; ++group) keys[group] = keys[last];
    return true;
  }

  // Packs plain rows, from an encoder's `qkv` or a cache with an odd block size.
  bool gather_segment(Index number, Span span) {
    const Heads& heads = op_.heads;
    segment_.values_offset = kSegment * dim_;
    for (Index group = 0; group < kSegmentGroups; ++group) {
      segment_.keys[group] = segment_.upcoming[group] = gathered_ + group * kGroup * dim_;
    }
    T key[kMaxHeadDim], value[kMaxHeadDim];
    std::memset(key, 0, dim_ * sizeof(T));
    std::memset(value, 0, dim_ * sizeof(T));
    for (Index at = span.begin; at < span.end; ++at) {
      const Index position = number * kSegment + at;
      const T *k, *v;
      if (op_.cache.data) {
        const Index block =
            row_of<int32_t>(op_.block_table, task_.slot)[position / op_.cache.block_size];
        if (!(k = slab_of<T>(op_.cache, block, task_.kv_head, workspace_))) return false;
        k += position % op_.cache.block_size * dim_;
        v = k + values_offset<T>(op_.cache);
      } else {
        k = row_of<T>(op_.q, task_.chunk_row + position) +
            (heads.queries + task_.kv_head) * heads.dim;
        v = k + heads.kv * heads.dim;
      }
      if (heads.dim < dim_) {
        k = static_cast<T*>(std::memcpy(key, k, heads.dim * sizeof(T)));
        v = static_cast<T*>(std::memcpy(value, v, heads.dim * sizeof(T)));
      }
      T* keys = gathered_ + (at & -kGroup) * dim_;
      pack_position(keys, keys + segment_.values_offset, at % kGroup, k, v, dim_);
    }
    return true;
  }

  // Writes one segment's softmax for each of `rows` queries into `states`.
  void attend_tile(float* states, Index first, Index rows, Index origin, bool fetch) {
    const Index last = first + rows - 1;
    const Span any = clip(first, last, origin);
    const float cap = op_.heads.soft_cap,
                factor = cap != 0 ? op_.heads.scale / cap : op_.heads.scale * kLog2E;
    if (any.begin < any.end) {
      with_rows(rows, [&]<int Rows>(Constant<Rows>) {
        score<T, Rows>(scores_, queries_ + first * dim_, segment_, any, dim_, factor, fetch);
      });
    }
    Span spans[kTileRows];
    for (Index r = 0; r < rows; ++r) {
      spans[r] = clip(first + r, first + r, origin);
      store(states + r * size_ + dim_,
            soften<T>(weights_ + r * kDepth, scores_ + r * kPanel, rows, spans[r], cap));
    }
    if (any.begin >= any.end) return;

    // The tile takes what all its rows see. Each row takes what it sees before and after that.
    Span all{(spans[rows - 1].begin + kStep<T> - 1) & -kStep<T>, spans[0].end & -kStep<T>};
    if (all.begin >= all.end) all = {kSegment, kSegment};
    const bool ragged = any.begin < all.begin;
    for (Index r = 0; ragged && r < rows; ++r) {
      std::memset(states + r * size_, 0, dim_ * sizeof(float));
      const Span before{spans[r].begin, min(spans[r].end, all.begin)};
      weigh_edge(states + r * size_, weights_ + r * kDepth, rows, segment_, before, dim_);
    }
    with_rows(rows, [&]<int Rows>(Constant<Rows>) {
      weigh<T, Rows>(states, ragged, weights_, segment_, all, dim_, fetch);
    });
    for (Index r = 0; all.end < any.end && r < rows; ++r) {
      weigh_edge(states + r * size_, weights_ + r * kDepth, rows, segment_, {all.end, spans[r].end},
                 dim_);
    }
  }

  const Attention& op_;
  const AttentionTask &task_, &next_task_;
  Workspace& workspace_;
  const Index dim_, size_;
  float *scores_, *fresh_, *states_;
  Operand<T>*weights_, *queries_;
  T* gathered_;
  Segment<T> segment_;
  Span seen_[kMaxTaskQueries];  // in absolute positions
};

template <class T>
void attend(const Attention& op, Index item, Workspace& workspace) {
  Attender<T>(op, item, workspace).run();
}

// An item is one task whose segments were shared among threads.
template <class T>
void merge_segments(const Attention& op, Index item, Workspace&) {
  const AttentionTask& task = op.merges[item];
  const Index size = state_size(op.heads);
  for (Index query = 0; query < task.count; ++query) {
    float* state = op.partials + (task.partial + query) * size;
    for (Index i = 1; i < task.end_segment - task.first_segment; ++i) {
      fold_segment(state, state + i * task.count * size, op.heads.padded_dim);
    }
    write_result<T>(op, task, query, state);
  }
}

}  // namespace
}  // namespace samebit
