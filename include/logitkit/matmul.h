// The matmul of the fused head, which comes from the caller or from another library.
#pragma once

#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// out = a b, or out += a b, on the context's device. No size is 0, and `out` overlaps neither
/// operand. Each operand is row-major or column-major, and `out` is row-major: one stride is 1, and
/// the other is at least the size of that axis. On the CPU and CUDA each `offset` is 0. New fields
/// are only ever added at the end.
struct Product {
  ConstView a;  ///< Shape (M, K).
  ConstView b;  ///< Shape (K, N), in the dtype of `a`.
  View out;     ///< Shape (M, N). Uninitialised unless `accumulate`.
  bool accumulate = false;
  void* stream = nullptr;  ///< On CUDA, the cudaStream_t that the work must go on.
};

/// A caller's matmul. It is called on the thread that called the operator, and its exceptions
/// propagate out of that call.
class LOGITKIT_API Matmul {
 public:
  Matmul() = default;
  Matmul(const Matmul&) = delete;
  Matmul& operator=(const Matmul&) = delete;
  virtual ~Matmul() = default;

  /// Whether `multiply` is fast for these dtypes, and sums in at least float32. `out` is `operands`
  /// or float32. Half-precision operands that it declines are widened to float32, a tile at a time.
  virtual bool supports(DType operands, DType out) const = 0;

  virtual void multiply(const Product& product) = 0;
};

/// Whether a call on such a device can do without a Matmul: the library was built for oneDNN or a
/// CBLAS such as Apple's Accelerate (CPU), or for cuBLAS (CUDA), and finds it on this machine. Each
/// is loaded when it is first needed. oneDNN has no float64, and its OpenMP threads do not survive
/// `fork`.
LOGITKIT_API bool has_builtin_matmul(DeviceType device);

}  // namespace logitkit
