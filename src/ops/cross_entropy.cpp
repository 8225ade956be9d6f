#include "ops/cross_entropy.h"

#include <cmath>
#include <limits>
#include <string>

#include "core/overlap.h"
#include "core/text.h"
#include "ops/axis.h"
#include "ops/id_error.h"
#include "rules/number.h"

namespace logitkit {
namespace {

// Scales and caps are used in float, where their product and quotient must stay normal numbers.
constexpr double kSmallestFactor = 1e-18;
constexpr double kLargestFactor = 1e18;

void raise_bad_target(const Fault& fault) {
  const int64_t classes = fault.site.bound;
  raise_id_error(fault,
                 text("the ", classes, classes == 1 ? " class" : " classes", " [0, ", classes, ")"),
                 ignore_index_advice(fault, "labels"));
}

void require(const Call& call, bool holds, const char* name, double value, const char* rule) {
  if (!holds) call.fail(name, value, text(name, " is ", value, ", but must be ", rule, "."));
}

void check_options(const Call& call, const CrossEntropyOptions& options) {
  check_reduction(call, options.reduction, options.normalizer.has_value());
  check_share(call, "label_smoothing", options.label_smoothing);
  check_factor(call, "logit_scale", options.logit_scale);
  require(call, options.z_loss >= 0 && std::isfinite(options.z_loss), "z_loss", options.z_loss,
          "finite and at least 0");
}

[[noreturn]] void refuse_target_shape(const Call& call, const CrossEntropyRequest& request,
                                      int axis) {
  const Dims& shape = request.input.shape;
  const ConstView& target = request.target;
  const Dims positions = without_axis(shape, axis);
  const int last = shape.size() - 1;
  const bool fits_last_axis = axis != last && target.shape == without_axis(shape, last);
  std::string why = text("target has shape ", target.shape, ", but ", request.input_name, " ",
                         shape, " with its classes on axis ", axis, " needs ");
  if (is_float(target.dtype)) {
    why += text(shape, ": target is ", target.dtype,
                ", so it was read as soft labels (probabilities). For class ids or a mask, convert "
                "it to an integer type of shape ",
                fits_last_axis ? target.shape : positions, ".");
  } else {
    why += text(positions, ".");
    if (target.shape == shape) why += " For one-hot or soft labels, convert it to a float type.";
  }
  if (fits_last_axis) why += " If the classes are on the last axis, pass dim=-1.";
  call.fail("target", text(target.shape), why);
}

void check_slice(const Call& call, const VocabularySlice& slice, const char* name,
                 int64_t classes) {
  if (classes == 0) {
    call.fail(name, classes, text(name, " has no classes, but every rank needs at least one."));
  }
  if (slice.start < 0 || slice.vocab_size < classes || slice.start > slice.vocab_size - classes) {
    call.fail("vocab_start", slice.start,
              text("vocab_start is ", slice.start, " and ", name, " has ", classes,
                   " classes, which do not fit in a vocab_size of ", slice.vocab_size, "."));
  }
}

// Returns the class axis.
int check_logits_and_target(const Call& call, const CrossEntropyRequest& request,
                            const CrossEntropyOptions& options) {
  const char* name = request.input_name;
  const ConstView& input = request.input;
  const ConstView& target = request.target;
  call.check_view(name, input);
  call.check_float(name, input);
  if (input.rank() == 0) {
    call.fail(name, text(input.shape), text(name, " has shape (), but needs a class axis."));
  }
  const int axis = call.check_axis(name, input, options.dim.value_or(input.rank() > 1 ? 1 : 0));
  const Dims positions = without_axis(input.shape, axis);
  if (input.shape[axis] == 0 && element_count(positions) > 0) {
    call.fail(name, text(input.shape),
              text(name, " has shape ", input.shape, ", with no classes on axis ", axis, "."));
  }

  call.check_view("target", target);
  if (!is_integer(target.dtype) && !is_float(target.dtype)) {
    call.fail<TypeError>("target", text(target.dtype),
                         text("target is ", target.dtype,
                              ", but must have an integer type (classes) or a float type "
                              "(probabilities)."));
  }
  // PyTorch also takes a single row's class as a tensor of shape (1).
  const bool lone_class = input.rank() == 1 && target.shape == Dims{1};
  if (is_float(target.dtype) ? target.shape != input.shape
                             : target.shape != positions && !lone_class) {
    refuse_target_shape(call, request, axis);
  }

  const VocabularySlice* slice = request.slice;
  if (slice != nullptr) check_slice(call, *slice, name, input.shape[axis]);
  if (options.weight) {
    call.check_view("weight", *options.weight);
    call.check_float("weight", *options.weight);
    call.check_shape("weight", *options.weight,
                     {slice != nullptr ? slice->vocab_size : input.shape[axis]});
  }
  return axis;
}

void check_dense_stats(const Call& call, const ConstView& stats) {
  if (is_contiguous(stats)) return;
  call.fail("stats", text(stats.strides),
            text("stats has strides ", stats.strides, ", but must be dense and row-major."));
}

void state_outputs(const Call& call, CrossEntropyRequest& request, const Dims& positions,
                   const Dims& loss_shape) {
  if (request.loss)
    request.loss = call.float_output("loss", *request.loss, request.input.dtype, loss_shape);
  const DType real = real_dtype(request.input.dtype);
  const Dims stats_shape{request.slice != nullptr ? kSliceStats : kCrossEntropyStats,
                         element_count(positions)};
  if (request.stats_out) {
    request.stats_out = call.output("stats", *request.stats_out, real, stats_shape);
    check_dense_stats(call, *request.stats_out);
  }
  if (request.stats_in) {
    call.check_tensor("stats", *request.stats_in, real, stats_shape);
    check_dense_stats(call, *request.stats_in);
  }
  CrossEntropyGrads& grads = request.grads;
  if (grads.input) grads.input = call.output_like(request.grad_name, *grads.input, request.input);
  if (grads.target) {
    if (!is_float(request.target.dtype)) {
      call.fail<TypeError>("target", text(request.target.dtype),
                           text("target is ", request.target.dtype,
                                ", and only a target of probabilities has a gradient."));
    }
    grads.target = call.output_like("target_grad", *grads.target, request.target);
  }
}

void check_no_overlap(const Call& call, const CrossEntropyRequest& request,
                      const CrossEntropyOptions& options) {
  const Named input{request.input_name, request.input};
  const Named loss{"loss", request.loss};
  const Named grad{request.grad_name, request.grads.input};
  const Named target_grad{"target_grad", request.grads.target};
  const Named stats{"stats", request.stats_out};
  const std::initializer_list<Named> read_only = {
      {"target", request.target},
      {"weight", options.weight},
      {"stats", request.stats_in},
      {"upstream", tensor_in(request.upstream)},
      {"normalizer", tensor_in(options.normalizer.value_or(0.0))}};
  const auto check = [&](const Named& output, std::initializer_list<Named> others) {
    if (!output.view) return;
    call.check_apart(output.name, *output.view, others);
    call.check_apart(output.name, *output.view, read_only);
  };
  check(loss, {input, grad, target_grad, stats});
  check(stats, {input, grad, target_grad});
  check(target_grad, {input, grad});
  if (grad.view && is_same_view(*grad.view, request.input)) {
    check(grad, {});
  } else {
    check(grad, {input});
  }
}

template <class Void>
AxisTensor<Void> class_tensor(const std::optional<BasicView<Void>>& view, int axis) {
  if (!view) return {};
  return {memory_of(*view), view->dtype, axis < 0 ? 0 : view->strides[axis]};
}

}  // namespace

void check_factor(const Call& call, const char* name, double value) {
  require(call, value > 0, name, value, "above 0");
  require(call, value >= kSmallestFactor && value <= kLargestFactor, name, value,
          "in [1e-18, 1e18]");
}

void check_share(const Call& call, const char* name, double value) {
  require(call, value >= 0 && value <= 1, name, value, "in [0, 1]");
}

double checked_softcap(const Call& call, const char* name, std::optional<double> softcap) {
  if (!softcap || *softcap == std::numeric_limits<double>::infinity()) return 0;
  check_factor(call, name, *softcap);
  return *softcap;
}

// With the scale s, the cap c and the temperature t:
// c tanh(s x / c) / t = (c / t) tanh((s / t) x / (c / t)).
void fold_temperature(const Call& call, double temperature, double& logit_scale, double& softcap) {
  logit_scale /= temperature;
  softcap /= temperature;
  check_factor(call, "logit_scale / temperature", logit_scale);
  if (softcap != 0) check_factor(call, "softcap / temperature", softcap);
}

void check_reduction(const Call& call, Reduction reduction, bool has_normalizer) {
  if (reduction > Reduction::kSum) {
    const auto number = static_cast<int64_t>(reduction);
    call.fail("reduction", number, text("reduction is ", number, ", which is no Reduction."));
  }
  if (has_normalizer && reduction != Reduction::kMean) {
    const char* name = reduction == Reduction::kSum ? "sum" : "none";
    call.fail("normalizer", name,
              text("normalizer replaces the mean's denominator, but reduction is \"", name,
                   "\". Pass reduction=\"mean\" or drop the normalizer."));
  }
}

NumberSource normalizer_source(const Call& call, const NumberOrView& normalizer) {
  const NumberSource source = number_source(call, "normalizer", normalizer);
  const std::optional<ConstView> tensor = tensor_in(normalizer);
  if (!tensor) {
    require(call, source.value >= 0, "normalizer", source.value, "at least 0");
  } else if (element_count(tensor->shape) != 1) {
    call.fail("normalizer", text(tensor->shape),
              text("normalizer has shape ", tensor->shape, ", but must be one number."));
  }
  return source;
}

std::optional<ConstView> tensor_in(const NumberOrView& number) {
  const auto* tensor = std::get_if<ConstView>(&number);
  return tensor != nullptr ? std::optional(*tensor) : std::nullopt;
}

NumberSource number_source(const Call& call, const char* name, const NumberOrView& number) {
  const auto* tensor = std::get_if<ConstView>(&number);
  if (tensor == nullptr) return {.value = std::get<double>(number)};
  call.check_view_anywhere(name, *tensor);
  if (!is_integer(tensor->dtype)) call.check_float(name, *tensor);
  const NumberSource source{.data = memory_of(*tensor), .dtype = tensor->dtype};
  if (tensor->device == Device{} && element_count(tensor->shape) == 1) {
    return {.value = load_number(source)};
  }
  call.check_view(name, *tensor);
  return source;
}

Dims upstream_strides(const Call& call, const NumberOrView& upstream, const Dims& loss_shape) {
  const std::optional<ConstView> tensor = tensor_in(upstream);
  if (!tensor || element_count(tensor->shape) == 1) return {};
  const std::optional<Dims> strides = broadcast_strides(*tensor, loss_shape);
  if (!strides) {
    call.fail("upstream", text(tensor->shape),
              text("upstream has shape ", tensor->shape,
                   ", which does not broadcast to the loss's shape ", loss_shape, "."));
  }
  call.check_float("upstream", *tensor);
  return *strides;
}

Reduction parse_reduction(const char* op, std::string_view name) {
  if (name == "mean") return Reduction::kMean;
  if (name == "sum") return Reduction::kSum;
  if (name == "none") return Reduction::kNone;
  throw ValueError({.op = op, .argument = "reduction", .value = std::string(name)},
                   text("reduction is \"", name, R"(", but must be "none", "mean" or "sum".)"));
}

CrossEntropyProblem plan_cross_entropy(Call& call, CrossEntropyRequest& request,
                                       const CrossEntropyOptions& options) {
  check_options(call, options);
  const double softcap = checked_softcap(call, "softcap", options.softcap);
  const int axis = check_logits_and_target(call, request, options);
  const ConstView& input = request.input;
  const ConstView& target = request.target;
  const bool soft = is_float(target.dtype);
  const bool per_position = options.reduction == Reduction::kNone;
  const Dims positions = without_axis(input.shape, axis);
  const Dims loss_shape = per_position ? positions : Dims{};
  state_outputs(call, request, positions, loss_shape);

  CrossEntropyProblem problem{
      .num_classes = input.shape[axis],
      .classes_are_inner = is_inner_axis(input, axis),
      .logits = class_tensor<const void>(input, axis),
      .target = class_tensor<const void>(target, soft ? axis : -1),
      .weight = class_tensor(options.weight, 0),
      .loss = class_tensor(request.loss, -1),
      .grad = class_tensor(request.grads.input, axis),
      .target_grad = class_tensor(request.grads.target, axis),
      .stats_out = request.stats_out ? memory_of(*request.stats_out) : nullptr,
      .stats_in = request.stats_in ? memory_of(*request.stats_in) : nullptr,
      .upstream = number_source(call, "upstream", request.upstream),
      .normalizer =
          options.normalizer ? normalizer_source(call, *options.normalizer) : NumberSource{},
      .has_normalizer = options.normalizer.has_value(),
      .reduction = options.reduction,
      .smoothing = options.label_smoothing,
      .logit_scale = options.logit_scale,
      .softcap = softcap,
      .z_loss = options.z_loss};
  if (request.slice != nullptr) problem.slice = *request.slice;
  const auto position_strides = [&](const std::optional<View>& view) {
    return view ? without_axis(view->strides, axis) : Dims{};
  };
  problem.positions = fold_layout<CrossEntropyProblem::kOperands>(
      positions, {without_axis(input.strides, axis),
                  soft ? without_axis(target.strides, axis) : target.strides,
                  request.loss ? request.loss->strides : Dims{},
                  upstream_strides(call, request.upstream, loss_shape),
                  position_strides(request.grads.input), position_strides(request.grads.target)});
  check_no_overlap(call, request, options);

  if (!soft) {
    const FaultSite site{
        .raise = request.raise_bad_id != nullptr ? request.raise_bad_id : raise_bad_target,
        .has_ignore_index = true,
        .ignore_index = options.ignore_index,
        .bound = problem.vocab_size()};
    problem.faults = call.fault_sink(request.target_name, target, site);
    problem.ids = id_range(site, target.dtype);
  }
  return problem;
}

void cross_entropy_call(Context& context, const char* op, CrossEntropyRequest request,
                        const CrossEntropyOptions& options) {
  Call call(context, op);
  if (!request.loss) call.never_wait();
  call.run(&Backend::cross_entropy, plan_cross_entropy(call, request, options));
  call.finish();
}

void cross_entropy(Context& context, const ConstView& input, const ConstView& target,
                   const View& loss, const CrossEntropyOptions& options) {
  cross_entropy_call(context, "cross_entropy", {.input = input, .target = target, .loss = loss},
                     options);
}

void cross_entropy_with_grad(Context& context, const ConstView& input, const ConstView& target,
                             const View& loss, const View& grad, const CrossEntropyOptions& options,
                             const NumberOrView& upstream) {
  cross_entropy_call(
      context, "cross_entropy_with_grad",
      {.input = input, .target = target, .loss = loss, .grads = {grad}, .upstream = upstream},
      options);
}

void cross_entropy_forward(Context& context, const ConstView& input, const ConstView& target,
                           const View& loss, const View& stats,
                           const CrossEntropyOptions& options) {
  cross_entropy_call(context, "cross_entropy_forward",
                     {.input = input, .target = target, .loss = loss, .stats_out = stats}, options);
}

void cross_entropy_backward(Context& context, const ConstView& input, const ConstView& target,
                            const std::optional<ConstView>& stats, const NumberOrView& upstream,
                            const CrossEntropyGrads& grads, const CrossEntropyOptions& options) {
  cross_entropy_call(
      context, "cross_entropy_backward",
      {.input = input, .target = target, .stats_in = stats, .grads = grads, .upstream = upstream},
      options);
}

void cross_entropy_loss(Context& context, const ConstView& x, const ConstView& target,
                        const View& loss, std::string_view reduction, int64_t ignore_index) {
  constexpr const char* kOp = "cross_entropy_loss";
  cross_entropy_call(context, kOp, {.input = x, .target = target, .loss = loss, .input_name = "x"},
                     {.ignore_index = ignore_index, .reduction = parse_reduction(kOp, reduction)});
}

}  // namespace logitkit
