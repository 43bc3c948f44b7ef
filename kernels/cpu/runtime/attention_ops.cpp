// Checks and plans for the KV cache and attention.
#include <nanobind/stl/vector.h>

#include <bit>
#include <cmath>

#include "device.h"

namespace samebit {
namespace {

constexpr Index kMaxHeads = 1024;

Heads read_heads(nb::handle settings) {
  const nb::object window = settings.attr("window"), cap = settings.attr("soft_cap");
  Heads heads{};
  heads.queries = nb::cast<Index>(settings.attr("num_heads"));
  heads.kv = nb::cast<Index>(settings.attr("num_kv_heads"));
  heads.dim = nb::cast<Index>(settings.attr("head_dim"));
  heads.rope_dim = nb::cast<Index>(settings.attr("rope_dim"));
  heads.window = std::min(window.is_none() ? 4 * kMaxSize : nb::cast<Index>(window), 4 * kMaxSize);
  heads.scale = nb::cast<float>(settings.attr("scale"));
  heads.soft_cap = cap.is_none() ? 0 : nb::cast<float>(cap);
  heads.int8 = nb::cast<bool>(settings.attr("int8"));
  require_within(heads.queries, 1, kMaxHeads, "num_heads");
  require(heads.kv > 0 && heads.queries % heads.kv == 0, "num_kv_heads must divide num_heads");
  require_within(heads.dim, 2, kMaxHeadDim, "head_dim");
  require(heads.dim % 2 == 0, "head_dim is ", heads.dim, " but must be even");
  require_within(heads.rope_dim, 0, kMaxHeadDim, "rope_dim");
  require(!heads.rope_dim || heads.kv == 1, "latent attention has one key-value head");
  require(!heads.rope_dim || !heads.int8, "latent attention has no 8-bit cache");
  require(heads.window > 0, "window must be positive");
  require(std::isfinite(heads.scale), "scale must be finite");
  require(cap.is_none() || (heads.soft_cap > 0 && std::isfinite(heads.soft_cap)),
          "soft_cap must be positive and finite");
  heads.padded_dim = round_up(heads.dim, kDepth);
  heads.key_dim = heads.padded_dim + round_up(heads.rope_dim, kDepth);
  return heads;
}

// Keys and values that a position has. A latent is both at once.
Index kv_vectors(const Heads& heads) { return heads.rope_dim ? 1 : 2 * heads.kv; }

Index columns_of(const Heads& heads, Index vectors) {
  return vectors * (heads.dim + heads.rope_dim);
}

// Of one key or value in the cache. In 8 bits it has a scale.
Index vector_bytes(const Device& device, const Heads& heads) {
  return heads.int8 ? heads.key_dim + sizeof(float) : heads.key_dim * bytes_of(device.dtype);
}

const CacheKernels& kernels_for(const Device& device, const Heads& heads) {
  return heads.int8 ? device.int8_cache : device.kernels.cache;
}

Index kv_block_bytes(const Device& device, Index layers, Index block_size, nb::handle settings) {
  const Heads heads = read_heads(settings);
  require_within(layers, 0, 1 << 16, "num_layers");
  require_within(block_size, 1, 1 << 24, "block_size");
  return layers * kv_vectors(heads) * block_size * vector_bytes(device, heads);
}

// All layers of a run lie together, so the memory in use grows with the highest block in use.
std::vector<KvCache> kv_caches(const Device& device, Index layers, Index blocks, Index block_size,
                               nb::handle settings) {
  const Index block_bytes = kv_block_bytes(device, layers, block_size, settings);
  const Heads heads = read_heads(settings);
  require_within(blocks, 0, std::min<Index>(INT32_MAX, (Index(1) << 56) / (block_bytes + 1)),
                 "num_blocks");
  const Index run = std::bit_floor(uint64_t(std::max<Index>(1, kSegment / block_size)));
  const Memory memory = allocate(round_up(blocks, run) * block_bytes, true);
  const Index slab_bytes = block_size * vector_bytes(device, heads);
  std::vector<KvCache> caches;
  for (Index layer = 0; layer < layers; ++layer) {
    char* data = memory.get() + (blocks ? layer * kv_vectors(heads) * run * slab_bytes : 0);
    const Cache cache{
        data, blocks, block_size, std::countr_zero(uint64_t(run)), run * block_bytes, slab_bytes};
    caches.push_back({memory, cache, heads.kv, heads.dim, heads.rope_dim, device.dtype, heads.int8});
  }
  return caches;
}

const Cache& read_cache(const Device& device, Buffers& buffers, nb::handle handle,
                        const Heads& heads) {
  const KvCache& cache = buffers.object<KvCache>(handle, "the cache");
  require(cache.dtype == device.dtype && cache.int8 == heads.int8 && cache.kv_heads == heads.kv &&
              cache.head_dim == heads.dim && cache.rope_dim == heads.rope_dim,
          "the cache was made for other heads or another dtype");
  return cache.cache;
}

void require_table_covers(const View& table, const Cache& cache, const Batch& batch) {
  require_within(batch.slot_limit - 1, -1, table.rows - 1, "a slot");
  require_within(batch.position_limit - 1, -1, table.columns * cache.block_size - 1, "a position");
}

Rotary read_rotary(Buffers& buffers, nb::handle rotary, Index head_dim, bool interleaved,
                   bool by_row) {
  const View angles = buffers.view(rotary, "rotary", Type::float32);
  require(angles.columns >= 2 && angles.columns <= head_dim && angles.columns % 2 == 0,
          "rotary has ", angles.columns, " columns but needs an even number from 2 to ", head_dim);
  return {angles, interleaved, by_row};
}

void require_angles(const Rotary& rotary, const Batch& batch) {
  require_rows(rotary.angles.rows, "rotary", rotary.by_row ? batch.rows() : batch.position_limit);
}

void rotate(Device& device, nb::handle out, nb::handle x, nb::handle rotary,
            nb::handle batch_handle, Index head_dim, bool interleaved, bool by_row) {
  require_within(head_dim, 2, kMaxHeadDim, "head_dim");
  Buffers buffers;
  Rotate op{buffers.view(out, "out", Types(device.dtype, Type::float32), Access::write),
            buffers.view(x, "x", Type::float32),
            read_rotary(buffers, rotary, head_dim, interleaved, by_row), head_dim, nullptr};
  require_columns(op.out, "out", op.x.columns);
  require(op.x.columns % head_dim == 0, "x has ", op.x.columns,
          " columns, which are not whole heads of ", head_dim);
  const Batch& batch = buffers.object<Batch>(batch_handle, "the batch");
  device.submit(std::move(buffers), [op, &batch, &device](Schedule& schedule) mutable {
    require_rows(op.out.rows, "out", batch.rows());
    require_rows(op.x.rows, "x", batch.rows());
    require_angles(op.rotary, batch);
    op.places = batch.places.data();
    schedule.add("rotate", device.kernels.rotate, op, batch.rows(), op.x.columns / 4);
  });
}

void store_kv(Device& device, nb::handle qkv, nb::handle cache, nb::handle block_table,
              nb::handle batch_handle, nb::handle heads, nb::handle rotary, bool interleaved,
              bool by_row, nb::handle q_norm, nb::handle k_norm, nb::handle v_norm,
              nb::handle key_shift) {
  Buffers buffers;
  StoreKv op{};
  op.heads = read_heads(heads);
  op.qkv = buffers.view(qkv, "qkv", Type::float32, Access::write);
  require_columns(op.qkv, "qkv", columns_of(op.heads, op.heads.queries + kv_vectors(op.heads)));
  const bool plain = rotary.is_none() && q_norm.is_none() && k_norm.is_none() && v_norm.is_none();
  require(plain || !op.heads.rope_dim, "a latent is stored as it is, with no norm or rotation");
  op.cache = read_cache(device, buffers, cache, op.heads);
  op.block_table = buffers.view(block_table, "block_table", Type::int32);
  if (!rotary.is_none()) op.rotary = read_rotary(buffers, rotary, op.heads.dim, interleaved, by_row);
  if (!q_norm.is_none()) op.q_norm = read_norm(buffers, q_norm, op.heads.dim);
  if (!k_norm.is_none()) op.k_norm = read_norm(buffers, k_norm, op.heads.dim);
  if (!v_norm.is_none()) op.v_norm = read_norm(buffers, v_norm, op.heads.dim);
  if (!key_shift.is_none()) {
    require(op.heads.int8, "only the 8-bit cache takes a key_shift");
    op.key_shift = buffers.list<const float>(key_shift, "key_shift", op.heads.kv * op.heads.dim);
  }
  const Batch& batch = buffers.object<Batch>(batch_handle, "the batch");
  device.submit(std::move(buffers), [op, &batch, &device](Schedule& schedule) mutable {
    require_rows(op.qkv.rows, "qkv", batch.rows());
    require_table_covers(op.block_table, op.cache, batch);
    if (op.rotary.angles.columns) require_angles(op.rotary, batch);
    op.places = batch.places.data();
    const Index columns = op.heads.rope_dim ? op.heads.key_dim : op.qkv.columns;
    schedule.add("store_kv", kernels_for(device, op.heads).store_kv, op, batch.rows(), columns / 2);
  });
}

// Cuts a batch into tasks. How it is cut changes the speed, and never the bits.
class AttentionPlan {
 public:
  AttentionPlan(const Attention& op, const Batch& batch, Device& device, Index ahead_rows = 0)
      : op_(op), batch_(batch), device_(device), ahead_rows_(ahead_rows) {}

