// The two passes of the row reduction with vectors along rows. Only reduction.cpp includes this.
#if defined(LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_
#undef LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_
#else
#define LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/rows/passes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// A block is read twice, for its maximum and then for its sums, so it must stay in the L1 cache.
inline constexpr int64_t kBlock = 1024;

// One worker's buffers, and the passes that use them. A long row is taken a block at a time, and
// short rows as many at a time as fill a block.
template <class Real>
class RowPasses {
 public:
  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 32 * kBlock;

  RowPasses(const Job<Real>& job, Workspace& /*workspace*/)
      : job_(job),
        op_(job.op),
        blocks_(op_.num_classes, kBlock),
        rows_per_block_(ceil_div(kBlock, op_.num_classes)),
        dtype_(dtype_of_blocks(job)),
        keeps_exps_(job.wants_exps() && op_.num_classes <= kLongestKeptRow) {}

  // Gives a tile its workspace. A worker's two tiles share `exps`: see write_later.
  void equip(RowTile<Real>& tile, const RowTile<Real>* twin, Workspace& workspace) const {
    if (!keeps_exps_) return;
    const int64_t rows = std::min(op_.tile_size(), op_.num_positions);
    tile.exps = twin != nullptr ? twin->exps : workspace.take<Real>(rows * exps_pitch());
    tile.block_maxima = workspace.take<Real>(rows * blocks_.count());
  }

  void scan(RowTile<Real>& tile, int64_t begin, int64_t count, TileStats<Real>& stats) {
    for_each_group(tile, [&](const Run& rows) HWY_ATTR {
      if (blocks_.count() > 1) return scan_long_row(tile, rows, begin, count, stats);
      job_.scan->scan_rows(load_for_scan(tile, rows, 0, count), tile.active, stats);
    });
  }

  void write(const RowTile<Real>& tile, int64_t begin, int64_t count) {
    for_each_group(tile, [&](const Run& rows) HWY_ATTR {
      const int64_t first = begin / kBlock;
      const int64_t end = first + Pieces(count, kBlock).count();
      for (int64_t b = first; b < end; ++b) write_block(tile, rows, b);
    });
  }

  // Writes a tile that has just been scanned. Long rows are deferred: the scan of the next tile
  // writes one block of this one before each of its own, so that memory reads and writes at once.
  // That also frees each block of `exps` just before the scan stores into it.
  void write_later(const RowTile<Real>& tile) {
    flush();
    if (blocks_.count() == 1) return write(tile, 0, op_.num_classes);
    deferred_ = {&tile, tile.runs().data(), 0, 0};
  }

  void flush() { write_deferred(kTilePositions, 0); }

 private:
  // A longer row's exponentials would not stay in any cache.
  static constexpr int64_t kLongestKeptRow = int64_t{1} << 19;
  // Short rows come to less than two blocks, and the cap runs on to the end of a vector.
  static constexpr int64_t kBufferSize = 2 * kBlock + kShortestRow;

  // The next block to be written of a deferred tile.
  struct DeferredStores {
    const RowTile<Real>* tile;
    const Run* run;
    int64_t position;
    int64_t block;
  };

  // Half-precision tensors are read and written where they lie if all are dense and of one dtype.
  // Otherwise blocks hold Real, and any tensor that does not is staged through a buffer.
  static DType dtype_of_blocks(const Job<Real>& job) {
    const RowOperator<Real>& op = job.op;
    const DType dtype = op.inputs[0].tensor.dtype;
    const auto is_dense = [&](const auto& operand) {
      return operand.tensor.dtype == dtype && operand.tensor.stride == 1;
    };
    bool direct = kConvertsHalvesQuickly && (job.write == nullptr || is_dense(op.output));
    for (int k = 0; k < job.num_inputs(); ++k) {
      direct = direct && is_dense(op.inputs[k]) && !op.maps[k].has_cap();
    }
    return direct ? dtype : dtype_of<Real>();
  }

  int64_t exps_pitch() const { return ceil_div(op_.num_classes, kShortestRow) * kShortestRow; }

  template <class Visitor>
  HWY_INLINE void for_each_group(const RowTile<Real>& tile, const Visitor& visit) const {
    for (const Run& run : tile.runs()) {
      for (int64_t i = 0; i < run.length; i += rows_per_block_) {
        visit(tile.part_of(run, i, rows_per_block_));
      }
    }
  }

  // Runs a block ahead along a long row, and two blocks' worth of rows ahead of short ones.
  template <class Void>
  HWY_INLINE Lookahead lookahead(const Patch<Void>& patch, const Run& rows) const {
    const int64_t size = patch.classes.element_size();
    const int64_t lead = blocks_.count() > 1 ? kLeadBytes / size * patch.classes.stride
                                             : 2 * rows_per_block_ * patch.position_stride();
    return {patch.classes.data, (patch.row(rows, 0).offset + lead) * size,
            patch.position_stride() * size, patch.classes.stride * size};
  }
  static constexpr int64_t kLeadBytes = (kBlock + 1024) * 4;

