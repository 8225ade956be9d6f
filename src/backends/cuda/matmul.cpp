#include "backends/cuda/matmul.h"

#ifdef LOGITKIT_CUBLAS_FOLDER

#include <cublas_v2.h>

#include <cstdint>
#include <map>
#include <mutex>
#include <new>
#include <vector>

#include "core/matrix.h"
#include "core/shared_library.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit::cuda {
namespace {

// The size that NVIDIA advises for Hopper. Given a workspace, cuBLAS allocates none, even in a
// graph.
constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;

// Spelt out, because the header overloads the name.
using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int64_t, int64_t,
                            int64_t, const void*, const void*, cudaDataType, int64_t, const void*,
                            cudaDataType, int64_t, const void*, void*, cudaDataType, int64_t,
                            cublasComputeType_t, cublasGemmAlgo_t);

struct Functions {
  decltype(cublasCreate_v2)* create;
  decltype(cublasSetMathMode)* set_math_mode;
  decltype(cublasSetStream_v2)* set_stream;
  decltype(cublasSetWorkspace_v2)* set_workspace;
  decltype(cublasGetStatusName)* status_name;
  Gemm* gemm;  // The newest of these functions, so if it was found, all were.
};

const Functions& cublas() {
  static const Functions functions = [] {
    const SharedLibrary library(text("libcublas.so.", CUBLAS_VER_MAJOR), LOGITKIT_CUBLAS_FOLDER);
    return Functions{library.find<decltype(cublasCreate_v2)>("cublasCreate_v2"),
                     library.find<decltype(cublasSetMathMode)>("cublasSetMathMode"),
                     library.find<decltype(cublasSetStream_v2)>("cublasSetStream_v2"),
                     library.find<decltype(cublasSetWorkspace_v2)>("cublasSetWorkspace_v2"),
                     library.find<decltype(cublasGetStatusName)>("cublasGetStatusName"),
                     library.find<Gemm>("cublasGemmEx_64")};
  }();
  return functions;
}

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  if (status == CUBLAS_STATUS_ALLOC_FAILED) throw std::bad_alloc();
  const char* name = cublas().status_name(status);
  throw DeviceError({.op = "cuBLAS", .argument = "matmul", .value = name},
                    text("could not ", action, ": ", name, "."));
}

// Making a handle takes milliseconds, and destroying one waits for the device. So calls borrow
// them, and they last as long as the process.
class Handles {
 public:
  static Handles& shared() {
    static auto* const handles = new Handles;
    return *handles;
  }

  // `device` is current.
  cublasHandle_t borrow(int device) {
    const std::lock_guard lock(mutex_);
    std::vector<cublasHandle_t>& idle = idle_[device];
    cublasHandle_t handle = nullptr;
    if (!idle.empty()) {
      handle = idle.back();
      idle.pop_back();
      return handle;
    }
    check(cublas().create(&handle), "start");
    check(cublas().set_math_mode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
          "ask for sums in float32");
    return handle;
  }

  void give_back(int device, cublasHandle_t handle) {
    const std::lock_guard lock(mutex_);
    idle_[device].push_back(handle);
  }

 private:
  std::mutex mutex_;
  std::map<int, std::vector<cublasHandle_t>> idle_;
};

cudaDataType data_type(DType dtype) {
  if (dtype == DType::kFloat16) return CUDA_R_16F;
  if (dtype == DType::kBFloat16) return CUDA_R_16BF;
  return dtype == DType::kFloat32 ? CUDA_R_32F : CUDA_R_64F;
}

class Cublas final : public Matmul {
 public:
  explicit Cublas(Runtime& runtime)
      : device_(runtime.device.index),
        workspace_(runtime.workspace.take<char>(kWorkspaceBytes)),
        handle_(Handles::shared().borrow(device_)) {}

  ~Cublas() override { Handles::shared().give_back(device_, handle_); }

  bool supports(DType /*operands*/, DType /*out*/) const override { return true; }

  void multiply(const Product& product) override {
    check(cublas().set_stream(handle_, static_cast<cudaStream_t>(product.stream)), "set a stream");
    check(cublas().set_workspace(handle_, workspace_, kWorkspaceBytes), "take its workspace");
    if (product.a.dtype == DType::kFloat64) return gemm<double>(product, CUBLAS_COMPUTE_64F);
    gemm<float>(product, CUBLAS_COMPUTE_32F);
  }

 private:
  // cuBLAS is column-major, so it is asked for the transpose: b' a'.
  template <class Real>
  void gemm(const Product& product, cublasComputeType_t compute) const {
    const auto order = [](const ConstView& m) {
      return is_row_major(m) ? CUBLAS_OP_N : CUBLAS_OP_T;
    };
    const ConstView& a = product.a;
    const ConstView& b = product.b;
    const View& out = product.out;
    const Real one = 1;
    const Real kept = product.accumulate ? 1 : 0;
    check(cublas().gemm(handle_, order(b), order(a), out.shape[1], out.shape[0], a.shape[1], &one,
                        b.data, data_type(b.dtype), pitch_of(b), a.data, data_type(a.dtype),
                        pitch_of(a), &kept, out.data, data_type(out.dtype), pitch_of(out), compute,
                        CUBLAS_GEMM_DEFAULT),
          "multiply matrices");
  }

  int device_;
  char* workspace_;
  cublasHandle_t handle_;
};

}  // namespace

bool has_matmul() { return cublas().gemm != nullptr; }

std::unique_ptr<Matmul> make_matmul(Runtime& runtime) {
  return has_matmul() ? std::make_unique<Cublas>(runtime) : nullptr;
}

}  // namespace logitkit::cuda

#else

namespace logitkit::cuda {

bool has_matmul() { return false; }

std::unique_ptr<Matmul> make_matmul(Runtime& /*runtime*/) { return nullptr; }

}  // namespace logitkit::cuda

#endif
