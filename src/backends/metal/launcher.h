// The host's launcher, with its failures turned into exceptions.
#pragma once

#include <cstddef>
#include <memory>

#include "core/memory.h"
#include "logitkit/c_api.h"
#include "logitkit/context.h"

namespace logitkit::metal {

class Launcher {
 public:
  struct Deallocate {
    void operator()(void* buffer) const { host.deallocate(host.user_data, buffer); }
    lk_metal_launcher host;
  };
  using Buffer = std::unique_ptr<void, Deallocate>;

  // Throws ValueError if `host` is null or lacks a function.
  explicit Launcher(const lk_metal_launcher* host);

  void compile() const;
  void launch(const lk_metal_dispatch& dispatch) const;
  // Throws std::bad_alloc.
  Buffer allocate(size_t bytes) const;
  Allocator allocator() const;
  void upload(Memory<void> to, const void* from, size_t bytes) const;
  void download(void* to, Memory<const void> from, size_t bytes) const;

 private:
  lk_metal_launcher host_;
};

}  // namespace logitkit::metal
