//! Looking up by id or mask.
//!
//! The first id that is out of range is an error which names it and its position. That includes the
//! largest value of the ids' type, for which candle returns zeros.

use candle_core::shape::Dim;
use candle_core::{Result, Tensor};
use logitkit::raw::{self, In, Out, Status};

use crate::autograd::Computed;
use crate::call::{Call, run};
use crate::tensor::{Output, saturated};

/// Fails for the first id outside [0, size) that is not `ignore_index`.
pub fn check_indices(ids: &Tensor, size: usize, ignore_index: Option<i64>) -> Result<()> {
    let call = Call::new("check_indices", ids);
    let ids = call.input("ids", ids)?;
    let options = raw::CheckIndicesOptions {
        ignore_index: ignore_index.as_ref(),
        ..Default::default()
    };
    run!(
        call,
        raw::lk_check_indices,
        &ids.raw(),
        saturated(size),
        &options
    )
}

/// In place of `input.gather(index, dim)`. For `dim` 1, `out[i, j] = input[i, index[i, j]]`.
pub fn gather(input: &Tensor, index: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "gather")? as i32;
    // SAFETY: `look_up` passes a context and views that are valid.
    let forward = |c, x: &In, ids: &In, out: &Out| unsafe { raw::lk_gather(c, x, dim, ids, out) };
    let result = look_up("gather", ("input", input), ("index", index), forward)?;
    let index = index.clone();
    result.function_of("gather", input, move |input, upstream| {
        gather_backward(input, &index, dim, upstream)
    })
}

pub(crate) fn gather_backward(
    input: &Tensor,
    index: &Tensor,
    dim: i32,
    upstream: &Tensor,
) -> Result<Tensor> {
    // SAFETY: `scatter_add` passes a context and views that are valid.
    scatter_add(
        "gather_backward",
        input,
        index,
        upstream,
        |c, ids, up, grad| unsafe { raw::lk_gather_backward(c, dim, ids, up, grad) },
    )
}

/// In place of `input.index_select(index, dim)`. U8 ids are refused, since they could be a mask.
pub fn index_select(input: &Tensor, index: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(input.shape(), "index_select")? as i32;
    // SAFETY: `look_up` passes a context and views that are valid.
    let forward =
        |c, x: &In, ids: &In, out: &Out| unsafe { raw::lk_index_select(c, x, dim, ids, out) };
    let result = look_up("index_select", ("input", input), ("index", index), forward)?;
    let index = index.clone();
    result.function_of("index_select", input, move |input, upstream| {
        // SAFETY: `scatter_add` passes a context and views that are valid.
        scatter_add(
            "index_select_backward",
            input,
            &index,
            upstream,
            |c, ids, up, grad| unsafe { raw::lk_index_select_backward(c, dim, ids, up, grad) },
        )
    })
}

/// In place of `input.i(key)`: PyTorch's `input[key]` for ids of any shape, of which the negative
/// count from the end. U8 ids are refused, since they could be a mask: see [`masked_select`].
pub fn index(input: &Tensor, key: &Tensor) -> Result<Tensor> {
    // SAFETY: `look_up` passes a context and views that are valid.
    let forward = |c, x: &In, ids: &In, out: &Out| unsafe { raw::lk_index(c, x, ids, out) };
    let result = look_up("index", ("input", input), ("key", key), forward)?;
    let key = key.clone();
    result.function_of("index", input, move |input, upstream| {
        // SAFETY: `scatter_add` passes a context and views that are valid.
        scatter_add(
            "index_backward",
            input,
            &key,
            upstream,
            |c, ids, up, grad| unsafe { raw::lk_index_backward(c, ids, up, grad) },
        )
    })
}

/// The elements at which a U8 mask is not 0, in row-major order. The two broadcast against each other.
pub fn masked_select(input: &Tensor, mask: &Tensor) -> Result<Tensor> {
    // SAFETY: `look_up` passes a context and views that are valid.
    let forward =
        |c, x: &In, mask: &In, out: &Out| unsafe { raw::lk_masked_select(c, x, mask, out, &mut 0) };
    let result = look_up("masked_select", ("input", input), ("mask", mask), forward)?;
    let mask = mask.clone();
    result.function_of("masked_select", input, move |input, upstream| {
        // SAFETY: `scatter_add` passes a context and views that are valid.
        scatter_add(
            "masked_select_backward",
            input,
            &mask,
            upstream,
            |c, mask, up, grad| unsafe { raw::lk_masked_select_backward(c, mask, up, grad) },
        )
    })
}

/// Runs `forward(context, table, ids, out)`. Each tensor comes with its name for errors.
pub(crate) fn look_up(
    op: &'static str,
    (table_name, table): (&str, &Tensor),
    (ids_name, ids): (&str, &Tensor),
    forward: impl FnOnce(raw::Context, &In, &In, &Out) -> Status,
) -> Result<Computed> {
    let call = Call::new(op, table);
    let (source, ids) = (call.input(table_name, table)?, call.input(ids_name, ids)?);
    let mut out = call.output(table.dtype())?;
    call.run(|context| forward(context, &source.raw(), &ids.raw(), &out.raw()))?;
    Ok(out.take())
}

/// Runs `backward(context, ids, upstream, grad)`, and returns the gradient of `table`.
pub(crate) fn scatter_add(
    op: &'static str,
    table: &Tensor,
    ids: &Tensor,
    upstream: &Tensor,
    backward: impl FnOnce(raw::Context, &In, &In, &Out) -> Status,
) -> Result<Tensor> {
    let call = Call::new(op, table);
    let (ids, upstream) = (call.input("ids", ids)?, call.input("upstream", upstream)?);
    let mut grad = Output::gradient_of(&call, table)?;
    call.run(|context| backward(context, &ids.raw(), &upstream.raw(), &grad.raw()))?;
    Ok(grad.take().constant())
}
