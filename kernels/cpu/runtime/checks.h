// Bad input becomes a Python ValueError that says what was wrong.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "../compute/ops.h"

namespace samebit {

inline void append(std::string& message, std::string_view text) { message += text; }
inline void append(std::string& message, Index number) { message += std::to_string(number); }

template <class... Pieces>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Pieces... pieces) {
  std::string message;
  (append(message, pieces), ...);
  throw std::invalid_argument(message);
}

template <class... Pieces>
void require(bool condition, Pieces... pieces) {
  if (!condition) refuse(pieces...);
}

inline void require_within(Index value, Index low, Index high, const char* name) {
  require(low <= value && value <= high, name, " is ", value, " but must be from ", low, " to ",
          high);
}

inline void require_each_within(const int32_t* values, Index count, Index low, Index high,
                                const char* name) {
  for (Index i = 0; i < count; ++i) require_within(values[i], low, high, name);
}

// The position of `name` in `names`, which follow the order of the enum.
template <class Enum>
Enum parse(std::string_view name, std::initializer_list<std::string_view> names, const char* what) {
  std::string known;
  for (const std::string_view& candidate : names) {
    if (candidate == name) return Enum(&candidate - names.begin());
    known.append(known.empty() ? "" : ", ").append(candidate);
  }
  refuse("unknown ", what, " '", name, "'; use one of ", known);
}

// Sizes up to this can be multiplied by one another, and by a small factor, without overflow.
constexpr Index kMaxSize = Index(1) << 28;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index bytes_of(Type type) { return type == Type::float32 || type == Type::int32 ? 4 : 2; }

}  // namespace samebit
