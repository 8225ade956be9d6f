#include "ops/call.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/overlap.h"
#include "core/text.h"
#include "ops/output.h"

namespace logitkit {
namespace {

// A limit on sizes and offsets. It is beyond any address space, and low enough that kernels can add
// and scale offsets without overflow.
constexpr int64_t kLargestSize = int64_t{1} << 56;

bool is_addressable(const ConstView& view) {
  if (view.offset < -kLargestSize || view.offset > kLargestSize) return false;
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
    runtime.backend->enter();
  } catch (...) {
    runtime.busy.store(false, std::memory_order_release);
    throw;
  }
}

Call::Claim::~Claim() {
  runtime_.backend->leave();
  runtime_.busy.store(false, std::memory_order_release);
}

Call::Call(Context& context, const char* op)
    : op_(op),
      runtime_(runtime_of(context)),
      claim_(runtime_, op),
      scope_(runtime_.workspace),
      capturing_(runtime_.backend->is_capturing(runtime_.stream)),
      deferred_(runtime_.deferred_checks || runtime_.discards_faults || capturing_) {
  runtime_.immediate_sites.clear();
  runtime_.workspace.begin_call(op);
  if (capturing_) runtime_.workspace.keep_outgrown_blocks();
}

// A call that ended early, as on a failed allocation, must not leave its fault to the next one.
Call::~Call() {
  if (!unread_sink_) return;
  try {
    backend().zero(backend().fault_blocks().plus(kImmediateFaults), sizeof(FaultBlock),
                   runtime_.stream);
  } catch (const DeviceError&) {
    // A destructor cannot throw, and the error that ended the call is the one to report.
  }
}

void Call::check_view(const char* name, const ConstView& view, uint32_t also_taken) const {
  if (PendingOutput::behind(view) != nullptr) {
    fail(name, {}, text(name, " cannot be allocated by the call, which does not know its shape."));
  }
  if (view.device != runtime_.device) {
    fail(name, text(view.device),
         text(name, " is on ", view.device, ", but this call runs on ", runtime_.device,
              ". Put all tensors on one device."));
  }
  check_view_anywhere(name, view);
  const Capabilities& device = capabilities();
  if ((device.missing_dtypes & ~also_taken & dtype_bit(view.dtype)) != 0) {
    fail<TypeError>(name, text(view.dtype),
                    text(name, " is ", view.dtype, ", which is not available on ", device.name,
                         ". Convert it, or move the tensors to the CPU."));
  }
  if (!device.takes_strides && !is_contiguous(view)) {
    fail(name, text(view.strides),
         text(name, " has strides ", view.strides, ", but on ", device.name,
              " it must be dense and row-major."));
  }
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
              view.offset != 0 ? text(" at offset ", view.offset) : "",
              ", which no memory can hold."));
  }
  if (*count == 0) return;
  if (view.data == nullptr) {
    fail(name, {}, text(name, " has shape ", view.shape, " but its data is null."));
  }
  const int alignment = dtype_size(view.dtype) / (is_complex(view.dtype) ? 2 : 1);
  if (start_of(view, addresses_in(view)) % alignment != 0) {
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

void Call::check_tensor(const char* name, const ConstView& view, DType dtype,
                        const Dims& shape) const {
  check_view(name, view);
  check_dtype(name, view, dtype);
  check_shape(name, view, shape);
}

View Call::output(const char* name, const View& given, DType dtype, const Dims& shape) const {
  PendingOutput* pending = PendingOutput::behind(given);
  const View view =
      pending != nullptr ? pending->allocate(dtype, shape, contiguous_strides(shape)) : given;
  check_tensor(name, view, dtype, shape);
  return view;
}

View Call::output_like(const char* name, const View& given, const ConstView& like) const {
  PendingOutput* pending = PendingOutput::behind(given);
  const View view =
      pending != nullptr
          ? pending->allocate(like.dtype, like.shape, dense_strides_like(like.shape, like.strides))
          : given;
  check_tensor(name, view, like.dtype, like.shape);
  return view;
}

View Call::float_output(const char* name, const View& given, DType usual, const Dims& shape) const {
  PendingOutput* pending = PendingOutput::behind(given);
  const View view = pending != nullptr ? pending->allocate(pending->chosen_dtype.value_or(usual),
                                                           shape, contiguous_strides(shape))
                                       : given;
  check_view(name, view);
  check_float(name, view);
  check_shape(name, view, shape);
  return view;
}

View Call::flag_output(const char* name, const View& given, const Dims& shape) const {
  PendingOutput* pending = PendingOutput::behind(given);
  const View view = pending != nullptr
                        ? pending->allocate(DType::kBool, shape, contiguous_strides(shape))
                        : given;
  check_tensor(name, view, view.dtype == DType::kUInt8 ? DType::kUInt8 : DType::kBool, shape);
  return view;
}

void Call::check_apart(const char* name, const ConstView& output,
                       std::initializer_list<Named> others) const {
  if (overlaps_itself(output)) {
    fail(name, text(output.strides),
         text(name, " has shape ", output.shape, " and strides ", output.strides,
              ", so its elements overlap. An output needs memory for each element."));
  }
  for (const Named& other : others) {
    if (other.view && overlaps(output, *other.view, addresses_in(output))) {
      fail(name, other.name, text(name, " overlaps ", other.name, ". Give it memory of its own."));
    }
  }
}

void Call::check_all_apart(std::span<const Named> outputs, std::span<const Named> inputs) const {
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].view) continue;
    for (const std::span<const Named> others : {inputs, outputs.first(i)}) {
      for (const Named& other : others) {
        if (other.view) check_apart(outputs[i].name, *outputs[i].view, {other});
      }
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

void Call::refuse_kernel(const char* kernel) const {
  fail<DeviceError>(
      "device", text(runtime_.device),
      text(kernel, " is not available on ", capabilities().name, ". Move the tensors to the CPU."));
}

FaultSink Call::fault_sink(const char* name, const ConstView& view, FaultSite site) {
  site.op = op_;
  site.argument = name;
  site.shape = view.shape;
  site.dtype = view.dtype;
  const Memory<FaultBlock> blocks = backend().fault_blocks();
  const unsigned long long serial = ++runtime_.fault_sinks;
  if (runtime_.discards_faults) return {blocks.plus(kDiscardedFaults), serial, 0, 0};
  if (deferred_)
    return {blocks.plus(kDeferredFaults), serial, runtime_.deferred_sites.number_of(site), 0};
  runtime_.immediate_sites.push_back(site);
  unread_sink_ = true;
  return {blocks.plus(kImmediateFaults), serial, std::ssize(runtime_.immediate_sites) - 1, 0};
}

void Call::finish() {
  if (!unread_sink_) return;
  unread_sink_ = false;
  raise_fault(kImmediateFaults);
}

void Call::raise_fault(FaultBlockIndex index) {
  const Memory<FaultBlock> block = backend().fault_blocks().plus(index);
  FaultBlock found;
  backend().download(&found, block, sizeof found, runtime_.stream);
  if (found.owner == 0) return;
  const FaultRecord record = found.record;
  backend().zero(block, sizeof found, runtime_.stream);
  // The second download only waits until the block is cleared, since the next call may use another
  // stream.
  backend().download(&found, block, sizeof found, runtime_.stream);
  const FaultSite& site = index == kImmediateFaults ? runtime_.immediate_sites[record.site]
                                                    : runtime_.deferred_sites[record.site];
  site.raise({site, record.position, record.value, record.detail, record.step});
}

}  // namespace logitkit
