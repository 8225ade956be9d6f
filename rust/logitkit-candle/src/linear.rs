//! The fused head: a model's last layer and its loss, whose logits never exist in full.

use candle_core::{DType, Result, Tensor};
use logitkit::{Reduction, raw};

use crate::autograd::{Computed, Gradients};
use crate::call::{Call, run};
use crate::loss::CrossEntropyOptions;
use crate::matmul;
use crate::tensor::{Input, Output, checked_dtype, on_host, real_dtype, saturated};

const OP: &str = "linear_cross_entropy";

/// End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Debug, Default)]
pub struct LinearOptions {
    /// Shape (V), in the dtype of the hidden states.
    pub bias: Option<Tensor>,
    /// F32 keeps the logits of a half-precision head from being rounded.
    pub logits_dtype: Option<DType>,
    /// The workspace to stay within: by default 128 MiB on the CPU and 1 GiB on CUDA.
    pub workspace_bytes: Option<usize>,
}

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
    let head = Head {
        input: input.clone(),
        weight: weight.clone(),
        target: target.clone(),
        options: options.clone(),
        linear: linear.clone(),
    };
    let parameters: Vec<_> = [input, weight].into_iter().chain(&linear.bias).collect();
    // Gradients can be computed ahead if the upstream gradient only scales them. With a loss for
    // each token it does more, and in F16 they would underflow before a loss scale could lift them.
    let computes_ahead = parameters.iter().any(|parameter| parameter.track_op())
        && options.reduction != Reduction::None
        && input.dtype() != DType::F16;
    if !computes_ahead {
        let (loss, _) = head.run(Upstream::None)?;
        return loss.function_of_all(OP, &parameters, move |_, upstream| {
            Ok(head.run(Upstream::Given(upstream))?.1)
        });
    }
    let (loss, gradients) = head.run(Upstream::One)?;
    loss.function_of_all(OP, &parameters, move |_, upstream| {
        scaled(gradients.clone(), upstream)
    })
}

fn scaled(mut gradients: Gradients, upstream: &Tensor) -> Result<Gradients> {
    let factor = on_host(upstream)?
        .to_dtype(DType::F64)?
        .to_scalar::<f64>()?;
    if factor != 1.0 {
        for gradient in gradients.iter_mut().flatten() {
            let dtype = gradient.dtype();
            *gradient = (gradient.to_dtype(real_dtype(dtype))? * factor)?.to_dtype(dtype)?;
        }
    }
    Ok(gradients)
}

struct Head {
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    options: CrossEntropyOptions,
    linear: LinearOptions,
}

/// The gradient of the loss, from which those of the head follow.
#[derive(Clone, Copy)]
enum Upstream<'a> {
    /// Only the loss is computed.
    None,
    One,
    Given(&'a Tensor),
}

impl Head {
    fn run(&self, upstream: Upstream) -> Result<(Computed, Gradients)> {
        let call = Call::new(OP, &self.input);
        let input = call.input("input", &self.input)?;
        let weight = call.input("linear_weight", &self.weight)?;
        let target = call.input("target", &self.target)?;
        let (input, weight, target) = (input.raw(), weight.raw(), target.raw());
        let mut loss = self.options.loss(&call, &self.input)?;
        let given = match upstream {
            Upstream::None => {
                self.with_raw(&call, |options, linear| {
                    run!(
                        call,
                        raw::lk_linear_cross_entropy,
                        &input,
                        &weight,
                        &target,
                        &loss.raw(),
                        options,
                        linear,
                        None
                    )
                })?;
                return Ok((loss.take(), Gradients::default()));
            }
            Upstream::One => None,
            Upstream::Given(upstream) => Some(call.input("upstream", upstream)?),
        };
        let given = given.as_ref().map(Input::raw);
        let mut for_input = call.tracked_gradient(&self.input)?;
        let mut for_weight = call.tracked_gradient(&self.weight)?;
        let mut for_bias = match &self.linear.bias {
            Some(bias) => call.tracked_gradient(bias)?,
            None => None,
        };
        self.with_raw(&call, |options, linear| {
            run!(
                call,
                raw::lk_linear_cross_entropy_with_grad,
                &input,
                &weight,
                &target,
                &loss.raw(),
                &raw::LinearGrads {
                    input: for_input.as_mut().map(Output::raw).as_ref(),
                    linear_weight: for_weight.as_mut().map(Output::raw).as_ref(),
                    linear_bias: for_bias.as_mut().map(Output::raw).as_ref(),
                },
                options,
                linear,
                &given.as_ref().map_or(1.0.into(), raw::Number::tensor),
                None
            )
        })?;
        Ok((
            loss.take(),
            [for_input, for_weight, for_bias].map(Output::tensor),
        ))
    }

    fn with_raw(
        &self,
        call: &Call,
        run: impl FnOnce(&raw::CrossEntropyOptions, &raw::LinearOptions) -> Result<()>,
    ) -> Result<()> {
        let bias = call.optional_input("linear_bias", self.linear.bias.as_ref())?;
        let raw_dtype = |dtype| checked_dtype(call, "logits_dtype", dtype);
        let logits_dtype = self.linear.logits_dtype.map(raw_dtype).transpose()?;
        let workspace_bytes = self.linear.workspace_bytes.map(saturated);
        matmul::with_options(call.device(), |with_matmul| {
            let bias = bias.as_ref().map(Input::raw);
            let linear = raw::LinearOptions {
                linear_bias: bias.as_ref(),
                logits_dtype: logits_dtype.as_ref(),
                workspace_bytes: workspace_bytes.as_ref(),
                ..with_matmul
            };
            self.options.with_raw(call, |options| run(options, &linear))
        })
    }
}
