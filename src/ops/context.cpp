#include "logitkit/context.h"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "backend.h"
#include "core/text.h"
#include "logitkit/error.h"
#include "ops/call.h"

namespace logitkit {
namespace {

// No machine has this many threads, and the limit keeps their scratch memory small.
constexpr int kMostThreads = 4096;

template <class ErrorType = ValueError>
[[noreturn]] void refuse(const char* argument, const ErrorValue& value, const std::string& why) {
  throw ErrorType({.op = "Context", .argument = argument, .value = value}, why);
}

SimdTarget choose_simd_target(std::string name) {
  const char* source = "simd_target";
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the library never changes the environment.
  if (const char* set = std::getenv("LOGITKIT_SIMD"); name.empty() && set != nullptr) {
    name = set;
    source = "LOGITKIT_SIMD";
  }
  std::string choices;
  for (const SimdTarget target : supported_simd_targets()) {
    if (name.empty() || name == simd_target_name(target)) return target;
    choices += text(choices.empty() ? "" : ", ", simd_target_name(target));
  }
  refuse(source, name, text(source, " is \"", name, "\", but this processor runs ", choices, "."));
}

std::unique_ptr<Runtime> make_runtime(const ContextOptions& options) {
  const Allocator& given = options.allocator;
  if (static_cast<bool>(given.allocate) != static_cast<bool>(given.deallocate)) {
    refuse("allocator", {}, "allocator needs both allocate and deallocate.");
  }
  const SimdTarget target = choose_simd_target(options.simd_target);
  return std::make_unique<Runtime>(options, open_backend(options), target);
}

}  // namespace

Runtime& runtime_of(const Context& context) {
  if (!context.runtime_) refuse("context", {}, "context has been moved from.");
  return *context.runtime_;
}

Context context_of(std::unique_ptr<Runtime> runtime) {
  Context context;
  context.runtime_ = std::move(runtime);
  return context;
}

Context::Context() : Context(ContextOptions{}) {}

Context::Context(const ContextOptions& options) : runtime_(make_runtime(options)) {
  set_num_threads(options.num_threads);
}

Context::Context(Context&&) noexcept = default;
Context& Context::operator=(Context&&) noexcept = default;
Context::~Context() = default;

Device Context::device() const { return runtime_of(*this).device; }

int Context::num_threads() const { return runtime_of(*this).executor.num_threads(); }

void Context::set_num_threads(int num_threads) {
  if (num_threads < 0 || num_threads > kMostThreads) {
    refuse("num_threads", int64_t{num_threads},
           text("num_threads is ", num_threads, ", but must be in [1, ", kMostThreads,
                "], or 0 for all available processors."));
  }
  runtime_of(*this).executor.set_num_threads(num_threads == 0 ? available_threads() : num_threads);
}

void Context::set_stream(void* stream) { runtime_of(*this).stream = stream; }

void Context::set_deferred_checks(bool deferred) { runtime_of(*this).deferred_checks = deferred; }

bool Context::deferred_checks() const { return runtime_of(*this).deferred_checks; }

void Context::check() {
  Call call(*this, "check");
  if (call.is_capturing()) {
    call.fail("stream", {}, "the stream is capturing a graph. Check after the graph has run.");
  }
  call.raise_fault(kDeferredFaults);
}

size_t Context::workspace_bytes() const { return runtime_of(*this).workspace.bytes_held(); }

Info info() {
  const BackendKind* cuda = find_backend(DeviceType::kCuda);
  Info facts{.version = LOGITKIT_VERSION,
             .simd_target = simd_target_name(choose_simd_target("")),
             .num_threads = available_threads(),
             .built_with_cuda = cuda != nullptr,
             .metal_fallback = find_backend(DeviceType::kMetal)->fallback_reason()};
  for (const SimdTarget target : supported_simd_targets()) {
    facts.simd_targets.emplace_back(simd_target_name(target));
  }
  if (cuda != nullptr) facts.cuda_devices = cuda->device_names();
  return facts;
}

}  // namespace logitkit
