// Turns an operator's formulas for one vector into the loops of the row reduction.
//
// For the first pass an operator supplies a struct with
//   kInputs, kLogitInputs, kSums   as in Scan
//   accumulate(elements, sums)     adds one vector's terms to its own sums
//   rescale(rises, sums)           adjusts a part's sums to larger maxima, so that parts merge by
//                                  addition
// and for the second a struct with
//   kInputs, kLogitInputs, kReadsOnlyExps, kIsLogitsGradient   as in Write
//   operator()(elements)           one vector of the output
#if defined(LOGITKIT_CPU_ROWS_LOOPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_LOOPS_INL_H_
#undef LOGITKIT_CPU_ROWS_LOOPS_INL_H_
#else
#define LOGITKIT_CPU_ROWS_LOOPS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/rows/reduction-inl.h"
#include "backends/cpu/simd/maxima-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// What a formula sees: one vector, either of a row's classes or of one class of a panel's
// positions. Whatever it does not use is not computed.
template <class Real, bool kInPanel>
struct Elements {
  Vec<Real> input[kMostInputs];    // Logits have been capped.
  Vec<Real> max[kMostInputs];      // In the first pass, the maximum so far, or 0 in place of -inf.
  Vec<Real> exp[kMostInputs];      // exp(slope * (input - max)), in the second pass times exp_scale.
  Vec<Real> factor[kMostFactors];  // RowTile::factors, in the second pass.
  int64_t first_class;

  // Looks each element's class up in a dense table.
  HWY_INLINE Vec<Real> of_class(const Real* table) const {
    if constexpr (kInPanel) return splat(table[first_class]);
    return load(table + first_class);
  }
};

// How the maximum of a part of a row rises when another part is merged with it. It may rise by 0.
struct Rise {
  double drop;        // new max - old max, which may overflow.
  double scaled_gap;  // The same as scaled_gap computes it, which does not.
  double decay;       // exp(-slope * drop)
  double sum_exp;     // The part's sum of exponentials before the rise.
};

// For an operator that needs nothing but one maximum and its sum of exponentials.
struct NoSums {
  static constexpr int kInputs = 1;
  static constexpr int kLogitInputs = 1;
  static constexpr int kSums = 0;

  template <class Elements, class V>
  HWY_INLINE void accumulate(const Elements& /*at*/, V* /*sums*/) const {}
  static void rescale(const Rise* /*rises*/, double* /*sums*/) {}
};

// For an output that is exp_scale * exp(slope * (input - max)).
struct ScaledExps {
  static constexpr int kInputs = 1;
  static constexpr int kLogitInputs = 1;
  static constexpr bool kReadsOnlyExps = true;
  static constexpr bool kIsLogitsGradient = true;

  template <class Elements>
  HWY_INLINE auto operator()(const Elements& at) const {
    return at.exp[0];
  }
};

// Calls `visit(T{})` with the type of a Block's arrays.
template <class Real, class Visitor>
HWY_INLINE void visit_block_type(DType dtype, const Visitor& visit) {
  if constexpr (kConvertsHalvesQuickly && sizeof(Real) == 4) {
    if (dtype == DType::kBFloat16) return visit(BFloat16{});
    if (dtype == DType::kFloat16) return visit(Float16{});
  }
  visit(Real{});
}

// The running sums of a scan, in each lane.
template <class Real, class Sums>
struct LaneSums {
  // For each logit input a sum of exponentials and its number of terms, and then the operator's
  // sums. Ties with the maximum are not among the terms, because their ones would round the small
  // terms away.
  static constexpr int kTerms = Sums::kLogitInputs;
  static constexpr int kOwn = 2 * Sums::kLogitInputs;
  static constexpr int kCount = kOwn + Sums::kSums;

  Vec<Real> lanes[kCount];

  // Written out because GCC compiles an implicit constructor without the target's instructions.
  HWY_INLINE LaneSums() {
    for (int i = 0; i < kCount; ++i) lanes[i] = splat(Real{0});
  }

