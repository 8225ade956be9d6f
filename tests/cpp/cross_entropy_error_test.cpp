// What cross-entropy refuses, and in which words. Every back end must give the very same text.
#include <cmath>

#include "support/backend.h"

namespace logitkit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class CrossEntropyError : public BackendTest {
 protected:
  static Tensor zeros(const Dims& shape, DType dtype = DType::kFloat32) {
    Tensor tensor = empty(shape, dtype);
    tensor.set(std::vector<double>(tensor.size()));
    return tensor;
  }

  // Also checks that the next call works.
  template <class ErrorType>
  ErrorType refusal(const ConstView& logits, const ConstView& target,
                    const CrossEntropyOptions& options = {}) {
    Tensor loss = empty({});
    auto error =
        error_of<ErrorType>([&] { cross_entropy(context(), logits, target, loss, options); });
    cross_entropy(context(), zeros({1, 2}), ids({1}, {1}), loss);
    EXPECT_TRUE(all_close(loss.values(), {0.693147}));
    return error;
  }

  std::string option_refusal(const CrossEntropyOptions& options) {
    return refusal<ValueError>(zeros({1, 2}), ids({0}, {1}), options).what();
  }
};
LK_ON_EVERY_BACKEND(CrossEntropyError, cross_entropy);

TEST_P(CrossEntropyError, ABadLabelIsNamedWithItsPlaceAndRange) {
  const auto error = refusal<IndexError>(zeros({3, 4}), ids({2, -1, 1}, {3}));
  EXPECT_STREQ(error.what(),
               "cross_entropy: target[1] is -1, outside the 4 classes [0, 4). To skip such labels "
               "pass ignore_index=-1 (it is -100).");
  EXPECT_EQ(error.facts().op, "cross_entropy");
  EXPECT_EQ(error.facts().argument, "target");
  EXPECT_THAT(error.facts().position, ElementsAre(1));
  EXPECT_EQ(error.facts().value, ErrorValue(int64_t{-1}));
  EXPECT_EQ(error.facts().bound, 4);
  EXPECT_STREQ(refusal<IndexError>(zeros({4}), ids({4}, {})).what(),
               "cross_entropy: target is 4, outside the 4 classes [0, 4). Check that the labels "
               "come from the same vocabulary (ignore_index is -100).");
}

TEST_P(CrossEntropyError, PaddingCastToUnsignedIsRecognised) {
  const auto message = [&](int64_t id, DType dtype) -> std::string {
    return refusal<IndexError>(zeros({3, 4}), ids({2, id, 1}, {3}, dtype)).what();
  };
  EXPECT_THAT(message(-100, DType::kUInt32),
              AllOf(HasSubstr("target[1] is 4294967196,"), HasSubstr("-100 cast to unsigned")));
  EXPECT_THAT(message(-1, DType::kUInt32),
              AllOf(HasSubstr("is 4294967295,"), HasSubstr("-1 cast to unsigned")));
  EXPECT_THAT(message(-100, DType::kUInt64),
              AllOf(HasSubstr("is 18446744073709551516,"), HasSubstr("-100 cast to unsigned")));
  EXPECT_THAT(message(4294967196, DType::kInt64), HasSubstr("-100 cast to unsigned (uint32)"));
}

TEST_P(CrossEntropyError, TheFirstOfManyBadLabelsIsNamedOnAnyThreads) {
  const Tensor logits = zeros({40, 3, 500});
  std::vector<int64_t> labels(20000, 99);
  std::fill_n(labels.begin(), 3 * 500 + 17, 0);
  const Tensor target = ids(labels, {40, 500}, DType::kInt32, {{1, 40}});
  for (const int threads : {1, 2, 7}) {
    context().set_num_threads(threads);
    EXPECT_THAT(refusal<IndexError>(logits, target).what(), HasSubstr("target[3, 17] is 99,"));
  }
}

