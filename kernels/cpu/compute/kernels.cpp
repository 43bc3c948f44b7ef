// Compiled once for each instruction set. SAMEBIT_KERNELS names the one symbol that it exports.
#include "attention.h"
#include "experts.h"
#include "low_rank.h"
#include "matmul.h"
#include "pointwise.h"
#include "pooling.h"
#include "probes.h"
#include "sampling.h"

namespace samebit {
namespace {

template <class T>
Kernels kernels_of() {
  return {
      .floats = {"float", 1, sizeof(T), kDepth * sizeof(Operand<T>), write_matrix<T>, linear<T>,
                 embed<T>},
      .finish = finish<T>,
      .lookup = lookup,
      .take_part = take_part,
      .copy_rows = copy_rows<T>,
      .norm = norm<T>,
      .pointwise = pointwise<T>,
      .write_low_rank = write_low_rank<T>,
      .add_low_rank = add_low_rank<T>,
      .rotate = rotate<T>,
      .cache = {store_kv<T>, attend<T>, merge_segments<T>, Attender<T>::scratch_bytes},
      .route = route,
      .clamped_gate = clamped_gate<T>,
      .combine = combine,
      .penalize = penalize,
      .add_bias = add_bias,
      .mask = mask,
      .sample = sample,
      .logprobs = logprobs,
      .sampling_scratch = sampling_scratch,
      .pool = pool,
      .activate_rows = activate_rows,
      .probe_memory = probe_memory,
      .probe_multiply = {probe_multiply<T>, kProbeFlops<T>},
  };
}

}  // namespace

Kernels SAMEBIT_KERNELS(Type dtype) {
  if (dtype == Type::bfloat16) return kernels_of<BFloat16>();
#ifdef SAMEBIT_BF16
  return avx512_kernels(dtype);
#else
  return dtype == Type::float16 ? kernels_of<Float16>() : kernels_of<float>();
#endif
}

}  // namespace samebit
