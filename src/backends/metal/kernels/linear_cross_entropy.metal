// The fused head's steps around its matmuls. A token costs the matmuls millions of operations, so
// one threadgroup is enough to choose the tokens and to add up their results.
namespace logitkit {
namespace msl {

enum : int32_t { kIgnoredToken = -1, kBadToken = -2 };  // As in problems/linear_cross_entropy.h.

inline void choose_tokens(thread const Thread& t, constant ChooseTokens& args) {
  const int64_t count = args.targets.positions.count;
  int64_t listed = 0;
  uint64_t counted = 0;
  Double weight = 0;
  for (int64_t first = 0; first < count; first += kGroupThreads) {
    const int64_t position = first + t.index;
    Target target = {0, false, false, 0};
    if (position < count) target = target_at(t, args.targets, position);
    const bool is_chosen =
        position < count && (target.is_counted || target.is_bad || args.drops_ignored == 0);
    counted += target.is_counted ? 1 : 0;
    weight = add(weight, double_of(target.weight));
    const int64_t place = prefix_sum(t, is_chosen ? 1 : 0, listed);
    if (!is_chosen) continue;
    address_of<int64_t>(t, args.positions)[place] = position;
    const int64_t uncounted = target.is_bad ? kBadToken : kIgnoredToken;
    address_of<int64_t>(t, args.ids)[place] = target.is_counted ? target.id : uncounted;
  }
  counted = across_group(t, kSum, counted);
  weight = across_group(t, kDoubleSum, weight);
  if (t.index == 0)
    *address_of<TokenTotals>(t, args.totals) =
        TokenTotals{static_cast<uint64_t>(listed), counted, 0, weight, 0, 0};
}

inline Run token_row(thread const Thread& t, constant TokenRows& rows, int64_t row,
                     int64_t columns) {
  const int64_t position =
      is_given(rows.positions) ? address_of<int64_t>(t, rows.positions)[row] : row;
  return run_of(t, rows.data, offsets_at(rows.walk, position).of[0], columns);
}

inline void copy_rows(thread const Thread& t, constant CopyRows& args) {
  const int64_t packs = (args.columns + kPack - 1) / kPack;
  for (int64_t item = grid_index(t); item < args.rows * packs; item += grid_size(t)) {
    const int64_t row = quotient(item, packs);
    const int64_t first = (item - row * packs) * kPack;
    const bool is_ignored_token =
        is_given(args.ids) && address_of<int64_t>(t, args.ids)[row] == kIgnoredToken;
    const bool reads = is_given(args.from.data.data) && !is_ignored_token;
    Pack x = reads ? load_pack(token_row(t, args.from, row, args.columns), first, 0)
                   : pack_of(args.filler);
    const Run to = token_row(t, args.to, row, args.columns);
    if (args.accumulate != 0) {
      const Pack before = load_pack(to, first, 0);
      for (int j = 0; j < kPack; ++j) x.of[j] += before.of[j];
    }
    store_pack(to, first, x);
  }
}

inline void sum_tokens(thread const Thread& t, constant SumTokens& args) {
  const bool has_stats = is_given(args.entropy_out.data);
  Double loss = 0;
  Double entropy = 0;
  uint64_t correct = 0;
  for (int64_t token = t.index; token < args.count; token += kGroupThreads) {
    loss = add(loss, load_double(t, args.losses, token));
    if (!has_stats) continue;
    entropy = add(entropy, load_double(t, args.entropies, token));
    correct += address_of<uint8_t>(t, args.correct)[token];
  }
  loss = across_group(t, kDoubleSum, loss);
  entropy = across_group(t, kDoubleSum, entropy);
  correct = across_group(t, kSum, correct);
  if (t.index != 0) return;
  device const TokenTotals* chosen = address_of<TokenTotals>(t, args.chosen);
  if (args.reduces_loss != 0) write_reduced_loss(t, args.targets, loss, chosen->weight);
  if (!has_stats) return;
  *address_of<uint64_t>(t, args.counted_out) = chosen->counted;
  *address_of<uint64_t>(t, args.correct_out) = correct;
  store_float(t, args.entropy_out, 0, float_of(entropy));
}

}  // namespace msl
}  // namespace logitkit
