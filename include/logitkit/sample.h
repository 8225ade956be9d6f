// Draws tokens from logits. Equal seed, step and logits give the same token on every device, thread
// count and release; docs/decoding.md specifies the draw.
//
// `logits` has shape (..., V) with 0 < V < 2^24, any float type and any strides. Its shape without
// the last axis is the shape of the rows. It is never changed. The filters apply in float32, in the
// order: allowed, bias, penalties, n-grams, temperature, top_k, top_p, min_p.
//
// Every function throws TypeError for a wrong dtype, and ValueError for a wrong shape or device, a
// bad setting given as one number, or an output that overlaps another argument. A row that cannot
// be sampled (see SampleStatus) gets the token -1. Unless OnInvalid::kFlag is set, the first such
// row also throws: IndexError for a bad id and otherwise ValueError. With deferred checks,
// Context::check throws it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// The numbers are stable. A row with several faults gets the first in this list.
enum class SampleStatus : int32_t {
  kOk = 0,
  kNaN = 1,         ///< A logit is NaN, even one that is not allowed.
  kInfinity = 2,    ///< A logit is +inf, even one that is not allowed.
  kBadSetting = 3,  ///< A setting or a bias is outside its range.
  kBadId = 4,       ///< An id is below -1, or an id of the bias or the output is V or more.
  kAllMasked = 5,   ///< Every token is -inf or banned.
};

enum class OnInvalid : uint8_t {
  kRaise = 0,
  kFlag = 1,  ///< A bad row shows only in its token, -1, and its status. The call never waits.
};

/// One value for all rows, or a tensor that is read on its device without waiting for it. The
/// tensor has the shape of the rows, or one element. It holds integers, or floats if T is double.
template <class T>
struct PerRow {
  // NOLINTBEGIN(google-explicit-constructor): so that `.top_k = 50` reads as it should.
  PerRow(T for_all) : value(for_all) {}
  template <class Void>
  PerRow(const BasicView<Void>& for_each) : tensor(for_each) {}
  // NOLINTEND(google-explicit-constructor)

  T value{};
  std::optional<ConstView> tensor{};
};

/// The settings of a batch. Each list below has shape (n), for all rows, or (..., n), one a row.
/// Ids have any integer type, and -1 pads a list. New fields are only ever added at the end.
struct SampleOptions {
  /// With one seed for all rows, each row still gets its own random number. With one seed for each
  /// row, a row's token does not depend on its place in the batch. Without a seed each call takes
  /// fresh entropy.
  std::optional<PerRow<uint64_t>> seed{};
  /// Selects one of the seed's random numbers, so add 1 for each token. A seed without a step is
  /// refused.
  std::optional<PerRow<uint64_t>> step{};
  OnInvalid on_invalid = OnInvalid::kRaise;
  /// Finite and at least 0. 0 is greedy.
  PerRow<double> temperature = 1.0;
  /// Keeps exactly this many tokens, ties by lowest index. 0 and -1 mean no limit.
  PerRow<int64_t> top_k = 0;
  /// In (0, 1]: keeps the fewest most probable tokens that reach this share of what top_k left.
  PerRow<double> top_p = 1.0;
  /// In [0, 1]: keeps the tokens with at least this share of the largest probability.
  PerRow<double> min_p = 0.0;
  /// Adds bias_values[j], of any float type, to the logit of bias_ids[j]. Both have one shape. A
  /// bias is finite, or -inf to ban the token. Of an id that is repeated, the last bias counts.
  std::optional<ConstView> bias_ids{};
  std::optional<ConstView> bias_values{};
  /// bool, one a token; or int32 or uint32, one bit a token, low bit first. 1 allows the token.
  /// Tokens past its end are banned.
  std::optional<ConstView> allowed{};
  /// An id of V or more, such as an image's placeholder, has no logit to penalise and is skipped.
  /// A uint64 from 2^63 up is taken for a negative id that was cast, and is refused.
  std::optional<ConstView> prompt_ids{};
  std::optional<ConstView> output_ids{};
  /// Finite and above 0. Divides the positive, and multiplies the negative, logit of each token
  /// that is in the prompt or the output.
  PerRow<double> repetition_penalty = 1.0;
  /// Finite. Subtracted once from the logit of each token that is in the output.
  PerRow<double> presence_penalty = 0.0;
  /// Finite. Subtracted once for each time that the token is in the output.
  PerRow<double> frequency_penalty = 0.0;
  /// Bans each token that would repeat an n-gram of this size. The prompt and the output count as
  /// one sequence. 0 bans none.
  PerRow<int64_t> no_repeat_ngram_size = 0;
};

