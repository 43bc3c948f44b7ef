// Compiled once for each instruction set. SAMEBIT_KERNELS names the one symbol that it exports.
#include "int8_attention.h"

namespace samebit {
namespace {

template <class T>
constexpr CacheKernels kKernels{store_int8, attend_int8<T>, merge_segments<T, Int8Softmax>,
                                Int8Attender::scratch_bytes};

}  // namespace

// The dtype decides only how a result is rounded, and either can also write float32.
CacheKernels SAMEBIT_KERNELS(Type dtype) {
  return dtype == Type::bfloat16 ? kKernels<BFloat16> : kKernels<Float16>;
}

}  // namespace samebit
