// Reading a table by ids, and summing its gradient. The gradient's terms are sorted by place and
// summed in a fixed order, so there are no atomics and the bits repeat.
namespace logitkit {
namespace msl {

// As LookupOperand.
enum : int32_t { kResult, kTable, kIds };

// The place that the id at `offset` selects, or -1 if it is bad.
inline int64_t place_at(thread const Thread& t, constant TableAxis& axis, int64_t offset) {
  return place_of(load_integer(t, axis.ids, offset), axis.places.count, axis.wrap);
}

inline void look_up(thread const Thread& t, constant LookUp& args) {
  const Share share = share_of(t, args.lanes);
  for (int64_t piece = share.first; piece < args.items.count * args.pieces; piece += share.step) {
    const int64_t item = args.pieces == 1 ? piece : quotient(piece, args.pieces);
    const int64_t begin = (piece - item * args.pieces) * kWordsInPiece;
    const int64_t end = lesser(begin + kWordsInPiece, args.words);
    const Offsets at = offsets_at(args.items, item);
    const int64_t place = place_at(t, args.axis, at.of[kIds]);
    device char* to = address_of<char>(t, args.out) + at.of[kResult];
    const int64_t size = args.word_bytes;
    if (place < 0) {
      for (int64_t i = begin + share.lane; i < end; i += share.lanes)
        fill_word(to + i * size, args.filler, size);
      continue;
    }
    device const char* from = address_of<char>(t, args.table) +
                              (at.of[kTable] + offsets_at(args.axis.places, place).of[0]);
    for (int64_t i = begin + share.lane; i < end; i += share.lanes)
      copy_word(to + i * size, from + i * size, size);
  }
}

// How many of the sorted terms in [begin, end) have a place below `place`.
inline int64_t count_below(device const Term* terms, int64_t begin, int64_t end, int64_t place) {
  int64_t low = begin;
  while (low < end) {
    const int64_t middle = low + (end - low) / 2;
    if (terms[middle].place < place) {
      low = middle + 1;
    } else {
      end = middle;
    }
  }
  return low - begin;
}

// Each thread moves one term to where it belongs in the merged run. Of equal places the earlier
// run's come first, so a place's terms stay in the order of the list.
inline void sort_terms(thread const Thread& t, constant SortTerms& args) {
  const int64_t length = args.lists.list.count;
  for (int64_t n = grid_index(t); n < args.lists.count * length; n += grid_size(t)) {
    const int64_t line = quotient(n, length);
    const int64_t i = n - line * length;
    device Term* to = address_of<Term>(t, args.to) + line * length;
    if (args.run == 0) {
      const int64_t id =
          offsets_at(args.lists.lines, line).of[kIds] + offsets_at(args.lists.list, i).of[kIds];
      const int64_t place = place_at(t, args.lists.axis, id);
      to[i] = Term{place == args.padding ? -1 : place, i};
      continue;
    }
    device const Term* from = address_of<Term>(t, args.from) + line * length;
    const Term term = from[i];
    const int64_t own = i & ~(args.run - 1);
    const int64_t other = own ^ args.run;
    const int64_t ahead = count_below(from, other, lesser(other + args.run, length),
                                      term.place + (other < own ? 1 : 0));
    to[lesser(own, other) + (i - own) + ahead] = term;
  }
}

// A place's terms are summed in the tree of kTermsInGroup. A node of level 0 is a term, and one of
// a higher level is the sum of kTermsInGroup nodes below, counted from the place's first term.
inline int64_t terms_in_node(int64_t level) {
  return level == 0 ? 1 : (level == 1 ? kTermsInGroup : kTermsInGroup * kTermsInGroup);
}

// The nodes of one level do not overlap, so each has a slot to itself.
inline device float* node_sum(thread const Thread& t, constant SumTerms& args, int64_t level,
                              int64_t line, int64_t first) {
  const int64_t slot = quotient(first, terms_in_node(level));
  return address_of<float>(t, args.node_sums[level - 1]) + slot * args.lists.lines.count + line;
}

// Sums the whole nodes of `level` that lie in [next, end) and belong to `place`, and moves `next`
// past them.
inline float sum_nodes(thread const Thread& t, constant SumTerms& args, device const Term* terms,
                       int64_t line, int64_t level, int64_t place, thread int64_t& next,
                       int64_t end) {
  const int64_t upstream = offsets_at(args.lists.lines, line).of[kResult];
  const int64_t size = terms_in_node(level);
  float sum = 0;
  for (; next + size <= end && terms[next + size - 1].place == place; next += size) {
    if (level > 0) {
      sum += *node_sum(t, args, level, line, next);
    } else {
      sum += load_float(t, args.upstream,
                        upstream + offsets_at(args.lists.list, terms[next].index).of[kResult]);
    }
  }
  return sum;
}

// Above level 0 a thread sums the node that holds the last term of its slot, if that node is whole.
// At level 0 the thread of a place's first term writes the place's gradient.
inline void sum_terms(thread const Thread& t, constant SumTerms& args) {
  const int64_t length = args.lists.list.count;
  const int64_t lines = args.lists.lines.count;
  const int64_t size = terms_in_node(args.level);
  const int64_t slots = quotient(length, size);
  for (int64_t n = grid_index(t); n < lines * slots; n += grid_size(t)) {
    const int64_t outer = quotient(n, args.lines_are_inner != 0 ? lines : slots);
    const int64_t line = args.lines_are_inner != 0 ? n - outer * lines : outer;
    const int64_t last = ((args.lines_are_inner != 0 ? outer : n - outer * slots) + 1) * size - 1;
    device const Term* terms =
        address_of<Term>(t, args.sorted) + (args.lists.count > 1 ? line * length : 0);
    const int64_t place = terms[last].place;
    if (place < 0) continue;
    if (args.level > 0) {
      const int64_t first = last - ((last - count_below(terms, 0, last, place)) & (size - 1));
      if (first + size > length || terms[first + size - 1].place != place) continue;
      int64_t next = first;
      *node_sum(t, args, args.level, line, first) =
          sum_nodes(t, args, terms, line, args.level - 1, place, next, first + size);
    } else if (last == 0 || terms[last - 1].place != place) {
      int64_t next = last;
      float sums[3];
      for (int level = 2; level >= 0; --level)
        sums[level] = sum_nodes(t, args, terms, line, level, place, next, length);
      const int64_t row = offsets_at(args.lists.axis.places, place).of[0];
      store_float(t, args.grad, offsets_at(args.lists.lines, line).of[kTable] + row,
                  sums[2] + (sums[1] + sums[0]));
    }
  }
}

// The walk's operands are the indices, the upstream gradient, and the start of the gradient's row.
inline void scatter_picks(thread const Thread& t, constant ScatterPicks& args) {
  for (int64_t pick = grid_index(t); pick < args.picks.count; pick += grid_size(t)) {
    const Offsets at = offsets_at(args.picks, pick);
    const int64_t index = place_of(address_of<int64_t>(t, args.indices)[at.of[0]], args.size, 0);
    if (index < 0) continue;
    copy_word(address_of<char>(t, args.grad.data) +
                  (at.of[2] + index * args.grad.stride) * args.word_bytes,
              address_of<char>(t, args.upstream) + at.of[1] * args.word_bytes, args.word_bytes);
  }
}

}  // namespace msl
}  // namespace logitkit
