#include "cpu/driver.h"

#include <cstdlib>
#include <cstring>

namespace logitkit::cpu {
namespace {

class Driver final : public DeviceDriver {
 public:
  ControlBlock* control() override { return &control_; }
  void enter() override {}
  void leave() noexcept override {}
  bool is_capturing(void* /*stream*/) override { return false; }

  void download(void* to, const void* from, size_t bytes, void* /*stream*/) override {
    std::memcpy(to, from, bytes);
  }
  void upload(void* to, const void* from, size_t bytes, void* /*stream*/) override {
    std::memcpy(to, from, bytes);
  }
  void zero(void* memory, size_t bytes, void* /*stream*/) override {
    std::memset(memory, 0, bytes);
  }

 private:
  ControlBlock control_{};
};

}  // namespace

std::unique_ptr<DeviceDriver> make_driver() { return std::make_unique<Driver>(); }

Allocator default_allocator() {
  return {[](size_t bytes) { return std::malloc(bytes); }, [](void* memory) { std::free(memory); }};
}

}  // namespace logitkit::cpu
