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
//
// Both structs may also define kIsLean. They are then compiled only for blocks of Real and for
// exact maxima, which takes a fraction of the time, and half-precision rows go through a buffer.
#if defined(LOGITKIT_CPU_ROWS_LOOPS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_LOOPS_INL_H_
#undef LOGITKIT_CPU_ROWS_LOOPS_INL_H_
#else
#define LOGITKIT_CPU_ROWS_LOOPS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/rows/reduction-inl.h"
#include "backends/cpu/simd/maxima-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// What a formula sees: one vector, either of a row's classes or of one class of a panel's
// positions. Whatever it does not use is not computed.
template <class Real, bool kInPanel>
struct Elements {
  // GCC compiles an implicit constructor without the SIMD target, which NEON's vectors need.
  HWY_INLINE Elements() {}  // NOLINT(modernize-use-equals-default)

  Vec<Real> input[kMostInputs];  // Logits have been capped.
  Vec<Real> max[kMostInputs];    // In the first pass, a finite reference near a block's maximum.
  Vec<Real> exp[kMostInputs];    // exp(slope * (input - max)), in the second pass times exp_scale.
  Vec<Real> factor[kMostFactors];  // RowTile::factors.
  int64_t first_class;

  // Looks each element's class up in a dense table.
  HWY_INLINE Vec<Real> of_class(const Real* table) const {
    if constexpr (kInPanel) return splat(table[first_class]);
    return load(table + first_class);
  }
};

// The change from the reference of a part of a row to the maximum of a merge. It is slightly
// negative if a guess exceeded that maximum.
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

template <class Formulas>
inline constexpr bool kAreLean = requires {
  Formulas::kIsLean;
};

// Calls `visit(T{})` with the type of a Block's arrays.
template <class Real, bool kIsLean = false, class Visitor>
HWY_INLINE void visit_block_type(DType dtype, const Visitor& visit) {
  if constexpr (kConvertsHalvesQuickly && sizeof(Real) == 4 && !kIsLean) {
    if (dtype == DType::kBFloat16) return visit(BFloat16{});
    if (dtype == DType::kFloat16) return visit(Float16{});
  }
  visit(Real{});
}

struct NoWork {
  HWY_INLINE void operator()(int64_t /*c*/) const {}
};

// Each of `arrays` holds `count` vectors. Replaces its element i by the sum of the lanes of vector
// i. Each round adds neighbouring lanes, which packs two vectors into one.
template <class Real, size_t kArrays, size_t kSize>
HWY_INLINE void sum_each_vector([[maybe_unused]] Real (&arrays)[kArrays][kSize],
                                [[maybe_unused]] int64_t count) {
#if HWY_TARGET != HWY_SCALAR
  constexpr int64_t kN = kLanes<Real>;
  for (int64_t width = kN; width > 1; width /= 2, count = (count + 1) / 2) {
    for (int64_t i = 0; i < count; i += 2) {
      for (Real* vectors : arrays) {
        const Vec<Real> low = load(vectors + i * kN);
        const Vec<Real> high = load(vectors + std::min(i + 1, count - 1) * kN);
        store(hn::ConcatEven(Tag<Real>(), high, low) + hn::ConcatOdd(Tag<Real>(), high, low),
              vectors + i / 2 * kN);
      }
    }
  }
#endif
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

  // A running sum rounds away each term below half its last place, and a thousand such terms
  // matter. So vectors are summed in groups of this many. Fewer lanes take larger groups, because
  // they would otherwise have too many groups to add.
  static constexpr int64_t kGroup = kLanes<Real> >= 4 ? 16 : 64;
  // In a panel each lane sums a whole row, in groups of this many classes.
  static constexpr int64_t kPanelGroup = 32;

  Vec<Real> lanes[kCount];

  // Written out because GCC compiles an implicit constructor without the target's instructions.
  HWY_INLINE LaneSums() {
    for (int i = 0; i < kCount; ++i) lanes[i] = splat(Real{0});
  }

  HWY_INLINE void add(const LaneSums& other) {
    for (int i = 0; i < kCount; ++i) lanes[i] = lanes[i] + other.lanes[i];
  }

  // Adds the pairs of vectors in [begin, end) through `add(sums, index, is_even)`.
  template <class Add>
  HWY_INLINE void add_group(int64_t begin, int64_t end, const Add& add) {
    LaneSums even;
    LaneSums odd;
#pragma GCC unroll 1
    for (int64_t i = begin; i < end; i += 2) {
      add(even, i, true);
      add(odd, i + 1, false);
    }
    even.add(odd);
    this->add(even);
  }

  template <class Add>
  HWY_INLINE void add_vectors(int64_t count, const Add& add) {
    const int64_t paired = count & ~int64_t{1};
    for (int64_t i = 0; i < paired; i += kGroup) add_group(i, std::min(i + kGroup, paired), add);
    if (paired < count) add(*this, paired, true);
  }
};

