#include "c_api/entry.h"
#include "core/device_types.h"

#include <new>
#include <span>
#include <type_traits>

namespace logitkit::c_api {
namespace {

static_assert(LK_MAX_RANK == kMaxRank && LK_FLOAT8 == static_cast<int>(DType::kFloat8));

// No struct will grow to this, so a larger size is memory that was never initialised.
constexpr size_t kLargestStruct = 1024;

bool is_dtype(lk_dtype dtype) { return dtype >= LK_BOOL && dtype <= LK_FLOAT8; }

}  // namespace

// The view has the caller's dtype, so that the operator refuses a wrong one as it would any other.
View AllocatedOutput::allocate(DType /*dtype*/, const Dims& shape, const Dims& /*strides*/) {
  void* data = allocator_.allocate(allocator_.user_data, shape.size(), shape.begin());
  if (data == nullptr && std::count(shape.begin(), shape.end(), 0) == 0) throw std::bad_alloc();
  return {data, dtype_, shape, contiguous_strides(shape), device_};
}

template <class CView>
auto Entry::convert(const char* name, const CView& given) const {
  if (given.rank < 0 || given.rank > kMaxRank) {
    fail(name, int64_t{given.rank},
         text("has rank ", given.rank, ", but it must be in [0, ", kMaxRank, "]."));
  }
  if (given.rank > 0 && given.shape == nullptr) {
    fail(name, {}, text("has rank ", given.rank, " but its shape is null."));
  }
  const auto rank = static_cast<size_t>(given.rank);
  const Dims shape(std::span(given.shape, rank));
  const Dims strides =
      given.strides == nullptr ? contiguous_strides(shape) : Dims(std::span(given.strides, rank));
  BasicView<std::remove_pointer_t<decltype(given.data)>> view{given.data, dtype(name, given.dtype),
                                                              shape, strides, device(given.device)};
  if (view.device.type == DeviceType::kMetal && given.data != nullptr) {
    lk_metal_memory memory;
    std::memcpy(&memory, given.data, sizeof memory);
    view.data = memory.buffer;
    view.offset = memory.offset;
  }
  return view;
}

ConstView Entry::view(const char* name, const lk_const_view* given) const {
  return convert(name, required(name, given));
}

View Entry::view(const char* name, const lk_view* given) const {
  if (required(name, given).rank != LK_TO_ALLOCATE) return convert(name, *given);
  const auto* allocator = static_cast<const lk_output_allocator*>(given->data);
  if (allocator == nullptr || allocator->allocate == nullptr) {
    fail(name, {}, "has the rank LK_TO_ALLOCATE, but its data is no lk_output_allocator.");
  }
  return allocated_.emplace_front(*allocator, dtype(name, given->dtype), device(given->device))
      .placeholder(given->shape != nullptr ? Dims{*given->shape} : Dims{});
}

std::optional<ConstView> Entry::optional_view(const char* name, const lk_const_view* given) const {
  return given == nullptr ? std::nullopt : std::optional(view(name, given));
}

std::optional<View> Entry::optional_view(const char* name, const lk_view* given) const {
  return given == nullptr ? std::nullopt : std::optional(view(name, given));
}

std::optional<NumberOrView> Entry::optional_number(const char* name, const lk_number* given) const {
  if (given == nullptr) return {};
  if (given->tensor == nullptr) return given->value;
  return view(name, given->tensor);
}

Device Entry::device(lk_device given) const {
  return {choice("device.type", given.type, kLastDeviceType), given.index};
}

DType Entry::dtype(const char* name, lk_dtype given) const {
  if (!is_dtype(given)) {
    fail<TypeError>(name, int64_t{given}, text("has the unknown dtype ", given, "."));
  }
  return static_cast<DType>(given);
}

void Entry::read_sized(const char* name, const void* given, void* known, size_t known_size) const {
  size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size <= sizeof size || size > kLargestStruct || size % alignof(size_t) != 0) {
    fail(name, uint64_t{size},
         text("has size ", size, ". Fill it with its init function first, given its sizeof."));
  }
  const size_t shared = std::min(size, known_size);
  const auto* bytes = static_cast<const unsigned char*>(given);
  if (std::any_of(bytes + shared, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail(name, uint64_t{size},
         text("sets a field that logitkit ", LOGITKIT_VERSION, " does not have. Link the release ",
              "whose header the program was compiled with."));
  }
  std::memcpy(known, given, shared);
}

lk_dims to_c(const Dims& dims) {
  lk_dims result{.rank = dims.size()};
  std::copy(dims.begin(), dims.end(), result.values);
  return result;
}

}  // namespace logitkit::c_api

using namespace logitkit;

const char* lk_dtype_name(lk_dtype dtype) {
  return c_api::is_dtype(dtype) ? dtype_name(static_cast<DType>(dtype)) : "unknown";
}

int32_t lk_dtype_size(lk_dtype dtype) {
  return c_api::is_dtype(dtype) ? dtype_size(static_cast<DType>(dtype)) : 0;
}
