#include <cmath>
#include <numeric>

#include "core/layout.h"
#include "logitkit/embedding.h"
#include "logitkit/gather.h"
#include "logitkit/index.h"
#include "logitkit/index_select.h"
#include "logitkit/masked_select.h"
#include "support/backend.h"

#if LOGITKIT_WITH_CUDA
#include "support/graph.h"
#endif

namespace logitkit::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Ids : public BackendTest {
 protected:
  static Tensor arange(const Dims& shape, const Placement& placement = {}) {
    std::vector<double> values(element_count(shape));
    std::iota(values.begin(), values.end(), 0);
    return floats(values, shape, DType::kFloat32, placement);
  }
  static Tensor ones(const Dims& shape, DType dtype = DType::kFloat32) {
    return floats(std::vector<double>(element_count(shape), 1), shape, dtype);
  }
  static Tensor bools(const std::vector<int64_t>& values, const Dims& shape) {
    return ids(values, shape, DType::kBool);
  }

  std::vector<double> indexed(const Tensor& input, const Tensor& key, const Dims& shape) {
    EXPECT_EQ(index_shape(context(), input, key), shape);
    Tensor out = empty(shape);
    index(context(), input, key, out);
    return out.values();
  }

  std::vector<double> selected(const Tensor& input, const Tensor& mask) {
    Tensor out = empty({masked_select_size(context(), input, mask)});
    EXPECT_EQ(masked_select(context(), input, mask, out), out.size());
    return out.values();
  }

  // The message of a backward call, which on a GPU comes from Context::check.
  template <class ErrorType, class Action>
  std::string late_message(const Action& action) {
    if (!on_gpu()) return message_of<ErrorType>(action);
    action();
    return message_of<ErrorType>([&] { context().check(); });
  }
};
LK_ON_EVERY_BACKEND(Ids, lookup);

TEST_P(Ids, EmbeddingTakesEveryIntegerType) {
  for (const DType dtype : kIdTypes) {
    Tensor out = empty({1, 3, 2});
    embedding(context(), ids({1, 2, 3}, {1, 3}, dtype), arange({4, 2}), out);
    EXPECT_THAT(out.values(), ElementsAre(2, 3, 4, 5, 6, 7));
  }
}

TEST_P(Ids, AnIdPastTheTableIsNamedWithTheUsualCauses) {
  Tensor out = empty({2, 2});
  const auto error = error_of<IndexError>([&] {
    embedding(context(), ids({1, 5}, {2}), arange({4, 2}), out);
  });
  EXPECT_STREQ(error.what(),
               "embedding: input[1] is 5, outside the 4 rows [0, 4) of weight. The usual causes "
               "are tokens added without resizing the table, or a sequence longer than the "
               "position table.");
  EXPECT_EQ(error.facts().argument, "input");
  EXPECT_THAT(error.facts().position, ElementsAre(1));
  EXPECT_EQ(error.facts().value, ErrorValue(int64_t{5}));
  EXPECT_EQ(error.facts().bound, 4);
  embedding(context(), ids({1, 3}, {2}), arange({4, 2}), out);
  EXPECT_THAT(out.values(), ElementsAre(2, 3, 6, 7));
}

TEST_P(Ids, GatherNeverReadsTheNextRowOrClamps) {
  const auto message = [&](const std::vector<int64_t>& values) {
    return message_of<IndexError>([&] {
      gather(context(), arange({2, 3}), 1, ids(values, {2, 1}), empty({2, 1}));
    });
  };
  EXPECT_EQ(message({3, 0}),
            "gather: index[0, 0] is 3, outside the range [0, 3) of input's axis 1.");
  EXPECT_EQ(message({0, 3}),
            "gather: index[1, 0] is 3, outside the range [0, 3) of input's axis 1.");
}

