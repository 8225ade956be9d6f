// The two passes of the row reduction with vectors along rows. Only reduction.cpp includes this.
#if defined(LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_
#undef LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_
#else
#define LOGITKIT_CPU_ROWS_ALONG_ROWS_INL_H_
#endif

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backends/cpu/rows/passes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's buffers, and the passes that use them. A long row is taken a block at a time, and
// short rows as many at a time as fill a block.
template <class Real>
class RowPasses {
 public:
  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 32 * kBlock;

  RowPasses(const Job<Real>& job, Workspace& workspace)
      : job_(job),
        op_(job.op),
        blocks_(op_.num_classes, op_.num_classes < kShortestLongRow ? op_.num_classes : kBlock),
        rows_per_block_(ceil_div(kBlock, op_.num_classes)),
        exps_pitch_(ceil_div(op_.num_classes, kShortestRow) * kShortestRow),
        keeps_exps_(job.wants_exps() && op_.num_classes <= kLongestKeptRow) {
    const DType stored = op_.inputs[0].tensor.dtype;
    const auto is_dense = [&](const auto& operand) {
      return operand.tensor.dtype == stored && operand.tensor.stride == 1;
    };
    const bool takes_halves = kConvertsHalvesQuickly && !job.is_lean();
    is_direct_ = (takes_halves || stored == dtype_of<Real>()) &&
                 (job.write == nullptr || is_dense(op_.output));
    for (int k = 0; k < job.num_inputs(); ++k) {
      is_direct_ = is_direct_ && is_dense(op_.inputs[k]) && !op_.maps[k].has_cap();
    }
    dtype_ = is_direct_ ? stored : dtype_of<Real>();
    const AxisTensor<void>& output = op_.output.tensor;
    keeps_exps_in_output_ = keeps_exps_ && !job.stream && !job.is_in_place() &&
                            output.dtype == dtype_of<Real>() && output.stride == 1;
    if (is_direct_) return;
    // There is room for a joined remainder, an edge that is moved to a cache line, and the last
    // vector of apply_cap. Each is shorter than kShortestRow.
    const int64_t size =
        (is_long() ? kBlock : rows_per_block_ * op_.num_classes) + 3 * kShortestRow;
    for (int k = 0; k < job.num_inputs(); ++k) staged_[k] = workspace.take<Real>(size);
    if (job.write == nullptr) return;
    result_ = workspace.take<Real>(size);
    if (job.applies_cap_derivative()) derivatives_ = workspace.take<Real>(size);
  }

  // Gives a tile its workspace. A worker's two tiles share `exps`: see write_later.
  void equip(RowTile<Real>& tile, const RowTile<Real>* twin, Workspace& workspace) const {
    if (!keeps_exps_) return;
    const int64_t rows = std::min(op_.tile_size(), op_.num_positions);
    tile.references = workspace.take<Real>(rows * blocks_.count());
    if (keeps_exps_in_output_) return;
    tile.exps = twin != nullptr ? twin->exps : workspace.take<Real>(rows * exps_pitch_);
  }

  void open(const RowTile<Real>& /*tile*/) {}

  void scan(RowTile<Real>& tile, int64_t begin, int64_t count, TileStats<Real>& stats) {
    for_each_group(tile, [&](const Run& rows) HWY_ATTR {
      if (is_long()) return scan_long_row(tile, rows, begin, count, stats);
      job_.scan->scan_rows(block_to_scan(tile, rows, 0), tile, stats);
    });
  }

  void write(const RowTile<Real>& tile, int64_t begin, int64_t count) {
    const int64_t first = begin / kBlock;
    const int64_t end = is_long() ? first + Pieces(count, kBlock).count() : 1;
    for_each_group(tile, [&](const Run& rows) HWY_ATTR {
      const Real* references = references_of(tile, rows.at);
      for (int64_t b = first, next = b; b < end; b = next) {
        // Neighbouring blocks are written as one, unless they are staged or their references
        // differ.
        const auto joins = [&](int64_t other) {
          return is_direct_ && (references == nullptr || references[other] == references[b]);
        };
        next = b + 1;
        while (next < end && joins(next)) ++next;
        write_blocks(tile, rows, b, next - b);
      }
    });
  }

