// Random shapes, strides and dtypes. Each case lists, by plain index arithmetic, the table element
// behind each element of the result; the expected bytes and gradients follow from that list.
#include <algorithm>
#include <cstring>
#include <functional>

#include "core/layout.h"
#include "core/text.h"
#include "logitkit/embedding.h"
#include "logitkit/gather.h"
#include "logitkit/index.h"
#include "logitkit/index_select.h"
#include "logitkit/masked_select.h"
#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

constexpr uint64_t kSeeds = 60;
constexpr DType kTableTypes[] = {DType::kFloat8,  DType::kBFloat16,  DType::kFloat32,
                                 DType::kFloat64, DType::kComplex64, DType::kComplex128};
constexpr DType kPositionTypes[] = {DType::kInt8,   DType::kInt16, DType::kUInt16, DType::kInt32,
                                    DType::kUInt32, DType::kInt64, DType::kUInt64};

struct Case {
  Dims table;
  Dims result;
  std::vector<int64_t> sources;  // Row-major positions in the table.
  std::function<void(const ConstView& table, const View& out)> forward;
  std::function<void(const ConstView& upstream, const View& grad)> backward;
};

int64_t product(const Dims& shape, int first, int end) {
  int64_t size = 1;
  for (int axis = first; axis < end; ++axis) size *= shape[axis];
  return size;
}

// Where the element at row-major `position` of `shape` lies under `strides`.
int64_t offset_at(int64_t position, const Dims& shape, const Dims& strides) {
  int64_t offset = 0;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    offset += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return offset;
}

Dims random_shape(Random& random, int64_t rank) {
  Dims shape;
  while (shape.size() < rank) {
    const bool small = element_count(shape) > 20;
    shape.push_back(random.chance(0.03) ? 0
                    : small             ? 1 + random.below(3)
                                        : random.pick({1, 2, 5, 16, 33, 72}));
  }
  return shape;
}

// The table's axes [first, end) are replaced by `ids_shape`.
Case slices(const Dims& table, int first, int end, const Dims& ids_shape,
            const std::vector<int64_t>& places) {
  Case made{table};
  for (int axis = 0; axis < first; ++axis) made.result.push_back(table[axis]);
  for (const int64_t size : ids_shape) made.result.push_back(size);
  for (int axis = end; axis < table.size(); ++axis) made.result.push_back(table[axis]);
  const int64_t size = product(table, first, end);
  const int64_t inner = product(table, end, table.size());
  for (int64_t outer = 0; outer < product(table, 0, first); ++outer) {
    for (const int64_t place : places) {
      for (int64_t i = 0; i < inner; ++i)
        made.sources.push_back((outer * size + place) * inner + i);
    }
  }
  return made;
}

std::vector<int64_t> random_mask(Random& random, int64_t count, DType dtype) {
  const double share = random.pick({0.0, 0.02, 0.5, 0.5, 0.99, 1.0});
  std::vector<int64_t> mask(count);
  for (int64_t& byte : mask) {
    byte = !random.chance(share) ? 0 : dtype == DType::kBool ? 1 : random.pick({1, 2, 128, 255});
  }
  return mask;
}

