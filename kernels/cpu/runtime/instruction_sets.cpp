#include "instruction_sets.h"

#include <algorithm>
#include <functional>

#include "checks.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace samebit {
namespace {

#if defined(__aarch64__)
bool has_dot_product() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;  // every Arm Mac
#else
  return false;
#endif
}
#endif

#define INTEGER_KERNELS(set) IntegerKernels{set##_quantized_kernels, set##_int8_cache_kernels}

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
  const WidthKernels bits128{portable_recurrent_kernels, portable_tensor_core_kernels};
#if defined(__x86_64__)
  const WidthKernels bits256{avx2_recurrent_kernels, avx2_tensor_core_kernels};
  const WidthKernels bits512{avx512_recurrent_kernels, avx512_tensor_core_kernels};
  // The builtin also asks whether the operating system saves the registers. Older compilers do not
  // know F16C or AVX-VNNI by name.
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && ecx & bit_F16C;
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool avx_vnni = avx2 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
  const auto widest = avx512_vnni ? INTEGER_KERNELS(avx512_vnni) : INTEGER_KERNELS(avx512);
  if (avx512 && __builtin_cpu_supports("avx512bf16")) {
    sets.push_back({"avx512_bf16", avx512_bf16_kernels, widest, bits512});
  }
  if (avx512_vnni) {
    // Intel's bfloat16 instruction multiplies at half the rate of its FMA.
    sets.insert(__builtin_cpu_is("intel") ? sets.begin() : sets.end(),
                {"avx512_vnni", avx512_kernels, widest, bits512});
  }
  if (avx512) {
    sets.push_back({"avx512", avx512_kernels, INTEGER_KERNELS(avx512), bits512});
  }
  if (avx_vnni) {
    sets.push_back({"avx_vnni", avx2_kernels, INTEGER_KERNELS(avx_vnni), bits256});
  }
  if (avx2) sets.push_back({"avx2", avx2_kernels, INTEGER_KERNELS(avx2), bits256});
#else
  if (has_dot_product()) {
    sets.push_back({"dotprod", portable_kernels, INTEGER_KERNELS(dotprod), bits128});
  }
#endif
  sets.push_back({"portable", portable_kernels, INTEGER_KERNELS(portable), bits128});
  return sets;
}

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

InstructionSet instruction_set(const std::string& isa) {
  std::string names;
  for (const InstructionSet& set : supported()) {
    if (isa == set.name) return set;
    names.append(names.empty() ? "" : ", ").append(set.name);
  }
  refuse("the instruction set '", isa, "' is not available on this CPU; use one of ", names);
}

void sort_descending(uint64_t* keys, Index count) { std::sort(keys, keys + count, std::greater()); }

void move_largest_first(uint64_t* keys, Index count, Index wanted) {
  std::nth_element(keys, keys + wanted - 1, keys + count, std::greater());
}

}  // namespace samebit
