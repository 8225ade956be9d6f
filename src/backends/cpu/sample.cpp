// Sampling on the CPU. Each thread takes whole rows, and threads share the long passes over a
// single row. One pass finds the blocks' maxima and any NaN, and later passes skip the blocks whose
// maximum the filters have removed.
#include "rules/sample.h"
#include "core/runtime.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/sample.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/draw-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// The fixed work of a row, for the executor, in units of one logit.
constexpr int64_t kRowCost = 256;

// The thread group that rules/sample.h is generic in. On the CPU it is a single thread.
struct OneThread {
  static int64_t first() { return 0; }
  static int64_t step() { return 1; }
  static void sync() {}
  static int64_t lowest(int64_t value) { return value; }
  static void add(uint32_t* word, uint32_t value) { *word += value; }
  static void set_bits(uint32_t* word, uint32_t bits) { *word |= bits; }
  static void raise(uint32_t* word, uint32_t value) { *word = std::max(*word, value); }
  static uint32_t take(uint32_t* word) { return std::exchange(*word, 0); }
};

void ban_tokens(const TokenList& allowed, float* HWY_RESTRICT logits, int64_t count) {
  constexpr float kBanned = -infinity<float>();
  constexpr int64_t kN = kLanes<float>;
  int64_t i = 0;
  if (allowed.dtype != DType::kBool) {
    for (; i + 32 <= count; i += 32) {
      const uint32_t word = allowed.word(i / 32);
      for (int lane = 0; lane < 32; lane += kN) {
        uint8_t bits[8] = {static_cast<uint8_t>(word >> lane),
                           static_cast<uint8_t>(word >> lane >> 8)};
        const auto keeps = hn::LoadMaskBits(Tag<float>(), bits);
        store(hn::IfThenElse(keeps, load(logits + i + lane), splat(kBanned)), logits + i + lane);
      }
    }
  } else if (allowed.stride == 1 && allowed.size > 0) {
    const auto* HWY_RESTRICT keeps = static_cast<const uint8_t*>(allowed.data) + allowed.offset;
    for (const int64_t size = allowed.size; i < size; ++i) {
      logits[i] = keeps[i] != 0 ? logits[i] : kBanned;
    }
  }
  for (; i < count; ++i) {
    if (!allowed.allows(i)) logits[i] = kBanned;
  }
}

// One worker's scratch memory, and the steps of a row.
class RowSampler {
 public:
  void prepare(Runtime& runtime, const SampleProblem& problem) {
    Workspace& workspace = runtime.workspace;
    idle_threads_ = problem.rows.count == 1 ? &runtime.executor : nullptr;
    problem_ = &problem;
    const int64_t count = problem.vocabulary;
    const bool copies = problem.has_allowed || problem.has_lists() || problem.logits.stride != 1 ||
                        problem.logits.dtype != DType::kFloat32;
    copy_ = copies ? workspace.take<float>(count) : nullptr;
    marks_ = workspace.take<uint32_t>(problem.has_lists() ? count : 0);
    const bool has_trials = problem.list(kDraftProbs).size > 0;
    probs_ = workspace.take<float>(problem.probs.data != nullptr || has_trials ? count : 0);
    maxima_ = workspace.take<float>(Row::most_blocks(count));
    sums_ = workspace.take<uint64_t>(Row::most_blocks(count));
    residual_sums_ = workspace.take<uint64_t>(has_trials ? Row::most_blocks(count) : 0);
    selector_.prepare(workspace, count);
  }

  void run(int64_t index) {
    const SampleProblem& problem = *problem_;
    if (is_past_draft(problem, index)) return;
    const RowFault bad_setting = find_bad_setting(OneThread(), problem, index);
    const RowSettings settings = bad_setting.found() ? RowSettings{} : row_settings(problem, index);
    const InStrip logits{problem.logits.data, problem.logits.dtype,
                         problem.offset(kSampleLogits, index), problem.logits.stride};
    const int64_t k = settings.is_greedy() ? 1 : settings.top_k;
    Row row = Row::of(logits, problem.vocabulary, k, maxima_, copy_, idle_threads_);

    RowFault fault = row.max < infinity<float>() ? bad_setting : describe_unfit(row);
    if (!fault.found() && (problem.has_allowed || problem.has_lists())) {
      row.convert_all();
      if (problem.has_allowed) ban_tokens(row_list(problem, kAllowed, index), copy_, row.count);
      edit_logits(OneThread(), problem, index, settings.penalties, copy_, marks_);
      row = Row::of(copy_, row.count, k, maxima_);
    }
    if (!fault.found() && row.max == -infinity<float>()) {
      fault = {SampleStatus::kAllMasked, kSampleLogits, 0, 0};
    }

    int64_t token = -1;
    if (!fault.found())
      token = settings.is_greedy() ? row.first_max() : draw(index, row, settings, fault);
    finish_row(problem, index, token, fault);
    if (problem.probs.data != nullptr && (fault.found() || settings.is_greedy())) {
      std::fill_n(probs_, row.count, fault.found() ? not_a_number<float>() : 0);
      if (token >= 0) probs_[token] = 1;
      store_block(probs_, row.count, probs_of(index));
    }
  }

