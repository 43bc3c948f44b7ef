#include "buffers.h"

#include <algorithm>

namespace samebit {
namespace {

// The struct module's letter for the elements, or 0 if they are no plain native numbers.
char format_of(const Py_buffer& buffer) {
  std::string_view format = buffer.format ? buffer.format : "B";
  if (format.starts_with('=') || format.starts_with('@')) format.remove_prefix(1);
  return format.size() == 1 ? format[0] : 0;
}

Type type_of(const Py_buffer& buffer, const char* name, Types allowed) {
  constexpr std::string_view kFormats = "HefiB";
  constexpr const char* kNames[] = {"bfloat16 (as uint16)", "float16", "float32", "int32",
                                    "uint8"};
  const auto found = kFormats.find(format_of(buffer));
  if (found != kFormats.npos && allowed.bits >> found & 1) return Type(found);
  std::string wanted;
  for (int type = 0; type < Index(kFormats.size()); ++type) {
    if (allowed.bits >> type & 1) wanted.append(wanted.empty() ? "" : " or ").append(kNames[type]);
  }
  refuse(name, " must be ", wanted, ", not ",
         found != kFormats.npos ? kNames[found] : "another dtype");
}

bool aligned(const Py_buffer& buffer) {
  auto bits = reinterpret_cast<std::uintptr_t>(buffer.buf);
  for (int axis = 0; axis < buffer.ndim; ++axis) bits |= buffer.strides[axis];
  return buffer.len == 0 || bits % buffer.itemsize == 0;
}

}  // namespace

Buffers::~Buffers() {
  for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
}

const Py_buffer& Buffers::hold(nb::handle array, const char* name, Access access) {
  Py_buffer& buffer = buffers_.emplace_front();
  if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    buffers_.pop_front();
    refuse(name, " must be an array");
  }
  require(access != Access::write || !buffer.readonly, name, " is read-only");
  require(buffer.strides && buffer.itemsize > 0, name,
          " must be an array with at least one dimension");
  require(access == Access::read_bytes || aligned(buffer), name, " is not aligned");
  return buffer;
}

View Buffers::view(nb::handle array, const char* name, Types types, Access access) {
  const Py_buffer& buffer = hold(array, name, access);
  require_within(buffer.ndim, 1, 2, "the number of dimensions");
  const View view{static_cast<char*>(buffer.buf), buffer.strides[0], buffer.shape[0],
                  buffer.ndim == 2 ? buffer.shape[1] : 1, type_of(buffer, name, types)};
  require(view.rows <= kMaxSize && view.columns <= kMaxSize, name, " is too large");
  if (buffer.len == 0) return {view.data, 0, view.rows, view.columns, view.type};
  require(view.columns == 1 || buffer.strides[1] == buffer.itemsize, "the rows of ", name,
          " must be contiguous");
  require(access != Access::write || view.rows == 1 ||
              std::abs(view.stride) >= view.columns * buffer.itemsize,
          "the rows of ", name, " overlap");
  return view;
}

void* Buffers::list(nb::handle array, const char* name, std::string_view formats,
                    Index element_bytes, Access access, Index count, Index* length) {
  const Py_buffer& buffer = hold(array, name, access);
  const char* wanted = formats == "f"    ? "float32"
                       : formats == "?"  ? "bool"
                       : formats == "il" ? "int32"
                                         : "uint64";
  require(formats.find(format_of(buffer)) != formats.npos && buffer.itemsize == element_bytes, name,
          " must be ", wanted);
  require(buffer.ndim == 1, name, " must have one dimension");
  const Index size = buffer.shape[0];
  require(size >= count, name, " has ", size, " entries but needs ", count);
  if (length) *length = size;
  require(size <= 1 || buffer.strides[0] == element_bytes, name, " must be contiguous");
  return buffer.buf;
}

}  // namespace samebit