  // Adds `count` vectors through `add(sums, index, is_even)`. A running sum rounds away each term
  // below half its last place, and a thousand such terms matter, so they are summed in groups.
  template <class Add>
  HWY_INLINE void add_vectors(int64_t count, const Add& add) {
    constexpr int64_t kGroup = 32;
    int64_t i = 0;
    while (i + 2 <= count) {
      LaneSums even;
      LaneSums odd;
      for (const int64_t end = std::min(i + kGroup, count - 1); i < end; i += 2) {
        add(even, i, true);
        add(odd, i + 1, false);
      }
      for (int j = 0; j < kCount; ++j) lanes[j] = lanes[j] + (even.lanes[j] + odd.lanes[j]);
    }
    if (i < count) add(*this, i, true);
  }
};

template <class Real, class Sums>
class ScanLoops final : public Scan<Real> {
 public:
  ScanLoops(const RowOperator<Real>& op, const Sums& sums) : maps_(op.maps), sums_(sums) {
    this->num_inputs = Sums::kInputs;
    this->num_logit_inputs = kLogits;
    this->num_sums = Sums::kSums;
  }

  void scan_rows(const Block<Real>& block, const Real* active,
                 TileStats<Real>& stats) const override {
    visit_block_type<Real>(block.dtype, [&](auto type) HWY_ATTR {
      scan_rows_of<decltype(type)>(block, active, stats);
    });
  }

  void scan_panel(const Block<Real>& given, TileStats<Real>& stats) const override {
    const Block<Real> block = given;  // Copies stay in registers, because no store can alias them.
    const Sums sums = sums_;
    const Exp2<Real> exp[] = {Exp2(maps_[0].slope_log2), Exp2(maps_[1].slope_log2)};
    const auto others = static_cast<Real>(block.num_classes - 1);
    for (int k = 0; k < kLogits; ++k) {
      panel_maxima(block.inputs[k].template row<Real>(0), block.num_classes, block.num_positions,
                   stats.max[k]);
    }
    for (int64_t p = 0; p < block.num_positions; p += kN) {
      Elements<Real, true> at;
      for (int k = 0; k < kLogits; ++k) at.max[k] = shift_of_lanes(load(stats.max[k] + p));
      Lanes total;
      total.add_vectors(block.num_classes, [&](Lanes& lanes, int64_t c, bool) LK_INLINE_LAMBDA {
        for (int k = 0; k < Sums::kInputs; ++k) {
          block.ahead[k].fetch(p, c);
          at.input[k] = load(block.inputs[k].template row<Real>(0) + c * kPanelPitch + p);
        }
        at.first_class = block.first_class + c;
        add(sums, exp, at, lanes);
        if (block.exps.data != nullptr) store(at.exp[0], block.exps.data + c * kPanelPitch + p);
      });
      for (int k = 0; k < kLogits; ++k) {
        const auto ties = hn::Max(splat(others) - total.lanes[Lanes::kTerms + k], splat(Real{0}));
        store(total.lanes[k] + ties, stats.sum_exp_others[k] + p);
      }
      for (int j = 0; j < Sums::kSums; ++j) store(total.lanes[Lanes::kOwn + j], stats.sums[j] + p);
    }
  }

  void add_below(const Block<Real>& block, const ExpBelow<Real>* exp,
                 TileStats<double>& total) const override {
    visit_block_type<Real>(block.dtype, [&](auto type) HWY_ATTR {
      add_below_of<decltype(type)>(block, exp, total);
    });
  }

