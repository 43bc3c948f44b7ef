// What the runtime hands to the kernels: each op's checked arguments, as plain data.
//
// This header is compiled for every instruction set, so it defines no function. The linker keeps
// one copy of an inline function, and that copy could hold instructions that this CPU lacks.
#pragma once

#include <cstdint>

namespace samebit {

using Index = std::int64_t;
using std::int16_t;
using std::int32_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

// Changing one of these three changes the bits.
constexpr Index kLanes = 16;     // partial sums in a reduction
constexpr Index kDepth = 32;     // dot products are padded with zeros to a multiple of this
constexpr Index kSegment = 256;  // positions that share one softmax

constexpr Index kPanel = 32;  // columns in a packed panel of weights
constexpr Index kGroup = 16;  // positions in a packed group of keys or values
constexpr Index kMaxHeadDim = 512;
constexpr Index kMaxTileRows = 12;
constexpr Index kMaxBlockRows = 192;   // rows that share one pass over the weights
constexpr Index kLowRankBlockRows = 48;  // rows among which an item looks for its adapter's
constexpr Index kMaxTaskQueries = 96;  // queries that share one pass over the keys and values

enum class Type { bfloat16, float16, float32, int32, uint8 };
enum class Activation { identity, silu, gelu, gelu_tanh, relu, tanh, sigmoid };
enum class RowActivation { softmax, sigmoid, normalize };
enum class PoolMode { first, last, mean, max, mean_sqrt_len, weighted_mean };

// Indices that an earlier op may have written can only be checked where they are used.
enum class Fault { none, block_number, row_index, part_id, state_number };

// One thread's own memory. `tag` names what a kernel left in `scratch`; each phase starts at -1.
struct Workspace {
  char* scratch;
  Index tag;
  Fault fault;
};

// What sets one family of GPUs apart, as in kernels/reference/tensor_cores.py.
struct Cores {
  int32_t products, kept_bits, least_exponent;
};

struct View {
  char* data;
  Index stride;  // bytes from row to row
  Index rows, columns;
  Type type;
};

// [panel][depth][kPanel], with bfloat16 in pairs along the depth, or panels as in block_formats.h.
// A gated panel is 16 gate columns, then their 16 partners.
struct Weights {
  char* data;
  Index columns, depth, padded_depth, panels;
  bool gated;
  const int32_t* column_order;  // the element of `x` that each of the depth meets, or null
  bool rounds_to_float16;       // a float32 `x`, wherever that is finite
};

struct Norm {
  const float* weight;  // null for no norm
  const float* bias;
  float eps;
  bool centred;
};

struct Heads {
  Index queries, kv, dim, padded_dim, window;
  Index rope_dim;  // 0 unless the attention is latent
  Index key_dim;   // `padded_dim`, and then `rope_dim`, padded likewise
  float scale, soft_cap;
  bool int8;  // whether the cache is the 8-bit one
};

// One layer's share of the pool: [run][head][keys, values][block in run][slab]. Neighbouring
// blocks form a run, so that a sequence is read in long streams. Where `block_size` is a multiple
// of kGroup a slab holds packed groups, and otherwise plain rows. A latent cache has no values.
struct Cache {
  char* data;
  Index blocks, block_size, run_shift, run_bytes, slab_bytes;
};

struct Place {
  int32_t slot, position;
};

struct WriteMatrix {
  Weights weights;
  View values;
  Index first_row;
};

struct Linear;

// A matmul's epilogue, for sums[row][kPanel].
using Finish = void (*)(const Linear&, const float* sums, Index panel, Index first_row, Index rows);

struct Linear {  // an item is one panel for one block of rows
  View out, x;
  Weights weights;
  const float* bias;
  Activation activation;
  float scale;
  bool accumulate;
  Index rows, row_blocks;
  Finish finish;
  Cores cores;
};

// One adapter's two matrices, packed by its own rank: A as [rank / kLanes][padded_depth][kLanes],
// then B as [panel][rank][kPanel], with bfloat16 in pairs as in `Weights`.
struct LowRankSlot {
  char* data;
  Index rank;  // 0: empty
  float scale;
};

struct WriteLowRank {  // one item
  char* data;
  View a, b;
};

struct AddLowRank {  // an item is one slot for one block of rows
  View out, x;
  const LowRankSlot* slots;
  const int32_t* slot_of_row;
  Index num_slots, rows;
  Cores cores;
};

struct Pointwise {
  View out, x;
  View times, plus;  // no columns where absent; a factor may serve several columns
  const float* bias;
  Activation activation;
};

struct Lookup {
  int32_t* out;
  View table;
  const Place* places;
};

struct Embed {
  View out;
  Weights table;
  const int32_t* ids;
  Index first_id;
  bool accumulate;
};

struct TakePart {
  View out, parts;
  const int32_t* ids;
  Index ids_per_part;
};

struct CopyRows {
  View out, x;
  const int32_t* index;
};

struct NormRows {
  View out, x;
  Norm norm;
  Index width;  // of a group
  bool accumulate;
};

struct Rotary {
  View angles;  // no columns for no rotation
  bool interleaved;
  bool by_row;  // and not by position
};

struct Rotate {
  View out, x;
  Rotary rotary;
  Index head_dim;
  const Place* places;
};

struct StoreKv {
  View qkv, block_table;
  Rotary rotary;
  Cache cache;
  Heads heads;
  Norm q_norm, k_norm, v_norm;
  const float* key_shift;  // or null
  const Place* places;
};

// Queries [first, first + count) of one KV head in one chunk, numbered row * group size + head.
// A task that covers only some segments leaves them in `partials`, from that index on.
struct AttentionTask {
  int32_t slot, kv_head, chunk_row, chunk_start, chunk_length;
  int32_t first, count, first_segment, end_segment;
  int32_t partial;  // -1 where the task covers all its segments
};

struct Attention {
  View out, q, block_table;
  View position_bias;  // no columns for none
  const float* sinks;  // or null
  const int32_t* ahead;  // for each row, the later positions that it sees; or null
  Cache cache;  // no data for an encoder, whose keys and values follow the queries in `q`
  Heads heads;
  const AttentionTask* tasks;
  const AttentionTask* merges;
  Index num_tasks;
  float* partials;  // [segment][query][padded_dim + kLanes]
  Cores cores;
};

struct Route {
  View ids, weights, logits;
  const float *bias, *scales;
  Index groups, top_groups;
  float scale, epsilon;
  bool softmax, normalize;
};

struct ClampedGate {
  View out, gate, up;
  float alpha, limit;
};

struct Combine {
  View out, parts, weights;
  float scale;
  bool accumulate;
};

struct Penalize {
  View logits, tokens;
  const int32_t *rows, *slots, *prompt_lengths, *lengths;
  const float *repetition, *frequency, *presence;
};

struct AddBias {
  View logits;
  const int32_t *rows, *ids;
  const float* biases;
  Index count;
};

struct Mask {
  View logits, allowed;
  const int32_t* rows;
};

struct Sample {
  int32_t* out;
  View logits;
  const int32_t *rows, *top_ks, *choices, *positions;
  const float *temperatures, *top_ps, *min_ps;
  const uint64_t* seeds;
  const bool* write_back;
};

struct Logprobs {
  View ids, values, ranks, logits;
  const int32_t *rows, *num_top;
  const bool* normalize;
  Index num_given;
};

struct Pool {  // an item is kLanes columns of every segment
  View out, x;
  PoolMode mode;
  const int32_t *targets, *first_rows, *counts, *starts, *lengths;
  Index segments;
};

struct ActivateRows {
  View x;
  RowActivation activation;
};

struct Probe {
  const char* data;
  Index size;  // bytes to read, or steps to multiply, in each item
};

// A kernel does one item of an op: one row, unless the op says otherwise.
template <class Op>
using Kernel = void (*)(const Op&, Index item, Workspace&);

// The kernels for one format of weights, which is a float type or a quantized format.
struct WeightFormat {
  const char* name;
  Index block_weights, block_bytes;
  Index operand_bytes;  // of kDepth packed activations
  Kernel<WriteMatrix> write_matrix;
  Kernel<Linear> linear;
  Kernel<Embed> embed;
};

struct MultiplyProbe {
  Kernel<Probe> kernel;
  Index operations;  // in one step
};

// The kernels for one kind of KV cache.
struct CacheKernels {
  Kernel<StoreKv> store_kv;
  Kernel<Attention> attend, merge_segments;
  Index (*attention_scratch)(const Heads&);
};

// The kernels of one instruction set for one model dtype.
struct Kernels {
  WeightFormat floats;
  Finish finish;
  Kernel<Lookup> lookup;
  Kernel<TakePart> take_part;
  Kernel<CopyRows> copy_rows;
  Kernel<NormRows> norm;
  Kernel<Pointwise> pointwise;
  Kernel<WriteLowRank> write_low_rank;
  Kernel<AddLowRank> add_low_rank;
  Kernel<Rotate> rotate;
  CacheKernels cache;
  Kernel<Route> route;
  Kernel<ClampedGate> clamped_gate;
  Kernel<Combine> combine;
  Kernel<Penalize> penalize;
  Kernel<AddBias> add_bias;
  Kernel<Mask> mask;
  Kernel<Sample> sample;
  Kernel<Logprobs> logprobs;
  Index (*sampling_scratch)(Index vocab);
  Kernel<Pool> pool;
  Kernel<ActivateRows> activate_rows;
  Kernel<Probe> probe_memory;
  MultiplyProbe probe_multiply;
};

Kernels portable_kernels(Type);
Kernels avx2_kernels(Type);
Kernels avx512_kernels(Type);
Kernels avx512_bf16_kernels(Type);

// The kernels of one instruction set for quantized weights. All sets list the formats in one order.
struct QuantizedKernels {
  const WeightFormat* formats;
  Index num_formats;
  MultiplyProbe probe_multiply;
};

QuantizedKernels portable_quantized_kernels();
QuantizedKernels dotprod_quantized_kernels();
QuantizedKernels avx2_quantized_kernels();
QuantizedKernels avx_vnni_quantized_kernels();
QuantizedKernels avx512_quantized_kernels();
QuantizedKernels avx512_vnni_quantized_kernels();

CacheKernels portable_int8_cache_kernels(Type);
CacheKernels dotprod_int8_cache_kernels(Type);
CacheKernels avx2_int8_cache_kernels(Type);
CacheKernels avx_vnni_int8_cache_kernels(Type);
CacheKernels avx512_int8_cache_kernels(Type);
CacheKernels avx512_vnni_int8_cache_kernels(Type);

// The kernels that stand in for their namesakes where a CPU emulates a GPU, in a 16-bit dtype. They
// alone read an op's `cores`.
struct TensorCoreKernels {
  Index operand_bytes;
  Kernel<Linear> linear, fp8_linear;
  Kernel<AddLowRank> add_low_rank;
  Kernel<Attention> attend, merge_segments;
};

TensorCoreKernels portable_tensor_core_kernels(Type);
TensorCoreKernels avx2_tensor_core_kernels(Type);
TensorCoreKernels avx512_tensor_core_kernels(Type);

// The standard algorithms, compiled once for the baseline CPU.
void sort_descending(uint64_t* keys, Index count);
void move_largest_first(uint64_t* keys, Index count, Index wanted);  // the least of them is last

}  // namespace samebit
