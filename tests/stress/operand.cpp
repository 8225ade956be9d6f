#include "stress/operand.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/layout.h"
#include "core/text.h"
#include "rules/number.h"

namespace logitkit::test {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kGuard = 0xA5;
// Of elements, and of their offsets.
constexpr double kLargestBacked = 1 << 20;
// Twice what the library takes for the largest address space.
constexpr double kImpossible = 0x1p57;

using Limits = std::numeric_limits<double>;
constexpr double kExtremeFloats[] = {Limits::quiet_NaN(),
                                     Limits::infinity(),
                                     -Limits::infinity(),
                                     Limits::max(),
                                     Limits::denorm_min(),
                                     3e38,
                                     -3e38,
                                     1e-40,
                                     65504,
                                     -0.0,
                                     -1};
constexpr int64_t kExtremeIntegers[] = {
    -1, -2, -100, 0, 2, 5, 127, 255, INT32_MAX, INT32_MIN, int64_t{1} << 32, INT64_MAX, INT64_MIN};

enum class Backing { kFull, kEmpty, kImpossible, kExpanded, kNull };

Backing backing_of(const Operand& operand) {
  if (lk_dtype_size(operand.dtype) == 0 || operand.false_rank) return Backing::kImpossible;
  double count = 1;
  double reach = 0;
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    const auto size = static_cast<double>(operand.shape[axis]);
    if (size < 0) return Backing::kImpossible;
    count *= size;
    reach += (size - 1) * std::abs(static_cast<double>(operand.strides[axis]));
  }
  if (count == 0) return Backing::kEmpty;
  if (std::max(count, reach) <= kLargestBacked) return Backing::kFull;
  if (operand.is_table && count > kLargestBacked) return Backing::kExpanded;
  return std::max(count, reach) >= kImpossible ? Backing::kImpossible : Backing::kNull;
}

// In bytes, of the elements that lie below (sign -1) or above (sign 1) the first.
int64_t reach_of(const Operand& operand, int sign) {
  int64_t reach = 0;
  if (backing_of(operand) != Backing::kFull) return 0;
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    reach += std::max<int64_t>((operand.shape[axis] - 1) * operand.strides[axis] * sign, 0);
  }
  return reach * lk_dtype_size(operand.dtype);
}

// Calls `visit(index, count, byte offset in the block)` for elements that lie side by side.
template <class Visitor>
void for_each_piece(const Operand& operand, const Visitor& visit) {
  const int64_t first = operand.shift + reach_of(operand, -1);
  if (backing_of(operand) == Backing::kExpanded) visit(0, 1, first);
  if (backing_of(operand) != Backing::kFull) return;
  const int64_t size = lk_dtype_size(operand.dtype);
  const Layout<1> layout = fold_layout<1>(Dims(operand.shape), {Dims(operand.strides)});
  const int64_t stride = layout.inner_stride(0);
  layout.for_each_run(0, layout.count, [&](int64_t at, int64_t length, Offsets<1> offsets) {
    const int64_t count = stride == 1 ? length : 1;
    for (int64_t i = 0; i < length; i += count)
      visit(at + i, count, first + (offsets[0] + i * stride) * size);
  });
}

std::string listed(const Sizes& sizes) {
  std::string list;
  for (const int64_t size : sizes) list += text(list.empty() ? "" : ", ", size);
  return "(" + list + ")";
}

}  // namespace

int64_t count_of(const Sizes& shape) {
  return checked_element_count(Dims(shape)).value_or(INT64_MAX);
}

Block::Block(Device device, const Bytes& contents)
    : size_(std::ssize(contents)), memory_(device, size_ + 2 * kGuardBytes) {
  Bytes image(size_ + 2 * kGuardBytes, kGuard);
  std::copy(contents.begin(), contents.end(), image.begin() + kGuardBytes);
  memory_.write(0, image.data(), image.size());
  fence(true);
}

