// One call from Python. An operator's binding reads its arguments by name, asks for its results,
// and runs the C++ function:
//
//   const Binding kSoftmax("softmax", [](Invocation& call) {
//     call.run(softmax, call.input("input"), call.output("out"), call.get<int>("dim"));
//   });
//
// The names are those of the operator's Definition in the package (_definition.py).
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "logitkit/context.h"
#include "module.h"
#include "ops/output.h"

namespace logitkit::python {

class Invocation;

// Define one at namespace scope for each operator, and one called "<name>_backward" for its
// gradients.
struct Binding {
  Binding(const char* name, void (*body)(Invocation& call));
};

// What an argument must be for the extension to read it without help from the package.
enum class Form : uint8_t { kArray, kInteger, kAxis, kNumber, kFlag, kText, kDType, kAny, kOutput };

struct Parameter {
  std::string name;
  Form form;
  bool is_optional;
  // An array that may also be one number has a second parameter for the number, since torch's
  // schemas have no unions. This is its index, or -1.
  int number_index;
};

struct Signature {
  std::string op;  // As errors name it.
  std::vector<Parameter> parameters;
  std::vector<std::string> results;
};

struct OutputOptions {
  std::optional<DType> dtype{};  // For an output that may have several.
  bool keepdim = false;
  Dims shape{};  // The sizes that the caller chooses.
};

class Invocation {
 public:
  static constexpr size_t kMostParameters = 40;
  static constexpr size_t kMostArrays = 18;  // They are the first parameters.
  static constexpr size_t kMostResults = 8;

  // `arguments` has one for each parameter. The first decides the results' library and device.
  Invocation(const Signature& signature, PyObject* const* arguments)
      : signature_(signature), arguments_(arguments) {}

  const char* op() const { return signature_.op.c_str(); }
  const char* first_name() const { return signature_.parameters[0].name.c_str(); }
  bool has_tensors() const;

  // Arguments. None is an empty optional, and a false flag.
  nb::handle object(std::string_view name) { return arguments_[index_of(name)]; }
  const ConstView& input(std::string_view name) { return view_at(index_of(name)); }
  std::optional<ConstView> optional_input(std::string_view name);
  bool flag(std::string_view name) { return object(name).ptr() == Py_True; }
  std::optional<DType> dtype(std::string_view name);
  std::string_view text(std::string_view name);
  template <class T>
  T get(std::string_view name) {
    return nb::cast<T>(object(name));
  }
  template <class T>
  std::optional<T> optional(std::string_view name) {
    const nb::handle value = object(name);
    return value.is_none() ? std::nullopt : std::optional(nb::cast<T>(value));
  }
  template <class T>
  std::optional<std::variant<T, ConstView>> number_or_input(std::string_view name) {
    const size_t index = index_of(name);
    if (arguments_[index] != Py_None) return view_at(index);
    const nb::handle number = arguments_[signature_.parameters[index].number_index];
    if (number.is_none()) return {};
    // A seed or a step arrives as the int64 with the same bits.
    return static_cast<T>(nb::cast<std::conditional_t<std::is_integral_v<T>, int64_t, T>>(number));
  }

  // Reads `array` in place of an argument, such as a converted copy of it.
  void replace(std::string_view name, nb::object array);

  // Returns a placeholder for a result, which is allocated once the operator knows its shape. A
  // result that is never requested is None.
  View output(std::string_view name, const OutputOptions& options = {});
  // The same for a backward binding. Its results are called "<argument>_grad".
  View gradient(std::string_view name);
  // The gradient of a first argument that was not saved. Its layout is in the arguments "shape" and
  // "order", and its dtype is that of "upstream".
  View gradient_of_unsaved();
  void set_result(std::string_view name, nb::object value);

  // Calls `function(context, arguments...)`. The GIL is held until the last result is allocated,
  // and is released for the rest of the call.
  template <class Function, class... Arguments>
  void run(const Function& function, const Arguments&... arguments) {
    const Running running(*this);
    function(running.context, arguments...);
  }

  // For an operator that reads its input to find a result's shape, as one with a mask does.
  void release_gil_at_once() { releases_gil_at_once_ = true; }

  // For the entry points in operator.cpp.
  const ConstView& view_at(size_t index);
  // In a backward call bad ids are skipped silently, because the forward call has reported them.
  void discard_faults() { discards_faults_ = true; }
  // None, the one result, or a tuple of them.
  nb::object take_results();

 private:
  struct Output final : PendingOutput {
    View allocate(DType dtype, const Dims& shape, const Dims& strides) override;

    Invocation* call = nullptr;
    bool is_gradient = false;
    nb::object value;
  };

  struct Running {
    explicit Running(Invocation& invocation);
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running();

    Invocation& call;
    Context& context;
  };

  size_t index_of(std::string_view name);
  Output& result(std::string_view name);
  void note_size(const ConstView& view);
  void release_gil();
  void acquire_gil();

  const Signature& signature_;
  PyObject* const* arguments_;
  size_t last_index_ = 0;
  std::optional<ConstView> views_[kMostArrays];
  std::vector<nb::object> replacements_;
  Output outputs_[kMostResults];
  int pending_outputs_ = 0;
  PyThreadState* released_gil_ = nullptr;
  bool releases_gil_at_once_ = false;
  bool is_tiny_ = true;
  bool discards_faults_ = false;
};

}  // namespace logitkit::python
