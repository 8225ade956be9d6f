// How a kernel tells the host about bad data. One mechanism serves every operator and back end: the
// kernel fills a FaultBlock, and the host turns it into an exception.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "logitkit/tensor.h"

namespace logitkit {

struct Fault;

// What the host knew at the call. It travels with the kernel's arguments, so that nothing has to be
// remembered for a deferred call or a replayed graph. Its pointers are to static host memory.
struct FaultSite {
  void (*raise)(const Fault&);  // Words the message and throws.
  const char* op;
  const char* argument;
  int64_t shape[kMaxRank];  // Of the argument.
  int rank;
  DType dtype;
  bool has_ignore_index;
  int64_t ignore_index;
  int64_t bound;
};

struct Fault {
  FaultSite site;
  int64_t position;  // Row-major, in the argument.
  int64_t value;
  int64_t detail;  // For `raise` to interpret.
};

// All zero when there is no fault.
struct FaultBlock {
  unsigned long long owner;     // The serial number of the first sink to report.
  unsigned long long earliest;  // The complement of its lowest position.
  unsigned long long lock;
  Fault fault;
};

// A kernel's handle on the block. Of all reports, the block keeps the first sink's lowest position.
struct FaultSink {
  FaultBlock* block;
  unsigned long long serial;
  FaultSite site;

  LK_HOST_DEVICE void report(int64_t position, int64_t value, int64_t detail = 0) const {
    const unsigned long long owner = compare_and_swap(&block->owner, 0, serial);
    if (owner != 0 && owner != serial) return;
    // Only a thread that lowers the position takes the lock, so a tensor of bad ids costs little.
    const auto mine = ~static_cast<unsigned long long>(position);
    if (fetch_max(&block->earliest, mine) >= mine) return;
    while (compare_and_swap(&block->lock, 0, 1) != 0) {
    }
    fence();
    if (fetch_max(&block->earliest, mine) == mine) block->fault = {site, position, value, detail};
    fence();
    compare_and_swap(&block->lock, 1, 0);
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
