// The CPU's row reduction with two rows of logits, on an operator of the test's own: the KL
// divergence of a student's softmax q from a teacher's p, and its gradient q - p.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <vector>

#include "backends/cpu/simd/dispatch.h"

#include "backends/cpu/rows/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

enum Input { kStudent, kTeacher };

// The sum is that of exp(t) * (t - s), where t and s are the logits less their maxima.
struct Formulas {
  static constexpr int kInputs = 2;
  static constexpr int kLogitInputs = 2;
  static constexpr int kSums = 1;
  static constexpr bool kReadsOnlyExps = false;
  static constexpr bool kIsLogitsGradient = true;

  template <class At>
  HWY_INLINE void accumulate(const At& at, Vec<float>* sum) const {
    const auto below = [&](int k) LK_INLINE_LAMBDA { return at.max[k] - at.input[k]; };
    *sum = hn::MulAdd(at.exp[kTeacher], below(kStudent) - below(kTeacher), *sum);
  }

  static void rescale(const Rise* rises, double* sum) {
    const Rise& teacher = rises[kTeacher];
    *sum = teacher.decay * (*sum + teacher.sum_exp * (rises[kStudent].drop - teacher.drop));
  }

  template <class At>
  HWY_INLINE Vec<float> operator()(const At& at) const {
    return at.exp[kStudent] - at.exp[kTeacher];
  }
};

class Divergence final : public RowOperator<float> {
 public:
  Layout<1> positions{};
  double* results = nullptr;

  void open(RowTile<float>& tile) const override {
    tile.locate(positions, tile.index, tile_size());
    std::fill_n(tile.active, tile.size, 1.0F);
  }

  void finish(RowTile<float>& tile) const override {
    for (int64_t p = 0; p < tile.size; ++p) {
      const float student = 1 + tile.stats.sum_exp_others[kStudent][p];
      const float teacher = 1 + tile.stats.sum_exp_others[kTeacher][p];
      results[tile.first + p] = tile.stats.sums[0][p] / teacher + std::log(student / teacher);
      tile.exp_scale[kStudent][p] = 1 / student;
      tile.exp_scale[kTeacher][p] = 1 / teacher;
    }
  }
};

void expect_float64(int64_t rows, int64_t width, bool strided) {
  const int64_t row_stride = strided ? 1 : width;
  const int64_t class_stride = strided ? rows : 1;
  std::vector<float> logits[2];
  for (int64_t i = 0; i < rows * width; ++i) {
    logits[kStudent].push_back(static_cast<float>(3 * std::sin(i) + (i % 4999 == 77 ? 12 : 0)));
    logits[kTeacher].push_back(static_cast<float>(2 * std::cos(i) + (i % 7001 == 3000 ? 9 : 0)));
  }
  std::vector<float> grad(rows * width);
  std::vector<double> results(rows);

  Divergence op;
  op.num_positions = rows;
  op.num_classes = width;
  op.classes_are_inner = !strided;
  for (const int k : {kStudent, kTeacher}) {
    op.inputs[k] = {{{logits[k].data(), 0}, DType::kFloat32, class_stride}, 0};
  }
  op.output = {{{grad.data(), 0}, DType::kFloat32, class_stride}, 0};
  op.positions = fold_layout<1>({rows}, {Dims{row_stride}});
  op.results = results.data();
  const Context context;
  reduce_rows(runtime_of(context), op, Formulas(), true, Formulas(), true);

  for (int64_t n = 0; n < rows; ++n) {
    const auto at = [&](int64_t c) { return n * row_stride + c * class_stride; };
    double sums[2] = {};
    for (int64_t c = 0; c < width; ++c) {
      for (const int k : {kStudent, kTeacher}) sums[k] += std::exp(double{logits[k][at(c)]});
    }
    double expected = 0;
    for (int64_t c = 0; c < width; ++c) {
      const double q = std::exp(double{logits[kStudent][at(c)]}) / sums[kStudent];
      const double p = std::exp(double{logits[kTeacher][at(c)]}) / sums[kTeacher];
      expected += p * std::log(p / q);
      ASSERT_NEAR(grad[at(c)], q - p, 1e-5 * (q + p)) << width << " classes, row " << n;
    }
    EXPECT_NEAR(results[n], expected, 2e-5 * expected + 2e-6) << width << " classes, row " << n;
  }
}

}  // namespace
}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

namespace logitkit::test {
namespace {

TEST(RowReduction, TwoRowsOfLogitsEachHaveTheirOwnMaximum) {
  for (const int64_t width : {5, 100, 2500, 40001}) {
    cpu::HWY_NAMESPACE::expect_float64(3, width, false);
  }
  cpu::HWY_NAMESPACE::expect_float64(20, 300, true);
}

}  // namespace
}  // namespace logitkit::test
