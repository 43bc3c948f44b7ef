// Checks and plans for sampling and pooling. Their arguments change with each step, so they run at
// once, and every index can be checked beforehand.
#include <nanobind/stl/string_view.h>

#include <cmath>

#include "device.h"

namespace samebit {
namespace {

// Reads lists with one entry for each row of an op. The first list sets how many there are.
class Entries {
 public:
  explicit Entries(Buffers& buffers) : buffers_(buffers) {}

  template <class T>
  const T* list(nb::handle array, const char* name) {
    Index length;
    const T* values = buffers_.list<const T>(array, name, 0, &length);
    if (count < 0) count = length;
    require(length == count, name, " has ", length, " entries but needs ", count);
    return values;
  }

  const int32_t* within(nb::handle array, const char* name, Index low, Index high) {
    const int32_t* values = list<int32_t>(array, name);
    for (Index i = 0; i < count; ++i) {
      require(low <= values[i] && values[i] <= high, name, " holds ", values[i],
              " but must be from ", low, " to ", high);
    }
    return values;
  }

  const float* finite(nb::handle array, const char* name, float low, float high) {
    const float* values = list<float>(array, name);
    for (Index i = 0; i < count; ++i) {
      require(low <= values[i] && values[i] <= high, name, " holds a value out of range");
    }
    return values;
  }

  Index count = -1;

