// The row reduction, under the softmax family, the loss and entropy. An operator gives a struct for
// one row, with `is_skipped` and `slope_log2`, and these functions of its arguments:
//
//   open_row    finds the row.
//   accumulate  adds one pack to the statistics.
//   rescale     moves its own sums to a larger maximum.
//   finish      writes the row's results, and returns the factors for its elements.
//   write_pack  writes one pack of the output.
namespace logitkit {
namespace msl {

// The elements [begin, end) of a row. In a dispatch that only finishes, a span stands for its row.
struct Span {
  int64_t row;
  int64_t number;
  int64_t begin;
  int64_t end;
};

inline int64_t spans_of_a_row(constant Spans& spans) {
  return spans.stages == kFinish ? 1 : spans.count;
}

// Neighbouring threads take what lies side by side in memory.
inline Span span_at(constant Spans& spans, int64_t item) {
  const int64_t inner = spans.rows_are_inner != 0 ? spans.rows : spans_of_a_row(spans);
  const int64_t high = quotient(item, inner);
  const int64_t low = item - high * inner;
  const int64_t number = spans.rows_are_inner != 0 ? high : low;
  return Span{spans.rows_are_inner != 0 ? low : high, number, number * spans.length,
              lesser((number + 1) * spans.length, spans.size)};
}

inline PartStats empty_stats() { return PartStats{-infinity(), 0, 0, {0, 0}}; }

// As in rules/row_stats.h.
inline float shift_of(float max) { return is_minus_infinity(max) ? 0 : max; }
inline float sum_exp_others(thread const PartStats& stats) {
  return stats.below + (stats.ties > 1 ? stats.ties - 1 : 0);
}
inline float others_or_nan(float max, float others) {
  return is_minus_infinity(max) ? not_a_number() : others;
}

// It skips a NaN, which then shows in the sum.
inline float larger(float max, float value) { return !is_nan(value) && value > max ? value : max; }

// Rescales `stats` to `max`, if that is larger than its own.
template <class Args, class Row>
inline void raise_max(constant Args& args, thread const Row& row, thread PartStats& stats,
                      float max) {
  if (!(max > stats.max)) return;
  const float decay = exp2_of((stats.max - max) * row.slope_log2);
  rescale(args, stats, max, decay);
  stats.below = (stats.ties + stats.below) * decay;
  stats.ties = 0;
  stats.max = max;
}

// Adds the logits `x`, and returns exp(slope * (x - max)) for the new maximum.
template <class Args, class Row>
inline Pack add_logits(constant Args& args, thread const Row& row, thread PartStats& stats,
                       Pack x) {
  float max = stats.max;
  for (int j = 0; j < kPack; ++j) max = larger(max, x.of[j]);
  raise_max(args, row, stats, max);
  // The pack is summed by itself, because the running sum would round each tiny term away.
  Pack exps;
  float below = 0;
  for (int j = 0; j < kPack; ++j) {
    const float difference = x.of[j] - shift_of(stats.max);
    exps.of[j] = exp2_of(difference * row.slope_log2);
    stats.ties += difference == 0 ? 1 : 0;
    below += difference == 0 ? 0 : exps.of[j];
  }
  stats.below += below;
  return exps;
}

// Every lane gets the result. simd_sum is not used, because its order is not specified.
template <class Args, class Row>
inline void merge_lanes(constant Args& args, thread const Row& row, thread PartStats& stats,
                        int lanes) {
  float max = stats.max;
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    max = larger(max, exchange(max, distance));
  raise_max(args, row, stats, max);
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    stats.ties += exchange(stats.ties, distance);
    stats.below += exchange(stats.below, distance);
    for (int k = 0; k < 2; ++k) stats.own[k] += exchange(stats.own[k], distance);
  }
}

// One lane's share of a row's spans. It finds their maximum first and sums in float64, so that the
// error does not grow with their number.
template <class Args, class Row>
inline PartStats merge_spans(constant Args& args, thread const Row& row,
                             device const PartStats* parts, Share share) {
  float max = -infinity();
  for (int64_t i = share.lane; i < args.spans.count; i += share.lanes)
    max = larger(max, parts[i].max);
  Double sums[4] = {0, 0, 0, 0};
  for (int64_t i = share.lane; i < args.spans.count; i += share.lanes) {
    PartStats part = parts[i];
    raise_max(args, row, part, max);
    const float terms[4] = {part.ties, part.below, part.own[0], part.own[1]};
    for (int k = 0; k < 4; ++k) sums[k] = add(sums[k], double_of(terms[k]));
  }
  return PartStats{
      max, float_of(sums[0]), float_of(sums[1]), {float_of(sums[2]), float_of(sums[3])}};
}

template <class Args>
inline void reduce_span(thread const Thread& t, constant Args& args, Span span, Share share,
                        bool scans) {
  constant Spans& spans = args.spans;
  const auto row = open_row(t, args, span.row);
  const int64_t first = span.begin + share.lane * kPack;
  const int64_t step = share.lanes * kPack;

  PartStats stats = empty_stats();
  if (scans && !row.is_skipped && spans.stages != kWrite) {
    if ((spans.stages & kScan) != 0) {
      for (int64_t i = first; i < span.end; i += step) accumulate(args, row, stats, i);
    } else {
      stats = merge_spans(args, row, address_of<PartStats>(t, spans.parts) + span.row * spans.count,
                          share);
    }
    merge_lanes(args, row, stats, share.lanes);
  }
  if (spans.stages == kScan) {
    if (share.lane == 0)
      address_of<PartStats>(t, spans.parts)[span.row * spans.count + span.number] = stats;
    return;
  }

  RowFactors factors;
  if (spans.stages == kWrite) {
    factors = address_of<RowFactors>(t, spans.factors)[span.row];
  } else {
    factors = finish(t, args, row, stats, share.lane == 0);
    if (is_given(spans.factors) && share.lane == 0)
      address_of<RowFactors>(t, spans.factors)[span.row] = factors;
  }
  if ((spans.stages & kWrite) == 0) return;
  // The output may take the input's place, and `finish` has just read the target's logit from
  // there.
  if (share.lanes > 1) metal::simdgroup_barrier(metal::mem_flags::mem_device);
  for (int64_t i = first; i < span.end; i += step) write_pack(args, row, factors, i);
}

// Without `scans` the operator has its statistics from elsewhere.
template <class Args>
inline void reduce_rows(thread const Thread& t, constant Args& args, bool scans) {
  const Share share = share_of(t, args.spans.lanes);
  for (int64_t item = share.first; item < args.spans.rows * spans_of_a_row(args.spans);
       item += share.step) {
    reduce_span(t, args, span_at(args.spans, item), share, scans);
  }
}

}  // namespace msl
}  // namespace logitkit
