#include "invocation.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "arrays.h"
#include "contexts.h"
#include "core/layout.h"
#include "core/runtime.h"
#include "interpreter_exit.h"
#include "outputs.h"
#include "torch.h"

namespace logitkit::python {
namespace {

// A CPU call on arrays below this size keeps the GIL, as NumPy's functions do. Its kernel takes
// about as long as releasing the GIL and taking it again.
constexpr int64_t kTinyElements = 512;

}  // namespace

bool Invocation::has_tensors() const { return !is_numpy_array(arguments_[0]); }

// Bindings mostly read in the order of the parameters, so the search begins at the last one found.
size_t Invocation::index_of(std::string_view name) {
  const size_t count = signature_.parameters.size();
  for (size_t tried = 0; tried < count; ++tried) {
    if (signature_.parameters[last_index_].name == name) return last_index_;
    if (++last_index_ == count) last_index_ = 0;
  }
  throw std::logic_error(signature_.op + " has no parameter " + std::string(name));
}

Invocation::Output& Invocation::result(std::string_view name) {
  const auto found = std::find(signature_.results.begin(), signature_.results.end(), name);
  if (found != signature_.results.end()) return outputs_[found - signature_.results.begin()];
  throw std::logic_error(signature_.op + " has no result " + std::string(name));
}

const ConstView& Invocation::view_at(size_t index) {
  std::optional<ConstView>& view = views_[index];
  if (view) return *view;
  view = read_array(op(), signature_.parameters[index].name.c_str(), arguments_[index]);
  note_size(*view);
  return *view;
}

std::optional<ConstView> Invocation::optional_input(std::string_view name) {
  const size_t index = index_of(name);
  if (arguments_[index] == Py_None) return {};
  return view_at(index);
}

std::string_view Invocation::text(std::string_view name) { return get<std::string_view>(name); }

// The package has checked that it is one of the four float dtypes.
std::optional<DType> Invocation::dtype(std::string_view name) {
  const nb::handle given = object(name);
  if (given.is_none()) return {};
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (has_tensors() ? given.is(loaded_torch()->dtypes[static_cast<int>(dtype)])
                      : nb::str(dtype_name(dtype)).equal(given.attr("name"))) {
      return dtype;
    }
  }
  return DType::kFloat64;
}

void Invocation::replace(std::string_view name, nb::object array) {
  const size_t index = index_of(name);
  views_[index] = read_array(op(), signature_.parameters[index].name.c_str(), array);
  replacements_.push_back(std::move(array));
}

View Invocation::output(std::string_view name, const OutputOptions& options) {
  Output& output = result(name);
  output.call = this;
  output.chosen_dtype = options.dtype;
  output.keeps_axes = options.keepdim;
  ++pending_outputs_;
  return output.placeholder(options.shape);
}

View Invocation::gradient(std::string_view name) {
  result(name).is_gradient = true;
  return output(name);
}

View Invocation::gradient_of_unsaved() {
  View view{.dtype = input("upstream").dtype, .device = input("upstream").device};
  for (const nb::handle size : object("shape")) view.shape.push_back(nb::cast<int64_t>(size));
  view.strides = contiguous_strides(view.shape);
  if (const nb::handle order = object("order"); !order.is_none()) {
    int64_t stride = 1;
    for (int place = view.rank() - 1; place >= 0; --place) {
      const auto axis = nb::cast<int>(order[place]);
      view.strides[axis] = stride;
      stride *= std::max<int64_t>(view.shape[axis], 1);
    }
  }
  outputs_[0].value = new_array(view, object("upstream"), view.dtype == DType::kFloat8, true);
  note_size(view);
  return view;
}

void Invocation::set_result(std::string_view name, nb::object value) {
  result(name).value = std::move(value);
}

View Invocation::Output::allocate(DType dtype, const Dims& shape, const Dims& strides) {
  call->acquire_gil();
  const ConstView& first = call->view_at(0);
  View view{nullptr, dtype, shape, strides, first.device};
  const bool has_first_dtype = dtype == first.dtype && call->replacements_.empty();
  value = new_array(view, call->arguments_[0], has_first_dtype, is_gradient);
  call->note_size(view);
  if (--call->pending_outputs_ == 0) call->release_gil();
  return view;
}

nb::object Invocation::take_results() {
  const auto take = [&](size_t i) {
    return outputs_[i].value ? std::move(outputs_[i].value) : nb::none();
  };
  const size_t count = signature_.results.size();
  if (count <= 1) return take(0);
  nb::object tuple = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(count)));
  if (!tuple) throw nb::python_error();
  for (size_t i = 0; i < count; ++i) NB_TUPLE_SET_ITEM(tuple.ptr(), i, take(i).release().ptr());
  return tuple;
}

void Invocation::release_gil() {
  if (!is_tiny_) released_gil_ = PyEval_SaveThread();
}

void Invocation::note_size(const ConstView& view) {
  is_tiny_ = is_tiny_ && view.device == Device{} &&
             checked_element_count(view.shape).value_or(kTinyElements) < kTinyElements;
}

void Invocation::acquire_gil() {
  if (released_gil_ == nullptr) return;
  const ExitCheck check;
  PyEval_RestoreThread(std::exchange(released_gil_, nullptr));
}

Invocation::Running::Running(Invocation& invocation)
    : call(invocation), context(prepare_context(call.view_at(0).device, call.has_tensors())) {
  runtime_of(context).discards_faults = call.discards_faults_;
  if (call.pending_outputs_ == 0 || call.releases_gil_at_once_) call.release_gil();
}

// A GPU's workspace goes back to torch's allocator, which knows which streams and graphs use it.
Invocation::Running::~Running() {
  call.acquire_gil();
  Runtime& runtime = runtime_of(context);
  if (runtime.device != Device{} && !runtime.busy) runtime.workspace.release();
}

}  // namespace logitkit::python