TEST_P(Ids, TheFirstBadIdInRowMajorOrderIsNamed) {
  std::vector<int64_t> values(20000, 0);
  std::iota(values.begin() + 10001, values.end(), 7);
  const Tensor transposed = ids(values, {100, 200}, DType::kInt16, {{1, 100}});
  Tensor rows = empty({100, 200, 3});
  Tensor elements = empty({100, 200});
  const Tensor table = arange({7, 3});
  const Tensor wide = arange({7, 200});
  Tensor grad = empty({7, 200});
  const auto named = HasSubstr("[50, 1] is 7,");
  for (const int threads : {1, 5}) {
    context().set_num_threads(threads);
    EXPECT_THAT(message_of<IndexError>([&] { embedding(context(), transposed, table, rows); }),
                named);
    EXPECT_THAT(message_of<IndexError>([&] { index(context(), table, transposed, rows); }), named);
    EXPECT_THAT(message_of<IndexError>([&] { gather(context(), wide, 0, transposed, elements); }),
                named);
    EXPECT_THAT(late_message<IndexError>(
                    [&] { gather_backward(context(), 0, transposed, elements, grad); }),
                named);
  }
}

TEST_P(Ids, AnExpandedBadIdIsNamedAtItsFirstPosition) {
  const Tensor expanded = ids({1, 1, 1, 9, 9, 9}, {2, 3}, DType::kInt32, {{1, 0}});
  EXPECT_THAT(message_of<IndexError>([&] {
                gather(context(), arange({4, 3}), 0, expanded, empty({2, 3}));
              }),
              HasSubstr("index[1, 0] is 9,"));
}

TEST_P(Ids, MinusOneIsRefusedAsMinusOne) {
  const Tensor table = arange({4, 2});
  EXPECT_EQ(message_of<IndexError>([&] {
              embedding(context(), ids({-1}, {1}), table, empty({1, 2}));
            }),
            "embedding: input[0] is -1, outside the 4 rows [0, 4) of weight. Negative ids do not "
            "count from the end here: replace padding with a real id before the lookup.");
  EXPECT_EQ(message_of<IndexError>([&] {
              index_select(context(), table, -1, ids({-1}, {1}), empty({4, 1}));
            }),
            "index_select: index[0] is -1, outside the range [0, 2) of input's axis 1. Negative "
            "ids do not count from the end here.");
  EXPECT_EQ(message_of<IndexError>([&] {
              gather(context(), table, 0, ids({-1}, {1, 1}, DType::kInt8), empty({1, 1}));
            }),
            "gather: index[0, 0] is -1, outside the range [0, 4) of input's axis 0. Negative ids "
            "do not count from the end here.");
}

TEST_P(Ids, TheLargestValueOfATypeIsNoSpecialCase) {
  Tensor out = empty({1, 1});
  embedding(context(), ids({255}, {1}, DType::kUInt8), arange({256, 1}), out);
  EXPECT_EQ(out.item(), 255);
  const Tensor table = arange({4, 1});
  EXPECT_THAT(message_of<IndexError>(
                  [&] { embedding(context(), ids({-1}, {1}, DType::kUInt32), table, out); }),
              AllOf(HasSubstr("is 4294967295,"), HasSubstr("-1 cast to unsigned")));
  EXPECT_THAT(
      message_of<IndexError>([&] { index(context(), table, ids({-1}, {1}, DType::kUInt64), out); }),
      AllOf(HasSubstr("is 18446744073709551615,"), HasSubstr("-1 cast to unsigned")));
  for (const int64_t id : {INT64_MAX, INT64_MIN}) {
    EXPECT_THAT(message_of<IndexError>([&] { index(context(), table, ids({id}, {1}), out); }),
                HasSubstr("is " + std::to_string(id) + ","));
  }
}

TEST_P(Ids, IndexCountsNegativeIdsFromTheEnd) {
  const Tensor table = arange({4, 2});
  EXPECT_THAT(indexed(table, ids({-1}, {}), {2}), ElementsAre(6, 7));
  EXPECT_THAT(indexed(table, ids({-1}, {1}), {1, 2}), ElementsAre(6, 7));
  EXPECT_THAT(indexed(table, ids({-4}, {1}), {1, 2}), ElementsAre(0, 1));
  EXPECT_EQ(message_of<IndexError>([&] {
              indexed(table, ids({-5}, {1}), {1, 2});
            }),
            "index: key[0] is -5, outside the range [-4, 4) of input's axis 0.");
}