 private:
  Buffers& buffers_;
};

View read_logits(Buffers& buffers, nb::handle logits, Access access) {
  const View view = buffers.view(logits, "logits", Type::float32, access);
  require(view.columns > 0, "logits has no columns");
  return view;
}

void scatter(Device& device, nb::handle table, nb::handle slot_array, nb::handle column_array,
             nb::handle value_array) {
  Buffers buffers;
  Entries entries(buffers);
  const View out = buffers.view(table, "table", Type::int32, Access::write);
  const int32_t* slots = entries.within(slot_array, "slots", 0, out.rows - 1);
  const int32_t* columns = entries.within(column_array, "columns", 0, out.columns - 1);
  const View values = buffers.view(value_array, "values", Type::int32);
  require_columns(values, "values", 1);
  require_rows(values.rows, "values", entries.count);
  device.run_now([&](Schedule&) {
    for (Index i = 0; i < entries.count; ++i) {
      const int32_t value = *reinterpret_cast<int32_t*>(values.data + i * values.stride);
      reinterpret_cast<int32_t*>(out.data + slots[i] * out.stride)[columns[i]] = value;
    }
  });
}

void penalize(Device& device, nb::handle logits, nb::handle tokens, nb::handle penalties) {
  Buffers buffers;
  Entries entries(buffers);
  Penalize op{};
  op.logits = read_logits(buffers, logits, Access::write);
  op.tokens = buffers.view(tokens, "tokens", Type::int32);
  op.rows = entries.within(penalties.attr("rows"), "rows", 0, op.logits.rows - 1);
  op.slots = entries.within(penalties.attr("slots"), "slots", 0, op.tokens.rows - 1);
  op.prompt_lengths =
      entries.within(penalties.attr("prompt_lengths"), "prompt_lengths", 0, INT32_MAX);
  op.lengths = entries.within(penalties.attr("lengths"), "lengths", 0, op.tokens.columns);
  op.repetition = entries.list<float>(penalties.attr("repetition"), "repetition");
  op.frequency = entries.list<float>(penalties.attr("frequency"), "frequency");
  op.presence = entries.list<float>(penalties.attr("presence"), "presence");
  for (Index i = 0; i < entries.count; ++i) {
    const auto* history =
        reinterpret_cast<int32_t*>(op.tokens.data + op.slots[i] * op.tokens.stride);
    require_each_within(history, op.lengths[i], -1, op.logits.columns - 1,
                        "a token id in the history");
  }
  device.run_now([&](Schedule& schedule) {
    schedule.add("penalize", device.kernels.penalize, op, entries.count, 1000,
                 op.logits.columns * sizeof(int32_t));
  });
}

void add_bias(Device& device, nb::handle logits, nb::handle rows, nb::handle ids,
              nb::handle biases) {
  Buffers buffers;
  Entries entries(buffers);
  const View view = read_logits(buffers, logits, Access::write);
  const AddBias op{view, entries.within(rows, "rows", 0, view.rows - 1),
                   entries.within(ids, "ids", 0, view.columns - 1),
                   entries.list<float>(biases, "biases"), entries.count};
  device.run_now(
      [&](Schedule& schedule) { schedule.add("add_bias", device.kernels.add_bias, op, 1, 0); });
}

void mask(Device& device, nb::handle logits, nb::handle rows, nb::handle allowed) {
  Buffers buffers;
  Entries entries(buffers);
  const View view = read_logits(buffers, logits, Access::write);
  const Mask op{view, buffers.view(allowed, "allowed", Type::int32),
                entries.within(rows, "rows", 0, view.rows - 1)};
  const Index words = ceil_div(view.columns, 32);
  require_rows(op.allowed.rows, "allowed", entries.count);
  require(op.allowed.columns >= words, "allowed has ", op.allowed.columns, " columns but needs ",
          words);
  device.run_now([&](Schedule& schedule) {
    schedule.add("mask", device.kernels.mask, op, entries.count, view.columns / 4);
  });
}

void sample(Device& device, nb::handle out, nb::handle logits, nb::handle draws) {
  Buffers buffers;
  Entries entries(buffers);
  Sample op{};
  op.logits = read_logits(buffers, logits, Access::write);
  op.rows = entries.within(draws.attr("rows"), "rows", 0, op.logits.rows - 1);
  op.temperatures = entries.finite(draws.attr("temperatures"), "temperatures", 0, __FLT_MAX__);
  op.top_ks = entries.within(draws.attr("top_ks"), "top_ks", 0, INT32_MAX);
  op.top_ps = entries.finite(draws.attr("top_ps"), "top_ps", 0, 1);
  op.min_ps = entries.finite(draws.attr("min_ps"), "min_ps", 0, 1);
  op.seeds = entries.list<uint64_t>(draws.attr("seeds"), "seeds");
  op.choices = entries.list<int32_t>(draws.attr("choices"), "choices");
  op.positions = entries.list<int32_t>(draws.attr("positions"), "positions");
  op.write_back = entries.list<bool>(draws.attr("write_back"), "write_back");
  op.out = buffers.list<int32_t>(out, "out", entries.count);
  if (std::count(op.write_back, op.write_back + entries.count, true)) {
    std::vector<int32_t> draws_of(op.logits.rows);
    for (Index i = 0; i < entries.count; ++i) ++draws_of[op.rows[i]];
    for (Index i = 0; i < entries.count; ++i) {
      require(!op.write_back[i] || draws_of[op.rows[i]] == 1, "row ", op.rows[i],
              " is written back, so it can serve one draw only");
    }
  }
  device.run_now([&](Schedule& schedule) {
    schedule.add("sample", device.kernels.sample, op, entries.count, op.logits.columns,
                 device.kernels.sampling_scratch(op.logits.columns));
  });
}

void logprobs(Device& device, nb::handle ids, nb::handle values, nb::handle ranks,
              nb::handle logits, nb::handle rows, Index num_given, nb::handle num_top,
              nb::handle normalize) {
  Buffers buffers;
  Entries entries(buffers);
  Logprobs op{};
  op.logits = read_logits(buffers, logits, Access::read);
  op.rows = entries.within(rows, "rows", 0, op.logits.rows - 1);
  op.ids = buffers.view(ids, "ids", Type::int32, Access::write);
  op.values = buffers.view(values, "values", Type::float32, Access::write);
  op.ranks = buffers.view(ranks, "ranks", Type::int32, Access::write);
  require_columns(op.values, "values", op.ids.columns);
  require_columns(op.ranks, "ranks", op.ids.columns);
  require_rows(std::min({op.ids.rows, op.values.rows, op.ranks.rows}),
               "one of ids, values and ranks", entries.count);
  require_within(op.num_given = num_given, 0, op.ids.columns, "num_given");
  op.num_top = entries.within(num_top, "num_top", 0,
                              std::min(op.ids.columns - num_given, op.logits.columns));
  op.normalize = entries.list<bool>(normalize, "normalize");
  for (Index i = 0; i < entries.count; ++i) {
    const auto* given = reinterpret_cast<int32_t*>(op.ids.data + i * op.ids.stride);
    require_each_within(given, num_given, INT32_MIN, op.logits.columns - 1, "a given token id");
  }
  device.run_now([&](Schedule& schedule) {
    schedule.add("logprobs", device.kernels.logprobs, op, entries.count, op.logits.columns,
                 device.kernels.sampling_scratch(op.logits.columns));
  });
}

void pool(Device& device, nb::handle out, nb::handle x, std::string_view mode,
          nb::handle segments) {
  Buffers buffers;
  Entries entries(buffers);
  Pool op{};
  op.out = buffers.view(out, "out", Type::float32, Access::write);
  op.x = buffers.view(x, "x", Type::float32);
  require_columns(op.out, "out", op.x.columns);
  op.mode = parse<PoolMode>(
      mode, {"first", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"}, "pooling mode");
  op.targets = entries.within(segments.attr("targets"), "targets", 0, op.out.rows - 1);
  op.first_rows = entries.within(segments.attr("first_rows"), "first_rows", 0, op.x.rows);
  op.counts = entries.within(segments.attr("counts"), "counts", 1, op.x.rows);
  op.starts = entries.within(segments.attr("starts"), "starts", 0, kMaxSize);
  op.lengths = entries.within(segments.attr("lengths"), "lengths", 1, kMaxSize);
  op.segments = entries.count;
  Index rows = 0;
  for (Index i = 0; i < entries.count; ++i) {
    require_rows(op.x.rows, "x", op.first_rows[i] + op.counts[i]);
    require(op.starts[i] + op.counts[i] <= op.lengths[i],
            "a chunk runs past the end of its sequence");
    rows += op.counts[i];
  }
  device.run_now([&](Schedule& schedule) {
    schedule.add("pool", device.kernels.pool, op, ceil_div(op.x.columns, kLanes), 8 * rows);
  });
}

void activate_rows(Device& device, nb::handle x, std::string_view activation) {
  Buffers buffers;
  const ActivateRows op{
      buffers.view(x, "x", Type::float32, Access::write),
      parse<RowActivation>(activation, {"softmax", "sigmoid", "normalize"}, "activation")};
  device.submit(std::move(buffers), [op, &device](Schedule& schedule) {
    schedule.add("activate_rows", device.kernels.activate_rows, op, op.x.rows, op.x.columns);
  });
}

}  // namespace

void bind_output_ops(nb::class_<Device>& device) {
  device.def("scatter", scatter)
      .def("penalize", penalize)
      .def("add_bias", add_bias)
      .def("mask", mask)
      .def("sample", sample)
      .def("logprobs", logprobs)
      .def("pool", pool)
      .def("activate_rows", activate_rows);
}

}  // namespace samebit