class IdsProperty : public BackendTest {
 protected:
  void check_forward(Random& random, const Case& tried, DType dtype, bool dense = false) {
    const auto placement = [&](const Dims& shape) {
      return dense ? Placement{} : random.placement(shape);
    };
    const size_t size = dtype_size(dtype);
    std::vector<uint8_t> bytes(element_count(tried.table) * size);
    for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random.bits());
    Tensor table = empty(tried.table, dtype, placement(tried.table));
    table.set_bytes(bytes);
    Tensor out = empty(tried.result, dtype, placement(tried.result));
    tried.forward(table, out);
    std::vector<uint8_t> expected(tried.sources.size() * size);
    uint8_t* to = expected.data();
    for (const int64_t source : tried.sources) {
      std::memcpy(std::exchange(to, to + size), bytes.data() + source * size, size);
    }
    EXPECT_TRUE(out.bytes() == expected) << text(dtype);
  }

  // Small whole numbers add exactly in any order, so the gradient is rounded only once.
  void check_backward(Random& random, const Case& tried, DType dtype, bool dense = false) {
    const auto placement = [&](const Dims& shape) {
      return dense ? Placement{} : random.placement(shape);
    };
    std::vector<double> upstream;
    std::vector<double> expected(element_count(tried.table));
    for (const int64_t source : tried.sources) {
      upstream.push_back(static_cast<double>(random.below(201) - 100));
      expected[source] += upstream.back();
    }
    for (double& sum : expected) sum = rounded(sum, dtype);
    Tensor grad = empty(tried.table, dtype, placement(tried.table));
    tried.backward(floats(upstream, tried.result, dtype, placement(tried.result)), grad);
    EXPECT_TRUE(grad.values() == expected) << text(dtype);
    EXPECT_NO_THROW(context().check());
  }

  void check(Random& random, const Case& tried) {
    SCOPED_TRACE(text("table ", tried.table, ", result ", tried.result));
    context().set_num_threads(random.pick({1, 3}));
    const bool dense = random.chance(0.3);
    check_forward(random, tried, usable(random.pick_from(kTableTypes)), dense);
    check_backward(random, tried, random.pick_from(float_types()), dense);
  }

  Case embedding_case(const Dims& table, const std::vector<int64_t>& places, const Tensor& input) {
    Case made = slices(table, 0, 1, input.shape(), places);
    made.forward = [&](auto& weight, auto& out) { embedding(context(), input, weight, out); };
    made.backward = [&](auto& upstream, auto& grad) {
      embedding_backward(context(), input, upstream, grad);
    };
    return made;
  }

  void check_masked_select(Random& random, const Dims& shape, const Dims& table,
                           const Dims& mask_shape) {
    const DType dtype = random.pick({DType::kBool, DType::kUInt8});
    const std::vector<int64_t> bytes = random_mask(random, element_count(mask_shape), dtype);
    const Tensor mask = ids(bytes, mask_shape, dtype,
                            random.chance(0.5) ? Placement{} : random.placement(mask_shape));
    const auto broadcast = [&](const Dims& own) {
      return *broadcast_strides({nullptr, dtype, own, contiguous_strides(own)}, shape);
    };
    const Dims mask_strides = broadcast(mask_shape);
    const Dims table_strides = broadcast(table);
    Case tried{table};
    for (int64_t i = 0, count = element_count(shape); i < count; ++i) {
      if (bytes[offset_at(i, shape, mask_strides)] != 0)
        tried.sources.push_back(offset_at(i, shape, table_strides));
    }
    tried.result = {std::ssize(tried.sources)};
    tried.forward = [&](auto& input, auto& out) {
      EXPECT_EQ(masked_select(context(), input, mask, out), tried.result[0]);
    };
    tried.backward = [&](auto& upstream, auto& grad) {
      masked_select_backward(context(), mask, upstream, grad);
    };
    check(random, tried);
  }
};
LK_ON_EVERY_BACKEND(IdsProperty, lookup);

TEST_P(IdsProperty, Embedding) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Dims table{1 + random.below(100), random.pick({0, 1, 3, 5, 8, 9, 16, 17, 40, 100})};
    const Dims shape = random_shape(random, random.below(3));
    const std::vector<int64_t> places = random.integers(element_count(shape), table[0]);
    const Tensor input = ids(places, shape, random.pick_from(kIdTypes), random.placement(shape));
    check(random, embedding_case(table, places, input));
  }
}

