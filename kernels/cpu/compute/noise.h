// Gumbel noise as a pure function of (seed, choice, position, token id).
//
// The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011). The seed encrypts
// (choice, position) into a key, and that key encrypts each token id into 64 random bits.
#pragma once

#include "elementary.h"

namespace samebit {
namespace {

template <class Word>
SAMEBIT_INLINE void threefry(Word& a, Word& b, uint32_t key_low, uint32_t key_high) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key_low, key_high, key_low ^ key_high ^ 0x1BD11BDA};
  a = a + keys[0];
  b = b + keys[1];
  SAMEBIT_UNROLL for (uint32_t group = 1; group <= 5; ++group) {
    SAMEBIT_UNROLL for (const int turn : kRotations[(group - 1) % 2]) {
      a = a + b;
      b = ((b << turn) | (b >> (32 - turn))) ^ a;
    }
    a = a + keys[group % 3];
    b = b + (keys[(group + 1) % 3] + group);
  }
}

class Noise {
 public:
  Noise(uint64_t seed, int32_t choice, int32_t position) : low_(choice), high_(position) {
    threefry(low_, high_, uint32_t(seed), uint32_t(seed >> 32));
  }

  // -log(-log(1 - u)). A rare token wins where u is near 0, which is where floats are dense: u has
  // 48 bits, so the noise reaches 34 where 24 bits would stop at 17.
  SAMEBIT_INLINE Floats of(const Ints& ids) const {
    Words a = view_as<uint32_t>(ids), b = 0u;
    threefry(a, b, low_, high_);
    const Floats coarse = convert<float>(view_as<int32_t>(a >> 8));
    const Floats fine = convert<float>(view_as<int32_t>(b >> 8)) + 0.5f;
    const Floats u = smaller(fma(fine, 0x1p-24f, coarse) * 0x1p-24f, 1 - 0x1p-24f);
    const Floats rest = 1.0f - u, lost = u - (1.0f - rest);  // what rounding took from `rest`
    return 0.0f - log(lost / rest - log(rest));
  }

 private:
  uint32_t low_, high_;
};

}  // namespace
}  // namespace samebit
