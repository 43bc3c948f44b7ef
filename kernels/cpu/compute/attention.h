// Attention, for prefill, decode and encoders alike.
//
// Order: positions fall into segments of 256, counted from position 0. Each segment gets a softmax
// of its own, as in softmax_tile.h. Segments are then folded from left to right, so it does not
// matter which thread computed them, nor with which other queries. A sink is folded in last, as a
// segment with one score and a value of zero. A latent score takes the latent, then the rotary key.
//
// Rounding: bfloat16 models round the queries to bfloat16. The result is the weighted sum times
// 1 / the total weight, rounded to the dtype of `out`.
#pragma once

#include "kv_cache.h"
#include "latent_values.h"
#include "softmax_tile.h"

namespace samebit {
namespace {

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
  const auto folded = [&](Index d) {
    return fma(load(next + d), new_share, load(state + d) * old_share);
  };
  for (Index d = 0; d < dim; d += kLanes) store(state + d, folded(d));
  store(state + dim, keep_lanes(1 << kLargestScore, largest, folded(dim)));
}

// What a finished softmax's weighted sums are multiplied by.
SAMEBIT_INLINE float output_scale(const float* summary, const float* sink) {
  if (!sink) return 1 / summary[kTotalWeight];
  const Floats ours = summary[kLargestScore], theirs = *sink * kLog2E;
  const Floats largest = larger(ours, theirs), share = exp2(ours - largest);
  return share[0] / fma(summary[kTotalWeight], share, exp2(theirs - largest))[0];
}

// Walks a task's queries: where each lies in `q` and `out`.
class QueryCursor {
 public:
  QueryCursor(const Heads& heads, const AttentionTask& task)
      : group_(uint32_t(heads.queries) / uint32_t(heads.kv)),
        dim_(heads.dim),
        first_head_(task.kv_head * group_),
        head_(uint32_t(task.first) % uint32_t(group_)),
        row_(task.chunk_row + uint32_t(task.first) / uint32_t(group_)) {}

  Index row() const { return row_; }
  Index head() const { return first_head_ + head_; }
  Index column() const { return head() * dim_; }
  void advance() {
    if (++head_ == group_) head_ = 0, ++row_;
  }

  // Adds the rows of `view` that hold the next `count` queries.
  void fetch(FetchList& list, const View& view, Index count) const {
    const Index bytes = dim_ * element_bytes(view);
    for (Index row = row_, left = head_ + count; left > 0; ++row, left -= group_) {
      list.add(row_of<char>(view, row) + first_head_ * bytes, group_ * bytes);
    }
  }

