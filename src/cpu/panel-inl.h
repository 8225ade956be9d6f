// A panel is a dense copy of a few hundred short or strided rows, turned so that each vector holds
// one class of neighbouring positions.
#if defined(LOGITKIT_CPU_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_PANEL_INL_H_
#undef LOGITKIT_CPU_PANEL_INL_H_
#else
#define LOGITKIT_CPU_PANEL_INL_H_
#endif

#include "cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// A run of this many floats is long enough for memory to deliver it at speed.
inline constexpr int64_t kPanelPositions = 256;
// From one class to the next. The padding spreads a position's classes over the cache's sets.
inline constexpr int64_t kPanelPitch = kPanelPositions + 16;
// Rows shorter than this cannot fill two of the widest vectors, and go through a panel.
inline constexpr int64_t kShortestRow = 32;

// A rectangle of a tensor: `positions` are its first class.
template <class Void>
struct Patch {
  Strip<Void> positions;
  int64_t class_stride;
  int64_t num_positions;
  int64_t num_classes;

  Strip<Void> of_class(int64_t c) const {
    return {positions.data, positions.dtype, positions.offset + c * class_stride, positions.stride};
  }
  // Whether short rows follow each other with no gaps.
  bool is_packed() const {
    return class_stride == 1 && positions.stride == num_classes && num_classes < kShortestRow;
  }
  Strip<Void> flat() const { return {positions.data, positions.dtype, positions.offset, 1}; }
};

// With a constant width the compiler turns these loops into vector shuffles.
template <class Function>
HWY_INLINE void with_constant_width(int64_t width, const Function& function) {
  switch (width) {
    case 2:
      return function(std::integral_constant<int64_t, 2>());
    case 3:
      return function(std::integral_constant<int64_t, 3>());
    case 4:
      return function(std::integral_constant<int64_t, 4>());
    case 8:
      return function(std::integral_constant<int64_t, 8>());
    default:
      return function(width);
  }
}

template <class Real, class Width>
void rows_to_panel(const Real* HWY_RESTRICT rows, int64_t count, Width width,
                   Real* HWY_RESTRICT panel) {
#pragma GCC ivdep
  for (int64_t p = 0; p < count; ++p) {
    for (int64_t c = 0; c < width; ++c) panel[c * kPanelPitch + p] = rows[p * width + c];
  }
}

template <class Real, class Width>
void panel_to_rows(const Real* HWY_RESTRICT panel, int64_t count, Width width,
                   Real* HWY_RESTRICT rows) {
#pragma GCC ivdep
  for (int64_t p = 0; p < count; ++p) {
    for (int64_t c = 0; c < width; ++c) rows[p * width + c] = panel[c * kPanelPitch + p];
  }
}

// `staging` holds kPanelPositions * kShortestRow numbers.
template <class Real>
void load_panel(const Patch<const void>& from, Real* panel, Real* staging) {
  if (from.is_packed()) {
    const Real* rows = load_block(from.flat(), from.num_positions * from.num_classes, staging);
    with_constant_width(from.num_classes, [&](auto width) HWY_ATTR {
      rows_to_panel(rows, from.num_positions, width, panel);
    });
    return;
  }
  for (int64_t c = 0; c < from.num_classes; ++c) {
    copy_to_buffer(from.of_class(c), from.num_positions, panel + c * kPanelPitch);
  }
}

template <class Real>
void store_panel(const Real* panel, const Patch<void>& to, Real* staging, bool stream) {
  if (to.is_packed()) {
    with_constant_width(to.num_classes, [&](auto width) HWY_ATTR {
      panel_to_rows(panel, to.num_positions, width, staging);
    });
    store_block(staging, to.num_positions * to.num_classes, to.flat(), stream);
    return;
  }
  for (int64_t c = 0; c < to.num_classes; ++c) {
    store_block(panel + c * kPanelPitch, to.num_positions, to.of_class(c), stream);
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