  void operator()(Schedule& schedule) {
    require_rows(op_.out.rows, "out", batch_.rows());
    require_rows(op_.q.rows, "q", batch_.rows());
    if (op_.cache.data) require_table_covers(op_.block_table, op_.cache, batch_);
    if (op_.ahead) check_ahead();
    tasks_.clear(), merges_.clear();
    for (const Batch::Chunk& chunk : batch_.chunks) add_tasks(chunk);
    if (tasks_.empty()) return;
    Index total = 0;
    for (const AttentionTask& task : tasks_) total += cycles(task);
    if (schedule.threads > 1) split_long_tasks(total / (8 * schedule.threads));

    op_.tasks = tasks_.data(), op_.num_tasks = tasks_.size(), op_.merges = merges_.data();
    const CacheKernels& kernels = kernels_for(device_, op_.heads);
    schedule.add("attention", kernels.attend, op_, op_.num_tasks, total / op_.num_tasks,
                 kernels.attention_scratch(op_.heads));
    if (merges_.empty()) return;
    const AttentionTask& merge = merges_.front();
    schedule.add("attention", kernels.merge_segments, op_, merges_.size(),
                 merge.count * segments(merge) * op_.heads.padded_dim / 4);
  }

 private:
  static Index segments(const AttentionTask& task) { return task.end_segment - task.first_segment; }