 private:
  Index group_, dim_, first_head_, head_, row_;
};

template <class T, class Softmax>
void write_results(const Attention& op, const AttentionTask& task, const float* states) {
  const Index dim = op.heads.padded_dim;
  QueryCursor query(op.heads, task);
  for (Index i = 0; i < task.count; ++i, query.advance(), states += dim + kLanes) {
    const View out = op.out;  // a copy, which the stores below cannot alias
    const float scale = output_scale(states + dim, op.sinks ? op.sinks + query.head() : nullptr);
    each_vector(op.heads.dim, [&](Index d, Index count) {
      const Floats y = load(states + d) * scale;
      store_at<T>(out, query.row(), query.column() + d, Softmax::kKeepsNegativeZero ? y : y + 0.0f,
                  count);
    });
  }
}

// The positions that a row's queries see.
SAMEBIT_INLINE Span seen_by(const Attention& op, const AttentionTask& task, Index row) {
  const Index position = task.chunk_start + row - task.chunk_row, window = op.heads.window;
  const Index last = position + (op.ahead ? op.ahead[row] : 0);
  const Index end = op.cache.data ? last + 1 : min(task.chunk_length, position + window);
  return {max(0, position - window + 1), end};
}

// Those of them in the segment that starts at `origin`, counted from there.
SAMEBIT_INLINE Span clip(Span seen, Index origin) {
  return {min(kSegment, max(0, seen.begin - origin)), max(0, min(kSegment, seen.end - origin))};
}

// Finds the groups, of `group_size` elements, that hold a span of a segment. False on a bad block.
template <class T>
bool find_groups(const T** groups, const Attention& op, const AttentionTask& task, Index number,
                 Span span, Index group_size, Workspace& workspace) {
  const int32_t* blocks = row_of<int32_t>(op.block_table, task.slot);
  const Index first = span.begin / kGroup, last = (span.end - 1) / kGroup;
  const uint32_t per_block = op.cache.block_size / kGroup;  // 32 bits divide faster
  const uint32_t start = number * kSegmentGroups + first;
  Index block = start / per_block, within = start % per_block;
  for (Index i = first; i <= last; ++i) {
    const T* slab = slab_of<T>(op.cache, blocks[block], task.kv_head, workspace);
    if (!slab) return false;
    groups[i] = slab + within * group_size;
    if (++within == per_block) ++block, within = 0;
  }
  // Groups are scored in pairs, so one at the edge also stands in for its unseen partner.
  groups[first & ~1] = groups[first], groups[last | 1] = groups[last];
  return true;
}

// Has `softmax(states, spans)` compute one segment for a tile of a task's queries. That goes to the
// op's partials, or else by way of `fresh` into the task's `running` states.
template <class Softmax>
SAMEBIT_INLINE void fold_tile(const Attention& op, const AttentionTask& task, Index number,
                              float* running, float* fresh, const Span* seen, Index first,
                              Index rows, Softmax softmax) {
  Span spans[kTileRows];
  for (Index r = 0; r < rows; ++r) spans[r] = clip(seen[first + r], number * kSegment);
  const Index dim = op.heads.padded_dim, size = dim + kLanes, nth = number - task.first_segment;
  float* states = task.partial < 0 ? running + first * size
                                   : op.partials + (task.partial + nth * task.count + first) * size;
  const bool fold = task.partial < 0 && nth > 0;
  softmax(fold ? fresh : states, spans);
  for (Index r = 0; fold && r < rows; ++r) fold_segment(states + r * size, fresh + r * size, dim);
}

// A thread's scratch memory, and the steps of one task. `Softmax` decides the arithmetic.
template <class T, class Softmax = SoftmaxTile<T>>
class Attender {
 public:
  static Index scratch_bytes(const Heads& heads) {
    const Index floats = 2 * kMaxTileRows * kSegment + kMaxTaskQueries * heads.key_dim +
                         (kMaxTileRows + kMaxTaskQueries) * (heads.padded_dim + kLanes);
    return floats * sizeof(float) + kSegment * (heads.key_dim + heads.padded_dim) * sizeof(T);
  }

  Attender(const Attention& op, Index item, Workspace& workspace)
      : op_(op),
        item_(item),
        task_(op.tasks[item]),
        workspace_(workspace),
        dim_(op.heads.padded_dim),
        key_dim_(op.heads.key_dim),
        size_(dim_ + kLanes),
        group_size_(kGroup * key_dim_),
        latent_(op.heads.rope_dim),
        packed_(op.cache.data && op.cache.block_size % kGroup == 0),
        tile_(op) {
    float* memory = reinterpret_cast<float*>(workspace.scratch);
    const auto take = [&](Index floats) { return (memory += floats) - floats; };
    tile_.scores = take(kMaxTileRows * kSegment);
    tile_.weights = reinterpret_cast<Operand<T>*>(take(kMaxTileRows * kSegment));
    queries_ = reinterpret_cast<Operand<T>*>(take(kMaxTaskQueries * key_dim_));
    fresh_ = take(kMaxTileRows * size_);
    states_ = take(kMaxTaskQueries * size_);
    gathered_keys_ = reinterpret_cast<T*>(memory);
    gathered_values_ = gathered_keys_ + kSegment * key_dim_;
  }