Block::~Block() { fence(false); }

void* Block::data(lk_device device, int64_t offset) const {
  if (device.type != LK_METAL) return memory_.data() + kGuardBytes + offset;
  return &places_.emplace_back(lk_metal_memory{memory_.data(), kGuardBytes + offset});
}

void Block::erase() const {
  if (size_ > 0) memory_.write(kGuardBytes, Bytes(size_, kErased).data(), size_);
}

void Block::fence(bool fenced) const {
  memory_.fence(0, kGuardBytes, fenced);
  memory_.fence(kGuardBytes + size_, kGuardBytes, fenced);
}

Bytes Block::download() const {
  Bytes image(size_ + 2 * kGuardBytes);
  memory_.read(kGuardBytes, image.data(), 0);  // Waits with the fence up.
  fence(false);
  memory_.read(0, image.data(), image.size());
  fence(true);
  const auto begin = image.begin() + kGuardBytes;
  const auto end = begin + size_;
  EXPECT_EQ(std::count(image.begin(), begin, kGuard) + std::count(end, image.end(), kGuard),
            2 * kGuardBytes)
      << "a guard was overwritten";
  return {begin, end};
}

int64_t Operand::extent() const {
  const Backing backing = backing_of(*this);
  if (backing != Backing::kFull && backing != Backing::kExpanded) return shift;
  return shift + reach_of(*this, -1) + reach_of(*this, 1) + lk_dtype_size(dtype);
}

void Operand::fill(Random& random, Bytes& contents) const {
  if (!value) return;
  const int size = lk_dtype_size(dtype);
  const auto type = static_cast<DType>(dtype);
  const auto write = [&](int64_t index, uint8_t* to) {
    const bool extreme = extreme_share > 0 && random.chance(extreme_share);
    int64_t bits[2] = {};
    if (extreme && random_bits) {
      bits[0] = bits[1] = static_cast<int64_t>(random.bits());
    } else if (is_float(type)) {
      const double number = extreme ? random.pick_from(kExtremeFloats) : value(random, index);
      visit_float(type, [&](auto zero) {
        const auto narrowed = narrow<decltype(zero)>(number);
        std::memcpy(bits, &narrowed, sizeof narrowed);
      });
    } else {
      bits[0] = extreme ? random.pick_from(kExtremeIntegers) : std::llround(value(random, index));
    }
    std::memcpy(to, bits, size);
  };
  for_each_piece(*this, [&](int64_t index, int64_t count, int64_t place) {
    for (int64_t i = 0; i < count; ++i) write(index + i, &contents[place + i * size]);
  });
}

Bytes Operand::elements(const Bytes& contents) const {
  Bytes found;
  const int size = lk_dtype_size(dtype);
  for_each_piece(*this, [&](int64_t /*index*/, int64_t count, int64_t place) {
    found.insert(found.end(), contents.begin() + place, contents.begin() + place + count * size);
  });
  return found;
}

lk_view Operand::view_in(const Block& block) const {
  static constexpr int64_t kZeros[LK_MAX_RANK] = {};
  const Backing backing = backing_of(*this);
  const bool is_dense = Dims(strides) == contiguous_strides(Dims(shape));
  return {null_data || backing == Backing::kNull ? nullptr
                                                 : block.data(device, shift + reach_of(*this, -1)),
          dtype,
          false_rank.value_or(shape.size()),
          null_shape ? nullptr : shape.data(),
          backing == Backing::kExpanded ? kZeros
          : is_dense                    ? nullptr
                                        : strides.data(),
          device};
}

std::string Operand::describe() const {
  return text(value ? "input " : "output ", lk_dtype_name(dtype), " ", listed(shape), " strides ",
              listed(strides), shift != 0 ? text(" shifted by ", shift) : "",
              host != nullptr ? " in another's memory" : "",
              extreme_share > 0 ? " with extreme values" : "");
}

}  // namespace logitkit::test
