// Results that wait to be written. Writing a finished row takes about as long as computing the next
// one's exponentials, and needs no arithmetic to speak of, so that loop writes it on the side.
#if defined(LOGITKIT_CPU_BACKLOG_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_BACKLOG_INL_H_
#undef LOGITKIT_CPU_BACKLOG_INL_H_
#else
#define LOGITKIT_CPU_BACKLOG_INL_H_
#endif

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Results that are factor * powers[i], and with kSpread less mass_factor * masses[i] + least_mass.
template <class Real>
struct Scaling {
  const Real* powers;
  const Real* masses;
  Real factor;
  Real mass_factor;
  Real least_mass;

  template <bool kSpread>
  HWY_INLINE Vec<Real> at(int64_t i) const {
    if constexpr (!kSpread) return splat(factor) * load(powers + i);
    const auto mass = hn::MulAdd(splat(mass_factor), load(masses + i), splat(least_mass));
    return hn::MulSub(splat(factor), load(powers + i), mass);
  }

  HWY_INLINE Scaling from(int64_t i) const {
    return {powers + i, masses + i, factor, mass_factor, least_mass};
  }
};

// A queue of Scalings, streamed past the cache.
template <class Real>
class Backlog {
 public:
  // Jobs start on a cache line, and their length is a multiple of this.
  static constexpr int64_t kGranule = 64;

  // It counts up to 0 from the end of its arrays, which leaves the loop one number to keep.
  struct Job {
    Scaling<Real> scaling;
    void* to;
    int64_t index;
  };

  // Works on the queue from inside a loop. It is a copy, so that it can stay in registers.
  template <class T, bool kSpread>
  class Writer {
   public:
    HWY_INLINE explicit Writer(Backlog& backlog) : backlog_(backlog), job_(backlog.current_) {}
    Writer(const Writer&) = delete;
    Writer& operator=(const Writer&) = delete;
    HWY_INLINE ~Writer() { backlog_.current_ = job_; }

    // Writes four vectors, and returns false if there were none left.
    HWY_INLINE bool operator()() {
      if (HWY_UNLIKELY(job_.index == 0)) {
        if (backlog_.next_ == backlog_.size_) return false;
        job_ = backlog_.jobs_[backlog_.next_++];
      }
      constexpr int64_t kN = kLanes<Real>;
      const auto at = [&](int64_t i) HWY_ATTR { return job_.scaling.template at<kSpread>(i); };
#pragma GCC unroll 2
      for (int64_t j = 0; j < 4 * kN; j += 2 * kN) {
        const int64_t i = job_.index + j;
        store_pair<true>({at(i), at(i + kN)}, static_cast<T*>(job_.to) + i);
      }
      job_.index += 4 * kN;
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
  void add(const Scaling<Real>& scaling, T* to, int64_t count) {
    if (count > 0) jobs_[size_++] = {scaling.from(count), to + count, -count};
  }

  template <class T, bool kSpread>
  void finish() {
    for (Writer<T, kSpread> writer(*this); writer();) {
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
