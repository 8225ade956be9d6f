// Matmuls by oneDNN, the usual provider on Linux.
#include "backends/cpu/matmul/providers.h"

#ifdef LOGITKIT_ONEDNN_FOLDER

#include <dnnl.h>

#include <cstdint>
#include <new>

#include "core/matrix.h"
#include "core/shared_library.h"
#include "core/simd_target.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit::cpu {
namespace {

// dnnl_sgemm's prototype, which oneDNN also exports for bfloat16 operands.
template <class T>
using Gemm = dnnl_status_t(char, char, dnnl_dim_t, dnnl_dim_t, dnnl_dim_t, float, const T*,
                           dnnl_dim_t, const T*, dnnl_dim_t, float, float*, dnnl_dim_t);

struct Functions {
  Gemm<float>* float32;
  Gemm<BFloat16>* bfloat16;
  // Null unless oneDNN was built on OpenMP.
  int (*get_threads)();
  void (*set_threads)(int);
};

const Functions& onednn() {
  static const Functions functions = [] {
    const SharedLibrary library(text("libdnnl.so.", DNNL_VERSION_MAJOR), LOGITKIT_ONEDNN_FOLDER);
    // oneDNN emulates bfloat16 on older processors, more slowly than it multiplies float32.
    return Functions{
        library.find<decltype(dnnl_sgemm)>("dnnl_sgemm"),
        kHasAvx512Bf16 ? library.find<Gemm<BFloat16>>("dnnl_gemm_bf16bf16f32") : nullptr,
        library.find<int()>("omp_get_max_threads"), library.find<void(int)>("omp_set_num_threads")};
  }();
  return functions;
}

template <class T>
dnnl_status_t call_gemm(Gemm<T>* gemm, const Product& product) {
  const auto order = [](const ConstView& m) { return is_row_major(m) ? 'N' : 'T'; };
  return gemm(order(product.a), order(product.b), product.out.shape[0], product.out.shape[1],
              product.a.shape[1], 1, static_cast<const T*>(product.a.data), pitch_of(product.a),
              static_cast<const T*>(product.b.data), pitch_of(product.b),
              product.accumulate ? 1 : 0, static_cast<float*>(product.out.data),
              pitch_of(product.out));
}

class OneDnn final : public Matmul {
 public:
  explicit OneDnn(int num_threads) {
    if (onednn().get_threads == nullptr || onednn().set_threads == nullptr) return;
    callers_threads_ = onednn().get_threads();
    onednn().set_threads(num_threads);
  }

  ~OneDnn() override {
    if (callers_threads_ > 0) onednn().set_threads(callers_threads_);
  }

  bool supports(DType operands, DType out) const override {
    const bool has_bfloat16 = operands == DType::kBFloat16 && onednn().bfloat16 != nullptr;
    return out == DType::kFloat32 && (operands == DType::kFloat32 || has_bfloat16);
  }

  void multiply(const Product& product) override {
    const dnnl_status_t status = product.a.dtype == DType::kFloat32
                                     ? call_gemm(onednn().float32, product)
                                     : call_gemm(onednn().bfloat16, product);
    if (status == dnnl_out_of_memory) throw std::bad_alloc();
    if (status == dnnl_success) return;
    const auto number = static_cast<int64_t>(status);
    throw DeviceError({.op = "oneDNN", .argument = "matmul", .value = number},
                      text("a matrix product failed with status ", number, "."));
  }

 private:
  int callers_threads_ = 0;
};

}  // namespace

bool has_onednn() { return onednn().float32 != nullptr; }

std::unique_ptr<Matmul> make_onednn(int num_threads) {
  return std::make_unique<OneDnn>(num_threads);
}

}  // namespace logitkit::cpu

#else

namespace logitkit::cpu {

bool has_onednn() { return false; }

std::unique_ptr<Matmul> make_onednn(int /*num_threads*/) { return nullptr; }

}  // namespace logitkit::cpu

#endif
