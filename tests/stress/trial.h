// One seeded call of a C function. An operator's recipe draws valid arguments from a Trial, which
// notes the ways to spoil each, applies a few if it is asked to, and only then lays out memory.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "logitkit/c_api.h"
#include "stress/operand.h"

namespace logitkit::test {

enum class TrialKind {
  kValid,
  kValidAndLarge,  // Enough work to be shared among threads, and to need workspace.
  kSpoiled,
  kExtremeSizes,  // Shapes agree with each other, but have sizes of 0 and sizes that overflow.
};

class Trial;

struct COperator {
  const char* name;
  void (*recipe)(Trial&);
  // An object's functions are called together. Errors then name any of these, and not `name`.
  std::vector<std::string> methods{};
};

// Every function of c_api.h is called by one of them.
const std::vector<COperator>& c_operators();

class Trial {
 public:
  using Values = std::function<double(Random&, int64_t index)>;

  Trial(const COperator& op, Device device, TrialKind kind, uint64_t seed);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  const COperator& op() const { return op_; }
  lk_status run(lk_context* context) const { return call_(context); }
  // The bytes of every output. Fails the test if a guard or an input has changed.
  Bytes results(bool succeeded) const;
  // So that a call that writes nothing cannot pass for one that works.
  void erase_outputs();
  // Whether a spoiler was applied whose outcome may depend on the device.
  bool depends_on_device() const { return depends_on_device_; }
  std::string describe() const;

  // ---- For recipes ----

  Random& random() { return random_; }
  lk_device device() const { return device_; }
  bool is_large() const { return kind_ == TrialKind::kValidAndLarge; }
  // Whether to use an optional argument.
  bool maybe() { return random_.chance(0.4); }

  int64_t small_size();
  // Its last axis is often long.
  Sizes shape(int lowest_rank, int highest_rank);

  // These take the place of the last tensor's defaults.
  void is_dense();
  void is_table();
  void may_be_overwritten() { operands_.back().may_be_overwritten = true; }

  const lk_const_view* input(lk_dtype dtype, const Sizes& shape, Values values);
  const lk_view* output(lk_dtype dtype, const Sizes& shape);
  void output_in(lk_view& place, lk_dtype dtype, const Sizes& shape);

  // A copy that lasts as long as the trial.
  template <class T>
  T* keep(T value) {
    auto kept = std::make_shared<T>(std::move(value));
    kept_.push_back(kept);
    return kept.get();
  }

  // The same, of a number that may be spoiled.
  template <class T>
  T* number(T value) {
    T* kept = keep(value);
    may_spoil(*kept);
    return kept;
  }

  // A struct that starts with its size, with room for a newer header's field.
  template <class Struct>
  Struct& sized(void (*init)(Struct*, size_t)) {
    auto* kept = keep(std::pair<Struct, uint64_t>({}, random_.below(2)));
    Struct& value = kept->first;
    init(&value, sizeof value);
    may_become<size_t>(value.size,
                       {0, 8, 12, 16, sizeof value - 8, sizeof value + 8, 4096, SIZE_MAX});
    return value;
  }

  // Counts a number in host memory among the outputs.
  template <class T>
  T* returns(T* place) {
    returned_.emplace_back(reinterpret_cast<uint8_t*>(place), sizeof(T));
    return place;
  }

  template <class T>
  void may_become(T& field, std::vector<T> choices) {
    spoilers_.emplace_back(
        [this, &field, choices] { field = choices[random_.below(std::ssize(choices))]; });
  }

  void may_spoil(double& field);
  void may_spoil(float& field);
  void may_spoil(int32_t& field);
  void may_spoil(int64_t& field);
  void may_spoil(uint64_t& field);
  template <class T>
  void may_spoil(T*& field) {
    if (field != nullptr) spoilers_.emplace_back([&field] { field = nullptr; });
  }
  template <class First, class Second, class... Rest>
  void may_spoil(First& first, Second& second, Rest&... rest) {
    may_spoil(first);
    may_spoil(second, rest...);
  }

  // Ends a recipe. The arguments are in braces, so that every compiler draws them in one order.
  template <class... Parameters>
  void calls(lk_status (*function)(lk_context*, Parameters...),
             std::type_identity_t<std::tuple<Parameters...>> arguments) {
    auto* kept = keep(arguments);
    std::apply([&](auto&... argument) { (may_spoil(argument), ...); }, *kept);
    calls([=](lk_context* context) {
      return std::apply([&](auto... argument) { return function(context, argument...); }, *kept);
    });
  }
  void calls(std::function<lk_status(lk_context*)> call);

 private:
  struct Placed {
    const Operand* operand;
    const Block* block;
    Bytes elements;  // Before any call.
  };

  int64_t extreme_or(int64_t size);
  Operand& add_operand(lk_dtype dtype, const Sizes& shape);
  void spoil_operand(Operand& operand);
  void spoil_shape(Operand& operand);
  void spoil_strides(Operand& operand);
  void move_into_another(Operand& operand);
  void lay_out();

  const COperator& op_;
  TrialKind kind_;
  uint64_t seed_;
  Random random_;
  lk_device device_;
  std::vector<std::shared_ptr<void>> kept_;
  std::vector<std::span<uint8_t>> returned_;
  std::vector<std::function<void()>> spoilers_;
  std::deque<Operand> operands_;
  std::deque<Block> blocks_;
  std::vector<Placed> placed_;
  std::function<lk_status(lk_context*)> call_;
  int times_spoiled_ = 0;
  bool depends_on_device_ = false;
};

}  // namespace logitkit::test