  Index cycles(const AttentionTask& task) const {
    const Index positions =
        std::min<Index>(segments(task) * kSegment, task.chunk_start + task.chunk_length);
    return std::max(task.count, 12) * positions * op_.heads.padded_dim / 24;
  }

  void check_ahead() const {
    require_rows(ahead_rows_, "ahead", batch_.rows());
    for (const Batch::Chunk& chunk : batch_.chunks) {
      Index least = 0;
      for (Index r = 0; r < chunk.count; ++r) {
        const Index ahead = op_.ahead[chunk.first_row + r];
        require_within(ahead, least, chunk.count - 1 - r, "a row's sight ahead");
        least = std::max<Index>(ahead - 1, 0);
      }
    }
  }

  // A head's last queries come first. They cost the most, and threads take from each other's ends.
  void add_tasks(const Batch::Chunk& chunk) {
    const bool causal = op_.cache.data;
    const Index group = op_.heads.queries / op_.heads.kv, queries = chunk.count * group;
    require(queries <= INT32_MAX, "a chunk has too many rows");
    const int32_t start = causal ? chunk.start : 0;
    for (int32_t head = 0; head < op_.heads.kv; ++head) {
      for (Index first = (queries - 1) / kMaxTaskQueries * kMaxTaskQueries; first >= 0;
           first -= kMaxTaskQueries) {
        const Index count = std::min(kMaxTaskQueries, queries - first);
        const Index lowest = start + first / group, highest = start + (first + count - 1) / group;
        const Index begin = std::max<Index>(0, lowest - op_.heads.window + 1);
        const Index ahead = op_.ahead ? op_.ahead[chunk.first_row + highest - start] : 0;
        const Index end =
            causal ? highest + ahead + 1 : std::min<Index>(chunk.count, highest + op_.heads.window);
        tasks_.push_back({chunk.slot, head, chunk.first_row, start, chunk.count, int32_t(first),
                          int32_t(count), int32_t(begin / kSegment),
                          int32_t(ceil_div(end, kSegment)), -1});
      }
    }
  }