  // Writes a tile that has just been scanned. Long rows that are streamed are deferred: the scan of
  // the next tile writes a block of this one with each block of its own, so that memory reads and
  // writes at once. That also frees each part of `exps` just before the scan stores into it.
  void write_later(const RowTile<Real>& tile) {
    if (!defers_stores()) return write(tile, 0, op_.num_classes);
    flush();
    deferred_ = {&tile, tile.runs().data(), tile.part_of(tile.runs().front(), 0, 1), 0};
  }

  bool defers_stores() const { return keeps_exps_ && job_.stream && is_long(); }
  void flush() { write_deferred_before(kTilePositions, 0); }

 private:
  // A longer row's exponentials would not stay in any cache.
  static constexpr int64_t kLongestKeptRow = int64_t{1} << 19;
  // With fewer blocks, scanning one of them twice costs more than a guess saves.
  static constexpr int64_t kFewestGuessedBlocks = 4;
  // A shorter row stays in the L1 cache, and is one block.
  static constexpr int64_t kShortestLongRow = kFewestGuessedBlocks * kBlock + kShortestRow;

  // The next block to be written of a deferred tile.
  struct DeferredStores {
    const RowTile<Real>* tile;  // Null if there is none.
    const Run* run;
    Run row;
    int64_t block;
  };

  bool is_long() const { return blocks_.count() > 1; }

  // Null unless the position's exponentials were kept block by block.
  const Real* references_of(const RowTile<Real>& tile, int64_t p) const {
    const bool has_any = keeps_exps_ && is_long() && tile.active[p] == 1;
    return has_any ? tile.references + p * blocks_.count() : nullptr;
  }

  template <class Visitor>
  HWY_INLINE void for_each_group(const RowTile<Real>& tile, const Visitor& visit) const {
    for (const Run& run : tile.runs()) {
      for (int64_t i = 0; i < run.length; i += rows_per_block_) {
        visit(tile.part_of(run, i, rows_per_block_));
      }
    }
  }

  // Making blocks.

  // The loop that finds a block's maximum does not prefetch, so the loop that sums must fetch more
  // than a block ahead.
  template <class Void>
  HWY_INLINE Lookahead lookahead(const Patch<Void>& patch, const Run& rows) const {
    const int64_t size = patch.classes.element_size();
    const int64_t lead = is_long() ? 3 * kBlock / 2 * patch.classes.stride
                                   : (2 * rows_per_block_ - 1) * patch.position_stride();
    return {patch.classes.data, (patch.row(rows, 0).offset + lead) * size,
            patch.position_stride() * size, patch.classes.stride * size};
  }

  HWY_INLINE void locate(const RowTile<Real>& tile, const Run& rows, int64_t begin, int64_t count,
                         Block<Real>& block) const {
    block.first_position = rows.at;
    block.num_positions = rows.length;
    block.first_class = begin;
    block.num_classes = count;
    block.dtype = dtype_;
    if (keeps_exps_in_output_) {
      const Patch<void> output = output_of(tile, begin, count);
      block.exps = {output.row(rows, 0).template as<Real>(), output.position_stride()};
    } else {
      block.exps = {keeps_exps_ ? tile.exps + rows.at * exps_pitch_ + begin : nullptr, exps_pitch_};
    }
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
    load_rows(patch, rows, staged_[k]);
    if (op_.maps[k].has_cap()) {
      apply_cap(op_.maps[k], rows.length * count, staged_[k], cap_derivatives);
    }
    block.inputs[k] = {staged_[k], count};
  }

  // Blocks [b, b + count) as one. There is more than one only if nothing is staged.
  HWY_INLINE Block<Real> block_to_scan(const RowTile<Real>& tile, const Run& rows, int64_t b,
                                       int64_t count = 1) {
    Block<Real> block;
    locate(tile, rows, blocks_.begin(b), (count - 1) * kBlock + blocks_.length(b + count - 1),
           block);
    for (int k = 0; k < job_.scan->num_inputs; ++k) load_input(tile, rows, k, block);
    return block;
  }

  // The first pass over long rows.

