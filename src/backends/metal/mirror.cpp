#include "backends/metal/mirror.h"

#include <utility>

namespace logitkit::metal {
namespace {

// A copy is as aligned as its operand, up to this. It is also that much longer, so that even the
// copy of an empty operand has an element.
constexpr int64_t kAlignment = 16;

}  // namespace

void Mirror::add(FaultSink& sink) {
  if (sink.block != nullptr) device_faults_ = std::exchange(sink.block, {&faults_, 0});
}

void Mirror::download() {
  const auto order = [](const Operand& operand) {
    return std::pair(reinterpret_cast<uintptr_t>(*operand.buffer), operand.begin);
  };
  std::sort(operands_.begin(), operands_.end(),
            [&](const Operand& a, const Operand& b) { return order(a) < order(b); });
  for (auto first = operands_.begin(), last = first; first != operands_.end(); first = last) {
    const void* const buffer = *first->buffer;
    const int64_t begin = first->begin;
    int64_t end = begin;
    for (; last != operands_.end() && *last->buffer == buffer && last->begin <= end; ++last) {
      end = std::max(end, last->end);
    }
    std::unique_ptr<char[]> memory(new char[end - begin + 2 * kAlignment]);
    char* const copy = copies_.emplace_back(std::move(memory)).get() + (begin & (kAlignment - 1));
    runtime_.backend->download(copy, {buffer, begin}, end - begin, runtime_.stream);
    for (auto operand = first; operand != last; ++operand) {
      operand->on_device = {buffer, operand->begin};
      operand->on_host = copy + (operand->begin - begin);
      *operand->buffer = copy;
      *operand->offset -= begin;
    }
  }
}

void Mirror::upload() {
  Backend& device = *runtime_.backend;
  for (const Operand& operand : operands_) {
    if (!operand.is_written) continue;
    device.upload(operand.on_device, operand.on_host, operand.end - operand.begin, runtime_.stream);
  }
  if (faults_.owner == 0) return;
  FaultBlock earlier;
  device.download(&earlier, device_faults_, sizeof earlier, runtime_.stream);
  if (earlier.owner == 0) device.upload(device_faults_, &faults_, sizeof faults_, runtime_.stream);
}

}  // namespace logitkit::metal