TEST_P(IdsProperty, IndexSelect) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Dims table = random_shape(random, 1 + random.below(4));
    const int axis = static_cast<int>(random.below(table.size()));
    const int dim = random.chance(0.5) ? axis : axis - table.size();
    const Dims shape{table[axis] == 0 ? 0 : random.below(20)};
    const std::vector<int64_t> places = random.integers(shape[0], table[axis]);
    const Tensor chosen =
        ids(places, shape, random.pick_from(kPositionTypes), random.placement(shape));
    Case tried = slices(table, axis, axis + 1, shape, places);
    tried.forward = [&](auto& input, auto& out) {
      index_select(context(), input, dim, chosen, out);
    };
    tried.backward = [&](auto& upstream, auto& grad) {
      index_select_backward(context(), dim, chosen, upstream, grad);
    };
    check(random, tried);
  }
}

TEST_P(IdsProperty, Gather) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    Case tried{random_shape(random, 1 + random.below(4))};
    const int dim = static_cast<int>(random.below(tried.table.size()));
    for (const int64_t size : tried.table)
      tried.result.push_back(size - (size > 1 ? random.below(2) : 0));
    if (tried.table[dim] > 0)
      tried.result[dim] = random.pick({1, 4, element_count(tried.table) < 100 ? 150 : 9});
    const std::vector<int64_t> places =
        random.integers(element_count(tried.result), tried.table[dim]);
    Dims strides = contiguous_strides(tried.table);
    const int64_t step = std::exchange(strides[dim], 0);
    for (int64_t i = 0; i < std::ssize(places); ++i) {
      tried.sources.push_back(offset_at(i, tried.result, strides) + places[i] * step);
    }
    const Tensor chosen =
        ids(places, tried.result, random.pick_from(kIdTypes), random.placement(tried.result));
    tried.forward = [&](auto& input, auto& out) { gather(context(), input, dim, chosen, out); };
    tried.backward = [&](auto& upstream, auto& grad) {
      gather_backward(context(), dim, chosen, upstream, grad);
    };
    check(random, tried);
  }
}

TEST_P(IdsProperty, GatherNamesTheFirstBadIdAndServesTheOthersInEveryLoop) {
  context().set_deferred_checks(true);
  Random random(3);
  for (const Dims& shape : {Dims{300, 2, 1}, {300, 2, 3}, {40, 16, 1}, {3, 600, 1}, {5, 9, 20}}) {
    SCOPED_TRACE(text(shape));
    const int64_t count = element_count(shape);
    std::vector<int64_t> places = random.integers(count, shape[1]);
    const int64_t first_bad = count / 3 + 1;
    places[first_bad] = shape[1];
    places[first_bad + shape[1] * shape[2] - 1] = -1;
    const Tensor table = floats(random.normals(count, 1), shape);
    const std::vector<double> stored = table.values();
    std::vector<double> expected(count, kNaN);
    std::vector<double> expected_grad(count);
    for (int64_t i = 0; i < count; ++i) {
      if (places[i] < 0 || places[i] >= shape[1]) continue;
      const int64_t source =
          offset_at(i, shape, {shape[1] * shape[2], 0, 1}) + places[i] * shape[2];
      expected[i] = stored[source];
      ++expected_grad[source];
    }
    const auto names_the_first = [&] {
      EXPECT_THAT(message_of<IndexError>([&] { context().check(); }),
                  ::testing::HasSubstr(text("] is ", shape[1], ",")));
    };
    const Tensor chosen = ids(places, shape);
    Tensor out = empty(shape);
    gather(context(), table, 1, chosen, out);
    names_the_first();
    EXPECT_TRUE(all_close(out.values(), expected, 0));
    gather_backward(context(), 1, chosen, floats(std::vector<double>(count, 1), shape), out);
    names_the_first();
    EXPECT_EQ(out.values(), expected_grad);
  }
}

