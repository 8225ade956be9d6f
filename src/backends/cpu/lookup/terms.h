// Walks the terms of a lookup's gradient. A term is an element of the upstream gradient, with the
// place in the table that its id selects. problems/lookup.h defines place, line and list.
#pragma once

#include <cstdlib>

#include "backends/cpu/lookup/id_reader.h"
#include "backends/cpu/walk.h"
#include "rules/lookup.h"

namespace logitkit::cpu {

// Whether neighbouring lines lie closer together in the gradient than neighbouring places.
inline bool lines_are_columns(const LookupBackwardProblem& problem) {
  return problem.axis.size() == 1 || std::abs(problem.lines.inner_stride(kTable)) <
                                         std::abs(problem.axis.places.inner_stride(0));
}

// The terms of `count` neighbouring lines in one run of the list.
struct TermBlock {
  Offsets<4> first;
  Offsets<4> along;   // To the next term of a line.
  Offsets<4> across;  // To the next line.
  int64_t length;
  int64_t count;

  int64_t offset(int operand, int64_t i, int64_t line) const {
    return first[operand] + i * along[operand] + line * across[operand];
  }
};

// Returns whether every id was valid. The caller reports bad ids, so that these loops contain no
// call and keep their variables in registers.
template <class Ids, class Visitor>
__attribute__((noinline, flatten)) bool visit_terms(const LookupBackwardProblem& problem,
                                                    const Ids ids, const TermBlock block,
                                                    const Visitor visit) {
  // With a shorter list, the inner loop runs across the lines.
  constexpr int64_t kShortestList = 8;
  const int64_t size = problem.axis.size();
  const int64_t wrap = problem.axis.wrap;
  const int64_t padding = problem.padding;
  bool all_good = true;
  // Visits term `i` of lines [line, end), which share its id.
  const auto take = [&](int64_t i, int64_t line, int64_t end) {
    int64_t place = ids[block.offset(kIds, i, line)];
    if (__builtin_expect(static_cast<uint64_t>(place) >= static_cast<uint64_t>(size), 0)) {
      place = place_of(place, size, wrap);
      all_good = all_good && place >= 0;
      if (place < 0) return;
    }
    if (place == padding) return;
    for (; line < end; ++line) visit(line, place, block.offset(kResult, i, line));
  };
  if (block.count > 1 && block.across[kIds] == 0) {
    for (int64_t i = 0; i < block.length; ++i) take(i, 0, block.count);
  } else if (block.length >= kShortestList &&
             std::abs(block.along[kIds]) <= std::abs(block.across[kIds])) {
    for (int64_t line = 0; line < block.count; ++line) {
      for (int64_t i = 0; i < block.length; ++i) take(i, line, line + 1);
    }
  } else if (block.count == 1) {
    for (int64_t i = 0; i < block.length; ++i) take(i, 0, 1);
  } else {
    for (int64_t i = 0; i < block.length; ++i) {
      for (int64_t line = 0; line < block.count; ++line) take(i, line, line + 1);
    }
  }
  return all_good;
}

__attribute__((noinline, cold)) inline void report_bad_ids(const IdAxis& axis,
                                                           const TermBlock& block) {
  for (int64_t line = 0; line < block.count; ++line) {
    for (int64_t i = 0; i < block.length; ++i) {
      const int64_t id = load_integer(axis.ids, axis.dtype, block.offset(kIds, i, line));
      if (place_of(axis, id) < 0) report_id(axis, block.offset(kPosition, i, line), id);
    }
  }
}

// Calls `visit(line, place, upstream offset)` for the terms of `count` neighbouring lines, each
// line's in the list's order, leaving out bad ids and padding.
template <class Visitor>
void for_each_term(const LookupBackwardProblem& problem, const Offsets<4>& first, int64_t count,
                   const Visitor& visit) {
  const Layout<4>& lines = problem.lines;
  problem.list.for_each_run(0, problem.list.count, [&](int64_t, int64_t length, Offsets<4> run) {
    for (int operand = 0; operand < 4; ++operand) run.of[operand] += first[operand];
    const TermBlock block{run, bits_as<Offsets<4>>(problem.list.strides[problem.list.rank - 1]),
                          bits_as<Offsets<4>>(lines.strides[lines.rank - 1]), length, count};
    visit_ids(problem.axis.ids, problem.axis.dtype, [&](auto ids) {
      if (!visit_terms(problem, ids, block, visit)) report_bad_ids(problem.axis, block);
    });
  });
}

}  // namespace logitkit::cpu
