// The arithmetic around a grouped matmul: choosing experts, gating, and combining their outputs.
//
// Order: a softmax is that of pooling.h. Experts are ranked as tokens are in logits.h. A row's
// chosen scores are added best first; each is divided by that sum, multiplied by the routing's
// scale and then by its expert's. Outputs are combined by one chain of FMAs from +0, best first.
#pragma once

#include "logits.h"

namespace samebit {
namespace {

// NaN ranks first, so that it is chosen and spoils its row.
SAMEBIT_INLINE uint64_t rank_of(float value, Index id) {
  return key_of(value == value ? value : kInfinity, id);
}

// Moves the `wanted` largest keys to the front, in order. They are few.
void take_best(uint64_t* keys, Index count, Index wanted) {
  for (Index i = 0; i < wanted; ++i) {
    uint64_t best = keys[i];
    for (Index j = i + 1; j < count; ++j) {
      const uint64_t other = keys[j];
      keys[j] = other < best ? other : best;
      best = other < best ? best : other;
    }
    keys[i] = best;
  }
}

void score_experts(float* scores, const float* logits, Index experts, bool softmax) {
  const float largest = softmax ? largest_of(logits, experts) : 0;
  const float total = softmax ? sum_of_exps(logits, experts, largest) : 1;
  each_vector(experts, [&](Index i, Index count) {
    const Floats x = load(logits + i, count);
    store(scores + i, softmax ? exp(x - largest) / total : times_sigmoid(1.0f, x), count);
  });
}

void route(const Route& op, Index row, Workspace& workspace) {
  const Index experts = op.logits.columns, top_k = op.ids.columns, size = experts / op.groups;
  auto* keys = reinterpret_cast<uint64_t*>(workspace.scratch);  // [experts]
  uint64_t* group_keys = keys + experts;                        // [groups]
  auto* scores = reinterpret_cast<float*>(group_keys + op.groups);
  score_experts(scores, row_of<float>(op.logits, row), experts, op.softmax);

  const auto merit = [&](Index id) { return op.bias ? scores[id] + op.bias[id] : scores[id]; };
  for (Index id = 0; id < experts; ++id) keys[id] = rank_of(merit(id), id);
  if (op.top_groups < op.groups) {
    for (Index group = 0; group < op.groups; ++group) {
      uint64_t* members = keys + group * size;
      take_best(members, size, 2);
      group_keys[group] = rank_of(merit(id_of(members[0])) + merit(id_of(members[1])), group);
    }
    take_best(group_keys, op.groups, op.top_groups);
    for (Index i = op.top_groups; i < op.groups; ++i) {
      std::memset(keys + id_of(group_keys[i]) * size, 0, size * sizeof *keys);  // below -inf
    }
  }
  take_best(keys, experts, top_k);

  float total = 0;
  for (Index i = 0; i < top_k; ++i) total += scores[id_of(keys[i])];
  const float divisor = op.normalize ? total + op.epsilon : 1;
  for (Index i = 0; i < top_k; ++i) {
    const int32_t id = id_of(keys[i]);
    row_of<float>(op.ids, row)[i] = float(id);
    row_of<float>(op.weights, row)[i] =
        scores[id] / divisor * op.scale * (op.scales ? op.scales[id] : 1);
  }
}

template <class T>
void clamped_gate(const ClampedGate& op, Index row, Workspace&) {
  const float *gates = row_of<float>(op.gate, row), *ups = row_of<float>(op.up, row);
  each_vector(op.out.columns, [&](Index i, Index count) {
    const Floats gate = smaller(op.limit, load(gates + i, count));
    const Floats up = larger(-op.limit, smaller(op.limit, load(ups + i, count)));
    store_at<T>(op.out, row, i, times_sigmoid(gate, gate * op.alpha) * (up + 1.0f), count);
  });
}

void combine(const Combine& op, Index row, Workspace&) {
  const Index width = op.out.columns, top_k = op.weights.columns;
  const float *parts = row_of<float>(op.parts, row), *weights = row_of<float>(op.weights, row);
  float* out = row_of<float>(op.out, row);
  each_vector(width, [&](Index i, Index count) {
    Floats sum = 0.0f;
    for (Index j = 0; j < top_k; ++j) {
      prefetch(parts + j * width + i, op.parts.stride);
      sum = fma(weights[j], load(parts + j * width + i, count), sum);
    }
    sum = sum * op.scale;
    store(out + i, op.accumulate ? load(out + i, count) + sum : sum, count);
  });
}

}  // namespace
}  // namespace samebit
