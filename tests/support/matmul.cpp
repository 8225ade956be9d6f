#include "support/matmul.h"

#include <gtest/gtest.h>

#include <vector>

#include "core/matrix.h"
#include "core/overlap.h"
#include "rules/number.h"
#include "support/tensor.h"

#if LOGITKIT_WITH_CUDA
#include "backends/cuda/status.h"
#endif

namespace logitkit::test {
namespace {

double element(const ConstView& m, int64_t i, int64_t j) {
  return load_float<double>(m.data, m.dtype, i * m.strides[0] + j * m.strides[1]);
}

void multiply_on_host(const Product& product) {
  const View& out = product.out;
  for (int64_t i = 0; i < out.shape[0]; ++i) {
    for (int64_t j = 0; j < out.shape[1]; ++j) {
      double sum = product.accumulate ? element(out, i, j) : 0;
      for (int64_t k = 0; k < product.a.shape[1]; ++k) {
        sum += element(product.a, i, k) * element(product.b, k, j);
      }
      store_float(out.data, out.dtype, i * out.strides[0] + j, sum);
    }
  }
}

void multiply_copies(const Product& product) {
  logitkit::Backend& device = backend_of(product.out.device);
  Product copy = product;
  const auto download = [&](auto& m) {
    const int64_t last = (m.shape[0] - 1) * m.strides[0] + (m.shape[1] - 1) * m.strides[1];
    std::vector<char> bytes((last + 1) * dtype_size(m.dtype));
    device.download(bytes.data(), memory_of(m), bytes.size(), product.stream);
    m.data = bytes.data();
    return bytes;
  };
  const std::vector<char> copies[] = {download(copy.a), download(copy.b), download(copy.out)};
  multiply_on_host(copy);
  device.upload(memory_of(product.out), copies[2].data(), copies[2].size(), product.stream);
}

#if __has_include("standin/runtime.h")

constexpr bool kCapturable = true;

void multiply_on_gpu(const Product& product) {
  if (product.out.device.type != DeviceType::kCuda) return multiply_copies(product);
  const cudaLaunchConfig_t config{.stream = static_cast<cudaStream_t>(product.stream)};
  cuda::check_status(standin::launch(config, [product] { multiply_on_host(product); }), "multiply");
}

#else

constexpr bool kCapturable = false;

void multiply_on_gpu(const Product& product) { multiply_copies(product); }

#endif

}  // namespace

bool PlainMatmul::is_capturable() { return kCapturable; }

bool PlainMatmul::supports(DType operands, DType out) const {
  return dtype_size(operands) > 2 || (out == operands ? half_to_half_ : half_to_float_);
}

void PlainMatmul::multiply(const Product& product) {
  const ConstView out = product.out;
  for (const ConstView& operand : {product.a, product.b}) {
    ASSERT_TRUE(is_row_major(operand) || is_row_major(transposed(operand)));
    ASSERT_FALSE(overlaps(operand, out, out.device.type != DeviceType::kMetal));
  }
  ASSERT_TRUE(is_row_major(out));
  ASSERT_EQ(product.a.dtype, product.b.dtype);
  ASSERT_TRUE(supports(product.a.dtype, out.dtype));
  const int64_t depth = product.a.shape[1];
  ASSERT_TRUE(product.a.shape == Dims({out.shape[0], depth}));
  ASSERT_TRUE(product.b.shape == Dims({depth, out.shape[1]}));
  ASSERT_GT(out.shape[0] * out.shape[1] * depth, 0);
  multiplications_ += out.shape[0] * out.shape[1] * depth;
  shapes_.insert({out.shape[0], out.shape[1], depth});
  (out.device == Device{} ? multiply_on_host : multiply_on_gpu)(product);
}

}  // namespace logitkit::test
