// Dispatch on the ids' dtype. A loop is compiled for each common type, and once for all the others.
#pragma once

#include <cstdint>

#include "rules/number.h"

namespace logitkit::cpu {

template <class Id>
struct TypedIds {
  const Id* data;

  int64_t operator[](int64_t offset) const { return static_cast<int64_t>(data[offset]); }
};

struct AnyIds {
  const void* data;
  DType dtype;

  int64_t operator[](int64_t offset) const { return load_integer(data, dtype, offset); }
};

// Calls `visit(ids)`. A uint64 id is read as the int64 with the same bits.
template <class Visitor>
void visit_ids(const void* data, DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kUInt64:
      return visit(TypedIds<int64_t>{static_cast<const int64_t*>(data)});
    case DType::kInt32:
      return visit(TypedIds<int32_t>{static_cast<const int32_t*>(data)});
    case DType::kUInt32:
      return visit(TypedIds<uint32_t>{static_cast<const uint32_t*>(data)});
    default:
      return visit(AnyIds{data, dtype});
  }
}

}  // namespace logitkit::cpu
