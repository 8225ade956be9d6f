//! The log-probability of one token in each row of logits.

use crate::ffi::{self, call};
use crate::tensor::Output;
use crate::{Context, Float, Id, Result, Tensor, View};

/// A logit is scaled, then capped, then divided by the temperature. End a literal with
/// `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug)]
pub struct TokenLogprobsOptions {
    /// Above 0.
    pub temperature: f64,
    /// Above 0.
    pub logit_scale: f64,
    /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
    pub softcap: Option<f64>,
    /// At this id the results and the gradient are 0. -100 by default.
    pub ignore_index: i64,
    /// Whether to compute each row's entropy too.
    pub entropy: bool,
}

impl Default for TokenLogprobsOptions {
    fn default() -> Self {
        let raw = ffi::TokenLogprobsOptions::default();
        Self {
            temperature: raw.temperature,
            logit_scale: raw.logit_scale,
            softcap: None,
            ignore_index: raw.ignore_index,
            entropy: false,
        }
    }
}

impl<'a> From<&'a TokenLogprobsOptions> for ffi::TokenLogprobsOptions<'a> {
    fn from(options: &'a TokenLogprobsOptions) -> Self {
        Self {
            temperature: options.temperature,
            logit_scale: options.logit_scale,
            softcap: options.softcap.as_ref(),
            ignore_index: options.ignore_index,
            ..Default::default()
        }
    }
}

/// Each has the shape of the ids.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenLogprobs<R> {
    /// The log-probability of each id in its row.
    pub logprobs: Tensor<R>,
    /// In nats, if the options ask for it.
    pub entropy: Option<Tensor<R>>,
}

impl<R: Float> TokenLogprobs<R> {
    pub(crate) fn written_by(
        options: &TokenLogprobsOptions,
        call: impl FnOnce(&ffi::Out, Option<&ffi::Out>) -> Result<()>,
    ) -> Result<Self> {
        let (mut logprobs, mut entropy) = (Output::new(), options.entropy.then(Output::new));
        call(
            &logprobs.raw_mut(),
            entropy.as_mut().map(Output::raw_mut).as_ref(),
        )?;
        Ok(Self {
            logprobs: logprobs.take(),
            entropy: entropy.map(Output::take),
        })
    }
}

impl Context {
    /// `logits` has shape (..., V), and `ids` shape (...).
    pub fn token_logprobs<T: Float>(
        &mut self,
        logits: View<T>,
        ids: View<impl Id>,
        options: &TokenLogprobsOptions,
    ) -> Result<TokenLogprobs<T::Real>> {
        TokenLogprobs::written_by(options, |logprobs, entropy| {
            call!(
                ffi::lk_token_logprobs,
                self,
                &logits.raw(),
                &ids.raw(),
                logprobs,
                entropy,
                &options.into()
            )
        })
    }

    /// The gradient of `logits`, from those of the two results, which broadcast to the ids' shape.
    pub fn token_logprobs_backward<T: Float>(
        &mut self,
        logits: View<T>,
        ids: View<impl Id>,
        (upstream, entropy_upstream): (View<T::Real>, Option<View<T::Real>>),
        options: &TokenLogprobsOptions,
    ) -> Result<Tensor<T>> {
        let mut grad = Output::new();
        let (upstream, entropy) = (upstream.raw(), entropy_upstream.as_ref().map(View::raw));
        let (upstream, entropy) = (
            ffi::Number::tensor(&upstream),
            entropy.as_ref().map(ffi::Number::tensor),
        );
        call!(
            ffi::lk_token_logprobs_backward,
            self,
            &logits.raw(),
            &ids.raw(),
            &upstream,
            entropy.as_ref(),
            &grad.raw_mut(),
            &options.into()
        )?;
        Ok(grad.take())
    }
}
