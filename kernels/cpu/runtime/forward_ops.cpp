// Checks and plans for weights, matmuls and the ops on single rows.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "operands.h"

namespace samebit {
namespace {

Index bytes_of(const Weights& weights, const WeightFormat& format) {
  return weights.panels * kPanel * (weights.padded_depth / format.block_weights) *
         format.block_bytes;
}

Index find_format(const Device& device, std::string_view name) {
  std::string known;
  for (Index i = 0; i < std::ssize(device.formats); ++i) {
    if (name == device.formats[i].name) return i;
    known.append(i ? ", " : "").append(device.formats[i].name);
  }
  refuse("unknown format '", name, "'; use one of ", known);
}

// A copy, so that what has been checked cannot change.
Memory copy_column_order(nb::handle column_order, Index in_features) {
  Buffers buffers;
  const auto* order = buffers.list<const int32_t>(column_order, "column_order", in_features);
  require_each_within(order, in_features, 0, in_features - 1, "an entry of column_order");
  const Memory copy = allocate(in_features * sizeof *order, false);
  std::memcpy(copy.get(), order, in_features * sizeof *order);
  return copy;
}

Matrix matrix(Device& device, Index out_features, Index in_features, bool gated,
              std::optional<std::string_view> format_name, nb::handle column_order) {
  require_within(out_features, 0, kMaxSize, "out_features");
  require_within(in_features, 1, kMaxSize, "in_features");
  Matrix matrix{};
  matrix.dtype = device.dtype;
  matrix.format = format_name ? find_format(device, *format_name) : -1;
  const WeightFormat& format = format_of(device, matrix);
  require(in_features % format.block_weights == 0, "in_features is ", in_features, ", but ",
          format.name, " needs a multiple of ", format.block_weights);
  if (!column_order.is_none()) {
    require(format_name.has_value(), "only a quantized matrix may have a column_order");
    matrix.column_order = copy_column_order(column_order, in_features);
  }
  const bool is_integer = format_name && *format_name != "FP8_32" && *format_name != "F32_32";
  matrix.weights = {nullptr,
                    out_features,
                    in_features,
                    round_up(in_features, kDepth),
                    ceil_div(out_features, gated ? kPanel / 2 : kPanel),
                    gated,
                    reinterpret_cast<const int32_t*>(matrix.column_order.get()),
                    is_integer && device.dtype == Type::float16};
  matrix.memory = device.weights.allocate(bytes_of(matrix.weights, format));
  matrix.weights.data = matrix.memory.get();
  return matrix;
}

void write_matrix(Device& device, nb::handle handle, Index first_row, nb::handle values) {
  Buffers buffers;
  const Matrix& matrix = read_matrix(device, buffers, handle);
  const WeightFormat& format = format_of(device, matrix);
  const bool quantized = matrix.format >= 0;
  const Type type = quantized ? Type::uint8 : device.dtype;
  const WriteMatrix op{matrix.weights, buffers.view(values, "values", type, Access::read_bytes),
                       first_row};
  const Index rows = op.weights.columns * (op.weights.gated ? 2 : 1), depth = op.weights.depth;
  require_columns(op.values, "values",
                  quantized ? depth / format.block_weights * format.block_bytes : depth);
  require_within(op.values.rows, 0, rows, "the number of rows to write");
  require_within(first_row, 0, rows - op.values.rows, "first_row");
  device.run_now([&](Schedule& schedule) {
    schedule.add("write_matrix", format.write_matrix, op, ceil_div(op.values.rows, kLanes),
                 kLanes * depth);
  });
}

Index count_row_blocks(Index rows, Index row_bytes, bool quantized, Index threads) {
  const Index blocks = ceil_div(rows, block_height(row_bytes, quantized));
  // Threads that have whole blocks need not pack the same rows.
  return blocks > threads ? round_up(blocks, threads) : blocks;
}

void linear(Device& device, nb::handle out, nb::handle x, nb::handle handle, nb::handle rows,
            nb::handle bias, std::string_view activation, float scale, bool accumulate) {
  Buffers buffers;
  Linear op{};
  const Matrix& matrix = read_matrix(device, buffers, handle);
  op.weights = matrix.weights;
  op.out = read_out(device, buffers, out, accumulate);
  op.x = read_x(device, buffers, x, op.weights);
  require_columns(op.out, "out", op.weights.columns);
  require_columns(op.x, "x", op.weights.depth);
  if (!bias.is_none()) {
    op.bias =
        buffers.list<const float>(bias, "bias", op.weights.columns * (op.weights.gated ? 2 : 1));
  }
  op.activation = parse_activation(activation);
  op.scale = scale;
  op.finish = device.kernels.finish, op.cores = device.cores;
  op.accumulate = accumulate;
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, count, &matrix, &device](Schedule& schedule) mutable {
    op.rows = count(op.x.rows, "x");
    if (op.rows == 0 || op.weights.panels == 0) return;
    const WeightFormat& format = format_of(device, matrix);
    const Index row_bytes = packed_row_bytes(op.weights, format);
    op.row_blocks = count_row_blocks(op.rows, row_bytes, matrix.format >= 0, schedule.threads);
    const Index height = ceil_div(op.rows, op.row_blocks);
    schedule.add("linear", format.linear, op, op.row_blocks * op.weights.panels,
                 std::max<Index>(height, 8) * row_bytes / 4, linear_scratch(height, row_bytes));
    schedule.phases.back().weights = op.weights.data;
    schedule.phases.back().weight_bytes = op.row_blocks == 1 ? bytes_of(op.weights, format) : 0;
  });
}

