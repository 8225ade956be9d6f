// Turns patches into panels and back, for the kernels of the same SIMD target.
#include <algorithm>
#include <cstdlib>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/rows/panel.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/rows/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Rows that are converted or streamed pass through this many numbers, which stay in the L1 cache.
constexpr int64_t kStaged = 3072;
// The most lanes of any target.
constexpr int64_t kRowsAtOnce = 16;
static_assert(kStaged >= kRowsAtOnce * kLongestPanel);

template <int64_t kValue>
constexpr std::integral_constant<int64_t, kValue> kConstant{};

#if HWY_TARGET != HWY_SCALAR

// The rows and columns of a square that one 128-bit block of each of as many vectors holds.
template <class Real>
constexpr int64_t kSide = 16 / sizeof(Real);

// Wider vectors would take more shuffles to assemble than they save.
template <class Real>
using TurnTag = hn::CappedTag<Real, 2 * kSide<Real>>;

// A vector whose 128-bit blocks lie `step` apart.
template <class D, class Real>
HWY_INLINE hn::Vec<D> load_blocks(D d, const Real* from, int64_t step) {
  constexpr int64_t kHalf = hn::MaxLanes(D()) / kSide<Real> / 2;
  if constexpr (kHalf == 0) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks(half, from + kHalf * step, step),
                       load_blocks(half, from, step));
  }
}

template <class D, class Real>
HWY_INLINE void store_blocks(D d, hn::Vec<D> v, Real* to, int64_t step) {
  constexpr int64_t kHalf = hn::MaxLanes(D()) / kSide<Real> / 2;
  if constexpr (kHalf == 0) {
    hn::StoreU(v, d, to);
  } else {
    const hn::Half<D> half;
    store_blocks(half, hn::LowerHalf(half, v), to, step);
    store_blocks(half, hn::UpperHalf(half, v), to + kHalf * step, step);
  }
}

// Transposes each square of the vectors `in(0)`, `in(1)`, ... into `out(0, v)`, `out(1, v)`, ...
template <class Real, class In, class Out>
HWY_INLINE void transpose_squares(const In& in, const Out& out) {
  const TurnTag<Real> d;
  const auto in0 = in(0);
  const auto in1 = in(1);
  if constexpr (kSide<Real> == 2) {
    out(0, hn::InterleaveLower(d, in0, in1));
    out(1, hn::InterleaveUpper(d, in0, in1));
  } else {
    const auto in2 = in(2);
    const auto in3 = in(3);
    const auto low02 = hn::InterleaveLower(d, in0, in2);
    const auto low13 = hn::InterleaveLower(d, in1, in3);
    const auto high02 = hn::InterleaveUpper(d, in0, in2);
    const auto high13 = hn::InterleaveUpper(d, in1, in3);
    out(0, hn::InterleaveLower(d, low02, low13));
    out(1, hn::InterleaveUpper(d, low02, low13));
    out(2, hn::InterleaveLower(d, high02, high13));
    out(3, hn::InterleaveUpper(d, high02, high13));
  }
}

#endif

// Moves `count` rows of `width` between `rows` and `panel`, from whichever of the two is const.
// With constant sizes the compiler turns it into vector shuffles.
template <class InRows, class InPanel, class Pitch, class Width>
HWY_INLINE void turn_singly(InRows* HWY_RESTRICT rows, Pitch pitch, int64_t count, Width width,
                            InPanel* HWY_RESTRICT panel) {
  for (int64_t p = 0; p < count; ++p) {
    for (int64_t c = 0; c < width; ++c) {
      if constexpr (std::is_const_v<InRows>) {
        panel[c * kPanelPitch + p] = rows[p * pitch + c];
      } else {
        rows[p * pitch + c] = panel[c * kPanelPitch + p];
      }
    }
  }
}

