// Random calls against the float64 oracle, and the same bits however the work is shared.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/text.h"
#include "oracle/cross_entropy.h"
#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

constexpr double kSmallestNormal = std::numeric_limits<float>::min();

struct Shape {
  Dims dims;
  int axis;

  int64_t classes() const { return dims[axis]; }
  Dims positions() const { return without_axis(dims, axis); }

  // Reorders a tensor of this shape as (positions, classes).
  std::vector<double> by_position(const std::vector<double>& values) const {
    const int64_t inner = contiguous_strides(dims)[axis];
    const int64_t width = classes();
    std::vector<double> rows(values.size());
    const double* from = values.data();
    for (double *to = rows.data(), *end = to + rows.size(); to < end; to += inner * width) {
      for (int64_t c = 0; c < width; ++c) {
        for (int64_t i = 0; i < inner; ++i) to[i * width + c] = *from++;
      }
    }
    return rows;
  }
};

// Widths lie on both sides of every vector, block and span size.
Shape random_shape(Random& random) {
  const int64_t classes =
      random.chance(0.4)
          ? 1 + random.below(70)
          : random.pick<int64_t>({2, 3, 4, 8, 100, 129, 160, 300, 513, 1024, 1055, 1056, 2500, 4096,
                                  4097, 9001, 32799, 32800, 40001});
  int64_t room = std::max<int64_t>(2, std::min<int64_t>(700, 20000 / classes));
  const auto rank = random.pick<int>({1, 2, 2, 2, 3, 3, 4, 8});
  Shape shape{{}, static_cast<int>(random.below(rank))};
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t size = 1 + random.below(rank > 3 ? std::min<int64_t>(room, 5) : room);
    shape.dims.push_back(axis == shape.axis ? classes : size);
    if (axis != shape.axis) room /= size;
  }
  return shape;
}

std::vector<double> random_logits(Random& random, int64_t count) {
  std::vector<double> logits =
      random.normals(count, random.pick({0.01, 1.0, 3.0, 3.0, 20.0, 300.0}));
  const double shift = random.pick({0.0, 0.0, -700.0, 90.0});
  const double masked = random.pick({0.0, 0.0, 0.0, 0.1, 0.95});
  for (double& logit : logits) logit = masked > 0 && random.chance(masked) ? -kInf : logit + shift;
  if (random.chance(0.1)) std::sort(logits.begin(), logits.end());
  if (random.chance(0.15)) logits[random.below(count)] = random.pick({kNaN, -kNaN, kInf});
  return logits;
}

std::vector<double> random_weights(Random& random, int64_t count) {
  std::vector<double> weights(count);
  for (double& weight : weights) weight = random.chance(0.2) ? 0 : random.uniform();
  return weights;
}

// One call's arguments, on one device.
class Case {
 public:
  Case(Device device, Random& random, const Shape& shape, bool dense)
      : device_(device), random_(random), shape_(shape), dense_(dense) {
    const DType dtype = random.pick_from(float_types());
    const int64_t count = element_count(shape.dims);
    logits_.emplace(make(shape.dims, dtype)).set(random_logits(random, count));
    options_.dim = shape.axis - (random.chance(0.5) ? shape.dims.size() : 0);
    options_.reduction = random.pick({Reduction::kNone, Reduction::kMean, Reduction::kSum});
    if (random.chance(0.3)) options_.label_smoothing = random.pick({0.1, 1.0});
    if (random.chance(0.3)) options_.logit_scale = random.pick({0.0625, 0.3, 1.7});
    if (random.chance(0.2)) options_.softcap = random.pick({1.0, 30.0});
    if (random.chance(0.2)) options_.z_loss = 1e-4;
    if (options_.reduction == Reduction::kMean && random.chance(0.3)) options_.normalizer = 7.0;
    if (random.chance(0.3)) {
      weights_.emplace(make({shape.classes()}, random.pick_from(float_types())));
      weights_->set(random_weights(random, shape.classes()));
      options_.weight = weights_->input();
    }
    if (random.chance(0.25)) {
      target_.emplace(
          make(shape.dims, random.chance(0.6) ? dtype : random.pick_from(float_types())));
      target_->set(random_weights(random, count));
    } else {
      make_class_target();
    }
    upstream_.emplace(make(loss_shape(), random.pick_from(float_types())));
    upstream_->set(random.normals(upstream_->size(), 1));
  }

  struct Results {
    Tensor loss;
    Tensor grad;
    std::optional<Tensor> target_grad;
  };

  enum Way { kFused, kInPlace, kSaved, kRecomputed, kWays };

  Results run(Context& context, int way) {
    const DType dtype = logits_->dtype();
    Results out{make(loss_shape(), dtype), make(shape_.dims, dtype), {}};
    if (way == kInPlace) out.grad.set_bytes(logits_->bytes());
    if (way == kFused || way == kInPlace) {
      cross_entropy_with_grad(context, way == kFused ? logits_->input() : out.grad.input(),
                              *target_, out.loss, out.grad, options_, upstream_->input());
      return out;
    }
    Tensor stats(device_, real_dtype(dtype), {kCrossEntropyStats, positions()});
    CrossEntropyGrads grads{out.grad.output()};
    if (is_soft())
      grads.target = out.target_grad.emplace(make(shape_.dims, target_->dtype())).output();
    cross_entropy_forward(context, *logits_, *target_, out.loss, stats, options_);
    cross_entropy_backward(context, *logits_, *target_,
                           way == kSaved ? std::optional(stats.input()) : std::nullopt,
                           upstream_->input(), grads, options_);
    context.check();
    return out;
  }