TEST_P(Ids, FloatAndBoolIdsAreNamedAndNotTheTable) {
  const Tensor table = ids({1, 2}, {2, 1}, DType::kInt16);
  Tensor out = empty({1, 1}, DType::kInt16);
  for (const DType dtype : {DType::kFloat32, DType::kBool}) {
    const std::string is =
        std::string(" is ") + dtype_name(dtype) + ", but ids must have an integer type.";
    const Tensor wrong = ids({0}, {1}, dtype);
    EXPECT_EQ(message_of<TypeError>([&] { embedding(context(), wrong, table, out); }),
              "embedding: input" + is);
    EXPECT_EQ(message_of<TypeError>([&] { index_select(context(), table, 0, wrong, out); }),
              "index_select: index" + is);
    EXPECT_EQ(message_of<TypeError>([&] { gather(context(), table, 0, wrong, out); }),
              "gather: index" + is);
  }
  EXPECT_EQ(message_of<TypeError>([&] { index(context(), table, floats({0}, {1}), out); }),
            "index: key is float32, but must have an integer type, or be a bool mask.");
  EXPECT_EQ(
      message_of<TypeError>([&] { masked_select(context(), table, ids({0}, {1}), out); }),
      "masked_select: mask is int64, but must be bool or uint8. To select by ids, call index.");
}

TEST_P(Ids, MasksSelect) {
  const Tensor r = floats({10, 20, 30}, {3});
  EXPECT_THAT(indexed(r, bools({1, 0, 1}, {3}), {2}), ElementsAre(10, 30));
  EXPECT_THAT(selected(r, bools({1, 0, 1}, {3})), ElementsAre(10, 30));
  EXPECT_THAT(selected(r, ids({1, 0, 1}, {3}, DType::kUInt8)), ElementsAre(10, 30));
  EXPECT_THAT(indexed(arange({3, 2}), bools({1, 0, 1}, {3}), {2, 2}), ElementsAre(0, 1, 4, 5));
  EXPECT_THAT(indexed(r, bools({1}, {}), {1, 3}), ElementsAre(10, 20, 30));
  EXPECT_THAT(indexed(r, bools({0}, {}), {0, 3}), ElementsAre());
}

TEST_P(Ids, Uint8CouldBeAMaskOrPositions) {
  const Tensor r = floats({10, 20, 30}, {3});
  const Tensor unclear = ids({1, 0, 1}, {3}, DType::kUInt8);
  const std::string rest =
      " is uint8, which could be a mask or positions. For a mask, convert it to bool and call "
      "index, or call masked_select. For positions, convert it to int32 or int64.";
  EXPECT_EQ(message_of<TypeError>([&] { index(context(), r, unclear, empty({3})); }),
            "index: key" + rest);
  EXPECT_EQ(message_of<TypeError>([&] { index_select(context(), r, 0, unclear, empty({3})); }),
            "index_select: index" + rest);
}

