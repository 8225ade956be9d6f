// argmax, argmin, max, min and count_nan. Elements are compared by their bits, so the result
// depends neither on how the compiler treats NaN nor on whether the GPU flushes subnormal numbers.
namespace logitkit {
namespace msl {

// As order_key in rules/order.h, of the value or, for the smallest, of its negative.
inline int64_t search_key(int64_t search, float value) {
  const int64_t size = bits_of(value) & 0x7FFFFFFFU;
  const bool rises = (bits_of(value) >> 31 == 0) == (search == kLargest);
  return is_nan(value) ? 0xFFFFFFFFL : 0x80000000L + (rises ? size : -size);
}

inline Found merge_found(int64_t search, Found a, Found b) {
  if (search == kCountNaN) return Found{0, a.index + b.index};
  return b.key > a.key || (b.key == a.key && b.index < a.index) ? b : a;
}

inline Found search_span(thread const Thread& t, constant SearchRows& args, int64_t row_offset,
                         Span span, Share share) {
  const Run run = run_of(t, args.input, row_offset, span.end);
  Found best = {0, 0};
  for (int64_t first = span.begin + share.lane * kPack; first < span.end;
       first += share.lanes * kPack) {
    Pack x = args.along.rank == 1 ? load_pack(run, first, 0) : pack_of(0);
    for (int j = 0; j < kPack && first + j < span.end; ++j) {
      if (args.along.rank > 1)
        x.of[j] = load_float(t, args.input, row_offset + offsets_at(args.along, first + j).of[0]);
      if (args.search == kCountNaN) {
        best.index += is_nan(x.of[j]) ? 1 : 0;
      } else if (search_key(args.search, x.of[j]) > best.key) {
        best = Found{search_key(args.search, x.of[j]), first + j};
      }
    }
  }
  return best;
}

// The operands of the rows' walk are the input, the values and the indices.
inline void search_rows(thread const Thread& t, constant SearchRows& args) {
  constant Spans& spans = args.spans;
  const Share share = share_of(t, spans.lanes);
  for (int64_t item = share.first; item < spans.rows * spans_of_a_row(spans); item += share.step) {
    const Span span = span_at(spans, item);
    const Offsets at = offsets_at(args.rows, span.row);
    Found best = {0, 0};
    if (spans.stages == kFinish) {
      for (int64_t i = share.lane; i < spans.count; i += share.lanes) {
        best = merge_found(args.search, best,
                           address_of<Found>(t, spans.parts)[span.row * spans.count + i]);
      }
    } else {
      best = search_span(t, args, at.of[0], span, share);
    }
    for (int distance = share.lanes / 2; distance > 0; distance /= 2) {
      const uint64_t key = exchange(static_cast<uint64_t>(best.key), distance);
      const uint64_t index = exchange(static_cast<uint64_t>(best.index), distance);
      best = merge_found(args.search, best,
                         Found{static_cast<int64_t>(key), static_cast<int64_t>(index)});
    }
    if (share.lane != 0) continue;
    if (spans.stages == kScan) {
      address_of<Found>(t, spans.parts)[span.row * spans.count + span.number] = best;
      continue;
    }
    address_of<int64_t>(t, args.indices)[at.of[2]] = best.index;
    if (!is_given(args.values)) continue;
    const int64_t bytes = args.input.dtype == kFloat32 ? 4 : 2;
    copy_word(address_of<char>(t, args.values) + at.of[1] * bytes,
              address_of<char>(t, args.input.data) +
                  (at.of[0] + offsets_at(args.along, best.index).of[0]) * bytes,
              bytes);
  }
}

}  // namespace msl
}  // namespace logitkit
