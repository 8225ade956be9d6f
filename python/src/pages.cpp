// Advice to the system about the pages of large outputs.
#include <sys/mman.h>

#include <cstdint>

#include "arrays.h"
#include "core/layout.h"
#include "module.h"

namespace logitkit::python {
namespace {

constexpr uintptr_t kHugePage = uintptr_t{2} << 20;

// Advises the huge pages that lie wholly within the range, and returns whether it did. Advice on a
// part of a huge page would split it.
[[maybe_unused]] bool advise(uintptr_t address, uintptr_t bytes, int advice) {
  const uintptr_t skipped = -address % kHugePage;
  if (bytes < skipped + kHugePage) return false;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives a storage's address as an integer.
  void* const first = reinterpret_cast<void*>(address + skipped);
  return madvise(first, (bytes - skipped) / kHugePage * kHugePage, advice) == 0;
}

// Touching fresh memory in small pages costs more than any kernel that fills it.
void advise_huge_pages([[maybe_unused]] nb::handle dense_array) {
#ifdef MADV_HUGEPAGE
  const View view = read_array("empty", "array", dense_array).view;
  const auto bytes = static_cast<uintptr_t>(element_count(view.shape) * dtype_size(view.dtype));
  if (view.device == Device{}) advise(reinterpret_cast<uintptr_t>(view.data), bytes, MADV_HUGEPAGE);
#endif
}

// Lets the system take each page back until it is next written, so the values are lost.
bool advise_free_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] uintptr_t bytes) {
#ifdef MADV_FREE
  return advise(address, bytes, MADV_FREE);
#else
  return false;
#endif
}

const Bindings kBindings([](nb::module_& module) {
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("advise_free_pages", advise_free_pages);
});

}  // namespace
}  // namespace logitkit::python
