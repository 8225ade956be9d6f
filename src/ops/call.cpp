#include "ops/call.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/overlap.h"
#include "core/text.h"

namespace logitkit {
namespace {

// Beyond any address space, and low enough that kernels may add and scale offsets freely.
constexpr int64_t kLargestSize = int64_t{1} << 56;

bool is_addressable(const ConstView& view) {
  int64_t reach = 0;
  int64_t elements = 1;
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t size = std::max<int64_t>(view.shape[axis], 1);
    const int64_t stride = view.strides[axis];
    int64_t step = 0;
    if (stride < -kLargestSize || stride > kLargestSize ||
        __builtin_mul_overflow(elements, size, &elements) ||
        __builtin_mul_overflow(std::abs(stride) * dtype_size(view.dtype), size - 1, &step) ||
        __builtin_add_overflow(reach, step, &reach)) {
      return false;
    }
  }
  return reach <= kLargestSize && elements <= kLargestSize;
}

}  // namespace

Call::Claim::Claim(Runtime& runtime, const char* op) : runtime_(runtime) {
  if (runtime.busy.exchange(true, std::memory_order_acquire)) {
    throw ValueError({.op = op, .argument = "context"},
                     "context is serving another call. Give each thread its own Context.");
  }
  try {
    runtime.driver->enter();
  } catch (...) {
    runtime.busy.store(false, std::memory_order_release);
    throw;
  }
}

Call::Claim::~Claim() {
  runtime_.driver->leave();
  runtime_.busy.store(false, std::memory_order_release);
}

Call::Call(Context& context, const char* op)
    : op_(op),
      runtime_(runtime_of(context)),
      claim_(runtime_, op),
      scope_(runtime_.workspace),
      capturing_(runtime_.driver->is_capturing(runtime_.stream)),
      deferred_(runtime_.deferred_checks || runtime_.discards_faults || capturing_) {
  if (capturing_) runtime_.workspace.keep_outgrown_blocks();
}

// A call that ended early, as on a failed allocation, must not leave its fault to the next one.
Call::~Call() {
  if (!unread_sink_) return;
  try {
    DeviceDriver& driver = *runtime_.driver;
    driver.zero(&driver.control()->immediate, sizeof(FaultBlock), runtime_.stream);
  } catch (const DeviceError&) {
    // The error that ended the call is already on its way.
  }
}

void Call::check_view(const char* name, const ConstView& view) const {
  if (view.device != runtime_.device) {
    fail(name, text(view.device),
         text(name, " is on ", view.device, ", but this call runs on ", runtime_.device,
              ". Put all tensors on one device."));
  }
  check_view_anywhere(name, view);
}

void Call::check_view_anywhere(const char* name, const ConstView& view) const {
  if (!is_known(view.dtype)) {
    const auto number = static_cast<int64_t>(view.dtype);
    fail<TypeError>(name, number, text(name, " has the unknown dtype ", number, "."));
  }
  if (view.strides.size() != view.rank()) {
    fail(name, text(view.strides),
         text(name, " has shape ", view.shape, " but strides ", view.strides, "."));
  }
  const std::optional<int64_t> count = checked_element_count(view.shape);
  if (!count || !is_addressable(view)) {
    fail(name, text(view.shape),
         text(name, " has shape ", view.shape, " and strides ", view.strides,
              ", which no memory can hold."));
  }
  if (*count == 0) return;
  if (view.data == nullptr) {
    fail(name, {}, text(name, " has shape ", view.shape, " but its data is null."));
  }
  const int alignment = dtype_size(view.dtype) / (is_complex(view.dtype) ? 2 : 1);
  if (reinterpret_cast<uintptr_t>(view.data) % alignment != 0) {
    fail(name, {},
         text(name, " is ", view.dtype, " but its data is not aligned to ", alignment, " bytes."));
  }
}

void Call::check_float(const char* name, const ConstView& view) const {
  if (is_float(view.dtype)) return;
  fail<TypeError>(
      name, text(view.dtype),
      text(name, " is ", view.dtype, ", but must be float32, float16, bfloat16 or float64."));
}

void Call::check_integer(const char* name, const ConstView& view) const {
  if (is_integer(view.dtype)) return;
  fail<TypeError>(name, text(view.dtype),
                  text(name, " is ", view.dtype, ", but ids must have an integer type."));
}

void Call::check_dtype(const char* name, const ConstView& view, DType dtype) const {
  if (view.dtype == dtype) return;
  fail<TypeError>(name, text(view.dtype),
                  text(name, " is ", view.dtype, ", but must be ", dtype, "."));
}

void Call::check_shape(const char* name, const ConstView& view, const Dims& shape) const {
  if (view.shape == shape) return;
  fail(name, text(view.shape),
       text(name, " has shape ", view.shape, ", but must have shape ", shape, "."));
}

void Call::check_apart(const char* name, const ConstView& output,
                       std::initializer_list<Named> others) const {
  if (overlaps_itself(output)) {
    fail(name, text(output.strides),
         text(name, " has shape ", output.shape, " and strides ", output.strides,
              ", so its elements overlap. An output needs memory for each element."));
  }
  for (const Named& other : others) {
    if (other.view && overlaps(output, *other.view)) {
      fail(name, other.name, text(name, " overlaps ", other.name, ". Give it memory of its own."));
    }
  }
}

int Call::check_axis(const char* name, const ConstView& view, int64_t dim) const {
  const int axes = std::max(view.rank(), 1);
  if (dim < -axes || dim >= axes) {
    fail("dim", dim,
         text("dim is ", dim, ", but ", name, " has shape ", view.shape, ", so it must be in [",
              -axes, ", ", axes - 1, "]."));
  }
  return static_cast<int>(dim < 0 ? dim + axes : dim);
}

FaultSink Call::fault_sink(const char* name, const ConstView& view, FaultSite site) {
  site.op = op_;
  site.argument = name;
  site.rank = view.rank();
  site.dtype = view.dtype;
  std::copy(view.shape.begin(), view.shape.end(), site.shape);
  unread_sink_ = !deferred_;
  ControlBlock* control = runtime_.driver->control();
  FaultBlock* unwaited = runtime_.discards_faults ? &control->discarded : &control->deferred;
  return {deferred_ ? unwaited : &control->immediate, ++runtime_.fault_sinks, site};
}

void Call::finish() {
  if (!unread_sink_) return;
  unread_sink_ = false;
  raise_fault(&runtime_.driver->control()->immediate);
}

void Call::raise_fault(FaultBlock* block) {
  DeviceDriver& driver = *runtime_.driver;
  FaultBlock found;
  driver.download(&found, block, sizeof found, runtime_.stream);
  if (found.owner == 0) return;
  const Fault fault = found.fault;
  driver.zero(block, sizeof found, runtime_.stream);
  // This waits for the clearing, since the next call may be on another stream.
  driver.download(&found, block, sizeof found, runtime_.stream);
  fault.site.raise(fault);
}

}  // namespace logitkit