template <class Real, class Sums>
class ScanLoops final : public Scan<Real> {
 public:
  ScanLoops(const RowOperator<Real>& op, const Sums& sums) : maps_(op.maps), sums_(sums) {
    this->num_inputs = Sums::kInputs;
    this->num_logit_inputs = kLogits;
    this->num_sums = Sums::kSums;
    this->is_lean = kAreLean<Sums>;
  }

  void scan_rows(const Block<Real>& block, const RowTile<Real>& tile,
                 TileStats<Real>& stats) const override {
    visit_block_type<Real, kAreLean<Sums>>(
        block.dtype, [&](auto type) HWY_ATTR { scan_rows_of<decltype(type)>(block, tile, stats); });
  }

  void scan_panel(const Block<Real>& given, const RowTile<Real>& tile,
                  TileStats<Real>& stats) const override {
    const Block<Real> block = given;  // Copies stay in registers, because no store can alias them.
    const Sums sums = sums_;
    const Exp2<Real> exp[] = {Exp2(maps_[0].slope_log2), Exp2(maps_[1].slope_log2)};
    const auto others = static_cast<Real>(block.num_classes - 1);
    for (int k = 0; k < kLogits; ++k) {
      panel_maxima(block.inputs[k].template row<Real>(0), block.num_classes, block.num_positions,
                   stats.max[k]);
    }
    // Two vectors of positions at a time, because each sum waits for the one before.
    for (int64_t p = 0; p < block.num_positions; p += 2 * kN) {
      Elements<Real, true> at[2];
      Lanes total[2];
      for (int half = 0; half < 2; ++half) {
        for (int k = 0; k < kLogits; ++k)
          at[half].max[k] = shift_of_lanes(load(stats.max[k] + p + half * kN));
        for (int j = 0; j < kMostFactors && kAreLean<Sums>; ++j)
          at[half].factor[j] = load(tile.factors[j] + p + half * kN);
      }
      for (int64_t c = 0; c < block.num_classes;) {
        Lanes group[2];
        for (const int64_t end = std::min(c + Lanes::kPanelGroup, block.num_classes); c < end;
             ++c) {
#pragma GCC unroll 2
          for (int half = 0; half < 2; ++half) {
            const int64_t i = c * kPanelPitch + p + half * kN;
            for (int k = 0; k < Sums::kInputs; ++k) {
              if (half == 0 || kN * sizeof(Real) >= kCacheLine) {
                // The L1 cache is left to this panel.
                block.ahead[k].template fetch<Cache::kL2>(p + half * kN, c);
              }
              at[half].input[k] = load(block.inputs[k].template row<Real>(0) + i);
            }
            at[half].first_class = block.first_class + c;
            add(sums, exp, at[half], group[half]);
            if (block.exps.data != nullptr) store(at[half].exp[0], block.exps.data + i);
          }
        }
        for (int half = 0; half < 2; ++half) total[half].add(group[half]);
      }
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Vec<Real>* lanes = total[half].lanes;
        for (int k = 0; k < kLogits; ++k) {
          const auto ties = hn::Max(splat(others) - lanes[Lanes::kTerms + k], splat(Real{0}));
          store(lanes[k] + ties, stats.sum_exp_others[k] + p + half * kN);
        }
        for (int j = 0; j < Sums::kSums; ++j)
          store(lanes[Lanes::kOwn + j], stats.sums[j] + p + half * kN);
      }
    }
  }

  void sum_guessed(const Block<Real>& block, const GuessedExp<Real>* exp,
                   GuessedSums* parts) const override {
    if constexpr (!kAreLean<Sums>) {
      visit_block_type<Real>(block.dtype, [&](auto type) HWY_ATTR {
        sum_guessed_of<decltype(type)>(block, exp, parts, NoWork());
      });
    }
  }

  // `interleaved_work(c)` is called before each group of vectors, with its first class in the
  // block.
  template <class T, class Work>
  HWY_INLINE void sum_guessed_of(const Block<Real>& given, const GuessedExp<Real>* given_exp,
                                 GuessedSums* parts, const Work& interleaved_work) const {
    const Block<Real> block = given;
    const Sums sums = sums_;
    GuessedExp<Real> exp[kLogits];
    Elements<Real, false> at;
    for (int k = 0; k < kLogits; ++k) {
      exp[k] = given_exp[k];
      at.max[k] = splat(exp[k].guess());
    }
    for (int64_t c = 0; c < block.num_classes; ++parts) {
      Lanes total;
      for (const int64_t end = c + kBlock; c < end; c += Lanes::kGroup * kN) {
        interleaved_work(c);
        total.add_group(0, Lanes::kGroup,
                        [&](Lanes& lanes, int64_t i, bool is_even) LK_INLINE_LAMBDA {
                          add_from_row<T>(block, 0, c + i * kN, is_even, sums, exp, at, lanes);
                        });
      }
      for (int k = 0; k < kLogits; ++k) parts->sum_exp[k] = sum_of_lanes(total.lanes[k]);
      for (int j = 0; j < Sums::kSums; ++j)
        parts->sums[j] = sum_of_lanes(total.lanes[Lanes::kOwn + j]);
    }
  }

  void add_guessed(GuessedSums part, const GuessedExp<Real>* exp, int64_t p,
                   TileStats<double>& total) const override {
    Rise rises[kLogits];
    for (int k = 0; k < kLogits; ++k) {
      const double drop = total.max[k][p] - exp[k].guess();
      rises[k] = {drop, drop * maps_[k].gap_scale, std::exp(-maps_[k].slope * drop),
                  part.sum_exp[k]};
      total.sum_exp_others[k][p] += part.sum_exp[k] * rises[k].decay;
    }
    sums_.rescale(rises, part.sums);
    for (int j = 0; j < Sums::kSums; ++j) total.sums[j][p] += part.sums[j];
  }

  void merge_row(const TileStats<Real>& part, int64_t p, TileStats<double>& total) const override {
    merge(part, p, total, maps_,
          [&](int k, double drop) { return std::exp(-maps_[k].slope * drop); });
  }

  void merge_tile(const TileStats<Real>& HWY_RESTRICT part, int64_t size,
                  TileStats<double>& HWY_RESTRICT total) const override {
    const LogitMap<Real> maps[] = {maps_[0], maps_[1]};
    alignas(kCacheLine) double decays[kLogits][kTilePositions];
    for (int k = 0; k < kLogits; ++k) {
      store(splat(0.0), decays[k] + (size - 1) / kLanes<double> * kLanes<double>);
      for (int64_t p = 0; p < size; ++p) {
        const double a = total.max[k][p];
        const double b = part.max[k][p];
        decays[k][p] = (b > a ? a : b) - shift_of(b > a ? b : a);
      }
      const Exp2<double> exp(maps[k].slope * std::numbers::log2e);
      for (int64_t p = 0; p < size; p += kLanes<double>)
        store(exp(load(decays[k] + p)), decays[k] + p);
    }
    for (int64_t p = 0; p < size; ++p) {
      merge(part, p, total, maps, [&](int k, double /*drop*/) { return decays[k][p]; });
    }
  }

 private:
  using Lanes = LaneSums<Real, Sums>;
  static constexpr int64_t kN = kLanes<Real>;
  static constexpr int kLogits = Sums::kLogitInputs;

  // Only the part with the lower maximum decays, by `decay_of(input, drop)`.
  template <class DecayOf>
  HWY_INLINE void merge(const TileStats<Real>& part, int64_t p, TileStats<double>& total,
                        const LogitMap<Real>* maps, const DecayOf& decay_of) const {
    Rise of_total[kLogits];
    Rise of_part[kLogits];
    for (int k = 0; k < kLogits; ++k) {
      const double ours = total.max[k][p];
      const double theirs = part.max[k][p];
      const bool rises = theirs > ours;
      const double high = rises ? theirs : ours;
      const double low = rises ? ours : theirs;
      const double drop = shift_of(high) - low;
      const double gap = scaled_gap<double>(shift_of(high), low, maps[k].gap_scale);
      const double decay = decay_of(k, drop);
      const double a = total.sum_exp_others[k][p];
      const double b = part.sum_exp_others[k][p];
      of_total[k] = {rises ? drop : 0, rises ? gap : 0, rises ? decay : 1, 1 + a};
      of_part[k] = {rises ? 0 : drop, rises ? 0 : gap, rises ? 1 : decay, 1 + b};
      total.max[k][p] = high;
      total.sum_exp_others[k][p] = (rises ? b : a) + (1 + (rises ? a : b)) * decay;
    }
    double total_sums[kMostSums] = {};
    double part_sums[kMostSums] = {};
    for (int j = 0; j < Sums::kSums; ++j) {
      total_sums[j] = total.sums[j][p];
      part_sums[j] = part.sums[j][p];
    }
    sums_.rescale(of_total, total_sums);
    sums_.rescale(of_part, part_sums);
    for (int j = 0; j < Sums::kSums; ++j) total.sums[j][p] = total_sums[j] + part_sums[j];
  }

  // Adds one vector, and sets `at.exp`. Only an exact maximum has ties to set apart.
  template <class Exp, class At>
  static HWY_INLINE void add(const Sums& sums, const Exp* exp, At& at, Lanes& to) {
    for (int k = 0; k < kLogits; ++k) {
      if constexpr (std::is_same_v<Exp, GuessedExp<Real>>) {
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

  // Adds the vector at class `c` of a row of the block. Two that share a cache line prefetch once.
  template <class T, class Exp>
  static HWY_INLINE void add_from_row(const Block<Real>& block, int64_t row, int64_t c,
                                      bool is_even, const Sums& sums, const Exp* exp,
                                      Elements<Real, false>& at, Lanes& to) {
    for (int k = 0; k < Sums::kInputs; ++k) {
      if (is_even || kN * sizeof(T) >= kCacheLine) block.ahead[k].fetch(row, c);
      at.input[k] = load(block.inputs[k].template row<T>(row) + c);
    }
    at.first_class = block.first_class + c;
    add(sums, exp, at, to);
    if (block.exps.data != nullptr) store(at.exp[0], block.exps[row] + c);
  }

  // The sums of one row of a block. `at` holds its maxima.
  template <class T>
  static HWY_INLINE Lanes sum_row(const Block<Real>& block, int64_t row, const Sums& sums,
                                  const Exp2<Real>* exp, Elements<Real, false>& at) {
    Lanes total;
    if (const int64_t remainder = block.num_classes % kN; remainder != 0) {
      // The last vector ends with the row, so its first lanes repeat those of the one before.
      add_from_row<T>(block, row, block.num_classes - kN, true, sums, exp, at, total);
      const auto repeats = hn::FirstN(Tag<Real>(), static_cast<size_t>(kN - remainder));
      for (auto& lanes : total.lanes) lanes = hn::IfThenZeroElse(repeats, lanes);
    }
    total.add_vectors(block.num_classes / kN,
                      [&](Lanes& lanes, int64_t i, bool is_even) LK_INLINE_LAMBDA {
                        add_from_row<T>(block, row, i * kN, is_even, sums, exp, at, lanes);
                      });
    return total;
  }

  template <class T>
  HWY_NOINLINE void scan_rows_of(const Block<Real>& given, const RowTile<Real>& tile,
                                 TileStats<Real>& stats) const {
    const Real* active = tile.active;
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
    // Likewise the sums across lanes come last, for all rows together.
    alignas(kCacheLine) Real totals[Lanes::kCount][kBlock / kShortestRow * kN];
    for (int64_t row = 0, p = block.first_position; row < block.num_positions; ++row, ++p) {
      Elements<Real, false> at;
      for (int k = 0; k < kLogits; ++k) at.max[k] = shift_of_lanes(splat(stats.max[k][p]));
      for (int j = 0; j < kMostFactors && kAreLean<Sums>; ++j)
        at.factor[j] = splat(tile.factors[j][p]);
      const Lanes total = active[p] == 1 ? sum_row<T>(block, row, sums, exp, at) : Lanes();
      for (int i = 0; i < Lanes::kCount; ++i) store(total.lanes[i], totals[i] + row * kN);
    }
    sum_each_vector(totals, block.num_positions);
    for (int64_t row = 0, p = block.first_position; row < block.num_positions; ++row, ++p) {
      for (int k = 0; k < kLogits; ++k) {
        // In a row of -inf all classes are terms.
        const Real ties = std::max<Real>(others - totals[Lanes::kTerms + k][row], 0);
        stats.sum_exp_others[k][p] = totals[k][row] + ties;
      }
      for (int j = 0; j < Sums::kSums; ++j) stats.sums[j][p] = totals[Lanes::kOwn + j][row];
    }
  }

  const LogitMap<Real>* maps_;
  Sums sums_;
};

template <class Real, class Sums, class Formula>
class WriteLoops final : public Write<Real> {
 public:
  WriteLoops(const RowOperator<Real>& op, const ScanLoops<Real, Sums>& scan, const Formula& formula)
      : maps_(op.maps), scan_(scan), formula_(formula) {
    this->num_inputs = Formula::kInputs;
    this->num_logit_inputs = kLogits;
    this->is_lean = kAreLean<Formula>;
    this->reads_only_exps = Formula::kReadsOnlyExps;
    this->is_logits_gradient = Formula::kIsLogitsGradient;
  }

  void write_rows(const Block<Real>& block, const RowTile<Real>& tile) const override {
    visit_block_type<Real, kAreLean<Formula>>(block.dtype, [&](auto type) HWY_ATTR {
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
          block.ahead[k].template fetch<Cache::kL2>(p, c);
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

  void write_while_summing(const Block<Real>& given, const RowTile<Real>& tile,
                           const Block<Real>& next, const GuessedExp<Real>* exp,
                           GuessedSums* parts) const override {
    if constexpr (Formula::kReadsOnlyExps && kWritesWhileSumming<Real>) {
      visit_block_type<Real>(given.dtype, [&](auto type) HWY_ATTR {
        using T = decltype(type);
        const Block<Real> block = given;
        const RowWriter<T, true> writer(*this, block, tile, 0);
        scan_.template sum_guessed_of<T>(next, exp, parts, [&](int64_t first) LK_INLINE_LAMBDA {
#pragma GCC unroll 2
          for (int64_t i = 0; i < LaneSums<Real, Sums>::kGroup; i += 2) {
            const int64_t c = first + i * kN;
            store_pair</*kMayFlush=*/true>({writer(c), writer(c + kN)},
                                           block.output.template row<T>(0) + c, /*stream=*/true);
          }
        });
      });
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

  // Computes the output of one row of a block, from its `exps` if kKept.
  template <class T, bool kKept>
  class RowWriter {
   public:
    HWY_INLINE RowWriter(const WriteLoops& loops, const Block<Real>& block,
                         const RowTile<Real>& tile, int64_t row)
        : block_(block),
          row_(row),
          formula_(loops.formula_),
          rates_{loops.maps_[0].slope_log2, loops.maps_[1].slope_log2} {
      const int64_t p = block.first_position + row;
      read_position(tile, position_, scale_,
                    [=](const Real* of) LK_INLINE_LAMBDA { return splat(of[p]); });
      if constexpr (kKept) scale_[0] = scale_[0] * splat(block.exps_decay[1]);
    }

    // The vector that begins at class `c` of the block.
    HWY_INLINE Vec<Real> operator()(int64_t c) const {
      Elements<Real, false> at;
      for (int k = 0; k < kLogits; ++k) at.max[k] = position_.max[k];
      for (int j = 0; j < kMostFactors; ++j) at.factor[j] = position_.factor[j];
      for (int k = kKept ? 1 : 0; k < Formula::kInputs; ++k) {
        at.input[k] = load(block_.inputs[k].template row<T>(row_) + c);
        if (k < kLogits) at.exp[k] = scale_[k] * Exp2(rates_[k])(at.input[k] - at.max[k]);
      }
      if constexpr (kKept) {
        // In this order, because the product of the two factors may underflow.
        at.exp[0] = scale_[0] * (splat(block_.exps_decay[0]) * load(block_.exps[row_] + c));
      }
      at.first_class = block_.first_class + c;
      // Capped logits are always staged as Real, and their exponentials are never kept.
      if (kKept || sizeof(T) == 2 || block_.cap_derivatives.data == nullptr) return formula_(at);
      return formula_(at) * load(block_.cap_derivatives[row_] + c);
    }

   private:
    Elements<Real, false> position_;
    Vec<Real> scale_[kLogits];
    const Block<Real>& block_;
    int64_t row_;
    Formula formula_;
    Real rates_[kMostInputs];
  };

  template <class T, bool kKept>
  HWY_NOINLINE void write_rows_of(const Block<Real>& given, const RowTile<Real>& tile) const {
    const Block<Real> block = given;
    for (int64_t row = 0, p = block.first_position; row < block.num_positions; ++row, ++p) {
      T* output = block.output.template row<T>(row);
      if (tile.active[p] != 1) {
        fill_elements(output, block.num_classes, tile.active[p], block.stream);
        continue;
      }
      const RowWriter<T, kKept> writer(*this, block, tile, row);
      write_elements</*kMayFlush=*/true>(output, block.num_classes, block.stream,
                                         [&](int64_t c) LK_INLINE_LAMBDA {
                                           block.output_ahead.fetch(row, c);
                                           for (int k = kKept ? 1 : 0; k < Formula::kInputs; ++k)
                                             block.ahead[k].fetch(row, c);
                                           return writer(c);
                                         });
    }
  }

  const LogitMap<Real>* maps_;
  const ScanLoops<Real, Sums>& scan_;
  Formula formula_;
};

// Runs an operator with its formulas. Either pass can be left out.
template <class Real, class Sums, class Formula>
void reduce_rows(Runtime& runtime, const RowOperator<Real>& op, const Sums& sums, bool scans,
                 const Formula& formula, bool writes) {
  static_assert(kAreLean<Sums> == kAreLean<Formula>);
  const ScanLoops<Real, Sums> scan(op, sums);
  const WriteLoops<Real, Sums, Formula> write(op, scan, formula);
  run_passes<Real>(runtime, op, scans ? &scan : nullptr, writes ? &write : nullptr);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