 private:
  using Row = ScannedRow<float>;

  static HWY_NOINLINE RowFault describe_unfit(Row& row) {
    row.convert_all();
    const bool is_nan = std::isnan(row.max);
    return {is_nan ? SampleStatus::kNaN : SampleStatus::kInfinity, kSampleLogits,
            find_first(row.values, row.count, row.max),
            is_nan ? count_nans(row.values, row.count)
                   : std::count(row.values, row.values + row.count, row.max)};
  }

  OutStrip probs_of(int64_t index) const {
    return {problem_->probs.data, DType::kFloat32, problem_->offset(kSampleProbs, index),
            problem_->probs.stride};
  }

  // The cut that keeps every logit above `logit`, and the first `ties` that equal it.
  static Cut cut_at(const Row& row, float logit, uint64_t ties) {
    int64_t last = -1;
    for (int64_t b = 0; ties > 0; ++b) {
      if (row.maxima[b] < logit) continue;
      for (int64_t i = b * row.block, end = row.end_of(b); ties > 0; --ties, ++i) {
        last = i += find_first(row.values + i, end - i, logit);
        if (i == end) break;
      }
    }
    return {logit, last};
  }

  // Writes each block's weight to `sums_`, and returns the total.
  uint64_t weigh(const Row& row, const KeptWeights& kept) {
    for_each_block(idle_threads_, row.blocks(), row.block,
                   [&](int64_t first, int64_t last)
                       HWY_ATTR { kept.sum_blocks(row, first, last, sums_); });
    return std::accumulate(sums_, sums_ + row.blocks(), uint64_t{0});
  }

  Cut nucleus(const Row& row, const Weigher& weigher, const Cut& of_top_k, float top_p) {
    const uint64_t total = weigh(row, KeptWeights(weigher, of_top_k));
    const uint64_t need = nucleus_weight(top_p, total);
    // All tokens with a weight below `light` sum to less than top-p drops, so they are outside the
    // nucleus. The logit of that weight is a good first pivot.
    const float light = static_cast<float>(total - need) / static_cast<float>(row.count);
    const float guess = weigher.max + (std::log2(light) - kWeightBits) / weigher.rate;
    // `need` is at most the weight that top-k kept, so the search can ignore top-k's cut.
    const Threshold<float> found = selector_.threshold(
        row.values, row.count, need,
        [&](const float* logits, int64_t count)
            HWY_ATTR { return total_weight(logits, count, weigher); },
        guess);
    return cut_at(row, found.value, (found.missing - 1) / weigher(found.value) + 1);
  }

  // Draws from max(p - q, 0), where `probs_` holds p for `count` tokens: those of `indices`, or
  // all. Returns -1 if no token has any weight, or if a q is bad.
  HWY_NOINLINE int64_t draw_residual(int64_t index, int64_t count, const int64_t* indices,
                                     RowFault& fault) {
    constexpr int64_t kPiece = 512;
    const TokenList draft = row_list(*problem_, kDraftProbs, index);
    const auto token_at = [&](int64_t i) { return indices != nullptr ? indices[i] : i; };
    uint64_t* const sums = residual_sums_;
    alignas(kCacheLine) float buffer[kPiece];
    const auto load_draft = [&](int64_t begin, int64_t length) HWY_ATTR -> const float* {
      const InStrip all{draft.data, draft.dtype, draft.offset, draft.stride};
      if (indices == nullptr) return load_block(all.from(begin), length, +buffer);
      for (int64_t i = 0; i < length; ++i) {
        buffer[i] = static_cast<float>(draft.number(indices[begin + i]));
      }
      return buffer;
    };
    uint64_t total = 0;
    for (int64_t begin = 0; begin < count; begin += kPiece) {
      const int64_t length = std::min(kPiece, count - begin);
      const float* q = load_draft(begin, length);
      const ResidualSum piece = sum_residuals(probs_ + begin, q, length);
      if (piece.first_bad >= 0) {
        fault = RowFault::of_setting(kDraftProbs, token_at(begin + piece.first_bad),
                                     q[piece.first_bad]);
        return -1;
      }
      total += sums[begin / kPiece] = piece.weight;
    }
    if (total == 0) return -1;
    uint64_t target = drawn_weight(row_random(*problem_, index, RandomUse::kReplacement), total);
    int64_t begin = 0;
    for (; target >= sums[begin / kPiece]; begin += kPiece) target -= sums[begin / kPiece];
    const float* q = load_draft(begin, std::min(kPiece, count - begin));
    for (int64_t i = begin;; ++i) {
      if (probs_[i] == 0) continue;  // Its q has not been checked.
      const uint64_t weight = residual_weight(probs_[i], q[i - begin]);
      if (target < weight) return token_at(i);
      target -= weight;
    }
  }

