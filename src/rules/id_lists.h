// The steps of an IdListProblem for one item, in double.
//
// `Lanes` is the group of threads that share the item. It has `lane` and `size`, and the functions
// sync(), sum(value), reduce(value, combine), compare_and_swap(word, expected, desired) and
// store_max(word, value).
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/id_lists.h"
#include "problems/linear_cross_entropy.h"
#include "rules/ids.h"
#include "rules/row_stats.h"

namespace logitkit {

template <class Lanes>
class IdLists {
 public:
  LK_HOST_DEVICE IdLists(const IdListProblem& problem, int64_t item, const Lanes& lanes)
      : problem_(problem), lanes_(lanes), row_(item) {
    const bool is_listed = problem.step != Step::kMark && problem.row_positions != nullptr;
    position_ = is_listed ? problem.row_positions[item] : item;
  }

  LK_HOST_DEVICE void run() const {
    if (problem_.step == Step::kMark) return mark();
    if (problem_.step == Step::kPick) return pick();
    if (problem_.tokens[position_] == 0) finish();
  }

 private:
  using Problem = IdListProblem;
  using Step = Problem::Step;

  // The slot with the highest capped logit, and among equals the lowest id.
  struct Best {
    double capped_logit;
    int64_t id;
  };

  // The normaliser of the softmax that the scored ids are taken from.
  struct Softmax {
    double reference;  // A capped logit,
    double logprob;    // and its log-probability.
  };

  // Each lane takes every `size`th of the slots [begin, end).
  template <class Visitor>
  LK_HOST_DEVICE void for_slots(int64_t begin, int64_t end, const Visitor& visit) const {
    LK_DEVICE_NO_UNROLL
    for (int64_t i = begin + lanes_.lane; i < end; i += lanes_.size) visit(i);
  }

  LK_HOST_DEVICE int64_t at(int operand) const {
    return offset_of(problem_.positions, operand, position_);
  }
  LK_HOST_DEVICE IdSlot* slots() const {
    return problem_.slots.address() + row_ * problem_.num_slots();
  }
  LK_HOST_DEVICE double number(int which) const {
    return load_float<double>(problem_.numbers, real_dtype(problem_.logits.dtype),
                              which * problem_.rows.count + row_);
  }
  LK_HOST_DEVICE void set_number(int which, double value) const {
    store_float(problem_.numbers, real_dtype(problem_.logits.dtype),
                which * problem_.rows.count + row_, value);
  }
  LK_HOST_DEVICE LogitMap<double> map() const {
    return LogitMap<double>::of(problem_.logit_scale, problem_.softcap);
  }

  // The id in slot `i`, or kIgnoredToken or kBadToken.
  LK_HOST_DEVICE int64_t read_id(int64_t i) const {
    const bool is_scored = i >= problem_.support_size;
    const AxisTensor<const void>& list = is_scored ? problem_.ids : problem_.support;
    const IdRange& range = is_scored ? problem_.id_range : problem_.support_range;
    const int64_t id = load_integer(list.data, list.dtype,
                                    at(is_scored ? Problem::kIds : Problem::kSupport) +
                                        (is_scored ? i - problem_.support_size : i) * list.stride);
    if (is_ignored(range, id)) return kIgnoredToken;
    return in_range(range, id) ? id : kBadToken;
  }

  LK_HOST_DEVICE void write_id_results(int64_t slot, double logprob, bool is_top1) const {
    const int64_t k = slot - problem_.support_size;
    if (const AxisTensor<void>& to = problem_.logprobs; to.data != nullptr) {
      store_float(to.data, to.dtype, at(Problem::kLogprobs) + k * to.stride, logprob);
    }
    if (const AxisTensor<void>& to = problem_.is_top1; to.data != nullptr) {
      static_cast<bool*>(to.data)[at(Problem::kIsTop1) + k * to.stride] = is_top1;
    }
  }

  template <class ValueOf>
  LK_HOST_DEVICE void write_summaries(const ValueOf& value_of) const {
    for_slots(0, kRowSummaries, [&](int64_t j) {
      const AxisTensor<void>& to = problem_.summaries[j];
      const auto which = static_cast<int>(j);
      if (to.data == nullptr) return;
      store_float(to.data, to.dtype, at(Problem::kSummary + which), value_of(which));
    });
  }

