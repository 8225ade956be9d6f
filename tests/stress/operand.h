// A tensor argument of a C call, whose description may be anything, and the memory behind it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "logitkit/c_api.h"
#include "support/random.h"
#include "support/tensor.h"

namespace logitkit::test {

using Sizes = std::vector<int64_t>;
using Bytes = std::vector<uint8_t>;

// NaN as a float, and -1 as an integer.
inline constexpr uint8_t kErased = 0xFF;

// The product, or INT64_MAX if it overflows.
int64_t count_of(const Sizes& shape);

// Memory between two guards.
class Block {
 public:
  Block(Device device, const Bytes& contents);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  // The `data` of a view on `device` that starts `offset` bytes into the contents.
  void* data(lk_device device, int64_t offset) const;
  // Sets every byte to kErased.
  void erase() const;
  // Fails the test if a guard has changed.
  Bytes download() const;

 private:
  void fence(bool fenced) const;

  int64_t size_;
  Memory memory_;
  mutable std::deque<lk_metal_memory> places_;
};

// No library can tell that a possible view points at too little memory. So a view is either backed
// in full, or impossible on its face, or has null data.
struct Operand {
  // The bytes that it needs, with `shift`.
  int64_t extent() const;
  // Writes its elements into the contents of its block.
  void fill(Random& random, Bytes& contents) const;
  Bytes elements(const Bytes& contents) const;
  lk_view view_in(const Block& block) const;
  std::string describe() const;

  lk_dtype dtype;
  Sizes shape;
  Sizes strides;
  lk_device device;
  // Each element's value, from its row-major index. Empty for an output.
  std::function<double(Random&, int64_t)> value{};
  // Puts the view where the call reads it.
  std::function<void(const lk_view&)> publish{};
  // A call's time does not grow with a table's size, so a huge one is given, with strides of 0.
  bool is_table = false;
  bool may_be_overwritten = false;

  // What spoils it.
  std::optional<int32_t> false_rank{};
  bool null_data = false;
  bool null_shape = false;
  int64_t shift = 0;              // Bytes from the start of the block.
  double extreme_share = 0;       // Of its elements.
  bool random_bits = false;       // In place of those extremes.
  const Operand* host = nullptr;  // The operand whose block it lies in.
};

}  // namespace logitkit::test