TEST_P(CrossEntropyError, AFailedCallInPlaceLeavesTheLogits) {
  for (const Dims& shape : {Dims{600, 3}, Dims{64, 4100}, Dims{2, 5000}}) {
    Tensor logits = zeros(shape);
    const std::vector<uint8_t> before = logits.bytes();
    std::vector<int64_t> labels(shape[0]);
    labels.back() = shape[1];
    const Tensor target = ids(labels, {shape[0]});
    Tensor loss = empty({});
    const auto call = [&] {
      cross_entropy_with_grad(context(), logits, target, loss, logits,
                              {.reduction = Reduction::kSum});
    };
    context().set_deferred_checks(false);
    EXPECT_THROW(call(), IndexError);
    context().set_deferred_checks(true);
    call();
    EXPECT_THROW(context().check(), IndexError);
    EXPECT_TRUE(logits.bytes() == before);
  }
}

TEST_P(CrossEntropyError, ADeferredBadLabelGivesNanInItsPlace) {
  context().set_deferred_checks(true);
  for (const int64_t width : {2, 77, 5003}) {
    const Tensor logits = zeros({2, width});
    const Tensor weight = floats(std::vector<double>(width, 1), {width});
    const Tensor target = ids({int64_t{1} << 40, 1}, {2});
    Tensor loss = empty({2});
    Tensor grad = zeros({2, width});
    cross_entropy_with_grad(context(), logits, target, loss, grad,
                            {.weight = weight.input(), .reduction = Reduction::kNone});
    const auto share = 1 / static_cast<double>(width);
    std::vector<double> expected(width, kNaN);
    expected.resize(2 * width, share);
    expected[width + 1] = share - 1;
    EXPECT_TRUE(all_close(loss.values(), {kNaN, std::log(width)}));
    EXPECT_TRUE(all_close(grad.values(), expected));
    Tensor mean = zeros({});
    cross_entropy(context(), logits, target, mean);
    EXPECT_TRUE(all_close(mean.values(), {kNaN}));
    EXPECT_THAT(message_of<IndexError>([&] { context().check(); }),
                HasSubstr("cross_entropy_with_grad: target[0] is 1099511627776,"));
  }
}

TEST_P(CrossEntropyError, BackwardGuardsItsLabels) {
  const Tensor logits = zeros({2, 3});
  const Tensor target = ids({0, 3}, {2});
  Tensor grad = empty({2, 3});
  const auto backward = [&] {
    cross_entropy_backward(context(), logits, target, {}, 1.0, {grad.output()});
  };
  if (on_gpu()) backward();  // It never waits there.
  EXPECT_THAT(message_of<IndexError>([&] { on_gpu() ? context().check() : backward(); }),
              HasSubstr("cross_entropy_backward: target[1] is 3,"));
}

TEST_P(CrossEntropyError, ABadOptionIsNamedWithItsValue) {
  EXPECT_EQ(option_refusal({.label_smoothing = -0.1}),
            "cross_entropy: label_smoothing is -0.1, but must be in [0, 1].");
  EXPECT_THAT(option_refusal({.label_smoothing = 1.5}), HasSubstr("label_smoothing is 1.5"));
  EXPECT_THAT(option_refusal({.label_smoothing = kNaN}), HasSubstr("label_smoothing is nan"));
  EXPECT_THAT(option_refusal({.softcap = 0}), HasSubstr("softcap is 0"));
  EXPECT_THAT(option_refusal({.softcap = -kInf}), HasSubstr("softcap is -inf"));
  EXPECT_THAT(option_refusal({.logit_scale = -2}), HasSubstr("logit_scale is -2"));
  EXPECT_THAT(option_refusal({.z_loss = kNaN}), HasSubstr("z_loss is nan"));
  EXPECT_THAT(option_refusal({.normalizer = -1.0}), HasSubstr("normalizer is -1"));
  EXPECT_THAT(option_refusal({.dim = 2}), HasSubstr("dim is 2"));
  EXPECT_THAT(option_refusal({.reduction = static_cast<Reduction>(9)}),
              HasSubstr("reduction is 9"));
  for (const Reduction reduction : {Reduction::kSum, Reduction::kNone}) {
    EXPECT_THAT(option_refusal({.reduction = reduction, .normalizer = 2.0}),
                HasSubstr("normalizer replaces the mean's denominator"));
  }
  Tensor loss = empty({});
  EXPECT_THAT(message_of<ValueError>(
                  [&] { cross_entropy_loss(context(), zeros({2}), ids({0}, {}), loss, "avg"); }),
              HasSubstr("cross_entropy_loss: reduction is \"avg\""));
}

