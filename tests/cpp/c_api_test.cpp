// What the C interface adds to C++: statuses, sized structs and callbacks. The crate's tests send
// each operator's arguments through it.
#include "logitkit/c_api.h"

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <thread>
#include <vector>

#include "support/backend.h"

namespace logitkit::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class CApi : public ::testing::Test {
 protected:
  void SetUp() override { ASSERT_EQ(lk_context_create(&context, nullptr), LK_OK); }
  void TearDown() override { lk_context_destroy(context); }

  void recreate(const lk_context_options& options) {
    lk_context_destroy(context);
    ASSERT_EQ(lk_context_create(&context, &options), LK_OK);
  }
  lk_status compute(const lk_cross_entropy_options* options = nullptr) {
    return lk_cross_entropy(context, &input, &target, &output, options);
  }
  static std::string message() { return lk_last_error()->message; }

  template <class Struct>
  static Struct initialized(void (*init)(Struct*, size_t)) {
    Struct value;
    init(&value, sizeof value);
    return value;
  }

  lk_context* context = nullptr;
  float logits[6] = {1, 2, 3, 1, 0, -1};
  int64_t labels[2] = {2, -100};
  int64_t shape[2] = {2, 3};
  float loss = 0;
  lk_const_view input{logits, LK_FLOAT32, 2, shape};
  lk_const_view target{labels, LK_INT64, 1, shape};
  lk_view output{&loss, LK_FLOAT32};
};

constexpr double kLoss = 0.407606;

TEST_F(CApi, AnErrorHasItsFactsOnItsOwnThreadOnly) {
  labels[1] = -1;
  ASSERT_EQ(compute(), LK_INDEX_ERROR);
  std::thread([] { EXPECT_EQ(lk_last_error()->status, LK_OK); }).join();
  const lk_error& error = *lk_last_error();
  EXPECT_THAT(error.message, HasSubstr("cross_entropy: target[1] is -1"));
  EXPECT_STREQ(error.op, "cross_entropy");
  EXPECT_STREQ(error.argument, "target");
  EXPECT_THAT(std::vector(error.position, error.position + error.rank), ElementsAre(1));
  EXPECT_EQ(error.value_kind, LK_INTEGER);
  EXPECT_EQ(error.value.integer, -1);
  EXPECT_EQ(error.bound, 3);
  labels[1] = 0;
  ASSERT_EQ(compute(), LK_OK);
  EXPECT_NEAR(loss, kLoss, 1e-6);
}

TEST_F(CApi, NullsAndWrongNumbersAreRefusedByName) {
  EXPECT_EQ(lk_cross_entropy(nullptr, &input, &target, &output, nullptr), LK_VALUE_ERROR);
  EXPECT_EQ(message(), "cross_entropy: context is null.");
  EXPECT_EQ(lk_cross_entropy_loss(context, &input, nullptr, &output, "sum", 0), LK_VALUE_ERROR);
  EXPECT_EQ(message(), "cross_entropy_loss: target is null.");
  const auto refusal = [&](const lk_const_view& wrong, lk_status status) {
    EXPECT_EQ(lk_cross_entropy(context, &wrong, &target, &output, nullptr), status);
    return message();
  };
  EXPECT_THAT(refusal({logits, LK_FLOAT32, 9, shape}, LK_VALUE_ERROR), HasSubstr("rank 9"));
  EXPECT_THAT(refusal({logits, LK_FLOAT32, -1, shape}, LK_VALUE_ERROR), HasSubstr("rank -1"));
  EXPECT_THAT(refusal({logits, LK_FLOAT32, 2}, LK_VALUE_ERROR), HasSubstr("shape is null"));
  EXPECT_THAT(refusal({logits, 256 + LK_FLOAT32, 2, shape}, LK_TYPE_ERROR), HasSubstr("dtype 267"));
  auto options = initialized(lk_cross_entropy_options_init);
  options.reduction = 256 + LK_REDUCTION_MEAN;
  EXPECT_EQ(compute(&options), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("reduction is 257"));
  EXPECT_STREQ(lk_dtype_name(256 + LK_FLOAT32), "unknown");
  EXPECT_EQ(lk_dtype_size(LK_BFLOAT16), 2);
}

