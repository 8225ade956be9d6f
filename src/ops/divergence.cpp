// The mask is planned as the target of a cross-entropy whose ignore_index is 0. So the steps that
// count the positions, drop them from a fused head and sum their losses are those of that loss.
#include "ops/divergence.h"

#include <vector>

#include "core/text.h"
#include "ops/axis.h"
#include "ops/cross_entropy.h"
#include "ops/linear_chunks.h"
#include "ops/matmul.h"
#include "problems/divergence.h"

namespace logitkit {
namespace {

using Tokens = CrossEntropyProblem;

// The part of `view` that lies at [begin, end) along `axis`.
template <class Void>
BasicView<Void> narrowed(BasicView<Void> view, int axis, int64_t begin, int64_t end) {
  if (begin < end) view.offset += begin * view.strides[axis] * dtype_size(view.dtype);
  view.shape[axis] = end - begin;
  return view;
}

void check_options(const Call& call, const DivergenceOptions& options) {
  check_share(call, "beta", options.beta);
  check_factor(call, "temperature", options.temperature);
  check_reduction(call, options.reduction, options.normalizer.has_value());
}

// Returns the shape of the positions, which the two sides and the mask must share.
Dims check_positions(const Call& call, const Named& student, const Named& teacher,
                     const std::optional<ConstView>& mask) {
  const Dims positions = positions_of(call, student);
  if (positions_of(call, teacher) != positions) {
    call.fail(teacher.name, text(teacher.view->shape),
              text(teacher.name, " has shape ", teacher.view->shape, ", but ", student.name,
                   " has shape ", student.view->shape, ". Only their last axes may differ."));
  }
  if (!mask) return positions;
  call.check_view("mask", *mask);
  if (mask->dtype != DType::kBool && mask->dtype != DType::kUInt8) {
    call.fail<TypeError>("mask", text(mask->dtype),
                         text("mask is ", mask->dtype,
                              ", but must be bool or uint8. For an attention mask pass mask != 0, "
                              "and for labels pass labels != -100."));
  }
  call.check_shape("mask", *mask, positions);
  return positions;
}

struct Vocabulary {
  const char* name;
  int64_t size;
};

// Returns the number of classes to compare.
int64_t check_vocabularies(const Call& call, Vocabulary student, Vocabulary teacher,
                           std::optional<int64_t> vocab_size) {
  const Vocabulary smaller = teacher.size < student.size ? teacher : student;
  if (smaller.size == 0) {
    call.fail(smaller.name, smaller.size, text(smaller.name, " has no classes."));
  }
  if (!vocab_size && student.size != teacher.size) {
    call.fail(teacher.name, teacher.size,
              text(teacher.name, " has ", teacher.size, " classes, but ", student.name, " has ",
                   student.size,
                   ". If they share a tokenizer and differ only in padding, pass its size as "
                   "vocab_size, which can be at most ",
                   smaller.size, "."));
  }
  if (vocab_size && (*vocab_size < 1 || *vocab_size > smaller.size)) {
    call.fail("vocab_size", *vocab_size,
              text("vocab_size is ", *vocab_size, ", but ", smaller.name, " has ", smaller.size,
                   " classes, so it must be in [1, ", smaller.size, "]."));
  }
  return vocab_size.value_or(smaller.size);
}

// States the loss, and plans a request whose other tensors have been checked. The scales are 1.
DivergenceProblem plan(const Call& call, DivergenceRequest& request, int64_t classes,
                       const DivergenceOptions& options) {
  const ConstView& student = request.student;
  const int axis = student.rank() - 1;
  const Dims positions = without_axis(student.shape, axis);
  const Dims loss_shape = options.reduction == Reduction::kNone ? positions : Dims{};
  DivergenceProblem problem{
      .teacher = along_axis(request.teacher, axis), .teacher_scale = 1, .beta = options.beta};
  Tokens& tokens = problem.tokens;
  if (request.loss) {
    request.loss = call.float_output("loss", *request.loss, real_dtype(student.dtype), loss_shape);
    tokens.loss = {memory_of(*request.loss), request.loss->dtype, 0};
  }
  tokens.num_classes = classes;
  tokens.classes_are_inner = is_inner_axis(student, axis);
  tokens.logits = along_axis(student, axis);
  if (request.grad) tokens.grad = along_axis(*request.grad, axis);
  // Without a mask no value is ignored, so any byte will do for all positions.
  const Memory<FaultBlock> faults = call.backend().fault_blocks();
  tokens.target = {options.mask ? memory_of(*options.mask) : faults, DType::kUInt8, 0};
  tokens.ids = {.bound = 256, .ignore_index = 0, .ignores = options.mask.has_value()};
  tokens.faults.block = faults.plus(kDiscardedFaults);
  tokens.upstream = number_source(call, "upstream", request.upstream);
  tokens.has_normalizer = options.normalizer.has_value();
  if (options.normalizer) tokens.normalizer = normalizer_source(call, *options.normalizer);
  tokens.reduction = options.reduction;
  tokens.logit_scale = 1;
  tokens.positions = fold_layout<Tokens::kOperands>(
      positions,
      {without_axis(student.strides, axis), options.mask ? options.mask->strides : Dims{},
       request.loss ? request.loss->strides : Dims{},
       upstream_strides(call, request.upstream, loss_shape),
       request.grad ? without_axis(request.grad->strides, axis) : Dims{},
       without_axis(request.teacher.strides, axis)});
  return problem;
}

void apply_temperature(const Call& call, double temperature, DivergenceProblem& problem) {
  fold_temperature(call, temperature, problem.tokens.logit_scale, problem.tokens.softcap);
  fold_temperature(call, temperature, problem.teacher_scale, problem.teacher_softcap);
}

std::vector<Named> inputs_in(const DivergenceOptions& options, const NumberOrView& upstream) {
  return {{"mask", options.mask},
          {"upstream", tensor_in(upstream)},
          {"normalizer", tensor_in(options.normalizer.value_or(0.0))}};
}

void run_rows(Call& call, DivergenceProblem problem) {
  Workspace& workspace = call.runtime().workspace;
  const Workspace::Scope scope(workspace);
  const bool has_mixture = problem.beta > 0 && problem.beta < 1;
  if (has_mixture && problem.stats_in == nullptr) {
    problem.normalizers = workspace.reserve<PairNormalizers>(problem.tokens.positions.count);
    DivergenceProblem first = problem;
    first.stats_out = nullptr;
    first.tokens.loss.data = nullptr;
    first.tokens.grad.data = nullptr;
    call.run(&Backend::divergence, first);
  }
  problem.reads_mixture = has_mixture;
  call.run(&Backend::divergence, problem);
}

void run_and_reduce(Call& call, DivergenceProblem problem) {
  const Tokens whole = problem.tokens;
  const int64_t count = whole.positions.count;
  // One block, which holds the totals and then three 8-byte numbers for each position.
  constexpr int64_t kTotalsWords = sizeof(TokenTotals) / 8;
  const Memory<int64_t> block = call.runtime().workspace.reserve<int64_t>(kTotalsWords + 3 * count);
  const auto column = [&](int i) { return block.plus(kTotalsWords + i * count); };
  const auto totals = block.as<TokenTotals>();
  call.run(&Backend::choose_tokens, TokenChoice{whole, false, column(0), column(1), totals});
  leave_unreduced(problem.tokens, column(2), totals);
  run_rows(call, problem);
  if (!whole.reduces_loss()) return;
  call.run(&Backend::sum_tokens,
           TokenSum{whole, count, totals, problem.tokens.loss.dtype, column(2)});
}

LinearHead head_of(const ModelHead& model, LinearOptions linear, const HeadNames& names) {
  linear.linear_bias = model.bias;
  return {.input = model.hidden, .weight = model.weight, .options = linear, .names = names};
}

// Drops the head's classes from `classes` on, and sets their gradients to 0.
void keep_classes(Call& call, LinearHead& head, int64_t classes) {
  const int64_t all = head.weight.shape[0];
  head.weight = narrowed(head.weight, 0, 0, classes);
  if (auto& bias = head.options.linear_bias) bias = narrowed(*bias, 0, 0, classes);
  for (std::optional<View>* grad : {&head.grads.linear_weight, &head.grads.linear_bias}) {
    if (!*grad) continue;
    zero_rows(call, narrowed(**grad, 0, classes, all));
    *grad = narrowed(**grad, 0, 0, classes);
  }
}

}  // namespace

void divergence_call(Context& context, const char* op, DivergenceRequest request,
                     const DivergenceOptions& options) {
  Call call(context, op);
  check_options(call, options);
  const Named student{"student", request.student};
  const Named teacher{"teacher", request.teacher};
  for (const Named& side : {student, teacher}) {
    call.check_view(side.name, *side.view);
    call.check_float(side.name, *side.view);
  }
  const int axis = check_positions(call, student, teacher, options.mask).size();
  const int64_t width = request.student.shape[axis];
  const int64_t classes = check_vocabularies(
      call, {student.name, width}, {teacher.name, request.teacher.shape[axis]}, options.vocab_size);
  if (request.grad) request.grad = call.output_like("grad", *request.grad, request.student);
  DivergenceProblem problem = plan(call, request, classes, options);
  apply_temperature(call, options.temperature, problem);
  const DType real = real_dtype(request.student.dtype);
  const Dims stats_shape{problem.tokens.positions.count, kDivergenceStats};
  if (request.stats_out) {
    problem.stats_out = memory_of(call.output("stats", *request.stats_out, real, stats_shape));
  }
  if (request.stats_in) {
    call.check_tensor("stats", *request.stats_in, real, stats_shape);
    problem.stats_in = memory_of(*request.stats_in);
  }
  std::vector<Named> inputs = inputs_in(options, request.upstream);
  inputs.insert(inputs.end(), {student, teacher});
  call.check_all_apart({{{"loss", request.loss}, {"grad", request.grad}}}, inputs);

  if (request.grad) zero_rows(call, narrowed(*request.grad, axis, classes, width));
  if (options.reduction == Reduction::kNone) return run_rows(call, problem);
  run_and_reduce(call, problem);
}

void linear_divergence_call(Context& context, const char* op, LinearDivergenceRequest request,
                            const DivergenceOptions& options) {
  Call call(context, op);
  check_options(call, options);
  if (request.linear.linear_bias) {
    call.fail("linear_bias", {}, "linear_bias is set, but each ModelHead has a bias of its own.");
  }
  LinearHead student = head_of(request.student, request.linear, kStudentNames);
  LinearHead teacher = head_of(request.teacher, request.linear, kTeacherNames);
  student.grads = request.grads;
  if (request.teacher_matmul != nullptr) teacher.options.matmul = request.teacher_matmul;
  DivergenceRequest unfused{
      check_head(call, student), check_head(call, teacher), request.loss, {}, request.upstream};
  const Dims positions = check_positions(call, {student.names.input, student.input},
                                         {teacher.names.input, teacher.input}, options.mask);
  const int64_t classes =
      check_vocabularies(call, {student.names.weight, student.weight.shape[0]},
                         {teacher.names.weight, teacher.weight.shape[0]}, options.vocab_size);
  DivergenceProblem problem = plan(call, unfused, classes, options);
  check_factor(call, "student_logit_scale", request.student.logit_scale);
  check_factor(call, "teacher_logit_scale", request.teacher.logit_scale);
  problem.tokens.logit_scale = request.student.logit_scale;
  problem.tokens.softcap = checked_softcap(call, "student_softcap", request.student.softcap);
  problem.teacher_scale = request.teacher.logit_scale;
  problem.teacher_softcap = checked_softcap(call, "teacher_softcap", request.teacher.softcap);
  apply_temperature(call, options.temperature, problem);

  TokenLogprobsProblem whole{.tokens = problem.tokens};
  std::optional<View>& entropy = request.entropy;
  if (entropy) {
    entropy = call.float_output("entropy", *entropy, real_dtype(student.input.dtype), positions);
    whole.entropy = {memory_of(*entropy), entropy->dtype, 0};
  }
  whole.positions = fold_layout<2>(positions, {entropy ? entropy->strides : Dims{}, Dims{}});
  std::vector<Named> outputs{{"loss", unfused.loss}, {"entropy", entropy}};
  std::vector<Named> inputs = inputs_in(options, request.upstream);
  for (const LinearHead* head : {&student, &teacher}) list_tensors(*head, outputs, inputs);
  call.check_all_apart(outputs, inputs);

  for (LinearHead* head : {&student, &teacher}) keep_classes(call, *head, classes);
  const auto score = [&](const Chunk& chunk) {
    problem.tokens = chunk.rows.tokens;
    problem.tokens.positions.strides[0][DivergenceProblem::kTeacherOperand] =
        chunk.teacher_logits.strides[0];
    problem.teacher = along_axis(chunk.teacher_logits, 1);
    problem.entropies = chunk.rows.entropy.data;
    run_rows(call, problem);
  };
  run_in_chunks(call, {student, whole, score, {}, &teacher, sizeof(PairNormalizers)});
}

void divergence(Context& context, const ConstView& student, const ConstView& teacher,
                const View& loss, const DivergenceOptions& options) {
  divergence_call(context, "divergence", {student, teacher, loss}, options);
}

void divergence_with_grad(Context& context, const ConstView& student, const ConstView& teacher,
                          const View& loss, const View& grad, const DivergenceOptions& options,
                          const NumberOrView& upstream) {
  divergence_call(context, "divergence_with_grad", {student, teacher, loss, grad, upstream},
                  options);
}

void linear_divergence(Context& context, const ModelHead& student, const ModelHead& teacher,
                       const View& loss, const DivergenceOptions& options,
                       const LinearOptions& linear, const std::optional<View>& entropy) {
  linear_divergence_call(context, "linear_divergence", {student, teacher, linear, loss, entropy},
                         options);
}

void linear_divergence_with_grad(Context& context, const ModelHead& student,
                                 const ModelHead& teacher, const View& loss,
                                 const LinearGrads& grads, const DivergenceOptions& options,
                                 const LinearOptions& linear, const NumberOrView& upstream,
                                 const std::optional<View>& entropy) {
  linear_divergence_call(context, "linear_divergence_with_grad",
                         {student, teacher, linear, loss, entropy, grads, upstream}, options);
}

}  // namespace logitkit
