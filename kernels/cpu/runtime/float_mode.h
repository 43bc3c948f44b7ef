// Kernels round to nearest, flush denormals and trap nothing, whatever the host program chose.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "the CPU kernels need x86-64 or 64-bit Arm"
#endif

namespace samebit {

class FloatMode {
 public:
  FloatMode() : callers_(read()) { write(kOurs); }
  ~FloatMode() { write(callers_); }
  FloatMode(const FloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kOurs = 0x9FC0;  // MXCSR: FTZ, DAZ, every exception masked
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(mode); }
#else
  static constexpr std::uint64_t kOurs = 1 << 24;  // FPCR: FZ
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  const std::uint64_t callers_;
};

}  // namespace samebit