  void run() {
    workspace_.tag = item_ + 1;
    read_queries();
    for (Index number = task_.first_segment; number < task_.end_segment; ++number) {
      const Index origin = tile_.origin = number * kSegment;
      const Span span{clip(seen_[0], origin).begin, clip(seen_[task_.count - 1], origin).end};
      const bool found =
          packed_ ? find_groups(tile_.keys, op_, task_, number, span, group_size_, workspace_)
                  : gather_groups(number, span);
      if (!found) return;
      find_values(span);
      plan_fetches(number, span);
      each_tile(task_.count,
                [&](Index, Index first, Index rows) { attend_tile(number, first, rows); });
    }
    if (task_.partial < 0) write_results<T, Softmax>(op_, task_, states_);
  }

 private:
  void read_queries() {
    const bool causal = op_.cache.data;
    QueryCursor query(op_.heads, task_);
    const auto read = [&](Index d) {
      const Heads& heads = op_.heads;
      Index count = heads.dim - d, at = query.column() + min(d, heads.dim);
      if (d >= dim_) {  // the rotary parts follow all the latent ones
        const Index rope = heads.rope_dim;
        count = rope - (d - dim_);
        at = heads.queries * heads.dim + query.head() * rope + min(d - dim_, rope);
      }
      return causal ? load(row_of<float>(op_.q, query.row()) + at, count)
                    : load(row_of<T>(op_.q, query.row()) + at, count);
    };
    each_tile(task_.count, [&](Index, Index first, Index rows) {
      for (Index r = 0; r < rows; ++r, query.advance()) {
        seen_[first + r] = seen_by(op_, task_, query.row());
        if (const Index width = op_.position_bias.columns) {
          const Index position = task_.chunk_start + query.row() - task_.chunk_row;
          const float* entries = row_of<float>(op_.position_bias, query.head());
          biases_[first + r] = {entries, width, width / 2 - position};
        }
        for (Index d = 0; d < key_dim_; d += kDepth) {
          store_operand<T>(queries_ + first * key_dim_ + d * rows + r * kDepth, read(d),
                           read(d + kLanes));
        }
      }
    });
  }

  void attend_tile(Index number, Index first, Index rows) {
    const BiasRow* biases = op_.position_bias.columns ? biases_ + first : nullptr;
    fold_tile(op_, task_, number, states_, fresh_, seen_, first, rows,
              [&](float* states, const Span* spans) {
                tile_.run(states, queries_ + first * key_dim_, spans, biases, rows);
              });
  }

  void find_values(Span span) {
    for (Index i = span.begin / kGroup; i * kGroup < span.end; ++i) {
      T* const own = gathered_values_ + i * kGroup * dim_;
      if (latent_) keys_to_values(own, tile_.keys[i], dim_);
      tile_.values[i] = packed_ && !latent_ ? tile_.keys[i] + values_offset<T>(op_.cache) : own;
    }
  }

  // Packs plain rows, from an encoder's `qkv` or from a cache with an odd block size.
  bool gather_groups(Index number, Span span) {
    const Heads& heads = op_.heads;
    for (Index i = 0; i < kSegmentGroups; ++i) tile_.keys[i] = gathered_keys_ + i * group_size_;
    if (!op_.cache.data && task_.chunk_length <= kSegment) {
      // A short sequence is packed whole, so that the next task on this head need not pack it.
      if (followed_ && same_keys(op_.tasks[item_ - 1])) return true;
      span = {0, task_.chunk_length};
    }
    T key[kMaxHeadDim], value[kMaxHeadDim];
    std::memset(key, 0, dim_ * sizeof(T));
    std::memset(value, 0, dim_ * sizeof(T));
    for (Index at = span.begin; at < span.end; ++at) {
      const Index position = number * kSegment + at, block_size = op_.cache.block_size;
      const T *k, *v;
      if (op_.cache.data) {
        const Index block = row_of<int32_t>(op_.block_table, task_.slot)[position / block_size];
        if (!(k = slab_of<T>(op_.cache, block, task_.kv_head, workspace_))) return false;
        k += position % block_size * key_dim_;
        v = latent_ ? nullptr : k + values_offset<T>(op_.cache);
      } else {
        k = row_of<T>(op_.q, task_.chunk_row + position) +
            (heads.queries + task_.kv_head) * heads.dim;
        v = k + heads.kv * heads.dim;
        for (Index d = 0; d < heads.dim; d += 64 / sizeof(T)) {
          prefetch(k + d, 8 * op_.q.stride), prefetch(v + d, 8 * op_.q.stride);
        }
        if (heads.dim < dim_) {
          k = static_cast<T*>(std::memcpy(key, k, heads.dim * sizeof(T)));
          v = static_cast<T*>(std::memcpy(value, v, heads.dim * sizeof(T)));
        }
      }
      const Index group = at / kGroup * group_size_;
      pack_key(gathered_keys_ + group, at % kGroup, k, key_dim_);
      if (v) pack_value(gathered_values_ + group, at % kGroup, v, dim_);
    }
    return true;
  }

