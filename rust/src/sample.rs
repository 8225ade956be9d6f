//! Draws tokens from logits of shape (..., V). Equal seed, step and logits give the same token here
//! as in C++ and Python.

use std::borrow::Cow;
use std::ptr;

use crate::error::check;
use crate::ffi::{self, call, List};
use crate::tensor::{saturated, Output};
use crate::{Context, Float, Id, Result, Tensor, View};

/// A list of token ids. `.into()` makes one of a slice.
#[derive(Clone, Copy, Debug)]
pub enum Ids<'a> {
    /// -1 is padding.
    I32(&'a [i32]),
    /// As tokenizers return them.
    U32(&'a [u32]),
    /// -1 is padding.
    I64(&'a [i64]),
}

macro_rules! ids_from {
    ($($variant:ident($id:ty)),*) => {$(
        impl<'a> From<&'a [$id]> for Ids<'a> {
            fn from(ids: &'a [$id]) -> Self {
                Self::$variant(ids)
            }
        }
    )*};
}
ids_from!(I32(i32), U32(u32), I64(i64));

impl<'a> Ids<'a> {
    fn widened(self) -> Cow<'a, [i64]> {
        match self {
            Self::I32(ids) => ids.iter().map(|&id| i64::from(id)).collect(),
            Self::U32(ids) => ids.iter().map(|&id| i64::from(id)).collect(),
            Self::I64(ids) => ids.into(),
        }
    }
}

/// The filters apply in the order: allowed, bias, penalties, n-grams, temperature, top_k, top_p,
/// min_p. End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug)]
pub struct SampleOptions<'a> {
    /// Without one, each call takes fresh entropy.
    pub seed: Option<u64>,
    /// Selects one of the seed's random numbers. Add 1 for each token, or let a [`Sampler`] do so.
    pub step: Option<u64>,
    /// At least 0. 0 is greedy.
    pub temperature: f64,
    /// Keeps exactly this many tokens. 0 means no limit.
    pub top_k: usize,
    /// In (0, 1]: keeps the fewest most probable tokens that reach this share.
    pub top_p: f64,
    /// In [0, 1]: keeps the tokens with at least this share of the largest probability.
    pub min_p: f64,
    /// Ids, and what is added to their logits. -inf bans a token.
    pub logit_bias: &'a [(i64, f32)],
    /// One bit a token, low bit first. 1 allows it, and tokens past the end are banned.
    pub allowed: Option<&'a [i32]>,
    /// Only the repetition penalty counts these. An id past the logits' width is skipped.
    pub prompt_ids: Option<Ids<'a>>,
    /// The tokens drawn so far.
    pub output_ids: Option<Ids<'a>>,
    /// Above 0: divides the positive, and multiplies the negative, logit of each token seen.
    pub repetition_penalty: f64,
    /// Subtracted once from the logit of each token in the output.
    pub presence_penalty: f64,
    /// Subtracted once for each time that the token is in the output.
    pub frequency_penalty: f64,
    /// Bans each token that would repeat an n-gram of this size in the prompt and the output, which
    /// count as one sequence. 0 bans none.
    pub no_repeat_ngram_size: usize,
}

impl Default for SampleOptions<'_> {
    fn default() -> Self {
        let raw = ffi::SampleRequest::default();
        Self {
            seed: None,
            step: None,
            temperature: raw.temperature,
            top_k: 0,
            top_p: raw.top_p,
            min_p: raw.min_p,
            logit_bias: &[],
            allowed: None,
            prompt_ids: None,
            output_ids: None,
            repetition_penalty: raw.repetition_penalty,
            presence_penalty: raw.presence_penalty,
            frequency_penalty: raw.frequency_penalty,
            no_repeat_ngram_size: 0,
        }
    }
}

impl SampleOptions<'_> {
    fn with_raw<R>(&self, on_invalid: OnInvalid, call: impl FnOnce(&ffi::SampleOptions) -> R) -> R {
        let (bias_ids, bias_values): (Vec<_>, Vec<_>) = self.logit_bias.iter().copied().unzip();
        let (bias_ids, bias_values) = (View::vector(&bias_ids), View::vector(&bias_values));
        let is_biased = !self.logit_bias.is_empty();
        let (prompt, output) = (
            self.prompt_ids.map(Ids::widened),
            self.output_ids.map(Ids::widened),
        );
        call(&ffi::SampleOptions {
            seed: self.seed.map(Into::into).as_ref(),
            step: self.step.map(Into::into).as_ref(),
            on_invalid: on_invalid as i32,
            temperature: self.temperature.into(),
            top_k: saturated(self.top_k).into(),
            top_p: self.top_p.into(),
            min_p: self.min_p.into(),
            bias_ids: is_biased.then_some(&bias_ids.raw()),
            bias_values: is_biased.then_some(&bias_values.raw()),
            allowed: self
                .allowed
                .map(View::vector)
                .as_ref()
                .map(View::raw)
                .as_ref(),
            prompt_ids: prompt
                .as_deref()
                .map(View::vector)
                .as_ref()
                .map(View::raw)
                .as_ref(),
            output_ids: output
                .as_deref()
                .map(View::vector)
                .as_ref()
                .map(View::raw)
                .as_ref(),
            repetition_penalty: self.repetition_penalty.into(),
            presence_penalty: self.presence_penalty.into(),
            frequency_penalty: self.frequency_penalty.into(),
            no_repeat_ngram_size: saturated(self.no_repeat_ngram_size).into(),
            ..Default::default()
        })
    }
}

