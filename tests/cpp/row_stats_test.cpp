// Rows built to defeat a careless sum, seen through cross-entropy.
#include <cmath>

#include "support/backend.h"

namespace logitkit::test {
namespace {

class RowStatistics : public BackendTest {
 protected:
  // Scores class 0 of the row, stored densely and as two columns.
  void expect_loss(const std::vector<double>& row, double accuracy) {
    const auto width = std::ssize(row);
    const Tensor dense = floats(row, {width});
    const std::vector<double> stored = dense.values();
    double others = 0;
    for (int64_t c = 1; c < width; ++c) others += std::exp(stored[c] - stored[0]);

    Tensor loss = empty({});
    cross_entropy(context(), dense, ids({0}, {}), loss);
    EXPECT_TRUE(all_close(loss.values(), {std::log1p(others)}, accuracy)) << "width " << width;

    std::vector<double> twice = row;
    twice.insert(twice.end(), row.begin(), row.end());
    cross_entropy(context(), floats(twice, {2, width}, DType::kFloat32, {{1, 2}}), ids({0, 0}, {2}),
                  loss);
    EXPECT_TRUE(all_close(loss.values(), {std::log1p(others)}, accuracy)) << "strided " << width;
  }
};
LK_ON_EVERY_BACKEND(RowStatistics);

TEST_P(RowStatistics, TermsBelowTheSumsLastPlaceAddUp) {
  for (const int64_t width : {150, 1024, 131072}) {
    std::vector<double> row(width, -20.8);
    row[0] = 0;
    row[1] = -4.15;  // Just above 2^-6, beside which each of the rest is under half a last place.
    expect_loss(row, 3e-6);
  }
}

TEST_P(RowStatistics, AMaximumThatKeepsRisingLosesNothing) {
  std::vector<double> row(200000);
  for (size_t c = 0; c < row.size(); ++c) row[c] = 1e-5 * static_cast<double>(c);
  row[0] = 20;
  expect_loss(row, 3e-6);
}

}  // namespace
}  // namespace logitkit::test