TEST_P(Ids, MaskedSelectFollowsLogicalOrderAndBroadcasts) {
  const Tensor transposed = floats({0, 3, 1, 4, 2, 5}, {3, 2}, DType::kFloat32, {{1, 3}});
  EXPECT_THAT(selected(transposed, bools({1, 1, 1, 1, 1, 1}, {3, 2})),
              ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(selected(transposed, bools({1}, {})), ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_THAT(selected(transposed, bools({0, 1}, {2})), ElementsAre(3, 4, 5));
  EXPECT_THAT(selected(arange({2}), bools({1, 0, 1}, {3, 1})), ElementsAre(0, 1, 0, 1));
}

TEST_P(Ids, MaskedSelectFillsTheStartOfALongerOutputAndRefusesAShorter) {
  const Tensor mask = bools({1, 0, 1}, {3});
  Tensor out = floats({9, 9, 9}, {3});
  EXPECT_EQ(masked_select(context(), arange({3}), mask, out), 2);
  EXPECT_THAT(out.values(), ElementsAre(0, 2, 9));
  const auto error =
      error_of<ValueError>([&] { masked_select(context(), arange({3}), mask, empty({1})); });
  EXPECT_STREQ(error.what(),
               "masked_select: out has length 1, but the mask selects 2. masked_select_size gives "
               "the length.");
  EXPECT_EQ(error.facts().bound, 2);
}

TEST_P(Ids, ThePaddingRowIsReadButGetsNoGradient) {
  for (const int64_t padding : {2, -2}) {
    Tensor out = empty({1, 2});
    embedding(context(), ids({2}, {1}), arange({4, 2}), out, {padding});
    EXPECT_THAT(out.values(), ElementsAre(4, 5));
    for (const int64_t count : {1, 5000}) {
      for (const int64_t width : {1, 16}) {
        std::vector<int64_t> values(count, 2);
        values.push_back(3);
        Tensor grad = empty({4, width});
        embedding_backward(context(), ids(values, {count + 1}), ones({count + 1, width}), grad,
                           {padding});
        std::vector<double> expected(3 * width, 0);
        expected.resize(4 * width, 1);
        EXPECT_EQ(grad.values(), expected);
      }
    }
  }
}

TEST_P(Ids, HalfPrecisionGradientsAreSummedInFloat) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    for (const int64_t width : {1, 16}) {
      Tensor grad = empty({1, width}, dtype);
      const Tensor same = ids(std::vector<int64_t>(1000, 0), {1000});
      embedding_backward(context(), same, ones({1000, width}, dtype), grad);
      EXPECT_THAT(grad.values(), Each(1000));
    }
    Tensor grad = empty({2}, dtype);
    gather_backward(context(), 0, ids(std::vector<int64_t>(4096, 1), {4096}), ones({4096}, dtype),
                    grad);
    EXPECT_THAT(grad.values(), ElementsAre(0, 4096));
  }
}

TEST_P(Ids, TheSumOfAVeryFrequentIdDoesNotDrift) {
  constexpr int64_t kCount = 20000;
  for (const int64_t width : {1, 7, 8}) {
    Tensor grad = empty({2, width});
    embedding_backward(context(), ids(std::vector<int64_t>(kCount, 1), {kCount}),
                       floats(std::vector<double>(kCount * width, 0.1), {kCount, width}), grad);
    EXPECT_TRUE(all_close({grad.values().front(), grad.values().back()}, {0, 0.1 * kCount}));
  }
}

TEST_P(Ids, DeferredChecksMarkTheBadPlacesAndThrowLater) {
  context().set_deferred_checks(true);
  for (const int64_t width : {1, 3, 40}) {
    Tensor out = empty({2, width});
    out.set(std::vector<double>(2 * width, 0));
    embedding(context(), ids({4, 0}, {2}), ones({4, width}), out);
    std::vector<double> expected(width, kNaN);
    expected.resize(2 * width, 1);
    EXPECT_TRUE(all_close(out.values(), expected));
    EXPECT_THAT(message_of<IndexError>([&] { context().check(); }), HasSubstr("input[0] is 4,"));
  }
  Tensor out = ids({0, 0}, {2}, DType::kInt32);
  gather(context(), ids({5, 6}, {2}, DType::kInt32), 0, ids({1, 2}, {2}), out);
  EXPECT_THAT(out.integers(), ElementsAre(6, -1));
  EXPECT_THROW(context().check(), IndexError);
  EXPECT_NO_THROW(context().check());
}

TEST_P(Ids, BackwardGuardsItsIds) {
  context().set_deferred_checks(true);
  for (const int64_t width : {1, 16}) {
    Tensor grad = empty({2, width});
    embedding_backward(context(), ids({0, 2, 1, -1}, {4}), ones({4, width}), grad);
    EXPECT_THAT(grad.values(), Each(1));
    EXPECT_THAT(message_of<IndexError>([&] { context().check(); }),
                HasSubstr("embedding_backward: input[1] is 2,"));
  }
}

TEST_P(Ids, AnUpstreamOfTheWrongLengthIsRefused) {
  const Tensor mask = bools({1, 0, 1}, {3});
  for (const int64_t length : {0, 1, 3}) {
    const std::string rest =
        "_backward: upstream has length " + std::to_string(length) + ", but the mask selects 2.";
    for (const int64_t size : {3, 1}) {
      EXPECT_EQ(late_message<ValueError>([&] {
                  masked_select_backward(context(), mask, ones({length}), empty({size}));
                }),
                "masked_select" + rest);
    }
    EXPECT_EQ(late_message<ValueError>([&] {
                index_backward(context(), mask, ones({length, 2}), empty({3, 2}));
              }),
              "index" + rest);
  }
}

