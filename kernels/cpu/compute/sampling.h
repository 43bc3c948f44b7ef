// Choosing a token: filters, then Gumbel-max.
//
// Order: no float is summed. A token's gap is (logit - largest) / temperature. Min-p keeps gaps of
// at least log(min_p). Top-p adds integer weights, exp(gap) * 2^30 rounded, so its cut is exact
// in any order. The winner has the largest gap + noise, ties to the lowest id.
#pragma once

#include "logits.h"
#include "noise.h"

namespace samebit {
namespace {

// Room for one key and one weight a token, and for the buckets of top-p.
Index sampling_scratch(Index vocab) { return (vocab + kLanes) * 12 + kTopPBuckets * 8 + 64; }

class Sampler {
 public:
  Sampler(float* logits, Index vocab, float largest, float temperature, float min_p, char* scratch)
      : x_(logits),
        vocab_(vocab),
        largest_(largest),
        temperature_(temperature),
        least_gap_(min_p > 0 ? log(min_p)[0] : -__FLT_MAX__),
        last_id_(vocab),
        buckets_(reinterpret_cast<uint64_t*>(scratch)),
        keys_(buckets_ + kTopPBuckets),
        weights_(reinterpret_cast<int32_t*>(keys_ + ceil_div(vocab, kLanes) * kLanes)) {}

  void filter(Index top_k, float top_p) {
    if (top_k > 0 && top_k < vocab_) {
      find_best(keys_, x_, vocab_, top_k);
      cut_after(keys_[top_k - 1]);
    }
    if (top_p < 1) keep_nucleus(top_p);
  }

  int32_t draw(const Noise& noise) const {
    Floats best = -kInfinity;
    Ints winners = 0;
    const auto offer = [&](const Ints& ids, const Floats& logits) {
      const Floats score = gaps(logits) + noise.of(ids);
      winners = if_less(best, score, ids, winners);
      best = larger(score, best);
    };
    // Noise is dear, so survivors are collected until they fill a vector.
    int32_t ids[2 * kLanes] = {};
    float logits[2 * kLanes] = {};
    Index waiting = 0;
    each_vector(vocab_, [&](Index first, Index count) {
      const Floats x = load_or(x_ + first, count, -kInfinity);
      const uint32_t lanes = survivors(x, first);
      if (__builtin_popcount(lanes) > 6) {
        return offer(lane_numbers() + int32_t(first), keep_lanes(lanes, x, -kInfinity));
      }
      each_set_lane(lanes, first, [&](Index id) { ids[waiting] = id, logits[waiting++] = x_[id]; });
      if (waiting >= kLanes) {
        waiting -= kLanes;
        offer(load_bits<int32_t>(ids + waiting), load(logits + waiting));
      }
    });
    offer(load_bits<int32_t>(ids), load_or(logits, waiting, -kInfinity));
    return settle(best, winners);
  }

  void write_back() const {
    each_vector(vocab_, [&](Index first, Index count) {
      const Floats x = load_or(x_ + first, count, -kInfinity);
      store(x_ + first, keep_lanes(survivors(x, first), x / temperature_, -kInfinity), count);
    });
  }

 private:
  SAMEBIT_INLINE Floats gaps(const Floats& x) const { return (x - largest_) / temperature_; }

  SAMEBIT_INLINE uint32_t survivors(const Floats& x, Index first) const {
    if (!at_least(x, last_logit_)) return 0;
    return ranked_up_to(x, first, last_logit_, last_id_) & at_least(gaps(x), least_gap_);
  }

  void cut_after(uint64_t key) {
    last_id_ = id_of(key);
    last_logit_ = x_[last_id_];
  }

  static int32_t settle(const Floats& scores, const Ints& ids) {
    uint64_t best = 0;
    for (Index lane = 0; lane < kLanes; ++lane) {
      const uint64_t key = key_of(scores[lane], ids[lane]);
      best = key > best ? key : best;
    }
    return id_of(best);
  }

