// The two Python functions of each operator. `run` calls its binding. `call` first decides whether
// it may: if an argument must be converted, or torch's dispatcher must see the call, it passes the
// call on to the package. It decides here because in Python the questions would take longer than a
// small kernel.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <stdexcept>

#include "arrays.h"
#include "core/dtype.h"
#include "core/layout.h"
#include "interpreter_exit.h"
#include "invocation.h"
#include "logitkit/error.h"
#include "torch.h"

namespace logitkit::python {
namespace {

using Body = void (*)(Invocation&);
using Arguments = std::array<PyObject*, Invocation::kMostParameters>;

// Python 3.10's stable ABI lacks this function, so there nanobind's back end supplies it.
#ifdef Py_LIMITED_API
constexpr auto kVectorcall = nb::detail::vectorcall;
#else
constexpr auto kVectorcall = PyObject_Vectorcall;
#endif

// It is never destroyed: a deferred error uses its name, and Python may have ended first.
struct Operator {
  Signature signature;
  std::vector<nb::object> keywords;  // The parameters' names, interned.
  Body body;
  nb::object general;
  bool is_backward;
  // Under autocast, the package takes calls whose first argument's elements have at most this many
  // bytes.
  int autocast_bytes;
  // How many of the first arguments have a gradient.
  size_t num_gradients;
  // Takes a finished call's arguments and results, and adds it to autograd's graph. It is null
  // until the package has set it.
  nb::object recorder{};
};

std::map<std::string, Body>& bodies() {
  static std::map<std::string, Body> all;
  return all;
}

size_t find_keyword(const Operator& op, nb::handle keyword, size_t guess) {
  const size_t count = op.keywords.size();
  for (size_t tried = 0, i = guess; tried < count; ++tried, ++i) {
    if (i == count) i = 0;
    if (op.keywords[i].is(keyword)) return i;
  }
  for (size_t i = 0; i < count; ++i) {
    if (op.keywords[i].equal(keyword)) return i;
  }
  throw std::logic_error(op.signature.op + " has no parameter " + nb::str(keyword).c_str());
}

// Puts the arguments of a vectorcall in the order of the parameters. A missing one is None.
void arrange(const Operator& op, PyObject* const* given, Py_ssize_t num_positional,
             PyObject* keywords, Arguments& arguments) {
  const std::vector<Parameter>& parameters = op.signature.parameters;
  if (num_positional > std::ssize(parameters)) throw std::logic_error("too many arguments");
  std::fill_n(arguments.begin(), parameters.size(), Py_None);
  std::copy_n(given, num_positional, arguments.begin());
  size_t index = 0;
  for (Py_ssize_t i = 0; keywords != nullptr && i < NB_TUPLE_GET_SIZE(keywords); ++i) {
    index = find_keyword(op, NB_TUPLE_GET_ITEM(keywords, i), index);
    PyObject* const value = given[num_positional + i];
    const int number_index = parameters[index].number_index;
    const bool is_number = number_index >= 0 && (PyFloat_CheckExact(value) || PyLong_Check(value));
    arguments[is_number ? number_index : index] = value;
  }
}

bool is_int_of(PyObject* value, int bits) {
  if (!PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const int64_t sign = PyLong_AsLongLongAndOverflow(value, &overflow) >> (bits - 1);
  return overflow == 0 && (sign == 0 || sign == -1);
}

// `torch` is null in a call on NumPy arrays.
bool is_plain_setting(Form form, PyObject* value, const Torch* torch) {
  switch (form) {
    case Form::kInteger:
      return is_int_of(value, 64);
    case Form::kAxis:
      return is_int_of(value, 32);
    case Form::kNumber:
      return PyFloat_CheckExact(value) || is_int_of(value, 64);
    case Form::kFlag:
      return PyBool_Check(value);
    case Form::kText:
      return PyUnicode_CheckExact(value);
    case Form::kDType:
      return torch != nullptr &&
             std::any_of(&torch->dtypes[static_cast<int>(DType::kFloat16)],
                         &torch->dtypes[static_cast<int>(DType::kFloat64) + 1],
                         [&](const nb::object& dtype) { return dtype.is(value); });
    default:
      return form == Form::kAny;
  }
}

// Whether the memory of a tensor of plain type holds its values. A tensor of lazy zeros has none.
bool holds_its_values(const Torch& torch, nb::handle tensor, const ConstView& view) {
  return (view.data != nullptr || element_count(view.shape) == 0) &&
         !torch.is_lazy(tensor, view.dtype);
}

bool is_plain_array(Invocation& call, size_t index, nb::handle array, const Torch* torch) {
  if (torch != nullptr ? !torch->has_plain_type(array) : !array.type().is(numpy_array_type())) {
    return false;
  }
  try {
    const ConstView& view = call.view_at(index);
    const auto alignment = static_cast<uintptr_t>(std::min(dtype_size(view.dtype), 8));
    return (reinterpret_cast<uintptr_t>(view.data) & (alignment - 1)) == 0 &&
           view.device == call.view_at(0).device &&
           (torch == nullptr || holds_its_values(*torch, array, view));
  } catch (const Error&) {
    return false;  // The package converts the array, or words a better error.
  }
}

enum class Route : uint8_t { kRun, kRecord, kGeneral };

Route choose_route(const Operator& op, const Arguments& arguments, Invocation& call) {
  const Torch* torch = call.has_tensors() ? loaded_torch() : nullptr;
  if (torch != nullptr && (torch->is_intercepting() || torch->is_in_forward_mode())) {
    return Route::kGeneral;
  }
  const bool may_record =
      torch != nullptr && (op.num_gradients > 0 || op.is_backward) && torch->is_grad_enabled();
  Route route = Route::kRun;
  for (size_t i = 0; i < op.signature.parameters.size(); ++i) {
    const Parameter& parameter = op.signature.parameters[i];
    PyObject* const value = arguments[i];
    if (value == Py_None) {
      const int number = parameter.number_index;
      const bool is_number = number >= 0 && arguments[number] != Py_None;
      if (!parameter.is_optional && !is_number && parameter.form != Form::kFlag) {
        return Route::kGeneral;
      }
    } else if (parameter.form != Form::kArray) {
      if (!is_plain_setting(parameter.form, value, torch)) return Route::kGeneral;
    } else if (!is_plain_array(call, i, value, torch)) {
      return Route::kGeneral;
    } else if (may_record && !is_integer(call.view_at(i).dtype) && torch->requires_grad(value)) {
      if (i >= op.num_gradients || !op.recorder) return Route::kGeneral;
      route = Route::kRecord;
    }
  }
  const bool may_autocast =
      torch != nullptr && dtype_size(call.view_at(0).dtype) <= op.autocast_bytes;
  return may_autocast && torch->is_autocasting() ? Route::kGeneral : route;
}

nb::object as_tuple(const Operator& op, const Arguments& arguments) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(op.keywords)));
  if (!tuple) throw nb::python_error();
  for (size_t i = 0; i < op.keywords.size(); ++i) {
    NB_TUPLE_SET_ITEM(tuple.ptr(), i, Py_NewRef(arguments[i]));
  }
  return tuple;
}

