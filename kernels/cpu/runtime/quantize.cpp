// Turns float32 weights into blocks of Q8_0 or Q4_0, with the bytes that the gguf package gives.
//
// It runs on the caller's thread, so any number of loading threads may call it at once. Denormals
// are kept, as NumPy keeps them. The baseline's vectors are enough: reading takes as long.
#include "quantize.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "buffers.h"

namespace samebit {
namespace {

constexpr int kBlock = 32;
constexpr int32_t kSizeBits = 0x7FFFFFFF, kInfinity = 0x7F800000;

// Rounds a finite number to the nearest float16, with ties to even.
uint16_t float16_bits(float x) {
  const uint32_t sign = std::bit_cast<uint32_t>(x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  if (size >= 65520.0f) return sign | 0x7C00;
  // The last bit of a sum with 0.5 is worth 2^-24, which is the step of float16's denormals.
  if (size < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7FF);
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (112 << 23);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

// The bits of the largest magnitude. As integers they have the floats' order, with NaN on top.
int32_t largest_size(const float* x) {
  int32_t largest = 0;
  for (int i = 0; i < kBlock; ++i) {
    const int32_t size = std::bit_cast<int32_t>(x[i]) & kSizeBits;
    largest = size > largest ? size : largest;
  }
  return largest;
}

// Stores the scale, and returns its inverse, which is 0 for a scale of 0.
float store_scale(uint8_t* block, float scale) {
  const uint16_t bits = float16_bits(scale);
  std::memcpy(block, &bits, sizeof bits);
  return scale == 0 ? 0 : 1 / scale;
}

// An inverse that overflows belongs to a scale that is 0 as a float16. The codes then stay 0.
struct Q8_0 {
  static constexpr int kBytes = 2 + kBlock;
  static void write(uint8_t* __restrict block, const float* __restrict x, float largest) {
    const float inverse = store_scale(block, largest / 127);
    if (std::isinf(inverse)) return;
    for (int i = 0; i < kBlock; ++i) {
      // Adding the float just below a half, and cutting, rounds ties away from zero.
      const float scaled = x[i] * inverse;
      block[2 + i] = uint8_t(int32_t(scaled + std::copysign(0x1.fffffep-2f, scaled)));
    }
  }
};

struct Q4_0 {
  static constexpr int kBytes = 2 + kBlock / 2;
  static void write(uint8_t* __restrict block, const float* __restrict x, float largest) {
    // The first weight of the largest magnitude, with its sign, gets the code for -8.
    const float* extreme = std::find_if(x, x + kBlock, [=](float w) { return std::fabs(w) == largest; });
    const float inverse = store_scale(block, *extreme / -8);
    if (std::isinf(inverse)) return;
    uint8_t codes[kBlock];
    for (int i = 0; i < kBlock; ++i) codes[i] = uint8_t(int32_t(x[i] * inverse + 8.5f));
    for (int i = 0; i < kBlock; ++i) codes[i] = std::min<uint8_t>(codes[i], 15);
    for (int i = 0; i < kBlock / 2; ++i) block[2 + i] = codes[i] | codes[i + kBlock / 2] << 4;
  }
};

template <class Format>
void quantize_rows(const View& out, const View& values) {
  const Index blocks = values.columns / kBlock;
  require_columns(values, "values", blocks * kBlock);
  require_columns(out, "out", blocks * Format::kBytes);
  require_rows(out.rows, "out", values.rows);
  const nb::gil_scoped_release released;
  for (Index row = 0; row < values.rows; ++row) {
    const auto* x = reinterpret_cast<const float*>(values.data + row * values.stride);
    auto* block = reinterpret_cast<uint8_t*>(out.data + row * out.stride);
    std::memset(block, 0, out.columns);
    for (Index i = 0; i < blocks; ++i, x += kBlock, block += Format::kBytes) {
      const int32_t largest = largest_size(x);
      require(largest < kInfinity, "NaN or infinity cannot be quantized");
      Format::write(block, x, std::bit_cast<float>(largest));
    }
  }
}

void quantize(nb::handle out, nb::handle values, std::string_view format) {
  constexpr decltype(&quantize_rows<Q8_0>) kByFormat[] = {quantize_rows<Q8_0>, quantize_rows<Q4_0>};
  Buffers buffers;
  kByFormat[parse<int>(format, {"Q8_0", "Q4_0"}, "format to quantize to")](
      buffers.view(out, "out", Type::uint8, Access::write),
      buffers.view(values, "values", Type::float32));
}

}  // namespace

void bind_quantize(nb::module_& module) { module.def("quantize", quantize); }

}  // namespace samebit
