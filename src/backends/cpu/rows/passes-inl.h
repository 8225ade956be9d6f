// What the row reduction's passes along rows and across rows have in common.
#if defined(LOGITKIT_CPU_ROWS_PASSES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_PASSES_INL_H_
#undef LOGITKIT_CPU_ROWS_PASSES_INL_H_
#else
#define LOGITKIT_CPU_ROWS_PASSES_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/rows/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Cuts a range into pieces of a fixed size. A remainder too short for the vector loops joins the
// piece before it.
class Pieces {
 public:
  Pieces(int64_t total, int64_t size)
      : total_(total),
        size_(size),
        count_(std::max<int64_t>(1, (total - kShortestRow) / size + 1)) {}

  int64_t count() const { return count_; }
  int64_t begin(int64_t piece) const { return piece * size_; }
  int64_t length(int64_t piece) const { return piece + 1 < count_ ? size_ : total_ - begin(piece); }

 private:
  int64_t total_;
  int64_t size_;
  int64_t count_;
};

// One call of run_passes.
template <class Real>
struct Job {
  const RowOperator<Real>& op;
  const Scan<Real>* scan;
  const Write<Real>* write;
  bool stream;  // Whether the output is written past the cache.

  int num_inputs() const {
    return std::max(scan != nullptr ? scan->num_inputs : 0,
                    write != nullptr ? write->num_inputs : 0);
  }

  bool is_lean() const {
    return scan != nullptr ? scan->is_lean : write != nullptr && write->is_lean;
  }
  bool is_in_place() const { return op.output.tensor.data == op.inputs[0].tensor.data; }
  bool applies_cap_derivative() const { return write->is_logits_gradient && op.maps[0].has_cap(); }

  // Whether the second pass could do with the scan's exponentials in place of the logits.
  bool wants_exps() const {
    return scan != nullptr && write != nullptr && write->reads_only_exps && !op.maps[0].has_cap();
  }
};

// Converts the statistics of positions [begin, end).
template <class Real, class From, class To>
HWY_INLINE void copy_stats(const Scan<Real>& scan, const TileStats<From>& from, int64_t begin,
                           int64_t end, TileStats<To>& to) {
  const auto copy = [&](const From* in, To* out) {
    for (int64_t p = begin; p < end; ++p) out[p] = static_cast<To>(in[p]);
  };
  for (int k = 0; k < scan.num_logit_inputs; ++k) {
    copy(from.max[k], to.max[k]);
    copy(from.sum_exp_others[k], to.sum_exp_others[k]);
  }
  for (int j = 0; j < scan.num_sums; ++j) copy(from.sums[j], to.sums[j]);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