/// Where results go. Each has the shape of the rows, unless it says otherwise.
/// New fields are only ever added at the end.
struct SampleOutputs {
  View tokens{};                 ///< int64.
  std::optional<View> status{};  ///< int32: a SampleStatus.
  /// float32: the token's log-probability under the logits as they were given, before any filter or
  /// temperature. NaN for a bad row.
  std::optional<View> logprobs{};
  /// Both or neither, with shape (..., n) and n <= V: the n most probable tokens (int64), in the
  /// order of topk, and their log-probabilities (float32). -1 and NaN for a bad row.
  std::optional<View> top_ids{};
  std::optional<View> top_logprobs{};
};

/// Writes one token a row into `tokens`, which is int64.
LOGITKIT_API void sample(Context& context, const ConstView& logits, const View& tokens,
                         const SampleOptions& options = {});

/// sample, with whichever further outputs are given.
LOGITKIT_API void sample_with_logprobs(Context& context, const ConstView& logits,
                                       const SampleOutputs& outputs,
                                       const SampleOptions& options = {});

/// The probabilities that sample draws from: float32, in the shape of `logits`, and NaN for a bad
/// row. The seed and the step are not used.
LOGITKIT_API void sampling_probs(Context& context, const ConstView& logits, const View& probs,
                                 const SampleOptions& options = {});

/// Speculative decoding: keeps the tokens of a draft that the target model accepts, and draws one
/// more.
///
/// `draft_ids` has shape (..., K), and -1 ends a shorter draft. `logits` has shape (..., K + 1, V):
/// the target's, before each draft token and after the last. Those past a draft's end are not read.
/// `options` treat each sequence as one row, except that `allowed` may also have a list for each
/// place. At place i the step is step + i, and `output_ids` go on with the first i draft tokens.
///
/// Without `draft_probs`, each place draws as sample does, and a draft token is accepted if it is
/// the one drawn. So a draft changes no token of the text. With `draft_probs` q, of shape (..., K,
/// V) and any float type, a token x is accepted with probability min(1, p(x) / q(x)), and otherwise
/// one is drawn from max(p - q, 0). Either way the tokens follow the target's probabilities p.
///
/// `tokens` has shape (..., K + 1) and is padded with -1. `counts` has shape (...). Both are int64.
/// A sequence with a bad row has the count 0. A row with no token left is bad only if it is
/// reached.
LOGITKIT_API void verify_draft(Context& context, const ConstView& logits,
                               const ConstView& draft_ids, const View& tokens, const View& counts,
                               const SampleOptions& options = {},
                               const std::optional<ConstView>& draft_probs = {});

struct TokenBias {
  int64_t id = 0;
  float bias = 0;
};

/// One row's settings as a server keeps them, in host memory on any device. The fields mean what
/// those of SampleOptions do. New fields are only ever added at the end.
struct SampleRequest {
  std::optional<uint64_t> seed{};
  /// By default the size of `output_ids`; a seed with neither is refused.
  std::optional<uint64_t> step{};
  double temperature = 1.0;
  int64_t top_k = 0;
  double top_p = 1.0;
  double min_p = 0.0;
  std::span<const TokenBias> logit_bias{};
  std::optional<std::span<const int32_t>> allowed{};  ///< A bitmask.
  std::span<const int64_t> prompt_ids{};
  std::optional<std::span<const int64_t>> output_ids{};
  double repetition_penalty = 1.0;
  double presence_penalty = 0.0;
  double frequency_penalty = 0.0;
  int64_t no_repeat_ngram_size = 0;
};

/// sample_with_logprobs with one request for each row, in row-major order. It copies them to the
/// device, so it cannot be captured in a CUDA graph.
LOGITKIT_API void sample_requests(Context& context, const ConstView& logits,
                                  std::span<const SampleRequest> requests,
                                  const SampleOutputs& outputs,
                                  OnInvalid on_invalid = OnInvalid::kRaise);

/// Calls sample with steps 0, 1, 2, ..., and names the step in its errors. A call that throws uses
/// no step. It counts on the host, so it cannot be captured in a CUDA graph.
class LOGITKIT_API Sampler {
 public:
  /// Without a seed it takes fresh entropy at each call. `options.step`, if given, is the first
  /// step, and must be one number. The memory of the views in `options` must outlive the Sampler.
  explicit Sampler(const SampleOptions& options = {});

  void sample(Context& context, const ConstView& logits, const View& tokens);
  void sample_with_logprobs(Context& context, const ConstView& logits,
                            const SampleOutputs& outputs);

  /// The step of the next call.
  uint64_t step() const { return step_; }

  /// The options, which may be changed between calls, as when `output_ids` grows. Their `step` is
  /// not read again.
  SampleOptions& options() { return options_; }

 private:
  SampleOptions options_;
  uint64_t step_ = 0;
};

}  // namespace logitkit
