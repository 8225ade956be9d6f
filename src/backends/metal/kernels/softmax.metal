// The softmax family, as a row operator. problems/softmax.h has its formulas.
namespace logitkit {
namespace msl {

// Its sums. kDot is that of SoftmaxKind. The count of NaN tells a row whose logsumexp is NaN from
// one whose logsumexp is +inf, since both make the other statistics NaN.
enum : int32_t { kDot, kNaNs };
// Its factors, beside kDot: p = exp(x - max) * own[kScale].
enum : int32_t { kScale = 1 };

struct SoftmaxRow {
  bool is_skipped;
  float slope_log2;
  Run input;
  Run upstream;
  Run out;
};

inline bool sums_upstream(constant SoftmaxRows& args) {
  return args.kind == kSoftmaxBackward || args.kind == kLogSoftmaxBackward;
}

inline SoftmaxRow open_row(thread const Thread& t, constant SoftmaxRows& args, int64_t index) {
  const Offsets at = offsets_at(args.rows, index);
  const int64_t size = args.spans.size;
  return SoftmaxRow{false, log2_e(), run_of(t, args.input, at.of[0], size),
                    run_of(t, args.upstream, at.of[1], size), run_of(t, args.out, at.of[2], size)};
}

inline void rescale(constant SoftmaxRows& args, thread PartStats& stats, float /*max*/,
                    float decay) {
  if (args.kind == kSoftmaxBackward) stats.own[kDot] *= decay;
}

inline void accumulate(constant SoftmaxRows& args, thread const SoftmaxRow& row,
                       thread PartStats& stats, int64_t first) {
  const Pack x = load_pack(row.input, first, -infinity());
  const Pack exps = add_logits(args, row, stats, x);
  if (sums_upstream(args)) {
    const Pack g = load_pack(row.upstream, first, 0);
    float dot = 0;
    for (int j = 0; j < kPack; ++j)
      dot += g.of[j] * (args.kind == kSoftmaxBackward ? exps.of[j] : 1);
    stats.own[kDot] += dot;
  } else if (args.kind >= kLogSumExpBackward) {
    for (int j = 0; j < kPack; ++j) stats.own[kNaNs] += is_nan(x.of[j]) ? 1 : 0;
  }
}

inline RowFactors finish(thread const Thread& /*t*/, constant SoftmaxRows& args,
                         thread const SoftmaxRow& row, thread const PartStats& stats, bool leads) {
  const bool has_no_nan = args.kind >= kLogSumExpBackward && stats.own[kNaNs] == 0;
  const bool sum_is_infinite = has_no_nan && is_nan(stats.below);
  const float others = sum_is_infinite ? 0 : others_or_nan(stats.max, sum_exp_others(stats));
  RowFactors factors = {
      shift_of(stats.max), log1p_of(others), {stats.own[kDot], 1 / (1 + others), 0}};
  if (args.kind == kSoftmaxBackward) factors.own[kDot] *= factors.own[kScale];
  if (args.kind == kLogSumExpBackward) factors.own[kDot] = load(row.upstream, 0);
  if (args.kind == kLogSumExp && leads) {
    store(row.out, 0,
          has_no_nan && is_minus_infinity(stats.max) ? stats.max : factors.max + factors.log_sum);
  }
  return factors;
}

inline void write_pack(constant SoftmaxRows& args, thread const SoftmaxRow& row,
                       thread const RowFactors& factors, int64_t first) {
  Pack x = load_pack(row.input, first, 0);
  const Pack g = sums_upstream(args) ? load_pack(row.upstream, first, 0) : pack_of(0);
  const float dot = factors.own[kDot];
  for (int j = 0; j < kPack; ++j) {
    const float difference = x.of[j] - factors.max;
    if (args.kind == kLogSoftmax) {
      x.of[j] = difference - factors.log_sum;
      continue;
    }
    const float p = exp2_of(difference * log2_e()) * factors.own[kScale];
    x.of[j] = p;
    if (args.kind == kSoftmaxBackward) x.of[j] = p * (g.of[j] - dot);
    if (args.kind == kLogSoftmaxBackward) x.of[j] = g.of[j] - p * dot;
    if (args.kind == kLogSumExpBackward) x.of[j] = p * dot;
  }
  store_pack(row.out, first, x);
}

inline void softmax_rows(thread const Thread& t, constant SoftmaxRows& args) {
  reduce_rows(t, args, true);
}

}  // namespace msl
}  // namespace logitkit
