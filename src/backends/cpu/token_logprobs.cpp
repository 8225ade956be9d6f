// Log-probabilities with entropy on the CPU, as an operator of the row reduction.
// rules/token_logprobs.h has the mathematics.
#include "rules/token_logprobs.h"

#include <algorithm>
#include <limits>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/token_logprobs.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/targets-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

using Problem = TokenLogprobsProblem;

// The indices of the factors of the second pass.
enum Factor { kOffset, kLinear, kSquare, kConstant };

// The one sum is EntropyStats::moment, and the output is described by EntropyGradient.
template <class Real>
struct Entropy {
  static constexpr int kInputs = 1;
  static constexpr int kLogitInputs = 1;
  static constexpr int kSums = 1;
  static constexpr bool kReadsOnlyExps = false;
  static constexpr bool kIsLogitsGradient = true;

  // max - x. It is finite even for x = -inf, so that its product with an exponential of 0 is 0.
  template <class At>
  static HWY_INLINE Vec<Real> below(const At& at) {
    return at_most(at.max[0] - at.input[0], splat(std::numeric_limits<Real>::max()));
  }

  template <class At>
  HWY_INLINE void accumulate(const At& at, Vec<Real>* moment) const {
    *moment = hn::MulAdd(at.exp[0], below(at), *moment);
  }

  static void rescale(const Rise* rises, double* moment) {
    *moment = weighted(rises[0].decay, *moment + rises[0].drop * rises[0].sum_exp);
  }

  template <class At>
  HWY_INLINE Vec<Real> operator()(const At& at) const {
    return hn::MulAdd(at.exp[0] * below(at), at.factor[kLinear], at.exp[0] * at.factor[kOffset]);
  }
};

// Adds the two sums that finish_moments takes, and the terms of MomentsGradient.
template <class Real>
struct EntropyWithMoments : Entropy<Real> {
  enum Sum { kSquares = 1, kMean };
  static constexpr int kSums = 3;
  static constexpr bool kIsLean = true;

  Real inverse_classes;

  template <class At>
  HWY_INLINE void accumulate(const At& at, Vec<Real>* sums) const {
    Entropy<Real>::accumulate(at, sums);
    sums[kSquares] = hn::MulAdd(at.exp[0], at.exp[0], sums[kSquares]);
    sums[kMean] = hn::MulAdd(at.input[0], splat(inverse_classes), sums[kMean]);
  }

  static void rescale(const Rise* rises, double* sums) {
    Entropy<Real>::rescale(rises, sums);
    sums[kSquares] *= rises[0].decay * rises[0].decay;
  }

  template <class At>
  HWY_INLINE Vec<Real> operator()(const At& at) const {
    return Entropy<Real>::operator()(at) +
           hn::MulAdd(at.exp[0] * at.exp[0], at.factor[kSquare], at.factor[kConstant]);
  }
};

// The work for each position. It is done a tile at a time, so that it vectorises.
template <class Real>
class Logprobs final : public RowOperator<Real> {
 public:
  explicit Logprobs(const Problem& problem) : problem_(problem), tokens_(problem.tokens) {
    describe_logits(tokens_, *this);
  }

  void run(Runtime& runtime) const {
    const auto reduce = [&](const auto& formulas) {
      reduce_rows(runtime, *this, formulas, true, formulas, tokens_.wants_grads());
    };
    if (problem_.moments == nullptr) return reduce(Entropy<Real>());
    reduce(EntropyWithMoments<Real>{{}, 1 / static_cast<Real>(this->num_classes)});
  }

  void open(RowTile<Real>& tile) const override {
    tile.locate(tokens_.positions, tile.index, this->tile_size());
    read_targets(tokens_, tile);
  }

  void finish(RowTile<Real>& tile) const override {
    const int64_t size = tile.size;
    alignas(kCacheLine) Real logits[kTilePositions];  // The ids' capped logits.
    alignas(kCacheLine) Real cap_derivatives[kTilePositions];
    load_target_logits(tokens_, tile, +logits);
    if (map().has_cap()) apply_cap(map(), size, +logits, +cap_derivatives);
    alignas(kCacheLine) Real log_sums[kTilePositions];
    find_log_sums(tokens_, tile, +log_sums);
    if (tokens_.loss.data != nullptr || problem_.entropy.data != nullptr)
      write_results(tile, logits, log_sums);
    if (problem_.correct != nullptr) write_correct(tile, logits);
    if (tokens_.wants_grads()) {
      find_gradient_factors(tile, logits);
      for (int64_t p = 0; p < size && map().has_cap(); ++p) tile.at_target[p] *= cap_derivatives[p];
    }
    if (problem_.moments != nullptr) add_moments(tile);
  }

 private:
  using Tokens = CrossEntropyProblem;

  const LogitMap<Real>& map() const { return this->maps[0]; }

  // Calls `visit(position in the tile, length, offset, stride)` for the runs of one of the
  // entropy's tensors, which have a layout of their own.
  template <class Visitor>
  void for_each_entropy_run(const TilePositions& tile, int operand, const Visitor& visit) const {
    problem_.positions.for_each_run(tile.first, tile.first + tile.size,
                                    [&](int64_t at, int64_t length, Offsets<2> offsets) {
                                      visit(at - tile.first, length, offsets[operand],
                                            problem_.positions.inner_stride(operand));
                                    });
  }