  void merge(const TileStats<Real>& HWY_RESTRICT part, int64_t begin, int64_t end,
             TileStats<double>& HWY_RESTRICT total) const override {
    // Only the part with the lower maximum decays. Its exponentials are taken first, on vectors.
    alignas(kCacheLine) double decays[kLogits][kTilePositions];
    double gap_scales[kLogits];
    const int64_t count = end - begin;
    for (int k = 0; k < kLogits; ++k) {
      gap_scales[k] = maps_[k].gap_scale;
      store(splat(0.0), decays[k] + (count - 1) / kLanes<double> * kLanes<double>);
      for (int64_t i = 0; i < count; ++i) {
        const double a = total.max[k][begin + i];
        const double b = part.max[k][begin + i];
        decays[k][i] = (b > a ? a : b) - shift_of(b > a ? b : a);
      }
      const Exp2<double> exp(maps_[k].slope * std::numbers::log2e);
      for (int64_t i = 0; i < count; i += kLanes<double>) {
        store(exp(load(decays[k] + i)), decays[k] + i);
      }
    }
    for (int64_t p = begin; p < end; ++p) {
      Rise of_total[kLogits];
      Rise of_part[kLogits];
      for (int k = 0; k < kLogits; ++k) {
        const bool rises = part.max[k][p] > total.max[k][p];
        const double high = rises ? part.max[k][p] : total.max[k][p];
        const double low = rises ? total.max[k][p] : part.max[k][p];
        const double drop = shift_of(high) - low;
        const double gap = scaled_gap(shift_of(high), low, gap_scales[k]);
        const double decay = decays[k][p - begin];
        const double a = total.sum_exp_others[k][p];
        const double b = part.sum_exp_others[k][p];
        of_total[k] = {rises ? drop : 0, rises ? gap : 0, rises ? decay : 1, 1 + a};
        of_part[k] = {rises ? 0 : drop, rises ? 0 : gap, rises ? 1 : decay, 1 + b};
        total.max[k][p] = high;
        total.sum_exp_others[k][p] = (rises ? b : a) + (1 + (rises ? a : b)) * decay;
      }
      double ours[kMostSums];
      double theirs[kMostSums];
      for (int j = 0; j < Sums::kSums; ++j) {
        ours[j] = total.sums[j][p];
        theirs[j] = part.sums[j][p];
      }
      Sums::rescale(of_total, ours);
      Sums::rescale(of_part, theirs);
      for (int j = 0; j < Sums::kSums; ++j) total.sums[j][p] = ours[j] + theirs[j];
    }
  }

 private:
  using Lanes = LaneSums<Real, Sums>;
  static constexpr int64_t kN = kLanes<Real>;
  static constexpr int kLogits = Sums::kLogitInputs;

  // Adds one vector, and sets `at.exp`. With ExpBelow the maximum lies in another block, so there
  // is no tie to set apart.
  template <class Exp, class At>
  static HWY_INLINE void add(const Sums& sums, const Exp* exp, At& at, Lanes& to) {
    for (int k = 0; k < kLogits; ++k) {
      if constexpr (std::is_same_v<Exp, ExpBelow<Real>>) {
        const ExpFactors<Real> e = exp[k].factors(at.input[k]);
        to.lanes[k] = hn::MulAdd(e.coarse, e.fine, to.lanes[k]);
        at.exp[k] = e.coarse * e.fine;
      } else {
        const Vec<Real> below = at.input[k] - at.max[k];
        const ExpFactors<Real> e = exp[k].factors(below);
        to.lanes[k] = mul_add_unless_zero(below, e.coarse, e.fine, to.lanes[k]);
        to.lanes[Lanes::kTerms + k] = count_unless_zero(below, to.lanes[Lanes::kTerms + k]);
        at.exp[k] = e.coarse * e.fine;
      }
    }
    sums.accumulate(at, to.lanes + Lanes::kOwn);
  }

  // The sums of one row of a block. `at` holds its maxima.
  template <class T, class Exp>
  static HWY_INLINE Lanes sum_row(const Block<Real>& block, int64_t row, const Sums& sums,
                                  const Exp* exp, Elements<Real, false>& at) {
    const auto add_at = [&](Lanes& lanes, int64_t c, bool fetches) LK_INLINE_LAMBDA {
      for (int k = 0; k < Sums::kInputs; ++k) {
        if (fetches || kN * sizeof(T) >= kCacheLine) block.ahead[k].fetch(row, c);
        at.input[k] = load(block.inputs[k].template row<T>(row) + c);
      }
      at.first_class = block.first_class + c;
      add(sums, exp, at, lanes);
      if (block.exps.data != nullptr) store(at.exp[0], block.exps[row] + c);
    };
    Lanes total;
    if (const int64_t remainder = block.num_classes % kN; remainder != 0) {
      // The last vector ends with the row, so its first lanes repeat those of the one before.
      add_at(total, block.num_classes - kN, true);
      const auto repeats = hn::FirstN(Tag<Real>(), static_cast<size_t>(kN - remainder));
      for (auto& lanes : total.lanes) lanes = hn::IfThenZeroElse(repeats, lanes);
    }
    total.add_vectors(block.num_classes / kN,
                      [&](Lanes& lanes, int64_t i, bool is_even)
                          LK_INLINE_LAMBDA { add_at(lanes, i * kN, is_even); });
    return total;
  }

