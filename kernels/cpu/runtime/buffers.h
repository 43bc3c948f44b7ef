// Python objects as checked pointers.
#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>
#include <vector>

#include "checks.h"

namespace samebit {

namespace nb = nanobind;

enum class Access { read, write, read_bytes };  // the last allows any alignment

// The element types that an argument may have.
struct Types {
  unsigned bits;
  constexpr Types(Type type) : bits(1u << int(type)) {}
  constexpr Types(Type a, Type b) : bits(Types(a).bits | Types(b).bits) {}
  constexpr explicit Types(unsigned set) : bits(set) {}
};
constexpr Types kAnyType(15u);

// Holds one op's arguments, so that their memory lasts as long as the op does. Needs the GIL.
class Buffers {
 public:
  Buffers() = default;
  Buffers(Buffers&&) = default;
  ~Buffers();

  // Rows may lie any distance apart. A one-dimensional array is a column.
  View view(nb::handle array, const char* name, Types types, Access access = Access::read);

  // A contiguous, one-dimensional array of at least `count` elements.
  template <class T>
  T* list(nb::handle array, const char* name, Index count, Index* length = nullptr) {
    using Element = std::remove_const_t<T>;
    const char* formats = std::is_same_v<Element, float>  ? "f"
                          : std::is_same_v<Element, bool> ? "?"
                          : std::is_signed_v<Element>     ? "il"
                                                          : "LQ";
    const Access access = std::is_const_v<T> ? Access::read : Access::write;
    return static_cast<T*>(list(array, name, formats, sizeof(T), access, count, length));
  }

  // An object that this module made.
  template <class T>
  T& object(nb::handle handle, const char* name) {
    require(nb::isinstance<T>(handle) && nb::inst_ready(handle), name,
            " was not made by a CPU backend");
    objects_.push_back(nb::borrow(handle));
    return *nb::inst_ptr<T>(handle);
  }

 private:
  const Py_buffer& hold(nb::handle array, const char* name, Access access);
  void* list(nb::handle array, const char* name, std::string_view formats, Index element_bytes,
             Access access, Index count, Index* length);

  std::forward_list<Py_buffer> buffers_;
  std::vector<nb::object> objects_;
};

inline void require_columns(const View& view, const char* name, Index columns) {
  require(view.columns == columns, name, " has ", view.columns, " columns but needs ", columns);
}

inline void require_rows(Index has, const char* name, Index rows) {
  require(has >= rows, name, " has ", has, " rows but needs ", rows);
}

}  // namespace samebit
