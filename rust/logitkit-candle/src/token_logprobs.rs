//! The log-probabilities of chosen tokens in each row of logits, and statistics of the row.

use candle_core::{DType, Result, Tensor};
use logitkit::{TokenLogprobsOptions, raw};

use crate::autograd::Gradients;
use crate::call::{Call, run};
use crate::head::{Head, LinearOptions, NAMES};
use crate::tensor::{Input, Output, real_dtype};

/// `logprobs` and `is_top1` have the shape of the ids, and the others have one number for each row.
/// The floats are F32, or F64 for F64 logits, and gradients flow from each of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The log-probability of each id in its row. Only this depends on a support.
    pub logprobs: Tensor,
    /// In nats, if the options ask for it.
    pub entropy: Option<Tensor>,
    /// U8: whether each id is its row's argmax, the lowest index among ties.
    pub is_top1: Option<Tensor>,
    /// After the scale, the cap and the temperature.
    pub mean_logit: Option<Tensor>,
    /// log(sum(p²)) over the row's probabilities p.
    pub log_sum_sq_probs: Option<Tensor>,
}

/// In place of `log_softmax` followed by `gather`. `logits` has shape (..., V). `ids` and the result
/// have shape (...), or (..., K). The result is F32, or F64 for F64 logits, and 0 where an id is -100.
pub fn token_logprobs(logits: &Tensor, ids: &Tensor) -> Result<Tensor> {
    Ok(token_logprobs_with(logits, ids, &Default::default())?.logprobs)
}

/// [`token_logprobs`] with a temperature, a cap or statistics.
pub fn token_logprobs_with(
    logits: &Tensor,
    ids: &Tensor,
    options: &TokenLogprobsOptions,
) -> Result<TokenLogprobs> {
    Scoring::new(Source::Logits(logits.clone()), ids, None, options).forward()
}

/// [`token_logprobs_with`] for a softmax over only the tokens in `support`, which has shape (..., S)
/// and is padded with `ignore_index`. An id outside it has the log-probability -inf.
pub fn token_logprobs_within(
    logits: &Tensor,
    ids: &Tensor,
    support: &Tensor,
    options: &TokenLogprobsOptions,
) -> Result<TokenLogprobs> {
    Scoring::new(Source::Logits(logits.clone()), ids, Some(support), options).forward()
}

/// The same for the logits `input · weightᵀ`, which never exist in full. `backward()` computes them
/// again.
pub fn linear_token_logprobs(
    input: &Tensor,
    weight: &Tensor,
    ids: &Tensor,
    support: Option<&Tensor>,
    options: &TokenLogprobsOptions,
    linear: &LinearOptions,
) -> Result<TokenLogprobs> {
    Scoring::new(
        Source::Head(Head::new(input, weight, linear)),
        ids,
        support,
        options,
    )
    .forward()
}

#[derive(Clone)]
enum Source {
    Logits(Tensor),
    Head(Head),
}

/// The results that have a gradient.
#[derive(Clone, Copy, PartialEq)]
enum Field {
    Logprobs,
    Entropy,
    MeanLogit,
    LogSumSqProbs,
}

#[derive(Clone)]
struct Scoring {
    source: Source,
    ids: Tensor,
    support: Option<Tensor>,
    options: TokenLogprobsOptions,
}

impl Scoring {
    fn new(
        source: Source,
        ids: &Tensor,
        support: Option<&Tensor>,
        options: &TokenLogprobsOptions,
    ) -> Self {
        Self {
            source,
            ids: ids.clone(),
            support: support.cloned(),
            options: *options,
        }
    }

    /// The function's name, and the tensors that can have a gradient.
    fn op_and_inputs(&self) -> (&'static str, Vec<&Tensor>) {
        match &self.source {
            Source::Logits(logits) => ("token_logprobs", vec![logits]),
            Source::Head(head) => ("linear_token_logprobs", head.parameters()),
        }
    }

