// One segment's softmax for one tile of queries, in a GPU's arithmetic.
//
// Order: kernels/reference/gpu_attention.py is the definition. Scores are scaled, biased and capped
// as in softmax_tile.h. The softmax is then a running one, over 32 positions at a time, whose
// weights are summed as integers. Both products are the steps of tensor_cores.h.
//
// Rounding: queries and weights round to the model dtype before they enter a product.
#pragma once

#include "softmax_tile.h"
#include "tensor_cores.h"

namespace samebit {
namespace {

template <class T>
class TensorCoreTile : public SoftmaxTile<T> {
 public:
  static constexpr bool kKeepsNegativeZero = false;

  explicit TensorCoreTile(const Attention& op) : SoftmaxTile<T>(op), cores_(op.cores) {}

  // As SoftmaxTile::run.
  void run(float* states, const float* queries, const Span* spans, const BiasRow* biases,
           Index rows) {
    const Index size = this->dim + kLanes;
    const Span any{spans[0].begin, spans[rows - 1].end};
    std::memset(states, 0, rows * size * sizeof(float));
    if (any.empty()) return;
    score(queries, rows, this->whole_panels(any));
    for (Index r = 0; r < rows; ++r) {
      if (biases) this->add_biases(r, rows, spans[r], biases[r]);
      this->prepare_scores(r, rows, spans[r]);
      states[r * size + this->dim + kLargestScore] = kNoScore;
    }
    for (Index at = any.begin & -kPanel; at < any.end; at += kPanel) {
      RowFragment weights[2][kTileRows];
      for (Index r = 0; r < rows; ++r) {
        const uint32_t seen[] = {lanes_of(spans[r], at), lanes_of(spans[r], at + kLanes)};
        Floats halves[2];
        soften(halves, states + r * size, this->scores + at * rows + r * kPanel, seen);
        for (int v = 0; v < 2; ++v) {
          weights[v][r].template set<T>(rounded_to<T>(halves[v]), seen[v]);
        }
      }
      for (int v = 0; v < 2; ++v) {
        if (lanes_of(any, at + v * kLanes)) weigh(states, weights[v], rows, at + v * kLanes);
      }
    }
  }

 private:
  static constexpr float kNoScore = -3.0e38f;  // finite, so that the difference of two is 0

  // Which of the 16 positions from `at` lie in the span.
  static uint32_t lanes_of(Span span, Index at) {
    return first_lanes(span.end - at) & ~first_lanes(span.begin - at);
  }

  void score(const float* queries, Index rows, Span panels) {
    float* const first = this->scores + panels.begin * rows;
    const Index count = (panels.end - panels.begin) * rows;
    std::memset(first, 0, count * sizeof(float));
    for (Index d = 0; d < this->key_dim; d += kLanes) {
      RowFragment x[kTileRows];
      for (Index r = 0; r < rows; ++r) {
        x[r].template set<T>(rounded_to<T>(load(queries + operand_index(d, rows) + r * kDepth)));
      }
      for (Index at = panels.begin; at < panels.end; at += kPanel) {
        const T* const* groups = this->keys + at / kGroup;
        fragment_.read(groups[0] + d * kGroup, groups[1] + d * kGroup, kGroup);
        multiply_fragments(cores_, this->scores + at * rows, kPanel, x, rows, fragment_);
      }
    }
    for (Index i = 0; i < count; i += kLanes) store(first + i, load(first + i) * this->factor);
  }

  // Turns 32 of a row's scores into weights, and brings its state to their largest score.
  void soften(Floats (&weights)[2], float* state, const float* scores,
              const uint32_t (&seen)[2]) const {
    float* const summary = state + this->dim;
    for (int v = 0; v < 2; ++v) {
      weights[v] = keep_lanes(seen[v], load(scores + v * kLanes), -kInfinity);
    }
    const Floats earlier = summary[kLargestScore];
    const Floats largest = largest_lane(larger(weights[0], larger(weights[1], earlier)));
    const Floats decay = exp2(earlier - largest);
    uint32_t units = 0;
    for (Floats& some : weights) {
      some = exp2<true>(some - largest);
      // Adding 1 rounds a weight to a whole number of 2^-23, which the low bits then hold.
      const Words whole = view_as<uint32_t>(some + 1.0f) - bits_as<uint32_t>(1.0f);
      for (Index lane = 0; lane < kLanes; ++lane) units += whole[lane];
    }
    summary[kLargestScore] = largest[0];
    summary[kTotalWeight] = fma(summary[kTotalWeight], decay, float(units) * 0x1p-23f)[0];
    for (Index d = 0; d < this->dim; d += kLanes) store(state + d, load(state + d) * decay);
  }

  // states += weights . the group of values that starts at position `at`
  void weigh(float* states, const RowFragment* weights, Index rows, Index at) {
    for (Index column = 0; column < this->dim; column += kPanel) {
      fragment_.read(this->values_at(at, column), this->values_at(at, column + kLanes), kPanel);
      multiply_fragments(cores_, states + column, this->dim + kLanes, weights, rows, fragment_);
    }
  }

  const Cores cores_;
  PanelFragment fragment_;
};

}  // namespace
}  // namespace samebit
