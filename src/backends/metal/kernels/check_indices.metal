// Finds the first bad id, for every operator. An M2 has no 64-bit atomics with which threads could
// agree on the lowest position, so the other kernels only step around a bad id, and this one
// reports.
namespace logitkit {
namespace msl {

// As FaultBlock.
struct FaultBlock {
  int64_t owner;
  int64_t earliest;
  int64_t lock;
  int64_t position;
  int64_t value;
  int64_t detail;
  int64_t step;
  int64_t site;
};

// Only one thread of a dispatch may call it. The block keeps its first fault.
inline void report(thread const Thread& t, constant Faults& faults, int64_t position, int64_t value,
                   int64_t detail) {
  device FaultBlock* block = address_of<FaultBlock>(t, faults.block);
  if (block->owner == 0)
    *block = FaultBlock{faults.serial, ~position, 0, position, value, detail, 0, faults.site};
}

inline int64_t id_at(thread const Thread& t, constant FindBadId& args, int64_t index) {
  return load_integer(t, args.ids, offsets_at(args.walk, index).of[0]);
}

inline void find_bad_id(thread const Thread& t, constant FindBadId& args) {
  const uint64_t none = ~0UL;
  uint64_t lowest = none;
  if (args.part_count > 0) {
    if (t.index < args.part_count) lowest = address_of<uint64_t>(t, args.parts)[t.index];
  } else {
    for (int64_t i = grid_index(t); i < args.walk.count && lowest == none; i += grid_size(t)) {
      const int64_t id = id_at(t, args, i);
      if (is_bad(args.range, id) && place_of(id, args.range.bound, args.wrap) < 0)
        lowest = static_cast<uint64_t>(i);
    }
  }
  lowest = across_group(t, kMin, lowest);
  if (t.index != 0) return;
  if (t.groups > 1) {
    address_of<uint64_t>(t, args.parts)[t.group] = lowest;
  } else if (lowest != none) {
    const int64_t index = static_cast<int64_t>(lowest);
    report(t, args.faults, offsets_at(args.walk, index).of[1], id_at(t, args, index), args.detail);
  }
}

}  // namespace msl
}  // namespace logitkit
