// Small calls that between them launch every kernel, each made on a device and on the CPU.
#include <cmath>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "backends/metal/metal_backend.h"
#include "core/text.h"
#include "logitkit/logitkit.h"
#include "rules/number.h"

namespace logitkit::metal {
namespace {

constexpr int64_t kRows = 5;
// One thread takes the first row, a SIMD group the second, and several groups share the third.
constexpr int64_t kWidths[] = {7, 300, 20483};

// The tensors of one case on one device, and what the case wrote. It is also the fused head's
// matmul, which gives fixed numbers, since it is the kernels around it that are tested.
class Bench final : public Matmul {
 public:
  explicit Bench(Context& on)
      : context(on), backend_(*runtime_of(on).backend), allocator_(backend_.allocator()) {}

  ConstView floats(const Dims& shape, DType dtype = DType::kFloat32) {
    return tensor(shape, dtype, waves(element_count(shape)));
  }

  // Its first four rows have a NaN, a +inf, a -inf, and two equal maxima.
  ConstView awkward_floats(int64_t width) {
    std::vector<double> values = waves(kRows * width);
    values[width / 2] = NAN;
    values[width + 1] = INFINITY;
    values[2 * width + 3] = -INFINITY;
    values[3 * width + 2] = values[4 * width - 1] = 9;
    return tensor({kRows, width}, DType::kFloat32, values);
  }

  ConstView ids(const std::vector<double>& values, DType dtype = DType::kInt64) {
    return tensor({std::ssize(values)}, dtype, values);
  }

  View output(const Dims& shape, DType dtype = DType::kFloat32) {
    return outputs_.emplace_back(
        tensor(shape, dtype, std::vector<double>(element_count(shape), 77)));
  }

  // A number that a call returned, or an element of an output.
  struct Result {
    double value;
    DType dtype;
  };

  void note(double value) { results_.push_back({value, DType::kFloat32}); }

  const std::vector<Result>& results() {
    for (const View& view : outputs_) {
      std::vector<char> bytes(element_count(view.shape) * dtype_size(view.dtype));
      backend_.download(bytes.data(), memory_of(view), bytes.size(), nullptr);
      for (int64_t i = 0; i < element_count(view.shape); ++i) {
        results_.push_back({load_number({{bytes.data(), 0}, view.dtype}, i), view.dtype});
      }
    }
    return results_;
  }

  bool supports(DType operands, DType out) const override { return operands == out; }

  void multiply(const Product& product) override {
    const View& out = product.out;
    for (int64_t row = 0; row < out.shape[0]; ++row) {
      upload(memory_of(out).plus_bytes(row * out.strides[0] * dtype_size(out.dtype)), out.dtype,
             waves(out.shape[1]));
    }
  }

  Context& context;

 private:
  std::vector<double> waves(int64_t count) {
    std::vector<double> values(count);
    for (double& value : values) value = 4 * std::sin(phase_ += 0.7);
    return values;
  }

  void upload(Memory<void> to, DType dtype, const std::vector<double>& values) {
    const size_t size = dtype_size(dtype);
    std::vector<char> bytes(values.size() * size);
    for (size_t i = 0; i < values.size(); ++i) {
      if (is_float(dtype)) {
        store_float(bytes.data(), dtype, static_cast<int64_t>(i), values[i]);
      } else {
        const auto integer = static_cast<int64_t>(values[i]);
        std::memcpy(&bytes[i * size], &integer, size);
      }
    }
    backend_.upload(to, bytes.data(), bytes.size(), nullptr);
  }

  // It starts at an offset, which tests the launcher's copies too.
  View tensor(const Dims& shape, DType dtype, const std::vector<double>& values) {
    constexpr int64_t kOffset = 16;
    Buffer& buffer = buffers_.emplace_back(nullptr, allocator_.deallocate);
    buffer.reset(allocator_.allocate(kOffset + values.size() * dtype_size(dtype)));
    if (!buffer) throw std::bad_alloc();
    upload({buffer.get(), kOffset}, dtype, values);
    return {buffer.get(), dtype, shape, contiguous_strides(shape), context.device(), kOffset};
  }

  using Buffer = std::unique_ptr<void, decltype(Allocator::deallocate)>;

  Backend& backend_;
  Allocator allocator_;
  double phase_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<View> outputs_;
  std::vector<Result> results_;
};

// Each case makes its tensors in separate statements or in a braced list, which fixes their order.
void losses(Bench& b) {
  for (const int64_t width : kWidths) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      const ConstView in[] = {b.floats({kRows, width}, dtype), b.ids({6, -100, 0, 3, 3})};
      const View out[] = {b.output({}), b.output({kRows, width}, dtype)};
      cross_entropy_with_grad(b.context, in[0], in[1], out[0], out[1],
                              {.label_smoothing = 0.1, .softcap = 3, .z_loss = 1e-3},
                              static_cast<double>(width));
    }
  }
}

