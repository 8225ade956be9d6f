#include "stress/trial.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "core/text.h"

namespace logitkit::test {
namespace {

constexpr int64_t power_of_two(int exponent) { return int64_t{1} << exponent; }

// Around the limits of 32-bit indices, of the address space and of 64-bit products.
constexpr int64_t kHuge[] = {INT32_MAX,        power_of_two(31), power_of_two(32) + 1,
                             power_of_two(40), power_of_two(53), power_of_two(56),
                             power_of_two(62), INT64_MAX};
// Around the kernels' vectors, panels, blocks and spans.
constexpr int64_t kLong[] = {7, 16, 31, 32, 33, 64, 129, 257, 1024, 4097, 9001};
// Keeps the usual trial quick, also on the CUDA stand-in.
constexpr int64_t kMostElements = 20000;

// A tensor has this many more ways to be wrong than a number.
constexpr int kSpoilersOfATensor = 6;

Sizes dense_strides(const Sizes& shape) {
  const Dims strides = contiguous_strides(Dims(shape));
  return {strides.begin(), strides.end()};
}

bool is_same_view(const Operand& a, const Operand& b) {
  return a.dtype == b.dtype && a.shape == b.shape && a.shift == b.shift;
}

}  // namespace

Trial::Trial(const COperator& op, Device device, TrialKind kind, uint64_t seed)
    : op_(op),
      kind_(kind),
      seed_(seed),
      random_(seed),
      device_{static_cast<lk_device_type>(device.type), device.index} {
  op.recipe(*this);
  if (kind == TrialKind::kSpoiled) times_spoiled_ = random_.pick({1, 1, 1, 2, 3});
  for (int i = 0; i < times_spoiled_; ++i) spoilers_[random_.below(std::ssize(spoilers_))]();
  lay_out();
}

int64_t Trial::extreme_or(int64_t size) {
  if (kind_ != TrialKind::kExtremeSizes || random_.chance(0.5)) return size;
  return random_.chance(0.6) ? 0 : random_.pick_from(kHuge);
}

int64_t Trial::small_size() { return extreme_or(1 + random_.below(4)); }

Sizes Trial::shape(int lowest_rank, int highest_rank) {
  if (is_large()) return random_.pick<Sizes>({{270, 257}, {2, 35000}, {2300, 31}});
  const int usual = std::min(highest_rank, std::max(lowest_rank, 3));
  const int highest = random_.chance(0.1) ? highest_rank : usual;
  Sizes shape(lowest_rank + random_.below(highest - lowest_rank + 1));
  for (int64_t& size : shape) size = 1 + random_.below(shape.size() > 4 ? 2 : 4);
  if (!shape.empty() && random_.chance(0.5)) {
    const int64_t axis =
        random_.chance(0.7) ? std::ssize(shape) - 1 : random_.below(std::ssize(shape));
    const int64_t size = random_.pick_from(kLong);
    shape[axis] = 1;
    if (count_of(shape) * size <= kMostElements) shape[axis] = size;
  }
  for (int64_t& size : shape) size = extreme_or(size);
  return shape;
}

Operand& Trial::add_operand(lk_dtype dtype, const Sizes& shape) {
  Operand& operand = operands_.emplace_back(Operand{dtype, shape, dense_strides(shape), device_});
  if (count_of(shape) <= kMostElements &&
      std::ranges::all_of(shape, [](int64_t size) { return size <= kMostElements; })) {
    const Placement placement = random_.placement(Dims(shape));
    operand.strides.assign(placement.strides.begin(), placement.strides.end());
    operand.shift = placement.offset * lk_dtype_size(dtype);
  }
  spoilers_.insert(spoilers_.end(), kSpoilersOfATensor,
                   [this, &operand] { spoil_operand(operand); });
  return operand;
}

void Trial::is_dense() { operands_.back().strides = dense_strides(operands_.back().shape); }

void Trial::is_table() { operands_.back().is_table = true; }

const lk_const_view* Trial::input(lk_dtype dtype, const Sizes& shape, Values values) {
  auto* place = keep(lk_const_view{});
  Operand& operand = add_operand(dtype, shape);
  operand.value = std::move(values);
  operand.publish = [place](const lk_view& view) {
    *place = {view.data, view.dtype, view.rank, view.shape, view.strides, view.device};
  };
  return place;
}

const lk_view* Trial::output(lk_dtype dtype, const Sizes& shape) {
  auto* place = keep(lk_view{});
  output_in(*place, dtype, shape);
  return place;
}

void Trial::output_in(lk_view& place, lk_dtype dtype, const Sizes& shape) {
  add_operand(dtype, shape).publish = [&place](const lk_view& view) { place = view; };
}

void Trial::may_spoil(double& field) {
  using Limits = std::numeric_limits<double>;
  may_become(field,
             {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), Limits::max(),
              Limits::denorm_min(), 0, -0.0, -1, 1, 1e-45, 1e-30, 1e-18, 1e18, 3e38, -3e38, 1e39});
}

void Trial::may_spoil(float& field) {
  using Limits = std::numeric_limits<float>;
  may_become(field, {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity(), Limits::max()});
}

void Trial::may_spoil(int32_t& field) {
  may_become(field, {INT32_MIN, INT32_MIN + 1, -9, -2, -1, 0, 1, 2, 3, 8, 16, 256, 257, INT32_MAX});
}

void Trial::may_spoil(int64_t& field) {
  may_become(field,
             {INT64_MIN, -100, -2, -1, 0, 1, 2, 100, INT32_MAX, power_of_two(32), INT64_MAX});
}

void Trial::may_spoil(uint64_t& field) { may_become<uint64_t>(field, {0, UINT32_MAX, UINT64_MAX}); }