/// One row's options, with their lists in the types that the library takes.
struct Request<'a> {
    options: &'a SampleOptions<'a>,
    biases: Vec<ffi::TokenBias>,
    prompt: Option<Cow<'a, [i64]>>,
    output: Option<Cow<'a, [i64]>>,
}

impl<'a> Request<'a> {
    fn new(options: &'a SampleOptions<'a>) -> Self {
        Self {
            options,
            biases: options
                .logit_bias
                .iter()
                .map(|&(id, bias)| ffi::TokenBias { id, bias })
                .collect(),
            prompt: options.prompt_ids.map(Ids::widened),
            output: options.output_ids.map(Ids::widened),
        }
    }

    fn raw(&self) -> ffi::SampleRequest<'_> {
        let options = self.options;
        ffi::SampleRequest {
            seed: options.seed.as_ref(),
            step: options.step.as_ref(),
            temperature: options.temperature,
            top_k: saturated(options.top_k),
            top_p: options.top_p,
            min_p: options.min_p,
            logit_bias: List::new(Some(&self.biases)),
            allowed: List::new(options.allowed),
            prompt_ids: List::new(self.prompt.as_deref()),
            output_ids: List::new(self.output.as_deref()),
            repetition_penalty: options.repetition_penalty,
            presence_penalty: options.presence_penalty,
            frequency_penalty: options.frequency_penalty,
            no_repeat_ngram_size: saturated(options.no_repeat_ngram_size),
            ..Default::default()
        }
    }
}

/// What happens if a row cannot be sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnInvalid {
    /// The call fails.
    #[default]
    Raise = ffi::ON_INVALID_RAISE as isize,
    /// It gets the token -1 and a status, and the other rows are sampled as usual.
    Flag = ffi::ON_INVALID_FLAG as isize,
}

/// Why a row got no token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SampleStatus {
    /// It got a token.
    Ok,
    /// A logit is NaN.
    NaN,
    /// A logit is +inf.
    Infinity,
    /// A setting or a bias is outside its range.
    BadSetting,
    /// An id of the bias, the prompt or the output is outside the vocabulary.
    BadId,
    /// Every token is -inf or banned.
    AllMasked,
}

/// Log-probabilities are those of the logits as they were given, before any filter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Samples {
    /// One for each row.
    pub tokens: Tensor<i64>,
    /// One for each row.
    pub status: Vec<SampleStatus>,
    /// The log-probability of each token.
    pub logprobs: Tensor<f32>,
    /// Each row's most probable tokens, from the first down.
    pub top_ids: Tensor<i64>,
    /// The log-probabilities of `top_ids`.
    pub top_logprobs: Tensor<f32>,
}

impl Samples {
    fn written_by(
        top: usize,
        call: impl FnOnce(&ffi::SampleOutputs) -> Result<()>,
    ) -> Result<Self> {
        let (mut tokens, mut logprobs) = (Output::new(), Output::new());
        let (mut top_ids, mut top_logprobs) = (Output::with_size(top), Output::new());
        let mut status = Output::<i32>::new();
        call(&ffi::SampleOutputs {
            tokens: Some(&tokens.raw_mut()),
            status: Some(&status.raw_mut()),
            logprobs: Some(&logprobs.raw_mut()),
            top_ids: Some(&top_ids.raw_mut()),
            top_logprobs: Some(&top_logprobs.raw_mut()),
            ..Default::default()
        })?;
        let status = status
            .take()
            .data()
            .iter()
            .map(|&number| match number {
                ffi::SAMPLE_OK => SampleStatus::Ok,
                ffi::SAMPLE_NAN => SampleStatus::NaN,
                ffi::SAMPLE_INFINITY => SampleStatus::Infinity,
                ffi::SAMPLE_BAD_SETTING => SampleStatus::BadSetting,
                ffi::SAMPLE_BAD_ID => SampleStatus::BadId,
                ffi::SAMPLE_ALL_MASKED => SampleStatus::AllMasked,
                _ => unreachable!("the library wrote the unknown status {number}"),
            })
            .collect();
        Ok(Self {
            tokens: tokens.take(),
            status,
            logprobs: logprobs.take(),
            top_ids: top_ids.take(),
            top_logprobs: top_logprobs.take(),
        })
    }
}

impl Context {
    /// One token a row. A row with NaN or +inf, or with no token left, is an error.
    pub fn sample(
        &mut self,
        logits: View<impl Float>,
        options: &SampleOptions,
    ) -> Result<Tensor<i64>> {
        let mut tokens = Output::new();
        options.with_raw(OnInvalid::Raise, |options| {
            call!(
                ffi::lk_sample,
                self,
                &logits.raw(),
                &tokens.raw_mut(),
                options
            )
        })?;
        Ok(tokens.take())
    }

