#include "device.h"

#include <algorithm>
#include <utility>

#include "instruction_sets.h"

namespace samebit {

Batch::Batch(Index max_sequences, nb::object positions)
    : positions(std::move(positions)), max_sequences_(max_sequences) {}

void Batch::set(nb::handle slot_array, nb::handle start_array, nb::handle count_array) {
  Buffers buffers;
  Index size, max_rows, total = 0;
  int32_t* shown = buffers.list<int32_t>(positions, "positions", 0, &max_rows);
  const auto* slots = buffers.list<const int32_t>(slot_array, "slots", 0, &size);
  const auto* starts = buffers.list<const int32_t>(start_array, "starts", size);
  const auto* counts = buffers.list<const int32_t>(count_array, "counts", size);
  require_within(size, 0, max_sequences_, "the number of chunks");
  require_each_within(slots, size, 0, kMaxSize, "a slot");
  require_each_within(starts, size, 0, kMaxSize, "a chunk's start");
  require_each_within(counts, size, 1, kMaxSize, "a chunk's count");
  for (Index i = 0; i < size; ++i) total += counts[i];
  require_within(total, 0, std::min(max_rows, kMaxSize), "the number of rows");

  chunks.clear(), places.clear();
  slot_limit = position_limit = 0;
  for (Index i = 0; i < size; ++i) {
    const Chunk chunk = chunks.emplace_back(Chunk{slots[i], starts[i], counts[i], int32_t(rows())});
    for (int32_t r = 0; r < chunk.count; ++r) places.push_back({chunk.slot, chunk.start + r});
    slot_limit = std::max<Index>(slot_limit, chunk.slot + 1);
    position_limit = std::max<Index>(position_limit, chunk.start + chunk.count);
  }
  for (Index row = 0; row < rows(); ++row) shown[row] = places[row].position;
}

Device::Device(const std::string& dtype_name, Index num_threads, const std::string& isa,
               const std::string& arithmetic)
    : dtype(parse<Type>(dtype_name, {"bfloat16", "float16", "float32"}, "dtype")),
      threads(num_threads),
      kernels(instruction_set(isa).kernels(dtype)),
      quantized(instruction_set(isa).by_products.quantized()),
      formats(quantized.formats, quantized.formats + quantized.num_formats),
      int8_cache(instruction_set(isa).by_products.int8_cache(dtype)),
      recurrent(instruction_set(isa).by_width.recurrent()) {
  require_within(threads, 1, 4096, "num_threads");
  if (arithmetic != "cpu") emulate(arithmetic, instruction_set(isa).by_width.tensor_cores(dtype));
  pool_ = std::make_unique<ThreadPool>(threads);
  schedule_.threads = threads;
}

void Device::emulate(const std::string& family, const TensorCoreKernels& stand_ins) {
  constexpr Cores kFamilies[] = {{16, 25, -133}, {8, 24, -132}};
  cores = kFamilies[parse<int>(family, {"hopper", "ampere"}, "family of GPUs")];
  require(dtype != Type::float32, "tensor cores take no float32");
  WeightFormat& fp8 = *std::ranges::find(formats, std::string_view("FP8_32"), &WeightFormat::name);
  kernels.floats.linear = stand_ins.linear, fp8.linear = stand_ins.fp8_linear;
  kernels.floats.operand_bytes = fp8.operand_bytes = stand_ins.operand_bytes;
  kernels.add_low_rank = stand_ins.add_low_rank;
  kernels.cache.attend = stand_ins.attend, kernels.cache.merge_segments = stand_ins.merge_segments;
}

void Device::close() {
  if (getpid() != process_) {
    static_cast<void>(pool_.release());  // a forked child has none of the threads to join
    return;
  }
  const std::lock_guard lock(running_);
  pool_.reset();
  weights = {}, partials = {};
}

template <class Plan>
void Device::execute(Plan plan) {
  require(getpid() == process_, "a CPU backend cannot be used after a fork");
  std::unique_lock lock(running_, std::try_to_lock);
  require(lock.owns_lock(), "a CPU backend cannot be used by two threads at once");
  require(pool_ != nullptr, "this CPU backend is closed");
  require(!recording_, "this op takes values that change with each step, so it cannot be recorded");
  std::vector<Phase>& phases = schedule_.phases;
  phases.clear();
  plan(schedule_);
  for (Index i = Index(phases.size()) - 2; i >= 0; --i) {
    if (phases[i].weights) continue;
    phases[i].weights = phases[i + 1].weights, phases[i].weight_bytes = phases[i + 1].weight_bytes;
  }

  Fault fault;
  const bool timed = profile_.has_value();
  {
    const nb::gil_scoped_release released;
    const auto held = std::move(lock);  // let go before taking the GIL, which `close` may hold
    fault = pool_->run(schedule_, timed);
  }
  for (Index i = 0; profile_ && i < Index(phases.size()); ++i) {
    (*profile_)[phases[i].name] += phases[i].seconds;
  }
  require(!exchange || !exchange->is_aborted(), "another rank has failed");
  require(fault != Fault::block_number, "the block table names a block outside the KV cache");
  require(fault != Fault::row_index, "index names a row outside x");
  require(fault != Fault::part_id, "an id belongs to none of the parts");
  require(fault != Fault::state_number, "routes names a state outside states");
}

void Device::submit(Buffers buffers, std::function<void(Schedule&)> plan) {
  if (!recording_) return run_now(plan);
  recording_->ops.push_back({std::move(buffers), std::move(plan)});
}

void Device::run_now(const std::function<void(Schedule&)>& plan) { execute(std::cref(plan)); }

void Device::run(const Program& program) {
  execute([&](Schedule& schedule) {
    for (const Op& op : program.ops) op.plan(schedule);
  });
}

void Device::start_recording() {
  require(!recording_, "a program is already being recorded");
  recording_.emplace();
}

Program Device::finish_recording() {
  require(recording_.has_value(), "no program is being recorded");
  Program program = std::move(*recording_);
  recording_.reset();
  return program;
}

std::map<std::string, double> Device::finish_profile() {
  return std::exchange(profile_, std::nullopt).value_or(std::map<std::string, double>());
}

}  // namespace samebit
