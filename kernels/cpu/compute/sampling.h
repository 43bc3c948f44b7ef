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

// Lists are read and written in whole vectors, a few at a time.
Index list_size(Index vocab) { return (ceil_div(vocab, kLanes) + Noise::kVectors) * kLanes; }

// The sampler's four lists, or a key for each token.
Index sampling_scratch(Index vocab) { return 4 * list_size(vocab) * sizeof(float); }

// The sum of the weights of the logits that are at least `bar`. Weights are at most 2^30.
Index weight_from(float bar, const float* logits, const int32_t* weights, Index count) {
  constexpr Index kBlock = kLanes << 15;  // so few that sums of 15-bit halves cannot overflow
  Index total = 0;
  for (Index block = 0; block < count; block += kBlock) {
    Ints high = 0, low = 0;
    each_vector(min(kBlock, count - block), [&](Index i, Index lanes) {
      const Floats x = load_or(logits + block + i, lanes, -kInfinity);
      const Ints counted =
          if_less(x, Floats(bar), Ints(0), load_bits<int32_t>(weights + block + i));
      high = high + (counted >> 15), low = low + (counted & 0x7FFF);
    });
    for (Index lane = 0; lane < kLanes; ++lane) total += (Index(high[lane]) << 15) + low[lane];
  }
  return total;
}

// Keeps a list of the tokens that are still in, in the order of their ids. Nothing is sorted.
class Sampler {
 public:
  Sampler(float largest, float temperature, Index vocab, char* scratch)
      : largest_(largest),
        temperature_(temperature),
        logits_(reinterpret_cast<float*>(scratch)),
        undecided_(logits_ + list_size(vocab)),
        ids_(reinterpret_cast<int32_t*>(undecided_ + list_size(vocab))),
        weights_(ids_ + list_size(vocab)) {}

  void start(const float* row, Index vocab, float min_p) {
    const Floats least_gap = min_p > 0 ? log(min_p) : -__FLT_MAX__;
    Index kept = 0;
    each_vector(vocab, [&](Index first, Index lanes) {
      const Floats x = load_or(row + first, lanes, -kInfinity);
      kept = keep(kept, lane_numbers() + int32_t(first), x, at_least(gaps(x), least_gap));
    });
    count_ = kept;
  }

  void keep_top_k(Index k) {
    if (k == 0 || k >= count_) return;
    for (Index i = 0; i < count_; i += kLanes) store_bits(weights_ + i, Ints(1));
    keep_prefix(k);
  }

  void keep_top_p(float p) {
    if (p >= 1) return;
    each_vector(count_, [&](Index i, Index lanes) {
      const Floats weights = fma(exp(gaps(load_or(logits_ + i, lanes, -kInfinity))), 0x1p30f, 0.5f);
      store_bits(weights_ + i, convert<int32_t>(weights));
    });
    const double share = double(p) * double(weight_from(-__FLT_MAX__, logits_, weights_, count_));
    keep_prefix(max(1, Index(share) + (double(Index(share)) < share)));
  }

  int32_t draw(const Noise& noise) const {
    Floats best = -kInfinity;
    Ints winners = 0;
    float bar = -__FLT_MAX__;
    for (Index first = 0; first < count_; first += Noise::kVectors * kLanes) {
      Floats u[Noise::kVectors];
      noise.uniform(u, ids_ + first);
    SAMEBIT_UNROLL for (int v = 0; v < Noise::kVectors; ++v) {
        const Index i = first + v * kLanes;
        const Floats gap = gaps(load_or(logits_ + i, count_ - i, -kInfinity));
        if (!at_least(gap + Noise::ceiling(u[v]), bar)) continue;  // most cannot win
        const Floats score = gap + Noise::gumbel(u[v]);
        winners = if_less(best, score, load_bits<int32_t>(ids_ + i), winners);
        best = larger(score, best);
        bar = largest_lane(best);
      }
    }
    uint64_t winner = 0;
    for (Index lane = 0; lane < kLanes; ++lane) {
      const uint64_t key = key_of(best[lane], winners[lane]);
      winner = key > winner ? key : winner;
    }
    return id_of(winner);
  }

  void write_back(float* row, Index vocab) const {
    each_vector(vocab, [&](Index first, Index lanes) { store(row + first, -kInfinity, lanes); });
    for (Index i = 0; i < count_; ++i) row[ids_[i]] = logits_[i] / temperature_;
  }

 private:
  // All above `logit` stay, and the first `ties` that equal it.
  struct Cut {
    float logit;
    Index ties;
  };

  SAMEBIT_INLINE Floats gaps(const Floats& x) const { return (x - largest_) / temperature_; }

  SAMEBIT_INLINE Index keep(Index kept, const Ints& ids, const Floats& logits, uint32_t lanes) {
    store_lanes(ids_ + kept, ids, lanes);
    store_lanes(logits_ + kept, logits, lanes);
    return kept + __builtin_popcount(lanes);
  }

  // Keeps the fewest of the best tokens whose weights reach `needed`.
  void keep_prefix(Index needed) {
    Cut cut = find_cut(needed);
    Index kept = 0;
    each_vector(count_, [&](Index i, Index count) {
      const Floats x = load_or(logits_ + i, count, -kInfinity);
      uint32_t lanes = at_least(x, cut.logit);
      each_set_lane(lanes & at_least(cut.logit, x), 0, [&](Index lane) {
        if (--cut.ties < 0) lanes ^= 1u << lane;
      });
      kept = keep(kept, load_bits<int32_t>(ids_ + i), x, lanes);
    });
    count_ = kept;
  }

  // Quickselect by weight. The pivots decide how long it takes, and not what it finds.
  Cut find_cut(Index needed) {
    const float* logits = logits_;
    Index count = count_;
    for (uint32_t dice = 0x9E3779B9;; dice = dice * 1664525 + 1013904223, logits = undecided_) {
      const Index chosen = uint64_t(dice) * count >> 32, weight = weights_[chosen];
      const float pivot = logits[chosen];
      const Index reached = weight_from(pivot, logits, weights_, count);
      const bool enough = reached >= needed;
      Index left = 0, ties = 0;
      each_vector(count, [&](Index i, Index valid) {
        const Floats x = load(logits + i, valid);
        const uint32_t from = at_least(x, pivot), up_to = at_least(pivot, x);
        const uint32_t lanes = ~(enough ? up_to : from) & first_lanes(valid);
        ties += __builtin_popcount(from & up_to & first_lanes(valid));
        store_lanes(weights_ + left, load_bits<int32_t>(weights_ + i), lanes);
        store_lanes(undecided_ + left, x, lanes);
        left += __builtin_popcount(lanes);
      });
      const Index above = reached - ties * weight;  // equal logits have equal weights
      if (enough && above < needed) return {pivot, ceil_div(needed - above, weight)};
      if (!enough) needed -= reached;
      count = left;
    }
  }

  const float largest_, temperature_;
  float *const logits_, *const undecided_;
  int32_t *const ids_, *const weights_;
  Index count_ = 0;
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
    Sampler sampler(largest, op.temperatures[item], vocab, workspace.scratch);
    sampler.start(logits, vocab, op.min_ps[item]);
    sampler.keep_top_k(op.top_ks[item]);
    sampler.keep_top_p(op.top_ps[item]);
    op.out[item] = sampler.draw(Noise(op.seeds[item], op.choices[item], op.positions[item]));
    if (op.write_back[item]) sampler.write_back(logits, vocab);
  }
}

}  // namespace
}  // namespace samebit
