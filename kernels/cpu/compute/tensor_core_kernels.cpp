// Compiled once for each instruction set. SAMEBIT_KERNELS names the one symbol that it exports.
#include "attention.h"
#include "tensor_core_matmul.h"
#include "tensor_core_softmax.h"

namespace samebit {
namespace {

template <class T>
TensorCoreKernels kernels_of() {
  return {
      .operand_bytes = kFragmentBytes,
      .linear = linear_on_cores<T, multiply_floats<T>>,
      .fp8_linear = linear_on_cores<T, multiply_fp8<T>>,
      .add_low_rank = add_low_rank_on_cores<T>,
      .attend = attend<T, TensorCoreTile<T>>,
      .merge_segments = merge_segments<T, TensorCoreTile<T>>,
  };
}

}  // namespace

TensorCoreKernels SAMEBIT_KERNELS(Type dtype) {
  return dtype == Type::bfloat16 ? kernels_of<BFloat16>() : kernels_of<Float16>();
}

}  // namespace samebit