TEST_P(Ids, IdsAreCheckedEvenWhenNothingMoves) {
  const Tensor bad = ids({0, 4}, {2});
  const auto named = HasSubstr("[1] is 4,");
  EXPECT_THAT(message_of<IndexError>([&] {
                embedding(context(), bad, empty({4, 0}), empty({2, 0}));
              }),
              named);
  EXPECT_THAT(message_of<IndexError>([&] {
                index_select(context(), empty({0, 4}), 1, bad, empty({0, 2}));
              }),
              named);
  EXPECT_THAT(late_message<IndexError>([&] {
                embedding_backward(context(), bad, empty({2, 0}), empty({4, 0}));
              }),
              named);
  EXPECT_THAT(message_of<IndexError>([&] {
                embedding(context(), bad, empty({0, 3}), empty({2, 3}));
              }),
              HasSubstr("input[0] is 0, outside the 0 rows"));
}

TEST_P(Ids, NoIdsGiveAZeroGradient) {
  Tensor grad = empty({2, 3});
  gather(context(), arange({2, 3}), 1, ids({}, {0}), empty({0}));
  gather_backward(context(), 1, ids({}, {5, 0, 1}), empty({5, 0, 1}), grad);
  EXPECT_THAT(grad.values(), Each(0));
}

TEST_P(Ids, AScalarCountsAsOneAxis) {
  Tensor out = empty({});
  index_select(context(), floats({7}, {}), 0, ids({0}, {1}), out);
  EXPECT_EQ(out.item(), 7);
  gather(context(), floats({8}, {}), -1, ids({0}, {}), out);
  EXPECT_EQ(out.item(), 8);
  gather_backward(context(), 0, ids({0, 0}, {2}), ones({2}), out);
  EXPECT_EQ(out.item(), 2);
  Tensor column = empty({2, 1});
  index_select(context(), arange({2, 3}), 1, ids({2}, {}), column);
  EXPECT_THAT(column.values(), ElementsAre(2, 5));
}

TEST_P(Ids, WrongShapesAndOptionsAreNamed) {
  const Tensor table = arange({4, 2});
  const Tensor one = ids({0}, {1});
  Tensor out = empty({1, 2});
  const auto refuses = [](const char* part, const auto& action) {
    EXPECT_THAT(message_of<ValueError>(action), HasSubstr(part));
  };
  refuses("weight has shape (4,), but must have two axes",
          [&] { embedding(context(), one, arange({4}), out); });
  refuses("padding_idx is 4,", [&] { embedding(context(), one, table, out, {4}); });
  refuses("padding_idx is -5,", [&] { embedding(context(), one, table, out, {-5}); });
  refuses("must have shape (1, 2)", [&] { embedding(context(), one, table, empty({2})); });
  refuses("would have 9 axes", [&] {
    embedding(context(), ids({0}, {1, 1, 1, 1, 1, 1, 1, 1}), table, out);
  });
  refuses("dim is 2,", [&] { index_select(context(), table, 2, one, out); });
  refuses("at most one axis", [&] { index_select(context(), table, 0, ids({0}, {1, 1}), out); });
  refuses("the same number of axes", [&] { gather(context(), table, 0, one, out); });
  refuses("only along dim 0, not axis 1", [&] {
    gather(context(), table, 0, ids({0, 0, 0}, {1, 3}), out);
  });
  refuses("no axis to index", [&] { index(context(), floats({1}, {}), one, out); });
  refuses("must match the leading axes", [&] { index(context(), table, bools({1, 0}, {2}), out); });
  refuses("does not broadcast", [&] {
    masked_select_size(context(), table, bools({1, 0, 1}, {3}));
  });
  refuses("upstream has shape (2, 2)", [&] {
    embedding_backward(context(), one, ones({2, 2}), empty({4, 2}));
  });
  refuses("out overlaps weight", [&] { embedding(context(), one, out, out); });
  refuses("grad overlaps upstream", [&] { embedding_backward(context(), one, out, out); });
  EXPECT_THAT(message_of<TypeError>([&] {
                embedding(context(), one, table, empty({1, 2}, DType::kInt32));
              }),
              HasSubstr("out is int32, but must be float32"));
  EXPECT_THAT(message_of<TypeError>(
                  [&] { gather_backward(context(), 0, one, one, empty({1}, DType::kInt64)); }),
              HasSubstr("grad is int64"));
}

