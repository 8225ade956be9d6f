// A patch is a span of classes at the positions of a tile. Kernels read it as dense rows, or as a
// panel: a copy that is turned so that each vector holds one class of neighbouring positions.
#if defined(LOGITKIT_CPU_ROWS_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_PANEL_INL_H_
#undef LOGITKIT_CPU_ROWS_PANEL_INL_H_
#else
#define LOGITKIT_CPU_ROWS_PANEL_INL_H_
#endif

#include "backends/cpu/simd/blocks-inl.h"
#include "backends/cpu/walk.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// From one class to the next. The padding spreads a position's classes over the cache's sets.
inline constexpr int64_t kPanelPitch = kTilePositions + 16;
// Rows shorter than this cannot fill two of the widest vectors, and go through a panel.
inline constexpr int64_t kShortestRow = 32;
// Classes in a panel: few enough for the L2 cache, and for sums in float to stay accurate.
inline constexpr int64_t kPanelSpan = 128;
// With a remainder that is too short to be a span of its own.
inline constexpr int64_t kLongestPanel = kPanelSpan + kShortestRow;

template <class Void>
struct Patch {
  const TilePositions& tile;
  int operand;
  Strip<Void> classes;  // Of a position whose offset is 0.
  int64_t num_classes;

  int64_t position_stride() const { return tile.strides[operand]; }

  Strip<Void> row(const Run& run, int64_t i) const {
    return {classes.data, classes.dtype,
            classes.offset + run.offsets[operand] + i * position_stride(), classes.stride};
  }
  // One class of a run's positions.
  Strip<Void> column(const Run& run, int64_t c) const {
    return {classes.data, classes.dtype, row(run, 0).from(c).offset, position_stride()};
  }
  // Whether a run's rows follow each other with no gaps.
  bool is_packed() const { return classes.stride == 1 && position_stride() == num_classes; }
};

// Classes [begin, begin + count) of a tensor that is given as (data, dtype, stride of classes).
template <class Tensor>
HWY_INLINE auto patch_of(const TilePositions& tile, const Tensor& tensor, int operand,
                         int64_t begin = 0, int64_t count = 1) {
  const auto& [data, dtype, stride] = tensor;
  using Void = std::remove_pointer_t<decltype(tensor.data.address())>;
  return Patch<Void>{tile, operand, {data, dtype, begin * stride, stride}, count};
}

// Dense rows that lie `pitch` elements apart.
template <class Element>
struct Rows {
  Element* data;
  int64_t pitch;

  // For rows whose type is known only at run time.
  template <class T>
  auto* row(int64_t i) const {
    return static_cast<std::conditional_t<std::is_const_v<Element>, const T, T>*>(data) + i * pitch;
  }
  Element* operator[](int64_t i) const { return data + i * pitch; }
};

// These two move a run's rows to and from an array in which they follow each other with no gaps.
template <class Real>
void load_rows(const Patch<const void>& from, const Run& run, Real* packed) {
  const int64_t width = from.num_classes;
  const int64_t together = from.is_packed() ? run.length : 1;
  for (int64_t i = 0; i < run.length; i += together) {
    copy_to_buffer(from.row(run, i), together * width, packed + i * width);
  }
}

template <class Real>
void store_rows(const Real* packed, const Patch<void>& to, const Run& run, bool stream) {
  const int64_t width = to.num_classes;
  const int64_t together = to.is_packed() ? run.length : 1;
  for (int64_t i = 0; i < run.length; i += together) {
    store_block(packed + i * width, together * width, to.row(run, i), stream);
  }
}

// The largest of each position's classes.
template <class Real>
HWY_INLINE void panel_maxima(const Real* panel, int64_t num_classes, int64_t num_positions,
                             Real* maxima) {
  constexpr int64_t kN = kLanes<Real>;
  // Four vectors at a time, because each maximum waits for the one before.
  for (int64_t p = 0; p < num_positions; p += 4 * kN) {
    Vec<Real> max[4];
    for (int j = 0; j < 4; ++j) max[j] = load(panel + p + j * kN);
    for (int64_t i = p + kPanelPitch; i < num_classes * kPanelPitch; i += kPanelPitch) {
      for (int j = 0; j < 4; ++j) max[j] = hn::Max(max[j], load(panel + i + j * kN));
    }
    for (int j = 0; j < 4; ++j) store(max[j], maxima + p + j * kN);
  }
}

// These are compiled in panel.cpp. Loops over a panel may run on to the end of a group of four
// vectors, where load_panel puts zeros.
template <class Real>
void load_panel(const Patch<const void>& from, Real* panel);
template <class Real>
void store_panel(const Real* panel, const Patch<void>& to, bool stream);

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
