// How a kernel tells the host about bad data, such as an id out of range. The kernel records a
// position, a value and the number of a site, and the host words the error (core/fault_sites.h).
#pragma once

#include <cstdint>

#include "core/memory.h"
#include "core/portable.h"

namespace logitkit {

struct FaultRecord {
  int64_t position;  // The row-major index in the argument.
  int64_t value;
  int64_t detail;  // Its meaning is up to the operator.
  uint64_t step;   // FaultSink::step.
  int64_t site;
};

// Device memory that holds at most one fault. It is all zero while it holds none.
struct FaultBlock {
  unsigned long long owner;     // The serial number of the first sink that reported.
  unsigned long long earliest;  // ~position of that sink's lowest report, so that 0 means none.
  unsigned long long lock;
  FaultRecord record;
};

// What a kernel reports through. Of all reports, the block keeps the one with the lowest position
// from the first sink that made any, so the error does not depend on the order of the threads.
struct FaultSink {
  Memory<FaultBlock> block;
  unsigned long long serial;
  int64_t site;
  // The step of a Sampler, for the message. It changes with every call, so it cannot be part of the
  // site, which deferred calls share.
  uint64_t step;

  LK_HOST_DEVICE void report(int64_t position, int64_t value, int64_t detail = 0) const {
    FaultBlock* const to = block;
    const unsigned long long owner = compare_and_swap(&to->owner, 0, serial);
    if (owner != 0 && owner != serial) return;
    // Only a thread that lowers the position takes the lock, so a tensor of bad ids costs little.
    const auto mine = ~static_cast<unsigned long long>(position);
    if (fetch_max(&to->earliest, mine) >= mine) return;
    while (compare_and_swap(&to->lock, 0, 1) != 0) {
    }
    fence();
    if (fetch_max(&to->earliest, mine) == mine) to->record = {position, value, detail, step, site};
    fence();
    compare_and_swap(&to->lock, 1, 0);
  }

 private:
  using Word = unsigned long long;

#ifdef __CUDA_ARCH__
  static __device__ Word compare_and_swap(Word* word, Word expected, Word desired) {
    return atomicCAS(word, expected, desired);
  }
  static __device__ Word fetch_max(Word* word, Word value) { return atomicMax(word, value); }
  static __device__ void fence() { __threadfence(); }
#else
  static Word compare_and_swap(Word* word, Word expected, Word desired) {
    return __sync_val_compare_and_swap(word, expected, desired);
  }
  static Word fetch_max(Word* word, Word value) {
    Word seen = __atomic_load_n(word, __ATOMIC_SEQ_CST);
    while (seen < value && !__atomic_compare_exchange_n(word, &seen, value, true, __ATOMIC_SEQ_CST,
                                                        __ATOMIC_SEQ_CST)) {
    }
    return seen;
  }
  static void fence() {}  // The host's atomics above are barriers already.
#endif
};

}  // namespace logitkit
