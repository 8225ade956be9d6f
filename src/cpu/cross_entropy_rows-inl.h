// Cross-entropy's passes over long rows, with vectors along the classes.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "cpu/cross_entropy_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it.
template <class Real>
class RowPasses {
 public:
  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 16384;

  // A tile's logits stay in the L2 cache between the two passes.
  static int64_t tile_size(int64_t num_classes) {
    return std::clamp<int64_t>(kSpan / num_classes, 1, kPanelPositions);
  }

  void prepare(const Job<Real>& job) {
    const int64_t used = std::min(job.problem.num_classes, kLongestBlock);
    std::fill_n(ones_, used, Real{1});
    std::fill_n(zeros_, used, Real{0});
  }

  void gather_stats(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count,
                    PanelStats<Real>& stats) {
    const bool plain = is_plain(job);
    for_each_row(job, tile, begin, [&](int64_t p, const Row& row) HWY_ATTR {
      if (tile.counts[p] != 1) return stats.set(p, {});
      Prefetcher ahead = prefetch_along(address(row.logits));
      if (!plain) return stats.set(p, staged_stats(job, row, count));
      visit_stored_as(row.logits.dtype, [&](auto type) HWY_ATTR {
        const auto* logits = row.logits.template as<decltype(type)>();
        stats.set(p, dense_row_stats(logits, count, job.rules.map, ahead));
      });
    });
  }

  void write_gradients(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count) {
    const Problem& problem = job.problem;
    const bool plain = is_plain(job) && problem.grad.class_stride == 1;
    for_each_row(job, tile, begin, [&](int64_t p, const Row& row) HWY_ATTR {
      if (row.target_grad.data != nullptr) write_target_gradient(job, tile, p, row, count);
      if (row.grad.data == nullptr) return;
      if (tile.counts[p] == 0) return fill(job, row.grad, count, 0);
      if (std::isnan(tile.exp_factor[p])) return fill(job, row.grad, count, not_a_number<Real>());
      if (plain) {
        plain_gradient(job, tile, p, row, count);
      } else {
        staged_gradient(job, tile, p, row, count);
      }
      if (const int64_t c = tile.ids[p] - begin; c >= 0 && c < count) {
        store_float(row.grad.data, row.grad.dtype, row.grad.from(c).offset, tile.at_target[p]);
      }
    });
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;

  // One position's classes, from the start of the span.
  struct Row {
    InStrip logits;
    InStrip target;
    OutStrip grad;
    OutStrip target_grad;
    int64_t first_class;
  };

  // A block of a row as dense arrays.
  struct Block {
    const Real* logits;
    const Real* weights;
    const Real* probabilities;
  };

  // The plain passes read and write the tensors directly; the staged ones serve every other case.
  static bool is_plain(const Job<Real>& job) {
    return job.problem.logits.class_stride == 1 && !job.problem.has_spread() &&
           !job.rules.map.has_cap();
  }

  // visit_float for the types whose arithmetic is done in Real.
  template <class Visitor>
  static HWY_INLINE void visit_stored_as(DType dtype, const Visitor& visit) {
    visit_float(dtype, [&](auto type) HWY_ATTR {
      if constexpr (std::is_same_v<RealOf<decltype(type)>, Real>) visit(type);
    });
  }

  static HWY_INLINE const void* address(const InStrip& strip) {
    return visit_float(strip.dtype,
                       [&](auto type) -> const void* { return strip.as<decltype(type)>(); });
  }

  template <class Visitor>
  static HWY_INLINE void for_each_row(const Job<Real>& job, const Tile<Real>& tile, int64_t begin,
                                      const Visitor& visit) {
    const Problem& problem = job.problem;
    for (const Run& run : tile.runs()) {
      for (int64_t i = 0; i < run.length; ++i) {
        const auto classes = [&]<class Void>(const ClassTensor<Void>& tensor, int operand) {
          const int64_t offset = along_run(problem, tensor, operand, run).from(i).offset;
          return Strip<Void>{tensor.data, tensor.dtype, offset, tensor.class_stride}.from(begin);
        };
        visit(run.at + i,
              Row{classes(problem.logits, Problem::kLogits),
                  classes(problem.target, Problem::kTarget), classes(problem.grad, Problem::kGrad),
                  classes(problem.target_grad, Problem::kTargetGrad), begin});
      }
    }
  }

  Block load_row_block(const Job<Real>& job, const Row& row, int64_t begin, int64_t count) {
    return {
        load_block(row.logits.from(begin), count, logits_),
        job.weights != nullptr ? job.weights + row.first_class + begin : ones_,
        job.problem.is_soft() ? load_block(row.target.from(begin), count, probabilities_) : zeros_};
  }

  // Follows a strip at the pace of a loop over Reals.
  static Prefetcher prefetch_strip(const InStrip& strip) {
    const int64_t size = dtype_size(strip.dtype);
    return {address(strip), kLongestBlock * size, 2 * size * strip.stride / int64_t{sizeof(Real)}};
  }

  // result_[i] = function(i) for vectors that cover [0, count). The last one may overlap.
  template <class Function>
  HWY_INLINE void fill_result(int64_t count, const Function& function) {
    for (int64_t i = 0; i + kN < count; i += kN) store(function(i), result_ + i);
    store(function(count - kN), result_ + count - kN);
  }

  RowStats<Real> staged_stats(const Job<Real>& job, const Row& row, int64_t count) {
    const VectorRules<Real> rules(job.rules);
    RowScanner<Real> scanner(job.rules.map);
    Prefetcher logits_ahead = prefetch_strip(row.logits);
    Prefetcher target_ahead =
        job.problem.is_soft() ? prefetch_strip(row.target) : Prefetcher{ones_};
    const Pieces blocks(count, kBlock);
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const int64_t length = blocks.length(b);
      Block block = load_row_block(job, row, blocks.begin(b), length);
      if (job.rules.map.has_cap()) {
        fill_result(length, [&](int64_t i) HWY_ATTR { return rules.key(load(block.logits + i)); });
        block.logits = result_;
      }
      scanner.add_block(block.logits, length, logits_ahead);
      if (job.problem.has_spread()) add_spread(rules, block, length, target_ahead, scanner);
    }
    return scanner.stats();
  }

