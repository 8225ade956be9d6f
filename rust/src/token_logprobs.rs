//! The log-probability of one token in each row of logits.

use crate::ffi::{self, call};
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

impl TokenLogprobsOptions {
    pub(crate) fn raw(&self) -> ffi::TokenLogprobsOptions<'_> {
        ffi::TokenLogprobsOptions {
            temperature: self.temperature,
            logit_scale: self.logit_scale,
            softcap: self.softcap.as_ref(),
            ignore_index: self.ignore_index,
            ..Default::default()
        }
    }
}

/// Each has the shape of the ids.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenLogprobs<R> {
    /// Of each id in its row.
    pub logprobs: Tensor<R>,
    /// In nats, if the options ask for it.
    pub entropy: Option<Tensor<R>>,
}

impl<R: Float> TokenLogprobs<R> {
    pub(crate) fn zeros(shape: &[usize], options: &TokenLogprobsOptions) -> Result<Self> {
        Ok(Self {
            logprobs: Tensor::zeros(shape)?,
            entropy: options.entropy.then(|| Tensor::zeros(shape)).transpose()?,
        })
    }

    pub(crate) fn raw_mut(&mut self) -> (ffi::Out<'_>, Option<ffi::Out<'_>>) {
        (
            self.logprobs.raw_mut(),
            self.entropy.as_mut().map(Tensor::raw_mut),
        )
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
        let mut results = TokenLogprobs::zeros(&ids.shape(), options)?;
        let (logprobs, entropy) = results.raw_mut();
        call!(
            ffi::lk_token_logprobs,
            self,
            &logits.raw(),
            &ids.raw(),
            &logprobs,
            entropy.as_ref(),
            &options.raw()
        )?;
        Ok(results)
    }

    /// The gradient of `logits`, from those of the two results, which broadcast to the ids' shape.
    pub fn token_logprobs_backward<T: Float>(
        &mut self,
        logits: View<T>,
        ids: View<impl Id>,
        (upstream, entropy_upstream): (View<T::Real>, Option<View<T::Real>>),
        options: &TokenLogprobsOptions,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(&logits.shape())?;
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
            &options.raw()
        )?;
        Ok(grad)
    }
}