  void scan_long_row(const RowTile<Real>& tile, const Run& row, int64_t begin, int64_t count,
                     TileStats<Real>& stats) {
    const int64_t p = row.at;
    if (tile.active[p] != 1) {
      for (int k = 0; k < kMostInputs; ++k) stats.max[k][p] = stats.sum_exp_others[k][p] = 0;
      for (int j = 0; j < kMostSums; ++j) stats.sums[j][p] = 0;
      return;
    }
    const int64_t first = begin / kBlock;
    const int64_t end = first + Pieces(count, kBlock).count();
    const int64_t whole = blocks_.length(end - 1) == kBlock ? end : end - 1;
    const bool guessed = op_.may_guess && !job_.is_lean() &&
                         whole - first >= kFewestGuessedBlocks &&
                         scan_guessed(tile, row, first, whole, stats);
    for (int64_t b = guessed ? whole : first; b < end; ++b)
      scan_exactly(tile, row, b, b == first, stats);
    copy_stats(*job_.scan, total_, p, p + 1, stats);
  }

  // Scans block `b` against its own maximum, and merges it into `total_`.
  void scan_exactly(const RowTile<Real>& tile, const Run& row, int64_t b, bool is_first,
                    TileStats<Real>& scratch) {
    const int64_t p = row.at;
    write_deferred_before(p, b + 1);
    job_.scan->scan_rows(block_to_scan(tile, row, b), tile, scratch);
    if (keeps_exps_) tile.references[p * blocks_.count() + b] = scratch.max[0][p];
    if (is_first) return copy_stats(*job_.scan, scratch, p, p + 1, total_);
    job_.scan->merge_row(scratch, p, total_);
  }

  // Scans blocks [first, end) into `total_` in one pass, with the first block's maximum as a guess
  // at that of all. A class that has most of the probability must be left out of the sum, so the
  // block with the largest sum is then scanned again, exactly. Returns false if the guess was of no
  // use: it was infinite, huge or far too low, or a sum overflowed or met a NaN.
  bool scan_guessed(const RowTile<Real>& tile, const Run& row, int64_t first, int64_t end,
                    TileStats<Real>& scratch) {
    const int num_logits = job_.scan->num_logit_inputs;
    const int64_t count = end - first;
    GuessedExp<Real> exp[kMostInputs];
    const Block<Real> block = block_to_scan(tile, row, first);
    for (int k = 0; k < num_logits; ++k) {
      const Real guess = largest_in(block, k);
      if (!GuessedExp<Real>::accepts(op_.maps[k].slope_log2, guess)) return false;
      exp[k] = {op_.maps[k].slope_log2, guess};
    }
    GuessedSums* parts = parts_;
    for (int64_t b = first; b < end;) b += sum_guessed(tile, row, b, end, exp, parts + (b - first));
    if (keeps_exps_) {
      std::fill_n(tile.references + row.at * blocks_.count() + first, count, exp[0].guess());
    }
    uint64_t heaviest = 0;  // A bit for each part.
    for (int k = 0; k < num_logits; ++k) {
      int64_t best = 0;
      for (int64_t i = 0; i < count; ++i) {
        if (!(parts[i].sum_exp[k] <= GuessedExp<Real>::kLargest)) return false;
        best = parts[i].sum_exp[k] > parts[best].sum_exp[k] ? i : best;
      }
      heaviest |= uint64_t{1} << best;
    }
    GuessedSums others{};
    for (int64_t i = 0; i < count; ++i) {
      others += (heaviest >> i & 1) == 0 ? parts[i] : GuessedSums{};
    }
    for (int j = 0; j < job_.scan->num_sums; ++j) {
      if (!std::isfinite(others.sums[j])) return false;
    }
    for (uint64_t left = heaviest; left != 0; left &= left - 1) {
      scan_exactly(tile, row, first + std::countr_zero(left), left == heaviest, scratch);
    }
    job_.scan->add_guessed(others, exp, row.at, total_);
    return true;
  }

  static Real largest_in(const Block<Real>& block, int k) {
    Real max = 0;
    visit_block_type<Real>(block.dtype, [&](auto type) HWY_ATTR {
      max = largest_of(block.inputs[k].template row<decltype(type)>(0), block.num_classes);
    });
    return max;
  }

