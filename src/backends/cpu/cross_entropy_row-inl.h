// A row's classes in cross-entropy's tensors, and blocks of them as dense arrays.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_ROW_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_ROW_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_ROW_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_ROW_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/backlog-inl.h"
#include "backends/cpu/cross_entropy_tile-inl.h"
#include "backends/cpu/kept_powers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One position's classes, from the start of a span.
class Row {
 public:
  HWY_INLINE Row(const Problem& problem, const Run& run, int64_t index, int64_t first_class)
      : problem_(problem), run_(run), index_(index), first_class_(first_class) {}

  int64_t position() const { return run_.at + index_; }  // In the tile.
  int64_t first_class() const { return first_class_; }
  InStrip logits() const { return classes(problem_.logits, Problem::kLogits); }
  InStrip target() const { return classes(problem_.target, Problem::kTarget); }
  OutStrip grad() const { return classes(problem_.grad, Problem::kGrad); }
  OutStrip target_grad() const { return classes(problem_.target_grad, Problem::kTargetGrad); }

 private:
  template <class Void>
  HWY_INLINE Strip<Void> classes(const AxisTensor<Void>& tensor, int operand) const {
    const int64_t offset = along_run(problem_, tensor, operand, run_).from(index_).offset;
    return Strip<Void>{tensor.data, tensor.dtype, offset, tensor.stride}.from(first_class_);
  }

  const Problem& problem_;
  const Run& run_;
  int64_t index_;
  int64_t first_class_;
};

template <class Real, class Visitor>
HWY_INLINE void for_each_row(const LossJob<Real>& job, const LossTile<Real>& tile,
                             int64_t first_class, const Visitor& visit) {
  for (const Run& run : tile.runs()) {
    for (int64_t i = 0; i < run.length; ++i) visit(Row(job.problem, run, i, first_class));
  }
}

// Plain rows are read where they lie. All others are staged through RowBuffers.
template <class Real>
bool has_plain_rows(const LossJob<Real>& job) {
  return job.problem.logits.stride == 1 && !job.problem.has_spread() && !job.rules.map.has_cap();
}

template <class Real>
class RowBuffers {
 public:
  void prepare(const LossJob<Real>& job) {
    const int64_t used = std::min(job.problem.num_classes, kLongestBlock);
    std::fill_n(ones_, used, Real{1});
    std::fill_n(zeros_, used, Real{0});
    backlog_.clear();
  }

  // Each takes a block of the row, of at most kLongestBlock classes.
  const Real* logits(const Row& row, int64_t begin, int64_t count) {
    return load_block(row.logits().from(begin), count, logits_);
  }
  const Real* weights(const LossJob<Real>& job, const Row& row, int64_t begin) const {
    return job.weights != nullptr ? job.weights + row.first_class() + begin : ones_;
  }
  const Real* probabilities(const LossJob<Real>& job, const Row& row, int64_t begin,
                            int64_t count) {
    if (!job.problem.is_soft()) return zeros_;
    return load_block(row.target().from(begin), count, probabilities_);
  }

  // Without a cap these are the logits, and with one they are in `result`.
  const Real* keys(const LossJob<Real>& job, const Row& row, int64_t begin, int64_t count) {
    const Real* values = logits(row, begin, count);
    if (!job.rules.map.has_cap()) return values;
    const Cap<Real> cap(job.rules.map);
    write_elements(result_, count, false, NoPrefetch(),
                   [&](int64_t i) HWY_ATTR { return cap(load(values + i)).key; });
    return result_;
  }

  Real* result() { return result_; }
  Backlog<Real>& backlog() { return backlog_; }

 private:
  alignas(kCacheLine) Real logits_[kLongestBlock];
  Real probabilities_[kLongestBlock];
  Real result_[kLongestBlock];
  // In place of absent weights and probabilities, so that one loop serves every spread target.
  Real ones_[kLongestBlock];
  Real zeros_[kLongestBlock];
  Backlog<Real> backlog_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
