// Cross-entropy, as a row operator. The formulas are those of rules/formulas.h.
namespace logitkit {
namespace msl {

enum : int32_t { kMass, kGap };                             // Its sums, as in RowStats.
enum : int32_t { kExpFactor, kAtTarget, kScaledUpstream };  // Its factors.

// These two have the fields of the structs of the same names in rules/, which the formulas read.
struct RowStats {
  float max;
  float sum_exp_others;
  float mass;
  float gap;
};

struct PositionFacts {
  RowStats stats;
  float log_sum;
  float target_capped_logit;
  float target_weight;
};

struct LossRow {
  bool is_skipped;
  float slope_log2;
  int64_t position;
  Offsets at;
  Target target;
  Run logits;
  Run weights;
  Run probabilities;
  Run grad;
  Run target_grad;
};

inline LossRow open_row(thread const Thread& t, constant LossRows& args, int64_t position) {
  constant Targets& targets = args.targets;
  const Offsets at = offsets_at(targets.positions, position);
  const Target target = load_target(t, targets, at.of[kTarget]);
  const int64_t size = args.spans.size;
  const bool is_soft = targets.is_soft != 0;
  // A call that works in place and has a bad id leaves the logits as they were.
  const bool keeps_logits =
      args.guards_logits != 0 && address_of<LossTotals>(t, args.tally)->bad_ids > 0;
  return LossRow{!target.is_counted,
                 args.rules.map.slope_log2,
                 position,
                 at,
                 target,
                 run_of(t, args.logits, at.of[kLogits], size),
                 run_of(t, targets.weight, 0, size),
                 run_of(t, targets.target, is_soft ? at.of[kTarget] : 0, is_soft ? size : 0),
                 run_of(t, args.grad, at.of[kGrad], keeps_logits ? 0 : size),
                 run_of(t, args.target_grad, at.of[kTargetGrad], size)};
}

// The mass that the spread part of the target puts on each class of a pack, and 0 past the row.
inline Pack load_mass(constant LossRows& args, thread const LossRow& row, Pack weights,
                      int64_t first) {
  Pack mass = load_pack(row.probabilities, first, 0);
  for (int j = 0; j < kPack; ++j) {
    mass.of[j] =
        first + j < row.logits.size ? spread_mass_of(args.rules, weights.of[j], mass.of[j]) : 0;
  }
  return mass;
}

inline void rescale(constant LossRows& args, thread PartStats& stats, float max, float /*decay*/) {
  stats.own[kGap] +=
      weighted(stats.own[kMass], scaled_gap(max, stats.max, args.rules.map.gap_scale));
}

inline void accumulate(constant LossRows& args, thread const LossRow& row, thread PartStats& stats,
                       int64_t first) {
  const Pack x = load_capped(args.rules.map, row.logits, first);
  add_logits(args, row, stats, x);
  if (args.has_spread == 0) return;
  const Pack masses = load_mass(args, row, load_pack(row.weights, first, 1), first);
  float mass = 0;
  float gap = 0;
  for (int j = 0; j < kPack; ++j) {
    mass += masses.of[j];
    gap +=
        weighted(masses.of[j], scaled_gap(shift_of(stats.max), x.of[j], args.rules.map.gap_scale));
  }
  stats.own[kMass] += mass;
  stats.own[kGap] += gap;
}

// CrossEntropyProblem::stats_out lists the fields that are saved.
inline RowStats stats_of(thread const Thread& t, constant LossRows& args, thread const LossRow& row,
                         thread const PartStats& scanned, bool leads) {
  const int64_t count = args.spans.rows;
  RowStats stats = {0, 0, 0, 0};
  if (is_given(args.stats_in)) {
    device const float* saved = address_of<float>(t, args.stats_in) + row.position;
    stats = RowStats{saved[0], saved[count], saved[2 * count], 0};
  } else if (!row.is_skipped) {
    stats = RowStats{scanned.max, sum_exp_others(scanned), scanned.own[kMass], scanned.own[kGap]};
  }
  stats.sum_exp_others = others_or_nan(stats.max, stats.sum_exp_others);
  if (leads && is_given(args.stats_out)) {
    device float* saved = address_of<float>(t, args.stats_out) + row.position;
    saved[0] = stats.max;
    saved[count] = stats.sum_exp_others;
    saved[2 * count] = stats.mass;
  }
  return stats;
}

inline RowFactors finish(thread const Thread& t, constant LossRows& args, thread const LossRow& row,
                         thread const PartStats& scanned, bool leads) {
  const RowStats stats = stats_of(t, args, row, scanned, leads);
  const bool has_class = !row.is_skipped && args.targets.is_soft == 0;
  const float target_logit =
      has_class ? capped(args.rules.map, load(row.logits, row.target.id)) : stats.max;
  const PositionFacts facts = {stats, log1p_of(stats.sum_exp_others), target_logit,
                               row.target.weight};
  if (leads) {
    const float loss =
        row.is_skipped ? filler_of(row.target) : position_loss<float>(args.rules, facts);
    if (is_given(args.losses)) {
      address_of<float>(t, args.losses)[row.position] = loss;
    } else {
      store_float(t, args.targets.loss, row.at.of[kLoss], loss);
    }
  }
  if (!is_given(args.tally)) return RowFactors{};
  const Double scale = address_of<LossTotals>(t, args.tally)->scale;
  const float upstream =
      float_of(multiply(load_number(t, args.upstream, row.at.of[kUpstream]), scale));
  const float target_exp = exp2_of((target_logit - stats.max) * row.slope_log2);
  const PositionGradient<float> gradient =
      position_gradient(args.rules, facts, target_exp, upstream);
  return RowFactors{stats.max, facts.log_sum, {gradient.exp_factor, gradient.at_target, upstream}};
}

inline void write_pack(constant LossRows& args, thread const LossRow& row,
                       thread const RowFactors& factors, int64_t first) {
  if (row.is_skipped) return store_pack(row.grad, first, pack_of(filler_of(row.target)));
  const Pack stored = load_pack(row.logits, first, 0);
  const float upstream = factors.own[kScaledUpstream];
  const Pack weights = args.has_spread != 0 ? load_pack(row.weights, first, 1) : pack_of(1);
  const Pack mass = args.has_spread != 0 ? load_mass(args, row, weights, first) : pack_of(0);
  const int64_t target = row.target.id - first;
  Pack x;
  Pack grad;
  for (int j = 0; j < kPack; ++j) {
    x.of[j] = capped(args.rules.map, stored.of[j]);
    const float other =
        factors.own[kExpFactor] * exp2_of((x.of[j] - factors.max) * row.slope_log2) -
        weighted(mass.of[j], upstream);
    grad.of[j] = (j == target ? factors.own[kAtTarget] : other) *
                 cap_derivative(args.rules.map, stored.of[j]);
  }
  store_pack(row.grad, first, grad);
  if (row.target_grad.size == 0) return;
  for (int j = 0; j < kPack; ++j) {
    grad.of[j] = soft_target_gradient(args.rules, factors.max, factors.log_sum, x.of[j],
                                      weights.of[j], upstream);
  }
  store_pack(row.target_grad, first, grad);
}

inline void loss_rows(thread const Thread& t, constant LossRows& args) {
  reduce_rows(t, args, !is_given(args.stats_in));
}

}  // namespace msl
}  // namespace logitkit
