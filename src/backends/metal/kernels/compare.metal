// Compares two tensors by the rules of rules/compare.h. It computes in software float64, so that a
// difference at the edge of the tolerance gets the CPU's verdict.
namespace logitkit {
namespace msl {

// The order of the counts in Differences.
enum : int32_t {
  kMismatches,
  kActualNaNs,
  kActualInfinities,
  kGoldenNaNs,
  kGoldenInfinities,
  kCounts
};

// It is 0 only for equal integers, also for those that a float64 cannot tell apart.
inline Double distance_between(Integer a, Integer b) {
  if (a.sign != b.sign) return add(make_double(0, a.size, 0), make_double(0, b.size, 0));
  return make_double(0, a.size > b.size ? a.size - b.size : b.size - a.size, 0);
}

inline void add_element(thread const Thread& t, constant CompareElements& args, int64_t index,
                        thread Differences& sums) {
  const Offsets at = offsets_at(args.walk, index);
  const Double actual = load_double(t, args.actual, at.of[0]);
  const Double golden = load_double(t, args.golden, at.of[1]);
  if (!is_finite(actual)) ++sums.counts[is_double_nan(actual) ? kActualNaNs : kActualInfinities];
  if (!is_finite(golden)) ++sums.counts[is_double_nan(golden) ? kGoldenNaNs : kGoldenInfinities];

  Double absolute = 0;
  if (!is_float(args.actual) && !is_float(args.golden)) {
    absolute = distance_between(load_signed(t, args.actual, at.of[0]),
                                load_signed(t, args.golden, at.of[1]));
  } else if (actual != golden || (is_double_nan(actual) && args.equal_nan == 0)) {
    absolute = without_sign(add(actual, negated(golden)));
  }
  if (absolute == 0) return;
  // An infinite golden value must not widen the tolerance.
  const Double size = is_finite(golden) ? without_sign(golden) : 0;
  const Double allowed = without_sign(add(args.atol, multiply(args.rtol, size)));
  const Double relative = divide(absolute, add(size, args.relative_floor));
  if (absolute > allowed || is_double_nan(allowed)) ++sums.counts[kMismatches];
  sums.relative_sum = add(sums.relative_sum, relative);
  sums.max_relative = combined(kMax, sums.max_relative, relative);
  if (absolute > sums.max_absolute) {
    sums.max_absolute = absolute;
    sums.worst = static_cast<uint64_t>(index);
  }
}

inline void compare_elements(thread const Thread& t, constant CompareElements& args) {
  Differences own = {};
  for (int64_t index = grid_index(t); index < args.walk.count; index += grid_size(t))
    add_element(t, args, index, own);
  Differences all;
  all.relative_sum = across_group(t, kDoubleSum, own.relative_sum);
  all.max_relative = across_group(t, kMax, own.max_relative);
  all.max_absolute = across_group(t, kMax, own.max_absolute);
  all.worst = across_group(t, kMin, own.max_absolute == all.max_absolute ? own.worst : ~0UL);
  for (int i = 0; i < kCounts; ++i) all.counts[i] = across_group(t, kSum, own.counts[i]);
  if (t.index == 0) address_of<Differences>(t, args.parts)[t.group] = all;
}

}  // namespace msl
}  // namespace logitkit
