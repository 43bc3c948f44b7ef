// Compiled once for each instruction set. SAMEBIT_KERNELS names the one symbol that it exports.
#include "causal_conv.h"
#include "delta_rule.h"
#include "selective_scan.h"

namespace samebit {

RecurrentKernels SAMEBIT_KERNELS() { return {causal_conv, delta_rule, selective_scan}; }

}  // namespace samebit
