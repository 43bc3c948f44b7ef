// Checks and plans for mixtures of experts, and the grouped matmul.
//
// A grouped matmul has no arithmetic of its own. It sorts the rows' choices by matrix, and hands
// each block of them to the matmul of that format, so a row gets the bits of `linear`.
#include <nanobind/stl/string_view.h>

#include <cstring>

#include "operands.h"

namespace samebit {
namespace {

// A few choices of one matrix. A choice is numbered row * top_k + column of `ids`.
struct Block {
  Index matrix, first, size;  // a range of `sorted`
};

struct GroupedLinear {
  View out, x, ids;
  std::vector<Weights> matrices;
  Linear linear;  // what all blocks share
  const WeightFormat* format;
  Index rows, block_rows;  // of this run, and the most that a block may have
  // The choices are unknown when a run is planned, so its items are for the most blocks there can be.
  Index max_blocks;
  Index linear_scratch;

  // Written by `sort_choices`.
  mutable std::vector<Index> starts;  // [matrices + 1]
  mutable std::vector<int32_t> sorted;
  mutable std::vector<Block> blocks;
};

template <class Body>
void each_choice(const GroupedLinear& op, Body body) {
  for (Index row = 0; row < op.rows; ++row) {
    const float* ids = reinterpret_cast<const float*>(op.ids.data + row * op.ids.stride);
    for (Index i = 0; i < op.ids.columns; ++i) {
      if (ids[i] >= 0 && ids[i] < op.matrices.size()) body(Index(ids[i]), row * op.ids.columns + i);
    }
  }
}

// One item: a counting sort.
void sort_choices(const GroupedLinear& op, Index, Workspace&) {
  std::fill(op.starts.begin(), op.starts.end(), 0);
  each_choice(op, [&](Index matrix, Index) { ++op.starts[matrix + 1]; });
  op.blocks.clear();
  for (Index matrix = 0; matrix < Index(op.matrices.size()); ++matrix) {
    const Index start = op.starts[matrix], size = op.starts[matrix + 1];
    for (Index i = 0, count = ceil_div(size, op.block_rows); i < count; ++i) {
      const Index first = size * i / count;
      op.blocks.push_back({matrix, start + first, size * (i + 1) / count - first});
    }
    op.starts[matrix + 1] += start;
  }
  each_choice(op, [&](Index matrix, Index choice) { op.sorted[op.starts[matrix]++] = choice; });
}

// Where a choice's part of a row begins. A row that is only one part wide serves every choice.
char* part_of(const View& view, Index width, uint32_t choice, uint32_t top_k) {
  const Index column = view.columns == width ? 0 : choice % top_k * width;
  return view.data + choice / top_k * view.stride + column * bytes_of(view.type);
}

void multiply_panel(const GroupedLinear& op, Index number, Index panel, Workspace& workspace) {
  const Block& block = op.blocks[number];
  const int32_t* choices = op.sorted.data() + block.first;
  Linear linear = op.linear;
  linear.weights = op.matrices[block.matrix];
  linear.rows = block.size;
  const Index columns = linear.weights.columns, depth = linear.weights.depth;
  const Index halves = linear.weights.gated ? 2 : 1, top_k = op.ids.columns;
  if (linear.bias) linear.bias += block.matrix * halves * columns;

  // A thread gathers a block's rows once, and the matmul keeps what it makes of them.
  const Index x_bytes = depth * bytes_of(op.x.type);
  linear.x = {workspace.scratch + op.linear_scratch, x_bytes, block.size, depth, op.x.type};
  Workspace inner{workspace.scratch, workspace.tag == number ? 0 : -1, Fault::none};
  for (Index r = 0; workspace.tag != number && r < block.size; ++r) {
    std::memcpy(linear.x.data + r * x_bytes, part_of(op.x, depth, choices[r], top_k), x_bytes);
  }
  workspace.tag = number;

  // Only one panel is written, so the rows of its output need be no further apart than it is wide.
  const Index element = bytes_of(op.out.type), stride = kPanel / halves * element;
  char* const sums = linear.x.data + round_up(op.block_rows * x_bytes, 64);
  linear.out = {sums, stride, block.size, columns, op.out.type};
  op.format->linear(linear, panel, inner);

  const Index offset = panel * stride, bytes = std::min(stride, columns * element - offset);
  for (Index r = 0; r < block.size; ++r) {
    char* to = part_of(op.out, columns, choices[r], top_k) + offset;
    std::memcpy(to, sums + offset + r * stride, bytes);
    __builtin_prefetch(to + stride, 1), __builtin_prefetch(to + 2 * stride - 1, 1);
  }
}

// An item is one panel for one block, or nothing. The idle items are spread evenly.
void multiply_blocks(const GroupedLinear& op, Index item, Workspace& workspace) {
  const Index blocks = op.blocks.size(), panels = op.matrices[0].panels;
  const Index work = item * blocks / op.max_blocks;
  if (work == (item + 1) * blocks / op.max_blocks) return;
  multiply_panel(op, work / panels, work % panels, workspace);
}

void plan(GroupedLinear& op, bool quantized, Schedule& schedule) {
  const Weights& shape = op.matrices[0];
  const Index choices = op.rows * op.ids.columns, count = op.matrices.size();
  if (choices == 0 || shape.panels == 0) return;
  require_within(choices, 1, kMaxSize, "the number of choices");
  const Index row_bytes = packed_row_bytes(shape, *op.format);
  op.block_rows = std::min(choices, block_height(row_bytes, quantized));
  op.max_blocks = std::min(choices, count + choices / op.block_rows);
  op.linear_scratch = round_up(linear_scratch(op.block_rows, row_bytes), 64);
  op.sorted.resize(choices), op.blocks.reserve(op.max_blocks);
  const Index gathered = round_up(op.block_rows * shape.depth * bytes_of(op.x.type), 64);
  const Index sums = (op.block_rows + shape.panels) * kPanel * sizeof(float);
  schedule.add("sort_choices", sort_choices, op, 1, 0);
  schedule.add("grouped_linear", multiply_blocks, op, op.max_blocks * shape.panels,
               std::max<Index>(choices / op.max_blocks, 8) * row_bytes / 4,
               op.linear_scratch + gathered + sums);
}

void grouped_linear(Device& device, nb::handle out, nb::handle x, nb::sequence group,
                    nb::handle ids, nb::handle rows, nb::handle bias, std::string_view activation) {
  Buffers buffers;
  GroupedLinear op{};
  require(nb::len(group) > 0, "a group needs at least one matrix");
  const Matrix& first = read_matrix(device, buffers, group[0]);
  const Weights& shape = first.weights;
  for (const nb::handle handle : group) {
    const Matrix& matrix = read_matrix(device, buffers, handle);
    const Weights& weights = op.matrices.emplace_back(matrix.weights);
    require(matrix.format == first.format && weights.gated == shape.gated &&
                weights.columns == shape.columns && weights.depth == shape.depth,
            "the matrices of a group must have one shape and one format");
  }
  op.starts.resize(op.matrices.size() + 1);
  op.format = &format_of(device, first);
  op.ids = buffers.view(ids, "ids", Type::float32);
  op.out = read_out(device, buffers, out, false);
  op.x = read_x(device, buffers, x, shape);
  require_columns(op.out, "out", op.ids.columns * shape.columns);
  if (op.x.columns != shape.depth) require_columns(op.x, "x", op.ids.columns * shape.depth);
  if (!bias.is_none()) {
    const Index length = op.matrices.size() * shape.columns * (shape.gated ? 2 : 1);
    op.linear.bias = buffers.list<const float>(bias, "bias", length);
  }
  op.linear.activation = parse_activation(activation);
  op.linear.scale = 1, op.linear.row_blocks = 1;
  op.linear.finish = device.kernels.finish, op.linear.cores = device.cores;
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, count, &first](Schedule& schedule) mutable {
    op.rows = count(op.x.rows, "x");
    require_rows(op.ids.rows, "ids", op.rows);
    plan(op, first.format >= 0, schedule);
  });
}

