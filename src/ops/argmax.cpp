#include "logitkit/argmax.h"

#include "core/text.h"
#include "ops/axis.h"
#include "problems/argmax.h"

namespace logitkit {
namespace {

struct Request {
  Search search;
  ConstView input;
  std::optional<View> values;
  View indices;
  std::optional<int> dim;

  const char* indices_name() const { return search == Search::kCountNaN ? "counts" : "indices"; }
};

void plan_whole(const Call& call, Request& request, ArgmaxProblem& problem) {
  request.indices = fully_reduced_output(call, request.indices_name(), request.indices,
                                         DType::kInt64, request.input);
  problem.rows = fold_layout<ArgmaxProblem::kOperands>({}, {});
  problem.along = fold_layout<1>(request.input.shape, {request.input.strides});
  problem.axis_is_inner = true;
}

void plan_axis(const Call& call, Request& request, int dim, ArgmaxProblem& problem) {
  const int axis = call.check_axis("input", request.input, dim);
  const ConstView input = with_an_axis(request.input);
  request.indices = reduced_output(call, request.indices_name(), request.indices, DType::kInt64,
                                   request.input, axis);
  if (request.values) {
    request.values =
        reduced_output(call, "values", *request.values, input.dtype, request.input, axis);
    problem.values = memory_of(*request.values);
  }
  problem.rows = fold_layout<ArgmaxProblem::kOperands>(
      without_axis(input.shape, axis),
      {without_axis(input.strides, axis),
       request.values ? strides_of_rows(*request.values, input, axis) : Dims{},
       strides_of_rows(request.indices, input, axis)});
  problem.along = fold_layout<1>({input.shape[axis]}, {Dims{input.strides[axis]}});
  problem.axis_is_inner = is_inner_axis(input, axis) || problem.rows.count == 1;
}

void search(Context& context, const char* op, Request request) {
  const Call call(context, op);
  const ConstView& input = request.input;
  call.check_view("input", input);
  call.check_float("input", input);
  ArgmaxProblem problem{
      .search = request.search, .dtype = input.dtype, .input = memory_of(input), .values = nullptr};
  if (request.dim) {
    plan_axis(call, request, *request.dim, problem);
  } else {
    plan_whole(call, request, problem);
  }
  problem.indices = memory_of(request.indices).as<int64_t>();
  if (problem.along.count == 0 && request.search != Search::kCountNaN) {
    call.fail("input", text(input.shape),
              text("input has shape ", input.shape, ", so ",
                   request.dim ? text("axis ", *request.dim) : "it",
                   " is empty and has no element to pick."));
  }
  call.check_apart(request.indices_name(), request.indices,
                   {{"input", input}, {"values", request.values}});
  if (request.values) call.check_apart("values", *request.values, {{"input", input}});

  if (problem.rows.count == 0) return;
  call.run(&Backend::argmax, problem);
}

}  // namespace

void argmax(Context& context, const ConstView& input, const View& indices, std::optional<int> dim) {
  search(context, "argmax", {Search::kLargest, input, {}, indices, dim});
}

void argmin(Context& context, const ConstView& input, const View& indices, std::optional<int> dim) {
  search(context, "argmin", {Search::kSmallest, input, {}, indices, dim});
}

void max(Context& context, const ConstView& input, const View& values, const View& indices,
         int dim) {
  search(context, "max", {Search::kLargest, input, values, indices, dim});
}

void min(Context& context, const ConstView& input, const View& values, const View& indices,
         int dim) {
  search(context, "min", {Search::kSmallest, input, values, indices, dim});
}

void count_nan(Context& context, const ConstView& input, const View& counts,
               std::optional<int> dim) {
  search(context, "count_nan", {Search::kCountNaN, input, {}, counts, dim});
}

}  // namespace logitkit