  // Sums some blocks from `b` on, and returns how many. A burst of streamed stores fills the core's
  // store queue and stalls it, so where it can, the scan writes deferred blocks inside its own
  // loop.
  int64_t sum_guessed(const RowTile<Real>& tile, const Run& row, int64_t b, int64_t end,
                      const GuessedExp<Real>* exp, GuessedSums* parts) {
    write_deferred_before(row.at, b);
    const DeferredStores& next = deferred_;
    if (const int64_t count = interleavable_blocks(row.at, b, end); count > 0) {
      const Block<Real> block = block_to_write(*next.tile, next.row, b, count);
      job_.write->write_while_summing(block, *next.tile, block_to_scan(tile, row, b, count), exp,
                                      parts);
      write_targets(*next.tile, next.row, block);
      advance_deferred(count);
      return count;
    }
    const int64_t count = is_direct_ && next.tile == nullptr ? end - b : 1;
    write_deferred_before(row.at, b + 1);
    job_.scan->sum_guessed(block_to_scan(tile, row, b, count), exp, parts);
    return count;
  }

  // How many of the deferred blocks [b, end) of position `p` suit Write::write_while_summing.
  int64_t interleavable_blocks(int64_t p, int64_t b, int64_t end) const {
    const DeferredStores& next = deferred_;
    if (!kWritesWhileSumming<Real> || !is_direct_) return 0;
    if (next.tile == nullptr || next.row.at != p || next.block != b) return 0;
    const Real* references = references_of(*next.tile, p);
    if (references == nullptr) return 0;
    const int64_t to_line = output_of(*next.tile, 0, 1).row(next.row, 0).elements_to_cache_line();
    const auto is_on_line = [&](int64_t i) {
      return block_edge(references, i, to_line) == i * kBlock + to_line;
    };
    if (!is_on_line(b)) return 0;
    int64_t last = b;
    while (last < end && references[last] == references[b] && is_on_line(last + 1)) ++last;
    return last - b;
  }

  // The second pass.

  // Writes all of the deferred tile that comes before block `b` of position `p`.
  HWY_INLINE void write_deferred_before(int64_t p, int64_t b) {
    const DeferredStores& next = deferred_;
    while (next.tile != nullptr && (next.row.at < p || (next.row.at == p && next.block < b))) {
      write_blocks(*next.tile, next.row, next.block, 1);
      advance_deferred(1);
    }
  }

  HWY_INLINE void advance_deferred(int64_t blocks) {
    DeferredStores& next = deferred_;
    next.block += blocks;
    if (next.block < blocks_.count()) return;
    const int64_t p = next.row.at + 1;
    if (p == next.tile->size) {
      next.tile = nullptr;
      return;
    }
    if (p == next.run->at + next.run->length) ++next.run;
    next.row = next.tile->part_of(*next.run, p - next.run->at, 1);
    next.block = 0;
  }

  // The class at which the second pass begins block `b`. It moves up to the output's next cache
  // line, so that whole lines are streamed, unless the exponentials on its two sides were taken
  // against different references or too few classes would be left.
  HWY_INLINE int64_t block_edge(const Real* references, int64_t b, int64_t to_line) const {
    if (b == 0 || b == blocks_.count()) return b == 0 ? 0 : op_.num_classes;
    const bool moves = (references == nullptr || references[b - 1] == references[b]) &&
                       blocks_.length(b) >= to_line + kShortestRow;
    return blocks_.begin(b) + (moves ? to_line : 0);
  }

  // exp(slope * (reference - max)). Neighbouring blocks mostly ask for the same one.
  HWY_INLINE double decay(Real reference, Real max) {
    if (reference == max) return 1;
    const double drop = static_cast<double>(max) - reference;
    if (drop != last_drop_) last_decay_ = std::exp(-op_.maps[0].slope * drop);
    last_drop_ = drop;
    return last_decay_;
  }

  HWY_INLINE Patch<void> output_of(const RowTile<Real>& tile, int64_t begin, int64_t count) const {
    return patch_of(tile, op_.output.tensor, op_.output.operand, begin, count);
  }

