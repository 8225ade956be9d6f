//! In place of `candle_transformers::generation`.

use candle_core::{D, DType, Device, Result, Tensor, WithDType};
use logitkit::{ErrorKind, ErrorValue, raw};

use crate::call::{Call, run};
use crate::error::wrapped;
use crate::rows::{max, softmax, topk};
use crate::tensor::{Input, on_host, saturated};

/// candle's strategies, with its distributions. A `p` outside (0, 1) and a `k` of 0 set no limit,
/// and temperature 0 is greedy.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)] // For the fields, whose names say what they are.
pub enum Sampling {
    /// The most probable token, and of equal ones the first.
    ArgMax,
    /// Any token.
    All { temperature: f64 },
    /// One of the `k` most probable tokens.
    TopK { k: usize, temperature: f64 },
    /// One of the fewest most probable tokens whose probabilities reach `p`.
    TopP { p: f64, temperature: f64 },
    /// A token that both limits keep. As in candle, and unlike in transformers, `p` is a share of
    /// the whole distribution and not of what `k` leaves.
    TopKThenTopP { k: usize, p: f64, temperature: f64 },
    /// The distribution of `All`. As in candle, `sample_f` does not call its function.
    GumbelSoftmax { temperature: f64 },
}

/// What candle's sampler lacks. The order is: `allowed`, bias, penalties, n-grams, then the
/// [`Sampling`], and last `min_p`. End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug)]
pub struct Filters<'a> {
    /// One bit a token, low bit first, as grammar engines give it. 1 allows the token, and tokens
    /// past the end are banned.
    pub allowed: Option<&'a [i32]>,
    /// Ids, and what is added to their logits. -inf bans a token.
    pub logit_bias: &'a [(u32, f32)],
    /// Only the repetition penalty counts these. An id past the logits' width is skipped.
    pub prompt_ids: &'a [u32],
    /// The tokens drawn so far.
    pub output_ids: &'a [u32],
    /// Above 0: divides the positive, and multiplies the negative, logit of each token seen.
    pub repetition_penalty: f64,
    /// Subtracted once from the logit of each token in the output.
    pub presence_penalty: f64,
    /// Subtracted once for each time that the token is in the output.
    pub frequency_penalty: f64,
    /// In [0, 1]: keeps the tokens with at least this share of the largest probability.
    pub min_p: f64,
    /// Bans each token that would repeat an n-gram of this size in the prompt and the output, which
    /// count as one sequence. 0 bans none.
    pub no_repeat_ngram_size: usize,
}

impl Default for Filters<'_> {
    fn default() -> Self {
        Self {
            allowed: None,
            logit_bias: &[],
            prompt_ids: &[],
            output_ids: &[],
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            min_p: 0.0,
            no_repeat_ngram_size: 0,
        }
    }
}

/// Draws one token at a time. Logits that hold NaN or +inf, or only -inf, are an error, in greedy
/// decoding too.
///
/// The n-th token is the one that logitkit's `sample` draws at step n, from 0, in any language and
/// on any device. It is not the one that candle's generator draws for that seed. A call that fails
/// uses no step.
#[derive(Clone, Debug)]
pub struct LogitsProcessor {
    seed: u64,
    step: u64,
    sampling: Sampling,
}

/// A [`Sampling`] in the library's terms: `top_k` 0 and `top_p` 1 set no limit.
#[derive(Clone, Copy)]
struct Limits {
    temperature: f64,
    top_k: usize,
    top_p: f64,
}

impl Sampling {
    fn limits(&self) -> Limits {
        let (temperature, top_k, p) = match *self {
            Self::ArgMax => (0.0, 0, 1.0),
            Self::All { temperature } | Self::GumbelSoftmax { temperature } => {
                (temperature, 0, 1.0)
            }
            Self::TopK { k, temperature } => (temperature, k, 1.0),
            Self::TopP { p, temperature } => (temperature, 0, p),
            Self::TopKThenTopP { k, p, temperature } => (temperature, k, p),
        };
        // A NaN stays, so that the library refuses it.
        let top_p = if p <= 0.0 { 1.0 } else { p.clamp(0.0, 1.0) };
        Limits {
            temperature,
            top_k,
            top_p,
        }
    }
}

