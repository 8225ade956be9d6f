// Log-probabilities together with entropy, as a row operator. The formulas are those of
// rules/formulas.h.
namespace logitkit {
namespace msl {

// Its sums. kMoment is EntropyStats::moment. kLead = (1 if the id's logit is the maximum) - (the
// number of earlier logits that equal the maximum), so it is 1 exactly if the id is the row's
// argmax.
enum : int32_t { kMoment, kLead };
enum : int32_t { kOffsetTerm, kLinearTerm, kAtId };  // Its factors, as in EntropyGradient.

struct EntropyRow {
  bool is_skipped;
  float slope_log2;
  int64_t position;
  Offsets at;
  Target target;
  Run logits;
  Run grad;
};

inline EntropyRow open_row(thread const Thread& t, constant EntropyRows& args, int64_t position) {
  const Offsets at = offsets_at(args.targets.positions, position);
  const Target target = load_target(t, args.targets, at.of[kTarget]);
  return EntropyRow{!target.is_counted,
                    args.rules.map.slope_log2,
                    position,
                    at,
                    target,
                    run_of(t, args.logits, at.of[kLogits], args.spans.size),
                    run_of(t, args.grad, at.of[kGrad], args.spans.size)};
}

inline void rescale(constant EntropyRows& /*args*/, thread PartStats& stats, float max,
                    float decay) {
  stats.own[kMoment] =
      weighted(decay, stats.own[kMoment] + (max - stats.max) * (stats.ties + stats.below));
  stats.own[kLead] = 0;
}

inline void accumulate(constant EntropyRows& args, thread const EntropyRow& row,
                       thread PartStats& stats, int64_t first) {
  const Pack x = load_capped(args.rules.map, row.logits, first);
  const Pack exps = add_logits(args, row, stats, x);
  const int64_t id = row.target.id - first;
  float moment = 0;
  for (int j = 0; j < kPack; ++j) {
    moment += weighted(exps.of[j], shift_of(stats.max) - x.of[j]);
    if (j <= id && x.of[j] == stats.max) stats.own[kLead] += j == id ? 1 : -1;
  }
  stats.own[kMoment] += moment;
}

// The operands of `args.positions` are the entropy and its upstream gradient.
inline RowFactors finish(thread const Thread& t, constant EntropyRows& args,
                         thread const EntropyRow& row, thread const PartStats& stats, bool leads) {
  constant LogitMap& map = args.rules.map;
  const Offsets of_entropy = offsets_at(args.positions, row.position);
  const float others = others_or_nan(stats.max, sum_exp_others(stats));
  const float log_sum = log1p_of(others);
  const float stored = row.is_skipped ? 0 : load(row.logits, row.target.id);
  const float logit = capped(map, stored);
  if (leads) {
    const float logprob = -map.gap_slope * scaled_gap(stats.max, logit, map.gap_scale) - log_sum;
    const float entropy = entropy_of(others, stats.own[kMoment], map.slope, log_sum);
    store_float(t, args.targets.loss, row.at.of[kLoss],
                row.is_skipped ? filler_of(row.target) : logprob);
    store_float(t, args.entropy, of_entropy.of[0],
                row.is_skipped ? filler_of(row.target) : entropy);
    if (is_given(args.correct))
      address_of<uint8_t>(t, args.correct)[row.position] =
          !is_nan(others) && stats.own[kLead] == 1 ? 1 : 0;
  }
  if (row.grad.size == 0 || row.is_skipped) return RowFactors{};
  const float below = stats.max - logit;
  const EntropyGradient<float> gradient = entropy_gradient(
      others, stats.own[kMoment], map.slope, below, exp2_of(-below * map.slope_log2),
      float_of(multiply(args.logit_scale, load_number(t, args.upstream, row.at.of[kUpstream]))),
      float_of(
          multiply(args.logit_scale, load_number(t, args.entropy_upstream, of_entropy.of[1]))));
  return RowFactors{stats.max, log_sum, {gradient.offset, gradient.linear, gradient.at_target}};
}

inline void write_pack(constant EntropyRows& args, thread const EntropyRow& row,
                       thread const RowFactors& factors, int64_t first) {
  if (row.is_skipped) return store_pack(row.grad, first, pack_of(filler_of(row.target)));
  Pack x = load_pack(row.logits, first, 0);
  const int64_t id = row.target.id - first;
  for (int j = 0; j < kPack; ++j) {
    const float below = factors.max - capped(args.rules.map, x.of[j]);
    const float e = exp2_of(-below * row.slope_log2);
    const float other =
        e * factors.own[kOffsetTerm] + weighted(e, below) * factors.own[kLinearTerm];
    x.of[j] = (j == id ? factors.own[kAtId] : other) * cap_derivative(args.rules.map, x.of[j]);
  }
  store_pack(row.grad, first, x);
}

inline void entropy_rows(thread const Thread& t, constant EntropyRows& args) {
  reduce_rows(t, args, true);
}

}  // namespace msl
}  // namespace logitkit
