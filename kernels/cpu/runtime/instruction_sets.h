// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "../compute/ops.h"

namespace samebit {

std::vector<std::string> available_isas();  // the fastest first
Kernels kernels_for(const std::string& isa, Type dtype);

}  // namespace samebit
