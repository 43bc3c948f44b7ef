// Attention over the 8-bit cache, for prefill and decode alike.
//
// Order: the segments and their fold are those of attention.h. Inside one, see int8_softmax.h.
#pragma once

#include "attention.h"
#include "int8_softmax.h"

namespace samebit {
namespace {

// A thread's scratch memory, and the steps of one task.
class Int8Attender {
 public:
  static Index scratch_bytes(const Heads& heads) {
    const Index floats = (kMaxTileRows + kMaxTaskQueries) * (heads.padded_dim + kLanes);
    const Index gathered = 2 * kSegment * (heads.padded_dim + kScaleBytes);
    return kMaxTaskQueries * sizeof(QueryCodes) + floats * sizeof(float) + gathered;
  }

  Int8Attender(const Attention& op, Index item, Workspace& workspace)
      : op_(op),
        item_(item),
        task_(op.tasks[item]),
        workspace_(workspace),
        dim_(op.heads.padded_dim),
        size_(dim_ + kLanes),
        group_bytes_(kGroup * (dim_ + kScaleBytes)),
        to_values_(values_offset<Code>(op.cache)),
        packed_(op.cache.block_size % kGroup == 0),
        queries_(reinterpret_cast<QueryCodes*>(workspace.scratch)),
        fresh_(reinterpret_cast<float*>(queries_ + kMaxTaskQueries)),
        states_(fresh_ + kMaxTileRows * size_),
        gathered_(reinterpret_cast<Code*>(states_ + kMaxTaskQueries * size_)) {
    tile_.dim = dim_, tile_.soft_cap = op.heads.soft_cap;
  }

  // Returns the finished states, or null if there are none to write.
  const float* run() {
    workspace_.tag = item_ + 1;
    read_queries();
    for (Index number = task_.first_segment; number < task_.end_segment; ++number) {
      const Span span = clip({seen_[0].begin, seen_[task_.count - 1].end}, number * kSegment);
      if (!(packed_ ? find_in_place(number, span) : gather_groups(number, span))) return nullptr;
      plan_fetches(number, span);
      for (Index first = 0; first < task_.count; first += kTileQueries) {
        const Index rows = min(kTileQueries, task_.count - first);
        fold_tile(op_, task_, number, states_, fresh_, seen_, first, rows,
                  [&](float* states, const Span* spans) {
                    tile_.run(states, queries_ + first, scales_ + first, spans, rows);
                  });
      }
    }
    return task_.partial < 0 ? states_ : nullptr;
  }

 private:
  void read_queries() {
    const Heads& heads = op_.heads;
    const float factor = score_factor(heads) / float(hadamard_size(heads));
    QueryCursor query(heads, task_);
    for (Index i = 0; i < task_.count; ++i, query.advance()) {
      seen_[i] = seen_by(op_, task_, query.row());
      const float* head = row_of<float>(op_.q, query.row()) + query.column();
      prefetch(head, 4 * op_.q.stride);
      Ints sums = 0;
      const float scale =
          quantize(head, heads, hadamard_size(heads), kLargestCode, [&](Index d, Ints codes) {
            store_factors(queries_[i][0] + d, kQueryStride, codes);
            sums = sums + codes;
          });
      scales_[i] = {scale * factor, -kKeysRaised * int32_t(sum_lanes(convert<float>(sums)))};
    }
  }

  bool find_in_place(Index number, Span span) {
    if (!find_groups(tile_.keys, op_, task_, number, span, group_bytes_, workspace_)) return false;
    for (Index i = span.begin / kGroup; i * kGroup < span.end; ++i) {
      tile_.values[i] = tile_.keys[i] + to_values_;
    }
    return true;
  }

  // Packs the plain rows of a cache with an odd block size.
  bool gather_groups(Index number, Span span) {
    Code *const keys = gathered_, *const values = keys + kSegmentGroups * group_bytes_;
    for (Index i = 0; i < kSegmentGroups; ++i) {
      tile_.keys[i] = keys + i * group_bytes_, tile_.values[i] = values + i * group_bytes_;
      // A weight of 0 meets the scales of positions outside the span, which must be finite.
      store_bits(values + i * group_bytes_ + kGroup * dim_, Floats(0.0f));
    }
    const int32_t* blocks = row_of<int32_t>(op_.block_table, task_.slot);
    for (Index at = span.begin; at < span.end; ++at) {
      const Index position = number * kSegment + at, block_size = op_.cache.block_size;
      const Code* key = slab_of<Code>(op_.cache, blocks[position / block_size], task_.kv_head,
                                      workspace_);
      if (!key) return false;
      key += position % block_size * (dim_ + kScaleBytes);
      const Index group = at / kGroup * group_bytes_;
      pack_rows(keys + group, values + group, at % kGroup, key, key + to_values_, dim_);
    }
    return true;
  }

  // While one segment is multiplied, the next one is fetched.
  void plan_fetches(Index number, Span span) {
    const bool last = number + 1 == task_.end_segment;
    GroupFetcher& upcoming = tile_.upcoming;
    upcoming.clear(group_bytes_);
    const auto fetch = [&](const Code* const* groups, Span part, Index offset) {
      for (Index i = part.begin / kGroup; i * kGroup < part.end; ++i) {
        upcoming.add(groups[i] + offset);
      }
    };
    if (packed_ && !followed_ && number == task_.first_segment) fetch(tile_.values, span, 0);
    if (packed_ && (!last || item_ + 1 < op_.num_tasks)) {
      const AttentionTask& task = op_.tasks[item_ + last];
      const Index next = last ? task.first_segment : number + 1;
      const Span part = clip({0, task.chunk_start + task.chunk_length}, next * kSegment);
      const Code* groups[kSegmentGroups];
      Workspace ignored{};  // a window may hide some of these blocks, and then they need not exist
      if (find_groups(groups, op_, task, next, part, group_bytes_, ignored)) {
        fetch(groups, part, 0), fetch(groups, part, to_values_);
      }
    }
    const Index groups = ceil_div(span.end - span.begin, kGroup);
    upcoming.spread_over(ceil_div(task_.count, kTileQueries) * groups * dim_ / kGroup);
  }

  const Attention& op_;
  const Index item_;
  const AttentionTask& task_;
  Workspace& workspace_;
  const Index dim_, size_;  // elements in a value and in a state
  const Index group_bytes_, to_values_;
  const bool packed_;
  const bool followed_ = workspace_.tag == item_;  // this thread has just done the task before
  QueryCodes* const queries_;
  float *const fresh_, *const states_;
  Code* const gathered_;
  Span seen_[kMaxTaskQueries];  // in absolute positions
  QueryScale scales_[kMaxTaskQueries];
  Int8Softmax tile_;
};

template <class T>
void attend_int8(const Attention& op, Index item, Workspace& workspace) {
  const float* states = Int8Attender(op, item, workspace).run();
  if (states) write_results<T, Int8Softmax>(op, op.tasks[item], states);
}

}  // namespace
}  // namespace samebit
