#include "sample.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <map>
#include <numeric>

namespace logitkit::oracle {
namespace {

// The logits after the mask, the bias and the penalties, computed in Real.
template <class Real>
std::vector<double> edited(const std::vector<double>& logits, const SampleRequest& request) {
  std::vector<Real> z(logits.begin(), logits.end());
  for (size_t i = 0; request.allowed && i < z.size(); ++i) {
    const bool allowed =
        i / 32 < request.allowed->size() && ((*request.allowed)[i / 32] >> i % 32 & 1);
    if (!allowed) z[i] = -INFINITY;
  }
  std::map<int64_t, Real> biases;
  for (const TokenBias& entry : request.logit_bias) biases[entry.id] = entry.bias;
  for (const auto& [id, bias] : biases) z[id] += bias;

  std::map<int64_t, int> counts;
  for (const int64_t id : request.prompt_ids) {
    if (id < std::ssize(z)) counts[id] += 0;
  }
  for (const int64_t id : request.output_ids.value_or(std::span<const int64_t>())) ++counts[id];
  const auto repetition = static_cast<Real>(request.repetition_penalty);
  for (const auto& [id, count] : counts) {
    z[id] = z[id] > 0 ? z[id] / repetition : z[id] * repetition;
    if (count == 0) continue;
    z[id] -= static_cast<Real>(request.frequency_penalty) * static_cast<Real>(count);
    z[id] -= static_cast<Real>(request.presence_penalty);
  }
  return {z.begin(), z.end()};
}

float unrounded_weight(float logit, float max, float rate) {
  const float t = std::max((logit - max) * rate, -42.0F);
  const float n = std::nearbyint(t);
  const float f = t - n;
  float p = 0x1.5bba14p-10F;
  for (const float c : {0x1.3cea88p-7F, 0x1.c6b752p-5F, 0x1.ebf9bcp-3F, 0x1.62e42ap-1F, 1.0F}) {
    p = p * f + c;
  }
  return std::ldexp(p, static_cast<int>(n) + 40);
}

size_t kept_by_top_k(const SampleRequest& request, size_t size) {
  if (static_cast<float>(request.temperature) == 0) return 1;
  return request.top_k > 0 ? std::min<size_t>(request.top_k, size) : size;
}

}  // namespace

std::array<uint32_t, 4> philox(std::array<uint32_t, 4> counter, std::array<uint32_t, 2> key) {
  for (int round = 0; round < 10; ++round) {
    const uint64_t a = 0xD2511F53ULL * counter[0];
    const uint64_t b = 0xCD9E8D57ULL * counter[2];
    counter = {static_cast<uint32_t>(b >> 32) ^ counter[1] ^ key[0], static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter[3] ^ key[1], static_cast<uint32_t>(a)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return counter;
}

std::vector<int64_t> ranking(const std::vector<double>& values) {
  std::vector<int64_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
    return values[a] > values[b] || (std::isnan(values[a]) && !std::isnan(values[b]));
  });
  return order;
}

std::vector<uint64_t> weights(const std::vector<double>& logits, const SampleRequest& request) {
  constexpr double kSlack = 1 - 0x1p-21;
  const std::vector<double> z = edited<float>(logits, request);
  std::vector<int64_t> order = ranking(z);
  std::vector<uint64_t> result(z.size());
  const auto max = static_cast<float>(z[order[0]]);
  if (std::isinf(max)) return result;
  order.resize(kept_by_top_k(request, z.size()));

  const double temperature = static_cast<float>(request.temperature);
  const auto rate = static_cast<float>(
      temperature == 0 ? 1
                       : std::clamp<double>(1.4426950408889634 / temperature, FLT_MIN, FLT_MAX));
  const auto unrounded = [&](int64_t i) {
    return unrounded_weight(static_cast<float>(z[i]), max, rate);
  };
  const auto weight = [&](int64_t i) { return static_cast<uint64_t>(std::llrint(unrounded(i))); };
  uint64_t need = 0;
  for (const int64_t i : order) need += weight(i);
  if (const double top_p = static_cast<float>(request.top_p); top_p < 1) {
    need =
        static_cast<uint64_t>(std::max(1.0, std::ceil(top_p * kSlack * static_cast<double>(need))));
  }
  const auto lightest = static_cast<float>(static_cast<float>(request.min_p) * kSlack * 0x1p40);
  uint64_t reached = 0;
  for (size_t place = 0; reached < need; ++place) {
    const int64_t i = order[place];
    reached += weight(i);
    if (unrounded(i) >= lightest) result[i] = weight(i);
  }
  return result;
}

int64_t draw(const std::vector<uint64_t>& weights, uint64_t seed, uint64_t step, uint64_t stream) {
  const auto low = [](uint64_t word) { return static_cast<uint32_t>(word); };
  const auto words = philox({low(step), low(step >> 32), low(stream), low(stream >> 32)},
                            {low(seed), low(seed >> 32)});
  const __uint128_t random = uint64_t{words[1]} << 32 | words[0];
  const uint64_t total = std::accumulate(weights.begin(), weights.end(), uint64_t{0});
  uint64_t running = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    running += weights[i];
    if (running > random * total >> 64) return static_cast<int64_t>(i);
  }
  return -1;
}

std::vector<double> probabilities(const std::vector<double>& logits, const SampleRequest& request) {
  const std::vector<double> z = edited<double>(logits, request);
  std::vector<int64_t> order = ranking(z);
  order.resize(kept_by_top_k(request, z.size()));
  const auto power = [&](int64_t i) {
    return i == order[0] ? 1 : std::exp((z[i] - z[order[0]]) / request.temperature);
  };
  double total = 0;
  for (const int64_t i : order) total += power(i);
  std::vector<double> result(z.size());
  double kept = 0;
  for (const int64_t i : order) {
    if (kept >= request.top_p * total || power(i) < request.min_p) break;
    kept += result[i] = power(i);
  }
  for (double& share : result) share /= kept;
  return result;
}

}  // namespace logitkit::oracle
