#include "support/backend.h"

#include <algorithm>
#include <cmath>

#include <backend.h>
#include "rules/number.h"

namespace logitkit::test {

Allocator Backend::allocator() const { return open_backend(device())->allocator(); }

std::vector<Backend> all_backends() {
  std::vector<Backend> backends;
  const Info facts = info();
  for (const std::string& target : facts.simd_targets) backends.push_back({target});
  if (facts.built_with_cuda) backends.push_back({"cuda"});
  return backends;
}

std::vector<Backend> one_backend_a_device() {
  std::vector<Backend> backends = all_backends();
  const auto is_cpu = [](const Backend& backend) { return !backend.is_cuda(); };
  backends.erase(std::remove_if(backends.begin() + 1, backends.end(), is_cpu), backends.end());
  return backends;
}

void BackendTest::SetUp() {
  static const bool has_gpu = !info().cuda_devices.empty();
  if (on_cuda() && !has_gpu) GTEST_SKIP() << "this machine has no GPU";
  context_.emplace(GetParam().options());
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