  LK_HOST_DEVICE void mark() const {
    int bad = 0;
    int scored = 0;
    for_slots(0, problem_.num_slots(), [&](int64_t i) {
      const int64_t id = read_id(i);
      if (id == kBadToken) bad = 1;
      if (id >= 0 && i >= problem_.support_size) scored = 1;
    });
    const int64_t uncounted = lanes_.sum(scored) > 0 ? 0 : kIgnoredToken;
    const int64_t token = lanes_.sum(bad) > 0 ? kBadToken : uncounted;
    if (lanes_.lane == 0) problem_.tokens[position_] = token;
    if (token == 0) return;
    const double filler = token == kBadToken ? not_a_number<double>() : 0;
    for_slots(problem_.support_size, problem_.num_slots(), [&](int64_t i) {
      write_id_results(i, read_id(i) == kIgnoredToken ? 0 : filler, false);
    });
    write_summaries([&](int /*which*/) { return filler; });
  }

  LK_HOST_DEVICE Best best_of(int64_t end) const {
    const auto better = [](const Best& a, const Best& b) {
      const bool wins = b.capped_logit > a.capped_logit;
      return wins || (b.capped_logit == a.capped_logit && b.id < a.id) ? b : a;
    };
    Best best{-infinity<double>(), INT64_MAX};
    for_slots(0, end, [&](int64_t i) {
      const IdSlot& slot = slots()[i];
      if (slot.id < 0) return;
      const double capped = map().capped_logit(slot.logit);
      best = better(best, {capped == capped ? capped : -infinity<double>(), slot.id});
    });
    return lanes_.reduce(best, better);
  }

  LK_HOST_DEVICE double read_upstream(int64_t slot) const {
    const int64_t k = slot - problem_.support_size;
    return load_number(problem_.upstream, at(Problem::kLogprobs) + k * problem_.upstream_stride);
  }

  LK_HOST_DEVICE double total_upstream() const {
    double total = 0;
    for_slots(problem_.support_size, problem_.num_slots(),
              [&](int64_t i) { total += slots()[i].id >= 0 ? read_upstream(i) : 0; });
    return lanes_.sum(total);
  }

  LK_HOST_DEVICE void pick() const {
    int64_t lead = problem_.tokens[position_];
    double upstream = 0;
    if (lead == 0) {
      const AxisTensor<const void>& logits = problem_.logits;
      const int64_t row = offset_of(problem_.rows, Problem::kLogits, row_);
      for_slots(0, problem_.num_slots(), [&](int64_t i) {
        const int64_t id = read_id(i);
        slots()[i] = {
            id,
            id < 0 ? 0 : load_float<double>(logits.data, logits.dtype, row + id * logits.stride),
            0};
      });
      lanes_.sync();
      lead = best_of(problem_.num_slots()).id;
      // A softmax over a support gives no gradient to the rest of the row.
      if (problem_.grad.data != nullptr && !problem_.has_support) upstream = total_upstream();
    }
    if (lanes_.lane != 0) return;
    problem_.leads[row_] = lead;
    set_number(Problem::kLeadUpstream, upstream);
    for (int j = 0; j < kRowSummaries; ++j) {
      set_number(Problem::kLeadUpstream + 1 + j,
                 load_number(problem_.summary_upstreams[j], at(Problem::kSummary + j)));
    }
  }

  // An entry of the table is ~slot, so that 0 is empty and the largest entry is the first slot.
  // Returns the entry of the id in slot `i`, which it takes for that slot if there is none yet.
  LK_HOST_DEVICE unsigned long long* entry_of(int64_t i) const {
    constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
    unsigned long long* const table = problem_.table.address() + row_ * problem_.table_size;
    const int64_t id = slots()[i].id;
    for (uint64_t place = static_cast<uint64_t>(id) * kGoldenRatio >> 24;; ++place) {
      unsigned long long* const entry = table + (place & (problem_.table_size - 1));
      const auto held = Lanes::compare_and_swap(entry, 0, ~static_cast<unsigned long long>(i));
      if (held == 0 || slots()[~held].id == id) return entry;
    }
  }

  LK_HOST_DEVICE int64_t first_slot_of(int64_t i) const {
    return static_cast<int64_t>(~*entry_of(i));
  }
  LK_HOST_DEVICE bool is_first(int64_t i) const {
    return slots()[i].id >= 0 && first_slot_of(i) == i;
  }

  LK_HOST_DEVICE void index_slots() const {
    for_slots(0, problem_.table_size,
              [&](int64_t i) { problem_.table[row_ * problem_.table_size + i] = 0; });
    lanes_.sync();
    for_slots(0, problem_.num_slots(), [&](int64_t i) {
      if (slots()[i].id >= 0) Lanes::store_max(entry_of(i), ~static_cast<unsigned long long>(i));
    });
    lanes_.sync();
  }

