// What the ops of the forward pass share: reading their arguments, and the sizes of a matmul's work.
#pragma once

#include "device.h"

namespace samebit {

// How many rows an op has in this run: the batch's, or else all of `out`.
class RowCount {
 public:
  RowCount(Buffers& buffers, nb::handle rows, Index out_rows)
      : batch_(rows.is_none() ? nullptr : &buffers.object<Batch>(rows, "rows")),
        out_rows_(out_rows) {}

  Index operator()() const {
    const Index rows = batch_ ? batch_->rows() : out_rows_;
    require_rows(out_rows_, "out", rows);
    return rows;
  }

  Index operator()(Index input_rows, const char* input) const {
    const Index rows = (*this)();
    require_rows(input_rows, input, rows);
    return rows;
  }

 private:
  const Batch* batch_;
  Index out_rows_;
};

inline const WeightFormat& format_of(const Device& device, const Matrix& matrix) {
  return matrix.format < 0 ? device.kernels.floats : device.formats[matrix.format];
}

inline const Matrix& read_matrix(const Device& device, Buffers& buffers, nb::handle handle) {
  const Matrix& matrix = buffers.object<Matrix>(handle, "the matrix");
  require(matrix.dtype == device.dtype, "the matrix has another dtype than this backend");
  return matrix;
}

inline Activation parse_activation(std::string_view name) {
  return parse<Activation>(
      name, {"identity", "silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"}, "activation");
}

inline View read_out(const Device& device, Buffers& buffers, nb::handle out, bool accumulate) {
  return buffers.view(out, "out", accumulate ? Type::float32 : Types(device.dtype, Type::float32),
                      Access::write);
}

inline View read_x(const Device& device, Buffers& buffers, nb::handle x, const Weights& weights) {
  const Type wider = weights.rounds_to_float16 ? Type::float32 : device.dtype;
  return buffers.view(x, "x", Types(device.dtype, wider));
}

inline Index packed_row_bytes(const Weights& weights, const WeightFormat& format) {
  return weights.padded_depth / kDepth * format.operand_bytes;
}

// A block's packed rows should stay in the L2 cache, but it takes many rows to pay for reading
// the weights once more. Quantized weights are fewer bytes, and their sums must stay in the L1.
inline Index block_height(Index row_bytes, bool quantized) {
  constexpr Index kBlockBytes = 384 << 10;
  const Index most = quantized ? kMaxBlockRows / 3 : kMaxBlockRows;
  return std::clamp(kBlockBytes / row_bytes, most / 2, most);
}

inline Index linear_scratch(Index height, Index row_bytes) {
  return kMaxBlockRows * kPanel * sizeof(float) + height * row_bytes;
}

}  // namespace samebit
