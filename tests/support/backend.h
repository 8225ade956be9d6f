// One list of cases for every back end: each SIMD target of this processor, and each other device
// of this build. For CUDA and Metal that is a GPU or a host stand-in.
#pragma once

#include <backend.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "logitkit/logitkit.h"
#include "support/metal.h"
#include "support/tensor.h"

namespace logitkit::test {

inline constexpr double kInf = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr DType kIdTypes[] = {DType::kInt8,  DType::kUInt8,  DType::kInt16, DType::kUInt16,
                                     DType::kInt32, DType::kUInt32, DType::kInt64, DType::kUInt64};

struct Backend {
  std::string name;  // A SIMD target, or the name of a device other than the CPU.
  DeviceType type = DeviceType::kCpu;
  // Whether the back end has the kernel that the suite tests.
  bool (*has_kernel)(const logitkit::Backend&) = nullptr;
  int index = 0;

  bool is_cpu() const { return type == DeviceType::kCpu; }
  Device device() const { return {type, index}; }
  ContextOptions options() const {
    return {.device = device(),
            .simd_target = is_cpu() ? name : "",
            .metal_launcher = launcher_of(device())};
  }
  // The one that a context has by default.
  Allocator allocator() const;
  friend std::ostream& operator<<(std::ostream& out, const Backend& backend) {
    return out << backend.name;
  }
};

std::vector<Backend> all_backends(decltype(Backend::has_kernel) has_kernel = nullptr);
// The best SIMD target, and each other device.
std::vector<Backend> one_backend_a_device(decltype(Backend::has_kernel) has_kernel);

class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  // Skips, saying so, if the machine lacks the device or its back end lacks the suite's kernel.
  void SetUp() override;
  void TearDown() override;

  Context& context() { return *context_; }
  static Device device() { return GetParam().device(); }
  static bool on_gpu() { return !GetParam().is_cpu(); }
  static bool on_cuda() { return GetParam().type == DeviceType::kCuda; }

  static Tensor empty(const Dims& shape, DType dtype = DType::kFloat32,
                      const Placement& placement = {});
  static Tensor floats(const std::vector<double>& values, const Dims& shape,
                       DType dtype = DType::kFloat32, const Placement& placement = {});
  static Tensor ids(const std::vector<int64_t>& values, const Dims& shape,
                    DType dtype = DType::kInt64, const Placement& placement = {});

 private:
  std::optional<Context> context_;
};

// Whether the running test is a BackendTest on Metal.
bool tests_metal();
// `dtype`, or its single-precision kind if the running test is on Metal, which has no float64.
DType usable(DType dtype);
// The four float types, each made usable.
const DType (&float_types())[4];

// Runs every TEST_P of a BackendTest suite on every back end that has `kernel`, a member of
// logitkit::Backend.
#define LK_ON_EVERY_BACKEND(Suite, kernel) LK_INSTANTIATE(Suite, kernel, all_backends)

// For costly suites about what all SIMD targets share.
#define LK_ON_EVERY_DEVICE(Suite, kernel) LK_INSTANTIATE(Suite, kernel, one_backend_a_device)

#define LK_INSTANTIATE(Suite, kernel, list)                                                        \
  INSTANTIATE_TEST_SUITE_P(                                                                        \
      On, Suite,                                                                                   \
      ::testing::ValuesIn(::logitkit::test::list(                                                  \
          [](const ::logitkit::Backend& backend) { return backend.kernel.function != nullptr; })), \
      ::testing::PrintToStringParamName())

// The error that `action` throws. If it throws none, the test fails.
template <class ErrorType, class Action>
ErrorType error_of(const Action& action) {
  try {
    action();
  } catch (const ErrorType& error) {
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return ErrorType({}, "nothing was thrown");
}

template <class ErrorType, class Action>
std::string message_of(const Action& action) {
  return error_of<ErrorType>(action).what();
}

// Each value is within `relative` of the expected one. NaN, infinities and 0 must match exactly.
::testing::AssertionResult all_close(const std::vector<double>& actual,
                                     const std::vector<double>& expected, double relative = 1e-5);

// The same, with an absolute tolerance for each value.
::testing::AssertionResult all_within(const std::vector<double>& actual,
                                      const std::vector<double>& expected,
                                      const std::vector<double>& tolerances);

double rounded(double value, DType dtype);
// The distance between the dtype's numbers at `value`.
double ulp(double value, DType dtype);

}  // namespace logitkit::test
