// A recipe draws a valid call of one C function, with any of its options. These are their parts.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "stress/trial.h"
#include "support/backend.h"

namespace logitkit::test {

std::vector<COperator> loss_recipes();
std::vector<COperator> id_recipes();
std::vector<COperator> row_recipes();
std::vector<COperator> sample_recipes();
std::vector<COperator> context_recipes();

inline Sizes without(Sizes shape, int axis) {
  if (!shape.empty()) shape.erase(shape.begin() + axis);
  return shape;
}

inline Sizes with(Sizes shape, int axis, int64_t size) {
  if (!shape.empty()) shape[axis] = size;
  return shape;
}

inline Sizes joined(Sizes front, const Sizes& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

inline Sizes rows_of(const Sizes& shape) { return {shape.begin(), shape.end() - 1}; }

inline lk_dtype usable(int64_t dtype) {
  return static_cast<lk_dtype>(usable(static_cast<DType>(dtype)));
}

inline lk_dtype float_type(Trial& t) {
  return usable(t.random().pick({LK_FLOAT16, LK_BFLOAT16, LK_FLOAT32, LK_FLOAT64}));
}

inline lk_dtype real_type(lk_dtype dtype) { return dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32; }

inline lk_dtype any_type(Trial& t) { return usable(t.random().below(LK_FLOAT8 + 1)); }

inline lk_dtype gradient_type(Trial& t) {
  return t.random().chance(0.2) ? usable(t.random().pick({LK_COMPLEX64, LK_COMPLEX128}))
                                : float_type(t);
}

// Without uint8, which some operators refuse. Spoilers bring it in.
inline lk_dtype id_type(Trial& t) {
  return t.random().pick({LK_INT8, LK_INT16, LK_UINT16, LK_INT32, LK_UINT32, LK_INT64, LK_UINT64});
}

inline const lk_const_view* between(Trial& t, double low, double high, lk_dtype dtype,
                                    const Sizes& shape) {
  return t.input(dtype, shape,
                 [=](Random& random, int64_t) { return low + (high - low) * random.uniform(); });
}

inline const lk_const_view* values(Trial& t, lk_dtype dtype, const Sizes& shape) {
  return between(t, -4, 4, dtype, shape);
}

inline const lk_const_view* table(Trial& t, lk_dtype dtype, const Sizes& shape) {
  const lk_const_view* view = values(t, dtype, shape);
  t.is_table();
  return view;
}

// One in five is `padding`, if the dtype has a sign.
inline const lk_const_view* ids(Trial& t, const Sizes& shape, int64_t bound, int64_t padding = 0) {
  const lk_dtype dtype = id_type(t);
  const int64_t end = std::clamp<int64_t>(bound, 1, dtype == LK_INT8 ? INT8_MAX : INT16_MAX);
  const bool pads = dtype % 2 == 1;
  return t.input(dtype, shape, [=](Random& random, int64_t) {
    return static_cast<double>(pads && random.chance(0.2) ? padding : random.below(end));
  });
}

// Selects the first of every `period` elements.
struct MaskOf {
  MaskOf(Trial& t, const Sizes& shape, lk_dtype dtype) {
    const int64_t period = t.random().pick({1, 2, 3, 100});
    const int64_t count = count_of(shape);
    selected = count == 0 ? 0 : (count - 1) / period + 1;
    view = t.input(dtype, shape, [=](Random&, int64_t i) { return i % period == 0 ? 1.0 : 0.0; });
  }

  const lk_const_view* view;
  int64_t selected;
};

// A tensor's shape and dtype, and one of its axes.
struct Along {
  explicit Along(Trial& t, int lowest_rank = 0)
      : shape(t.shape(lowest_rank, LK_MAX_RANK)), dtype(float_type(t)) {
    const int rank = std::max(static_cast<int>(shape.size()), 1);
    axis = t.random().chance(0.5) ? rank - 1 : static_cast<int>(t.random().below(rank));
    dim = t.maybe() ? axis - rank : axis;
    size = shape.empty() ? 1 : shape[axis];
    reduced = t.maybe() ? with(shape, axis, 1) : without(shape, axis);
  }

  Sizes shape;
  lk_dtype dtype;
  int axis;
  int32_t dim;
  int64_t size;
  Sizes reduced;
};

// A positive number, or a tensor of `shape` of them.
inline const lk_number* number_or_tensor(Trial& t, const Sizes& shape) {
  lk_number& number = *t.keep(lk_number{0.5});
  if (t.maybe()) number.tensor = between(t, 1, 2, float_type(t), shape);
  t.may_spoil(number.value, number.tensor);
  return &number;
}

inline const lk_number* upstream(Trial& t, const Sizes& shape) {
  return t.maybe() ? nullptr : number_or_tensor(t, t.maybe() ? Sizes{} : shape);
}

// Which of an object's `count` calls gets null in its place: none, unless it is spoiled.
inline const int* null_turn(Trial& t, int count) {
  std::vector<int> turns(count);
  std::iota(turns.begin(), turns.end(), 0);
  int* turn = t.keep(-1);
  t.may_become(*turn, turns);
  return turn;
}

template <class T>
T* given(const int* null_turn, int turn, T* object) {
  return null_turn != nullptr && *null_turn == turn ? nullptr : object;
}

}  // namespace logitkit::test