  HWY_INLINE Block<Real> empty_block(const RowTile<Real>& tile, const Run& rows, int64_t begin,
                                     int64_t count) const {
    Block<Real> block;
    block.first_position = rows.at;
    block.num_positions = rows.length;
    block.first_class = begin;
    block.num_classes = count;
    block.dtype = dtype_;
    block.exps = {keeps_exps_ ? tile.exps + rows.at * exps_pitch() + begin : nullptr, exps_pitch()};
    block.cap_derivatives = {};
    return block;
  }

  HWY_INLINE void load_input(const RowTile<Real>& tile, const Run& rows, int k, Block<Real>& block,
                             Real* cap_derivatives = nullptr) {
    const int64_t count = block.num_classes;
    const auto& [tensor, operand] = op_.inputs[k];
    const auto patch = patch_of(tile, tensor, operand, block.first_class, count);
    block.ahead[k] = lookahead(patch, rows);
    if (tensor.dtype == dtype_ && tensor.stride == 1 && !op_.maps[k].has_cap()) {
      block.inputs[k] = {patch.row(rows, 0).address(), patch.position_stride()};
      return;
    }
    load_rows(patch, rows, +staged_[k]);
    if (op_.maps[k].has_cap()) {
      apply_cap(op_.maps[k], rows.length * count, +staged_[k], cap_derivatives);
    }
    block.inputs[k] = {staged_[k], count};
  }

  HWY_INLINE Block<Real> load_for_scan(const RowTile<Real>& tile, const Run& rows, int64_t begin,
                                       int64_t count) {
    Block<Real> block = empty_block(tile, rows, begin, count);
    for (int k = 0; k < job_.scan->num_inputs; ++k) load_input(tile, rows, k, block);
    return block;
  }

  // Most blocks of a long row stay below the maximum so far, and take the short exponential. A
  // block that exceeds it is scanned as a row of its own, and merged.
  void scan_long_row(const RowTile<Real>& tile, const Run& row, int64_t begin, int64_t count,
                     TileStats<Real>& stats) {
    const Scan<Real>& scan = *job_.scan;
    const int64_t p = row.at;
    if (tile.active[p] != 1) return clear_stats(p, stats);
    ExpBelow<Real> exp[kMostInputs];
    Real max[kMostInputs];
    const int64_t first = begin / kBlock;
    for (int64_t b = first, end = first + Pieces(count, kBlock).count(); b < end; ++b) {
      write_deferred(p, b + 1);
      const Block<Real> block = load_for_scan(tile, row, blocks_.begin(b), blocks_.length(b));
      bool is_below = b > first;
      for (int k = 0; k < scan.num_logit_inputs && is_below; ++k) {
        is_below = ExpBelow<Real>::serves(op_.maps[k].slope_log2, max[k]) &&
                   !any_above(block.inputs[k].data, block.num_classes, max[k]);
      }
      if (is_below) {
        for (int k = 0; k < scan.num_logit_inputs; ++k) exp[k].aim(op_.maps[k].slope_log2, max[k]);
        scan.add_below(block, exp, total_);
      } else {
        scan.scan_rows(block, tile.active, stats);
        if (b == first) {
          copy_stats(scan, stats, p, p + 1, total_);
        } else {
          scan.merge(stats, p, p + 1, total_);
        }
        // It is kept as it was read, because narrowing total_.max would flush a subnormal one.
        for (int k = 0; k < scan.num_logit_inputs; ++k) {
          if (b == first || stats.max[k][p] > max[k]) max[k] = stats.max[k][p];
        }
      }
      if (keeps_exps_) {
        tile.block_maxima[p * blocks_.count() + b] = is_below ? max[0] : stats.max[0][p];
      }
    }
    copy_stats(scan, total_, p, p + 1, stats);
  }

  HWY_INLINE bool any_above(const void* logits, int64_t count, Real max) const {
    bool found = false;
    visit_block_type<Real>(dtype_, [&](auto type) HWY_ATTR {
      found = exceeds(static_cast<const decltype(type)*>(logits), count, max);
    });
    return found;
  }

  static void clear_stats(int64_t p, TileStats<Real>& stats) {
    for (int k = 0; k < kMostInputs; ++k) stats.max[k][p] = stats.sum_exp_others[k][p] = 0;
    for (int j = 0; j < kMostSums; ++j) stats.sums[j][p] = 0;
  }

