// Gumbel noise as a pure function of (seed, choice, position, token id).
//
// The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011). The seed encrypts
// (choice, position) into a key, and that key encrypts each token id into 64 random bits.
#pragma once

#include "elementary.h"

namespace samebit {
namespace {

// Encrypts N pairs (a, b) side by side, because the rounds of one form a single long chain.
template <class Word, int N>
SAMEBIT_INLINE void threefry(Word (&a)[N], Word (&b)[N], uint32_t key_low, uint32_t key_high) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[] = {key_low, key_high, key_low ^ key_high ^ 0x1BD11BDA};
  SAMEBIT_UNROLL for (uint32_t group = 0; group <= 5; ++group) {
    SAMEBIT_UNROLL for (int i = 0; i < N; ++i) {
      a[i] = a[i] + keys[group % 3];
      b[i] = b[i] + (keys[(group + 1) % 3] + group);
    }
    if (group == 5) break;
    SAMEBIT_UNROLL for (const int turn : kRotations[group % 2]) {
      SAMEBIT_UNROLL for (int i = 0; i < N; ++i) {
        a[i] = a[i] + b[i];
        b[i] = ((b[i] << turn) | (b[i] >> (32 - turn))) ^ a[i];
      }
    }
  }
}

class Noise {
 public:
  static constexpr int kVectors = 4 / kParts;

  Noise(uint64_t seed, uint32_t choice, uint32_t position) : low_{choice}, high_{position} {
    threefry(low_, high_, uint32_t(seed), uint32_t(seed >> 32));
  }

  // A number in (0, 1) for each of the next kVectors * 16 ids. A rare token wins where it is near
  // 0, which is where floats are dense: with 48 bits the noise reaches 34, and with 24 only 17.
  SAMEBIT_INLINE void uniform(Floats (&u)[kVectors], const int32_t* ids) const {
    Words a[kVectors], b[kVectors];
    SAMEBIT_UNROLL for (int i = 0; i < kVectors; ++i) a[i] = load_bits<uint32_t>(ids + i * kLanes), b[i] = 0u;
    threefry(a, b, low_[0], high_[0]);
    SAMEBIT_UNROLL for (int i = 0; i < kVectors; ++i) {
      const Floats coarse = convert<float>(view_as<int32_t>(a[i] >> 8));
      const Floats fine = convert<float>(view_as<int32_t>(b[i] >> 8)) + 0.5f;
      u[i] = smaller(fma(fine, 0x1p-24f, coarse) * 0x1p-24f, 1 - 0x1p-24f);
    }
  }

  // -log(-log(1 - u))
  static SAMEBIT_INLINE Floats gumbel(const Floats& u) {
    const Floats rest = 1.0f - u, lost = u - (1.0f - rest);  // what rounding took from `rest`
    return 0.0f - log(lost / rest - log(rest));
  }

  // More than `gumbel(u)`, which is under -log(u), from the exponent alone.
  static SAMEBIT_INLINE Floats ceiling(const Floats& u) {
    return convert<float>(127 - (view_as<int32_t>(u) >> 23)) * 0.7f;
  }

 private:
  uint32_t low_[1], high_[1];
};

}  // namespace
}  // namespace samebit