TEST_P(Ids, TablesMayBeLargerThanThirtyTwoBitsCanCount) {
  if (!has_room_for_gigabytes(device())) GTEST_SKIP() << "it needs 4 GiB";
  constexpr int64_t kSize = (int64_t{1} << 32) + 64;
  const Memory memory(device(), kSize);
  std::vector<uint8_t> last(32);
  std::iota(last.begin(), last.end(), 1);
  memory.write(kSize - 32, last.data(), 32);
  const auto table = [&](const Dims& shape, const Dims& strides, int64_t first = 0) {
    return ConstView{memory.data(), DType::kUInt8, shape, strides, device(), first};
  };
  Tensor row = empty({1, 32}, DType::kUInt8);
  embedding(context(), ids({kSize / 32 - 1}, {1}, DType::kInt32), table({kSize / 32, 32}, {32, 1}),
            row);
  EXPECT_EQ(row.bytes(), last);
  Tensor two = empty({2}, DType::kUInt8);
  gather(context(), table({kSize}, {1}), 0, ids({kSize - 1, kSize - 32}, {2}), two);
  EXPECT_THAT(two.bytes(), ElementsAre(32, 1));
  index(context(), table({kSize}, {1}), ids({-2, -3}, {2}, DType::kInt8), two);
  EXPECT_THAT(two.bytes(), ElementsAre(31, 30));
  masked_select(context(), table({2, 2}, {kSize - 2, 1}), bools({0, 1}, {2, 1}), two);
  EXPECT_THAT(two.bytes(), ElementsAre(31, 32));
}

TEST_P(Ids, GradientRowsMayLieFarApart) {
  if (!has_room_for_gigabytes(device())) GTEST_SKIP() << "it needs 4 GiB";
  constexpr int64_t kFar = (int64_t{1} << 31) + 64;
  const Memory memory(device(), 2 * (kFar + 16));
  for (const int64_t width : {1, 16}) {
    const View grad{memory.data(), DType::kBFloat16, {2, width}, {kFar, 1}, device()};
    embedding_backward(context(), ids({1, 1}, {2}), ones({2, width}, DType::kBFloat16), grad);
    std::vector<uint16_t> bits(width);
    memory.read(2 * kFar, bits.data(), 2 * width);
    EXPECT_THAT(bits, Each(0x4000));  // 2.0
  }
}

#if LOGITKIT_WITH_CUDA
class IdsInGraphs : public Ids {};
INSTANTIATE_TEST_SUITE_P(On, IdsInGraphs, ::testing::Values(Backend{"cuda", DeviceType::kCuda}),
                         ::testing::PrintToStringParamName());

TEST_P(IdsInGraphs, LookupsReplayAndMasksAreRefused) {
  const Tensor table = arange({4, 2});
  const Tensor mask = bools({1, 0}, {2});
  Tensor input = ids({0, 1}, {2});
  Tensor out = empty({2, 2});
  Tensor grad = empty({4, 2});
  const Graph graph(context(), [&] {
    embedding(context(), input, table, out);
    embedding_backward(context(), input, out, grad);
    EXPECT_THAT(message_of<ValueError>([&] { masked_select_size(context(), table, mask); }),
                HasSubstr("cannot be captured in a CUDA graph"));
  });
  input.set_integers({3, 3});
  graph.replay();
  EXPECT_THAT(grad.values(), ElementsAre(0, 0, 0, 0, 0, 0, 12, 14));
  input.set_integers({3, 4});
  graph.replay();
  EXPECT_THAT(message_of<IndexError>([&] { context().check(); }),
              HasSubstr("embedding: input[1] is 4,"));
}
#endif

}  // namespace
}  // namespace logitkit::test
