//! What every function with a fused head shares: its layer, and how its gradients are computed.

use candle_core::{DType, Result, Tensor};
use logitkit::{Reduction, raw};

use crate::autograd::{Computed, Gradients};
use crate::call::Call;
use crate::matmul;
use crate::tensor::{Input, Output, checked_dtype, on_host, real_dtype, saturated};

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

#[derive(Clone)]
pub(crate) struct Head {
    pub input: Tensor,
    pub weight: Tensor,
    pub linear: LinearOptions,
}

/// The gradient of the loss, from which those of the head follow.
#[derive(Clone, Copy)]
pub(crate) enum Upstream<'a> {
    /// Only the loss is computed.
    None,
    One,
    Given(&'a Tensor),
}

impl Head {
    pub fn new(input: &Tensor, weight: &Tensor, linear: &LinearOptions) -> Self {
        Self {
            input: input.clone(),
            weight: weight.clone(),
            linear: linear.clone(),
        }
    }

    pub fn parameters(&self) -> Vec<&Tensor> {
        [&self.input, &self.weight]
            .into_iter()
            .chain(&self.linear.bias)
            .collect()
    }

    /// Puts a loss into the graph. `run` computes it, and the gradients unless there is no upstream.
    pub fn loss(
        &self,
        op: &'static str,
        reduction: Reduction,
        run: impl Fn(Upstream) -> Result<(Computed, Gradients)> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let parameters = self.parameters();
        // Gradients can be computed ahead if the upstream gradient only scales them. With a loss for
        // each token it does more, and in F16 they would underflow before a loss scale could lift them.
        let computes_ahead = parameters.iter().any(|parameter| parameter.track_op())
            && reduction != Reduction::None
            && self.input.dtype() != DType::F16;
        if !computes_ahead {
            let (loss, _) = run(Upstream::None)?;
            return loss.function_of_all(op, &parameters, move |_, upstream| {
                Ok(run(Upstream::Given(upstream))?.1)
            });
        }
        let (loss, gradients) = run(Upstream::One)?;
        loss.function_of_all(op, &parameters, move |_, upstream| {
            scaled(gradients.clone(), upstream)
        })
    }

    /// Calls `run` with the hidden states, the weight and the options. `names` are those of the three
    /// tensors.
    pub fn with_raw(
        &self,
        call: &Call,
        names: [&str; 3],
        run: impl FnOnce(&raw::In, &raw::In, raw::LinearOptions) -> Result<()>,
    ) -> Result<()> {
        let input = call.input(names[0], &self.input)?;
        let weight = call.input(names[1], &self.weight)?;
        let bias = call.optional_input(names[2], self.linear.bias.as_ref())?;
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
            run(&input.raw(), &weight.raw(), linear)
        })
    }

    /// Returns the gradients that `run` writes. It is asked for those that have a variable behind
    /// them.
    pub fn gradients(
        &self,
        call: &Call,
        run: impl FnOnce(&raw::LinearGrads) -> Result<()>,
    ) -> Result<Gradients> {
        let mut for_input = call.tracked_gradient(&self.input)?;
        let mut for_weight = call.tracked_gradient(&self.weight)?;
        let mut for_bias = match &self.linear.bias {
            Some(bias) => call.tracked_gradient(bias)?,
            None => None,
        };
        run(&raw::LinearGrads {
            input: for_input.as_mut().map(Output::raw).as_ref(),
            linear_weight: for_weight.as_mut().map(Output::raw).as_ref(),
            linear_bias: for_bias.as_mut().map(Output::raw).as_ref(),
        })?;
        Ok([for_input, for_weight, for_bias].map(Output::tensor))
    }

    /// Calls `run` with the gradients to write and their upstream, if there is one.
    pub fn with_upstream(
        &self,
        call: &Call,
        upstream: Upstream,
        run: impl FnOnce(Option<(&raw::LinearGrads, &raw::Number)>) -> Result<()>,
    ) -> Result<Gradients> {
        let given = match upstream {
            Upstream::None => return run(None).map(|()| Gradients::default()),
            Upstream::One => None,
            Upstream::Given(upstream) => Some(call.input("upstream", upstream)?),
        };
        let given = given.as_ref().map(Input::raw);
        let upstream = given.as_ref().map_or(1.0.into(), raw::Number::tensor);
        self.gradients(call, |grads| run(Some((grads, &upstream))))
    }
}

pub(crate) const NAMES: [&str; 3] = ["input", "linear_weight", "linear_bias"];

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
