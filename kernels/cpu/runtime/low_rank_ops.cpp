// Checks and plans for adapters' updates.
#include "operands.h"

namespace samebit {
namespace {

struct LowRank {
  Memory memory;
  std::vector<LowRankSlot> slots;
  Index max_rank, out_features, in_features;
  Type dtype;
};

LowRank& read_low_rank(const Device& device, Buffers& buffers, nb::handle handle) {
  LowRank& updates = buffers.object<LowRank>(handle, "low_rank");
  require(updates.dtype == device.dtype, "low_rank has another dtype than this backend");
  return updates;
}

LowRank low_rank(Device& device, Index num_slots, Index max_rank, Index out_features,
                 Index in_features) {
  require_within(num_slots, 1, 1 << 12, "num_slots");
  require_within(max_rank, 1, 1 << 12, "max_rank");
  require_within(out_features, 0, kMaxSize, "out_features");
  require_within(in_features, 1, kMaxSize, "in_features");
  const Index slot_bytes = round_up(max_rank, kLanes) * bytes_of(device.dtype) *
                           (round_up(in_features, kDepth) + round_up(out_features, kPanel));
  LowRank updates{device.weights.allocate(num_slots * slot_bytes), {}, max_rank, out_features,
                  in_features, device.dtype};
  for (Index slot = 0; slot < num_slots; ++slot) {
    updates.slots.push_back({updates.memory.get() + slot * slot_bytes, 0, 0});
  }
  return updates;
}

void write_low_rank(Device& device, nb::handle handle, Index number, nb::handle a, nb::handle b,
                    float scale) {
  Buffers buffers;
  LowRank& updates = read_low_rank(device, buffers, handle);
  require_within(number, 0, Index(updates.slots.size()) - 1, "slot");
  LowRankSlot& slot = updates.slots[number];
  const WriteLowRank op{slot.data, buffers.view(a, "a", device.dtype, Access::read_bytes),
                        buffers.view(b, "b", device.dtype, Access::read_bytes)};
  require_within(op.a.rows, 0, updates.max_rank, "the rank");
  require_columns(op.a, "a", updates.in_features);
  require_columns(op.b, "b", op.a.rows);
  require(op.b.rows == updates.out_features, "b has ", op.b.rows, " rows but needs ",
          updates.out_features);
  device.run_now([&](Schedule& schedule) {
    slot.rank = op.a.rows, slot.scale = scale;
    schedule.add("write_low_rank", device.kernels.write_low_rank, op, slot.rank > 0, 0);
  });
}

void add_low_rank(Device& device, nb::handle out, nb::handle x, nb::handle handle, nb::handle slots,
                  nb::handle rows) {
  Buffers buffers;
  const LowRank& updates = read_low_rank(device, buffers, handle);
  Index size;
  AddLowRank op{buffers.view(out, "out", Type::float32, Access::write),
                buffers.view(x, "x", device.dtype),
                updates.slots.data(),
                buffers.list<const int32_t>(slots, "slots", 0, &size),
                Index(updates.slots.size()),
                0,
                device.cores};
  require_columns(op.out, "out", updates.out_features);
  require_columns(op.x, "x", updates.in_features);
  const Index scratch = kMaxTileRows * device.kernels.floats.operand_bytes *
                        (ceil_div(op.x.columns, kDepth) + ceil_div(updates.max_rank, kDepth));
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [=, &updates, &device](Schedule& schedule) mutable {
    op.rows = count(op.x.rows, "x");
    require_rows(size, "slots", op.rows);
    const auto is_filled = [](const LowRankSlot& slot) { return slot.rank > 0; };
    const auto last = std::find_if(updates.slots.rbegin(), updates.slots.rend(), is_filled);
    op.num_slots = updates.slots.rend() - last;  // so that threads divide the filled ones
    schedule.add("add_low_rank", device.kernels.add_low_rank, op,
                 ceil_div(op.rows, kLowRankBlockRows) * op.num_slots,
                 4 * (op.x.columns + op.out.columns), scratch);
  });
}

}  // namespace

void bind_low_rank_ops(nb::module_& module, nb::class_<Device>& device) {
  using namespace nb::literals;
  nb::class_<LowRank>(module, "LowRank");
  device.def("low_rank", low_rank)
      .def("write_low_rank", write_low_rank)
      .def("add_low_rank", add_low_rank, "out"_a, "x"_a, "low_rank"_a, "slots"_a, "rows"_a.none());
}

}  // namespace samebit
