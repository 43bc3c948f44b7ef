// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "../compute/ops.h"
#include "../compute/recurrent_ops.h"

namespace samebit {

struct InstructionSet {
  const char* name;
  Kernels (*kernels)(Type);
  QuantizedKernels (*quantized_kernels)();
  RecurrentKernels (*recurrent_kernels)();
};

std::vector<std::string> available_isas();  // the fastest first
InstructionSet instruction_set(const std::string& name);

}  // namespace samebit