void route(Device& device, nb::handle ids, nb::handle weights, nb::handle logits,
           nb::handle routing, nb::handle rows, nb::handle bias, nb::handle scales) {
  Buffers buffers;
  Route op{};
  op.ids = buffers.view(ids, "ids", Type::float32, Access::write);
  op.weights = buffers.view(weights, "weights", Type::float32, Access::write);
  op.logits = buffers.view(logits, "logits", Type::float32);
  const Index experts = op.logits.columns, top_k = nb::cast<Index>(routing.attr("top_k"));
  require_within(experts, 1, 1 << 24, "the number of experts");  // which float32 counts exactly
  require_columns(op.ids, "ids", top_k);
  require_columns(op.weights, "weights", top_k);
  op.groups = nb::cast<Index>(routing.attr("groups"));
  op.top_groups = nb::cast<Index>(routing.attr("top_groups"));
  require_within(op.groups, 1, experts, "groups");
  require_within(op.top_groups, 1, op.groups, "top_groups");
  require(experts % op.groups == 0 && (op.top_groups == op.groups || experts > op.groups), experts,
          " experts do not make ", op.groups, " equal groups of two or more");
  require_within(top_k, 1, experts / op.groups * op.top_groups, "top_k");
  const nb::str scoring(routing.attr("scoring"));
  op.softmax = parse<bool>(scoring.c_str(), {"sigmoid", "softmax"}, "scoring");
  op.normalize = nb::cast<bool>(routing.attr("normalize"));
  op.scale = nb::cast<float>(routing.attr("scale"));
  op.epsilon = nb::cast<float>(routing.attr("epsilon"));
  if (!bias.is_none()) op.bias = buffers.list<const float>(bias, "bias", experts);
  if (!scales.is_none()) op.scales = buffers.list<const float>(scales, "scales", experts);
  const Index scratch = (experts + op.groups) * sizeof(uint64_t) + experts * sizeof(float);
  const RowCount count(buffers, rows, op.ids.rows);
  device.submit(std::move(buffers), [op, count, scratch, &device](Schedule& schedule) {
    require_rows(op.weights.rows, "weights", count());
    schedule.add("route", device.kernels.route, op, count(op.logits.rows, "logits"),
                 op.logits.columns * op.ids.columns, scratch);
  });
}

