// A patch is a span of classes at the positions of a tile. Kernels read it as dense rows, or as a
// panel: a copy that is turned so that each vector holds one class of neighbouring positions.
#if defined(LOGITKIT_CPU_ROWS_PANEL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROWS_PANEL_INL_H_
#undef LOGITKIT_CPU_ROWS_PANEL_INL_H_
#else
#define LOGITKIT_CPU_ROWS_PANEL_INL_H_
#endif

#include <cstdlib>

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
// With a remainder that is too short to be a span of its own, and a spare line.
inline constexpr int64_t kLongestPanel = kPanelSpan + kShortestRow;
inline constexpr int64_t kPanelSize = kLongestPanel * kPanelPitch;

// Whether vectors should run along rows of this size and stride. A small stride means that few
// positions lie between the classes, perhaps too few to fill a panel's vectors.
inline bool suits_rows(int64_t size, int64_t stride, bool axis_is_inner) {
  return axis_is_inner ? size >= kShortestRow : size > 1024 && std::abs(stride) < 8;
}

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

template <class Number>
struct Rows {
  Number* data;
  int64_t pitch;

  Number* operator[](int64_t row) const { return data + row * pitch; }
};

// A run's rows once load_rows has been called: where they lie if they are dense, or in `buffer`.
template <class Real>
HWY_INLINE Rows<const Real> loaded_rows(const Patch<const void>& from, const Run& run,
                                        const Real* buffer) {
  if (!from.classes.is_dense<Real>()) return {buffer, from.num_classes};
  return {from.row(run, 0).as<Real>(), from.position_stride()};
}

template <class Real>
Rows<const Real> load_rows(const Patch<const void>& from, const Run& run, Real* buffer) {
  const int64_t width = from.num_classes;
  if (!from.classes.is_dense<Real>()) {
    const int64_t together = from.is_packed() ? run.length : 1;
    for (int64_t i = 0; i < run.length; i += together) {
      copy_to_buffer(from.row(run, i), together * width, buffer + i * width);
    }
  }
  return loaded_rows<Real>(from, run, buffer);
}

template <class Real>
void store_rows(const Real* packed, const Patch<void>& to, const Run& run, bool stream) {
  const int64_t width = to.num_classes;
  const int64_t together = to.is_packed() ? run.length : 1;
  for (int64_t i = 0; i < run.length; i += together) {
    store_block(packed + i * width, together * width, to.row(run, i), stream);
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
