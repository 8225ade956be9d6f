// Sampling on a GPU: one launch, a row to a block, and no sort.
#include "cuda/sample.h"

#include <type_traits>

#include "cuda/select.cuh"

namespace logitkit::cuda {
namespace {

constexpr int kSampleThreads = 512;
// Logits that top_k's shortlist holds in shared memory.
constexpr int kShortlist = 1024;

struct SampleArgs {
  SampleProblem problem;
  float* copies;    // A row for each block, if the logits must be edited or narrowed.
  uint32_t* marks;  // The same, if there are lists.
};

// The crew of math/sample.h.
struct WholeBlock {
  static __device__ int64_t first() { return threadIdx.x; }
  static __device__ int64_t step() { return blockDim.x; }
  static __device__ void sync() { __syncthreads(); }
  static __device__ int64_t lowest(int64_t value) {
    return block_reduce(value, [](int64_t a, int64_t b) { return a < b ? a : b; });
  }
  static __device__ void add(uint32_t* word, uint32_t value) { atomicAdd(word, value); }
  static __device__ void set_bits(uint32_t* word, uint32_t bits) { atomicOr(word, bits); }
  static __device__ void raise(uint32_t* word, uint32_t value) { atomicMax(word, value); }
  static __device__ uint32_t take(uint32_t* word) { return atomicExch(word, 0U); }
};

// The first of the largest logits, NaN being the largest of all, and how many are like it if they
// are NaN or +inf.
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

  __device__ Peak of_block() const {
    return block_reduce(*this, [](const Peak& a, const Peak& b) {
      if (a.key != b.key) return a.key > b.key ? a : b;
      return Peak{a.key, a.index < b.index ? a.index : b.index, a.count + b.count};
    });
  }
};

template <class T>
__device__ Peak own_peak(const Row<const T>& row) {
  Peak peak{};
  for_each_element(row, [&](float logit, int64_t index) { peak.add(logit, index); });
  return peak;
}

// Copies a row to float32 with its banned tokens at -inf, and returns the peak from before that.
__device__ Peak copy_allowed(const SampleProblem& problem, int64_t index, float* copy) {
  const TokenList allowed = problem.list(kAllowed, index);
  Peak peak{};
  visit_float(problem.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const Row<const T> row{
        static_cast<const T*>(problem.logits.data) + problem.offset(kSampleLogits, index),
        problem.logits.stride, problem.vocabulary};
    for_each_element(row, [&](auto value, int64_t token) {
      const auto logit = static_cast<float>(value);
      peak.add(logit, token);
      copy[token] = !problem.has_allowed || allowed.allows(token) ? logit : -infinity<float>();
    });
  });
  return peak;
}

template <class T>
struct Shortlist {
  alignas(kPackBytes) T logits[kShortlist];
  int tokens[kShortlist];
  int found[kShortlist];  // The tokens in the order that they arrived.
  int count;

  // Lists the logits from `floor` up, in the row's order. False if they are too many.
  __device__ bool fill(const Row<const T>& row, uint32_t own_max, uint32_t floor) {
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    if (own_max >= floor) {
      for_each_element(row, [&](float logit, int64_t token) {
        if (order_key(logit) < floor) return;
        const int slot = atomicAdd(&count, 1);
        if (slot < kShortlist) found[slot] = static_cast<int>(token);
      });
    }
    __syncthreads();
    if (count > kShortlist) return false;
    for (int slot = static_cast<int>(threadIdx.x); slot < count; slot += static_cast<int>(blockDim.x)) {
      const int token = found[slot];
      int place = 0;
      for (int other = 0; other < count; ++other) place += found[other] < token ? 1 : 0;
      tokens[place] = token;
      logits[place] = row.data[token * row.stride];
    }
    __syncthreads();
    return true;
  }
};

// What top_k and top_p keep of logits whose keys lie in [floor, peak].
template <class T>
__device__ Cut find_cut(const Row<const T>& row, const RowSettings& settings,
                        const Weigher& weigher, uint32_t floor, uint32_t peak, bool limits) {
  const auto for_each = [&](const auto& visit) { for_each_element(row, visit); };
  Cut cut = Cut::none();
  if (limits) {
    const Threshold<float> kth = kth_largest<float>(for_each, floor, peak, settings.top_k);
    cut = {value_of_key<float>(kth.key), last_tie(row, kth, 1)};
    floor = kth.key;
  }
  if (settings.top_p == 1) return cut;
  const Threshold<float> found = find_threshold<float>(
      for_each, floor, peak,
      [&](float logit, int64_t index) { return cut.keeps(logit, index) ? weigher(logit) : 0; },
      [&](uint64_t total) { return nucleus_weight(settings.top_p, total); });
  const float logit = value_of_key<float>(found.key);
  const int64_t last = last_tie(row, found, weigher(logit));
  // `found` knows only of the ties that top_k kept.
  return {logit, logit == cut.logit && cut.last < last ? cut.last : last};
}

template <class ProbabilityOf>
__device__ void write_probabilities(const SampleProblem& problem, int64_t index,
                                    const ProbabilityOf& probability_of) {
  float* out = problem.probs.data + problem.offset(kSampleProbs, index);
  for (int64_t token = threadIdx.x; token < problem.vocabulary; token += blockDim.x) {
    out[token * problem.probs.stride] = probability_of(token);
  }
}

