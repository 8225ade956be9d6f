//! The divergence of a student's distribution over tokens from a teacher's, for distillation.

use candle_core::{Result, Tensor};
use logitkit::{Reduction, raw};

use crate::call::{Call, run};
use crate::head::{Head, LinearOptions};
use crate::tensor::{Input, real_dtype, saturated};

/// q is the student's softmax and p the teacher's, both at the temperature. End a literal with
/// `..Default::default()`: fields may be added.
#[derive(Clone, Debug)]
pub struct DivergenceOptions {
    /// 0, the default, gives KL(p‖q), and 1 gives KL(q‖p). In between it is
    /// beta·KL(p‖m) + (1 − beta)·KL(q‖m), with m = beta·p + (1 − beta)·q.
    pub beta: f64,
    /// Above 0. The loss has no factor of its square.
    pub temperature: f64,
    /// U8. A position where it is 0 is neither read nor counted.
    pub mask: Option<Tensor>,
    /// By default the mean over the counted positions.
    pub reduction: Reduction,
    /// Replaces the mean's denominator.
    pub normalizer: Option<f64>,
    /// The classes from here on are padding, and are not read.
    pub vocab_size: Option<usize>,
}

impl Default for DivergenceOptions {
    fn default() -> Self {
        let logitkit::DivergenceOptions {
            beta,
            temperature,
            reduction,
            normalizer,
            vocab_size,
            ..
        } = Default::default();
        Self {
            beta,
            temperature,
            mask: None,
            reduction,
            normalizer,
            vocab_size,
        }
    }
}

impl DivergenceOptions {
    fn with_raw(
        &self,
        call: &Call,
        run: impl FnOnce(&raw::DivergenceOptions) -> Result<()>,
    ) -> Result<()> {
        let mask = call.optional_input("mask", self.mask.as_ref())?;
        run(&raw::DivergenceOptions {
            beta: self.beta,
            temperature: self.temperature,
            mask: mask.as_ref().map(Input::raw).as_ref(),
            reduction: self.reduction as i32,
            normalizer: self.normalizer.map(Into::into).as_ref(),
            vocab_size: self.vocab_size.map(saturated).as_ref(),
            ..Default::default()
        })
    }
}

/// The divergence of logits with shape (..., V). It is F32, or F64 for an F64 student. Only the
/// student gets a gradient.
pub fn divergence(
    student: &Tensor,
    teacher: &Tensor,
    options: &DivergenceOptions,
) -> Result<Tensor> {
    const OP: &str = "divergence";
    let (teacher, options) = (teacher.detach(), options.clone());
    // With an upstream it returns the gradient, and otherwise the loss.
    let compute = move |student: &Tensor, upstream: Option<&Tensor>| {
        let call = Call::new(OP, student);
        let (q, p) = (
            call.input("student", student)?,
            call.input("teacher", &teacher)?,
        );
        let (q, p) = (q.raw(), p.raw());
        let mut loss = call.output(real_dtype(student.dtype()))?;
        let Some(upstream) = call.optional_input("upstream", upstream)? else {
            options.with_raw(&call, |options| {
                run!(call, raw::lk_divergence, &q, &p, &loss.raw(), options)
            })?;
            return Ok(loss.take());
        };
        let mut grad = call.output(student.dtype())?;
        options.with_raw(&call, |options| {
            run!(
                call,
                raw::lk_divergence_with_grad,
                &q,
                &p,
                &loss.raw(),
                &grad.raw(),
                options,
                &raw::Number::tensor(&upstream.raw())
            )
        })?;
        Result::Ok(grad.take())
    };
    compute(student, None)?.function_of(OP, student, move |student, upstream| {
        Ok(compute(student, Some(upstream))?.constant())
    })
}

/// A model's hidden states and its last layer. Its logits are scaled, and then capped.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelHead {
    /// Shape (..., H).
    pub hidden: Tensor,
    /// Shape (V, H).
    pub weight: Tensor,
    /// Each head has its own bias. The student's other options apply to both.
    pub linear: LinearOptions,
    /// Above 0.
    pub logit_scale: f64,
    /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
    pub softcap: Option<f64>,
}

impl ModelHead {
    /// With no bias, no scale and no cap.
    pub fn new(hidden: &Tensor, weight: &Tensor) -> Self {
        Self {
            hidden: hidden.clone(),
            weight: weight.clone(),
            linear: Default::default(),
            logit_scale: 1.0,
            softcap: None,
        }
    }

    fn head(&self) -> Head {
        Head::new(&self.hidden, &self.weight, &self.linear)
    }

    fn with_raw(
        &self,
        call: &Call,
        side: &str,
        run: impl FnOnce(&raw::ModelHead, &raw::LinearOptions) -> Result<()>,
    ) -> Result<()> {
        let names = ["hidden", "weight", "bias"].map(|name| format!("{side}_{name}"));
        self.head().with_raw(
            call,
            names.each_ref().map(String::as_str),
            |hidden, weight, linear| {
                let head = raw::ModelHead {
                    hidden: Some(hidden),
                    weight: Some(weight),
                    bias: linear.linear_bias,
                    logit_scale: self.logit_scale,
                    softcap: self.softcap.as_ref(),
                    ..Default::default()
                };
                run(
                    &head,
                    &raw::LinearOptions {
                        linear_bias: None,
                        ..linear
                    },
                )
            },
        )
    }
}

/// The [`divergence`] of two heads' logits, which never exist in full. As with
/// [`linear_cross_entropy`](crate::linear_cross_entropy), the call also computes the gradients.
pub fn linear_divergence(
    student: &ModelHead,
    teacher: &ModelHead,
    options: &DivergenceOptions,
) -> Result<Tensor> {
    const OP: &str = "linear_divergence";
    let (student, teacher, options) = (student.clone(), teacher.clone(), options.clone());
    student.head().loss(OP, options.reduction, move |upstream| {
        let call = Call::new(OP, &student.hidden);
        let mut loss = call.output(real_dtype(student.hidden.dtype()))?;
        let gradients = student.head().with_upstream(&call, upstream, |backward| {
            student.with_raw(&call, "student", |q, linear| {
                teacher.with_raw(&call, "teacher", |p, _| {
                    let loss = loss.raw();
                    options.with_raw(&call, |options| match backward {
                        None => run!(
                            call,
                            raw::lk_linear_divergence,
                            q,
                            p,
                            &loss,
                            options,
                            linear,
                            None
                        ),
                        Some((grads, upstream)) => run!(
                            call,
                            raw::lk_linear_divergence_with_grad,
                            q,
                            p,
                            &loss,
                            grads,
                            options,
                            linear,
                            upstream,
                            None
                        ),
                    })
                })
            })
        })?;
        Ok((loss.take(), gradients))
    })
}