impl Limits {
    /// The library's `top_p` is a share of what `top_k` leaves, and candle's is a sum of
    /// probabilities. So it is divided by `mass()`, the sum of those that `top_k` leaves.
    fn with_top_p_of(mut self, mass: impl FnOnce() -> Result<f64>) -> Result<Self> {
        if self.top_p < 1.0 {
            self.top_p = (self.top_p / mass()?).min(1.0);
        }
        Ok(self)
    }
}

impl LogitsProcessor {
    /// Without a temperature, or with one below 1e-7, it decodes greedily.
    pub fn new(seed: u64, temperature: Option<f64>, top_p: Option<f64>) -> Self {
        let sampling = match (temperature, top_p) {
            (None | Some(..1e-7), _) => Sampling::ArgMax,
            (Some(temperature), None) => Sampling::All { temperature },
            (Some(temperature), Some(p)) => Sampling::TopP { p, temperature },
        };
        Self::from_sampling(seed, sampling)
    }

    /// With any of candle's strategies.
    pub fn from_sampling(seed: u64, sampling: Sampling) -> Self {
        Self {
            seed,
            step: 0,
            sampling,
        }
    }

    /// Draws a token from one row of logits, with shape (V) or with more axes of size 1 in front.
    pub fn sample(&mut self, logits: &Tensor) -> Result<u32> {
        self.sample_with(logits, &Filters::default())
    }

    /// [`sample`](Self::sample) with filters and penalties.
    pub fn sample_with(&mut self, logits: &Tensor, filters: &Filters) -> Result<u32> {
        let logits = one_row(logits)?;
        self.draw(&logits, self.limits_for(&logits, filters)?, filters)
    }

    /// Speculative decoding: the tokens of `draft` that the target model accepts, and one more.
    /// `logits` has shape (K + 1, V): the target's, before each draft token and after the last. It
    /// takes a step for each token that it returns.
    ///
    /// Without `draft_probs`, these are the tokens that [`sample_with`](Self::sample_with) would draw
    /// one by one. With the probabilities (K, V) that the draft was drawn from, more are accepted, and
    /// they have the same distribution. `TopKThenTopP` is refused.
    pub fn verify_draft(
        &mut self,
        logits: &Tensor,
        draft: &[u32],
        draft_probs: Option<&Tensor>,
        filters: &Filters,
    ) -> Result<Vec<u32>> {
        let call = Call::new("verify_draft", logits);
        if let Sampling::TopKThenTopP { .. } = self.sampling {
            let why =
                "is TopKThenTopP, whose p would be another share at each place. Use TopK or TopP.";
            return Err(call.refusal(ErrorKind::Value, "sampling", &self.sampling, why));
        }
        // A GPU has no empty tensors, so the draft is cut from one that is longer.
        let padded = Tensor::new([draft, &[0]].concat(), logits.device())?;
        let draft = padded.narrow(0, 0, draft.len())?;
        let (mut tokens, mut count) = (call.output(DType::I64)?, call.output(DType::I64)?);
        self.with_raw(&call, self.sampling.limits(), filters, |options| {
            let (logits, draft) = (
                call.input("logits", logits)?,
                call.input("draft_ids", &draft)?,
            );
            let probs = call.optional_input("draft_probs", draft_probs)?;
            run!(
                call,
                raw::lk_verify_draft,
                &logits.raw(),
                &draft.raw(),
                &tokens.raw(),
                &count.raw(),
                options,
                probs.as_ref().map(Input::raw).as_ref()
            )
        })?;
        let tokens = tokens.take().constant().to_vec1::<i64>()?;
        let tokens: Vec<_> = tokens
            .into_iter()
            .map_while(|token| token.try_into().ok())
            .collect();
        self.step += tokens.len() as u64;
        Ok(tokens)
    }