// Returns the token, or writes the probabilities.
template <class T>
__device__ int64_t draw(const SampleProblem& problem, int64_t index, const Row<const T>& whole,
                        const RowSettings& settings, uint32_t own_max, const Peak& peak) {
  __shared__ Shortlist<T> shortlist;
  // A shortlist keeps the row's order, so the same steps give the same token on either.
  Row<const T> row = whole;
  uint32_t floor = order_key(-FLT_MAX);
  const bool limits = settings.top_k < whole.size;
  bool listed = false;
  if (limits) {
    floor = floor_of_largest<float>(own_max, floor, peak.key, settings.top_k);
    listed = shortlist.fill(whole, own_max, floor);
    if (listed) row = {shortlist.logits, 1, shortlist.count};
  }
  Weigher weigher = Weigher::of(peak.logit(), settings.temperature);
  Cut cut = find_cut(row, settings, weigher, floor, peak.key, limits);
  weigher = weigher.with_min_p(settings.min_p);
  const auto weight_of = [&](float logit, int64_t at) {
    return cut.keeps(logit, at) ? weigher(logit) : 0;
  };

  if (problem.probs.data == nullptr) {
    const uint64_t random = problem.random(index);
    const int64_t at =
        locate(row, weight_of, [&](uint64_t total) { return drawn_weight(random, total); });
    return listed ? shortlist.tokens[at] : at;
  }
  uint64_t own = 0;
  for_each_element(row, [&](float logit, int64_t at) { own += weight_of(logit, at); });
  const auto total = static_cast<float>(block_sum(own));
  if (listed && cut.last < row.size) cut.last = shortlist.tokens[cut.last];
  write_probabilities(problem, index, [&](int64_t token) {
    const uint64_t weight = weight_of(widen(whole.data[token * whole.stride]), token);
    return unfused::divide(static_cast<float>(weight), total);
  });
  return -1;
}

// With kCopies, T is float and the logits may have any type.
template <class T, bool kCopies>
__device__ void sample_row(const SampleArgs& args, int64_t index) {
  const SampleProblem& problem = args.problem;
  const int64_t scratch = blockIdx.x * problem.vocabulary;
  Row<const T> row{nullptr, 1, problem.vocabulary};
  Peak own;
  if constexpr (kCopies) {
    row.data = args.copies + scratch;
    own = copy_allowed(problem, index, args.copies + scratch);
  } else {
    row.data = static_cast<const T*>(problem.logits.data) + problem.offset(kSampleLogits, index);
    row.stride = problem.logits.stride;
    own = own_peak(row);
  }
  Peak peak = own.of_block();

  RowFault fault{peak.key == ~0U ? SampleStatus::kNaN : SampleStatus::kInfinity, kSampleLogits,
                 peak.index, peak.count};
  if (!peak.is_unfit()) fault = find_bad_setting(WholeBlock(), problem, index);
  int64_t token = -1;
  bool is_drawn = false;
  if (!fault.found()) {
    const RowSettings settings = problem.settings(index);
    if constexpr (kCopies) {
      if (args.marks != nullptr) {
        edit_logits(WholeBlock(), problem, index, settings.penalties, args.copies + scratch,
                    args.marks + scratch);
      }
      own = own_peak(row);
      peak = own.of_block();
    }
    if (peak.logit() == -infinity<float>()) {
      fault = {SampleStatus::kAllMasked, kSampleLogits, 0, 0};
    } else {
      is_drawn = !settings.is_greedy();
      token = is_drawn ? draw(problem, index, row, settings, own.key, peak) : peak.index;
    }
  }
  if (threadIdx.x == 0) problem.finish(index, token, fault);
  if (problem.probs.data != nullptr && !is_drawn) {
    write_probabilities(problem, index, [&](int64_t other) {
      return token < 0 ? not_a_number<float>() : (other == token ? 1.0F : 0.0F);
    });
  }
}

template <class T, bool kCopies>
__global__ void __launch_bounds__(kSampleThreads, 1)
    sample_rows(const __grid_constant__ SampleArgs args) {
  for (int64_t index = blockIdx.x; index < args.problem.rows.count; index += gridDim.x) {
    sample_row<T, kCopies>(args, index);
    __syncthreads();  // The next row reuses the block's memory.
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    read_logprobs(const __grid_constant__ LogprobsProblem problem) {
  for (int64_t item = grid_thread(); item < problem.items(); item += grid_threads()) {
    problem.write(item);
  }
}

}  // namespace

void sample(Runtime& runtime, const SampleProblem& problem) {
  const int threads = row_threads(problem.vocabulary, kSampleThreads);
  const DType dtype = problem.logits.dtype;
  SampleArgs args{problem, nullptr, nullptr};
  if (problem.has_allowed || problem.has_lists() || dtype == DType::kFloat64) {
    const int64_t blocks = std::min(problem.rows.count, kMostRowBlocks);
    args.copies = runtime.workspace.take<float>(blocks * problem.vocabulary);
    if (problem.has_lists()) {
      args.marks = runtime.workspace.take<uint32_t>(blocks * problem.vocabulary);
    }
    return launch(runtime, sample_rows<float, true>, blocks, threads, args);
  }
  visit_float(dtype, [&](auto type) {
    if constexpr (!std::is_same_v<decltype(type), double>) {
      launch(runtime, sample_rows<decltype(type), false>,
             std::min(problem.rows.count, int64_t{1} << 24), threads, args);
    }
  });
}

void write_logprobs(Runtime& runtime, const LogprobsProblem& problem) {
  launch(runtime, read_logprobs, blocks_for(problem.items()), kBlockThreads, problem);
}

}  // namespace logitkit::cuda