// The same for any size. The last piece in each direction may overlap the one before.
template <class InRows, class InPanel, class Real = std::remove_const_t<InRows>>
HWY_NOINLINE void turn(InRows* rows, int64_t pitch, int64_t count, int64_t width, InPanel* panel) {
  if (width == 2 && pitch == 2) return turn_singly(rows, kConstant<2>, count, kConstant<2>, panel);
  if (width == 3 && pitch == 3) return turn_singly(rows, kConstant<3>, count, kConstant<3>, panel);
#if HWY_TARGET != HWY_SCALAR
  constexpr auto kN = static_cast<int64_t>(hn::MaxLanes(TurnTag<Real>()));
  if (count >= kN && width >= kSide<Real>) {
    const TurnTag<Real> d;
    const int64_t step = kSide<Real> * pitch;
    for (int64_t position = 0; position < count; position += kN) {
      const int64_t p = std::min(position, count - kN);
      for (int64_t column = 0; column < width; column += kSide<Real>) {
        const int64_t c = std::min(column, width - kSide<Real>);
        InRows* row = rows + p * pitch + c;
        InPanel* line = panel + c * kPanelPitch + p;
        if constexpr (std::is_const_v<InRows>) {
          transpose_squares<Real>(
              [&](int i) HWY_ATTR { return load_blocks(d, row + i * pitch, step); },
              [&](int i, auto v) HWY_ATTR { hn::StoreU(v, d, line + i * kPanelPitch); });
        } else {
          transpose_squares<Real>(
              [&](int i) HWY_ATTR { return hn::LoadU(d, line + i * kPanelPitch); },
              [&](int i, auto v) HWY_ATTR { store_blocks(d, v, row + i * pitch, step); });
        }
      }
    }
    return;
  }
#endif
  turn_singly(rows, pitch, count, width, panel);
}

// Calls `visit(part)` for parts of a run whose rows fit in kStaged numbers.
template <class Void, class Visitor>
HWY_INLINE void for_each_part(const Patch<Void>& patch, const Run& run, const Visitor& visit) {
  const int64_t most = kStaged / patch.num_classes / kRowsAtOnce * kRowsAtOnce;
  for (int64_t i = 0; i < run.length; i += most) visit(patch.tile.part_of(run, i, most));
}

// Calls `visit(offset from the run's start, index in the panel)`, in the order of memory unless
// that makes the inner loop short.
template <class Visitor>
HWY_INLINE void for_each_element(int64_t length, int64_t position_stride, int64_t width,
                                 int64_t class_stride, const Visitor& visit) {
  if (length < 8 || (width >= 8 && std::abs(class_stride) < std::abs(position_stride))) {
    for (int64_t p = 0; p < length; ++p) {
      for (int64_t c = 0; c < width; ++c) {
        visit(p * position_stride + c * class_stride, c * kPanelPitch + p);
      }
    }
    return;
  }
  for (int64_t c = 0; c < width; ++c) {
    for (int64_t p = 0; p < length; ++p) {
      visit(p * position_stride + c * class_stride, c * kPanelPitch + p);
    }
  }
}

// At least one vector.
template <class In, class Out>
HWY_INLINE void copy_line(const In* in, Out* out, int64_t count) {
  constexpr int64_t kN = kLanes<RealOf<In>>;
#pragma GCC unroll 2
  for (int64_t i = 0; i < count - kN; i += kN) store(load(in + i), out + i);
  store(load(in + count - kN), out + count - kN);
}

// Whether a run's rows are dense, and can be converted on vectors if they must be.
template <class T, class Void>
HWY_INLINE bool is_turned(const Patch<Void>& patch, const Run& run) {
  return patch.classes.stride == 1 && patch.num_classes > 1 && run.length >= kLanes<RealOf<T>> &&
         (sizeof(T) > 2 || patch.is_packed() || patch.num_classes >= kLanes<float>);
}

