//! In place of the classification losses of `candle_nn::loss`.
//!
//! A label of -100 is skipped, and leaves the mean's denominator. Keep labels signed: -100 cast to
//! U32 is 4294967196, which is refused like any other label outside the classes.

use candle_core::{DType, Device, Result, Tensor};
use logitkit::{ErrorKind, Reduction, raw};

use crate::autograd::Gradients;
use crate::call::{Call, run};
use crate::error::renamed;
use crate::ids::{check_indices, gather, masked_select};
use crate::tensor::{Input, Output, real_dtype};

const OP: &str = "cross_entropy";

/// The defaults are PyTorch's. End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Debug)]
pub struct CrossEntropyOptions {
    /// One for each class, in any float type. It has no gradient, so a variable is refused.
    pub weight: Option<Tensor>,
    /// The class axis: 1 by default, and -1 for (batch, time, vocabulary).
    pub dim: Option<i32>,
    /// Positions with this class add nothing to the loss or its denominator. -100 by default.
    pub ignore_index: i64,
    /// The mean by default.
    pub reduction: Reduction,
    /// In [0, 1]: the share of the target that is spread evenly over all classes.
    pub label_smoothing: f64,
    /// Above 0: multiplies the logits.
    pub logit_scale: f64,
    /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
    pub softcap: Option<f64>,
    /// Adds z_loss * logsumexp² at each counted position.
    pub z_loss: f64,
    /// Replaces the mean's denominator, as when gradients accumulate over batches.
    pub normalizer: Option<f64>,
    /// The loss's dtype, which is by default that of the input.
    pub out_dtype: Option<DType>,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        let raw = raw::CrossEntropyOptions::default();
        Self {
            weight: None,
            dim: None,
            ignore_index: raw.ignore_index,
            reduction: Reduction::default(),
            label_smoothing: raw.label_smoothing,
            logit_scale: raw.logit_scale,
            softcap: None,
            z_loss: raw.z_loss,
            normalizer: None,
            out_dtype: None,
        }
    }
}

impl CrossEntropyOptions {
    pub(crate) fn with_raw(
        &self,
        call: &Call,
        run: impl FnOnce(&raw::CrossEntropyOptions) -> Result<()>,
    ) -> Result<()> {
        if let Some(weight) = self.weight.as_ref().filter(|weight| weight.track_op()) {
            let why = "depends on a variable, but it has no gradient. Pass weight.detach().";
            return Err(call.refusal(ErrorKind::Value, "weight", weight.dims(), why));
        }
        let weight = call.optional_input("weight", self.weight.as_ref())?;
        run(&raw::CrossEntropyOptions {
            weight: weight.as_ref().map(Input::raw).as_ref(),
            dim: raw::dim(self.dim),
            reduction: self.reduction as i32,
            ignore_index: self.ignore_index,
            label_smoothing: self.label_smoothing,
            logit_scale: self.logit_scale,
            softcap: self.softcap.as_ref(),
            z_loss: self.z_loss,
            normalizer: self.normalizer.map(Into::into).as_ref(),
            ..Default::default()
        })
    }

    pub(crate) fn loss<'a>(&self, call: &'a Call, input: &Tensor) -> Result<Output<'a>> {
        Output::new(call, "out_dtype", self.out_dtype.unwrap_or(input.dtype()))
    }
}

/// The mean cross-entropy of logits with shape (N, C), or (C), or (N, C, d1, ...). `target` holds a
/// class for each position, or probabilities in a float type and the shape of `input`.
pub fn cross_entropy(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    cross_entropy_with(input, target, &CrossEntropyOptions::default())
}

