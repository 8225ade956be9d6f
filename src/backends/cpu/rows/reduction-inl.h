// The row reduction under the loss, the softmax family, entropy and the divergence.
//
// The first pass scans each row for its statistics: the maximum, the sum of the other exponentials,
// and any further sums that the operator defines. The operator turns these into its results for
// each position, and into factors from which the second pass writes one output for each element.
//
// An operator derives from RowOperator for its work on positions, and states its formulas for one
// vector of elements as described in loops-inl.h. The reduction deals with dtypes, strides, the
// softcap, threads and the cache.
#if defined(LOGITKIT_CPU_ROWS_REDUCTION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_REDUCTION_INL_H_
#undef LOGITKIT_CPU_ROWS_REDUCTION_INL_H_
#else
#define LOGITKIT_CPU_ROWS_REDUCTION_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/rows/panel-inl.h"
#include "backends/cpu/simd/exp-inl.h"
#include "core/runtime.h"
#include "problems/operands.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Long rows are taken this many classes at a time.
inline constexpr int64_t kBlock = 1024;

inline constexpr int kMostInputs = 2;
inline constexpr int kMostSums = 3;
inline constexpr int kMostFactors = 4;

// The statistics of each position of a tile. The first two are as in RowStats, for each input that
// holds logits, with one difference. In a long row `max` may be a logit that lies below the
// largest, by at most log(kBlock) / slope. That happens only if no class has more than half the
// probability, so no digits are lost.
template <class Number>
struct TileStats {
  alignas(kCacheLine) Number max[kMostInputs][kTilePositions];
  Number sum_exp_others[kMostInputs][kTilePositions];
  Number sums[kMostSums][kTilePositions];
};

// Sums over some classes of one row, with exponentials taken against a guess at the maximum.
struct GuessedSums {
  double sum_exp[kMostInputs];
  double sums[kMostSums];

  void operator+=(const GuessedSums& other) {
    for (int k = 0; k < kMostInputs; ++k) sum_exp[k] += other.sum_exp[k];
    for (int j = 0; j < kMostSums; ++j) sums[j] += other.sums[j];
  }
};

// A tile's positions and what is known of each. Loops over these arrays may run on to the end of
// the last vector.
template <class Real>
struct RowTile : TilePositions {
  int64_t index;
  TileStats<Real> stats;
  // 1 for a row that is computed. A row with 0 or NaN here is not read, and its output is filled
  // with that value.
  Real active[kTilePositions];
  // What Elements::exp is multiplied by in the second pass.
  Real exp_scale[kMostInputs][kTilePositions];
  // For the second pass. `open` may set them for the first too, if its formulas are lean.
  Real factors[kMostFactors][kTilePositions];
  // If RowOperator::has_targets: a class, or a negative number, and the output at that class.
  int64_t target[kTilePositions];
  Real at_target[kTilePositions];

  // The capped logits of whole rows, if they lie in a panel, and otherwise null.
  const Real* panel;
  // The reduction's workspace: the exponentials that the scan keeps for the second pass, and for
  // each block of them the reference that was subtracted from the logits.
  Real* exps;
  Real* references;
};

// Memory that a later block will read. A loop prefetches from it at its own pace, so that the wait
// for memory overlaps the arithmetic.
struct Lookahead {
  const void* data;
  int64_t offset;  // These three are in bytes.
  int64_t position_stride;
  int64_t class_stride;

  template <Cache kInto = Cache::kL1>
  HWY_INLINE void fetch(int64_t position, int64_t c) const {
    prefetch<kInto>(data, offset + position * position_stride + c * class_stride);
  }
};

// Dense arrays that hold some classes of some positions of a tile: either rows or panels.
template <class Real>
struct Block {
  int64_t first_position;
  int64_t num_positions;
  int64_t first_class;
  int64_t num_classes;
  // Of the inputs and the output. Panels always hold Real.
  DType dtype;
  Rows<const void> inputs[kMostInputs];
  Lookahead ahead[kMostInputs];
  // exp(logit - max) of the first input, which a scan stores and the second pass reads. May be
  // null.
  Rows<Real> exps;

  // The rest is for the second pass.
  // Their product rescales `exps` from their block's reference to their row's maximum.
  Real exps_decay[2];
  Rows<const Real> cap_derivatives;  // Multiplies the output. May be null.
  Rows<void> output;
  Lookahead output_ahead;
  bool stream;
};

// The loops of the first pass. ScanLoops makes them from an operator's formulas.
template <class Real>
class Scan {
 public:
  int num_inputs;
  int num_logit_inputs;  // The inputs that have a maximum and exponentials. They come first.
  int num_sums;
  bool is_lean;  // Whether it takes only blocks of Real, and has no sum_guessed.

