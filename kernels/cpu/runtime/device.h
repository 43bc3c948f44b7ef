// A device runs ops at once, or collects them into a program to run many times.
#pragma once

#include <unistd.h>

#include <functional>
#include <map>
#include <optional>

#include "../compute/recurrent_ops.h"
#include "buffers.h"
#include "exchange.h"
#include "thread_pool.h"

namespace samebit {

// An op checks its buffers once. Before each run, `plan` checks them against the rows of the
// moment and adds its phases, so no kernel runs unless the whole program is in bounds.
struct Op {
  Buffers buffers;
  std::function<void(Schedule&)> plan;
};

struct Program {
  std::vector<Op> ops;

  Program() = default;
  Program(Program&&) = default;
};

struct Matrix {
  Memory memory;
  Weights weights;
  Type dtype;
  Index format;  // among the quantized ones, or -1
  Memory column_order;
};

struct KvCache {
  Memory memory;
  Cache cache;
  Index kv_heads, head_dim, rope_dim;
  Type dtype;
  bool int8;
};

// Also stands for its own `Rows`.
class Batch {
 public:
  using Chunk = samebit::Chunk;

  Batch(Index max_sequences, nb::object positions);
  void set(nb::handle slots, nb::handle starts, nb::handle counts);
  Index rows() const { return places.size(); }

  const nb::object positions;
  std::vector<Chunk> chunks;
  std::vector<Place> places;  // kernels read these, which Python cannot write
  Index slot_limit = 0, position_limit = 0;

 private:
  const Index max_sequences_;
};

class Device {
 public:
  Device(const std::string& dtype, Index threads, const std::string& isa,
         const std::string& arithmetic);
  ~Device() { close(); }
  void close();

  // Runs the op, unless a program is being recorded.
  void submit(Buffers buffers, std::function<void(Schedule&)> plan);
  // For ops whose arguments hold this step's values.
  void run_now(const std::function<void(Schedule&)>& plan);

  void start_recording();
  Program finish_recording();
  void run(const Program& program);

  void start_profile() { profile_.emplace(); }
  std::map<std::string, double> finish_profile();

  const Type dtype;
  const Index threads;
  Cores cores{};  // of the GPU that this device emulates, if any
  Kernels kernels;
  const QuantizedKernels quantized;
  std::vector<WeightFormat> formats;  // the quantized ones, in this device's arithmetic
  const CacheKernels int8_cache;
  const RecurrentKernels recurrent;
  Arena weights;
  Scratch partials;
  Buffers shared_memory;
  std::optional<Exchange> exchange;  // with the other ranks, if they share memory

 private:
  void emulate(const std::string& family, const TensorCoreKernels& stand_ins);

  template <class Plan>
  void execute(Plan plan);

  std::unique_ptr<ThreadPool> pool_;
  const pid_t process_ = getpid();
  std::mutex running_;
  Schedule schedule_;
  std::optional<Program> recording_;
  std::optional<std::map<std::string, double>> profile_;
};

Norm read_norm(Buffers& buffers, nb::handle norm, Index width);

void bind_forward_ops(nb::class_<Device>& device);
void bind_attention_ops(nb::class_<Device>& device);
void bind_expert_ops(nb::class_<Device>& device);
void bind_recurrent_ops(nb::class_<Device>& device);
void bind_low_rank_ops(nb::module_& module, nb::class_<Device>& device);
void bind_output_ops(nb::class_<Device>& device);

}  // namespace samebit
