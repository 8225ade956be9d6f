// The loss and gradient of a language model's logits, their speed beside that of memory, and what a
// bad label looks like.
#include <logitkit/logitkit.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>
#include <thread>
#include <vector>

namespace lk = logitkit;

namespace {

constexpr int64_t kTokens = 2048;
constexpr int64_t kVocabulary = 49152;

double median_ms(const std::function<void()>& job) {
  std::vector<double> times(9);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    job();
    time =
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

// The time for `threads` threads to call `part(begin, count)` on their shares of the logits.
double shared_ms(int threads, const std::function<void(int64_t, int64_t)>& part) {
  return median_ms([&] {
    std::vector<std::thread> workers(threads);
    for (int i = 0; i < threads; ++i) {
      const int64_t begin = kTokens * i / threads * kVocabulary;
      workers[i] = std::thread(part, begin, kTokens * (i + 1) / threads * kVocabulary - begin);
    }
    for (std::thread& worker : workers) worker.join();
  });
}

void run() {
  std::mt19937 random(0);
  std::normal_distribution<float> normal(0, 3);
  std::vector<float> draws(1000003);  // Drawing every logit would take longer than all the rest.
  for (float& draw : draws) draw = normal(random);
  std::vector<float> logits(kTokens * kVocabulary);
  for (size_t i = 0; i < logits.size(); ++i) logits[i] = draws[i % draws.size()];
  std::vector<int64_t> labels(kTokens);
  for (int64_t n = 0; n < kTokens; ++n) {
    const bool is_padding = n % 128 >= 124;
    labels[n] = is_padding ? -100 : static_cast<int64_t>(random() % kVocabulary);
  }

  lk::Context cpu;
  float loss = 0;
  std::vector<float> grad(logits.size());
  const lk::ConstView input = lk::view(logits, {kTokens, kVocabulary});
  const lk::ConstView target = lk::view(labels, {kTokens});
  const auto forward = [&] { lk::cross_entropy(cpu, input, target, lk::view(loss)); };
  const auto with_grad = [&] {
    lk::cross_entropy_with_grad(cpu, input, target, lk::view(loss), lk::view(grad, input.shape));
  };

  with_grad();
  std::printf("%d tokens (%d ignored) x %d classes in float32, %d threads, %s\n", int{kTokens},
              static_cast<int>(std::count(labels.begin(), labels.end(), -100)), int{kVocabulary},
              cpu.num_threads(), lk::info().simd_target.c_str());
  std::printf("loss %.6f; gradient %.3e at the first label, %g in an ignored row\n\n", loss,
              grad[labels[0]], grad.back());

  std::atomic<float> checksum = 0;  // So that the compiler keeps the reads.
  const double read = shared_ms(cpu.num_threads(), [&](int64_t begin, int64_t count) {
    float seen = 0;
    for (int64_t i = begin; i < begin + count; i += 16) seen = std::max(seen, logits[i]);
    checksum = seen;  // One float of each cache line brings the whole line.
  });
  const double copy = shared_ms(cpu.num_threads(), [&](int64_t begin, int64_t count) {
    std::memcpy(&grad[begin], &logits[begin], count * sizeof(float));
  });
  std::printf("loss              %6.1f ms   reading the logits %6.1f ms\n", median_ms(forward),
              read);
  std::printf("loss and gradient %6.1f ms   copying them       %6.1f ms\n\n", median_ms(with_grad),
              copy);

  labels[17] = -1;
  try {
    forward();
  } catch (const lk::IndexError& error) {
    std::printf("A bad label: %s\n", error.what());
  }
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
