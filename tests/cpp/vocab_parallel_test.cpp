// The kernels' side of a sharded vocabulary, with the ranks played one after another.
#include "ops/vocab_parallel.h"

#include <cmath>

#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

using Values = std::vector<double>;

class VocabParallel : public BackendTest {
 protected:
  // Every rank must give the loss and the gradient of the whole. `cuts` begins with 0.
  void expect_whole(const Tensor& logits, const Tensor& target, const std::vector<int64_t>& cuts,
                    const CrossEntropyOptions& options) {
    const Dims& shape = logits.shape();
    const Dims loss_shape = options.reduction == Reduction::kNone ? target.shape() : Dims{};
    Tensor whole_loss = empty(loss_shape);
    Tensor whole_grad = empty(shape, logits.dtype());
    cross_entropy_with_grad(context(), logits, target, whole_loss, whole_grad, options);

    const int ranks = static_cast<int>(cuts.size());
    const DType real = real_dtype(logits.dtype());
    const size_t bytes = kSliceStats * shape[0] * dtype_size(real);
    std::vector<char> posted(ranks * bytes);
    Runtime& runtime = runtime_of(context());
    Tensor grad = empty(shape, logits.dtype());
    // In the first round each rank posts its statistics, and in the second it finds the others'.
    for (int turn = 0; turn < 2 * ranks; ++turn) {
      const int rank = turn % ranks;
      const auto slice_of = [&](auto whole) {
        whole.offset += cuts[rank] * whole.strides[1] * dtype_size(whole.dtype);
        whole.shape[1] = (rank + 1 < ranks ? cuts[rank + 1] : shape[1]) - cuts[rank];
        return whole;
      };
      const auto all_gather = [&](const ConstView& own, const View& all) {
        runtime.backend->download(&posted[rank * bytes], memory_of(own), bytes, runtime.stream);
        runtime.backend->upload(memory_of(all), posted.data(), posted.size(), runtime.stream);
      };
      const VocabularyShard shard{{cuts[rank], shape[1]}, ranks, all_gather};
      Tensor loss = empty(loss_shape);
      Tensor stats = empty({kSliceStats, shape[0]}, real);
      const ConstView own = slice_of(logits.input());
      vocab_parallel_call(context(), "forward", shard, {own, target, loss.output(), stats.output()},
                          options);
      if (turn < ranks) continue;
      EXPECT_TRUE(all_close(loss.values(), whole_loss.values()));
      vocab_parallel_call(context(), "backward", shard,
                          {own, target, {}, {}, stats.input(), {slice_of(grad.output())}}, options);
    }
    const Values expected = whole_grad.values();
    Values tolerances;
    for (const double value : expected) tolerances.push_back(ulp(value, logits.dtype()) + 1e-6);
    EXPECT_TRUE(all_within(grad.values(), expected, tolerances));
  }
};

TEST_P(VocabParallel, ASliceMayBeAllMaskedAndARowNaN) {
  const Tensor logits =
      floats({-kInf, -kInf, 1, 2, 0, kNaN, 0, 0, 20, 0, -kInf, -kInf, 0, 1, -kInf, 2}, {4, 4});
  for (const double smoothing : {0.0, 0.1}) {
    expect_whole(logits, ids({3, 2, 0, 2}, {4}), {0, 2},
                 {.reduction = Reduction::kNone, .label_smoothing = smoothing});
  }
}

TEST_P(VocabParallel, SlicesMayLieFurtherApartThanTheLargestNumber) {
  for (const auto& [dtype, top] : {std::pair(DType::kFloat32, 3e38), {DType::kBFloat16, 2e38}}) {
    // The second scale is below 1/4 as a double, and 1/4 as a float.
    for (const double scale : {0.25, 0.25 - 1e-12}) {
      expect_whole(floats({top, top, -top, -top}, {1, 4}, dtype), ids({3}, {1}), {0, 2},
                   {.label_smoothing = 0.5, .logit_scale = scale});
    }
  }
}

TEST_P(VocabParallel, AnAllMaskedSliceOfAnyWidthAddsNothing) {
  for (const int64_t width : {5, 100, 3000}) {
    Values row(2 * width, -kInf);
    for (int64_t c = 0; c < width; ++c) row[c] = std::sin(c);
    expect_whole(floats(row, {1, 2 * width}), ids({3}, {1}), {0, width}, {});
  }
}

TEST_P(VocabParallel, UnevenSlicesGiveTheWhole) {
  Random random(6);
  for (int round = 0; round < 30; ++round) {
    SCOPED_TRACE(round);
    const Dims shape{random.below(5) + 1, random.pick<int64_t>({3, 50, 700, 9001})};
    std::vector<int64_t> labels = random.integers(shape[0], shape[1]);
    if (shape[0] > 1) labels[1] = -100;
    Values weights(shape[1]);
    for (double& weight : weights) weight = 0.5 + random.uniform();
    const Tensor class_weights = floats(weights, {shape[1]});
    CrossEntropyOptions options{.reduction = random.pick({Reduction::kNone, Reduction::kMean}),
                                .label_smoothing = random.pick({0.0, 0.1}),
                                .logit_scale = random.pick({1.0, 0.5}),
                                .z_loss = random.pick({0.0, 1e-3})};
    if (random.chance(0.3)) options.softcap = 4;
    if (random.chance(0.5)) options.weight = class_weights.input();
    expect_whole(floats(random.normals(shape[0] * shape[1], 2), shape,
                        random.pick_from(float_types()), random.placement(shape)),
                 ids(labels, {shape[0]}), {0, 1, 2 + random.below(shape[1] - 2)}, options);
  }
}

LK_ON_EVERY_BACKEND(VocabParallel, merge_slices);

}  // namespace
}  // namespace logitkit::test