  // Fills `weights_`, with 0 for tokens that are already out, and gives their total.
  uint64_t weigh_tokens() const {
    each_vector(vocab_, [&](Index first, Index count) {
      const Floats x = load_or(x_ + first, count, -kInfinity);
      const uint32_t lanes = survivors(x, first);
      const Floats weights =
          lanes ? keep_lanes(lanes, fma(exp(gaps(x)), 0x1p30f, 0.5f), 0.0f) : 0.0f;
      store_bits(weights_ + first, convert<int32_t>(weights));
    });
    uint64_t total = 0;
    for (Index id = 0; id < vocab_; ++id) total += uint32_t(weights_[id]);
    return total;
  }

  // Buckets of nearby logits show where the cut falls, and only that bucket is sorted.
  void keep_nucleus(float top_p) {
    const uint64_t total = weigh_tokens();
    const double share = double(top_p) * double(total);
    uint64_t needed = max(1, Index(share) + (double(Index(share)) < share));
    // Tokens this light weigh less, all together, than the nucleus leaves out.
    const float least_weight = float((total - needed) / vocab_ / 2 + 1);

    const float per_logit = 96 / temperature_;  // weights end at a gap of -21.5
    const auto bucket_of = [&](Index id) {
      const float bucket = (largest_ - x_[id]) * per_logit;
      return x_[id] == largest_ ? 0 : bucket < kTopPBuckets ? Index(bucket) : kTopPBuckets - 1;
    };
    std::memset(buckets_, 0, kTopPBuckets * sizeof *buckets_);
    Index found = 0;
    for (Index first = 0; first < vocab_; first += kLanes) {
      const Floats weights = convert<float>(load_bits<int32_t>(weights_ + first));
      each_set_lane(at_least(weights, least_weight), first, [&](Index id) {
        const Index bucket = bucket_of(id);
        buckets_[bucket] += weights_[id];
        keys_[found++] = uint64_t(bucket) << 32 | id;
      });
    }
    Index edge = 0, members = 0;
    for (; edge + 1 < kTopPBuckets && buckets_[edge] < needed; ++edge) needed -= buckets_[edge];
    for (Index i = 0; i < found; ++i) {
      const Index id = uint32_t(keys_[i]);
      if (Index(keys_[i] >> 32) == edge) keys_[members++] = key_of(x_[id], id);
    }
    sort_descending(keys_, members);
    for (Index i = 0; i < members; ++i) {
      const uint64_t weight = weights_[id_of(keys_[i])];
      if (weight >= needed) return cut_after(keys_[i]);
      needed -= weight;
    }
  }

  float* const x_;
  const Index vocab_;
  const float largest_, temperature_, least_gap_;
  float last_logit_ = -__FLT_MAX__;  // with `last_id_`, the lowest token that top-k and top-p keep
  Index last_id_;
  uint64_t *const buckets_, *const keys_;
  int32_t* const weights_;
};

int32_t first_at_least(const float* x, Index width, float value) {
  for (Index first = 0; first < width; first += kLanes) {
    const uint32_t lanes = at_least(load_or(x + first, width - first, -kInfinity), value);
    if (lanes) return first + __builtin_ctz(lanes);
  }
  return -1;
}

void sample(const Sample& op, Index item, Workspace& workspace) {
  float* logits = row_of<float>(op.logits, op.rows[item]);
  const Index vocab = op.logits.columns;
  const float largest = largest_of(logits, vocab);
  if (!(largest > -kInfinity && largest < kInfinity)) {
    op.out[item] = -1;
  } else if (op.temperatures[item] == 0) {
    op.out[item] = first_at_least(logits, vocab, largest);
  } else {
    Sampler sampler(logits, vocab, largest, op.temperatures[item], op.min_ps[item],
                    workspace.scratch);
    sampler.filter(op.top_ks[item], op.top_ps[item]);
    op.out[item] = sampler.draw(Noise(op.seeds[item], op.choices[item], op.positions[item]));
    if (op.write_back[item]) sampler.write_back();
  }
}

}  // namespace
}  // namespace samebit