  void write_results(const RowTile<Real>& tile, const Real* logits, const Real* log_sums) const {
    const LogitMap<Real> map = this->maps[0];
    const int64_t size = tile.size;
    alignas(kCacheLine) Real logprobs[kTilePositions];
    alignas(kCacheLine) Real entropies[kTilePositions];
    for (int64_t p = 0; p < size; ++p) {
      const Real log_sum = log_sums[p];
      const Real gap = scaled_gap(tile.stats.max[0][p], logits[p], map.gap_scale);
      logprobs[p] = weighted(tile.active[p], -map.gap_slope * gap - log_sum);
      const Real entropy =
          entropy_of(tile.stats.sum_exp_others[0][p], tile.stats.sums[0][p], map.slope, log_sum);
      entropies[p] = weighted(tile.active[p], entropy);
    }
    for (const Run& run : tile.runs()) {
      if (tokens_.loss.data == nullptr) break;
      store_block(logprobs + run.at, run.length, along_run(tile, tokens_.loss, Tokens::kLoss, run));
    }
    const AxisTensor<void>& entropy = problem_.entropy;
    if (entropy.data == nullptr) return;
    for_each_entropy_run(
        tile, Problem::kEntropy, [&](int64_t p, int64_t length, int64_t offset, int64_t stride) {
          store_block(entropies + p, length, {entropy.data, entropy.dtype, offset, stride});
        });
  }

  void write_correct(const RowTile<Real>& tile, const Real* logits) const {
    const auto rows = patch_of(tile, tokens_.logits, Tokens::kLogits);
    for (const Run& run : tile.runs()) {
      for (int64_t i = 0, p = run.at; i < run.length; ++i, ++p) {
        const Real others = tile.stats.sum_exp_others[0][p];
        const bool may_lead =
            tile.active[p] == 1 && others == others && tile.stats.max[0][p] - logits[p] <= 0;
        // Any other class at or above `max` adds at least 1 to the others.
        problem_.correct[tile.first + p] =
            may_lead &&
            (others < Real{0.5} || is_argmax(rows.row(run, i), tile.target[p], logits[p]));
      }
    }
  }

  // Whether no class before `id` reaches its capped logit, and none after it exceeds that.
  bool is_argmax(const InStrip& row, int64_t id, Real logit) const {
    constexpr int64_t kPiece = 1024;
    alignas(kCacheLine) Real buffer[kPiece];
    int losses = 0;
    for (int64_t begin = 0; begin < this->num_classes && losses == 0; begin += kPiece) {
      const int64_t count = std::min(kPiece, this->num_classes - begin);
      const int64_t before = std::clamp<int64_t>(id - begin, 0, count);
      copy_to_buffer(row.from(begin), count, +buffer);
      if (map().has_cap()) apply_cap<Real>(map(), count, buffer, nullptr);
      for (int64_t c = 0; c < before; ++c) losses += buffer[c] >= logit ? 1 : 0;
      for (int64_t c = before; c < count; ++c) losses += buffer[c] > logit ? 1 : 0;
    }
    return losses == 0;
  }

  void find_gradient_factors(RowTile<Real>& tile, const Real* logits) const {
    const int64_t size = tile.size;
    const Real slope = map().slope;
    alignas(kCacheLine) Real of_logprob[kTilePositions];
    alignas(kCacheLine) Real of_entropy[kTilePositions];
    read_upstream(tokens_, tokens_.logit_scale, tile, +of_logprob);
    for_each_entropy_run(tile, Problem::kEntropyUpstream,
                         [&](int64_t p, int64_t length, int64_t offset, int64_t stride) {
                           read_numbers(problem_.entropy_upstream, offset, stride, length,
                                        tokens_.logit_scale, of_entropy + p);
                         });
    const Exp2<Real> exp(map().slope_log2);
    for (int64_t p = 0; p < size; p += kLanes<Real>) {
      store(exp(load(logits + p) - load(tile.stats.max[0] + p)), tile.at_target + p);
    }
    for (int64_t p = 0; p < size; ++p) {
      const EntropyGradient<Real> gradient = entropy_gradient(
          tile.stats.sum_exp_others[0][p], tile.stats.sums[0][p], slope,
          tile.stats.max[0][p] - logits[p], tile.at_target[p], of_logprob[p], of_entropy[p]);
      tile.factors[kOffset][p] = gradient.offset;
      tile.factors[kLinear][p] = gradient.linear;
      set_gradient(tile, p, gradient.offset == gradient.offset ? 1 : gradient.offset,
                   gradient.at_target);
    }
  }

  void add_moments(RowTile<Real>& tile) const {
    using Sums = EntropyWithMoments<Real>;
    for (int64_t p = 0; p < tile.size; ++p) {
      const MomentsGradient<Real> gradient = finish_moments(
          problem_, tile.first + p, tile.stats.sum_exp_others[0][p],
          tile.stats.sums[Sums::kSquares][p], tile.stats.sums[Sums::kMean][p], map().slope, true);
      if (!tokens_.wants_grads()) continue;
      tile.factors[kOffset][p] += gradient.offset;
      tile.factors[kSquare][p] = gradient.square;
      tile.factors[kConstant][p] = gradient.constant;
    }
  }

  const Problem& problem_;
  const CrossEntropyProblem& tokens_;
};

}  // namespace

void logprobs_rows(Runtime& runtime, const Problem& problem) {
  if (problem.tokens.logits.dtype == DType::kFloat64) return Logprobs<double>(problem).run(runtime);
  Logprobs<float>(problem).run(runtime);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem) {
  if (problem.positions.count == 0) return;
  LK_SIMD_KERNEL(runtime.simd_target, logprobs_rows)(runtime, problem);
}

}  // namespace logitkit::cpu
#endif