/// [`cross_entropy`] with options.
pub fn cross_entropy_with(
    input: &Tensor,
    target: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Tensor> {
    let call = Call::new(OP, input);
    let (logits, labels) = (call.input("input", input)?, call.input("target", target)?);
    let (logits, labels) = (logits.raw(), labels.raw());
    let mut loss = options.loss(&call, input)?;
    if !input.track_op() && !has_gradient(target) {
        options.with_raw(&call, |options| {
            run!(
                call,
                raw::lk_cross_entropy,
                &logits,
                &labels,
                &loss.raw(),
                options
            )
        })?;
        return Ok(loss.take().constant());
    }
    let mut stats = call.output(real_dtype(input.dtype()))?;
    options.with_raw(&call, |options| {
        run!(
            call,
            raw::lk_cross_entropy_forward,
            &logits,
            &labels,
            &loss.raw(),
            &stats.raw(),
            options
        )
    })?;
    let (stats, options) = (stats.take().constant(), options.clone());
    loss.take()
        .function_of_all(OP, &[input, target], move |inputs, upstream| {
            backward(inputs[0], inputs[1], &stats, upstream, &options)
        })
}

/// Labels can depend on a variable too, as those of a model's own argmax do.
fn has_gradient(target: &Tensor) -> bool {
    target.track_op() && target.dtype().is_float()
}

fn backward(
    input: &Tensor,
    target: &Tensor,
    stats: &Tensor,
    upstream: &Tensor,
    options: &CrossEntropyOptions,
) -> Result<Gradients> {
    let call = Call::new(OP, input);
    let (logits, labels) = (call.input("input", input)?, call.input("target", target)?);
    let (stats, upstream) = (
        call.input("stats", stats)?,
        call.input("upstream", upstream)?,
    );
    let mut for_input = call.tracked_gradient(input)?;
    let mut for_target = match has_gradient(target) {
        true => call.tracked_gradient(target)?,
        false => None,
    };
    options.with_raw(&call, |options| {
        run!(
            call,
            raw::lk_cross_entropy_backward,
            &logits.raw(),
            &labels.raw(),
            &stats.raw(),
            &raw::Number::tensor(&upstream.raw()),
            for_input.as_mut().map(Output::raw).as_ref(),
            for_target.as_mut().map(Output::raw).as_ref(),
            options
        )
    })?;
    Ok([Output::tensor(for_input), Output::tensor(for_target), None])
}

/// The mean of `-input[i, target[i]]` over the labels that are not -100. `input` holds
/// log-probabilities with shape (N, C), and `target` has shape (N).
pub fn nll(input: &Tensor, target: &Tensor) -> Result<Tensor> {
    let call = Call::new("nll", input);
    let classes = check_nll_arguments(&call, input, target)?;
    let ignored = CrossEntropyOptions::default().ignore_index;
    check_indices(target, classes, Some(ignored))
        .map_err(|error| renamed(error, "nll", Some("target")))?;
    // The N terms are summed on the CPU, where there is F64 and every integer type has its casts.
    let labels = target.to_device(&Device::Cpu)?.to_dtype(DType::I64)?;
    let columns = labels
        .maximum(0i64)?
        .unsqueeze(1)?
        .to_device(input.device())?;
    let terms = gather(input, &columns, 1)?
        .squeeze(1)?
        .to_device(&Device::Cpu)?;
    let counted = masked_select(&terms, &labels.ne(ignored)?)?.to_dtype(DType::F64)?;
    let mean = (counted.sum_all()? / -(counted.elem_count() as f64))?;
    mean.to_dtype(input.dtype())?.to_device(input.device())
}

/// Returns the number of classes.
fn check_nll_arguments(call: &Call, input: &Tensor, target: &Tensor) -> Result<usize> {
    call.check_device("target", target)?;
    let dtype = input.dtype();
    if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16 | DType::F64) {
        let why = format!("is {dtype:?}, but must be F32, F16, BF16 or F64.");
        return Err(call.refusal(ErrorKind::Type, "input", dtype, &why));
    }
    match (input.dims(), target.dims()) {
        (&[rows, classes], &[labels]) if rows == labels => Ok(classes),
        (&[rows, _], shape) => {
            let why = format!("has shape {shape:?}, but must be [{rows}], one label a row.");
            Err(call.refusal(ErrorKind::Value, "target", shape, &why))
        }
        (shape, _) => {
            let why = format!("has shape {shape:?}, but must have two axes, (N, C).");
            Err(call.refusal(ErrorKind::Value, "input", shape, &why))
        }
    }
}
