#include "outputs.h"

#include <sys/mman.h>

#include <cstdint>

#include "arrays.h"
#include "core/layout.h"
#include "interpreter_exit.h"
#include "torch.h"

namespace logitkit::python {
namespace {

constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
// glibc reuses smaller blocks itself. See gradient_memory.py for what happens to larger ones.
constexpr int64_t kSmallestKeptBytes = int64_t{32} << 20;

// Advises the huge pages that lie wholly within the range, and returns whether it did. Advice on a
// part of a huge page would split it.
[[maybe_unused]] bool advise(uintptr_t address, uintptr_t bytes, int advice) {
  const uintptr_t skipped = -address % kHugePage;
  if (bytes < skipped + kHugePage) return false;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives a storage's address as an integer.
  void* const first = reinterpret_cast<void*>(address + skipped);
  return madvise(first, (bytes - skipped) / kHugePage * kHugePage, advice) == 0;
}

// The page faults of fresh memory in small pages cost more than any kernel that fills it.
void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  if (bytes >= 2 * kHugePage) advise(address, bytes, MADV_HUGEPAGE);
#endif
}

// Lets the system reclaim these pages. Their contents are undefined until they are rewritten.
bool advise_free_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_FREE
  return advise(address, bytes, MADV_FREE);
#else
  return false;
#endif
}

nb::object new_numpy_array(View& view, nb::handle like, bool has_its_dtype) {
  const nb::object dtype =
      has_its_dtype ? nb::object(like.attr("dtype")) : nb::str(dtype_name(view.dtype));
  nb::object array =
      view.strides == contiguous_strides(view.shape) || element_count(view.shape) == 0
          ? call_python(numpy_array_type(), as_tuple(view.shape), dtype)
          : call_python(numpy_array_type(), as_tuple(view.shape), dtype, nb::none(), 0,
                        as_tuple(view.strides, dtype_size(view.dtype)));
  view.data = read_array("empty", "array", array).data;
  return array;
}

nb::object new_tensor(View& view, nb::handle like, bool has_its_dtype, bool is_gradient) {
  const int64_t count = view.device == Device{} ? checked_element_count(view.shape).value_or(0) : 0;
  const bool is_kept = is_gradient && count >= kSmallestKeptBytes / dtype_size(view.dtype);
  const bool needs_python = is_kept || view.device.type == DeviceType::kMetal;
  nb::object tensor;
  if (const StableTensor stable = needs_python ? StableTensor() : StableTensor::allocate(view)) {
    view.data = stable.data();
    tensor = stable.to_python();
  } else {
    const nb::object dtype = has_its_dtype ? nb::object(like.attr("dtype"))
                                           : loaded_torch()->dtypes[static_cast<int>(view.dtype)];
    static nb::handle module;
    const nb::object empty =
        imported(module, "logitkit._torch.gradient_memory").attr(is_kept ? "reused" : "fresh");
    tensor = call_python(empty, like, as_tuple(view.shape), as_tuple(view.strides), dtype);
    view.data = read_array("empty", "tensor", tensor).data;
  }
  advise_huge_pages(reinterpret_cast<uintptr_t>(view.data), count * dtype_size(view.dtype));
  return tensor;
}

const Bindings kBindings([](nb::module_& module) {
  module.attr("smallest_kept_bytes") = kSmallestKeptBytes;
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("advise_free_pages", advise_free_pages);
});

}  // namespace

nb::object new_array(View& view, nb::handle like, bool has_its_dtype, bool is_gradient) {
  return is_numpy_array(like) ? new_numpy_array(view, like, has_its_dtype)
                              : new_tensor(view, like, has_its_dtype, is_gradient);
}

}  // namespace logitkit::python