  LK_HOST_DEVICE double logprob_in(const Softmax& softmax, int64_t i) const {
    const LogitMap<double> rule = map();
    const double capped = rule.capped_logit(slots()[i].logit);
    if (capped == softmax.reference) return softmax.logprob;
    return softmax.logprob - rule.gap_slope * scaled_gap(softmax.reference, capped, rule.gap_scale);
  }

  LK_HOST_DEVICE Softmax softmax_of_support() const {
    const Best best = best_of(problem_.support_size);
    if (best.capped_logit == -infinity<double>()) return {0, not_a_number<double>()};
    double others = 0;
    for_slots(0, problem_.support_size, [&](int64_t i) {
      if (is_first(i) && slots()[i].id != best.id) {
        others += std::exp(logprob_in({best.capped_logit, 0}, i));
      }
    });
    return {best.capped_logit, -std::log1p(lanes_.sum(others))};
  }

  LK_HOST_DEVICE void finish() const {
    const Softmax whole{best_of(problem_.num_slots()).capped_logit, number(Problem::kLeadLogprob)};
    const bool has_probabilities = whole.logprob == whole.logprob;
    if (problem_.table_size > 0) index_slots();
    const Softmax scoring = problem_.has_support ? softmax_of_support() : whole;
    const auto logprob_of = [&](int64_t i) {
      const bool is_outside = problem_.has_support && first_slot_of(i) >= problem_.support_size;
      if (!has_probabilities) return whole.logprob;
      return is_outside ? -infinity<double>() : logprob_in(scoring, i);
    };
    if (problem_.grad.data != nullptr) {
      if (has_probabilities) write_gradient(whole, logprob_of);
      return;
    }
    for_slots(problem_.support_size, problem_.num_slots(), [&](int64_t i) {
      const int64_t id = slots()[i].id;
      const bool is_lead = problem_.is_top1.data != nullptr && id == problem_.leads[row_];
      write_id_results(i, id < 0 ? 0 : logprob_of(i), is_lead && problem_.lead_is_top1[row_]);
    });
    write_summaries([&](int which) {
      return has_probabilities ? number(Problem::kLeadLogprob + 1 + which) : whole.logprob;
    });
  }

  // The summaries' part of the gradient at a class whose log-probability in the row is `logprob`.
  LK_HOST_DEVICE double summaries_gradient(double logprob) const {
    const auto value = [&](int which) { return number(Problem::kLeadLogprob + 1 + which); };
    const auto upstream = [&](int which) { return number(Problem::kLeadUpstream + 1 + which); };
    const double p = std::exp(logprob);
    double sum = upstream(kMeanLogit) / static_cast<double>(problem_.num_classes);
    if (problem_.has_summary_upstream[kRowEntropy]) {
      sum -= upstream(kRowEntropy) * weighted(p, logprob + value(kRowEntropy));
    }
    if (problem_.has_summary_upstream[kLogSumSqProbs]) {
      sum += upstream(kLogSumSqProbs) * 2 * p * std::expm1(logprob - value(kLogSumSqProbs));
    }
    return sum;
  }

  // Replaces the gradient at each listed class by its whole value, so that it is rounded only once.
  template <class LogprobOf>
  LK_HOST_DEVICE void write_gradient(const Softmax& whole, const LogprobOf& logprob_of) const {
    const double total = total_upstream();
    // One lane adds them all, so that the terms of a repeated id have a fixed order.
    LK_DEVICE_NO_UNROLL
    for (int64_t i = problem_.support_size; i < problem_.num_slots() && lanes_.lane == 0; ++i) {
      if (slots()[i].id < 0) continue;
      const int64_t first = first_slot_of(i);
      if (!problem_.has_support || first < problem_.support_size) {
        slots()[first].upstream += read_upstream(i);
      }
    }
    lanes_.sync();
    const AxisTensor<void>& grad = problem_.grad;
    const int64_t row = offset_of(problem_.rows, Problem::kGrad, row_);
    for_slots(0, problem_.num_slots(), [&](int64_t i) {
      if (!is_first(i)) return;
      const IdSlot& slot = slots()[i];
      const double logprob = logprob_of(i);
      // Both are upstream - total * p. The first keeps its digits when p is near 1.
      const double of_logprobs = logprob > -1 ? slot.upstream - total - total * std::expm1(logprob)
                                              : slot.upstream - total * std::exp(logprob);
      store_float(grad.data, grad.dtype, row + slot.id * grad.stride,
                  (of_logprobs + summaries_gradient(logprob_in(whole, i))) * problem_.logit_scale *
                      map().cap_derivative(slot.logit));
    });
  }

  const Problem& problem_;
  const Lanes& lanes_;
  int64_t row_;
  int64_t position_;
};

}  // namespace logitkit
