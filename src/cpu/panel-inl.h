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

// to[c * to_pitch + r] = from[r * from_pitch + c]. With constant sizes and pitches the compiler
// turns it into vector shuffles.
template <class Real, class Rows, class Columns, class FromPitch, class ToPitch>
HWY_INLINE void transpose_elements(const Real* HWY_RESTRICT from, FromPitch from_pitch, Rows rows,
                                   Columns columns, Real* HWY_RESTRICT to, ToPitch to_pitch) {
  if constexpr (std::is_integral_v<Rows>) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t c = 0; c < columns; ++c) to[c * to_pitch + r] = from[r * from_pitch + c];
    }
  } else {
    for (int64_t c = 0; c < columns; ++c) {
      for (int64_t r = 0; r < rows; ++r) to[c * to_pitch + r] = from[r * from_pitch + c];
    }
  }
}

// The same in squares of 4 by 4. The last square in each direction may overlap the one before.
template <class Real>
HWY_NOINLINE void transpose(const Real* from, int64_t from_pitch, int64_t rows, int64_t columns,
                            Real* to, int64_t to_pitch) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (sizeof(Real) == 4) {
    const hn::FixedTag<Real, 4> d;
    for (int64_t row = 0; row < rows && std::min(rows, columns) >= 4; row += 4) {
      const int64_t r = std::min(row, rows - 4);
      for (int64_t column = 0; column < columns; column += 4) {
        const int64_t c = std::min(column, columns - 4);
        const Real* in = from + r * from_pitch + c;
        Real* out = to + c * to_pitch + r;
        const auto in0 = hn::LoadU(d, in);
        const auto in1 = hn::LoadU(d, in + from_pitch);
        const auto in2 = hn::LoadU(d, in + 2 * from_pitch);
        const auto in3 = hn::LoadU(d, in + 3 * from_pitch);
        const auto low02 = hn::InterleaveLower(d, in0, in2);
        const auto low13 = hn::InterleaveLower(d, in1, in3);
        const auto high02 = hn::InterleaveUpper(d, in0, in2);
        const auto high13 = hn::InterleaveUpper(d, in1, in3);
        hn::StoreU(hn::InterleaveLower(d, low02, low13), d, out);
        hn::StoreU(hn::InterleaveUpper(d, low02, low13), d, out + to_pitch);
        hn::StoreU(hn::InterleaveLower(d, high02, high13), d, out + 2 * to_pitch);
        hn::StoreU(hn::InterleaveUpper(d, high02, high13), d, out + 3 * to_pitch);
      }
    }
    if (std::min(rows, columns) >= 4) return;
  }
#endif
  transpose_elements(from, from_pitch, rows, columns, to, to_pitch);
}

template <int64_t kValue>
inline constexpr std::integral_constant<int64_t, kValue> kConstant{};

template <class Real>
void rows_to_panel(const Real* rows, int64_t count, int64_t width, Real* panel) {
  constexpr auto kPitch = kConstant<kPanelPitch>;
  if (width == 2) return transpose_elements(rows, kConstant<2>, count, kConstant<2>, panel, kPitch);
  if (width == 3) return transpose_elements(rows, kConstant<3>, count, kConstant<3>, panel, kPitch);
  transpose(rows, width, count, width, panel, kPanelPitch);
}

template <class Real>
void panel_to_rows(const Real* panel, int64_t count, int64_t width, Real* rows) {
  constexpr auto kPitch = kConstant<kPanelPitch>;
  if (width == 2) return transpose_elements(panel, kPitch, kConstant<2>, count, rows, kConstant<2>);
  if (width == 3) return transpose_elements(panel, kPitch, kConstant<3>, count, rows, kConstant<3>);
  transpose(panel, kPanelPitch, width, count, rows, width);
}

// `staging` holds kPanelPositions * kShortestRow numbers.
template <class Real>
void load_panel(const Patch<const void>& from, Real* panel, Real* staging) {
  if (from.is_packed()) {
    const Real* rows = load_block(from.flat(), from.num_positions * from.num_classes, staging);
    rows_to_panel(rows, from.num_positions, from.num_classes, panel);
    return;
  }
  for (int64_t c = 0; c < from.num_classes; ++c) {
    copy_to_buffer(from.of_class(c), from.num_positions, panel + c * kPanelPitch);
  }
}

template <class Real>
void store_panel(const Real* panel, const Patch<void>& to, Real* staging, bool stream) {
  if (to.is_packed()) {
    panel_to_rows(panel, to.num_positions, to.num_classes, staging);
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