void pointwise(Device& device, nb::handle out, nb::handle x, nb::handle rows, nb::handle bias,
               std::string_view activation, nb::handle times, nb::handle plus) {
  Buffers buffers;
  Pointwise op{};
  op.out = read_out(device, buffers, out, false);
  op.x = buffers.view(x, "x", Type::float32);
  require_columns(op.out, "out", op.x.columns);
  if (!bias.is_none()) op.bias = buffers.list<const float>(bias, "bias", op.x.columns);
  op.activation = parse_activation(activation);
  op.times.rows = op.plus.rows = kMaxSize;
  if (!times.is_none()) {
    op.times = buffers.view(times, "times", Type::float32);
    if (nb::cast<int>(times.attr("ndim")) == 1) {  // one row of factors serves every row
      buffers.list<const float>(times, "times", 0, &op.times.columns);
      op.times.rows = kMaxSize, op.times.stride = 0;
    }
    const Index factors = op.times.columns, width = op.x.columns;
    require(factors ? width % factors == 0 : width == 0, "times has ", factors,
            " factors in a row, which does not divide ", width, " columns");
  }
  if (!plus.is_none()) {
    op.plus = buffers.view(plus, "plus", Type::float32);
    require_columns(op.plus, "plus", op.x.columns);
  }
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, count, &device](Schedule& schedule) {
    require_rows(op.times.rows, "times", count());
    require_rows(op.plus.rows, "plus", count());
    schedule.add("pointwise", device.kernels.pointwise, op, count(op.x.rows, "x"),
                 op.x.columns / 2);
  });
}

void lookup(Device& device, nb::handle out, nb::handle table, nb::handle batch_handle) {
  Buffers buffers;
  Index size;
  Lookup op{buffers.list<int32_t>(out, "out", 0, &size), buffers.view(table, "table", Type::int32),
            nullptr};
  const Batch& batch = buffers.object<Batch>(batch_handle, "the batch");
  device.submit(std::move(buffers), [op, size, &batch, &device](Schedule& schedule) mutable {
    require_rows(size, "out", batch.rows());
    require_within(batch.slot_limit - 1, -1, op.table.rows - 1, "a slot");
    require_within(batch.position_limit - 1, -1, op.table.columns - 1, "a position");
    op.places = batch.places.data();
    schedule.add("lookup", device.kernels.lookup, op, batch.rows(), 2);
  });
}

void embed(Device& device, nb::handle out, nb::handle table, nb::handle ids, nb::handle rows,
           int32_t first_id, bool accumulate) {
  Buffers buffers;
  Index size;
  const Matrix& matrix = read_matrix(device, buffers, table);
  const Embed op{buffers.view(out, "out", Type::float32, Access::write), matrix.weights,
                 buffers.list<const int32_t>(ids, "ids", 0, &size), first_id, accumulate};
  require_columns(op.out, "out", op.table.depth);
  require(!op.table.gated, "a gated matrix is no embedding table");
  require(!op.table.column_order, "a matrix with a column_order is no embedding table");
  const RowCount count(buffers, rows, op.out.rows);
  const Kernel<Embed> kernel = format_of(device, matrix).embed;
  device.submit(std::move(buffers), [op, size, count, kernel](Schedule& schedule) {
    schedule.add("embed", kernel, op, count(size, "ids"), 4 * op.table.depth);
  });
}

void take_part(Device& device, nb::handle out, nb::handle parts, nb::handle ids, Index ids_per_part,
               nb::handle rows) {
  Buffers buffers;
  Index size;
  const View out_view = buffers.view(out, "out", kAnyType, Access::write);
  const TakePart op{out_view, buffers.view(parts, "parts", out_view.type),
                    buffers.list<const int32_t>(ids, "ids", 0, &size), ids_per_part};
  require_within(ids_per_part, 1, INT32_MAX, "ids_per_part");
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, size, count, &device](Schedule& schedule) {
    require_rows(op.parts.rows, "parts", count());
    schedule.add("take_part", device.kernels.take_part, op, count(size, "ids"), op.out.columns / 4);
  });
}