  template <class T>
  HWY_NOINLINE void scan_rows_of(const Block<Real>& given, const Real* active,
                                 TileStats<Real>& stats) const {
    const Block<Real> block = given;
    const Sums sums = sums_;
    const Exp2<Real> exp[] = {Exp2(maps_[0].slope_log2), Exp2(maps_[1].slope_log2)};
    const auto others = static_cast<Real>(block.num_classes - 1);
    // All maxima come first, so that no row's exponentials wait for its maximum.
    for (int64_t row = 0, p = block.first_position; row < block.num_positions; ++row, ++p) {
      for (int k = 0; k < kLogits; ++k) {
        const T* logits = block.inputs[k].template row<T>(row);
        stats.max[k][p] = active[p] == 1 ? largest_of(logits, block.num_classes) : 0;
      }
    }
    for (int64_t row = 0, p = block.first_position; row < block.num_positions; ++row, ++p) {
      Elements<Real, false> at;
      for (int k = 0; k < kLogits; ++k) at.max[k] = shift_of_lanes(splat(stats.max[k][p]));
      const Lanes total = active[p] == 1 ? sum_row<T>(block, row, sums, exp, at) : Lanes();
      for (int k = 0; k < kLogits; ++k) {
        // In a row of -inf all classes are terms.
        const Real ties = std::max<Real>(others - sum_of_lanes(total.lanes[Lanes::kTerms + k]), 0);
        stats.sum_exp_others[k][p] = sum_of_lanes(total.lanes[k]) + ties;
      }
      for (int j = 0; j < Sums::kSums; ++j) {
        stats.sums[j][p] = sum_of_lanes(total.lanes[Lanes::kOwn + j]);
      }
    }
  }

  template <class T>
  HWY_NOINLINE void add_below_of(const Block<Real>& given, const ExpBelow<Real>* given_exp,
                                 TileStats<double>& total) const {
    const Block<Real> block = given;
    const Sums sums = sums_;
    ExpBelow<Real> exp[kLogits];
    Elements<Real, false> at;
    for (int k = 0; k < kLogits; ++k) {
      exp[k] = given_exp[k];
      at.max[k] = splat(exp[k].max());
    }
    const Lanes part = sum_row<T>(block, 0, sums, exp, at);
    const int64_t p = block.first_position;
    for (int k = 0; k < kLogits; ++k) total.sum_exp_others[k][p] += sum_of_lanes(part.lanes[k]);
    for (int j = 0; j < Sums::kSums; ++j) {
      total.sums[j][p] += sum_of_lanes(part.lanes[Lanes::kOwn + j]);
    }
  }

  const LogitMap<Real>* maps_;
  Sums sums_;
};

template <class Real, class Formula>
class WriteLoops final : public Write<Real> {
 public:
  WriteLoops(const RowOperator<Real>& op, const Formula& formula)
      : maps_(op.maps), formula_(formula) {
    this->num_inputs = Formula::kInputs;
    this->num_logit_inputs = kLogits;
    this->reads_only_exps = Formula::kReadsOnlyExps;
    this->is_logits_gradient = Formula::kIsLogitsGradient;
  }

  void write_rows(const Block<Real>& block, const RowTile<Real>& tile) const override {
    visit_block_type<Real>(block.dtype, [&](auto type) HWY_ATTR {
      if constexpr (Formula::kReadsOnlyExps) {
        if (block.exps.data != nullptr) return write_rows_of<decltype(type), true>(block, tile);
      }
      write_rows_of<decltype(type), false>(block, tile);
    });
  }

