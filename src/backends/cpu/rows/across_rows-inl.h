// The two passes of the row reduction for short or strided rows, with vectors across the positions
// of a panel. Only reduction.cpp includes this.
#if defined(LOGITKIT_CPU_ROWS_ACROSS_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_ACROSS_ROWS_INL_H_
#undef LOGITKIT_CPU_ROWS_ACROSS_ROWS_INL_H_
#else
#define LOGITKIT_CPU_ROWS_ACROSS_ROWS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/rows/passes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's panels, and the passes that use them.
template <class Real>
class PanelPasses {
 public:
  static constexpr int64_t kSpan = kPanelSpan;

  PanelPasses(const Job<Real>& job, Workspace& workspace)
      : job_(job), op_(job.op), holds_rows_(Pieces(op_.num_classes, kSpan).count() == 1) {
    // With a spare line for write_targets.
    const int64_t size = (std::min(op_.num_classes, kLongestPanel) + 1) * kPanelPitch;
    for (int k = 0; k < job.num_inputs(); ++k) inputs_[k] = workspace.take<Real>(size);
    if (job.write == nullptr) return;
    result_ = workspace.take<Real>(size);
    if (job.applies_cap_derivative()) derivatives_ = workspace.take<Real>(size);
  }

  void equip(RowTile<Real>& tile, const RowTile<Real>* /*twin*/, Workspace& /*workspace*/) const {
    if (holds_rows_) tile.panel = inputs_[0];
  }

  void open(const RowTile<Real>& tile) {
    if (holds_rows_) load_inputs(tile, 0, op_.num_classes);
  }

  void scan(RowTile<Real>& tile, int64_t begin, int64_t count, TileStats<Real>& stats) {
    if (!holds_rows_) load_inputs(tile, begin, count);
    job_.scan->scan_panel(block_of(begin, count, tile.size), tile, stats);
  }

  void write(const RowTile<Real>& tile, int64_t begin, int64_t count) {
    if (!holds_rows_) load_inputs(tile, begin, count);
    job_.write->write_panel(block_of(begin, count, tile.size), tile);
    if (op_.has_targets) write_targets(tile, op_.first_target + begin, count);
    store_panel(result_, patch_of(tile, op_.output.tensor, op_.output.operand, begin, count),
                job_.stream);
  }

  void write_later(const RowTile<Real>& tile) {
    const Pieces spans(op_.num_classes, kSpan);
    for (int64_t i = 0; i < spans.count(); ++i) write(tile, spans.begin(i), spans.length(i));
  }

  bool defers_stores() const { return false; }
  void flush() {}

 private:
  Block<Real> block_of(int64_t begin, int64_t count, int64_t num_positions) const {
    Block<Real> block;
    block.num_positions = num_positions;
    block.first_class = begin;
    block.num_classes = count;
    for (int k = 0; k < kMostInputs; ++k) {
      block.inputs[k] = {inputs_[k], kPanelPitch};
      block.ahead[k] = ahead_[k];
    }
    block.exps = {holds_rows_ && job_.wants_exps() ? result_ : nullptr, kPanelPitch};
    block.cap_derivatives = {derivatives_, kPanelPitch};
    block.output = {result_, kPanelPitch};
    return block;
  }

  void load_inputs(const RowTile<Real>& tile, int64_t begin, int64_t count) {
    for (int k = 0; k < job_.num_inputs(); ++k) {
      const auto patch = patch_of(tile, op_.inputs[k].tensor, op_.inputs[k].operand, begin, count);
      load_panel(patch, inputs_[k]);
      ahead_[k] = next_panel(patch, begin);
      for (int64_t c = 0; c < count && op_.maps[k].has_cap(); ++c) {
        const bool differentiates = k == 0 && derivatives_ != nullptr;
        apply_cap(op_.maps[k], tile.size, inputs_[k] + c * kPanelPitch,
                  differentiates ? derivatives_ + c * kPanelPitch : nullptr);
      }
    }
  }

  // The tile's next span, or after its last span the first of the positions that follow in memory.
  Lookahead next_panel(const Patch<const void>& patch, int64_t begin) const {
    const InStrip& classes = patch.classes;
    const auto runs = patch.tile.runs();
    if (runs.size() > 2) return {inputs_[0], 0, 0, 0};  // Short runs are left to the processor.
    const InStrip next = begin + patch.num_classes < op_.num_classes
                             ? patch.row(runs.front(), 0).from(patch.num_classes)
                             : patch.row(runs.back(), runs.back().length).from(-begin);
    const int64_t size = classes.element_size();
    // Short rows are contiguous. With a step of one vector for each class, the loop over the
    // classes prefetches as many whole rows as a vector has lanes.
    const int64_t class_stride = classes.stride * (op_.classes_are_inner ? kLanes<Real> : 1);
    return {classes.data, next.offset * size, patch.position_stride() * size, class_stride * size};
  }

  // A target outside the panel goes to the spare line after it, which saves a branch.
  void write_targets(const RowTile<Real>& tile, int64_t first_target, int64_t count) const {
    for (int64_t p = 0, size = tile.size; p < size; ++p) {
      const auto c = std::min<uint64_t>(tile.target[p] - first_target, count);
      result_[c * kPanelPitch + p] = tile.at_target[p];
    }
  }

  const Job<Real>& job_;
  const RowOperator<Real>& op_;
  // Whether a panel holds whole rows, so that it is loaded once for both passes.
  bool holds_rows_;
  Real* inputs_[kMostInputs] = {};
  Lookahead ahead_[kMostInputs] = {};
  Real* derivatives_ = nullptr;
  Real* result_ = nullptr;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