TEST_P(CrossEntropyError, AWrongShapeSaysWhatToChange) {
  EXPECT_THAT(refusal<ValueError>(zeros({2, 5, 7}), zeros({2, 5}, DType::kInt64)).what(),
              AllOf(HasSubstr("target has shape (2, 5)"), HasSubstr("pass dim=-1")));
  EXPECT_THAT(refusal<ValueError>(zeros({3, 4}), zeros({3})).what(),
              HasSubstr("target is float32, so it was read as soft labels"));
  const Tensor weight = zeros({3});
  EXPECT_THAT(option_refusal({.weight = weight.input()}),
              HasSubstr("weight has shape (3,), but must have shape (2,)"));
  EXPECT_THAT(option_refusal({.reduction = Reduction::kNone}), HasSubstr("loss has shape ()"));
  EXPECT_THAT(option_refusal({.normalizer = weight.input()}), HasSubstr("must be one number"));
  EXPECT_THAT(refusal<ValueError>(zeros({}), ids({0}, {})).what(), HasSubstr("needs a class axis"));
  EXPECT_THAT(refusal<ValueError>(zeros({1, 0}), ids({0}, {1})).what(), HasSubstr("no classes"));
}

TEST_P(CrossEntropyError, AWrongDtypeNamesItsArgument) {
  EXPECT_THAT(refusal<TypeError>(zeros({1, 2}, DType::kInt32), ids({0}, {1})).what(),
              HasSubstr("input is int32"));
  EXPECT_THAT(refusal<TypeError>(zeros({1, 2}), ids({0}, {1}, DType::kBool)).what(),
              HasSubstr("target is bool"));
}

TEST_P(CrossEntropyError, AnUnsoundViewIsRefused) {
  const Tensor logits = zeros({2, 2});
  const auto message = [&](const auto& spoil) -> std::string {
    ConstView view = logits;
    spoil(view);
    return refusal<ValueError>(view, ids({0, 0}, {2})).what();
  };
  EXPECT_THAT(message([](ConstView& v) { v.data = nullptr; }), HasSubstr("data is null"));
  EXPECT_THAT(message([](ConstView& v) { v.shape[1] = -1; }), HasSubstr("no memory can hold"));
  EXPECT_THAT(message([](ConstView& v) { v.strides[0] = INT64_MIN; }), HasSubstr("no memory"));
  EXPECT_THAT(message([](ConstView& v) { v.strides = {1}; }), HasSubstr("strides (1,)"));
  EXPECT_THAT(message([](ConstView& v) { v.offset += 1; }), HasSubstr("not aligned"));
  EXPECT_THAT(message([](ConstView& v) { v.device = Device::cuda(3); }),
              HasSubstr("input is on cuda:3, but this call runs on "));
}

TEST_P(CrossEntropyError, AnOutputMayOverlapOnlyTheLogitsAndOnlyExactly) {
  Tensor memory = zeros({2, 8});
  const auto part = [&](int64_t offset, const Dims& strides) {
    View view = reshaped(memory.output(), {2, 4}, strides);
    view.offset += offset * 4;
    return view;
  };
  const View logits = part(0, {8, 1});
  Tensor loss = empty({});
  const auto call = [&](const ConstView& target, const View& grad) {
    cross_entropy_with_grad(context(), logits, target, loss, grad);
  };
  const Tensor target = ids({0, 1}, {2});
  const auto message = [&](const ConstView& labels, const View& grad) {
    return message_of<ValueError>([&] { call(labels, grad); });
  };
  EXPECT_THAT(message(target, part(1, {8, 1})), HasSubstr("grad overlaps input"));
  EXPECT_THAT(message(target, part(0, {4, 1})), HasSubstr("grad overlaps input"));
  EXPECT_THAT(message(part(4, {8, 1}), part(4, {8, 1})), HasSubstr("grad overlaps target"));
  EXPECT_THAT(message(target, part(4, {0, 1})), HasSubstr("its elements overlap"));
  call(target, part(4, {8, 1}));  // Interleaved with the logits, but apart from them.
  call(target, logits);
  const std::vector<double> values = memory.values();
  EXPECT_TRUE(all_close({values.begin(), values.begin() + 8},
                        {-0.375, 0.125, 0.125, 0.125, -0.375, 0.125, 0.125, 0.125}));
}

}  // namespace
}  // namespace logitkit::test