  void expect_oracle(const Results& out) const {
    const Expected expected = consult_oracle();
    const DType dtype = logits_->dtype();
    const double accuracy = dtype == DType::kFloat64 ? 1e-11 : options_.softcap ? 1e-4 : 1e-5;
    const auto check = [&](const std::vector<double>& actual, DType stored,
                           std::vector<double> exact, std::vector<double> terms, double ulps,
                           double floor) {
      const double relative = stored == DType::kFloat64 ? accuracy : std::max(accuracy, 1e-7);
      for (size_t i = 0; i < exact.size(); ++i) {
        terms[i] = ulps * ulp(exact[i], stored) + relative * std::abs(terms[i]) + floor;
        if (std::isinf(rounded(exact[i], stored))) exact[i] = rounded(exact[i], stored);
      }
      return all_within(actual, exact, terms);
    };
    EXPECT_TRUE(check(out.loss.values(), dtype, expected.losses, expected.losses, 0.5, 1e-12));
    // What underflows is flushed before the upstream gradient, the weights and the scale apply.
    const double floor = kSmallestNormal * expected.largest_factor;
    EXPECT_TRUE(check(shape_.by_position(out.grad.values()), dtype, expected.grad,
                      expected.grad_terms, 1, floor));
    if (!out.target_grad) return;
    EXPECT_TRUE(check(shape_.by_position(out.target_grad->values()), target_->dtype(),
                      expected.target_grad, expected.target_grad, 1, 1e-12));
  }

  std::string description() const {
    return text(logits_->dtype(), shape_.dims, " strides ", logits_->input().strides, " axis ",
                shape_.axis, " target ", target_->dtype(), " smoothing ", options_.label_smoothing,
                " scale ", options_.logit_scale, " cap ", options_.softcap.value_or(0), " z ",
                options_.z_loss, " reduction ", static_cast<int>(options_.reduction));
  }

 private:
  struct Expected {
    std::vector<double> losses, grad, grad_terms, target_grad;
    double largest_factor = 1;
  };

  Tensor make(const Dims& shape, DType dtype) {
    return {device_, dtype, shape, dense_ ? Placement{} : random_.placement(shape)};
  }
  bool is_soft() const { return is_float(target_->dtype()); }
  int64_t positions() const { return element_count(shape_.positions()); }
  Dims loss_shape() const {
    return options_.reduction == Reduction::kNone ? shape_.positions() : Dims{};
  }

  void make_class_target() {
    DType dtype = random_.pick_from(kIdTypes);
    if (shape_.classes() > (dtype_size(dtype) == 1 ? 127 : 32767)) dtype = DType::kInt32;
    std::vector<int64_t> ids = random_.integers(positions(), shape_.classes());
    if (random_.chance(0.3)) {  // A confident model, whose loss is tiny.
      const std::vector<double> rows = shape_.by_position(logits_->values());
      for (size_t n = 0; n < ids.size(); ++n) {
        const double* row = rows.data() + n * shape_.classes();
        ids[n] = std::max_element(row, row + shape_.classes()) - row;
      }
    }
    if (is_unsigned(dtype) || random_.chance(0.2)) options_.ignore_index = 1;
    const double ignored = random_.pick({0.0, 0.3});
    for (int64_t& id : ids) id = random_.chance(ignored) ? options_.ignore_index : id;
    target_.emplace(make(shape_.positions(), dtype)).set_integers(ids);
  }

  Expected consult_oracle() const {
    const std::vector<double> logits = shape_.by_position(logits_->values());
    const auto ids = is_soft() ? std::vector<int64_t>() : target_->integers();
    const auto soft = is_soft() ? shape_.by_position(target_->values()) : std::vector<double>();
    const auto weights = weights_ ? weights_->values() : std::vector<double>();
    std::vector<double> upstream = upstream_->values();
    upstream.resize(positions(), upstream[0]);
    Expected out{upstream, logits, logits, logits};
    const OracleCrossEntropy call{positions(),
                                  shape_.classes(),
                                  logits.data(),
                                  is_soft() ? nullptr : ids.data(),
                                  soft.data(),
                                  weights_ ? weights.data() : nullptr,
                                  upstream.data(),
                                  options_.ignore_index,
                                  options_.label_smoothing,
                                  options_.logit_scale,
                                  options_.softcap.value_or(0),
                                  options_.z_loss,
                                  out.losses.data(),
                                  out.grad.data(),
                                  out.grad_terms.data(),
                                  out.target_grad.data()};
    double divisor = oracle_cross_entropy(&call);
    if (options_.reduction == Reduction::kMean) {
      if (options_.normalizer) divisor = std::get<double>(*options_.normalizer);
      for (double& factor : upstream) factor = divisor == 0 ? 0 : factor / divisor;
      oracle_cross_entropy(&call);
    }
    if (options_.reduction != Reduction::kNone) {
      const double sum = std::accumulate(out.losses.begin(), out.losses.end(), 0.0);
      out.losses = {options_.reduction == Reduction::kSum ? sum
                    : divisor == 0                        ? kNaN
                                                          : sum / divisor};
    }
    const double most_mass = is_soft() ? static_cast<double>(shape_.classes()) : 2;
    for (const double factor : upstream) {
      out.largest_factor =
          std::max(out.largest_factor, std::abs(factor) * most_mass * options_.logit_scale);
    }
    return out;
  }

