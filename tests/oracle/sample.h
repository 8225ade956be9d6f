// The specification of a draw in docs/decoding.md, written plainly, with a full sort.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "logitkit/export.h"
#include "logitkit/sample.h"

namespace logitkit::oracle {

LOGITKIT_API std::array<uint32_t, 4> philox(std::array<uint32_t, 4> counter,
                                            std::array<uint32_t, 2> key);

// Each token's integer weight after all filters. All are 0 if no token is left.
LOGITKIT_API std::vector<uint64_t> weights(const std::vector<double>& logits,
                                           const SampleRequest& request);

// -1 if no token has weight. `stream` is the row's number if rows share the seed, otherwise 0.
LOGITKIT_API int64_t draw(const std::vector<uint64_t>& weights, uint64_t seed, uint64_t step,
                          uint64_t stream);

// What the filters mean, in float64 and with no integer weights.
LOGITKIT_API std::vector<double> probabilities(const std::vector<double>& logits,
                                               const SampleRequest& request);

// All indices, from the largest value down: NaN first, and equal values by lowest index.
LOGITKIT_API std::vector<int64_t> ranking(const std::vector<double>& values);

}  // namespace logitkit::oracle