TEST_F(CApi, ZeroedOptionsAreRefused) {
  const lk_cross_entropy_options zeroed{};
  EXPECT_EQ(compute(&zeroed), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("init function"));
}

TEST_F(CApi, AnOlderCallersStructIsNeitherReadNorWrittenPastItsEnd) {
  lk_cross_entropy_options options;
  std::memset(&options, 0xFF, sizeof options);
  lk_cross_entropy_options_init(&options, offsetof(lk_cross_entropy_options, label_smoothing));
  EXPECT_TRUE(std::isnan(options.label_smoothing));
  options.ignore_index = labels[1] = 7;
  ASSERT_EQ(compute(&options), LK_OK);
  EXPECT_NEAR(loss, kLoss, 1e-6);

  lk_comparison found{.count = -1};
  lk_comparison_init(&found, offsetof(lk_comparison, count));
  ASSERT_EQ(lk_compare(context, &input, &input, &found, nullptr), LK_OK);
  EXPECT_TRUE(found.passed);
  EXPECT_EQ(found.count, -1);
  EXPECT_EQ(lk_compare(context, &input, &target, &found, nullptr), LK_VALUE_ERROR);
  EXPECT_FALSE(found.passed);
}

TEST_F(CApi, ANewerCallersFieldIsRefusedOnlyIfItIsSet) {
  struct {
    lk_cross_entropy_options known;
    int64_t later;
  } options{.later = -1};
  lk_cross_entropy_options_init(&options.known, sizeof options);
  EXPECT_EQ(compute(&options.known), LK_OK);
  options.later = 1;
  EXPECT_EQ(compute(&options.known), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("does not have"));
}

TEST_F(CApi, RequestsAreAsFarApartAsTheirSizeSays) {
  struct {
    lk_sample_request known;
    int64_t later;
  } requests[2];
  const int32_t only_the_first_two = 0b011;
  for (auto& request : requests) {
    lk_sample_request_init(&request.known, sizeof request);
    request.known.temperature = 0;
  }
  requests[0].known.allowed = &only_the_first_two;
  requests[0].known.allowed_count = 1;
  const lk_view tokens{labels, LK_INT64, 1, shape};
  auto outputs = initialized(lk_sample_outputs_init);
  outputs.tokens = &tokens;
  const auto sample = [&] {
    return lk_sample_requests(context, &input, &requests[0].known, 2, &outputs,
                              LK_ON_INVALID_RAISE);
  };
  ASSERT_EQ(sample(), LK_OK) << message();
  EXPECT_THAT(labels, ElementsAre(1, 0));
  requests[1].known.prompt_ids_count = 1;
  EXPECT_EQ(sample(), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("prompt_ids is null"));
}

TEST_F(CApi, ACountThatNoMemoryHoldsIsRefused) {
  auto request = initialized(lk_sample_request_init);
  const auto outputs = initialized(lk_sample_outputs_init);
  const auto sample = [&](size_t count) {
    return lk_sample_requests(context, &input, &request, count, &outputs, LK_ON_INVALID_RAISE);
  };
  EXPECT_EQ(sample(SIZE_MAX), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("requests has a count of 18446744073709551615"));
  request.prompt_ids = labels;
  request.prompt_ids_count = SIZE_MAX;
  EXPECT_EQ(sample(1), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("prompt_ids has a count of 18446744073709551615"));
}

