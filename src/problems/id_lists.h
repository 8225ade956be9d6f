// token_logprobs with lists of ids: K scored ids a position, a support, or both.
//
// The row itself is read by the kernel for one id, which is given the *lead*: the listed id with
// the highest logit. Every other log-probability is the lead's plus a difference of two logits, and
// both terms are at most 0, so no digits cancel. The three steps here touch only the listed
// classes.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

// What is known of a row as a whole.
enum RowSummary : uint8_t { kRowEntropy, kMeanLogit, kLogSumSqProbs, kRowSummaries };

// One entry of a row's lists. The support's entries come first.
struct IdSlot {
  int64_t id;       // Negative for padding.
  double logit;     // As stored, because a gradient may overwrite it.
  double upstream;  // The sum over the scored entries with this id, if this is its first slot.
};

struct IdListProblem {
  enum class Step : uint8_t {
    kMark,    // For every position: writes `tokens`, and the results of those that do not count.
    kPick,    // For each row, before the row is read: fills its slots and finds its lead.
    kFinish,  // For each row, afterwards: writes the results, or the listed classes' gradient.
  };
  // A result and its upstream gradient share an operand, since no call has both.
  enum Operand { kIds, kSupport, kLogprobs, kIsTop1, kSummary, kOperands = 4 + kRowSummaries };
  enum RowOperand { kLogits, kGrad };
  // The rows of `numbers`. Each is followed by one for each RowSummary.
  enum Number { kLeadLogprob = 0, kLeadUpstream = 1 + kRowSummaries, kNumbers = 2 * kLeadUpstream };

  Step step;
  Layout<kOperands> positions;
  AxisTensor<const void> ids;
  int64_t num_ids;
  IdRange id_range;
  bool has_support;
  AxisTensor<const void> support;
  int64_t support_size;
  IdRange support_range;
  // For each position: 0 if it counts, and otherwise kIgnoredToken or kBadToken.
  Memory<int64_t> tokens;

  AxisTensor<void> logprobs;
  AxisTensor<void> is_top1;
  AxisTensor<void> summaries[kRowSummaries];
  NumberSource upstream;
  int64_t upstream_stride;
  NumberSource summary_upstreams[kRowSummaries];
  bool has_summary_upstream[kRowSummaries];

  // The rows of the last two steps: all positions, or a chunk of the fused head.
  Layout<2> rows;
  Memory<const int64_t> row_positions;  // Null if row i is position i.
  AxisTensor<const void> logits;
  AxisTensor<void> grad;
  int64_t num_classes;
  double logit_scale;
  double softcap;

  // Scratch, for each row.
  Memory<int64_t> leads;
  Memory<bool> lead_is_top1;
  Memory<void> numbers;  // Of shape (kNumbers, rows), in the logits' Real type.
  Memory<IdSlot> slots;
  // A hash table from an id to its first slot. Its size is a power of two, or 0 if none is needed.
  Memory<unsigned long long> table;
  int64_t table_size;

  LK_HOST_DEVICE int64_t num_slots() const { return support_size + num_ids; }
  LK_HOST_DEVICE int64_t num_items() const {
    return step == Step::kMark ? positions.count : rows.count;
  }
};

}  // namespace logitkit
