// SHA-256's block function (FIPS 180-4) on 16 messages at once, one in each lane of AVX-512.
#include "sha256.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include <cstdint>
#include <cstring>

#include "checks.h"

namespace samebit {
namespace {

#if defined(__x86_64__)
#define SAMEBIT_AVX512 __attribute__((target("avx512f,avx512bw")))

constexpr int kMessages = 16, kBlockBytes = 64;
constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

typedef uint32_t Words __attribute__((vector_size(4 * kMessages)));
using State = nanobind::ndarray<uint32_t, nanobind::shape<8, kMessages>, nanobind::c_contig>;
using Bytes = nanobind::ndarray<const uint8_t, nanobind::ndim<1>, nanobind::c_contig>;
using Messages = std::array<const uint8_t*, kMessages>;

SAMEBIT_AVX512 inline Words rotate(Words x, int bits) { return x >> bits | x << (32 - bits); }

// `words[i]` becomes big-endian word i of each message's block. Four perfect shuffles transpose.
SAMEBIT_AVX512 inline void load_block(Words* words, const Messages& messages, size_t offset) {
  const __m512i swap_bytes = _mm512_set4_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
  const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23}, high = low + 8;
  __m512i rows[16], next[16];
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    rows[i] = _mm512_shuffle_epi8(_mm512_loadu_si512(messages[i] + offset), swap_bytes);
  }
#pragma GCC unroll 4
  for (int shuffle = 0; shuffle < 4; ++shuffle) {
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      next[2 * i] = _mm512_permutex2var_epi32(rows[i], __m512i(low), rows[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], __m512i(high), rows[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) words[i] = Words(rows[i]);
}

SAMEBIT_AVX512 void compress(uint32_t* state, const Messages& messages, size_t size) {
  Words sums[8], w[16];
  std::memcpy(sums, state, sizeof sums);
  for (size_t offset = 0; offset < size; offset += kBlockBytes) {
    load_block(w, messages, offset);
    auto [a, b, c, d, e, f, g, h] = sums;
#pragma GCC unroll 64
    for (int t = 0; t < 64; ++t) {
      if (t >= 16) {
        const Words x = w[(t + 1) % 16], y = w[(t + 14) % 16];
        w[t % 16] += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[(t + 9) % 16] +
                     (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
      }
      const Words first = h + kRoundConstants[t] + w[t % 16] + (g ^ (e & (f ^ g))) +
                          (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25));
      const Words majority =
          Words(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(c), 0xe8));
      const Words second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
      h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    const Words added[8] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; ++i) sums[i] += added[i];
  }
  std::memcpy(state, sums, sizeof sums);
}

void sha256_blocks(State state, const std::array<Bytes, kMessages>& arrays, size_t size) {
  require(size % kBlockBytes == 0, "SHA-256 takes whole blocks of 64 bytes");
  Messages messages;
  for (int i = 0; i < kMessages; ++i) {
    require(arrays[i].size() >= size, "a message is shorter than the size to hash");
    messages[i] = arrays[i].data();
  }
  const nanobind::gil_scoped_release released;
  compress(state.data(), messages, size);
}
#endif

}  // namespace

void bind_sha256([[maybe_unused]] nanobind::module_& module) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    module.def("sha256_blocks", sha256_blocks, nanobind::arg().noconvert(), nanobind::arg(),
               nanobind::arg());
  }
#endif
}

}  // namespace samebit
