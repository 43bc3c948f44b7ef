// What the runtime hands to the recurrent kernels. Like ops.h, it defines no function.
#pragma once

#include "ops.h"

namespace samebit {

constexpr Index kConvColumns = 128;  // in one item of a convolution
constexpr Index kDeltaColumns = 32;  // of a head's values, in one item of the delta rule

struct Chunk {
  int32_t slot, start, count, first_row;
};

// Where each chunk's state comes from, and where it goes.
struct Recurrence {
  View states, routes;
  const Chunk* chunks;
};

struct CausalConv {  // an item is kConvColumns of one chunk
  View out, x, taps;
  const float* bias;
  Activation activation;
  Recurrence recurrence;
};

struct DeltaRule {  // an item is kDeltaColumns of one value head of one chunk
  View out, qkv, gates;
  const float *log_rates, *step_biases;
  Index key_heads, value_heads, key_dim, value_dim;
  Recurrence recurrence;
};

// They work on float32 alone, whatever the model's dtype.
struct RecurrentKernels {
  Kernel<CausalConv> causal_conv;
  Kernel<DeltaRule> delta_rule;
};

RecurrentKernels portable_recurrent_kernels();
RecurrentKernels avx2_recurrent_kernels();
RecurrentKernels avx512_recurrent_kernels();

}  // namespace samebit