template <class T, class Real>
HWY_NOINLINE void load_panel_of(const Patch<const void>& from, Real* panel) {
  const int64_t width = from.num_classes;
  const int64_t class_stride = from.classes.stride;
  const int64_t position_stride = from.position_stride();
  for (const Run& run : from.tile.runs()) {
    const T* in = from.row(run, 0).template as<T>();
    Real* out = panel + run.at;
    const int64_t length = run.length;
    if (position_stride == 1 && length >= kLanes<Real>) {
      for (int64_t c = 0; c < width; ++c) {
        copy_line(in + c * class_stride, out + c * kPanelPitch, length);
      }
    } else if (std::is_same_v<T, Real> && is_turned<T>(from, run)) {
      turn(from.row(run, 0).template as<Real>(), position_stride, length, width, out);
    } else if (is_turned<T>(from, run)) {
      for_each_part(from, run, [&](const Run& part) HWY_ATTR {
        alignas(kCacheLine) Real staged[kStaged];
        load_rows(from, part, +staged);
        turn(static_cast<const Real*>(staged), width, part.length, width, panel + part.at);
      });
    } else {
      for_each_element(length, position_stride, width, class_stride,
                       [=](int64_t offset, int64_t i) { out[i] = widen(in[offset]); });
    }
  }
}

template <class T, class Real>
HWY_NOINLINE void store_panel_of(const Real* panel, const Patch<void>& to, bool stream) {
  const int64_t width = to.num_classes;
  const int64_t class_stride = to.classes.stride;
  const int64_t position_stride = to.position_stride();
  for (const Run& run : to.tile.runs()) {
    const Real* in = panel + run.at;
    T* out = to.row(run, 0).template as<T>();
    const int64_t length = run.length;
    if (position_stride == 1 && length >= kLanes<Real>) {
      const bool streams = stream && length * int64_t{sizeof(T)} >= kShortestStreamedBytes;
      for (int64_t c = 0; c < width; ++c) {
        if (streams) {
          map_elements(in + c * kPanelPitch, out + c * class_stride, length, true, Unchanged());
        } else {
          copy_line(in + c * kPanelPitch, out + c * class_stride, length);
        }
      }
    } else if (!is_turned<T>(to, run)) {
      for_each_element(length, position_stride, width, class_stride,
                       [=](int64_t offset, int64_t i) { out[offset] = narrow<T>(in[i]); });
    } else if (std::is_same_v<T, Real> && !(stream && to.is_packed())) {
      turn(to.row(run, 0).template as<Real>(), position_stride, length, width, in);
    } else {
      for_each_part(to, run, [&](const Run& part) HWY_ATTR {
        alignas(kCacheLine) Real staged[kStaged];
        turn(+staged, width, part.length, width, panel + part.at);
        store_rows(+staged, to, part, stream);
      });
    }
  }
}

}  // namespace

template <class Real>
void load_panel(const Patch<const void>& from, Real* panel) {
  constexpr int64_t kN = kLanes<Real>;
  const int64_t size = from.tile.size;
  if (const int64_t ragged = size % (4 * kN); ragged != 0) {
    // Leftovers there might be slow subnormal numbers.
    for (int64_t p = size / kN * kN; p < size - ragged + 4 * kN; p += kN) {
      for (int64_t c = 0; c < from.num_classes; ++c) {
        store(splat(Real{0}), panel + c * kPanelPitch + p);
      }
    }
  }
  visit_float(from.classes.dtype, [&](auto type) HWY_ATTR {
    if constexpr (std::is_same_v<RealOf<decltype(type)>, Real>) {
      load_panel_of<decltype(type)>(from, panel);
    } else {  // A soft target of another precision than the logits.
      for (const Run& run : from.tile.runs()) {
        for (int64_t c = 0; c < from.num_classes; ++c) {
          copy_to_buffer(from.column(run, c), run.length, panel + c * kPanelPitch + run.at);
        }
      }
    }
  });
}

template <class Real>
void store_panel(const Real* panel, const Patch<void>& to, bool stream) {
  visit_float(to.classes.dtype, [&](auto type) HWY_ATTR {
    if constexpr (std::is_same_v<RealOf<decltype(type)>, Real>) {
      store_panel_of<decltype(type)>(panel, to, stream);
    } else {
      for (const Run& run : to.tile.runs()) {
        for (int64_t c = 0; c < to.num_classes; ++c) {
          store_block(panel + c * kPanelPitch + run.at, run.length, to.column(run, c));
        }
      }
    }
  });
}

template void load_panel(const Patch<const void>&, float*);
template void load_panel(const Patch<const void>&, double*);
template void store_panel(const float*, const Patch<void>&, bool);
template void store_panel(const double*, const Patch<void>&, bool);

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
