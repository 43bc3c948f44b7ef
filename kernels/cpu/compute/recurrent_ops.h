// What the runtime hands to the recurrent kernels. Like ops.h, it defines no function.
#pragma once

#include "ops.h"

namespace samebit {

constexpr Index kConvColumns = 128;  // in one item of a convolution
constexpr Index kStateColumns = 32;  // of a head's values, in one item of a HeadRecurrence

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

// The delta rule or the selective scan. Only the scan has `skips`.
struct HeadRecurrence {  // an item is kStateColumns of one value head of one chunk
  View out, qkv, gates;
  const float *log_rates, *step_biases, *skips;
  Index key_heads, value_heads, key_dim, value_dim;
  Recurrence recurrence;
};

// They work on float32 alone, whatever the model's dtype.
struct RecurrentKernels {
  Kernel<CausalConv> causal_conv;
  Kernel<HeadRecurrence> delta_rule, selective_scan;
};

RecurrentKernels portable_recurrent_kernels();
RecurrentKernels avx2_recurrent_kernels();
RecurrentKernels avx512_recurrent_kernels();

}  // namespace samebit