  bool same_keys(const AttentionTask& other) const {
    return other.chunk_row == task_.chunk_row && other.kv_head == task_.kv_head;
  }

  // While one segment is multiplied, what the next one needs is fetched.
  void plan_fetches(Index number, Span span) {
    const Index tiles = ceil_div(task_.count, kTileRows);
    const bool last = number + 1 == task_.end_segment;
    const AttentionTask* next = !last ? &task_ : item_ + 1 < op_.num_tasks ? &task_ + 1 : nullptr;
    FetchList& upcoming = tile_.upcoming;
    upcoming.clear();
    if (packed_ && !latent_ && !followed_ && number == task_.first_segment) {
      fetch_groups(tile_.keys, span, values_offset<T>(op_.cache));  // it is too late for the keys
    }
    if (packed_ && next) fetch_segment(*next, last ? next->first_segment : number + 1);
    if (last && next) QueryCursor(op_.heads, *next).fetch(upcoming, op_.q, next->count);
    if (last && tiles > 1) QueryCursor(op_.heads, task_).fetch(upcoming, op_.out, task_.count);
    upcoming.spread_over(tiles * ceil_div(span.end - span.begin, kGroup) * dim_ / kStep<T>);
  }

  void fetch_segment(const AttentionTask& task, Index number) {
    const Span span = clip({0, task.chunk_start + task.chunk_length}, number * kSegment);
    const T* groups[kSegmentGroups];
    Workspace ignored{};  // a window may hide some of these blocks, and then they need not exist
    if (!find_groups(groups, op_, task, number, span, group_size_, ignored)) return;
    fetch_groups(groups, span, 0);
    if (!latent_) fetch_groups(groups, span, values_offset<T>(op_.cache));
  }

  void fetch_groups(const T* const* groups, Span span, Index offset) {
    for (Index i = span.begin / kGroup; i * kGroup < span.end; ++i) {
      tile_.upcoming.add(groups[i] + offset, group_size_ * sizeof(T));
    }
  }

  const Attention& op_;
  const Index item_;
  const AttentionTask& task_;
  Workspace& workspace_;
  const Index dim_, key_dim_, size_, group_size_;  // elements in a value, key, state and key group
  const bool latent_, packed_;
  const bool followed_ = workspace_.tag == item_;  // this thread has just done the task before
  Softmax tile_;
  Operand<T>* queries_;
  float *fresh_, *states_;
  T *gathered_keys_, *gathered_values_;
  Span seen_[kMaxTaskQueries];  // in absolute positions
  BiasRow biases_[kMaxTaskQueries];
};

template <class T, class Softmax = SoftmaxTile<T>>
void attend(const Attention& op, Index item, Workspace& workspace) {
  Attender<T, Softmax>(op, item, workspace).run();
}

// An item is one task whose segments were shared among threads.
template <class T, class Softmax = SoftmaxTile<T>>
void merge_segments(const Attention& op, Index item, Workspace&) {
  const AttentionTask& task = op.merges[item];
  const Index dim = op.heads.padded_dim, size = dim + kLanes;
  float* states = op.partials + task.partial * size;
  for (Index i = 1; i < task.end_segment - task.first_segment; ++i) {
    for (Index query = 0; query < task.count; ++query) {
      fold_segment(states + query * size, states + (i * task.count + query) * size, dim);
    }
  }
  write_results<T, Softmax>(op, task, states);
}

}  // namespace
}  // namespace samebit