TEST_P(IdsProperty, IndexByIds) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Dims table = random_shape(random, 1 + random.below(3));
    const Dims shape = table[0] == 0 ? Dims{0} : random.pick<Dims>({{}, {7}, {3, 4}});
    const std::vector<int64_t> places = random.integers(element_count(shape), table[0]);
    std::vector<int64_t> values = places;
    for (int64_t& id : values) id -= random.chance(0.5) ? table[0] : 0;
    const Tensor key =
        ids(values, shape, random.pick({DType::kInt8, DType::kInt64}), random.placement(shape));
    Case tried = slices(table, 0, 1, shape, places);
    tried.forward = [&](auto& input, auto& out) { index(context(), input, key, out); };
    tried.backward = [&](auto& upstream, auto& grad) {
      index_backward(context(), key, upstream, grad);
    };
    check(random, tried);
  }
}

TEST_P(IdsProperty, IndexByMask) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Dims table = random_shape(random, random.below(5));
    const Dims shape(std::span(table.begin(), random.below(table.size() + 1)));
    const std::vector<int64_t> bytes = random_mask(random, element_count(shape), DType::kBool);
    std::vector<int64_t> places;
    for (int64_t i = 0; i < std::ssize(bytes); ++i) {
      if (bytes[i] != 0) places.push_back(i);
    }
    const Tensor key = ids(bytes, shape, DType::kBool, random.placement(shape));
    Case tried = slices(table, 0, shape.size(), {std::ssize(places)}, places);
    tried.forward = [&](auto& input, auto& out) { index(context(), input, key, out); };
    tried.backward = [&](auto& upstream, auto& grad) {
      index_backward(context(), key, upstream, grad);
    };
    check(random, tried);
  }
}

TEST_P(IdsProperty, MaskedSelect) {
  for (uint64_t seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const Dims shape = random_shape(random, random.below(4));
    Dims table = shape;
    Dims mask = shape;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (random.chance(0.4)) (random.chance(0.5) ? table : mask)[axis] = 1;
    }
    if (!mask.empty() && mask[0] == 1) mask = without_axis(mask, 0);
    check_masked_select(random, shape, table, mask);
  }
}

TEST_P(IdsProperty, MasksOfManyTiles) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    Random random(seed);
    const Dims shape = seed == 0 ? Dims{140001} : Dims{3, 12347};
    check_masked_select(random, shape, shape, shape);
  }
}

TEST_P(IdsProperty, FrequentIdsManyIdsAndLongRows) {
  Random random(1);
  context().set_num_threads(3);
  for (const auto& [rows, width, count] : {std::tuple<int64_t, int64_t, int64_t>{2, 16, 9000},
                                           {2500, 16, 3000},
                                           {70000, 1, 700},
                                           {3, 2100, 7},
                                           {2, 70001, 2}}) {
    const std::vector<int64_t> places = random.integers(count, rows);
    const Tensor input = ids(places, {count}, DType::kInt32);
    const Case tried = embedding_case({rows, width}, places, input);
    check_forward(random, tried, DType::kFloat32, true);
    check_backward(random, tried, DType::kFloat32, true);
  }
}

TEST_P(IdsProperty, ARowsGradientDependsOnNeitherThreadsNorOtherIds) {
  constexpr int64_t kCount = 3000;
  constexpr int64_t kWidth = 32;
  Random random(2);
  std::vector<int64_t> places = random.integers(kCount, 5);
  const Tensor upstream = floats(random.normals(kCount * kWidth, 1), {kCount, kWidth});
  const auto last_row = [&](int threads) {
    context().set_num_threads(threads);
    Tensor grad = empty({5, kWidth});
    embedding_backward(context(), ids(places, {kCount}), upstream, grad);
    const std::vector<double> values = grad.values();
    return std::vector<double>(values.end() - kWidth, values.end());
  };
  const std::vector<double> first = last_row(1);
  EXPECT_EQ(last_row(4), first);
  std::replace(places.begin(), places.end(), 1, 3);
  EXPECT_EQ(last_row(2), first);
}

}  // namespace
}  // namespace logitkit::test
