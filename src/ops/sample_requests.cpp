// Turns a server's requests, one struct a row, into the tensors of SampleOptions.
#include <algorithm>
#include <span>
#include <vector>

#include "core/layout.h"
#include "core/text.h"
#include "ops/sample.h"

namespace logitkit {
namespace {

class Packer {
 public:
  Packer(const Call& call, const Dims& rows, std::span<const SampleRequest> requests)
      : runtime_(call.runtime()), rows_(rows), requests_(requests) {}

  // `field` maps a request to a value.
  template <class Field>
  ConstView values(const Field& field) const {
    std::vector<decltype(field(requests_[0]))> packed;
    packed.reserve(requests_.size());
    for (const SampleRequest& request : requests_) packed.push_back(field(request));
    return upload(packed, rows_);
  }

  template <class T>
  ConstView values(T SampleRequest::*member) const {
    return values([&](const SampleRequest& request) { return request.*member; });
  }

  template <class List>
  int64_t longest(const List& list) const {
    size_t size = 0;
    for (const SampleRequest& request : requests_) size = std::max(size, list(request).size());
    return static_cast<int64_t>(size);
  }

  // Makes one list of `size` elements for each request. It starts as padding, and `fill(request,
  // first)` overwrites it.
  template <class T, class Fill>
  ConstView lists(int64_t size, T padding, const Fill& fill) const {
    std::vector<T> packed(requests_.size() * size, padding);
    for (size_t row = 0; row < requests_.size(); ++row) {
      fill(requests_[row], packed.data() + row * size);
    }
    Dims shape = rows_;
    shape.push_back(size);
    return upload(packed, shape);
  }

  // `list` maps a request to a span, and `entry` each of its elements to a T.
  template <class T, class List, class Entry>
  ConstView padded(const List& list, T padding, const Entry& entry) const {
    return lists(longest(list), padding, [&](const SampleRequest& request, T* first) {
      const auto entries = list(request);
      std::transform(entries.begin(), entries.end(), first, entry);
    });
  }

 private:
  template <class T>
  ConstView upload(const std::vector<T>& packed, const Dims& shape) const {
    const Memory<T> memory = runtime_.workspace.reserve<T>(static_cast<int64_t>(packed.size()));
    if (!packed.empty()) {
      runtime_.backend->upload(memory, packed.data(), packed.size() * sizeof(T), runtime_.stream);
    }
    return view_of(memory, dtype_of<T>(), shape, contiguous_strides(shape), runtime_.device);
  }

  Runtime& runtime_;
  Dims rows_;
  std::span<const SampleRequest> requests_;
};

void check_requests(const Call& call, const Dims& rows, std::span<const SampleRequest> requests) {
  const auto count = static_cast<int64_t>(requests.size());
  if (count != element_count(rows)) {
    call.fail("requests", count,
              text("there are ", count, " requests, but logits has ", element_count(rows),
                   " rows. Give one for each."));
  }
  if (call.is_capturing()) {
    call.fail("requests", {},
              "a CUDA graph cannot copy requests from the host. Call sample_with_logprobs with "
              "tensors of settings.");
  }
  for (int64_t row = 0; row < count; ++row) {
    const SampleRequest& request = requests[row];
    if (!request.seed || request.step || request.output_ids) continue;
    throw ValueError({.op = call.op(), .argument = "requests", .position = {row}},
                     text("requests[", row,
                          "] has a seed but no step, so every call would use the same random "
                          "number. Give it a step, or its output_ids."));
  }
}

std::span<const int64_t> output_of(const SampleRequest& request) {
  return request.output_ids.value_or(std::span<const int64_t>());
}

ConstView pack_allowed(const Packer& pack, int64_t vocabulary) {
  const int64_t words = ceil_div(vocabulary, 32);
  return pack.lists(words, int32_t{0}, [&](const SampleRequest& request, int32_t* first) {
    if (!request.allowed) {
      std::fill_n(first, words, -1);
    } else {
      std::copy_n(request.allowed->begin(), std::min<int64_t>(words, std::ssize(*request.allowed)),
                  first);
    }
  });
}

}  // namespace

void sample_requests(Context& context, const ConstView& logits,
                     std::span<const SampleRequest> requests, const SampleOutputs& outputs,
                     OnInvalid on_invalid) {
  Call call(context, "sample_requests");
  const Dims rows = check_sampled_logits(call, logits);
  check_requests(call, rows, requests);

  const Packer pack(call, rows, requests);
  uint64_t unused_seed = fresh_seed(call);
  const auto bias = [](const SampleRequest& request) { return request.logit_bias; };
  const auto prompt = [](const SampleRequest& request) { return request.prompt_ids; };
  const auto same = [](int64_t id) { return id; };
  SampleOptions options{
      .seed =
          pack.values([&](const SampleRequest& one) { return one.seed.value_or(unused_seed++); }),
      .step = pack.values(
          [](const SampleRequest& one) { return one.step.value_or(output_of(one).size()); }),
      .on_invalid = on_invalid,
      .temperature = pack.values(&SampleRequest::temperature),
      .top_k = pack.values(&SampleRequest::top_k),
      .top_p = pack.values(&SampleRequest::top_p),
      .min_p = pack.values(&SampleRequest::min_p),
      .bias_ids = pack.padded(bias, int64_t{-1}, [](const TokenBias& entry) { return entry.id; }),
      .bias_values = pack.padded(bias, 0.0F, [](const TokenBias& entry) { return entry.bias; }),
      .prompt_ids = pack.padded(prompt, int64_t{-1}, same),
      .output_ids = pack.padded(output_of, int64_t{-1}, same),
      .repetition_penalty = pack.values(&SampleRequest::repetition_penalty),
      .presence_penalty = pack.values(&SampleRequest::presence_penalty),
      .frequency_penalty = pack.values(&SampleRequest::frequency_penalty),
      .no_repeat_ngram_size = pack.values(&SampleRequest::no_repeat_ngram_size)};
  if (std::any_of(requests.begin(), requests.end(),
                  [](const SampleRequest& request) { return request.allowed.has_value(); })) {
    options.allowed = pack_allowed(pack, logits.shape[rows.size()]);
  }
  run_sample(call, logits, {.outputs = outputs}, options);
}

}  // namespace logitkit