  void write_panel(const Block<Real>& given, const RowTile<Real>& tile) const override {
    const Block<Real> block = given;
    const Formula formula = formula_;
    const Exp2<Real> exp[] = {Exp2(maps_[0].slope_log2), Exp2(maps_[1].slope_log2)};
    for (int64_t p = 0; p < block.num_positions; p += kN) {
      Elements<Real, true> at;
      Vec<Real> scale[kLogits];
      read_position(tile, at, scale, [&](const Real* of) LK_INLINE_LAMBDA { return load(of + p); });
      const Vec<Real> active = load(tile.active + p);
      const auto is_active = hn::Eq(active, splat(Real{1}));
      for (int64_t c = 0, i = p; c < block.num_classes; ++c, i += kPanelPitch) {
        for (int k = 0; k < Formula::kInputs; ++k) {
          block.ahead[k].fetch(p, c);
          at.input[k] = load(block.inputs[k].template row<Real>(0) + i);
        }
        for (int k = 0; k < kLogits; ++k) {
          const bool is_kept = Formula::kReadsOnlyExps && k == 0 && block.exps.data != nullptr;
          at.exp[k] =
              scale[k] * (is_kept ? load(block.exps.data + i) : exp[k](at.input[k] - at.max[k]));
        }
        at.first_class = block.first_class + c;
        Vec<Real> result = formula(at);
        if (block.cap_derivatives.data != nullptr) {
          result = result * load(block.cap_derivatives.data + i);
        }
        store(hn::IfThenElse(is_active, result, active), block.output.template row<Real>(0) + i);
      }
    }
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;
  static constexpr int kLogits = Formula::kLogitInputs;

  // `read(array)` returns the vector's values from one of the tile's arrays.
  template <class At, class Read>
  static HWY_INLINE void read_position(const RowTile<Real>& tile, At& at, Vec<Real>* scale,
                                       const Read& read) {
    for (int k = 0; k < kLogits; ++k) {
      at.max[k] = read(tile.stats.max[k]);
      scale[k] = read(tile.exp_scale[k]);
    }
    for (int j = 0; j < kMostFactors; ++j) at.factor[j] = read(tile.factors[j]);
  }

  template <class T, bool kKept>
  HWY_NOINLINE void write_rows_of(const Block<Real>& given, const RowTile<Real>& tile) const {
    const Block<Real> block = given;
    const Formula formula = formula_;
    const Exp2<Real> exp[] = {Exp2(maps_[0].slope_log2), Exp2(maps_[1].slope_log2)};
    for (int64_t row = 0, p = block.first_position; row < block.num_positions; ++row, ++p) {
      T* output = block.output.template row<T>(row);
      if (tile.active[p] != 1) {
        fill_elements(output, block.num_classes, tile.active[p], block.stream);
        continue;
      }
      Elements<Real, false> at;
      Vec<Real> scale[kLogits];
      read_position(tile, at, scale, [&](const Real* of) LK_INLINE_LAMBDA { return splat(of[p]); });
      if constexpr (kKept) scale[0] = scale[0] * splat(block.exps_decay);
      const auto output_at = [&](int64_t c) LK_INLINE_LAMBDA {
        block.output_ahead.fetch(row, c);
        for (int k = kKept ? 1 : 0; k < Formula::kInputs; ++k) {
          block.ahead[k].fetch(row, c);
          at.input[k] = load(block.inputs[k].template row<T>(row) + c);
          if (k < kLogits) at.exp[k] = scale[k] * exp[k](at.input[k] - at.max[k]);
        }
        if constexpr (kKept) at.exp[0] = scale[0] * load(block.exps[row] + c);
        at.first_class = block.first_class + c;
        // Capped logits are always staged as Real, and their exponentials are never kept.
        if (kKept || sizeof(T) == 2 || block.cap_derivatives.data == nullptr) return formula(at);
        return formula(at) * load(block.cap_derivatives[row] + c);
      };
      write_elements</*kMayFlush=*/true>(output, block.num_classes, block.stream, NoPrefetch(), output_at);
    }
  }

  const LogitMap<Real>* maps_;
  Formula formula_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
