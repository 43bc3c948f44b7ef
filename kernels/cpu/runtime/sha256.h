#pragma once

#include <nanobind/nanobind.h>

namespace samebit {

// Adds `sha256_blocks` to the module, if this CPU can run it.
void bind_sha256(nanobind::module_& module);

}  // namespace samebit
