#include "arrays.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "core/dtype.h"
#include "core/text.h"
#include "logitkit/error.h"
#include "metal.h"

namespace logitkit::python {
namespace {

// What a NumPy array's `__array_struct__` capsule points to.
struct ArrayInterface {
  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  Py_intptr_t* shape;
  Py_intptr_t* byte_strides;
  void* data;
};
constexpr int kNativeByteOrder = 0x200;

// What a tensor type's `__dlpack_c_exchange_api__` capsule points to, in DLPack 1.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  void* unused[4];
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** out);
};

const ExchangeApi* exchange_api = nullptr;

struct Source {
  const char* op;
  const char* argument;
  nb::handle object;

  template <class ErrorType = ValueError>
  [[noreturn]] void fail(const std::string& value, const std::string& why) const {
    throw ErrorType({.op = op, .argument = argument, .value = value}, text(argument, why));
  }

  std::string attribute(const char* name) const {
    const nb::object value = object.attr(name);
    return nb::str(nb::handle(value)).c_str();
  }

  DType require(std::optional<DType> dtype) const {
    if (dtype) return *dtype;
    const std::string name = attribute("dtype");
    fail<TypeError>(name, text(" has the dtype ", name, ", which logitkit does not read."));
  }

  // On macOS NumPy's sizes are `long`, and DLPack's are `long long`.
  template <class Size>
  Dims shape(const Size* sizes, int rank) const {
    if (rank > kMaxRank) {
      fail(attribute("shape"), text(" has ", rank, " axes; at most ", kMaxRank, " are supported."));
    }
    Dims dims;
    for (int axis = 0; axis < rank; ++axis) dims.push_back(sizes[axis]);
    return dims;
  }
};

// `kind` is NumPy's letter for the kind of number, and `size` is in bytes.
std::optional<DType> find_dtype(char kind, int size) {
  constexpr std::string_view kKinds = "biuiuiuiuf-ffccf";  // The letter of each DType.
  for (size_t i = 0; i < kKinds.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (kKinds[i] == kind && dtype_size(dtype) == size) return dtype;
  }
  return {};
}

// NumPy knows the types of ml_dtypes only by name.
std::optional<DType> find_extension_dtype(const std::string& name) {
  if (name == "bfloat16") return DType::kBFloat16;
  if (name.starts_with("float8")) return DType::kFloat8;
  return {};
}

std::optional<DType> find_dtype(nb::dlpack::dtype type) {
  constexpr std::string_view kKinds = "iuf--cbffffffff";  // The letter of each DLPack type code.
  if (type.lanes != 1 || type.bits % 8 != 0 || type.code >= kKinds.size()) return {};
  if (type.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat)) return DType::kBFloat16;
  return find_dtype(kKinds[type.code], type.bits / 8);
}

View read_numpy(const Source& source) {
  static const nb::handle name = PyUnicode_InternFromString("__array_struct__");
  const nb::object capsule = source.object.attr(name);
  const auto& array = *static_cast<ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  std::optional<DType> dtype = find_dtype(array.kind, array.item_size);
  bool native = (array.flags & kNativeByteOrder) != 0;
  if (!dtype) dtype = find_extension_dtype(source.attribute("dtype"));
  View view{array.data, source.require(dtype), source.shape(array.shape, array.rank)};
  for (int axis = 0; axis < array.rank; ++axis) {
    const int64_t stride = view.shape[axis] > 1 ? array.byte_strides[axis] : 0;
    native = native && stride % array.item_size == 0;
    view.strides.push_back(array.byte_strides[axis] / array.item_size);
  }
  if (!native) {
    source.fail(source.attribute("dtype"),
                " must have this machine's byte order, and strides of whole elements.");
  }
  return view;
}

void find_exchange_api(const Source& source) {
  const nb::object capsule =
      nb::getattr(source.object.type(), "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    exchange_api =
        static_cast<ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  if (exchange_api == nullptr || exchange_api->major_version != 1) {
    exchange_api = nullptr;
    source.fail<TypeError>("Tensor", " is a tensor of a torch older than 2.10. Upgrade torch.");
  }
}

View read_tensor(const Source& source) {
  if (exchange_api == nullptr) find_exchange_api(source);
  nb::dlpack::dltensor tensor;
  if (exchange_api->describe(source.object.ptr(), &tensor) != 0) {
    const nb::python_error cause;
    const std::string why = nb::str(cause.value()).c_str();
    source.fail<TypeError>(source.attribute("dtype"), text(" cannot be read as dense memory: ",
                                                           why.substr(0, why.find('\n'))));
  }
  View view{static_cast<char*>(tensor.data) + tensor.byte_offset,
            source.require(find_dtype(tensor.dtype)), source.shape(tensor.shape, tensor.ndim)};
  view.strides = tensor.strides != nullptr ? source.shape(tensor.strides, tensor.ndim)
                                           : contiguous_strides(view.shape);
  if (tensor.device.device_type == nb::device::cuda::value) {
    view.device = Device::cuda(tensor.device.device_id);
  } else if (tensor.device.device_type == nb::device::metal::value || cpu_stands_in_for_metal) {
    locate_on_metal(source.object, view);
  } else if (tensor.device.device_type != nb::device::cpu::value &&
             tensor.device.device_type != nb::device::cuda_host::value) {
    const std::string device = source.attribute("device");
    source.fail(device, text(" is on ", device, ", but logitkit serves cpu, cuda and mps."));
  }
  return view;
}

}  // namespace

nb::handle numpy_array_type() {
  static nb::handle numpy;
  static nb::handle type;
  if (!type) type = nb::object(imported(numpy, "numpy").attr("ndarray")).release();
  return type;
}

bool is_numpy_array(nb::handle object) {
  auto* const type = reinterpret_cast<PyTypeObject*>(numpy_array_type().ptr());
  return PyObject_TypeCheck(object.ptr(), type) != 0;
}

View read_array(const char* op, const char* argument, nb::handle object) {
  const Source source{op, argument, object};
  return is_numpy_array(object) ? read_numpy(source) : read_tensor(source);
}

nb::tuple as_tuple(const Dims& dims, int64_t factor) {
  nb::list numbers;
  for (const int64_t number : dims) numbers.append(number * factor);
  return nb::tuple(numbers);
}

void* current_torch_stream(Device device) {
  void* stream = nullptr;
  if (exchange_api->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace logitkit::python
