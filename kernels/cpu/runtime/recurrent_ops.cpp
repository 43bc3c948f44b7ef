// Checks and plans for the ops that carry a state from position to position.
#include <nanobind/stl/string_view.h>

#include "operands.h"

namespace samebit {
namespace {

constexpr Index kMaxTaps = 64, kMaxHeads = 1024;

Recurrence read_recurrence(Buffers& buffers, nb::handle states, nb::handle routes, Index size) {
  const Recurrence recurrence{buffers.view(states, "states", Type::float32, Access::write),
                              buffers.view(routes, "routes", Type::int32), nullptr};
  require_columns(recurrence.states, "states", size);
  require_columns(recurrence.routes, "routes", 2);
  return recurrence;
}

// Returns the rows of an average chunk.
Index plan_chunks(Recurrence& recurrence, const View& out, const Batch& batch) {
  require_rows(out.rows, "out", batch.rows());
  require_rows(recurrence.routes.rows, "routes", batch.rows());
  recurrence.chunks = batch.chunks.data();
  return batch.rows() / std::max<Index>(batch.chunks.size(), 1);
}

void causal_conv(Device& device, nb::handle out, nb::handle x, nb::handle taps, nb::handle states,
                 nb::handle routes, nb::handle batch_handle, nb::handle bias,
                 std::string_view activation) {
  Buffers buffers;
  CausalConv op{};
  op.out = buffers.view(out, "out", Type::float32, Access::write);
  op.x = buffers.view(x, "x", Type::float32);
  op.taps = buffers.view(taps, "taps", Type::float32);
  const Index width = op.x.columns;
  require_columns(op.out, "out", width);
  require_columns(op.taps, "taps", width);
  require_within(op.taps.rows, 1, kMaxTaps, "the number of taps");
  if (!bias.is_none()) op.bias = buffers.list<const float>(bias, "bias", width);
  op.activation = parse_activation(activation);
  op.recurrence = read_recurrence(buffers, states, routes, (op.taps.rows - 1) * width);
  const Batch& batch = buffers.object<Batch>(batch_handle, "the batch");
  device.submit(std::move(buffers), [op, &batch, &device](Schedule& schedule) mutable {
    require_rows(op.x.rows, "x", batch.rows());
    const Index rows = plan_chunks(op.recurrence, op.out, batch);
    schedule.add("causal_conv", device.recurrent.causal_conv, op,
                 batch.chunks.size() * ceil_div(op.x.columns, kConvColumns),
                 (rows + op.taps.rows) * kConvColumns, op.taps.rows * kConvColumns * sizeof(float));
  });
}

// The selective scan, or without `skips` the delta rule.
void head_recurrence(Device& device, nb::handle out, nb::handle qkv, nb::handle gates,
                     nb::handle log_rates, nb::handle step_biases, nb::handle skips,
                     nb::handle states, nb::handle routes, nb::handle batch_handle,
                     nb::handle heads) {
  const auto size = [&](const char* name, Index most) {
    const Index value = nb::cast<Index>(heads.attr(name));
    require_within(value, 1, most, name);
    return value;
  };
  HeadRecurrence op{};
  op.key_heads = size("num_key_heads", kMaxHeads), op.key_dim = size("key_dim", kMaxHeadDim);
  op.value_heads = size("num_value_heads", kMaxHeads), op.value_dim = size("value_dim", kMaxHeadDim);
  require(op.value_heads % op.key_heads == 0, "num_key_heads must divide num_value_heads");
  const Index width = op.value_heads * op.value_dim;
  Buffers buffers;
  op.out = buffers.view(out, "out", Type::float32, Access::write);
  op.qkv = buffers.view(qkv, "qkv", Type::float32);
  op.gates = buffers.view(gates, "gates", Type::float32);
  require_columns(op.out, "out", width);
  require_columns(op.qkv, "qkv", 2 * op.key_heads * op.key_dim + width);
  if (!skips.is_none()) op.skips = buffers.list<const float>(skips, "skips", op.value_heads);
  require_columns(op.gates, "gates", (op.skips ? 1 : 2) * op.value_heads);
  op.log_rates = buffers.list<const float>(log_rates, "log_rates", op.value_heads);
  op.step_biases = buffers.list<const float>(step_biases, "step_biases", op.value_heads);
  op.recurrence = read_recurrence(buffers, states, routes, op.key_dim * width);
  const Batch& batch = buffers.object<Batch>(batch_handle, "the batch");
  device.submit(std::move(buffers), [op, &batch, &device](Schedule& schedule) mutable {
    require_rows(op.qkv.rows, "qkv", batch.rows());
    require_rows(op.gates.rows, "gates", batch.rows());
    const Index rows = plan_chunks(op.recurrence, op.out, batch);
    const Index tiles = op.value_heads * ceil_div(op.value_dim, kStateColumns);
    const auto kernel = op.skips ? device.recurrent.selective_scan : device.recurrent.delta_rule;
    schedule.add(op.skips ? "selective_scan" : "delta_rule", kernel, op, batch.chunks.size() * tiles,
                 4 * (rows + 4) * op.key_dim, op.key_dim * kStateColumns * sizeof(float));
  });
}

}  // namespace

void bind_recurrent_ops(nb::class_<Device>& device) {
  using namespace nb::literals;
  device
      .def("causal_conv", causal_conv, "out"_a, "x"_a, "taps"_a, "states"_a, "routes"_a, "batch"_a,
           "bias"_a.none(), "activation"_a)
      .def("head_recurrence", head_recurrence, "out"_a, "qkv"_a, "gates"_a, "log_rates"_a,
           "step_biases"_a, "skips"_a.none(), "states"_a, "routes"_a, "batch"_a, "heads"_a);
}

}  // namespace samebit
