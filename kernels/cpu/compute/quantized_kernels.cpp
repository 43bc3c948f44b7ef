// Compiled once for each instruction set. SAMEBIT_KERNELS names the one symbol that it exports.
#include "quantized_matmul.h"

namespace samebit {
namespace {

template <class F>
constexpr WeightFormat format(const char* name) {
  return {name, F::kWeights, F::kBytes, sizeof(Operand<F>), write_matrix<F>, linear<F>, embed<F>};
}

constexpr WeightFormat kFormats[] = {
    format<Q4_0>("Q4_0"),        format<Q4_1>("Q4_1"),          format<Q5_0>("Q5_0"),
    format<Q5_1>("Q5_1"),        format<Q8_0>("Q8_0"),          format<Q2_K>("Q2_K"),
    format<Q3_K>("Q3_K"),        format<Q4_K>("Q4_K"),          format<Q5_K>("Q5_K"),
    format<Q6_K>("Q6_K"),        format<IQ4_NL>("IQ4_NL"),      format<IQ4_XS>("IQ4_XS"),
    format<MXFP4>("MXFP4"),      format<Int4<32>>("INT4_32"),   format<Int4<128>>("INT4_128"),
    format<Int8<32>>("INT8_32"), format<Int8<128>>("INT8_128"), format<Fp8>("FP8_32"),
    format<Float32>("F32_32"),   format<Nvfp4>("NVFP4_SCALED"), format<Iq1>("IQ1_2BIT"),
    format<Iq2>("IQ2_3BIT"),     format<Iq3S>("IQ3_S_4BIT"),    format<Iq3Xxs>("IQ3_XXS_4BIT"),
};

constexpr int kProbeChains = SAMEBIT_REGISTER_BYTES == 64 ? 24 : 12;

// The fastest exact multiply-add of bytes that this instruction set has, on registers alone.
void probe_multiply(const Probe& op, Index, Workspace& workspace) {
  const WordRegister codes = load_register<uint32_t>(op.data) & 0x0F0F0F0F;
  WordRegister x = load_register<uint32_t>(op.data + 64), sums[kProbeChains];
#pragma GCC unroll 24
  for (int i = 0; i < kProbeChains; ++i) sums[i] = x + i;
  for (Index step = 0; step < op.size; ++step) {
#pragma GCC unroll 24
    for (WordRegister& sum : sums) {
#ifdef SAMEBIT_DOT_PRODUCT
      sum = (WordRegister)add_products((IntRegister)sum, codes, x);
#else
      // The compiler must not see that the product is always the same.
      x = settled(x);
      sum = (WordRegister)((PairRegister)sum + multiply_pairs(codes, x));
#endif
    }
  }
#pragma GCC unroll 24
  for (const WordRegister& sum : sums) x += sum;
  store_register(workspace.scratch, x);
}

}  // namespace

QuantizedKernels SAMEBIT_KERNELS() {
  return {kFormats,
          sizeof kFormats / sizeof *kFormats,
          {probe_multiply, 2 * kProbeChains * SAMEBIT_REGISTER_BYTES}};
}

}  // namespace samebit