    fn limits_for(&self, logits: &Tensor, filters: &Filters) -> Result<Limits> {
        let limits = self.sampling.limits();
        if !(limits.temperature > 0.0 && (1..logits.elem_count()).contains(&limits.top_k)) {
            return Ok(limits);
        }
        limits.with_top_p_of(|| {
            let unlimited = Limits {
                top_k: 0,
                top_p: 1.0,
                ..limits
            };
            let filters = Filters {
                min_p: 0.0,
                ..*filters
            };
            let probs = self.run(
                raw::lk_sampling_probs,
                DType::F32,
                logits,
                unlimited,
                &filters,
            )?;
            mass_of_top(&probs, limits.top_k)
        })
    }

    /// Lets `f` change the probabilities, after the temperature and before `k` and `p` apply. They
    /// must stay finite and at least 0. Greedy decoding does not call it.
    pub fn sample_f(&mut self, logits: &Tensor, f: impl FnOnce(&mut [f32])) -> Result<u32> {
        let limits = self.sampling.limits();
        let is_gumbel = matches!(self.sampling, Sampling::GumbelSoftmax { .. });
        if limits.temperature == 0.0 || is_gumbel {
            return self.sample(logits);
        }
        let logits = on_host(&one_row(logits)?)?;
        // This draw is discarded. It refuses bad logits and settings before `f` sees their effect.
        let top_only = Limits { top_k: 1, ..limits };
        self.run(
            raw::lk_sample,
            DType::I64,
            &logits,
            top_only,
            &Filters::default(),
        )?;

        let before = probabilities(&logits, limits.temperature)?;
        let mut probs = before.clone();
        f(&mut probs);
        if probs == before {
            return self.sample(&logits);
        }
        check_probabilities(&probs)?;
        let probs = Tensor::new(probs, &Device::Cpu)?;
        let limits = Limits {
            temperature: 1.0,
            ..limits
        };
        let limits = limits.with_top_p_of(|| mass_of_top(&probs, limits.top_k))?;
        self.draw(&probs.log()?, limits, &Filters::default())
    }

    fn draw(&mut self, logits: &Tensor, limits: Limits, filters: &Filters) -> Result<u32> {
        let token = self.run(raw::lk_sample, DType::I64, logits, limits, filters)?;
        let token = token.reshape(())?.to_scalar::<i64>()?;
        self.step += 1;
        Ok(token as u32) // The library refuses a vocabulary of 2^24 or more.
    }

    /// Calls `lk_sample` or `lk_sampling_probs`, whose result has `dtype`.
    fn run(
        &self,
        operator: unsafe extern "C" fn(
            raw::Context,
            &raw::In,
            &raw::Out,
            &raw::SampleOptions,
        ) -> raw::Status,
        dtype: DType,
        logits: &Tensor,
        limits: Limits,
        filters: &Filters,
    ) -> Result<Tensor> {
        let call = Call::new("sample", logits);
        let mut result = call.output(dtype)?;
        self.with_raw(&call, limits, filters, |options| {
            let source = call.input("logits", logits)?;
            run!(call, operator, &source.raw(), &result.raw(), options)
        })?;
        Ok(result.take().constant())
    }