void nan_and_infinities(Bench& b) {
  for (const int64_t width : kWidths) {
    const ConstView logits = b.awkward_floats(width);
    const ConstView targets = b.ids({0, 0, 0, 2, 5}, DType::kInt32);
    const View values = b.output({kRows});
    max(b.context, logits, values, b.output({kRows}, DType::kInt64), 1);
    count_nan(b.context, logits, b.output({}, DType::kInt64));
    log_softmax(b.context, logits, b.output(logits.shape));
    token_logprobs(b.context, logits, targets, {b.output({kRows}), b.output({kRows})});
    cross_entropy(b.context, logits, targets, b.output({kRows}), {.reduction = Reduction::kNone});
    const Comparison found =
        compare(b.context, logits, b.floats(logits.shape), {.atol = 1, .rtol = 0.5});
    for (const int64_t count : {found.mismatch_count, found.nan_count, found.inf_count}) {
      b.note(static_cast<double>(count));
    }
  }
}

void lookups(Bench& b) {
  const ConstView ids = b.ids({3, 0, 3, 4, 3}, DType::kUInt32);
  for (const int64_t width : {kWidths[0], kWidths[1]}) {
    const ConstView table = b.floats({kRows, width});
    embedding(b.context, ids, table, b.output(table.shape));
    embedding_backward(b.context, ids, table, b.output(table.shape));
  }
  const ConstView in[] = {b.ids({4, 1}), b.floats({2})};
  topk_backward(b.context, in[0], in[1], b.output({6}));
}

void masks(Bench& b) {
  std::vector<double> mask(kWidths[2]);
  for (size_t i = 0; i < mask.size(); i += 3) mask[i] = 1;
  const ConstView in[] = {b.floats({kWidths[2]}), b.ids(mask, DType::kUInt8)};
  masked_select(b.context, in[0], in[1], b.output({ceil_div(kWidths[2], 3)}));
}

void fused_head(Bench& b) {
  const ConstView in[] = {b.floats({kRows, 4}), b.floats({9, 4}), b.ids({8, -100, 0, 3, 3})};
  const View out[] = {b.output({}), b.output({kRows, 4})};
  linear_cross_entropy_with_grad(b.context, in[0], in[1], in[2], out[0], {.input = out[1]}, {},
                                 {.matmul = &b});
}

void bad_id(Bench& b) {
  std::vector<double> ids(kWidths[2]);
  ids[20000] = 5;
  ids[9001] = 4e9;
  const ConstView in[] = {b.ids(ids), b.floats({kRows, 1})};
  try {
    embedding(b.context, in[0], in[1], b.output({kWidths[2], 1}));
    b.note(-1);
  } catch (const IndexError& error) {
    b.note(static_cast<double>(error.facts().position.at(0)));
  }
}

// This finds a broken kernel. The accuracy of a working one is the test suite's concern.
bool agrees(const Bench::Result& actual, double expected) {
  if (std::isnan(expected)) return std::isnan(actual.value);
  if (std::isinf(expected) || !is_float(actual.dtype)) return actual.value == expected;
  return std::abs(actual.value - expected) <=
         (dtype_size(actual.dtype) == 2 ? 1e-2 : 2e-5) * (1 + std::abs(expected));
}

}  // namespace

void run_self_test(Context& device) {
  constexpr std::pair<const char*, void (*)(Bench&)> kCases[] = {
      {"a bad id", bad_id}, {"the loss", losses}, {"NaN and infinities", nan_and_infinities},
      {"lookups", lookups}, {"a mask", masks},    {"the fused head", fused_head}};
  Context cpu({.num_threads = 1});
  for (const auto& [name, run] : kCases) {
    Bench on_device(device);
    Bench on_cpu(cpu);
    run(on_device);
    run(on_cpu);
    const std::vector<Bench::Result>& actual = on_device.results();
    const std::vector<Bench::Result>& expected = on_cpu.results();
    for (size_t i = 0; i < expected.size(); ++i) {
      if (agrees(actual[i], expected[i].value)) continue;
      throw DeviceError({.op = "metal", .argument = "device"},
                        text("in the case of ", name, ", result ", i, " is ", actual[i].value,
                             ", but the CPU gives ", expected[i].value, "."));
    }
  }
}

}  // namespace logitkit::metal