template <bool kChoosesRoute>
PyObject* enter(PyObject* self, PyObject* const* given, Py_ssize_t num_positional,
                PyObject* keywords) {
  const auto& op = *static_cast<const Operator*>(PyCapsule_GetPointer(self, nullptr));
  protect_thread_at_exit();
  try {
    Arguments arguments;
    arrange(op, given, num_positional, keywords, arguments);
    Invocation call(op.signature, arguments.data());
    const Route route = kChoosesRoute ? choose_route(op, arguments, call) : Route::kRun;
    if (route == Route::kGeneral) {
      return kVectorcall(op.general.ptr(), given, num_positional, keywords);
    }
    // The last parameter of an operator with gradients is the flag `is_recorded`.
    if (route == Route::kRecord) arguments[op.keywords.size() - 1] = Py_True;
    if (op.is_backward) call.discard_faults();
    op.body(call);
    nb::object results = call.take_results();
    if (route == Route::kRecord) {
      results = call_python(op.recorder, as_tuple(op, arguments), results);
    }
    return results.release().ptr();
  } catch (...) {
    set_python_error();
    return nullptr;
  }
}

template <bool kChoosesRoute>
nb::object function_of(const nb::capsule& op) {
  static PyMethodDef method{
      kChoosesRoute ? "call" : "run",
      reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(enter<kChoosesRoute>)),
      METH_FASTCALL | METH_KEYWORDS, nullptr};
  return nb::steal(PyCFunction_New(&method, op.ptr()));
}