TEST_F(CApi, ASamplerTakesASettingForEachRowAndCountsItsSteps) {
  const float penalties[] = {5, 0};
  const int64_t drawn[] = {2, 0};
  const lk_const_view per_row{penalties, LK_FLOAT32, 1, shape};
  const lk_const_view output_ids{drawn, LK_INT64, 1, shape};
  auto options = initialized(lk_sample_options_init);
  options.temperature.value = 0;
  options.presence_penalty.tensor = &per_row;
  options.output_ids = &output_ids;
  lk_sampler* sampler = nullptr;
  ASSERT_EQ(lk_sampler_create(&sampler, &options), LK_OK);
  const lk_view tokens{labels, LK_INT64, 1, shape};
  auto outputs = initialized(lk_sample_outputs_init);
  outputs.tokens = &tokens;
  EXPECT_EQ(lk_sampler_sample_with_logprobs(sampler, context, &input, &outputs), LK_OK);
  EXPECT_THAT(labels, ElementsAre(1, 0));
  uint64_t step = 0;
  EXPECT_EQ(lk_sampler_step(sampler, &step), LK_OK);
  EXPECT_EQ(step, 1);
  lk_sampler_destroy(sampler);
}

TEST_F(CApi, BackwardTakesTheStatsOfForward) {
  float stats[LK_CROSS_ENTROPY_STATS * 2];
  float grad[6];
  const int64_t stats_shape[] = {LK_CROSS_ENTROPY_STATS, 2};
  const lk_view saving{stats, LK_FLOAT32, 2, stats_shape};
  const lk_const_view saved{stats, LK_FLOAT32, 2, stats_shape};
  const lk_view grad_view{grad, LK_FLOAT32, 2, shape};
  const lk_number twice{2.0};
  ASSERT_EQ(lk_cross_entropy_forward(context, &input, &target, &output, &saving, nullptr), LK_OK);
  ASSERT_EQ(lk_cross_entropy_backward(context, &input, &target, &saved, &twice, &grad_view, nullptr,
                                      nullptr),
            LK_OK);
  EXPECT_TRUE(all_close({grad, grad + 6}, {0.180061, 0.489457, -0.669518, 0, 0, 0}));
}

TEST_F(CApi, DeferredChecksFailLater) {
  labels[0] = 3;
  ASSERT_EQ(lk_context_set_deferred_checks(context, true), LK_OK);
  EXPECT_EQ(compute(), LK_OK);
  EXPECT_EQ(lk_context_check(context), LK_INDEX_ERROR);
  EXPECT_EQ(lk_context_check(context), LK_OK);
}

TEST_F(CApi, TheCallersThreadsAreUsed) {
  int tasks = 0;
  auto options = initialized(lk_context_options_init);
  options.num_threads = 2;
  options.user_data = &tasks;
  options.parallel_for = [](void* counter, int32_t count, void (*task)(void*, int32_t), void* job) {
    for (int32_t i = 0; i < count; ++i, ++*static_cast<int*>(counter)) task(job, i);
  };
  recreate(options);
  const int64_t size = 1 << 20;
  std::vector<uint8_t> ids(size);
  ids.back() = 1;
  const lk_const_view view{ids.data(), LK_UINT8, 1, &size};
  EXPECT_EQ(lk_check_indices(context, &view, 1, nullptr), LK_INDEX_ERROR);
  EXPECT_GT(tasks, 0);
}

TEST_F(CApi, NoExceptionCrossesTheBoundary) {
  auto options = initialized(lk_context_options_init);
  auto found = initialized(lk_comparison_init);
  options.deallocate = [](void*, void*) {};
  options.allocate = [](void*, size_t) -> void* { return nullptr; };
  recreate(options);
  EXPECT_EQ(lk_compare(context, &input, &input, &found, nullptr), LK_OUT_OF_MEMORY);
  options.allocate = [](void*, size_t) -> void* { throw std::runtime_error("no pool"); };
  recreate(options);
  EXPECT_EQ(lk_compare(context, &input, &input, &found, nullptr), LK_SYSTEM_ERROR);
  EXPECT_EQ(message(), "compare: no pool");

  options.device = {LK_CUDA, 999};
  lk_context* missing = context;
  EXPECT_EQ(lk_context_create(&missing, &options), LK_DEVICE_ERROR);
  EXPECT_EQ(missing, nullptr);
}

