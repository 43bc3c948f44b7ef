// Loops that find the machine's limits, for benchmarks to compare the kernels with.
#pragma once

#include "tile.h"

namespace samebit {
namespace {

void probe_memory(const Probe& op, Index item, Workspace& workspace) {
  const char* data = op.data + item * op.size;
  Words seen = 0u;
  for (Index at = 0; at < op.size; at += sizeof seen) {
    should_interleave_pages(1) ? prefetch_interleaved(data, at + 4096) : prefetch(data, at + 4096);
    seen = seen | load_bits<uint32_t>(data + at);
  }
  store_bits(workspace.scratch, seen);
}

constexpr int kProbeChains = kParts == 1 ? 24 : 12;  // as many as a matmul tile has

template <class T>
constexpr Index kProbeFlops = 2 * kProbeChains * kRegisterLanes * (kIsBFloat16<Operand<T>> ? 2 : 1);

// The multiply instruction of tile.h on registers alone. The factors are what the matmuls see,
// numbers with busy bits, because zeros would let the clock run faster.
template <class T>
void probe_multiply(const Probe& op, Index, Workspace& workspace) {
  const FloatRegister a = load_register<float>(op.data), b = load_register<float>(op.data + 64);
  FloatRegister sums[kProbeChains];
#pragma GCC unroll 24
  for (int i = 0; i < kProbeChains; ++i) sums[i] = a * float(i);
  for (Index step = 0; step < op.size; ++step) {
#pragma GCC unroll 24
    for (FloatRegister& sum : sums) {
#ifdef SAMEBIT_BF16
      if constexpr (kIsBFloat16<T>) {
        sum = _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
        continue;
      }
#endif
      sum = fma(a, b, sum);
    }
  }
  FloatRegister total = a;
#pragma GCC unroll 24
  for (const FloatRegister& sum : sums) total += sum;
  std::memcpy(workspace.scratch, &total, sizeof total);
}

}  // namespace
}  // namespace samebit
