#include "problems/check_indices.h"
#include "core/runtime.h"
#include "rules/ids.h"

#include <algorithm>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/check_indices.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// The index of the first bad id, or `count`. The first loop has no early exit, so it vectorises.
template <class Id>
int64_t find_bad_id(const Id* ids, int64_t stride, int64_t count, IdRange rule) {
  int64_t bad = 0;
  for (int64_t i = 0; i < count; ++i) {
    bad += is_bad(rule, static_cast<int64_t>(ids[i * stride])) ? 1 : 0;
  }
  if (bad == 0) return count;
  int64_t i = 0;
  while (i < count && !is_bad(rule, static_cast<int64_t>(ids[i * stride]))) ++i;
  return i;
}

}  // namespace

void check_id_range(const CheckIndicesProblem& problem, int64_t begin, int64_t end) {
  const int64_t stride = problem.layout.inner_stride(0);
  visit_integer(problem.dtype, [&](auto type) HWY_ATTR {
    problem.layout.for_each_run(begin, end, [&](int64_t at, int64_t count, Offsets<1> offsets) {
      const auto* ids = static_cast<const decltype(type)*>(problem.ids) + offsets[0];
      const int64_t i = find_bad_id(ids, stride, count, problem.range);
      if (i < count) problem.faults.report(at + i, static_cast<int64_t>(ids[i * stride]));
    });
  });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void check_indices(Runtime& runtime, const CheckIndicesProblem& problem) {
  const auto check = LK_SIMD_KERNEL(runtime.simd_target, check_id_range);
  runtime.executor.for_each(problem.layout.count, 1,
                            [&](int64_t begin, int64_t end, int) { check(problem, begin, end); });
}

}  // namespace logitkit::cpu
#endif