TEST_F(CApi, TheCallersProductsAreUsed) {
  // The hidden state is 1 and the weight is a column, so the logits are that column.
  const float one = 1;
  const int64_t sizes[] = {3, 1, 1};
  const lk_const_view weight{logits, LK_FLOAT32, 2, sizes};
  const lk_const_view hidden{&one, LK_FLOAT32, 2, sizes + 1};
  const lk_const_view label{labels, LK_INT64, 1, sizes + 1};
  int32_t result = 0;
  auto linear = initialized(lk_linear_options_init);
  linear.user_data = &result;
  linear.supports = [](void*, lk_dtype operands, lk_dtype) { return operands == LK_FLOAT32; };
  linear.multiply = [](void* returned, const lk_product* product) {
    const auto& [a, b, out, stream, accumulate] = *product;
    for (int64_t i = 0; i < out.shape[0]; ++i) {
      for (int64_t j = 0; j < out.shape[1]; ++j) {
        static_cast<float*>(out.data)[i * out.strides[0] + j] =
            static_cast<const float*>(a.data)[i * a.strides[0]] *
            static_cast<const float*>(b.data)[j * b.strides[1]];
      }
    }
    return *static_cast<int32_t*>(returned);
  };
  const auto fused = [&] {
    return lk_linear_cross_entropy(context, &hidden, &weight, &label, &output, nullptr, &linear,
                                   nullptr);
  };
  ASSERT_EQ(fused(), LK_OK) << message();
  EXPECT_NEAR(loss, kLoss, 1e-6);
  result = 13;
  EXPECT_EQ(fused(), LK_DEVICE_ERROR);
  EXPECT_EQ(message(), "linear_cross_entropy: multiply returned 13.");
}

TEST_F(CApi, AnOutputIsAllocatedOnceItsShapeIsKnown) {
  struct Result {
    std::vector<int64_t> shape;
    float values[6];
  } result{};
  lk_output_allocator allocator{[](void* user_data, int32_t rank, const int64_t* sizes) -> void* {
                                  auto& to = *static_cast<Result*>(user_data);
                                  to.shape.assign(sizes, sizes + rank);
                                  return to.values;
                                },
                                &result};
  lk_view out{&allocator, LK_FLOAT32, LK_TO_ALLOCATE};
  ASSERT_EQ(lk_logsumexp(context, &input, &out, 1), LK_OK) << message();
  EXPECT_THAT(result.shape, ElementsAre(2));
  EXPECT_NEAR(result.values[0], 3 + kLoss, 1e-6);

  const lk_const_view upstream{logits, LK_FLOAT32, 1, shape};
  EXPECT_EQ(lk_topk_backward(context, &target, &upstream, &out, 1), LK_VALUE_ERROR);
  EXPECT_THAT(message(), HasSubstr("grad cannot be allocated"));
  out.dtype = LK_FLOAT16;
  EXPECT_EQ(lk_logsumexp(context, &input, &out, 1), LK_TYPE_ERROR);
  allocator.allocate = [](void*, int32_t, const int64_t*) -> void* { return nullptr; };
  EXPECT_EQ(lk_logsumexp(context, &input, &out, 1), LK_OUT_OF_MEMORY);
  out.data = nullptr;
  EXPECT_EQ(lk_logsumexp(context, &input, &out, 1), LK_VALUE_ERROR);
}

TEST_F(CApi, InfoIsThatOfCpp) {
  const lk_build_info* described = nullptr;
  ASSERT_EQ(lk_info(&described), LK_OK);
  const Info facts = info();
  EXPECT_EQ(described->version, facts.version);
  EXPECT_EQ(described->simd_targets[0], facts.simd_targets[0]);
  EXPECT_EQ(described->simd_targets[facts.simd_targets.size()], nullptr);
}

}  // namespace
}  // namespace logitkit::test
