#include "support/backend.h"

#include <algorithm>
#include <cmath>

#include "core/device_types.h"
#include "rules/number.h"

namespace logitkit::test {
namespace {

DeviceType device_under_test = DeviceType::kCpu;

}  // namespace

Allocator Backend::allocator() const { return backend_of(device()).allocator(); }

std::vector<Backend> all_backends(decltype(Backend::has_kernel) has_kernel) {
  std::vector<Backend> backends;
  const Info facts = info();
  for (const std::string& target : facts.simd_targets) {
    backends.push_back({target, DeviceType::kCpu, has_kernel});
  }
  for (size_t number = 1; number < std::size(kDeviceTypes); ++number) {
    const auto type = static_cast<DeviceType>(number);
    if (type == DeviceType::kMetal ? launcher_of({type}) != nullptr
                                   : find_backend(type) != nullptr) {
      backends.push_back({kDeviceTypes[number].name, type, has_kernel});
    }
  }
  if (launcher_of(kMetalWithoutKernels) != nullptr) {
    backends.push_back(
        {"metal_through_cpu", DeviceType::kMetal, has_kernel, kMetalWithoutKernels.index});
  }
  return backends;
}

std::vector<Backend> one_backend_a_device(decltype(Backend::has_kernel) has_kernel) {
  std::vector<Backend> backends = all_backends(has_kernel);
  const auto is_cpu = [](const Backend& backend) { return backend.is_cpu(); };
  backends.erase(std::remove_if(backends.begin() + 1, backends.end(), is_cpu), backends.end());
  return backends;
}

void BackendTest::SetUp() {
  const Backend& backend = GetParam();
  device_under_test = backend.type;
  const auto device_names = find_backend(backend.type)->device_names;
  if (device_names != nullptr && device_names().empty()) {
    GTEST_SKIP() << "this machine has no " << backend << " device";
  }
  context_.emplace(backend.options());
  // Kernels that fail their self-test would pass every case through the CPU.
  ASSERT_FALSE(backend.device() == Device::metal() &&
               info().metal_fallback.find("on metal:0,") != std::string::npos)
      << info().metal_fallback;
  if (backend.has_kernel != nullptr && !backend.has_kernel(*runtime_of(*context_).backend)) {
    GTEST_SKIP() << backend << " lacks this suite's kernel";
  }
}

void BackendTest::TearDown() { device_under_test = DeviceType::kCpu; }

bool tests_metal() { return device_under_test == DeviceType::kMetal; }

DType usable(DType dtype) {
  if (tests_metal() && dtype == DType::kFloat64) return DType::kFloat32;
  return tests_metal() && dtype == DType::kComplex128 ? DType::kComplex64 : dtype;
}

const DType (&float_types())[4] {
  using enum DType;
  static constexpr DType kAll[] = {kFloat32, kFloat16, kBFloat16, kFloat64};
  static constexpr DType kNarrow[] = {kFloat32, kFloat16, kBFloat16, kFloat32};
  return tests_metal() ? kNarrow : kAll;
}

Tensor BackendTest::empty(const Dims& shape, DType dtype, const Placement& placement) {
  return {device(), dtype, shape, placement};
}

Tensor BackendTest::floats(const std::vector<double>& values, const Dims& shape, DType dtype,
                           const Placement& placement) {
  Tensor tensor = empty(shape, dtype, placement);
  tensor.set(values);
  return tensor;
}

Tensor BackendTest::ids(const std::vector<int64_t>& values, const Dims& shape, DType dtype,
                        const Placement& placement) {
  Tensor tensor = empty(shape, dtype, placement);
  tensor.set_integers(values);
  return tensor;
}

::testing::AssertionResult all_within(const std::vector<double>& actual,
                                      const std::vector<double>& expected,
                                      const std::vector<double>& tolerances) {
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (size_t i = 0; i < actual.size(); ++i) {
    const double a = actual[i];
    const double e = expected[i];
    const bool matches =
        std::isfinite(e) ? std::abs(a - e) <= tolerances[i] : a == e || (a != a && e != e);
    if (!matches) {
      return ::testing::AssertionFailure()
             << "value " << i << " is " << a << ", not " << e << " within " << tolerances[i];
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult all_close(const std::vector<double>& actual,
                                     const std::vector<double>& expected, double relative) {
  std::vector<double> tolerances = expected;
  for (double& tolerance : tolerances) tolerance = relative * std::abs(tolerance);
  return all_within(actual, expected, tolerances);
}

double rounded(double value, DType dtype) {
  return visit_float(dtype,
                     [&](auto type) -> double { return widen(narrow<decltype(type)>(value)); });
}

double ulp(double value, DType dtype) {
  const bool half = dtype == DType::kFloat16;
  const bool wide = dtype == DType::kFloat64;
  const int bits = wide ? 52 : dtype == DType::kFloat32 ? 23 : half ? 10 : 7;
  const int lowest = wide ? -1022 : half ? -14 : -126;
  return std::isfinite(value) ? std::ldexp(1.0, std::max(std::ilogb(value), lowest) - bits) : 0;
}

}  // namespace logitkit::test
