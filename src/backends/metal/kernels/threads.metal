// What a thread knows of its dispatch, and how the threads of a SIMD group or a threadgroup combine
// their values. Every sum has a fixed order, so results repeat to the bit.
namespace logitkit {
namespace msl {

struct Thread {
  device char* buffers[kBufferSlots];
  threadgroup uint64_t* shared;  // One for each SIMD group.
  int64_t group;
  int64_t groups;
  int index;  // Within the threadgroup.
};

inline int64_t grid_index(thread const Thread& t) { return t.group * kGroupThreads + t.index; }
inline int64_t grid_size(thread const Thread& t) { return t.groups * kGroupThreads; }

// A thread's part in a loop over items, of which `lanes` neighbouring threads take one at a time.
struct Share {
  int64_t first;
  int64_t step;
  int lane;
  int lanes;  // 1 or kSimdLanes, so that a SIMD group never splits around a shuffle.
};

inline Share share_of(thread const Thread& t, int64_t lanes) {
  if (lanes == 1) return Share{grid_index(t), grid_size(t), 0, 1};
  return Share{grid_index(t) / kSimdLanes, grid_size(t) / kSimdLanes, t.index % kSimdLanes,
               kSimdLanes};
}

inline float exchange(float value, int distance) {
  return metal::simd_shuffle_xor(value, static_cast<uint16_t>(distance));
}

// Before the M3 there is no 64-bit shuffle.
inline uint64_t exchange(uint64_t value, int distance) {
  const uint16_t mask = static_cast<uint16_t>(distance);
  const uint64_t high = metal::simd_shuffle_xor(static_cast<uint32_t>(value >> 32), mask);
  return high << 32 | metal::simd_shuffle_xor(static_cast<uint32_t>(value), mask);
}

enum Combine { kSum, kDoubleSum, kMin, kMax };

inline uint64_t combined(Combine how, uint64_t a, uint64_t b) {
  if (how == kSum) return a + b;
  if (how == kDoubleSum) return add(a, b);
  return (a < b) == (how == kMin) ? a : b;
}

// Every lane gets the result.
inline uint64_t across_lanes(Combine how, uint64_t value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combined(how, value, exchange(value, distance));
  }
  return value;
}

// Waits for the threadgroup, after which each thread sees what the others wrote to `shared`.
inline void wait_for_group() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

// Puts the value of each SIMD group's first lane into `shared`.
inline void publish(thread const Thread& t, uint64_t value) {
  wait_for_group();  // Others may still be reading the previous values.
  if (t.index % kSimdLanes == 0) t.shared[t.index / kSimdLanes] = value;
  wait_for_group();
}

// All threads of the threadgroup must call it, and each gets the result.
inline uint64_t across_group(thread const Thread& t, Combine how, uint64_t value) {
  publish(t, across_lanes(how, value, kSimdLanes));
  uint64_t total = t.shared[0];
  for (int i = 1; i < kGroupThreads / kSimdLanes; ++i) total = combined(how, total, t.shared[i]);
  return total;
}

// Returns `total` plus the counts of the earlier threads, and adds all counts to `total`. All
// threads of the threadgroup must call it.
inline int64_t prefix_sum(thread const Thread& t, uint32_t count, thread int64_t& total) {
  const uint32_t in_earlier_lanes = metal::simd_prefix_exclusive_sum(count);
  publish(t, metal::simd_sum(count));
  int64_t before = total + in_earlier_lanes;
  for (int i = 0; i < kGroupThreads / kSimdLanes; ++i) {
    const int64_t sum = static_cast<int64_t>(t.shared[i]);
    before += i < t.index / kSimdLanes ? sum : 0;
    total += sum;
  }
  return before;
}

}  // namespace msl
}  // namespace logitkit