    fn with_raw(
        &self,
        call: &Call,
        limits: Limits,
        filters: &Filters,
        run: impl FnOnce(&raw::SampleOptions) -> Result<()>,
    ) -> Result<()> {
        let device = call.device();
        let (ids, biases): (Vec<_>, Vec<_>) = filters.logit_bias.iter().copied().unzip();
        let (ids, biases) = (list(&ids, device)?, list(&biases, device)?);
        let (prompt, output) = (
            list(filters.prompt_ids, device)?,
            list(filters.output_ids, device)?,
        );
        // An empty mask bans every token, as one word of zeros does.
        let words = filters
            .allowed
            .map_or(&[][..], |words| if words.is_empty() { &[0] } else { words });
        let allowed = list(words, device)?;

        let [ids, biases, allowed, prompt, output] = [&ids, &biases, &allowed, &prompt, &output]
            .map(|list| call.optional_input("filters", list.as_ref()));
        let lists = [ids?, biases?, allowed?, prompt?, output?];
        let [ids, biases, allowed, prompt, output] =
            lists.each_ref().map(|list| list.as_ref().map(Input::raw));
        run(&raw::SampleOptions {
            seed: Some(&self.seed.into()),
            step: Some(&self.step.into()),
            temperature: limits.temperature.into(),
            top_k: saturated(limits.top_k).into(),
            top_p: limits.top_p.into(),
            min_p: filters.min_p.into(),
            bias_ids: ids.as_ref(),
            bias_values: biases.as_ref(),
            allowed: allowed.as_ref(),
            prompt_ids: prompt.as_ref(),
            output_ids: output.as_ref(),
            repetition_penalty: filters.repetition_penalty.into(),
            presence_penalty: filters.presence_penalty.into(),
            frequency_penalty: filters.frequency_penalty.into(),
            no_repeat_ngram_size: saturated(filters.no_repeat_ngram_size).into(),
            ..Default::default()
        })
    }
}

/// The logits, detached, on the device that draws.
fn one_row(logits: &Tensor) -> Result<Tensor> {
    let call = Call::new("sample", logits);
    let shape = logits.dims();
    if shape.iter().rev().skip(1).any(|&size| size != 1) {
        let why = format!("has shape {shape:?}, but must be one row. Select the last position.");
        return Err(call.refusal(ErrorKind::Value, "logits", shape, &why));
    }
    match logits.device() {
        // The library would copy the row for each draw too, and every list with it.
        Device::Metal(_) => on_host(logits),
        _ => Ok(logits.detach()),
    }
}

fn list<T: WithDType>(items: &[T], device: &Device) -> Result<Option<Tensor>> {
    (!items.is_empty())
        .then(|| Tensor::new(items, device))
        .transpose()
}

/// The sum of the `k` largest probabilities, or of all if `k` is 0.
fn mass_of_top(probs: &Tensor, k: usize) -> Result<f64> {
    let top = match (1..probs.elem_count()).contains(&k) {
        true => topk(probs, k, D::Minus1)?.0,
        false => probs.clone(),
    };
    let top = top.flatten_all()?.to_vec1::<f32>()?;
    Ok(top.into_iter().map(f64::from).sum())
}

/// The sampler's own probabilities round to 0 below 2^-40 of the largest. These keep such tokens,
/// for a function that bans all the likelier ones.
fn probabilities(logits: &Tensor, temperature: f64) -> Result<Vec<f32>> {
    let logits = logits.flatten_all()?.to_dtype(DType::F32)?;
    // With the maximum subtracted first, and a finite factor, no temperature overflows.
    let factor = temperature
        .recip()
        .clamp(f32::MIN_POSITIVE.into(), f32::MAX.into());
    softmax(&(logits.broadcast_sub(&max(&logits, 0)?)? * factor)?, 0)?.to_vec1()
}

fn check_probabilities(probs: &[f32]) -> Result<()> {
    let is_bad = |p: &f32| !(0.0..f32::INFINITY).contains(p);
    let Some(token) = probs.iter().position(is_bad) else {
        return Ok(());
    };
    let why = format!(
        "is {} after f, but must be finite and at least 0.",
        probs[token]
    );
    let value = ErrorValue::Number(probs[token].into());
    Err(wrapped(raw::refusal(
        ErrorKind::Value,
        "sample_f",
        "probs",
        &[token],
        value,
        &why,
    )))
}
