// The arguments of each Metal kernel. The host and the kernels compile this same file, so it holds
// only 64-bit integers and floats, which both lay out alike.
#pragma once

#include <cstdint>

// Every kernel, with the struct that it takes. The entry points and the host's names come from
// here.
// clang-format off
#define LK_METAL_KERNELS(X)            \
  X(copy_words, CopyWords)             \
  X(find_bad_id, FindBadId)            \
  X(look_up, LookUp)                   \
  X(sort_terms, SortTerms)             \
  X(sum_terms, SumTerms)               \
  X(scatter_picks, ScatterPicks)       \
  X(count_tiles, CountTiles)           \
  X(move_masked, MoveMasked)           \
  X(search_rows, SearchRows)           \
  X(softmax_rows, SoftmaxRows)         \
  X(loss_rows, LossRows)               \
  X(sum_positions, SumPositions)       \
  X(entropy_rows, EntropyRows)         \
  X(choose_tokens, ChooseTokens)       \
  X(copy_rows, CopyRows)               \
  X(sum_tokens, SumTokens)             \
  X(compare_elements, CompareElements)
// clang-format on

namespace logitkit {
namespace msl {

// Metal allows no `constexpr` variable outside a function, so the constants are enumerators.
enum : int32_t {
  kGroupThreads = 256,
  kSimdLanes = 32,
  kBufferSlots = 16,
  kPack = 8,  // The elements of a row that a thread loads at a time.
  kMostAxes = 8,
  kMostOperands = 6,
  kMaskTile = 2048,
  kTermsInGroup = 64,   // As in rules/lookup.h.
  kWordsInPiece = 256,  // A SIMD group copies this much of a table's row.
};

// The numbers of DType.
enum : int32_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,  // Only for a sum that another kernel wrote.
};

// A place in the buffer that is bound to `slot`. A buffer that a kernel writes must not be bound
// twice, so operands that share a buffer share its slot. A slot of -1 stands for an operand that is
// absent.
struct Place {
  int64_t slot;
  int64_t offset;
};

// As AxisTensor.
struct Operand {
  Place data;
  int64_t dtype;
  int64_t stride;
};

// As Layout. An operand that the layout lacks has strides of 0.
struct Walk {
  int64_t rank;
  int64_t count;
  int64_t shape[kMostAxes];
  int64_t strides[kMostAxes][kMostOperands];
};

// As NumberSource. `value` holds the bits of a float64.
struct Number {
  Operand tensor;
  uint64_t value;
};

struct IdRange {
  int64_t bound;
  int64_t ignore_index;
  int64_t ignores;
};

// As FaultSink.
struct Faults {
  Place block;
  int64_t serial;
  int64_t site;
};

// Copies `walk.count` words. The walk's operands are the offsets of `to` and `from`, in bytes.
struct CopyWords {
  Place to;
  Place from;  // If it is absent, the words are 0.
  Walk walk;
  int64_t word_bytes;
};

// Reports the first bad id. With more than one group, a first dispatch writes the lowest position
// that each has found to `parts`, and a second, with `part_count` set, reports the lowest of
// those.
struct FindBadId {
  Operand ids;
  Walk walk;  // Its operands are an id's offset and its position, which rises along the walk.
  IdRange range;
  int64_t wrap;  // As in IdAxis.
  int64_t detail;
  Faults faults;
  Place parts;
  int64_t part_count;
};

// As IdAxis.
struct TableAxis {
  Operand ids;
  Walk places;
  int64_t wrap;
};

// As LookupProblem. An item is cut into pieces, and `lanes` threads copy one piece.
struct LookUp {
  Place table;
  Place out;
  Walk items;
  TableAxis axis;
  int64_t word_bytes;
  int64_t words;
  int64_t pieces;
  int64_t lanes;
  int64_t filler;
};

// One addend of a table's gradient: the place that its id selects, or -1, and its index in the
// list.
struct Term {
  int64_t place;
  int64_t index;
};

// As LookupBackwardProblem. There is one list of terms if the lines share their ids, and otherwise
// one for each line.
struct TermLists {
  Walk lines;
  Walk list;
  TableAxis axis;
  int64_t count;
};

// One pass of a merge sort, which joins sorted runs of `run` terms in pairs. With `run` 0 it reads
// the ids and writes the unsorted terms.
struct SortTerms {
  TermLists lists;
  int64_t padding;
  int64_t run;
  Place from;
  Place to;
};

// It is dispatched for the levels 1 and 2, which fill `node_sums`, and then for level 0.
struct SumTerms {
  TermLists lists;
  Place sorted;
  Operand upstream;
  Operand grad;
  int64_t lines_are_inner;
  int64_t level;
  Place node_sums[2];
};

// As TopkBackwardProblem.
struct ScatterPicks {
  Place indices;
  Place upstream;
  Operand grad;
  Walk picks;
  int64_t size;
  int64_t word_bytes;
};

// As CountedMask.
struct MaskTiles {
  Place mask;
  Walk walk;
  int64_t count;
  Place before;
};

// A first dispatch writes each tile's count. A second, of one group, turns them into a prefix sum.
struct CountTiles {
  MaskTiles tiles;
  int64_t sums;
};

// The numbers of MaskMove.
enum : int32_t { kPackElements, kPackOffsets, kUnpack };

// As MaskProblem.
struct MoveMasked {
  MaskTiles tiles;
  int64_t move;
  Place from;
  Place to;
  int64_t element_bytes;
  int64_t word_bytes;
  int64_t list_size;
  int64_t list_stride;
  Faults faults;
};

// The stages of a row reduction. A row of one span takes all in one dispatch, and a longer row
// takes one dispatch for each.
enum : int32_t { kScan = 1, kFinish = 2, kWrite = 4 };

// How rows are shared among threads. `lanes` threads, 1 or a SIMD group, take one span.
struct Spans {
  int64_t rows;
  int64_t size;
  int64_t length;
  int64_t count;  // In a row.
  int64_t lanes;
  int64_t rows_are_inner;
  int64_t stages;
  Place parts;    // Between kScan and kFinish: a result for each span.
  Place factors;  // Between kFinish and kWrite: a RowFactors for each row.
};

// The online softmax of a part of a row, as in CUDA's OnlineStats. sum(exp(slope * (x - max))) is
// kept as `ties`, the number of logits that equal the maximum, and `below`, the terms of the
// others. Otherwise the 1 would round a confident row's tiny terms away.
struct PartStats {
  float max;
  float ties;
  float below;
  float own[2];  // The operator's sums.
};

// What an operator needs to write a row's elements.
struct RowFactors {
  float max;
  float log_sum;
  float own[3];
};

// The numbers of Search.
enum : int32_t { kLargest, kSmallest, kCountNaN };

// An element's order_key and its index. For kCountNaN the index holds the count.
struct Found {
  int64_t key;
  int64_t index;
};

// As ArgmaxProblem.
struct SearchRows {
  Spans spans;
  Operand input;
  Place values;
  Place indices;
  Walk rows;
  Walk along;
  int64_t search;
};

// The numbers of SoftmaxKind.
enum : int32_t {
  kSoftmax,
  kLogSoftmax,
  kSoftmaxBackward,
  kLogSoftmaxBackward,
  kLogSumExpBackward,
  kLogSumExp,
};

// As SoftmaxProblem.
struct SoftmaxRows {
  Spans spans;
  Operand input;
  Operand upstream;
  Operand out;
  Walk rows;
  int64_t kind;
};

// These two have the fields of the structs of the same names in rules/, whose formulas read them.
struct LogitMap {
  float slope;
  float slope_log2;
  float cap_rate;
  float gap_scale;
  float gap_slope;
};

struct CrossEntropyRules {
  LogitMap map;
  float kept;
  float uniform;
  float z_loss;
  float target_grad_factor;
  float padding;
};

// The operands of CrossEntropyProblem::positions.
enum : int32_t { kLogits, kTarget, kLoss, kUpstream, kGrad, kTargetGrad };

// The part of CrossEntropyProblem that says which positions count, and what their sum is divided
// by.
struct Targets {
  Walk positions;
  Operand target;
  Operand weight;
  IdRange ids;
  int64_t is_soft;
  int64_t divides_by_weight;  // If not, the denominator is `denominator`.
  Number denominator;
  Operand loss;
};

// Sums over positions, each the bits of a float64 but for the count. Once they are complete,
// `scale` is the rules' gradient_scale.
struct LossTotals {
  uint64_t loss;
  uint64_t weight;
  uint64_t bad_ids;
  uint64_t scale;
};

// Sums as FindBadId searches: in one group, or in two dispatches with `parts` between them.
struct SumPositions {
  Targets targets;
  Place losses;  // If it is given, the sums become the reduced loss. Otherwise they go to `tally`.
  Place tally;
  int64_t reads_targets;
  uint64_t logit_scale;
  Place parts;
  int64_t part_count;
};

struct LossRows {
  Spans spans;
  Targets targets;
  CrossEntropyRules rules;
  Operand logits;
  Operand grad;
  Operand target_grad;
  Place stats_in;
  Place stats_out;
  Number upstream;
  Place tally;
  Place losses;  // If it is given, the losses go here to be summed.
  int64_t has_spread;
  int64_t guards_logits;
};

// As TokenLogprobsProblem.
struct EntropyRows {
  Spans spans;
  Targets targets;
  CrossEntropyRules rules;
  Operand logits;
  Operand grad;
  Number upstream;
  uint64_t logit_scale;
  Walk positions;
  Operand entropy;
  Number entropy_upstream;
  Place correct;
};

// As TokenTotals, with the bits of its float64s.
struct TokenTotals {
  uint64_t chosen;
  uint64_t counted;
  uint64_t correct;
  uint64_t weight;
  uint64_t loss;
  uint64_t entropy;
};

// As TokenChoice.
struct ChooseTokens {
  Targets targets;
  int64_t drops_ignored;
  Place positions;
  Place ids;
  Place totals;
};

// As TokenRows.
struct TokenRows {
  Operand data;
  Walk walk;
  Place positions;
};

// As RowCopy.
struct CopyRows {
  TokenRows from;
  TokenRows to;
  int64_t rows;
  int64_t columns;
  int64_t accumulate;
  Place ids;
  float filler;
  float padding;
};

// As TokenSum.
struct SumTokens {
  Targets targets;
  int64_t reduces_loss;
  int64_t count;
  Place chosen;
  Operand losses;
  Operand entropies;
  Place correct;
  Place counted_out;
  Place correct_out;
  Operand entropy_out;
};

// As Differences, with the bits of its float64s.
struct Differences {
  uint64_t relative_sum;
  uint64_t max_relative;
  uint64_t max_absolute;
  uint64_t worst;
  uint64_t counts[5];
};

// As CompareProblem. Each group writes one Differences, and the host merges them.
struct CompareElements {
  Operand actual;
  Operand golden;
  Walk walk;
  uint64_t atol;
  uint64_t rtol;
  uint64_t relative_floor;
  int64_t equal_nan;
  Place parts;
};

}  // namespace msl
}  // namespace logitkit
