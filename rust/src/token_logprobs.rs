//! The log-probabilities of chosen tokens in each row of logits, and statistics of the row.

use crate::ffi::{self, call};
use crate::tensor::Output;
use crate::{Context, Float, Id, Linear, LinearGrads, Result, Tensor, View};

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
    /// This id is padding, whose log-probability is 0. A row that has only padding is not read.
    /// -100 by default.
    pub ignore_index: i64,
    /// Whether to compute each row's entropy too.
    pub entropy: bool,
    /// Whether to compute `is_top1`, `mean_logit` and `log_sum_sq_probs` too.
    pub stats: bool,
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
            stats: false,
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

/// `logprobs` and `is_top1` have the shape of the ids, and the others have one number for each row.
/// Only `logprobs` depends on a support.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenLogprobs<R> {
    /// The log-probability of each id in its row.
    pub logprobs: Tensor<R>,
    /// In nats, if the options ask for it.
    pub entropy: Option<Tensor<R>>,
    /// Whether each id is its row's argmax, the lowest index among ties.
    pub is_top1: Option<Tensor<bool>>,
    /// After the scale, the cap and the temperature.
    pub mean_logit: Option<Tensor<R>>,
    /// log(sum(p²)) over the row's probabilities p.
    pub log_sum_sq_probs: Option<Tensor<R>>,
}

/// The gradients of the fields of [`TokenLogprobs`], each of which broadcasts to its field's shape.
/// One that is `None` is 0. End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug)]
pub struct TokenLogprobsUpstream<'a, R> {
    /// Of the log-probabilities.
    pub logprobs: Option<View<'a, R>>,
    /// Of the entropy.
    pub entropy: Option<View<'a, R>>,
    /// Of the mean logit.
    pub mean_logit: Option<View<'a, R>>,
    /// Of log(sum(p²)).
    pub log_sum_sq_probs: Option<View<'a, R>>,
}

impl<R> Default for TokenLogprobsUpstream<'_, R> {
    fn default() -> Self {
        Self {
            logprobs: None,
            entropy: None,
            mean_logit: None,
            log_sum_sq_probs: None,
        }
    }
}

impl<'a, R> TokenLogprobsUpstream<'a, R> {
    fn of((logprobs, entropy): (View<'a, R>, Option<View<'a, R>>)) -> Self {
        Self {
            logprobs: Some(logprobs),
            entropy,
            ..Default::default()
        }
    }
}

/// `call` is given the log-probabilities, the entropy and the options.
fn forward<R: Float>(
    support: Option<View<impl Id>>,
    options: &TokenLogprobsOptions,
    call: impl FnOnce(&ffi::Out, Option<&ffi::Out>, &ffi::TokenLogprobsOptions) -> Result<()>,
) -> Result<TokenLogprobs<R>> {
    let (mut logprobs, mut is_top1) = (Output::new(), options.stats.then(Output::new));
    let [mut entropy, mut mean_logit, mut squares] =
        [options.entropy, options.stats, options.stats].map(|wanted| wanted.then(Output::new));
    call(
        &logprobs.raw_mut(),
        entropy.as_mut().map(Output::raw_mut).as_ref(),
        &ffi::TokenLogprobsOptions {
            support: support.as_ref().map(View::raw).as_ref(),
            is_top1: is_top1.as_mut().map(Output::raw_mut).as_ref(),
            mean_logit: mean_logit.as_mut().map(Output::raw_mut).as_ref(),
            log_sum_sq_probs: squares.as_mut().map(Output::raw_mut).as_ref(),
            ..options.into()
        },
    )?;
    Ok(TokenLogprobs {
        logprobs: logprobs.take(),
        entropy: entropy.map(Output::take),
        is_top1: is_top1.map(Output::take),
        mean_logit: mean_logit.map(Output::take),
        log_sum_sq_probs: squares.map(Output::take),
    })
}

/// `call` is given the upstream gradients of the log-probabilities and the entropy, and the options.
fn backward<R: Float>(
    support: Option<View<impl Id>>,
    upstream: &TokenLogprobsUpstream<R>,
    options: &TokenLogprobsOptions,
    call: impl FnOnce(&ffi::Number, Option<&ffi::Number>, &ffi::TokenLogprobsOptions) -> Result<()>,
) -> Result<()> {
    let views = [
        &upstream.logprobs,
        &upstream.entropy,
        &upstream.mean_logit,
        &upstream.log_sum_sq_probs,
    ]
    .map(|view| view.as_ref().map(View::raw));
    let [logprobs, entropy, mean_logit, squares] =
        [0, 1, 2, 3].map(|i| views[i].as_ref().map(ffi::Number::tensor));
    call(
        &logprobs.unwrap_or(0.0.into()),
        entropy.as_ref(),
        &ffi::TokenLogprobsOptions {
            support: support.as_ref().map(View::raw).as_ref(),
            mean_logit_upstream: mean_logit.as_ref(),
            log_sum_sq_probs_upstream: squares.as_ref(),
            ..options.into()
        },
    )
}