  Device device_;
  Random& random_;
  Shape shape_;
  bool dense_;
  CrossEntropyOptions options_;
  std::optional<Tensor> logits_, target_, weights_, upstream_;
};

using CrossEntropyProperty = BackendTest;
LK_ON_EVERY_BACKEND(CrossEntropyProperty, cross_entropy);

TEST_P(CrossEntropyProperty, RandomCallsAgreeWithTheOracle) {
  for (uint64_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    Random random(seed);
    Case call(device(), random, random_shape(random), false);
    SCOPED_TRACE(text("seed ", seed, ": ", call.description()));
    call.expect_oracle(call.run(context(), static_cast<int>(seed % Case::kWays)));
  }
}

// Enough positions for several tiles, blocks and threads, in each kind of kernel.
const Shape kLargeShapes[] = {{{5000, 2}, 1},    {{3000, 21}, 1}, {{700, 100}, 1},
                              {{64, 4100}, 1},   {{2, 70001}, 1}, {{3, 21, 40, 40}, 1},
                              {{1, 1000, 90}, 1}};

TEST_P(CrossEntropyProperty, LargeCallsAgreeWithTheOracleInTheSameBitsOnAnyThreads) {
  uint64_t seed = 1000;
  for (const Shape& shape : kLargeShapes) {
    for (int way = 0; way < Case::kWays; ++way) {
      Random random(++seed);
      Case call(device(), random, shape, true);
      SCOPED_TRACE(text("seed ", seed, ": ", call.description()));
      context().set_num_threads(1);
      const Case::Results first = call.run(context(), way);
      call.expect_oracle(first);
      for (const int threads : {2, 7}) {
        context().set_num_threads(threads);
        const Case::Results again = call.run(context(), way);
        EXPECT_TRUE(again.loss.bytes() == first.loss.bytes()) << threads << " threads";
        EXPECT_TRUE(again.grad.bytes() == first.grad.bytes()) << threads << " threads";
        if (on_gpu()) break;  // There a second run is the test.
      }
    }
  }
}

// On a GPU the fused call holds such a row in the shared memory of one to eight blocks, and the
// separate calls read it twice.
TEST_P(CrossEntropyProperty, LongRowsGiveTheSameLossWithAndWithoutTheGradient) {
  uint64_t seed = 2000;
  for (const int64_t classes : {4095, 4103, 8185, 8191, 8192, 8193, 36865, 131071}) {
    for (int trial = 0; trial < (classes < 10000 ? 12 : 3); ++trial) {
      Random random(++seed);
      // With an odd width, the rows begin at three different alignments. The call in place
      // has dense tensors, because it reads a copy of the logits and bits depend on the layout.
      Case call(device(), random, {{3, classes}, 1}, trial % 3 != 2);
      SCOPED_TRACE(text("seed ", seed, ": ", call.description()));
      const Case::Results fused =
          call.run(context(), trial % 3 == 1 ? Case::kInPlace : Case::kFused);
      call.expect_oracle(fused);
      const Case::Results separate = call.run(context(), Case::kSaved);
      EXPECT_TRUE(all_close(fused.loss.values(), separate.loss.values(), 0));
    }
  }
}

TEST_P(CrossEntropyProperty, ARowsBitsDependNeitherOnItsBatchNorOnItsAddress) {
  constexpr int64_t kRows = 66;
  Random random(7);
  for (const int64_t classes : {3, 101, 4099}) {
    const std::vector<double> values = random.normals(kRows * classes, 3);
    const CrossEntropyOptions options{.reduction = Reduction::kNone};
    Tensor losses = empty({kRows});
    Tensor grads = empty({kRows, classes});
    cross_entropy_with_grad(context(), floats(values, {kRows, classes}),
                            ids(std::vector<int64_t>(kRows, 2), {kRows}), losses, grads, options);
    Tensor loss = empty({1});
    Tensor grad = empty({1, classes});
    cross_entropy_with_grad(context(), floats({values.end() - classes, values.end()}, {1, classes}),
                            ids({2}, {1}), loss, grad, options);
    const std::vector<double> all = grads.values();
    EXPECT_EQ(loss.item(), losses.values().back());
    EXPECT_TRUE(all_close(grad.values(), {all.end() - classes, all.end()}, 0));
  }
}

}  // namespace
}  // namespace logitkit::test
