// Counting a mask, and moving elements between the masked tensor and a packed list. A threadgroup
// takes one tile at a time, and each of its threads takes neighbouring elements of the mask.
namespace logitkit {
namespace msl {

enum : int32_t { kMaskElementsOfThread = kMaskTile / kGroupThreads };

inline int64_t first_in_tile(thread const Thread& t, int64_t tile) {
  return tile * kMaskTile + t.index * kMaskElementsOfThread;
}

// One bit for each of the thread's elements of a tile, set if it is selected.
inline uint32_t selected_in(thread const Thread& t, constant MaskTiles& tiles, int64_t tile) {
  const int64_t first = first_in_tile(t, tile);
  uint32_t bits = 0;
  for (int j = 0; j < kMaskElementsOfThread && first + j < tiles.walk.count; ++j) {
    if (address_of<uint8_t>(t, tiles.mask)[offsets_at(tiles.walk, first + j).of[0]] != 0)
      bits |= 1U << j;
  }
  return bits;
}

inline void count_tiles(thread const Thread& t, constant CountTiles& args) {
  const int64_t tiles = args.tiles.count;
  device int64_t* before = address_of<int64_t>(t, args.tiles.before);
  if (args.sums == 0) {
    for (int64_t tile = t.group; tile < tiles; tile += t.groups) {
      int64_t count = 0;
      prefix_sum(t, metal::popcount(selected_in(t, args.tiles, tile)), count);
      if (t.index == 0) before[tile] = count;
    }
    return;
  }
  int64_t total = 0;
  for (int64_t first = 0; first < tiles; first += kGroupThreads) {
    const int64_t tile = first + t.index;
    const int64_t sum =
        prefix_sum(t, tile < tiles ? static_cast<uint32_t>(before[tile]) : 0, total);
    if (tile < tiles) before[tile] = sum;
  }
  if (t.index == 0) before[tiles] = total;
}

// `rank` is the element's place in the list, or -1 if it has none.
inline void move_element(thread const Thread& t, constant MoveMasked& args, int64_t offset,
                         int64_t rank) {
  if (args.move == kPackOffsets) {
    if (rank >= 0) address_of<int64_t>(t, args.to)[rank * args.list_stride] = offset;
    return;
  }
  const bool packs = args.move == kPackElements;
  if (packs && rank < 0) return;
  const int64_t in_tensor = offset * args.element_bytes;
  const int64_t in_list = rank * args.list_stride * args.element_bytes;
  for (int64_t byte = 0; byte < args.element_bytes; byte += args.word_bytes) {
    device char* to = address_of<char>(t, args.to) + (packs ? in_list : in_tensor) + byte;
    if (rank < 0) {
      fill_word(to, 0, args.word_bytes);
    } else {
      copy_word(to, address_of<char>(t, args.from) + (packs ? in_tensor : in_list) + byte,
                args.word_bytes);
    }
  }
}

inline void move_masked(thread const Thread& t, constant MoveMasked& args) {
  device const int64_t* before = address_of<int64_t>(t, args.tiles.before);
  if (grid_index(t) == 0 && is_given(args.faults.block) &&
      before[args.tiles.count] != args.list_size) {
    report(t, args.faults, 0, before[args.tiles.count], 0);
  }
  for (int64_t tile = t.group; tile < args.tiles.count; tile += t.groups) {
    const uint32_t selected = selected_in(t, args.tiles, tile);
    int64_t total = before[tile];
    int64_t rank = prefix_sum(t, metal::popcount(selected), total);
    const int64_t first = first_in_tile(t, tile);
    for (int j = 0; j < kMaskElementsOfThread && first + j < args.tiles.walk.count; ++j) {
      const bool is_selected = (selected >> j & 1) != 0;
      move_element(t, args, offsets_at(args.tiles.walk, first + j).of[1],
                   is_selected && rank < args.list_size ? rank : -1);
      rank += is_selected ? 1 : 0;
    }
  }
}

}  // namespace msl
}  // namespace logitkit
