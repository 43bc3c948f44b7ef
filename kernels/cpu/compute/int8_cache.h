// The 8-bit cache: its codes, its layout, and the op that stores a row's heads.
//
// Rounding: kernels/reference/int8_attention.py is the definition.
//
// A group holds the codes of 16 positions, then their 16 scales. A 32-bit lane multiplies
// kLaneCodes codes at once, so that many neighbours along a dot product lie together:
//   keys:   [dimension / kLaneCodes][position][kLaneCodes]
//   values: [dimension / 32][position / kLaneCodes][32][kLaneCodes]
// With an odd block size, each position's codes and scale form a plain row.
#pragma once

#include "byte_products.h"
#include "kv_cache.h"

namespace samebit {
namespace {

using Code = std::int8_t;

#ifdef SAMEBIT_DOT_PRODUCT
constexpr Index kLaneCodes = 4;
// One side of VNNI's products is unsigned, so there the keys' codes are raised by this much.
constexpr int32_t kKeysRaised = SAMEBIT_REGISTER_BYTES > 16 ? 128 : 0;
#else
constexpr Index kLaneCodes = 2;
constexpr int32_t kKeysRaised = 0;
#endif

SAMEBIT_INLINE Index hadamard_size(const Heads& heads) { return heads.dim & -heads.dim; }

// The levels of a Hadamard rotation, from `Stride` up, that stay within a register.
template <int Stride = 1>
SAMEBIT_INLINE FloatRegister mix_lanes(FloatRegister x, Index size) {
  if constexpr (Stride < kRegisterLanes) {
    if (Stride >= size) return x;
    FloatRegister partners;
    WordRegister signs;
    SAMEBIT_UNROLL for (int i = 0; i < kRegisterLanes; ++i) {
      partners[i] = x[i ^ Stride], signs[i] = i & Stride ? 0x80000000 : 0;
    }
    x = mix_lanes<2 * Stride>(partners + (FloatRegister)((WordRegister)x ^ signs), size);
  }
  return x;
}

// Rotates each `size` elements of one head. The padding stays zero.
void hadamard(float* to, const float* from, const Heads heads, Index size) {
  for (Index d = 0; d < heads.padded_dim; d += kLanes) {
    Floats x = load(from + min(d, heads.dim), heads.dim - d);
    SAMEBIT_UNROLL for (auto& part : x.part) part = mix_lanes(part, size);
    store(to + d, x);
  }
  for (Index stride = kRegisterLanes; stride < size; stride *= 2) {
    for (Index d = 0; d < heads.dim; d = (d + stride + kRegisterLanes) & ~stride) {
      const FloatRegister a = load_register<float>(to + d);
      const FloatRegister b = load_register<float>(to + d + stride);
      store_register(to + d, a + b), store_register(to + d + stride, a - b);
    }
  }
}

// Rotates one head in blocks of `size`, and calls `write(d, codes)` for each vector of its codes,
// which run from -most to most. Returns their scale, which is NaN if an element is not finite.
template <class Write>
SAMEBIT_INLINE float quantize(const float* head, const Heads& heads, Index size, float most,
                              Write write) {
  constexpr float kWhole = 0x1.8p23f;
  const Index dim = heads.padded_dim;
  float x[kMaxHeadDim];
  hadamard(x, head, heads, size);
  Floats sizes = 0.0f;
  for (Index d = 0; d < dim; d += kLanes) {
    sizes = larger(sizes, smaller(abs(load(x + d)), kInfinity));  // NaN too
  }
  const float largest = largest_lane(sizes), inverse = most / largest;
  const float scale = largest < kInfinity ? largest / most : __builtin_nanf("");
  for (Index d = 0; d < dim; d += kLanes) {
    write(d, scale > 0 ? convert<int32_t>(load(x + d) * inverse + kWhole - kWhole) : 0);
  }
  return scale;
}

// A plain row is `dim` codes and then their scale.
constexpr Index kScaleBytes = sizeof(float);

// Puts one position's plain rows into its groups.
SAMEBIT_INLINE void pack_rows(Code* keys, Code* values, Index lane, const Code* key,
                              const Code* value, Index dim) {
  std::memcpy(keys + kGroup * dim + lane * kScaleBytes, key + dim, kScaleBytes);
  std::memcpy(values + kGroup * dim + lane * kScaleBytes, value + dim, kScaleBytes);
  keys += lane * kLaneCodes;
  values += (lane & -kLaneCodes) * kPanel + lane % kLaneCodes;
  for (Index strip = 0; strip < dim; strip += kPanel) {
    SAMEBIT_UNROLL for (Index d = 0; d < kPanel; d += kLaneCodes) {
      std::memcpy(keys + (strip + d) * kGroup, key + strip + d, kLaneCodes);
    }
    SAMEBIT_UNROLL for (Index d = 0; d < kPanel; ++d) {
      values[strip * kGroup + d * kLaneCodes] = value[strip + d];
    }
  }
}

void store_int8(const StoreKv& op, Index row, Workspace& workspace) {
  norm_and_rotate(op, row);
  const Heads heads = op.heads;
  const Index dim = heads.padded_dim, row_bytes = dim + kScaleBytes;
  const auto [slot, position] = op.places[row];
  const Index block_size = op.cache.block_size, offset = position % block_size;
  const Index block = row_of<int32_t>(op.block_table, slot)[position / block_size];
  for (Index head = 0; head < heads.kv; ++head) {
    Code* const keys = slab_of<Code>(op.cache, block, head, workspace);
    if (!keys) return;
    Code* const values = keys + values_offset<Code>(op.cache);
    float* const k = row_of<float>(op.qkv, row) + (heads.queries + head) * heads.dim;
    if (op.key_shift) {
      const float* const shift = op.key_shift + head * heads.dim;
      each_vector(heads.dim, [&](Index d, Index count) {
        store(k + d, load(k + d, count) + load(shift + d, count), count);
      });
    }

    Code key[kMaxHeadDim + kScaleBytes], value[kMaxHeadDim + kScaleBytes];
    float key_scale = quantize(k, heads, hadamard_size(heads), 127, [&](Index d, Ints codes) {
      store_bytes(key + d, kKeysRaised ? codes ^ -128 : codes);  // the byte of code + 128
    });
    float value_scale = quantize(k + heads.kv * heads.dim, heads, 1, 127,
                                 [&](Index d, Ints codes) { store_bytes(value + d, codes); });
    // Rows that cannot see this position multiply the value's scale by 0, so its NaN moves.
    if (value_scale != value_scale) key_scale = value_scale, value_scale = 0;
    std::memcpy(key + dim, &key_scale, kScaleBytes);
    std::memcpy(value + dim, &value_scale, kScaleBytes);

    if (block_size % kGroup == 0) {
      const Index group = (offset & -kGroup) * row_bytes;
      pack_rows(keys + group, values + group, offset % kGroup, key, value, dim);
    } else {
      std::memcpy(keys + offset * row_bytes, key, row_bytes);
      std::memcpy(values + offset * row_bytes, value, row_bytes);
    }
  }
}

}  // namespace
}  // namespace samebit