void copy_rows(Device& device, nb::handle out, nb::handle x, nb::handle rows, nb::handle index) {
  Buffers buffers;
  CopyRows op{};
  op.out = buffers.view(out, "out", kAnyType, Access::write);
  op.x = buffers.view(
      x, "x", op.out.type == device.dtype ? Types(device.dtype, Type::float32) : op.out.type);
  require_columns(op.out, "out", op.x.columns);
  Index size = op.x.rows;
  if (!index.is_none()) op.index = buffers.list<const int32_t>(index, "index", 0, &size);
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, size, count, &device](Schedule& schedule) {
    schedule.add("copy_rows", device.kernels.copy_rows, op, count(size, op.index ? "index" : "x"),
                 op.x.columns / 4);
  });
}

void norm(Device& device, nb::handle out, nb::handle x, nb::handle settings, nb::handle rows,
          bool accumulate) {
  Buffers buffers;
  NormRows op{};
  op.out = read_out(device, buffers, out, accumulate);
  op.x = buffers.view(x, "x", Type::float32);
  require_columns(op.out, "out", op.x.columns);
  buffers.list<const float>(settings.attr("weight"), "the norm's weight", 1, &op.width);
  require(op.x.columns % op.width == 0, "the norm's weight has ", op.width,
          " entries, which do not divide the ", op.x.columns, " columns of x");
  op.norm = read_norm(buffers, settings, op.width);
  op.accumulate = accumulate;
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, count, &device](Schedule& schedule) {
    schedule.add("norm", device.kernels.norm, op, count(op.x.rows, "x"), op.x.columns / 2);
  });
}

void share_memory(Device& device, nb::handle memory, Index rank, Index size) {
  Index words;
  int32_t* data = device.shared_memory.list<int32_t>(memory, "the shared memory", 0, &words);
  device.exchange.emplace(reinterpret_cast<char*>(data), words * sizeof(int32_t), rank, size);
}

struct AllGather {  // one item
  Exchange* exchange;
  View x;
  Index rows;
  std::vector<Exchange::Range> ranges;
};

void all_gather(Device& device, nb::handle x, std::vector<Exchange::Range> columns,
                nb::handle rows) {
  require(device.exchange && Index(columns.size()) == device.exchange->size,
          "a gather needs shared memory, and a range for each rank");
  Buffers buffers;
  AllGather op{&*device.exchange, buffers.view(x, "x", kAnyType, Access::write), 0, {}};
  const Index element = samebit::bytes_of(op.x.type);
  for (const auto& [start, end] : columns) {
    require_within(end, 0, op.x.columns, "a range's end");
    require_within(start, 0, end, "a range's start");
    op.ranges.emplace_back(start * element, end * element);
  }
  const RowCount count(buffers, rows, op.x.rows);
  device.submit(std::move(buffers), [op, count](Schedule& schedule) mutable {
    const Kernel<AllGather> kernel = [](const AllGather& gather, Index, Workspace&) {
      gather.exchange->all_gather(gather.x, gather.rows, gather.ranges);
    };
    op.rows = count();
    schedule.add("all_gather", kernel, op, 1, 0);
  });
}

}  // namespace

Norm read_norm(Buffers& buffers, nb::handle norm, Index width) {
  const nb::object bias = norm.attr("bias");
  const nb::str kind(norm.attr("kind"));
  Index size;
  const float* weight =
      buffers.list<const float>(norm.attr("weight"), "the norm's weight", width, &size);
  require(size == width, "the norm's weight has ", size, " entries but needs ", width);
  return {weight,
          bias.is_none() ? nullptr : buffers.list<const float>(bias, "the norm's bias", width),
          nb::cast<float>(norm.attr("eps")), parse<bool>(kind.c_str(), {"rms", "layer"}, "norm")};
}

void bind_forward_ops(nb::class_<Device>& device) {
  using namespace nb::literals;
  const auto rows = "rows"_a.none();
  device
      .def("matrix", matrix, "out_features"_a, "in_features"_a, "gated"_a, "format"_a.none(),
           "column_order"_a.none())
      .def("write_matrix", write_matrix)
      .def("linear", linear, "out"_a, "x"_a, "matrix"_a, rows, "bias"_a.none(), "activation"_a,
           "scale"_a, "accumulate"_a)
      .def("pointwise", pointwise, "out"_a, "x"_a, rows, "bias"_a.none(), "activation"_a,
           "times"_a.none(), "plus"_a.none())
      .def("share_memory", share_memory)
      .def("all_gather", all_gather, "x"_a, "columns"_a, rows)
      .def("lookup", lookup)
      .def("embed", embed, "out"_a, "table"_a, "ids"_a, rows, "first_id"_a, "accumulate"_a)
      .def("take_part", take_part, "out"_a, "parts"_a, "ids"_a, "ids_per_part"_a, rows)
      .def("copy_rows", copy_rows, "out"_a, "x"_a, rows, "index"_a.none())
      .def("norm", norm, "out"_a, "x"_a, "norm"_a, rows, "accumulate"_a);
}

}  // namespace samebit
