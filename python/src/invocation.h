// One call from Python: reads its arrays, picks the calling thread's context for their device, and
// runs the operator without Python's lock.
#pragma once

#include <optional>
#include <string_view>

#include "logitkit/context.h"
#include "logitkit/cross_entropy.h"
#include "module.h"

namespace logitkit::python {

// The same text at an address that lasts, as a deferred error needs of an operator's name.
const char* lasting_name(std::string_view name);

class Invocation {
 public:
  // `op` is a literal or a lasting_name.
  explicit Invocation(const char* op) : op_(op) {}

  // The first array that is read decides the device, and whose threads are used.
  ConstView input(const char* name, nb::handle array);
  View output(const char* name, nb::handle array);

  // These take None too.
  std::optional<ConstView> optional_input(const char* name, nb::handle array);
  std::optional<View> optional_output(const char* name, nb::handle array);

  // A Python float or int, or an array.
  NumberOrView number_or_input(const char* name, nb::handle value);

  // For autograd's backward: ids are guarded, but the forward call has reported the bad ones.
  void discard_faults() { discards_faults_ = true; }

  // Calls `operation(context)`.
  template <class Operation>
  void run(const Operation& operation) const {
    const Lease lease(*this);
    const nb::gil_scoped_release unlocked;
    operation(lease.context);
  }

 private:
  struct Lease {
    explicit Lease(const Invocation& invocation);
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease();

    Context& context;
  };

  View read(const char* name, nb::handle array, bool to_write);

  const char* op_;
  std::optional<Device> device_;
  bool from_torch_ = false;
  bool discards_faults_ = false;
};

}  // namespace logitkit::python
