// Every kernel has the same signature: kBufferSlots buffers, and then its arguments.

#define LK_EACH_SLOT(X) \
  X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13) X(14) X(15)
#define LK_BUFFER_PARAMETER(slot) device char *buffer##slot [[buffer(slot)]],
#define LK_BUFFER_VALUE(slot) buffer##slot,

// The host stand-in has another way to say this.
#ifndef LK_THREADGROUP_VARIABLE
#define LK_THREADGROUP_VARIABLE threadgroup
#endif

#define LK_ENTRY_POINT(name, Arguments)                                                         \
  kernel void lk_##name(                                                                        \
      LK_EACH_SLOT(LK_BUFFER_PARAMETER) constant logitkit::msl::Arguments& args [[buffer(16)]], \
      uint group [[threadgroup_position_in_grid]], uint groups [[threadgroups_per_grid]],       \
      uint index [[thread_index_in_threadgroup]]) {                                             \
    LK_THREADGROUP_VARIABLE uint64_t                                                            \
        shared[logitkit::msl::kGroupThreads / logitkit::msl::kSimdLanes];                       \
    const logitkit::msl::Thread t = {                                                           \
        {LK_EACH_SLOT(LK_BUFFER_VALUE)}, shared, group, groups, static_cast<int>(index)};       \
    logitkit::msl::name(t, args);                                                               \
  }

LK_METAL_KERNELS(LK_ENTRY_POINT)