  // These two set the statistics of the block's positions to those of the block alone.
  virtual void scan_rows(const Block<Real>& block, const RowTile<Real>& tile,
                         TileStats<Real>& stats) const = 0;
  virtual void scan_panel(const Block<Real>& block, const RowTile<Real>& tile,
                          TileStats<Real>& stats) const = 0;
  // For one row and a multiple of kBlock classes: writes one of `parts` for each kBlock. `exp` has
  // an entry for each logit input.
  virtual void sum_guessed(const Block<Real>& block, const GuessedExp<Real>* exp,
                           GuessedSums* parts) const = 0;

  // Adds such sums to the statistics of position `p`.
  virtual void add_guessed(GuessedSums part, const GuessedExp<Real>* exp, int64_t p,
                           TileStats<double>& total) const = 0;
  // Merges the statistics of position `p` into `total`.
  virtual void merge_row(const TileStats<Real>& part, int64_t p,
                         TileStats<double>& total) const = 0;
  // The same for the first `size` positions, on vectors.
  virtual void merge_tile(const TileStats<Real>& part, int64_t size,
                          TileStats<double>& total) const = 0;

 protected:
  ~Scan() = default;
};

// Write::write_while_summing is compiled only where the arithmetic is quick enough to wait for
// memory.
template <class Real>
inline constexpr bool kWritesWhileSumming = sizeof(Real) == 4 && HWY_NATIVE_FMA;

// The loops of the second pass. WriteLoops makes them from an operator's formula.
template <class Real>
class Write {
 public:
  int num_inputs;
  int num_logit_inputs;
  bool is_lean;
  bool reads_only_exps;     // Of the first input, so that a scan should keep them.
  bool is_logits_gradient;  // So that a softcap multiplies it by its derivative.

  virtual void write_rows(const Block<Real>& block, const RowTile<Real>& tile) const = 0;
  virtual void write_panel(const Block<Real>& block, const RowTile<Real>& tile) const = 0;
  // Scan::sum_guessed for `next` and write_rows for `block`, in one loop. Both blocks have the same
  // size and non-null `exps`. The output is streamed, and begins on a cache line.
  virtual void write_while_summing(const Block<Real>& block, const RowTile<Real>& tile,
                                   const Block<Real>& next, const GuessedExp<Real>* exp,
                                   GuessedSums* parts) const = 0;

 protected:
  ~Write() = default;
};

// A tensor, and the index of its strides in the operator's layout of positions.
template <class Void>
struct RowOperand {
  AxisTensor<Void> tensor;
  int operand;
};

template <class Real>
class RowOperator {
 public:
  int64_t num_positions = 0;
  int64_t num_classes = 0;
  bool classes_are_inner = false;
  RowOperand<const void> inputs[kMostInputs] = {};
  LogitMap<Real> maps[kMostInputs] = {LogitMap<Real>::of(1, 0), LogitMap<Real>::of(1, 0)};
  RowOperand<void> output = {};  // May be the first input itself.
  // Whether long rows may be scanned against a guessed maximum. The exponentials of two logits that
  // tie for the maximum can then differ by a few parts in a million.
  bool may_guess = true;
  bool has_targets = false;
  int64_t first_target = 0;  // The RowTile::target that stands for class 0.

  // Whether vectors run along rows, and not across the positions of panels. A small stride means
  // that few positions lie between the classes, perhaps too few to fill a panel's vectors.
  bool runs_along_rows() const {
    if (classes_are_inner) return num_classes >= kShortestRow;
    return num_classes > 1024 && std::abs(inputs[0].tensor.stride) < 8;
  }

  // A tile of rows stays in the L2 cache between the two passes, and a panel of up to a few dozen
  // classes in the L1 cache.
  int64_t tile_size() const {
    if (!runs_along_rows()) return num_classes <= 12 ? kTilePositions : kTilePositions / 2;
    return std::clamp<int64_t>(16384 / num_classes, 1, kTilePositions);
  }
  int64_t num_tiles() const { return ceil_div(num_positions, tile_size()); }

  // Locates tile number `tile.index`, and sets `active` and `target`.
  virtual void open(RowTile<Real>& tile) const = 0;
  // Writes each position's results, and sets what the second pass reads. `tile.stats` covers whole
  // rows by now, or must be set here if there is no scan.
  virtual void finish(RowTile<Real>& tile) const = 0;

 protected:
  ~RowOperator() = default;
};

// What reduce_rows in loops-inl.h calls. Either pass may be null. The results' bits do not depend
// on the number of threads. It is compiled in reduction.cpp, for float and double.
template <class Real>
void run_passes(Runtime& runtime, const RowOperator<Real>& op, const Scan<Real>* scan,
                const Write<Real>* write);

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
