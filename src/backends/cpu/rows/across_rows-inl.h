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
      : job_(job),
        op_(job.op),
        holds_rows_(job.scan != nullptr && Pieces(op_.num_classes, kSpan).count() == 1) {
    // With a spare line for write_targets.
    const int64_t size = (std::min(op_.num_classes, kLongestPanel) + 1) * kPanelPitch;
    for (int k = 0; k < job.num_inputs(); ++k) inputs_[k] = workspace.take<Real>(size);
    if (job.write == nullptr) return;
    result_ = workspace.take<Real>(size);
    if (job.write->is_logits_gradient && op_.maps[0].has_cap()) {
      derivatives_ = workspace.take<Real>(size);
    }
  }

  void equip(RowTile<Real>& tile, const RowTile<Real>* /*twin*/, Workspace& /*workspace*/) const {
    if (holds_rows_) tile.panel = inputs_[0];
  }

  void scan(RowTile<Real>& tile, int64_t begin, int64_t count, TileStats<Real>& stats) {
    Block<Real> block = block_of(tile, begin, count);
    for (int k = 0; k < job_.scan->num_inputs; ++k) load_input(tile, k, block);
    job_.scan->scan_panel(block, stats);
  }

  void write(const RowTile<Real>& tile, int64_t begin, int64_t count) {
    Block<Real> block = block_of(tile, begin, count);
    for (int k = holds_rows_ ? job_.scan->num_inputs : 0; k < job_.write->num_inputs; ++k) {
      load_input(tile, k, block);
    }
    job_.write->write_panel(block, tile);
    if (op_.has_targets) write_targets(tile, op_.first_target + begin, count);
    store_panel(result_, patch_of(tile, op_.output.tensor, op_.output.operand, begin, count),
                job_.stream);
  }

  void write_later(const RowTile<Real>& tile) {
    const Pieces spans(op_.num_classes, kSpan);
    for (int64_t i = 0; i < spans.count(); ++i) write(tile, spans.begin(i), spans.length(i));
  }

  void flush() {}

 private:
  Block<Real> block_of(const RowTile<Real>& tile, int64_t begin, int64_t count) const {
    Block<Real> block;
    block.num_positions = tile.size;
    block.first_class = begin;
    block.num_classes = count;
    for (int k = 0; k < kMostInputs; ++k) {
      block.inputs[k] = {inputs_[k], kPanelPitch};
      block.ahead[k] = {inputs_[0], 0, 0, 0};
    }
    block.exps = {holds_rows_ && job_.wants_exps() ? result_ : nullptr, kPanelPitch};
    block.cap_derivatives = {derivatives_, kPanelPitch};
    block.output = {result_, kPanelPitch};
    return block;
  }

  void load_input(const RowTile<Real>& tile, int k, Block<Real>& block) const {
    const auto& [tensor, operand] = op_.inputs[k];
    const auto patch = patch_of(tile, tensor, operand, block.first_class, block.num_classes);
    load_panel(patch, inputs_[k]);
    if (tile.num_runs <= 2) block.ahead[k] = next_panel(patch, block.first_class);
    for (int64_t c = 0; c < block.num_classes && op_.maps[k].has_cap(); ++c) {
      const bool differentiates = k == 0 && derivatives_ != nullptr;
      apply_cap(op_.maps[k], tile.size, inputs_[k] + c * kPanelPitch,
                differentiates ? derivatives_ + c * kPanelPitch : nullptr);
    }
  }

  // The tile's next span, or after its last span the first of the positions that follow in memory.
  Lookahead next_panel(const Patch<const void>& patch, int64_t first_class) const {
    const InStrip& classes = patch.classes;
    const auto runs = patch.tile.runs();
    const InStrip next = first_class + patch.num_classes < op_.num_classes
                             ? patch.row(runs.front(), 0).from(patch.num_classes)
                             : patch.row(runs.back(), runs.back().length).from(-first_class);
    const int64_t size = classes.element_size();
    // Short rows lie side by side, so there each class fetches its share of a vector's rows.
    const int64_t class_stride = classes.stride == 1 ? kLanes<Real> : classes.stride;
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
  // Whether the second pass finds the panels as the scan left them, with whole rows.
  bool holds_rows_;
  Real* inputs_[kMostInputs] = {};
  Real* derivatives_ = nullptr;
  Real* result_ = nullptr;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