Form parse_form(const std::string& name) {
  constexpr std::string_view kNames[] = {"array", "integer", "axis", "number", "flag",
                                         "text",  "dtype",   "any",  "output"};
  return static_cast<Form>(std::find(std::begin(kNames), std::end(kNames), name) - kNames);
}

// `parameters` maps each name to its Kind (_kinds.py).
std::pair<nb::object, nb::object> define(const std::string& binding, const std::string& name,
                                         const nb::dict& parameters,
                                         const std::vector<std::string>& results,
                                         const nb::object& general, int autocast_bytes,
                                         size_t num_gradients) {
  if (!bodies().contains(binding)) throw std::logic_error("no Binding is called " + binding);
  auto op = std::make_unique<Operator>(Operator{.signature = {name, {}, results},
                                                .keywords = {},
                                                .body = bodies()[binding],
                                                .general = general,
                                                .is_backward = binding.ends_with("_backward"),
                                                .autocast_bytes = autocast_bytes,
                                                .num_gradients = num_gradients});
  std::vector<Parameter>& all = op->signature.parameters;
  for (const auto [key, kind] : parameters) {
    const Parameter added{nb::cast<std::string>(key),
                          parse_form(nb::cast<std::string>(kind.attr("form"))),
                          nb::cast<bool>(kind.attr("is_optional")), -1};
    for (Parameter& earlier : all) {
      if (earlier.name + "_number" == added.name) earlier.number_index = std::ssize(all);
    }
    const bool is_array = added.form == Form::kArray || added.form == Form::kOutput;
    if (all.size() >= (is_array ? Invocation::kMostArrays : Invocation::kMostParameters) ||
        results.size() > Invocation::kMostResults) {
      throw std::logic_error(binding + " has more parameters or results than an Invocation holds");
    }
    all.push_back(added);
    op->keywords.push_back(nb::steal(PyUnicode_InternFromString(added.name.c_str())));
  }
  const nb::capsule capsule(op.release());
  return {function_of<true>(capsule), function_of<false>(capsule)};
}

void set_recorder(nb::handle call, const nb::object& recorder) {
  void* const op = PyCapsule_GetPointer(PyCFunction_GetSelf(call.ptr()), nullptr);
  static_cast<Operator*>(op)->recorder = recorder;
}

// Whether a call with these converted arguments can do without torch's dispatcher.
bool are_plain(const nb::args& arguments) {
  protect_thread_at_exit();
  const Torch& torch = *loaded_torch();
  const auto is_plain = [&](nb::handle argument) {
    if (!torch.has_plain_type(argument)) return !nb::isinstance(argument, torch.tensor);
    try {
      return holds_its_values(torch, argument, read_array("", "", argument));
    } catch (const Error&) {
      return false;
    }
  };
  return !torch.is_intercepting() && std::all_of(arguments.begin(), arguments.end(), is_plain);
}

const Bindings kBindings([](nb::module_& module) {
  module.def("define", define, nb::arg("binding"), nb::arg("op"), nb::arg("parameters"),
             nb::arg("results"), nb::arg("general").none(), nb::arg("autocast_bytes"),
             nb::arg("num_gradients"),
             nb::sig("def define(binding: str, op: str, parameters: collections.abc.Mapping[str, "
                     "object], results: collections.abc.Sequence[str], general: object, "
                     "autocast_bytes: int, num_gradients: int) -> tuple["
                     "collections.abc.Callable[..., object], collections.abc.Callable[..., "
                     "object]]"));
  module.def("set_recorder", set_recorder);
  module.def("are_plain", are_plain, nb::sig("def are_plain(*arguments: object) -> bool"));
});

}  // namespace

Binding::Binding(const char* name, Body body) { bodies()[name] = body; }

}  // namespace logitkit::python
