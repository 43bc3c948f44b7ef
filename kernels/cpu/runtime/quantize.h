#pragma once

#include <nanobind/nanobind.h>

namespace samebit {

void bind_quantize(nanobind::module_& module);

}  // namespace samebit