  HWY_INLINE Block<Real> block_to_write(const RowTile<Real>& tile, const Run& rows, int64_t b,
                                        int64_t blocks) {
    const int64_t p = rows.at;
    const bool is_read = !is_long() || tile.active[p] == 1;
    const Real* references = references_of(tile, p);
    const int64_t to_line = output_of(tile, 0, 1).row(rows, 0).elements_to_cache_line();
    const int64_t begin = block_edge(references, b, to_line);
    const int64_t count = block_edge(references, b + blocks, to_line) - begin;

    Block<Real> block;
    locate(tile, rows, begin, count, block);
    // A decay may underflow although its product with an exponential, which is up to 2^60, does
    // not. So it is split into two factors.
    constexpr double kSmallestFactor = 0x1p40 * std::numeric_limits<Real>::min();
    const double whole = references != nullptr ? decay(references[b], tile.stats.max[0][p]) : 1;
    const bool is_tiny = whole < kSmallestFactor;
    block.exps_decay[0] = static_cast<Real>(is_tiny ? kSmallestFactor : whole);
    block.exps_decay[1] = static_cast<Real>(is_tiny ? whole * (1 / kSmallestFactor) : 1);
    block.cap_derivatives = {derivatives_, count};
    for (int k = keeps_exps_ ? 1 : 0; k < job_.write->num_inputs && is_read; ++k) {
      load_input(tile, rows, k, block, k == 0 ? derivatives_ : nullptr);
    }
    const Patch<void> output = output_of(tile, begin, count);
    const bool is_staged = output.classes.dtype != dtype_ || output.classes.stride != 1;
    block.output = is_staged ? Rows<void>{result_, count}
                             : Rows<void>{output.row(rows, 0).address(), output.position_stride()};
    const bool streams =
        job_.stream && count * output.classes.element_size() >= kShortestStreamedBytes;
    block.stream = streams && !is_staged;
    // A prefetch would undo the gain of streaming.
    block.output_ahead = streams ? Lookahead{this, 0, 0, 0} : lookahead(output, rows);
    return block;
  }

  HWY_NOINLINE void write_blocks(const RowTile<Real>& tile, const Run& rows, int64_t b,
                                 int64_t count) {
    const Block<Real> block = block_to_write(tile, rows, b, count);
    job_.write->write_rows(block, tile);
    if (block.output.data == result_) {
      store_rows(result_, output_of(tile, block.first_class, block.num_classes), rows, job_.stream);
    }
    write_targets(tile, rows, block);
  }

  HWY_INLINE void write_targets(const RowTile<Real>& tile, const Run& rows,
                                const Block<Real>& block) const {
    if (!op_.has_targets) return;
    const Patch<void> output = output_of(tile, block.first_class, block.num_classes);
    const int64_t first_target = op_.first_target + block.first_class;
    for (int64_t i = 0, p = rows.at; i < rows.length; ++i, ++p) {
      const int64_t c = tile.target[p] - first_target;
      if (c < 0 || c >= block.num_classes) continue;
      const OutStrip at = output.row(rows, i).from(c);
      store_float(at.data, at.dtype, at.offset, tile.at_target[p]);
    }
  }

  TileStats<double> total_;  // Of the long row being scanned. In double, no width loses accuracy.
  GuessedSums parts_[kSpan / kBlock] = {};
  const Job<Real>& job_;
  const RowOperator<Real>& op_;
  Pieces blocks_;
  int64_t rows_per_block_;
  int64_t exps_pitch_;
  bool keeps_exps_;
  // Whether all tensors are dense and of one dtype, and are used where they lie. If not, blocks
  // hold Real, and any tensor that is not a dense array of that is staged through a buffer.
  bool is_direct_;
  DType dtype_;
  // An output that stays in the cache holds the exponentials itself, until they are scaled.
  bool keeps_exps_in_output_;
  Real* staged_[kMostInputs] = {};
  Real* derivatives_ = nullptr;
  Real* result_ = nullptr;
  DeferredStores deferred_{};
  double last_drop_ = 0;
  double last_decay_ = 1;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
