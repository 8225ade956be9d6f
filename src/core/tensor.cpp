#include "logitkit/tensor.h"

#include <algorithm>
#include <string>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit {
namespace {

struct DTypeFacts {
  const char* name;
  int size;
};

constexpr DTypeFacts kDTypes[] = {
    {"bool", 1},    {"int8", 1},      {"uint8", 1},       {"int16", 2},
    {"uint16", 2},  {"int32", 4},     {"uint32", 4},      {"int64", 8},
    {"uint64", 8},  {"float16", 2},   {"bfloat16", 2},    {"float32", 4},
    {"float64", 8}, {"complex64", 8}, {"complex128", 16}, {"float8", 1},
};

void check_rank(size_t rank) {
  if (rank > kMaxRank) {
    throw ValueError({.op = "view", .argument = "shape", .value = static_cast<int64_t>(rank)},
                     text("shape has ", rank, " axes; at most ", kMaxRank, " are supported."));
  }
}

}  // namespace

const char* dtype_name(DType dtype) noexcept {
  return is_known(dtype) ? kDTypes[static_cast<int>(dtype)].name : "unknown";
}

int dtype_size(DType dtype) noexcept {
  return is_known(dtype) ? kDTypes[static_cast<int>(dtype)].size : 0;
}

Dims::Dims(std::span<const int64_t> values) : size_(static_cast<int>(values.size())) {
  check_rank(values.size());
  // A fixed number of steps compiles to a few moves, where std::copy would call memmove.
  for (size_t i = 0; i < kMaxRank; ++i) values_[i] = i < values.size() ? values[i] : 0;
}

void Dims::push_back(int64_t value) {
  check_rank(static_cast<size_t>(size_) + 1);
  (*this)[size_++] = value;
}

Dims contiguous_strides(const Dims& shape) noexcept {
  Dims strides = shape;
  uint64_t stride =
      1;  // Unsigned, since an absurd shape wraps here and is refused by the operator.
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(std::max<int64_t>(shape[axis], 1));
  }
  return strides;
}

void detail::check_container_size(size_t size, const Dims& shape) {
  if (checked_element_count(shape) != static_cast<int64_t>(size)) {
    throw ValueError({.op = "view", .argument = "shape", .value = text(shape)},
                     text("shape ", shape, " does not fit a container of ", size, " elements."));
  }
}

}  // namespace logitkit