  // Writes all of the deferred tile that comes before block `block` of position `position`.
  HWY_INLINE void write_deferred(int64_t position, int64_t block) {
    DeferredStores& next = deferred_;
    while (next.tile != nullptr &&
           std::pair(next.position, next.block) < std::pair(position, block)) {
      write_block(*next.tile, next.tile->part_of(*next.run, next.position - next.run->at, 1),
                  next.block);
      if (++next.block < blocks_.count()) continue;
      next.block = 0;
      if (++next.position == next.run->at + next.run->length) ++next.run;
      if (next.position == next.tile->size) next.tile = nullptr;
    }
  }

  // The class at which the second pass begins block `b`. It moves up to the output's next cache
  // line, so that whole lines are streamed, unless the exponentials on its two sides were taken
  // against different maxima or too few classes would be left.
  HWY_INLINE int64_t block_edge(const Real* maxima, int64_t b, int64_t to_line) const {
    if (b == 0 || b == blocks_.count()) return b == 0 ? 0 : op_.num_classes;
    const bool moves = (maxima == nullptr || maxima[b - 1] == maxima[b]) &&
                       blocks_.length(b) >= to_line + kShortestRow;
    return blocks_.begin(b) + (moves ? to_line : 0);
  }

  HWY_NOINLINE void write_block(const RowTile<Real>& tile, const Run& rows, int64_t b) {
    const Write<Real>& write = *job_.write;
    const auto& [tensor, operand] = op_.output;
    const int64_t p = rows.at;
    const bool is_long = blocks_.count() > 1;
    const bool is_read = !is_long || tile.active[p] == 1;
    const Real* maxima =
        keeps_exps_ && is_long && is_read ? tile.block_maxima + p * blocks_.count() : nullptr;
    const int64_t to_line = patch_of(tile, tensor, operand).row(rows, 0).elements_to_cache_line();
    const int64_t begin = block_edge(maxima, b, to_line);
    const int64_t count = block_edge(maxima, b + 1, to_line) - begin;

    Block<Real> block = empty_block(tile, rows, begin, count);
    block.exps_decay = maxima != nullptr ? decay(maxima[b], tile.stats.max[0][p]) : 1;
    Real* derivatives = write.is_logits_gradient && op_.maps[0].has_cap() ? derivatives_ : nullptr;
    block.cap_derivatives = {derivatives, count};
    for (int k = keeps_exps_ ? 1 : 0; k < write.num_inputs && is_read; ++k) {
      load_input(tile, rows, k, block, k == 0 ? derivatives : nullptr);
    }
    const auto output = patch_of(tile, tensor, operand, begin, count);
    const bool direct = tensor.dtype == dtype_ && tensor.stride == 1;
    block.output = direct ? Rows<void>{output.row(rows, 0).address(), output.position_stride()}
                          : Rows<void>{result_, count};
    block.stream = direct && job_.stream;
    // A prefetch would undo the gain of streaming, so the loop then fetches the next exponentials.
    block.output_ahead = !job_.stream ? lookahead(output, rows)
                                      : Lookahead{keeps_exps_ ? block.exps.data : result_,
                                                  kBlock * sizeof(Real), 0, sizeof(Real)};
    write.write_rows(block, tile);
    if (!direct) store_rows(+result_, output, rows, job_.stream);
    if (op_.has_targets) write_targets(tile, rows, output, op_.first_target + begin);
  }

  // exp(slope * (block_max - max)). Neighbouring blocks mostly ask for the same one.
  HWY_INLINE Real decay(Real block_max, Real max) {
    if (block_max == max) return 1;
    const double drop = static_cast<double>(max) - block_max;
    if (drop != last_drop_) last_decay_ = static_cast<Real>(std::exp(-op_.maps[0].slope * drop));
    last_drop_ = drop;
    return last_decay_;
  }

  static HWY_INLINE void write_targets(const RowTile<Real>& tile, const Run& rows,
                                       const Patch<void>& output, int64_t first_target) {
    for (int64_t i = 0, p = rows.at; i < rows.length; ++i, ++p) {
      const int64_t c = tile.target[p] - first_target;
      if (c < 0 || c >= output.num_classes || tile.active[p] != 1) continue;
      const OutStrip at = output.row(rows, i).from(c);
      store_float(at.data, at.dtype, at.offset, tile.at_target[p]);
    }
  }

  alignas(kCacheLine) Real staged_[kMostInputs][kBufferSize];
  Real derivatives_[kBufferSize];
  Real result_[kBufferSize];
  TileStats<double> total_;  // Of the long row being scanned. In double, no width loses accuracy.
  const Job<Real>& job_;
  const RowOperator<Real>& op_;
  Pieces blocks_;
  int64_t rows_per_block_;
  DType dtype_;
  bool keeps_exps_;
  DeferredStores deferred_{};
  double last_drop_ = 0;
  Real last_decay_ = 1;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