impl Context {
    /// `logits` has shape (..., V), and `ids` shape (...) for one id a row or (..., K) for several.
    pub fn token_logprobs<T: Float>(
        &mut self,
        logits: View<T>,
        ids: View<impl Id>,
        options: &TokenLogprobsOptions,
    ) -> Result<TokenLogprobs<T::Real>> {
        self.token_logprobs_with(logits, ids, None, options)
    }

    /// The same with a `support` of shape (..., S): the set of tokens that each row's softmax is
    /// taken over, padded with `ignore_index`. An id outside it has the log-probability -inf.
    pub fn token_logprobs_with<T: Float, I: Id>(
        &mut self,
        logits: View<T>,
        ids: View<I>,
        support: Option<View<I>>,
        options: &TokenLogprobsOptions,
    ) -> Result<TokenLogprobs<T::Real>> {
        forward(support, options, |logprobs, entropy, options| {
            call!(
                ffi::lk_token_logprobs,
                self,
                &logits.raw(),
                &ids.raw(),
                logprobs,
                entropy,
                options
            )
        })
    }

    /// The gradient of `logits`, from those of the log-probabilities and of the entropy.
    pub fn token_logprobs_backward<T: Float>(
        &mut self,
        logits: View<T>,
        ids: View<impl Id>,
        (upstream, entropy_upstream): (View<T::Real>, Option<View<T::Real>>),
        options: &TokenLogprobsOptions,
    ) -> Result<Tensor<T>> {
        let upstream = TokenLogprobsUpstream::of((upstream, entropy_upstream));
        self.token_logprobs_backward_with(logits, ids, None, &upstream, options)
    }

    /// The same with a support, and from the gradient of any result.
    pub fn token_logprobs_backward_with<T: Float, I: Id>(
        &mut self,
        logits: View<T>,
        ids: View<I>,
        support: Option<View<I>>,
        upstream: &TokenLogprobsUpstream<T::Real>,
        options: &TokenLogprobsOptions,
    ) -> Result<Tensor<T>> {
        let mut grad = Output::new();
        backward(support, upstream, options, |logprobs, entropy, options| {
            call!(
                ffi::lk_token_logprobs_backward,
                self,
                &logits.raw(),
                &ids.raw(),
                logprobs,
                entropy,
                &grad.raw_mut(),
                options
            )
        })?;
        Ok(grad.take())
    }

    /// [`token_logprobs`](Self::token_logprobs) of hidden states that go through `linear`.
    pub fn linear_token_logprobs<T: Float>(
        &mut self,
        input: View<T>,
        linear: &Linear<T>,
        ids: View<impl Id>,
        options: &TokenLogprobsOptions,
    ) -> Result<TokenLogprobs<T::Real>> {
        self.linear_token_logprobs_with(input, linear, ids, None, options)
    }

    /// The same with a support.
    pub fn linear_token_logprobs_with<T: Float, I: Id>(
        &mut self,
        input: View<T>,
        linear: &Linear<T>,
        ids: View<I>,
        support: Option<View<I>>,
        options: &TokenLogprobsOptions,
    ) -> Result<TokenLogprobs<T::Real>> {
        forward(support, options, |logprobs, entropy, options| {
            linear.with_raw(|weight, linear| {
                call!(
                    ffi::lk_linear_token_logprobs,
                    self,
                    &input.raw(),
                    weight,
                    &ids.raw(),
                    logprobs,
                    entropy,
                    options,
                    linear
                )
            })
        })
    }

    /// Writes `grads`, from the gradients of the log-probabilities and of the entropy.
    pub fn linear_token_logprobs_backward<T: Float>(
        &mut self,
        input: View<T>,
        linear: &Linear<T>,
        ids: View<impl Id>,
        (upstream, entropy_upstream): (View<T::Real>, Option<View<T::Real>>),
        grads: LinearGrads<T>,
        options: &TokenLogprobsOptions,
    ) -> Result<()> {
        let upstream = TokenLogprobsUpstream::of((upstream, entropy_upstream));
        self.linear_token_logprobs_backward_with(
            input,
            linear,
            (ids, None),
            &upstream,
            grads,
            options,
        )
    }

    /// The same with a support, and from the gradient of any result.
    pub fn linear_token_logprobs_backward_with<T: Float, I: Id>(
        &mut self,
        input: View<T>,
        linear: &Linear<T>,
        (ids, support): (View<I>, Option<View<I>>),
        upstream: &TokenLogprobsUpstream<T::Real>,
        grads: LinearGrads<T>,
        options: &TokenLogprobsOptions,
    ) -> Result<()> {
        backward(support, upstream, options, |logprobs, entropy, options| {
            grads.with_raw(&input, linear, |grads| {
                linear.with_raw(|weight, linear| {
                    call!(
                        ffi::lk_linear_token_logprobs_backward,
                        self,
                        &input.raw(),
                        weight,
                        &ids.raw(),
                        logprobs,
                        entropy,
                        grads,
                        options,
                        linear
                    )
                })
            })
        })
    }
}
