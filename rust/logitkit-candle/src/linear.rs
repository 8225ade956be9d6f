//! The fused head: a model's last layer and its loss, whose logits never exist in full.

use candle_core::{Result, Tensor};
use logitkit::raw;

use crate::call::{Call, run};
use crate::head::{Head, LinearOptions, NAMES};
use crate::loss::CrossEntropyOptions;

const OP: &str = "linear_cross_entropy";

/// The mean cross-entropy of the logits `input · weightᵀ`. The hidden states `input` have shape
/// (..., H), `weight` has shape (V, H), and `target` has shape (...). A label of -100 is skipped,
/// and costs no matmul.
///
/// If a variable lies behind `input` or `weight`, this call also computes its gradient, so that
/// `backward()` need not compute the logits again. To evaluate only, pass them through `detach()`.
pub fn linear_cross_entropy(input: &Tensor, weight: &Tensor, target: &Tensor) -> Result<Tensor> {
    linear_cross_entropy_with(
        input,
        weight,
        target,
        &Default::default(),
        &Default::default(),
    )
}

/// [`linear_cross_entropy`] with the options of the loss, apart from `dim`, and those of the layer.
pub fn linear_cross_entropy_with(
    input: &Tensor,
    weight: &Tensor,
    target: &Tensor,
    options: &CrossEntropyOptions,
    linear: &LinearOptions,
) -> Result<Tensor> {
    let head = Head::new(input, weight, linear);
    let (target, options) = (target.clone(), options.clone());
    head.clone().loss(OP, options.reduction, move |upstream| {
        let call = Call::new(OP, &head.input);
        let mut loss = options.loss(&call, &head.input)?;
        let gradients = head.with_upstream(&call, upstream, |backward| {
            head.with_raw(&call, NAMES, |input, weight, linear| {
                let target = call.input("target", &target)?;
                let (target, loss) = (target.raw(), loss.raw());
                options.with_raw(&call, |options| match backward {
                    None => run!(
                        call,
                        raw::lk_linear_cross_entropy,
                        input,
                        weight,
                        &target,
                        &loss,
                        options,
                        &linear,
                        None
                    ),
                    Some((grads, upstream)) => run!(
                        call,
                        raw::lk_linear_cross_entropy_with_grad,
                        input,
                        weight,
                        &target,
                        &loss,
                        grads,
                        options,
                        &linear,
                        upstream,
                        None
                    ),
                })
            })
        })?;
        Ok((loss.take(), gradients))
    })
}
