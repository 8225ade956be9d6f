// The plans of the operators that move elements by ids or by a mask.
#include <array>
#include <functional>
#include <initializer_list>
#include <utility>

#include "backends/metal/plan.h"
#include "core/alignment.h"
#include "problems/check_indices.h"
#include "problems/lookup.h"
#include "problems/masked_select.h"
#include "problems/topk.h"
#include "rules/lookup.h"

namespace logitkit::metal {
namespace {

static_assert(msl::kTermsInGroup == kTermsInGroup && kGroupLevels == 2);
static_assert(msl::kUnpack == static_cast<int>(MaskMove::kUnpack));

// A lookup's layouts also have axes along which the id stays the same. This walks only the others.
void report_bad_place(Runtime& runtime, const IdAxis& axis,
                      std::initializer_list<Layout<4>> layouts) {
  // For each axis: the stride of the position, that of the ids, and the size.
  std::array<std::array<int64_t, 3>, 2 * kMaxRank> axes{};
  size_t count = 0;
  for (const Layout<4>& layout : layouts) {
    for (int i = 0; i < layout.rank; ++i) {
      axes[count++] = {layout.strides[i][kPosition], layout.strides[i][kIds], layout.shape[i]};
    }
  }
  std::sort(axes.begin(), axes.end(), std::greater<>());
  msl::Walk walk{.count = 1};
  for (const auto& [position, id, size] : axes) {
    if (position == 0) break;
    walk.strides[walk.rank][0] = id;
    walk.strides[walk.rank][1] = position;
    walk.shape[walk.rank++] = size;
    walk.count *= size;
  }
  report_bad_id(runtime, axis.ids, axis.dtype,
                {.walk = walk, .range = {axis.size()}, .wrap = axis.wrap, .detail = axis.dim},
                axis.faults);
}

msl::TableAxis table_axis(Plan& plan, const IdAxis& axis) {
  return {plan.operand(axis.ids, axis.dtype), walk_of(axis.places), axis.wrap};
}

void check_indices(Runtime& runtime, const CheckIndicesProblem& problem) {
  report_bad_id(runtime, problem.ids, problem.dtype, problem.layout, 0, problem.range,
                problem.faults);
}

void lookup(Runtime& runtime, const LookupProblem& problem) {
  report_bad_place(runtime, problem.axis, {problem.items});
  if (problem.item_bytes == 0) return;
  Alignment alignment;
  alignment.see(problem.item_bytes).see(problem.table.offset).see(problem.out.offset);
  alignment.see(problem.items, kResult, problem.items.rank)
      .see(problem.items, kTable, problem.items.rank);
  alignment.see(problem.axis.places, 0, problem.axis.places.rank);
  const int64_t word_bytes = alignment.bytes();
  const int64_t words = problem.item_bytes / word_bytes;
  Plan plan(runtime);
  const msl::LookUp arguments{.table = plan.place(problem.table),
                              .out = plan.place(problem.out),
                              .items = walk_of(problem.items),
                              .axis = table_axis(plan, problem.axis),
                              .word_bytes = word_bytes,
                              .words = words,
                              .pieces = ceil_div(words, msl::kWordsInPiece),
                              .lanes = words >= msl::kSimdLanes / 2 ? msl::kSimdLanes : 1,
                              .filler = problem.filler};
  plan.launch(arguments, groups_for(problem.items.count * arguments.pieces * arguments.lanes));
}

void lookup_backward(Runtime& runtime, const LookupBackwardProblem& problem) {
  copy_elements(runtime, problem.grad, nullptr, walk_of(problem.whole_grad),
                dtype_size(problem.dtype));
  const int64_t length = problem.list.count;
  if (length == 0 || problem.lines.count == 0) return;
  report_bad_place(runtime, problem.axis, {problem.lines, problem.list});

  Plan plan(runtime);
  const msl::TermLists lists{walk_of(problem.lines), walk_of(problem.list),
                             table_axis(plan, problem.axis),
                             problem.shares_ids ? 1 : problem.lines.count};
  const int64_t terms = lists.count * length;
  msl::SortTerms sort{lists, problem.padding, 0, plan.scratch<msl::Term>(terms),
                      plan.scratch<msl::Term>(terms)};
  plan.launch(sort, groups_for(terms));
  for (sort.run = 1; !problem.ascends && sort.run < length; sort.run *= 2) {
    std::swap(sort.from, sort.to);
    plan.launch(sort, groups_for(terms));
  }
  msl::SumTerms sum{lists, sort.to, plan.operand(problem.upstream, problem.dtype),
                    plan.operand(problem.grad, problem.dtype), problem.shares_ids};
  for (const int level : {1, 2, 0}) {
    const int64_t slots = problem.lines.count * (length / terms_at_level(level));
    if (level > 0) sum.node_sums[level - 1] = plan.scratch<float>(slots);
    sum.level = level;
    plan.launch(sum, groups_for(slots));
  }
}

void topk_backward(Runtime& runtime, const TopkBackwardProblem& problem) {
  const int64_t bytes = dtype_size(problem.grad.dtype);
  report_bad_id(runtime, problem.indices, DType::kInt64, problem.picks,
                TopkBackwardProblem::kIndices, {problem.size}, problem.faults);
  copy_elements(runtime, problem.grad.data, nullptr, walk_of(problem.whole_grad), bytes);
  Plan plan(runtime);
  plan.launch(
      msl::ScatterPicks{plan.place(problem.indices), plan.place(problem.upstream),
                        plan.operand(problem.grad), walk_of(problem.picks), problem.size, bytes},
      groups_for(problem.picks.count));
}

msl::MaskTiles tiles_of(Plan& plan, const CountedMask& counted) {
  return {plan.place(counted.mask), walk_of(counted.layout), counted.num_tiles,
          plan.place(counted.before)};
}

CountedMask count_mask(Runtime& runtime, const MaskCountProblem& problem) {
  const int64_t tiles = ceil_div(problem.layout.count, msl::kMaskTile);
  const CountedMask counted{problem.mask, problem.layout, msl::kMaskTile, tiles,
                            runtime.workspace.reserve<int64_t>(tiles + 1)};
  Plan plan(runtime);
  plan.launch(msl::CountTiles{tiles_of(plan, counted), 0}, groups_for(tiles * msl::kGroupThreads));
  plan.launch(msl::CountTiles{tiles_of(plan, counted), 1}, 1);
  return counted;
}

void move_masked(Runtime& runtime, const MaskProblem& problem) {
  Plan plan(runtime);
  const msl::MoveMasked arguments{.tiles = tiles_of(plan, problem.counted),
                                  .move = static_cast<int64_t>(problem.move),
                                  .from = plan.place(problem.from),
                                  .to = plan.place(problem.to),
                                  .element_bytes = problem.element_bytes,
                                  .word_bytes = Alignment()
                                                    .see(problem.element_bytes)
                                                    .see(problem.from.offset)
                                                    .see(problem.to.offset)
                                                    .bytes(),
                                  .list_size = problem.list_size,
                                  .list_stride = problem.list_stride,
                                  .faults = plan.faults(problem.faults)};
  // Even a mask without elements has a total to compare with the list's size.
  plan.launch(arguments,
              groups_for(std::max<int64_t>(arguments.tiles.count, 1) * msl::kGroupThreads));
}

}  // namespace

void use_id_kernels(Backend& backend) {
  backend.check_indices = check_indices;
  backend.lookup = lookup;
  backend.lookup_backward = lookup_backward;
  backend.topk_backward = topk_backward;
  backend.count_mask = count_mask;
  backend.move_masked = move_masked;
}

}  // namespace logitkit::metal
