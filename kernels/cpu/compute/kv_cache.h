// The KV cache: its layout, and the op that norms, rotates and stores a row's heads.
//
// A group holds 16 positions, packed as the right operand of tile.h. For keys the depth is the
// head dimension, and the columns are positions. Values are [dimension / 32][position][32].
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
SAMEBIT_INLINE void pack_position(T* keys, T* values, Index lane, const T* key, const T* value,
                                  Index padded_dim) {
  keys += lane * kStep<T>;
  values += packed_index<T>(lane, 0, kPanel);
  for (Index strip = 0; strip < padded_dim; strip += kPanel) {
#pragma GCC unroll 32
    for (Index d = 0; d < kPanel; d += kStep<T>) {
      std::memcpy(keys + (strip + d) * kGroup, key + strip + d, kStep<T> * sizeof(T));
    }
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
void store_kv(const StoreKv& op, Index row, Workspace& workspace) {
  const Heads heads = op.heads;
  const Place place = op.places[row];
  float* qkv = row_of<float>(op.qkv, row);
  const Rotation rotation(op.rotary, place.position);
  for (Index head = 0; head < heads.queries + heads.kv; ++head) {
    float* x = qkv + head * heads.dim;
    const Norm& norm = head < heads.queries ? op.q_norm : op.k_norm;
    if (norm.weight) normalize(x, x, heads.dim, norm);
    rotation.turn(x, x);
  }

  const Index block =
      row_of<int32_t>(op.block_table, place.slot)[place.position / op.cache.block_size];
  const Index offset = place.position % op.cache.block_size;
  for (Index head = 0; head < heads.kv; ++head) {
    T* keys = slab_of<T>(op.cache, block, head, workspace);
    if (!keys) return;
    float* k = qkv + (heads.queries + head) * heads.dim;
    float* v = k + heads.kv * heads.dim;
    if (op.v_norm.weight) normalize(v, v, heads.dim, op.v_norm);
    T key[kMaxHeadDim], value[kMaxHeadDim];
    for (Index d = 0; d < heads.padded_dim; d += kLanes) {
      store(key + d, load(k + d, heads.dim - d));
      store(value + d, load(v + d, heads.dim - d));
    }
    const Index lane = op.cache.block_size % kGroup == 0 ? offset % kGroup : 0;
    keys += (offset - lane) * heads.padded_dim;
    T* values = keys + values_offset<T>(op.cache);
    if (op.cache.block_size % kGroup == 0) {
      pack_position(keys, values, lane, key, value, heads.padded_dim);
    } else {
      std::memcpy(keys, key, heads.padded_dim * sizeof(T));
      std::memcpy(values, value, heads.padded_dim * sizeof(T));
    }
  }
}

}  // namespace
}  // namespace samebit
