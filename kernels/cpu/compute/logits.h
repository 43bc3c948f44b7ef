// Ops on rows of logits that draw nothing: penalties, biases, masks and log-softmax.
//
// Order: a log-softmax is (x - largest) - log(sum of exp(x - largest)), summed as in rows.h.
// Tokens are ranked by comparing integers, so ties and -0 fall the same way everywhere.
#pragma once

#include "elementary.h"
#include "formats.h"

namespace samebit {
namespace {

// A larger key is a better token: logit descending, then id ascending.
SAMEBIT_INLINE uint64_t key_of(float logit, Index id) {
  const uint32_t bits = bits_as<uint32_t>(logit + 0.0f);
  return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~uint32_t(id);
}
SAMEBIT_INLINE int32_t id_of(uint64_t key) { return int32_t(~uint32_t(key)); }

template <class Body>
SAMEBIT_INLINE void each_set_lane(uint32_t lanes, Index first, Body body) {
  for (; lanes; lanes &= lanes - 1) body(first + __builtin_ctz(lanes));
}

// NaN if the row holds one.
float largest_of(const float* x, Index width) {
  Floats largest[4] = {-kInfinity, -kInfinity, -kInfinity, -kInfinity};
  uint32_t numbers = first_lanes(kLanes);
  const auto take = [&](Floats& into, const Floats& values) {
    into = larger(values, into);
    numbers &= at_least(values, values);
  };
  Index i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
  SAMEBIT_UNROLL for (int chain = 0; chain < 4; ++chain) take(largest[chain], load(x + i + chain * kLanes));
  }
  for (; i < width; i += kLanes) take(largest[0], load_or(x + i, width - i, -kInfinity));
  if (numbers != first_lanes(kLanes)) return __builtin_nanf("");
  return largest_lane(larger(larger(largest[0], largest[1]), larger(largest[2], largest[3]))) + 0.0f;
}

float sum_of_exps(const float* x, Index width, float largest) {
  Floats sums = 0.0f;
  each_vector(width, [&](Index i, Index count) { sums = sums + exp(load_or(x + i, count, -kInfinity) - largest); });
  return sum_lanes(sums);
}

// Leaves the keys of the best `wanted` tokens in order. `keys` has room for the whole row.
void find_best(uint64_t* keys, const float* x, Index width, Index wanted) {
  Index found = 0;
  uint32_t unranked = ~0u;  // until there is a bar to pass, every token does
  float bar = 0;
  each_vector(width, [&](Index first, Index count) {
    const uint32_t lanes = (~at_least(bar, load(x + first, count)) | unranked) & first_lanes(count);
    each_set_lane(lanes, first, [&](Index id) { keys[found++] = key_of(x[id], id); });
    if (found >= 2 * wanted + kLanes) {
      move_largest_first(keys, found, wanted);
      found = wanted, unranked = 0, bar = x[id_of(keys[wanted - 1])];
    }
  });
  move_largest_first(keys, found, wanted);
  sort_descending(keys, wanted);
}

void penalize(const Penalize& op, Index item, Workspace& workspace) {
  float* logits = row_of<float>(op.logits, op.rows[item]);
  const int32_t* history = row_of<int32_t>(op.tokens, op.slots[item]);
  const Index length = op.lengths[item];
  int32_t* uses = reinterpret_cast<int32_t*>(workspace.scratch);  // [vocab]; -1 once penalised
  const auto each_token = [&](Index first, auto body) {
    for (Index i = first; i < length; ++i) {
      if (history[i] >= 0) body(history[i]);  // a failed draw leaves -1
    }
  };
  each_token(0, [&](int32_t id) { uses[id] = 0; });
  each_token(op.prompt_lengths[item], [&](int32_t id) { ++uses[id]; });
  each_token(0, [&](int32_t id) {
    if (uses[id] < 0) return;
    float logit = logits[id] > 0 ? logits[id] / op.repetition[item] : logits[id] * op.repetition[item];
    if (uses[id] > 0) logit = (logit - op.frequency[item] * float(uses[id])) - op.presence[item];
    logits[id] = logit;
    uses[id] = -1;
  });
}

void add_bias(const AddBias& op, Index, Workspace&) {
  for (Index i = 0; i < op.count; ++i) row_of<float>(op.logits, op.rows[i])[op.ids[i]] += op.biases[i];
}

void mask(const Mask& op, Index item, Workspace&) {
  float* logits = row_of<float>(op.logits, op.rows[item]);
  const uint32_t* allowed = row_of<uint32_t>(op.allowed, item);
  each_vector(op.logits.columns, [&](Index id, Index count) {
    const uint32_t lanes = allowed[id / 32] >> id % 32 & 0xFFFF;
    store(logits + id, keep_lanes(lanes, load(logits + id, count), -kInfinity), count);
  });
}

int32_t rank_of(const float* x, Index width, Index id) {
  // Earlier ids win ties, so each side of `id` needs one comparison.
  const Floats logit = x[id];
  Ints ahead = 0;
  each_vector(id, [&](Index i, Index count) {
    ahead = ahead + if_less(load_or(x + i, count, kInfinity), logit, Ints(1), Ints(0));
  });
  Ints behind = 0;
  each_vector(width - id, [&](Index i, Index count) {
    behind = behind + if_less(logit, load_or(x + id + i, count, -kInfinity), Ints(1), Ints(0));
  });
  int32_t rank = id + 1;
  for (Index lane = 0; lane < kLanes; ++lane) rank += behind[lane] - ahead[lane];
  return rank;
}

// The same rank, from the sorted keys of the whole row.
int32_t rank_in(const uint64_t* keys, Index width, uint64_t key) {
  Index low = 0, high = width;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (keys[middle] > key) low = middle + 1;
    else high = middle;
  }
  return int32_t(low + 1);
}

void logprobs(const Logprobs& op, Index item, Workspace& workspace) {
  const float* x = row_of<float>(op.logits, op.rows[item]);
  const Index width = op.logits.columns, top = op.num_top[item];
  int32_t *ids = row_of<int32_t>(op.ids, item), *ranks = row_of<int32_t>(op.ranks, item);
  uint64_t* keys = reinterpret_cast<uint64_t*>(workspace.scratch);
  const bool sorts_all = op.num_given > 256;  // then a pass over the row for each id costs more
  if (sorts_all || top > 0) find_best(keys, x, width, sorts_all ? width : top);
  for (Index i = 0; i < op.num_given; ++i) {
    if (ids[i] < 0) continue;
    ranks[i] = sorts_all ? rank_in(keys, width, key_of(x[ids[i]], ids[i])) : rank_of(x, width, ids[i]);
  }
  for (Index i = 0; i < top; ++i) {
    ids[op.num_given + i] = id_of(keys[i]);
    ranks[op.num_given + i] = i + 1;
  }

  float largest = 0, log_total = 0;
  if (op.normalize[item]) {
    largest = largest_of(x, width);
    const float total = sum_of_exps(x, width, largest);
    log_total = total >= 1 ? log(total)[0] : __builtin_nanf("");
  }
  float* values = row_of<float>(op.values, item);
  for (Index i = 0; i < op.num_given + top; ++i) {
    if (ids[i] >= 0) values[i] = (x[ids[i]] - largest) - log_total;
  }
}

}  // namespace
}  // namespace samebit
