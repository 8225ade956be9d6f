// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011): random bits as a function of a counter.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace logitkit {

// The first two words, low word first, for the key `seed` and the counter (`low`, `high`).
LK_HOST_DEVICE uint64_t philox(uint64_t seed, uint64_t low, uint64_t high) {
  const auto lower = [](uint64_t word) { return static_cast<uint32_t>(word); };
  const auto upper = [](uint64_t word) { return static_cast<uint32_t>(word >> 32); };
  uint32_t key[2] = {lower(seed), upper(seed)};
  uint32_t words[4] = {lower(low), upper(low), lower(high), upper(high)};
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words[0] = upper(second) ^ words[1] ^ key[0];
    words[1] = lower(second);
    words[2] = upper(first) ^ words[3] ^ key[1];
    words[3] = lower(first);
    key[0] += 0x9E3779B9;
    key[1] += 0xBB67AE85;
  }
  return uint64_t{words[1]} << 32 | words[0];
}

}  // namespace logitkit
