// Results that wait to be written. Writing a finished row takes about as long as computing the next
// one's exponentials, and needs no arithmetic to speak of, so that loop writes it on the side.
#if defined(LOGITKIT_CPU_BACKLOG_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_BACKLOG_INL_H_
#undef LOGITKIT_CPU_BACKLOG_INL_H_
#else
#define LOGITKIT_CPU_BACKLOG_INL_H_
#endif

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// A queue of jobs "to[i] = factor * from[i]", streamed past the cache.
template <class Real>
class Backlog {
 public:
  // Jobs start on a cache line, and their length is a multiple of this.
  static constexpr int64_t kGranule = 64;

  struct Job {
    const Real* from;
    const Real* end;
    void* to;
    Real factor;
  };

  // Works on the queue from inside a loop. It is a copy, so that it can stay in registers.
  template <class T>
  class Writer {
   public:
    HWY_INLINE explicit Writer(Backlog& backlog) : backlog_(backlog), job_(backlog.current_) {}
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    HWY_INLINE ~Writer() { backlog_.current_ = job_; }

    // Writes four vectors, and returns false if there were none left.
    HWY_INLINE bool operator()() {
      if (HWY_UNLIKELY(job_.from == job_.end)) {
        if (backlog_.next_ == backlog_.size_) return false;
        job_ = backlog_.jobs_[backlog_.next_++];
      }
      constexpr int64_t kN = kLanes<Real>;
      const auto factor = splat(job_.factor);
      T* to = static_cast<T*>(job_.to);
#pragma GCC unroll 2
      for (int64_t i = 0; i < 4 * kN; i += 2 * kN) {
        const auto x = load_pair(job_.from + i);
        store_pair<true>({factor * x.first, factor * x.second}, to + i);
      }
      job_.from += 4 * kN;
      job_.to = to + 4 * kN;
      return true;
    }

   private:
    Backlog& backlog_;
    Job job_;
  };

  void clear() {
    current_ = {};
    next_ = size_ = 0;
  }

  bool has_room_for(int jobs) const { return size_ + jobs <= kCapacity; }

  template <class T>
  void add(const Real* from, T* to, int64_t count, Real factor) {
    if (count > 0) jobs_[size_++] = {from, from + count, to, factor};
  }

  template <class T>
  void finish() {
    for (Writer<T> writer(*this); writer();) {
    }
    clear();
  }

 private:
  static constexpr int kCapacity = 128;

  Job jobs_[kCapacity];
  Job current_;
  int next_;
  int size_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
