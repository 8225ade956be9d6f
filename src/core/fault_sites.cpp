#include "core/fault_sites.h"

#include <algorithm>
#include <tuple>

namespace logitkit {

bool FaultSites::Order::operator()(const FaultSite& a, const FaultSite& b) const {
  const auto fields = [](const FaultSite& site) {
    return std::tuple(reinterpret_cast<uintptr_t>(site.raise), reinterpret_cast<uintptr_t>(site.op),
                      reinterpret_cast<uintptr_t>(site.argument), site.dtype, site.has_ignore_index,
                      site.names_step, site.ignore_index, site.bound);
  };
  if (fields(a) != fields(b)) return fields(a) < fields(b);
  return std::lexicographical_compare(a.shape.begin(), a.shape.end(), b.shape.begin(),
                                      b.shape.end());
}

int64_t FaultSites::number_of(const FaultSite& site) {
  if (const auto known = numbers_.find(site); known != numbers_.end()) return known->second;
  sites_.push_back(site);
  return numbers_[site] = std::ssize(sites_) - 1;
}

}  // namespace logitkit
