// A context's life, and the facts of the build.
#include <gtest/gtest.h>

#include "stress/recipes/recipes.h"

namespace logitkit::test {
namespace {

lk_status use_context(lk_context* /*unused*/, const int* turn, const lk_context_options* options,
                      int32_t num_threads, int32_t* threads_out, size_t* bytes_out,
                      const lk_build_info** info, lk_device_type device) {
  if (device != LK_CPU && device != LK_CUDA) {
    EXPECT_FALSE(lk_has_builtin_matmul(device));
  }
  lk_context* context = nullptr;
  lk_status status = lk_context_create(given(turn, 0, &context), options);
  if (status == LK_OK) status = lk_context_set_num_threads(given(turn, 1, context), num_threads);
  if (status == LK_OK) status = lk_context_num_threads(given(turn, 2, context), threads_out);
  if (status == LK_OK) status = lk_context_set_stream(given(turn, 3, context), nullptr);
  if (status == LK_OK) status = lk_context_set_deferred_checks(given(turn, 4, context), true);
  if (status == LK_OK) status = lk_context_check(given(turn, 5, context));
  if (status == LK_OK) status = lk_context_workspace_bytes(given(turn, 6, context), bytes_out);
  if (status == LK_OK) status = lk_info(info);
  const char* reason = nullptr;
  if (status == LK_OK) status = lk_metal_fallback(given(turn, 7, &reason));
  lk_context_destroy(context);
  return status;
}

void context(Trial& t) {
  lk_context_options& o = t.sized(lk_context_options_init);
  o.device = t.device();
  o.metal_launcher = launcher_of({static_cast<DeviceType>(o.device.type), o.device.index});
  // On Metal any index names a device, whose self-test would then decide for other tests too.
  if (!tests_metal()) t.may_spoil(o.device.type, o.device.index);
  t.may_spoil(o.num_threads);
  t.may_become<const char*>(o.simd_target, {"", "mmx"});
  t.may_become(o.allocate, {[](void*, size_t) -> void* { return nullptr; }});
  t.may_become(o.deallocate, {[](void*, void*) {}});
  t.calls(use_context,
          {null_turn(t, 8), &o, 2, t.returns(t.keep<int32_t>(0)), t.returns(t.keep<size_t>(0)),
           t.keep<const lk_build_info*>(nullptr), LK_CPU});
}

}  // namespace

std::vector<COperator> context_recipes() {
  return {{"context", context, {"Context", "context_", "info", "metal_fallback"}}};
}

}  // namespace logitkit::test