    /// With the `top_logprobs` most probable tokens of each row.
    pub fn sample_with_logprobs(
        &mut self,
        logits: View<impl Float>,
        options: &SampleOptions,
        top_logprobs: usize,
        on_invalid: OnInvalid,
    ) -> Result<Samples> {
        Samples::written_by(top_logprobs, |outputs| {
            options.with_raw(on_invalid, |options| {
                call!(
                    ffi::lk_sample_with_logprobs,
                    self,
                    &logits.raw(),
                    outputs,
                    options
                )
            })
        })
    }

    /// With options for each row, as a server has them. A row's place in the batch does not change
    /// its token, and its step is by default the length of its `output_ids`.
    pub fn sample_requests(
        &mut self,
        logits: View<impl Float>,
        requests: &[SampleOptions],
        top_logprobs: usize,
        on_invalid: OnInvalid,
    ) -> Result<Samples> {
        let requests: Vec<_> = requests.iter().map(Request::new).collect();
        let raw: Vec<_> = requests.iter().map(Request::raw).collect();
        Samples::written_by(top_logprobs, |outputs| {
            call!(
                ffi::lk_sample_requests,
                self,
                &logits.raw(),
                raw.as_ptr(),
                raw.len(),
                outputs,
                on_invalid as i32
            )
        })
    }

    /// Speculative decoding: the tokens of a draft that the target accepts and one more, padded with
    /// -1, and their counts. `logits` (..., K + 1, V) are the target's, and -1 ends `draft_ids`
    /// (..., K). Place i takes step + i.
    ///
    /// Without `draft_probs` (..., K, V), a draft token is accepted if [`sample`](Self::sample) would
    /// draw it, so the draft changes no token of the text. With them it is accepted more often.
    pub fn verify_draft<T: Float>(
        &mut self,
        logits: View<T>,
        draft_ids: View<impl Id>,
        draft_probs: Option<View<f32>>,
        options: &SampleOptions,
    ) -> Result<(Tensor<i64>, Tensor<i64>)> {
        let (mut tokens, mut counts) = (Output::new(), Output::new());
        options.with_raw(OnInvalid::Raise, |options| {
            call!(
                ffi::lk_verify_draft,
                self,
                &logits.raw(),
                &draft_ids.raw(),
                &tokens.raw_mut(),
                &counts.raw_mut(),
                options,
                draft_probs.as_ref().map(View::raw).as_ref()
            )
        })?;
        Ok((tokens.take(), counts.take()))
    }

    /// The probabilities that [`sample`](Self::sample) draws from.
    pub fn sampling_probs(
        &mut self,
        logits: View<impl Float>,
        options: &SampleOptions,
    ) -> Result<Tensor<f32>> {
        let mut probs = Output::new();
        options.with_raw(OnInvalid::Raise, |options| {
            call!(
                ffi::lk_sampling_probs,
                self,
                &logits.raw(),
                &probs.raw_mut(),
                options
            )
        })?;
        Ok(probs.take())
    }
}

/// Samples with steps 0, 1, 2, ..., and names the step in its errors. A failure uses no step.
#[derive(Debug)]
pub struct Sampler<'a> {
    raw: ffi::Sampler,
    options: SampleOptions<'a>,
}

// SAFETY: a sampler is tied to no thread, and every call borrows it mutably.
unsafe impl Send for Sampler<'_> {}

impl<'a> Sampler<'a> {
    /// `options.step`, if given, is the first step.
    pub fn new(options: SampleOptions<'a>) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointers that the sampler keeps are replaced before each use.
        check(options.with_raw(OnInvalid::Raise, |it| unsafe {
            ffi::lk_sampler_create(&mut raw, it)
        }))?;
        Ok(Self { raw, options })
    }

    /// One token a row.
    pub fn sample(
        &mut self,
        context: &mut Context,
        logits: View<impl Float>,
    ) -> Result<Tensor<i64>> {
        self.draw(context, logits, self.options)
    }

    /// With the tokens drawn so far, for the penalties.
    pub fn sample_after<'b>(
        &mut self,
        context: &mut Context,
        logits: View<impl Float>,
        output_ids: impl Into<Ids<'b>>,
    ) -> Result<Tensor<i64>> {
        self.draw(
            context,
            logits,
            SampleOptions {
                output_ids: Some(output_ids.into()),
                ..self.options
            },
        )
    }

    fn draw(
        &mut self,
        context: &mut Context,
        logits: View<impl Float>,
        options: SampleOptions,
    ) -> Result<Tensor<i64>> {
        let mut tokens = Output::new();
        // SAFETY: the sampler is alive, and the options' lists last until both calls have returned.
        options.with_raw(OnInvalid::Raise, |options| unsafe {
            check(ffi::lk_sampler_set_options(self.raw, options))?;
            check(ffi::lk_sampler_sample(
                self.raw,
                context.raw(),
                &logits.raw(),
                &tokens.raw_mut(),
            ))
        })?;
        Ok(tokens.take())
    }
}

impl Drop for Sampler<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing uses the sampler after this.
        unsafe { ffi::lk_sampler_destroy(self.raw) }
    }
}
