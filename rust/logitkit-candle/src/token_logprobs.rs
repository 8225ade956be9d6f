//! The log-probability of one token in each row of logits.

use candle_core::{Result, Tensor};
use logitkit::{TokenLogprobsOptions, raw};

use crate::call::{Call, run};
use crate::tensor::{Output, real_dtype};

const OP: &str = "token_logprobs";

/// Each has the shape of the ids, and is F32, or F64 for F64 logits. Gradients flow from both.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenLogprobs {
    /// The log-probability of each id in its row.
    pub logprobs: Tensor,
    /// In nats, if the options ask for it.
    pub entropy: Option<Tensor>,
}

/// In place of `log_softmax` followed by `gather`. `logits` has shape (..., V), and `ids` and the
/// result have shape (...). The result is F32, or F64 for F64 logits, and 0 where the id is -100.
pub fn token_logprobs(logits: &Tensor, ids: &Tensor) -> Result<Tensor> {
    Ok(token_logprobs_with(logits, ids, &Default::default())?.logprobs)
}

/// [`token_logprobs`] with a temperature, a cap or the entropy.
pub fn token_logprobs_with(
    logits: &Tensor,
    ids: &Tensor,
    options: &TokenLogprobsOptions,
) -> Result<TokenLogprobs> {
    let call = Call::new(OP, logits);
    let (source, tokens) = (call.input("logits", logits)?, call.input("ids", ids)?);
    let output = || call.output(real_dtype(logits.dtype()));
    let (mut logprobs, mut entropy) = (output()?, options.entropy.then(output).transpose()?);
    run!(
        call,
        raw::lk_token_logprobs,
        &source.raw(),
        &tokens.raw(),
        &logprobs.raw(),
        entropy.as_mut().map(Output::raw).as_ref(),
        &options.into()
    )?;
    let attach = |result: Output, is_entropy: bool| {
        let (ids, options) = (ids.clone(), *options);
        result
            .take()
            .function_of(OP, logits, move |logits, upstream| {
                backward(logits, &ids, upstream, is_entropy, &options)
            })
    };
    Ok(TokenLogprobs {
        logprobs: attach(logprobs, false)?,
        entropy: entropy.map(|entropy| attach(entropy, true)).transpose()?,
    })
}

/// `upstream` is the gradient of the entropy if `is_entropy`, and else of the log-probabilities.
fn backward(
    logits: &Tensor,
    ids: &Tensor,
    upstream: &Tensor,
    is_entropy: bool,
    options: &TokenLogprobsOptions,
) -> Result<Tensor> {
    let call = Call::new(OP, logits);
    let (source, ids) = (call.input("logits", logits)?, call.input("ids", ids)?);
    let upstream = call.input("upstream", upstream)?;
    let upstream = upstream.raw();
    let (upstream, zero) = (raw::Number::tensor(&upstream), 0.0.into());
    let mut grad = call.output(logits.dtype())?;
    run!(
        call,
        raw::lk_token_logprobs_backward,
        &source.raw(),
        &ids.raw(),
        if is_entropy { &zero } else { &upstream },
        is_entropy.then_some(&upstream),
        &grad.raw(),
        &options.into()
    )?;
    Ok(grad.take().constant())
}
