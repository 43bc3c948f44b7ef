// The KV cache: its layout, and the op that norms, rotates and stores a row's heads.
//
// A group holds 16 positions, packed as the right operand of tile.h. For keys the depth is the
// head dimension, and the columns are positions. Values are [dimension / 32][position][32].
// A latent cache holds keys alone: the latent and then the rotary key, each padded by itself.
//
// Rounding: that of rows.h and rotary.h. Keys and values then round once, to the model dtype.
#pragma once

#include "rotary.h"
#include "rows.h"
#include "tile.h"

namespace samebit {
namespace {

// `key` and `value` hold `padded_dim` elements, zeros past the head's own.
template <class T>
SAMEBIT_INLINE void pack_key(T* keys, Index lane, const T* key, Index padded_dim) {
  keys += lane * kStep<T>;
  for (Index strip = 0; strip < padded_dim; strip += kPanel) {
#pragma GCC unroll 32
    for (Index d = 0; d < kPanel; d += kStep<T>) {
      std::memcpy(keys + (strip + d) * kGroup, key + strip + d, kStep<T> * sizeof(T));
    }
  }
}

template <class T>
SAMEBIT_INLINE void pack_value(T* values, Index lane, const T* value, Index padded_dim) {
  values += packed_index<T>(lane, 0, kPanel);
  for (Index strip = 0; strip < padded_dim; strip += kPanel) {
    T* to = values + strip * kGroup;
#pragma GCC unroll 32
    for (Index d = 0; d < kPanel; ++d) to[d * kStep<T>] = value[strip + d];
  }
}

// Elements from a key in the cache to its value.
template <class T>
SAMEBIT_INLINE Index values_offset(const Cache& cache) {
  return (cache.slab_bytes << cache.run_shift) / sizeof(T);
}

// The keys of one head in one block. A bad number is reported, and gives null.
template <class T>
SAMEBIT_INLINE T* slab_of(const Cache& cache, Index block, Index head, Workspace& workspace) {
  if (block < 0 || block >= cache.blocks) {
    workspace.fault = Fault::block_number;
    return nullptr;
  }
  const Index run = block >> cache.run_shift, within = block - (run << cache.run_shift);
  const Index slab = (2 * head << cache.run_shift) + within;
  return reinterpret_cast<T*>(cache.data + run * cache.run_bytes + slab * cache.slab_bytes);
}

template <class T>
SAMEBIT_INLINE void round_and_pad(T* to, const float* from, Index dim, Index padded_dim) {
  for (Index d = 0; d < padded_dim; d += kLanes) store(to + d, load(from + min(d, dim), dim - d));
}

// A latent cache takes no `value`.
template <class T>
SAMEBIT_INLINE void store_head(const StoreKv& op, Index row, Index head, const T* key,
                               const T* value, Workspace& workspace) {
  const auto [slot, position] = op.places[row];
  const Index block_size = op.cache.block_size, dim = op.heads.key_dim;
  const Index block = row_of<int32_t>(op.block_table, slot)[position / block_size];
  T* keys = slab_of<T>(op.cache, block, head, workspace);
  if (!keys) return;
  const Index offset = position % block_size, to_values = values_offset<T>(op.cache);
  if (block_size % kGroup == 0) {
    const Index lane = offset % kGroup;
    keys += (offset - lane) * dim;
    pack_key(keys, lane, key, dim);
    if (value) pack_value(keys + to_values, lane, value, dim);
  } else {
    std::memcpy(keys + offset * dim, key, dim * sizeof(T));
    if (value) std::memcpy(keys + offset * dim + to_values, value, dim * sizeof(T));
  }
}

template <class T>
void store_latent(const StoreKv& op, Index row, Workspace& workspace) {
  const Heads heads = op.heads;
  const float* latent = row_of<float>(op.qkv, row) + heads.queries * (heads.dim + heads.rope_dim);
  T key[2 * kMaxHeadDim];
  round_and_pad(key, latent, heads.dim, heads.padded_dim);
  round_and_pad(key + heads.padded_dim, latent + heads.dim, heads.rope_dim,
                heads.key_dim - heads.padded_dim);
  store_head<T>(op, row, 0, key, nullptr, workspace);
}

// Changes a row of `qkv` in place.
[[maybe_unused]] void norm_and_rotate(const StoreKv& op, Index row) {
  const Heads heads = op.heads;
  float* qkv = row_of<float>(op.qkv, row);
  const Rotation rotation(op.rotary, row, op.places[row].position);
  for (Index head = 0; head < heads.queries + heads.kv; ++head) {
    float* x = qkv + head * heads.dim;
    const Norm& norm = head < heads.queries ? op.q_norm : op.k_norm;
    if (norm.weight) normalize(x, x, heads.dim, norm);
    rotation.turn(x, x);
  }
  for (Index head = 0; op.v_norm.weight && head < heads.kv; ++head) {
    float* v = qkv + (heads.queries + heads.kv + head) * heads.dim;
    normalize(v, v, heads.dim, op.v_norm);
  }
}

template <class T>
void store_kv(const StoreKv& op, Index row, Workspace& workspace) {
  if (op.heads.rope_dim) return store_latent<T>(op, row, workspace);
  norm_and_rotate(op, row);
  const Heads heads = op.heads;
  for (Index head = 0; head < heads.kv; ++head) {
    const float* k = row_of<float>(op.qkv, row) + (heads.queries + head) * heads.dim;
    const float* v = k + heads.kv * heads.dim;
    T key[kMaxHeadDim], value[kMaxHeadDim];
    round_and_pad(key, k, heads.dim, heads.padded_dim);
    round_and_pad(value, v, heads.dim, heads.padded_dim);
    store_head(op, row, head, key, value, workspace);
  }
}

}  // namespace
}  // namespace samebit