void clamped_gate(Device& device, nb::handle out, nb::handle gate, nb::handle up, nb::handle rows,
                  float alpha, float limit) {
  Buffers buffers;
  const ClampedGate op{read_out(device, buffers, out, false),
                       buffers.view(gate, "gate", Type::float32),
                       buffers.view(up, "up", Type::float32), alpha, limit};
  require_columns(op.gate, "gate", op.out.columns);
  require_columns(op.up, "up", op.out.columns);
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, count, &device](Schedule& schedule) {
    require_rows(op.up.rows, "up", count());
    schedule.add("clamped_gate", device.kernels.clamped_gate, op, count(op.gate.rows, "gate"),
                 op.out.columns);
  });
}

void combine(Device& device, nb::handle out, nb::handle parts, nb::handle weights, nb::handle rows,
             float scale, bool accumulate) {
  Buffers buffers;
  const Combine op{buffers.view(out, "out", Type::float32, Access::write),
                   buffers.view(parts, "parts", Type::float32),
                   buffers.view(weights, "weights", Type::float32), scale, accumulate};
  require_columns(op.parts, "parts", op.weights.columns * op.out.columns);
  const RowCount count(buffers, rows, op.out.rows);
  device.submit(std::move(buffers), [op, count, &device](Schedule& schedule) {
    require_rows(op.weights.rows, "weights", count());
    schedule.add("combine", device.kernels.combine, op, count(op.parts.rows, "parts"),
                 op.parts.columns / 8);
  });
}

}  // namespace

void bind_expert_ops(nb::class_<Device>& device) {
  using namespace nb::literals;
  const auto rows = "rows"_a.none();
  device
      .def("route", route, "ids"_a, "weights"_a, "logits"_a, "routing"_a, rows, "bias"_a.none(),
           "scales"_a.none())
      .def("grouped_linear", grouped_linear, "out"_a, "x"_a, "group"_a, "ids"_a, rows,
           "bias"_a.none(), "activation"_a)
      .def("clamped_gate", clamped_gate, "out"_a, "gate"_a, "up"_a, rows, "alpha"_a, "limit"_a)
      .def("combine", combine, "out"_a, "parts"_a, "weights"_a, rows, "scale"_a, "accumulate"_a);
}

}  // namespace samebit
