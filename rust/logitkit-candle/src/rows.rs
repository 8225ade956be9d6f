//! Operators along one axis.

use candle_core::shape::Dim;
use candle_core::{DType, Result, Tensor};
use logitkit::ErrorKind;
use logitkit::raw::{self, In, Out, Status};

use crate::autograd::Computed;
use crate::call::{Call, run};
use crate::ids::gather_backward;
use crate::tensor::saturated;

type OneResult = unsafe extern "C" fn(raw::Context, &In, &Out, i32) -> Status;
type Backward = unsafe extern "C" fn(raw::Context, &In, &In, &Out, i32) -> Status;

/// In place of `input.argmax(dim)`, with U32 indices. The first NaN wins, and of equal values the
/// first. To decode greedily use a [`LogitsProcessor`](crate::LogitsProcessor), which refuses NaN.
///
/// Integers hold no NaN, and are left to candle.
pub fn argmax(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    if input.dtype().is_int() {
        return input.argmax(dim);
    }
    let call = Call::new("argmax", input);
    let dim = indexed_axis(&call, input, dim.to_index(input.shape(), "argmax")?)?;
    along(&call, raw::lk_argmax, input, dim, DType::I64)?.indices()
}

/// In place of `input.max(dim)`. A row that holds NaN gives NaN. The gradient goes to the element
/// that [`argmax`] names, where candle gives it in full to every element that ties.
///
/// Integers hold no NaN, and are left to candle.
pub fn max(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    if input.dtype().is_int() {
        return input.max(dim);
    }
    let call = Call::new("max", input);
    let axis = dim.to_index(input.shape(), "max")?;
    let source = call.input("input", input)?;
    let (mut values, mut indices) = (call.output(input.dtype())?, call.output(DType::I64)?);
    run!(
        call,
        raw::lk_max,
        &source.raw(),
        &values.raw(),
        &indices.raw(),
        axis as i32
    )?;
    let indices = indices.take().constant().unsqueeze(axis)?;
    values
        .take()
        .function_of("max", input, move |input, upstream| {
            gather_backward(input, &indices, axis as i32, &upstream.unsqueeze(axis)?)
        })
}

/// The `k` largest values and their U32 indices, from the largest down. NaN is above +inf, and ties
/// go to the lowest index.
pub fn topk(input: &Tensor, k: usize, dim: impl Dim) -> Result<(Tensor, Tensor)> {
    let call = Call::new("topk", input);
    let dim = indexed_axis(&call, input, dim.to_index(input.shape(), "topk")?)?;
    let source = call.input("input", input)?;
    let (mut values, mut indices) = (call.output(input.dtype())?, call.output(DType::I64)?);
    run!(
        call,
        raw::lk_topk,
        &source.raw(),
        saturated(k),
        &values.raw(),
        &indices.raw(),
        dim
    )?;
    let indices = indices.take().indices()?;
    let saved = indices.clone();
    let values = values
        .take()
        .function_of("topk", input, move |input, upstream| {
            gather_backward(input, &saved, dim, upstream)
        })?;
    Ok((values, indices))
}

/// The number of NaNs along `dim`, as I64.
pub fn count_nan(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let call = Call::new("count_nan", input);
    let dim = dim.to_index(input.shape(), "count_nan")? as i32;
    Ok(along(&call, raw::lk_count_nan, input, dim, DType::I64)?.constant())
}

/// In place of `candle_nn::ops::softmax`, and of `softmax_last_dim`, which passes no gradient.
/// Half types are computed in F32 and rounded once.
pub fn softmax(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    normalized(
        "softmax",
        raw::lk_softmax,
        raw::lk_softmax_backward,
        input,
        dim,
    )
}

/// In place of `candle_nn::ops::log_softmax`. Half types are computed in F32 and rounded once.
pub fn log_softmax(input: &Tensor, dim: impl Dim) -> Result<Tensor> {
    normalized(
        "log_softmax",
        raw::lk_log_softmax,
        raw::lk_log_softmax_backward,
        input,
        dim,
    )
}

fn normalized(
    op: &'static str,
    forward: OneResult,
    backward: Backward,
    input: &Tensor,
    dim: impl Dim,
) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), op)? as i32;
    let result = along(&Call::new(op, input), forward, input, dim, input.dtype())?;
    result.function_of(op, input, move |input, upstream| {
        let call = Call::new(op, input);
        let (source, upstream) = (
            call.input("input", input)?,
            call.input("upstream", upstream)?,
        );
        let mut grad = call.output(input.dtype())?;
        run!(
            call,
            backward,
            &source.raw(),
            &upstream.raw(),
            &grad.raw(),
            dim
        )?;
        Ok(grad.take().constant())
    })
}

fn along(
    call: &Call,
    operator: OneResult,
    input: &Tensor,
    dim: i32,
    dtype: DType,
) -> Result<Computed> {
    let input = call.input("input", input)?;
    let mut out = call.output(dtype)?;
    run!(call, operator, &input.raw(), &out.raw(), dim)?;
    Ok(out.take())
}

/// Refuses an axis whose indices do not fit U32.
fn indexed_axis(call: &Call, input: &Tensor, axis: usize) -> Result<i32> {
    let shape = input.dims();
    if u32::try_from(shape[axis]).is_ok() {
        return Ok(axis as i32);
    }
    let why = format!("has shape {shape:?}, and U32 cannot hold the indices of axis {axis}.");
    Err(call.refusal(ErrorKind::Value, "input", shape, &why))
}