  // A few queries over a long context would leave threads idle, so they share its segments.
  void split_long_tasks(Index fair_cycles) {
    constexpr Index kPartialBytes = 16 << 20;
    const Index state_bytes = (op_.heads.padded_dim + kLanes) * sizeof(float);
    Index used = 0;
    whole_.swap(tasks_);
    tasks_.clear();
    for (AttentionTask task : whole_) {
      const Index states = segments(task) * task.count;
      if (segments(task) == 1 || cycles(task) <= fair_cycles ||
          (used + states) * state_bytes > kPartialBytes) {
        tasks_.push_back(task);
        continue;
      }
      task.partial = used;
      merges_.push_back(task);
      const int32_t end = task.end_segment;
      for (; task.first_segment < end; ++task.first_segment, task.partial += task.count) {
        task.end_segment = task.first_segment + 1;
        tasks_.push_back(task);
      }
      used += states;
    }
    // Always the same size, so that it cannot move under the ops that were planned before.
    if (used) op_.partials = reinterpret_cast<float*>(device_.partials.reserve(kPartialBytes));
  }

  Attention op_;
  const Batch& batch_;
  Device& device_;
  Index ahead_rows_;
  std::vector<AttentionTask> tasks_, merges_, whole_;
};

Attention read_attention(const Device& device, Buffers& buffers, nb::handle out, nb::handle heads) {
  Attention op{};
  op.cores = device.cores;
  op.heads = read_heads(heads);
  op.out = buffers.view(out, "out", Types(device.dtype, Type::float32), Access::write);
  require_columns(op.out, "out", op.heads.queries * op.heads.dim);
  return op;
}

void attention(Device& device, nb::handle out, nb::handle q, nb::handle cache,
               nb::handle block_table, nb::handle batch, nb::handle heads, nb::handle sinks,
               nb::handle ahead) {
  Buffers buffers;
  Attention op = read_attention(device, buffers, out, heads);
  op.q = buffers.view(q, "q", Type::float32);
  const Index columns = columns_of(op.heads, op.heads.queries);
  require(op.q.columns >= columns, "q has ", op.q.columns, " columns but needs ", columns);
  if (!sinks.is_none()) op.sinks = buffers.list<const float>(sinks, "sinks", op.heads.queries);
  op.cache = read_cache(device, buffers, cache, op.heads);
  op.block_table = buffers.view(block_table, "block_table", Type::int32);
  Index ahead_rows = 0;
  if (!ahead.is_none()) op.ahead = buffers.list<const int32_t>(ahead, "ahead", 0, &ahead_rows);
  const AttentionPlan plan(op, buffers.object<Batch>(batch, "the batch"), device, ahead_rows);
  device.submit(std::move(buffers), plan);
}

void encoder_attention(Device& device, nb::handle out, nb::handle qkv, nb::handle batch,
                       nb::handle heads, nb::handle position_bias) {
  Buffers buffers;
  Attention op = read_attention(device, buffers, out, heads);
  require(!op.heads.rope_dim, "an encoder's attention cannot be latent");
  require(!op.heads.int8, "an encoder has no 8-bit cache");
  op.q = buffers.view(qkv, "qkv", device.dtype);
  require_columns(op.q, "qkv", (op.heads.queries + 2 * op.heads.kv) * op.heads.dim);
  if (!position_bias.is_none()) {
    op.position_bias = buffers.view(position_bias, "position_bias", Type::float32);
    require_rows(op.position_bias.rows, "position_bias", op.heads.queries);
    require(op.position_bias.columns % 2 == 1, "position_bias has ", op.position_bias.columns,
            " columns but needs an odd number");
  }
  const AttentionPlan plan(op, buffers.object<Batch>(batch, "the batch"), device);
  device.submit(std::move(buffers), plan);
}

}  // namespace

void bind_attention_ops(nb::class_<Device>& device) {
  using namespace nb::literals;
  device.def("kv_block_bytes", kv_block_bytes)
      .def("kv_caches", kv_caches)
      .def("rotate", rotate)
      .def("store_kv", store_kv, "qkv"_a, "cache"_a, "block_table"_a, "batch"_a, "heads"_a,
           "rotary"_a.none(), "interleaved"_a, "by_row"_a, "q_norm"_a.none(), "k_norm"_a.none(),
           "v_norm"_a.none(), "key_shift"_a.none())
      .def("attention", attention, "out"_a, "q"_a, "cache"_a, "block_table"_a, "batch"_a,
           "heads"_a, "sinks"_a.none(), "ahead"_a.none())
      .def("encoder_attention", encoder_attention, "out"_a, "qkv"_a, "batch"_a, "heads"_a,
           "position_bias"_a.none());
}

}  // namespace samebit