    fn forward(&self) -> Result<TokenLogprobs> {
        let (op, inputs) = self.op_and_inputs();
        let call = Call::new(op, inputs[0]);
        let output = |wanted: bool, dtype| wanted.then(|| call.output(dtype)).transpose();
        let (real, stats) = (real_dtype(inputs[0].dtype()), self.options.stats);
        let (mut logprobs, mut is_top1) = (call.output(real)?, output(stats, DType::U8)?);
        let mut entropy = output(self.options.entropy, real)?;
        let (mut mean_logit, mut squares) = (output(stats, real)?, output(stats, real)?);
        {
            let ids = call.input("ids", &self.ids)?;
            let support = call.optional_input("support", self.support.as_ref())?;
            let (ids, support, logprobs) =
                (ids.raw(), support.as_ref().map(Input::raw), logprobs.raw());
            let [entropy, is_top1, mean_logit, squares] =
                [&mut entropy, &mut is_top1, &mut mean_logit, &mut squares]
                    .map(|output| output.as_mut().map(Output::raw));
            let options = raw::TokenLogprobsOptions {
                support: support.as_ref(),
                is_top1: is_top1.as_ref(),
                mean_logit: mean_logit.as_ref(),
                log_sum_sq_probs: squares.as_ref(),
                ..(&self.options).into()
            };
            match &self.source {
                Source::Logits(logits) => {
                    let logits = call.input("logits", logits)?;
                    run!(
                        call,
                        raw::lk_token_logprobs,
                        &logits.raw(),
                        &ids,
                        &logprobs,
                        entropy.as_ref(),
                        &options
                    )
                }
                Source::Head(head) => head.with_raw(&call, NAMES, |input, weight, linear| {
                    run!(
                        call,
                        raw::lk_linear_token_logprobs,
                        input,
                        weight,
                        &ids,
                        &logprobs,
                        entropy.as_ref(),
                        &options,
                        &linear
                    )
                }),
            }?;
        }
        let attach = |result: Output, field| {
            let scoring = self.clone();
            result
                .take()
                .function_of_all(op, &inputs, move |_, upstream| {
                    scoring.backward(field, upstream)
                })
        };
        let attach_any =
            |result: Option<Output>, field| result.map(|result| attach(result, field)).transpose();
        Ok(TokenLogprobs {
            logprobs: attach(logprobs, Field::Logprobs)?,
            entropy: attach_any(entropy, Field::Entropy)?,
            is_top1: Output::tensor(is_top1),
            mean_logit: attach_any(mean_logit, Field::MeanLogit)?,
            log_sum_sq_probs: attach_any(squares, Field::LogSumSqProbs)?,
        })
    }

    /// `upstream` is the gradient of `field`.
    fn backward(&self, field: Field, upstream: &Tensor) -> Result<Gradients> {
        let (op, inputs) = self.op_and_inputs();
        let call = Call::new(op, inputs[0]);
        let (ids, upstream) = (
            call.input("ids", &self.ids)?,
            call.input("upstream", upstream)?,
        );
        let support = call.optional_input("support", self.support.as_ref())?;
        let (ids, upstream, support) =
            (ids.raw(), upstream.raw(), support.as_ref().map(Input::raw));
        let (upstream, zero) = (raw::Number::tensor(&upstream), 0.0.into());
        let of = |one| (field == one).then_some(&upstream);
        let (logprobs, entropy) = (of(Field::Logprobs).unwrap_or(&zero), of(Field::Entropy));
        let options = raw::TokenLogprobsOptions {
            support: support.as_ref(),
            mean_logit_upstream: of(Field::MeanLogit),
            log_sum_sq_probs_upstream: of(Field::LogSumSqProbs),
            ..(&self.options).into()
        };
        match &self.source {
            Source::Logits(logits) => {
                let (source, mut grad) =
                    (call.input("logits", logits)?, call.output(logits.dtype())?);
                run!(
                    call,
                    raw::lk_token_logprobs_backward,
                    &source.raw(),
                    &ids,
                    logprobs,
                    entropy,
                    &grad.raw(),
                    &options
                )?;
                Ok([Some(grad.take().constant()), None, None])
            }
            Source::Head(head) => head.gradients(&call, |grads| {
                head.with_raw(&call, NAMES, |input, weight, linear| {
                    run!(
                        call,
                        raw::lk_linear_token_logprobs_backward,
                        input,
                        weight,
                        &ids,
                        logprobs,
                        entropy,
                        grads,
                        &options,
                        &linear
                    )
                })
            }),
        }
    }
}
