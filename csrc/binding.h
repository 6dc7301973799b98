// Lets Python compare its records with the structs here, when it loads a library.
//
// The build writes fields.h from the Python records: AMNN_STRUCT(Name), then AMNN_FIELD(Name, field) for each field.
// Include this file once in a library, after the structs.
#pragma once
#include <cstddef>
#include <type_traits>

#include "interface.h"

#define AMNN_STRUCT(Name) {0, sizeof(Name), 0},
#define AMNN_FIELD(Name, field) {offsetof(Name, field), sizeof(Name::field), kind_of<decltype(Name::field)>()},

namespace amnn {

struct FieldLayout {
  int64_t offset, size, kind;
};

// 1 for an address, 2 for a floating-point number and 0 for anything else.
template <typename T>
constexpr int64_t kind_of() {
  return std::is_pointer_v<T> + 2 * std::is_floating_point_v<T>;
}

AMNN_EXPORT const FieldLayout* field_layouts() {
  static const FieldLayout layouts[] = {
#include "fields.h"
  };
  return layouts;
}

}  // namespace amnn
