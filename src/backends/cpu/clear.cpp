#include "backends/cpu/clear.h"

#include <cstring>

#include "backends/cpu/element_size.h"

namespace logitkit::cpu {

void clear(Executor& executor, void* data, int64_t element_bytes, const Layout<1>& elements) {
  const int64_t stride = elements.inner_stride(0);
  executor.for_each(elements.count, 1, [&](int64_t begin, int64_t end, int) {
    visit_element_size(element_bytes, [&](auto bytes) {
      elements.for_each_run(begin, end, [&](int64_t /*at*/, int64_t length, Offsets<1> run) {
        char* const first = static_cast<char*>(data) + run[0] * bytes;
        if (stride == 1) {
          std::memset(first, 0, length * bytes);
        } else {
          for (int64_t i = 0; i < length; ++i) std::memset(first + i * stride * bytes, 0, bytes);
        }
      });
    });
  });
}

}  // namespace logitkit::cpu
