// What the loss, entropy and the fused head share: a position's target, the softcap, and the sums
// over positions.
namespace logitkit {
namespace msl {

struct Target {
  int64_t id;  // -1 for a soft target.
  bool is_counted;
  bool is_bad;
  float weight;  // Of a class target that counts, and otherwise 0.
};

// Checks the id as it loads it, so that nothing is read through a bad one.
inline Target load_target(thread const Thread& t, constant Targets& targets, int64_t offset) {
  if (targets.is_soft != 0) return Target{-1, true, false, 0};
  const int64_t id = load_integer(t, targets.target, offset);
  if (!is_counted(targets.ids, id)) return Target{id, false, is_bad(targets.ids, id), 0};
  const bool is_weighted = is_given(targets.weight.data);
  return Target{id, true, false,
                is_weighted ? load_float(t, targets.weight, id * targets.weight.stride) : 1};
}

inline Target target_at(thread const Thread& t, constant Targets& targets, int64_t position) {
  return load_target(t, targets, offsets_at(targets.positions, position).of[kTarget]);
}

// Every result of a position that does not count.
inline float filler_of(Target target) { return target.is_bad ? not_a_number() : 0; }

// These two are those of LogitMap. Metal's tanh overflows inside for large arguments, where it
// is 1.
inline float capped(constant LogitMap& map, float value) {
  if (map.cap_rate == 0 || is_infinite(value) || is_nan(value)) return value;
  const float u = map.cap_rate * value;
  return metal::precise::tanh(u > 20 ? 20 : (u < -20 ? -20 : u));
}

inline float cap_derivative(constant LogitMap& map, float value) {
  if (map.cap_rate == 0 || is_infinite(value)) return 1;
  return tanh_derivative(metal::precise::exp(-2 * magnitude(map.cap_rate * value)));
}

inline Pack load_capped(constant LogitMap& map, Run logits, int64_t first) {
  Pack x = load_pack(logits, first, -infinity());
  if (map.cap_rate == 0) return x;
  for (int j = 0; j < kPack; ++j) x.of[j] = capped(map, x.of[j]);
  return x;
}

// numerator / the mean's denominator, or `over_nothing` if that is 0.
inline Double over_denominator(thread const Thread& t, constant Targets& targets, Double numerator,
                               Double counted_weight, Double over_nothing) {
  const Double divisor =
      targets.divides_by_weight != 0 ? counted_weight : load_number(t, targets.denominator, 0);
  return is_zero(divisor) ? over_nothing : divide(numerator, divisor);
}

inline void write_reduced_loss(thread const Thread& t, constant Targets& targets, Double sum,
                               Double counted_weight) {
  store_float(t, targets.loss, 0,
              float_of(over_denominator(t, targets, sum, counted_weight, double_nan())));
}

inline void sum_positions(thread const Thread& t, constant SumPositions& args) {
  LossTotals sums = {0, 0, 0, 0};
  if (args.part_count > 0) {
    if (t.index < args.part_count) sums = address_of<LossTotals>(t, args.parts)[t.index];
  } else if (args.reads_targets != 0) {
    for (int64_t i = grid_index(t); i < args.targets.positions.count; i += grid_size(t)) {
      const Target target = target_at(t, args.targets, i);
      sums.weight = add(sums.weight, double_of(target.weight));
      sums.bad_ids += target.is_bad ? 1 : 0;
      if (is_given(args.losses))
        sums.loss = add(sums.loss, double_of(address_of<float>(t, args.losses)[i]));
    }
  }
  sums.loss = across_group(t, kDoubleSum, sums.loss);
  sums.weight = across_group(t, kDoubleSum, sums.weight);
  sums.bad_ids = across_group(t, kSum, sums.bad_ids);
  if (t.index != 0) return;
  if (t.groups > 1) {
    address_of<LossTotals>(t, args.parts)[t.group] = sums;
  } else if (is_given(args.losses)) {
    write_reduced_loss(t, args.targets, sums.loss, sums.weight);
  } else {
    sums.scale = over_denominator(t, args.targets, args.logit_scale, sums.weight, 0);
    *address_of<LossTotals>(t, args.tally) = sums;
  }
}

}  // namespace msl
}  // namespace logitkit
