// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "../compute/ops.h"
#include "../compute/recurrent_ops.h"

namespace samebit {

// The kernels that use nothing of an instruction set but the width of its registers.
struct WidthKernels {
  RecurrentKernels (*recurrent)();
  TensorCoreKernels (*tensor_cores)(Type);
};

// The kernels that multiply bytes, with a dot product instruction where the set has one.
struct IntegerKernels {
  QuantizedKernels (*quantized)();
  CacheKernels (*int8_cache)(Type);
};

struct InstructionSet {
  const char* name;
  Kernels (*kernels)(Type);
  IntegerKernels by_products;
  WidthKernels by_width;
};

std::vector<std::string> available_isas();  // the fastest first
InstructionSet instruction_set(const std::string& name);

}  // namespace samebit