  static HWY_INLINE void add_spread(const VectorRules<Real>& rules, const Block& block,
                                    int64_t count, Prefetcher& ahead, RowScanner<Real>& scanner) {
    const auto reference = splat(scanner.reference());
    const auto mass_at = [&](int64_t i) HWY_ATTR {
      return rules.spread_mass(load(block.weights + i), load(block.probabilities + i));
    };
    struct Sums {
      Vec<Real> mass;
      Vec<Real> gap;
    };
    const auto add = [&](Sums& sums, Vec<Real> mass, int64_t i) HWY_ATTR {
      sums = {sums.mass + mass, rules.add_gap(sums.gap, mass, reference - load(block.logits + i))};
    };
    Sums a{splat(Real{0}), splat(Real{0})};
    Sums b = a;
    int64_t i = 0;
    for (; i + 2 * kN <= count; i += 2 * kN) {
      ahead.advance<2 * kN * sizeof(Real)>();
      add(a, mass_at(i), i);
      add(b, mass_at(i + kN), i + kN);
    }
    for (; i + kN <= count; i += kN) add(a, mass_at(i), i);
    if (i < count) {
      add(b, hn::IfThenElseZero(last_lanes<Real>(count - i), mass_at(count - kN)), count - kN);
    }
    scanner.add_spread(sum_of_lanes(a.mass + b.mass), sum_of_lanes(a.gap + b.gap));
  }

  void fill(const Job<Real>& job, const OutStrip& grad, int64_t count, Real value) {
    std::fill_n(result_, std::min(count, kLongestBlock), value);
    const Pieces blocks(count, kBlock);
    for (int64_t b = 0; b < blocks.count(); ++b) {
      store_block(result_, blocks.length(b), grad.from(blocks.begin(b)), job.stream);
    }
  }

  static void plain_gradient(const Job<Real>& job, const Tile<Real>& tile, int64_t p,
                             const Row& row, int64_t count) {
    visit_stored_as(row.logits.dtype, [&](auto type) HWY_ATTR {
      using T = decltype(type);
      const Exp2<Real> exp(job.rules.map.slope_log2);
      const auto max = splat(tile.stats.max[p]);
      const auto factor = splat(tile.exp_factor[p]);
      Prefetcher ahead = prefetch_along(row.logits.template as<T>());
      map_elements(row.logits.template as<T>(), row.grad.template as<T>(), count, job.stream, ahead,
                   [=](Vec<Real> logit) HWY_ATTR { return factor * exp(logit - max); });
    });
  }

  void staged_gradient(const Job<Real>& job, const Tile<Real>& tile, int64_t p, const Row& row,
                       int64_t count) {
    const VectorRules<Real> rules(job.rules);
    const typename VectorRules<Real>::Factors factors{
        splat(tile.stats.max[p]), splat(tile.exp_factor[p]), splat(tile.upstream[p])};
    Prefetcher logits_ahead = prefetch_strip(row.logits);
    Prefetcher target_ahead =
        job.problem.is_soft() ? prefetch_strip(row.target) : Prefetcher{ones_};
    const Pieces blocks(count, kBlock);
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const Block block = load_row_block(job, row, blocks.begin(b), blocks.length(b));
      fill_result(blocks.length(b), [&](int64_t i) HWY_ATTR {
        logits_ahead.advance<kN * sizeof(Real)>();
        target_ahead.advance<kN * sizeof(Real)>();
        const auto mass = rules.spread_mass(load(block.weights + i), load(block.probabilities + i));
        return rules.gradient(load(block.logits + i), mass, factors);
      });
      store_block(result_, blocks.length(b), row.grad.from(blocks.begin(b)), job.stream);
    }
  }

  void write_target_gradient(const Job<Real>& job, const Tile<Real>& tile, int64_t p,
                             const Row& row, int64_t count) {
    const CrossEntropyRules<Real> rules = job.rules;
    const VectorRules<Real> vector_rules(rules);
    const Real max = tile.stats.max[p];
    const Real log_sum = tile.log_sum[p];
    const Real upstream = tile.upstream[p];
    const Pieces blocks(count, kBlock);
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const int64_t length = blocks.length(b);
      const Block block = load_row_block(job, row, blocks.begin(b), length);
      fill_result(length,
                  [&](int64_t i) HWY_ATTR { return vector_rules.key(load(block.logits + i)); });
      for (int64_t i = 0; i < length; ++i) {
        result_[i] = rules.target_gradient(max, log_sum, result_[i], block.weights[i], upstream);
      }
      store_block(result_, length, row.target_grad.from(blocks.begin(b)), job.stream);
    }
  }

  alignas(kCacheLine) Real logits_[kLongestBlock];
  Real probabilities_[kLongestBlock];
  Real result_[kLongestBlock];
  // In place of absent weights and probabilities, so that one loop serves every spread target.
  Real ones_[kLongestBlock];
  Real zeros_[kLongestBlock];
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
