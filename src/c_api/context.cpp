#include <functional>
#include <string>
#include <vector>

#include "c_api/entry.h"

using namespace logitkit;
using namespace logitkit::c_api;

namespace {

ContextOptions context_options(const Entry& c, const lk_context_options* given) {
  const lk_context_options o = c.sized("options", given, {});
  ContextOptions options{.device = c.device(o.device),
                         .num_threads = o.num_threads,
                         .stream = o.stream,
                         .deferred_checks = o.deferred_checks,
                         .simd_target = o.simd_target == nullptr ? "" : o.simd_target,
                         .metal_launcher = o.metal_launcher};
  if (o.parallel_for != nullptr) {
    using Task = std::function<void(int)>;
    options.parallel_for = [o](int count, const Task& task) {
      const auto run = [](void* job, int32_t i) { (*static_cast<const Task*>(job))(i); };
      o.parallel_for(o.user_data, count, run, const_cast<Task*>(&task));
    };
  }
  if (o.allocate != nullptr) options.allocator.allocate = std::bind_front(o.allocate, o.user_data);
  if (o.deallocate != nullptr) {
    options.allocator.deallocate = std::bind_front(o.deallocate, o.user_data);
  }
  return options;
}

std::vector<const char*> null_terminated(const std::vector<std::string>& names) {
  std::vector<const char*> list(names.size() + 1, nullptr);
  std::transform(names.begin(), names.end(), list.begin(), std::mem_fn(&std::string::c_str));
  return list;
}

// Owns what lk_info returns. Each member points into the members before it.
struct KeptInfo {
  Info facts = info();
  std::vector<const char*> simd_targets = null_terminated(facts.simd_targets);
  std::vector<const char*> cuda_devices = null_terminated(facts.cuda_devices);
  lk_build_info described{facts.version.c_str(), facts.simd_target.c_str(), simd_targets.data(),
                          cuda_devices.data(),   facts.num_threads,         facts.built_with_cuda};
};

}  // namespace

void lk_context_options_init(lk_context_options* options, size_t size) {
  initialize(options, size, {});
}

lk_status lk_context_create(lk_context** context, const lk_context_options* options) {
  return enter("context_create", [&](const Entry& c) {
    c.required("context", context) = nullptr;
    *context = new lk_context{Context(context_options(c, options))};
  });
}

void lk_context_destroy(lk_context* context) { delete context; }

lk_status lk_context_num_threads(const lk_context* context, int32_t* num_threads) {
  return enter("context_num_threads", [&](const Entry& c) {
    c.required("num_threads", num_threads) = c.required("context", context).context.num_threads();
  });
}

lk_status lk_context_set_num_threads(lk_context* context, int32_t num_threads) {
  return enter("context_set_num_threads",
               [&](const Entry& c) { c.context(context).set_num_threads(num_threads); });
}

lk_status lk_context_set_stream(lk_context* context, void* stream) {
  return enter("context_set_stream",
               [&](const Entry& c) { c.context(context).set_stream(stream); });
}

lk_status lk_context_set_deferred_checks(lk_context* context, bool deferred) {
  return enter("context_set_deferred_checks",
               [&](const Entry& c) { c.context(context).set_deferred_checks(deferred); });
}

lk_status lk_context_check(lk_context* context) {
  return enter("context_check", [&](const Entry& c) { c.context(context).check(); });
}

lk_status lk_context_workspace_bytes(const lk_context* context, size_t* bytes) {
  return enter("context_workspace_bytes", [&](const Entry& c) {
    c.required("bytes", bytes) = c.required("context", context).context.workspace_bytes();
  });
}

lk_status lk_info(const lk_build_info** info) {
  return enter("info", [&](const Entry& c) {
    thread_local std::unique_ptr<KeptInfo> kept;
    kept = std::make_unique<KeptInfo>();
    c.required("info", info) = &kept->described;
  });
}

lk_status lk_metal_fallback(const char** reason) {
  return enter("metal_fallback", [&](const Entry& c) {
    thread_local std::string kept;
    kept = info().metal_fallback;
    c.required("reason", reason) = kept.c_str();
  });
}