  // Returns the token, or writes the probabilities.
  int64_t draw(int64_t index, Row& whole, const RowSettings& settings, RowFault& fault) {
    // A shortlist keeps the row's order, so the same steps give the same token on either.
    const bool has_top_k = settings.top_k < whole.count;
    const auto list =
        has_top_k ? selector_.shortlist(whole, settings.top_k, -FLT_MAX, problem_->keeps_ties)
                  : std::nullopt;
    if (!list || problem_->probs.data != nullptr) whole.convert_all();
    const Row row = list ? Row::of(list->values, list->count, list->count, maxima_) : whole;
    const int64_t* const indices = list ? list->indices : nullptr;
    Cut cut = Cut::none();
    if (has_top_k && settings.top_k <= row.count) {
      const auto found = selector_.kth_largest(row.values, row.count, settings.top_k);
      if (found.value > cut.logit) {
        cut = problem_->keeps_ties ? Cut{found.value, row.count - 1}
                                   : cut_at(row, found.value, found.missing);
      }
    }
    Weigher weigher = Weigher::of(row.max, settings.temperature);
    if (settings.top_p < 1) cut = nucleus(row, weigher, cut, settings.top_p);
    weigher = weigher.with_min_p(settings.min_p);

    const KeptWeights kept(weigher, cut);
    const uint64_t total = weigh(row, kept);
    if (problem_->probs.data == nullptr) {
      RandomUse use = RandomUse::kDraw;
      if (const int64_t token = token_on_trial(*problem_, index); token >= 0) {
        const int64_t at = list ? std::find(indices, indices + row.count, token) - indices : token;
        const uint64_t weight =
            at < row.count && cut.keeps(row.values[at], at) ? weigher(row.values[at]) : 0;
        if (accepts_draft(*problem_, index, token, probability_of(weight, total))) return token;
        kept.write_probabilities(row.values, row.count, total, probs_);
        const int64_t replacement = draw_residual(index, row.count, indices, fault);
        if (replacement >= 0) return replacement;
        use = RandomUse::kReplacement;
      }
      const int64_t at =
          kept.locate(row, sums_, drawn_weight(row_random(*problem_, index, use), total));
      return indices != nullptr ? indices[at] : at;
    }
    if (indices != nullptr && cut.last >= 0) cut.last = indices[cut.last];
    const OutStrip out = probs_of(index);
    float* dense = out.stride == 1 ? out.as<float>() : probs_;
    KeptWeights(weigher, cut).write_probabilities(whole.values, whole.count, total, dense);
    if (dense == probs_) store_block(probs_, whole.count, out);
    return -1;
  }

  const SampleProblem* problem_;
  Executor* idle_threads_;  // Null if the other threads have rows of their own.
  float* copy_;             // Null if the logits are read in place.
  uint32_t* marks_;
  float* probs_;
  float* maxima_;
  uint64_t* sums_;
  uint64_t* residual_sums_;
  Selector<float> selector_;
};

}  // namespace

void sample_rows(Runtime& runtime, const SampleProblem& problem) {
  const int64_t cost = problem.vocabulary + kRowCost;
  const int workers = runtime.executor.workers(problem.rows.count, cost);
  auto* samplers = runtime.workspace.take<RowSampler>(workers);
  for (int i = 0; i < workers; ++i) samplers[i].prepare(runtime, problem);
  runtime.executor.for_each(problem.rows.count, cost,
                            [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
                              const ExactArithmetic exact;
                              for (int64_t row = begin; row < end; ++row) samplers[worker].run(row);
                            });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void sample(Runtime& runtime, const SampleProblem& problem) {
  LK_SIMD_KERNEL(runtime.simd_target, sample_rows)(runtime, problem);
}

void finish_drafts(Runtime& /*runtime*/, const DraftProblem& problem) {
  for (int64_t i = 0; i < problem.sequences.count; ++i) finish_draft(problem, i);
}

void write_logprobs(Runtime& runtime, const LogprobsProblem& problem) {
  runtime.executor.for_each(problem.items(), 16, [&](int64_t begin, int64_t end, int) {
    for (int64_t item = begin; item < end; ++item) write_logprob(problem, item);
  });
}

}  // namespace logitkit::cpu
#endif
