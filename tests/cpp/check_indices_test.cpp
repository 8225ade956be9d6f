#include "support/backend.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;

using CheckIndices = BackendTest;
LK_ON_EVERY_BACKEND(CheckIndices, check_indices);

TEST_P(CheckIndices, IdsOfEveryTypeAreHeldToTheRange) {
  for (const DType dtype : kIdTypes) {
    const Tensor good = ids({0, 4, 2, 1}, {2, 2}, dtype);
    EXPECT_NO_THROW(check_indices(context(), good, 5));
    EXPECT_EQ(message_of<IndexError>([&] { check_indices(context(), good, 4); }),
              "check_indices: ids[0, 1] is 4, outside the range [0, 4). Check that the ids come "
              "from the same vocabulary (ignore_index is not set).");
  }
}

TEST_P(CheckIndices, IgnoreIndexPassesByValueOnly) {
  EXPECT_NO_THROW(check_indices(context(), ids({-100, 1}, {2}), 2, {.ignore_index = -100}));
  EXPECT_THROW(check_indices(context(), ids({-100, 1}, {2}), 2), IndexError);
  const Tensor cast = ids({-100}, {1}, DType::kUInt64);
  const auto error =
      error_of<IndexError>([&] { check_indices(context(), cast, 2, {.ignore_index = -100}); });
  EXPECT_THAT(error.what(), HasSubstr("-100 cast to unsigned"));
  EXPECT_EQ(error.facts().value, ErrorValue(uint64_t{18446744073709551516U}));
}

TEST_P(CheckIndices, TheFirstBadIdInRowMajorOrderIsNamed) {
  std::vector<int64_t> values(100000, 7);
  std::fill_n(values.begin(), 50001, 0);
  const Tensor transposed = ids(values, {100, 1000}, DType::kInt16, {{1, 100}});
  for (const int threads : {1, 2, 7}) {
    context().set_num_threads(threads);
    EXPECT_THAT(message_of<IndexError>([&] { check_indices(context(), transposed, 7); }),
                HasSubstr("ids[50, 1] is 7,"));
  }
}

TEST_P(CheckIndices, NoIdsPassAndWrongArgumentsDoNot) {
  EXPECT_NO_THROW(check_indices(context(), ids({}, {0, 3}), 0));
  EXPECT_THAT(message_of<TypeError>([&] { check_indices(context(), floats({1}, {1}), 2); }),
              HasSubstr("ids is float32"));
  EXPECT_THAT(message_of<ValueError>([&] { check_indices(context(), ids({1}, {1}), -2); }),
              HasSubstr("size is -2"));
}

}  // namespace
}  // namespace logitkit::test
