// Matmuls through the CBLAS interface, which on macOS is Accelerate's. The library chooses its own
// threads. Its two functions are declared here, so that a build needs none of its files.
#include <cstdint>
#include <utility>

#include "backends/cpu/matmul/providers.h"
#include "core/matrix.h"
#include "core/shared_library.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit::cpu {
namespace {

// The values of CBLAS_ORDER and CBLAS_TRANSPOSE.
constexpr int kRowMajor = 101;
constexpr int kAsItIs = 111;
constexpr int kTransposed = 112;

template <class T>
using Gemm = void(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha,
                  const T* a, int a_pitch, const T* b, int b_pitch, T beta, T* out, int out_pitch);

struct Functions {
  Gemm<float>* float32 = nullptr;
  Gemm<double>* float64 = nullptr;
};

const Functions& cblas() {
  static const Functions functions = [] {
#ifdef LOGITKIT_CBLAS
    const SharedLibrary library(LOGITKIT_CBLAS);
    return Functions{library.find<Gemm<float>>("cblas_sgemm"),
                     library.find<Gemm<double>>("cblas_dgemm")};
#else
    return Functions{};
#endif
  }();
  return functions;
}

int as_int(int64_t size) {
  if (std::in_range<int>(size)) return static_cast<int>(size);
  throw DeviceError(
      {.op = "CBLAS", .argument = "matmul", .value = size},
      text("a matrix has the size or stride ", size, ", which does not fit 32 bits."));
}

template <class T>
void call_gemm(Gemm<T>* gemm, const Product& product) {
  const auto order = [](const ConstView& m) { return is_row_major(m) ? kAsItIs : kTransposed; };
  gemm(kRowMajor, order(product.a), order(product.b), as_int(product.out.shape[0]),
       as_int(product.out.shape[1]), as_int(product.a.shape[1]), 1,
       static_cast<const T*>(product.a.data), as_int(pitch_of(product.a)),
       static_cast<const T*>(product.b.data), as_int(pitch_of(product.b)),
       product.accumulate ? 1 : 0, static_cast<T*>(product.out.data),
       as_int(pitch_of(product.out)));
}

class Cblas final : public Matmul {
 public:
  bool supports(DType operands, DType out) const override {
    return operands == out && (out == DType::kFloat32 || out == DType::kFloat64);
  }

  void multiply(const Product& product) override {
    if (product.out.dtype == DType::kFloat32) return call_gemm(cblas().float32, product);
    call_gemm(cblas().float64, product);
  }
};

}  // namespace

bool has_cblas() { return cblas().float32 != nullptr && cblas().float64 != nullptr; }

std::unique_ptr<Matmul> make_cblas() { return std::make_unique<Cblas>(); }

}  // namespace logitkit::cpu
