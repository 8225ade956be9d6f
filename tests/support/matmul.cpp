#include "support/matmul.h"

#include <gtest/gtest.h>

#include <vector>

#include "core/matrix.h"
#include "core/overlap.h"
#include "rules/number.h"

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

#if __has_include("standin/runtime.h")

constexpr bool kCapturable = true;

void multiply_on_gpu(const Product& product) {
  const cudaLaunchConfig_t config{.stream = static_cast<cudaStream_t>(product.stream)};
  cuda::check_status(standin::launch(config, [product] { multiply_on_host(product); }), "multiply");
}

#elif LOGITKIT_WITH_CUDA

constexpr bool kCapturable = false;

void multiply_on_gpu(const Product& product) {
  cuda::check_status(cudaDeviceSynchronize(), "wait");
  const auto download = [](const ConstView& m) {
    const int64_t last = (m.shape[0] - 1) * m.strides[0] + (m.shape[1] - 1) * m.strides[1];
    std::vector<char> bytes((last + 1) * dtype_size(m.dtype));
    cuda::check_status(cudaMemcpy(bytes.data(), m.data, bytes.size(), cudaMemcpyDeviceToHost),
                       "download");
    return bytes;
  };
  const std::vector<char> a = download(product.a);
  const std::vector<char> b = download(product.b);
  std::vector<char> out = download(product.out);
  Product copy = product;
  copy.a.data = a.data();
  copy.b.data = b.data();
  copy.out.data = out.data();
  multiply_on_host(copy);
  cuda::check_status(cudaMemcpy(product.out.data, out.data(), out.size(), cudaMemcpyHostToDevice),
                     "upload");
  cuda::check_status(cudaDeviceSynchronize(), "wait");
}

#else

constexpr bool kCapturable = false;

void multiply_on_gpu(const Product& /*product*/) { FAIL() << "this build has no CUDA"; }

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
    ASSERT_FALSE(overlaps(operand, out, true));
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