void Trial::calls(std::function<lk_status(lk_context*)> call) {
  call_ = std::move(call);
  spoilers_.emplace_back([this] { call_ = [call = call_](lk_context*) { return call(nullptr); }; });
}

void Trial::spoil_operand(Operand& operand) {
  switch (random_.below(12)) {
    case 0:
      operand.dtype = static_cast<lk_dtype>(random_.below(LK_FLOAT8 + 1));
      operand.shift = 0;
      return;
    case 1:
      if (random_.chance(0.3))
        operand.dtype = random_.pick({-1, 16, 256 + LK_FLOAT32, INT32_MIN});
      else if (random_.chance(0.4))
        operand.false_rank = random_.pick({-1, 9, INT32_MAX, INT32_MIN});
      else
        (random_.chance(0.5) ? operand.null_data : operand.null_shape) = true;
      return;
    case 2:
      depends_on_device_ = true;
      if (random_.chance(0.6))
        operand.shift += random_.pick({1, 2, 4, 8});
      else
        operand.device = random_.pick<lk_device>(
            {{LK_CPU, 0}, {LK_CPU, 1}, {LK_CUDA, 0}, {LK_CUDA, -1}, {256, 0}});
      return;
    case 3:
    case 4:
      return spoil_shape(operand);
    case 5:
    case 6:
    case 7:
      return spoil_strides(operand);
    case 8:
      return move_into_another(operand);
    default:
      if (!operand.value) return move_into_another(operand);
      operand.extreme_share = random_.pick({0.02, 0.3, 1.0});
      operand.random_bits = random_.chance(0.3);
  }
}

void Trial::spoil_shape(Operand& operand) {
  Sizes& shape = operand.shape;
  const int64_t axis = random_.below(std::max<int64_t>(std::ssize(shape), 1));
  if (shape.empty() || (shape.size() < LK_MAX_RANK && random_.chance(0.2))) {
    shape.insert(shape.begin() + axis, random_.below(3));
  } else if (random_.chance(0.2)) {
    shape.erase(shape.begin() + axis);
  } else {
    const int64_t size = std::clamp<int64_t>(shape[axis], 0, kMostElements);
    shape[axis] =
        random_.pick<int64_t>({0, 1, size - 1, size + 1, -1, INT64_MIN, random_.pick_from(kHuge)});
  }
  operand.strides = dense_strides(shape);
}

void Trial::spoil_strides(Operand& operand) {
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    if (random_.chance(0.4)) continue;
    // The stride of an axis of size 1 reaches no memory, however large it is.
    const bool huge = random_.chance(operand.shape[axis] == 1 ? 0.8 : 0.15);
    const int64_t far = random_.pick_from(kHuge);
    operand.strides[axis] = huge ? random_.pick<int64_t>({far, far, -far, -far - 1})
                                 : random_.pick({0, 0, 1, -1, 2, -3, 7});
  }
}

void Trial::move_into_another(Operand& operand) {
  const Operand& host = operands_[random_.below(std::ssize(operands_))];
  const auto is_guest = [&](const Operand& other) { return other.host == &operand; };
  if (&host == &operand || host.host != nullptr || std::ranges::any_of(operands_, is_guest)) return;
  operand.host = &host;
  if (host.shape != operand.shape || random_.chance(0.3)) return;
  operand.strides = host.strides;
  operand.shift = host.shift;
}

void Trial::lay_out() {
  const auto is_on_host = [&](const Operand& operand) {
    return device_.type == LK_CPU || (operand.device.type == LK_CPU && operand.device.index == 0);
  };
  for (Operand& operand : operands_) {
    if (operand.host != nullptr && is_on_host(operand) != is_on_host(*operand.host)) {
      operand.host = nullptr;
    }
  }
  for (const Operand& host : operands_) {
    if (host.host != nullptr) continue;
    std::vector<const Operand*> members;
    Bytes contents;
    for (const Operand& operand : operands_) {
      if (&operand != &host && operand.host != &host) continue;
      members.push_back(&operand);
      contents.resize(std::max<int64_t>(std::ssize(contents), operand.extent()), kErased);
      operand.fill(random_, contents);
    }
    const Block& block = blocks_.emplace_back(
        is_on_host(host) ? Device{} : Device{static_cast<DeviceType>(device_.type), device_.index},
        contents);
    for (const Operand* operand : members) {
      operand->publish(operand->view_in(block));
      placed_.push_back({operand, &block, operand->elements(contents)});
    }
  }
}

Bytes Trial::results(bool succeeded) const {
  Bytes results;
  for (const Placed& placed : placed_) {
    const Operand& operand = *placed.operand;
    const Bytes found = operand.elements(placed.block->download());
    if (!operand.value) {
      results.insert(results.end(), found.begin(), found.end());
      continue;
    }
    // A second spoiler may have taken the input out of the call, and its memory is then free.
    const auto may_write_here = [&](const Placed& other) {
      const bool in_place =
          succeeded && operand.may_be_overwritten && is_same_view(operand, *other.operand);
      return other.block == placed.block && !other.operand->value &&
             (in_place || times_spoiled_ > 1);
    };
    if (std::ranges::any_of(placed_, may_write_here)) continue;
    EXPECT_TRUE(found == placed.elements) << operand.describe() << " was overwritten";
  }
  for (const auto number : returned_) results.insert(results.end(), number.begin(), number.end());
  return results;
}

void Trial::erase_outputs() {
  for (const Placed& placed : placed_) {
    if (!placed.operand->value) placed.block->erase();
  }
  for (const auto number : returned_) std::ranges::fill(number, 0);
}

std::string Trial::describe() const {
  std::string words = text(op_.name, " with seed ", seed_);
  for (const Operand& operand : operands_) words += text("\n  ", operand.describe());
  return words;
}

}  // namespace logitkit::test
