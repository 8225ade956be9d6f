// Sampling in one launch and without a sort. A ThreadGroup takes each row.
#include "core/runtime.h"
#include "rules/sample.h"

#include <type_traits>

#include "backends/cuda/select.cuh"

namespace logitkit::cuda {
namespace {

// With top_k, the logits that may be among the k largest are listed in shared memory, up to this
// many, and the later passes read only that shortlist.
constexpr int kShortlist = 1024;

struct SampleArgs {
  SampleProblem problem;
  int64_t first_row;
  float* copies;    // A row for each group, if the logits are edited, strided or float64.
  uint32_t* marks;  // A row for each group, if edit_logits has lists of tokens to apply.
};

struct SampleMemory {
  GroupMemory group;
  // The tokens that this block found for the shortlist, in no particular order.
  int found[kShortlist];
  int count;
};

// A ThreadGroup, with the operations that rules/sample.h asks of the threads that share a row.
struct WholeGroup {
  ThreadGroup group;

  __device__ int64_t first() const { return group.thread(); }
  __device__ int64_t step() const { return group.threads(); }
  __device__ void sync() const { group.sync(); }
  __device__ int64_t lowest(int64_t value) const {
    return group.reduce(value, [](int64_t a, int64_t b) { return a < b ? a : b; });
  }
  static __device__ void add(uint32_t* word, uint32_t value) { atomicAdd(word, value); }
  static __device__ void set_bits(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }
  static __device__ void raise(uint32_t* word, uint32_t value) { atomicMax(word, value); }
  static __device__ uint32_t take(uint32_t* word) { return atomicExch(word, 0U); }
};

// A row's largest logit and its first index, with NaN as the largest of all. `count` is how many
// logits equal it, which the error for NaN or +inf reports.
struct Peak {
  uint32_t key;
  int index;
  int count;

  __device__ float logit() const { return value_of_key<float>(key); }
  __device__ bool is_unfit() const { return key >= order_key(infinity<float>()); }

  __device__ void add(float logit, int64_t at) {
    const uint32_t other = order_key(logit);
    if (other > key) *this = {other, static_cast<int>(at), 0};
    count += other == key ? 1 : 0;
  }

  __device__ Peak of_group(const ThreadGroup& group) const {
    return group.reduce(*this, [](const Peak& a, const Peak& b) {
      if (a.key != b.key) return a.key > b.key ? a : b;
      return Peak{a.key, a.index < b.index ? a.index : b.index, a.count + b.count};
    });
  }
};

template <class T>
__device__ Peak own_peak(const ThreadGroup& group, const Row<const T>& row) {
  Peak peak{};
  for_each_element(group, row, [&](float logit, int64_t index) { peak.add(logit, index); });
  return peak;
}

// Copies a row to float32 with its banned tokens at -inf, and returns the peak from before that.
__device__ Peak copy_allowed(const ThreadGroup& group, const SampleProblem& problem, int64_t index,
                             float* copy) {
  const TokenList allowed = row_list(problem, kAllowed, index);
  Peak peak{};
  visit_float(problem.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const Row<const T> row{
        static_cast<const T*>(problem.logits.data) + problem.offset(kSampleLogits, index),
        problem.logits.stride, problem.vocabulary};
    for_each_element(group, row, [&](auto value, int64_t token) {
      const auto logit = static_cast<float>(value);
      peak.add(logit, token);
      copy[token] = !problem.has_allowed || allowed.allows(token) ? logit : -infinity<float>();
    });
  });
  return peak;
}

// Each block builds its own copy of the whole shortlist, and goes on without the other blocks.
template <class T>
struct Shortlist {
  alignas(kPackBytes) T logits[kShortlist];
  int tokens[kShortlist];
  int unordered[kShortlist];

