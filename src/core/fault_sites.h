// What the host remembers of a call, so that it can word the error for a fault that a kernel
// reports, however much later that is read.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "logitkit/tensor.h"

namespace logitkit {

struct Fault;

// One argument of one call. Its strings are literals, which outlive the call.
struct FaultSite {
  void (*raise)(const Fault&) = nullptr;  // Words the message and throws.
  const char* op = nullptr;
  const char* argument = nullptr;
  Dims shape{};
  DType dtype{};
  bool has_ignore_index = false;
  bool names_step = false;  // Whether the message gives Fault::step.
  int64_t ignore_index = 0;
  int64_t bound = 0;
};

// A FaultRecord with its site looked up.
struct Fault {
  FaultSite site;
  int64_t position;
  int64_t value;
  int64_t detail;
  uint64_t step;
};

// The sites of deferred calls. They are never forgotten, because a captured graph may report at any
// later time. Equal sites share a number, so a loop of like calls adds nothing.
class FaultSites {
 public:
  int64_t number_of(const FaultSite& site);
  const FaultSite& operator[](int64_t number) const { return sites_[number]; }

 private:
  struct Order {
    bool operator()(const FaultSite& a, const FaultSite& b) const;
  };

  std::vector<FaultSite> sites_;
  std::map<FaultSite, int64_t, Order> numbers_;
};

}  // namespace logitkit