  // Lists the logits from `floor` up, in the row's order, and returns their number. If that is
  // above kShortlist, it lists nothing.
  __device__ int fill(const ThreadGroup& group, const Row<const T>& row, uint32_t own_max,
                      uint32_t floor) {
    SampleMemory& own = *dynamic_shared<SampleMemory>();
    const auto first = static_cast<int>(threadIdx.x);
    const auto step = static_cast<int>(blockDim.x);
    if (first == 0) own.count = 0;
    __syncthreads();
    if (own_max >= floor) {
      const auto lowest = value_of_key<float>(floor);
      for_each_element(group, row, [&](float logit, int64_t token) {
        if (logit < lowest) return;
        const int slot = atomicAdd(&own.count, 1);
        if (slot < kShortlist) own.found[slot] = static_cast<int>(token);
      });
    }
    group.sync();
    // Each block's tokens are copied by a different warp, so that the remote reads overlap.
    int count = 0;
#pragma unroll
    for (int other = 0; other < kMostClusterBlocks; ++other) {
      if (other >= group.blocks) break;
      const SampleMemory& theirs = group.in_block(own, other);
      const int end = count + theirs.count;
      if (end <= kShortlist && other % (step / kWarp) == first / kWarp) {
        for (int slot = count + first % kWarp; slot < end; slot += kWarp) {
          unordered[slot] = theirs.found[slot - count];
        }
      }
      count = end;
    }
    __syncthreads();
    if (count > kShortlist) return count;
    for (int slot = first; slot < count; slot += step) {
      const int token = unordered[slot];
      const T logit = row.data[token * row.stride];
      int place = 0;
      for (int other = 0; other < count; ++other) place += unordered[other] < token ? 1 : 0;
      tokens[place] = token;
      logits[place] = logit;
    }
    __syncthreads();
    return count;
  }
};

// The cut that top_k and top_p make among the logits whose order keys lie in `range`. `limits` says
// whether top_k is below the size of the vocabulary.
template <class T>
__device__ Cut find_cut(const ThreadGroup& group, const Row<const T>& row,
                        const RowSettings& settings, const Weigher& weigher, KeyRange<float> range,
                        bool limits, bool keeps_ties) {
  const auto for_each = [&](const auto& visit) { for_each_element(group, row, visit); };
  Cut cut = Cut::none();
  if (limits) {
    const Threshold<float> kth = kth_largest<float>(group, for_each, range, settings.top_k);
    cut = {value_of_key<float>(kth.key), keeps_ties ? row.size : last_tie(group, row, kth, 1)};
    range.low = kth.key;
  }
  if (settings.top_p == 1) return cut;
  const Threshold<float> found = find_threshold<float>(
      group, for_each, range,
      [&](float logit, int64_t index) { return cut.keeps(logit, index) ? weigher(logit) : 0; },
      [&](uint64_t total) { return nucleus_weight(settings.top_p, total); });
  const float logit = value_of_key<float>(found.key);
  const int64_t last = last_tie(group, row, found, weigher(logit));
  // `found` counted only the ties that top_k kept, so top_k's last index still applies.
  return {logit, logit == cut.logit && cut.last < last ? cut.last : last};
}

template <class ProbabilityOf>
__device__ void write_probabilities(const ThreadGroup& group, const SampleProblem& problem,
                                    int64_t index, const ProbabilityOf& value_of) {
  float* out = problem.probs.data + problem.offset(kSampleProbs, index);
  for (int64_t token = group.thread(); token < problem.vocabulary; token += group.threads()) {
    out[token * problem.probs.stride] = value_of(token);
  }
}

// Accepts the draft's token or draws its replacement. `token_at` maps an index of `row` to its
// token.
template <class WeightOf, class TokenAt>
__device__ int64_t try_draft(const ThreadGroup& group, const SampleProblem& problem, int64_t index,
                             const Row<const float>& row, const WeightOf& weight_of,
                             const TokenAt& token_at, RowFault& fault) {
  const int64_t token = token_on_trial(problem, index);
  uint64_t own = 0;
  uint64_t of_token = 0;
  for_each_element(group, row, [&](float logit, int64_t at) {
    const uint64_t weight = weight_of(logit, at);
    own += weight;
    if (token_at(at) == token) of_token = weight;
  });
  const uint64_t total = group.sum(own);
  if (accepts_draft(problem, index, token, probability_of(group.sum(of_token), total)))
    return token;

  const TokenList draft = row_list(problem, kDraftProbs, index);
  int64_t first_bad = row.size;
  const auto residual_of = [&](float logit, int64_t at) -> uint64_t {
    const uint64_t weight = weight_of(logit, at);
    if (weight == 0) return 0;
    const auto q = static_cast<float>(draft.number(token_at(at)));
    if (is_valid_setting(kDraftProbs, q)) return residual_weight(probability_of(weight, total), q);
    first_bad = at < first_bad ? at : first_bad;
    return 0;
  };
  own = 0;
  for_each_element(group, row, [&](float logit, int64_t at) { own += residual_of(logit, at); });
  if (const int64_t at = WholeGroup{group}.lowest(first_bad); at < row.size) {
    fault = RowFault::of_setting(kDraftProbs, token_at(at),
                                 static_cast<float>(draft.number(token_at(at))));
    return -1;
  }
  // If p and q differ only by rounding, nothing is left over, and the replacement is drawn from p.
  const bool has_residual = group.sum(own) > 0;
  const uint64_t random = row_random(problem, index, RandomUse::kReplacement);
  return token_at(locate(
      group, row,
      [&](float logit, int64_t at) {
        return has_residual ? residual_of(logit, at) : weight_of(logit, at);
      },
      [&](uint64_t sum) { return drawn_weight(random, sum); }));
}

// Returns the token, or writes the probabilities.
template <bool kHasTrials, class T>
__device__ int64_t draw(const ThreadGroup& cluster, const SampleProblem& problem, int64_t index,
                        const Row<const T>& whole, const RowSettings& settings, uint32_t own_max,
                        const Peak& peak, RowFault& fault) {
  __shared__ Shortlist<T> shortlist;
  // A shortlist keeps the row's order, so the same steps give the same token on either.
  Row<const T> row = whole;
  ThreadGroup group = cluster;
  KeyRange<float> range{order_key(-FLT_MAX), peak.key};
  const bool limits = settings.top_k < whole.size;
  bool listed = false;
  if (limits) {
    range.low = floor_of_largest<float>(group, own_max, range, settings.top_k);
    const int count = shortlist.fill(group, whole, own_max, range.low);
    listed = count <= kShortlist;
    if (listed) {
      row = {shortlist.logits, 1, count};
      group = ThreadGroup::block();
    }
  }
  Weigher weigher = Weigher::of(peak.logit(), settings.temperature);
  Cut cut = find_cut(group, row, settings, weigher, range, limits, problem.keeps_ties);
  weigher = weigher.with_min_p(settings.min_p);
  const auto weight_of = [&](float logit, int64_t at) {
    return cut.keeps(logit, at) ? weigher(logit) : 0;
  };

  const auto token_at = [&](int64_t at) { return listed ? shortlist.tokens[at] : at; };
  if constexpr (kHasTrials) {
    if (token_on_trial(problem, index) >= 0) {
      return try_draft(group, problem, index, row, weight_of, token_at, fault);
    }
  }
  if (kHasTrials || problem.probs.data == nullptr) {
    const uint64_t random = row_random(problem, index);
    const int64_t at =
        locate(group, row, weight_of, [&](uint64_t total) { return drawn_weight(random, total); });
    return token_at(at);
  }
  uint64_t own = 0;
  for_each_element(group, row, [&](float logit, int64_t at) { own += weight_of(logit, at); });
  const uint64_t total = group.sum(own);
  if (listed && cut.last < row.size) cut.last = shortlist.tokens[cut.last];
  write_probabilities(cluster, problem, index, [&](int64_t token) {
    const uint64_t weight = weight_of(widen(whole.data[token * whole.stride]), token);
    return probability_of(weight, total);
  });
  return -1;
}

// With kCopies the logits, of any type, are first copied to a row of floats, and T is float.
// kHasTrials says that there are draft probabilities.
template <class T, bool kCopies, bool kHasTrials>
__device__ void sample_row(const SampleArgs& args, int64_t index) {
  const SampleProblem& problem = args.problem;
  if (is_past_draft(problem, index)) return;
  const ThreadGroup group = ThreadGroup::cluster();
  const int64_t scratch = Cluster::index() * problem.vocabulary;
  Row<const T> row{nullptr, 1, problem.vocabulary};
  Peak own;
  if constexpr (kCopies) {
    row.data = args.copies + scratch;
    own = copy_allowed(group, problem, index, args.copies + scratch);
  } else {
    row.data = static_cast<const T*>(problem.logits.data) + problem.offset(kSampleLogits, index);
    own = own_peak(group, row);
  }
  Peak peak = own.of_group(group);

  RowFault fault{peak.key == ~0U ? SampleStatus::kNaN : SampleStatus::kInfinity, kSampleLogits,
                 peak.index, peak.count};
  if (!peak.is_unfit()) fault = find_bad_setting(WholeGroup{group}, problem, index);
  int64_t token = -1;
  bool is_drawn = false;
  if (!fault.found()) {
    const RowSettings settings = row_settings(problem, index);
    if constexpr (kCopies) {
      if (args.marks != nullptr) {
        edit_logits(WholeGroup{group}, problem, index, settings.penalties, args.copies + scratch,
                    args.marks + scratch);
      }
      own = own_peak(group, row);
      peak = own.of_group(group);
    }
    if (peak.logit() == -infinity<float>()) {
      fault = {SampleStatus::kAllMasked, kSampleLogits, 0, 0};
    } else {
      is_drawn = !settings.is_greedy();
      token = is_drawn
                  ? draw<kHasTrials>(group, problem, index, row, settings, own.key, peak, fault)
                  : peak.index;
    }
  }
  if (group.thread() == 0) finish_row(problem, index, token, fault);
  if (problem.probs.data != nullptr && !is_drawn) {
    write_probabilities(group, problem, index, [&](int64_t other) {
      return token < 0 ? not_a_number<float>() : (other == token ? 1.0F : 0.0F);
    });
  }
}

template <class T, bool kCopies, bool kHasTrials = false>
__global__ void __launch_bounds__(kMostGroupBlockThreads, 1)
    sample_rows(const __grid_constant__ SampleArgs args) {
  sample_row<T, kCopies, kHasTrials>(args, args.first_row + Cluster::index());
  Cluster::sync();  // Other blocks may still be reading this block's shared memory.
}

__global__ void __launch_bounds__(kBlockThreads)
    read_logprobs(const __grid_constant__ LogprobsProblem problem) {
  for (int64_t item = grid_thread(); item < problem.items(); item += grid_threads()) {
    write_logprob(problem, item);
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    cut_drafts(const __grid_constant__ DraftProblem problem) {
  for (int64_t i = grid_thread(); i < problem.sequences.count; i += grid_threads()) {
    finish_draft(problem, i);
  }
}

}  // namespace

void sample(Runtime& runtime, const SampleProblem& problem) {
  const int64_t rows = problem.rows.count;
  const bool has_trials = problem.list(kDraftProbs).size > 0;
  const bool copies = has_trials || problem.has_allowed || problem.has_lists() ||
                      problem.logits.stride != 1 || problem.logits.dtype == DType::kFloat64;
  const auto kernel = visit_float(problem.logits.dtype, [&](auto type) {
    using T = std::conditional_t<sizeof(type) == 2, decltype(type), float>;
    if (has_trials) return &sample_rows<float, true, true>;
    return copies ? &sample_rows<float, true> : &sample_rows<T, false>;
  });
  Grid grid = grid_for_rows<SampleMemory>(runtime, kernel, rows, problem.vocabulary);
  SampleArgs args{problem};
  if (copies) {
    grid.clusters = std::min(grid.clusters, kMostRowGroups);
    Scratch::lay_out(runtime.workspace, [&](Scratch& scratch) {
      const int64_t elements = grid.clusters * problem.vocabulary;
      args.copies = scratch.take<float>(elements);
      if (problem.has_lists()) args.marks = scratch.take<uint32_t>(elements);
    });
  }
  // The loop over the rows is here, because in the kernel it would make registers spill.
  for (; args.first_row < rows; args.first_row += grid.clusters) {
    grid.clusters = std::min(grid.clusters, rows - args.first_row);
    launch(runtime, kernel, grid, args);
  }
}

void finish_drafts(Runtime& runtime, const DraftProblem& problem) {
  launch(runtime, cut_drafts, blocks_for(problem.sequences.count), kBlockThreads, problem);
}

void write_logprobs(Runtime& runtime, const LogprobsProblem& problem) {
  launch(runtime, read_logprobs, blocks_for(problem.items()), kBlockThreads, problem);
}

}  // namespace logitkit::cuda
