//! The divergence of a student's distribution over tokens from a teacher's, for distillation.

use crate::ffi::{self, call};
use crate::tensor::{saturated, Output};
use crate::{Context, Float, Linear, LinearGrads, Reduction, Result, Tensor, View};

/// q is the student's softmax and p the teacher's, both at the temperature. End a literal with
/// `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug)]
pub struct DivergenceOptions<'a> {
    /// 0, the default, gives KL(p‖q), and 1 gives KL(q‖p). In between it is
    /// beta·KL(p‖m) + (1 − beta)·KL(q‖m), with m = beta·p + (1 − beta)·q.
    pub beta: f64,
    /// Above 0. The loss has no factor of its square.
    pub temperature: f64,
    /// A position where it is false is neither read nor counted.
    pub mask: Option<View<'a, bool>>,
    /// By default the mean over the counted positions.
    pub reduction: Reduction,
    /// Replaces the mean's denominator.
    pub normalizer: Option<f64>,
    /// The classes from here on are padding, and are not read.
    pub vocab_size: Option<usize>,
}

impl Default for DivergenceOptions<'_> {
    fn default() -> Self {
        let raw = ffi::DivergenceOptions::default();
        Self {
            beta: raw.beta,
            temperature: raw.temperature,
            mask: None,
            reduction: Reduction::default(),
            normalizer: None,
            vocab_size: None,
        }
    }
}

impl DivergenceOptions<'_> {
    /// Returns the loss that `call` writes.
    fn loss_of<R: Float>(
        &self,
        call: impl FnOnce(&ffi::Out, &ffi::DivergenceOptions) -> Result<()>,
    ) -> Result<Tensor<R>> {
        let mut loss = Output::new();
        call(
            &loss.raw_mut(),
            &ffi::DivergenceOptions {
                beta: self.beta,
                temperature: self.temperature,
                mask: self.mask.as_ref().map(View::raw).as_ref(),
                reduction: self.reduction as i32,
                normalizer: self.normalizer.map(Into::into).as_ref(),
                vocab_size: self.vocab_size.map(saturated).as_ref(),
                ..Default::default()
            },
        )?;
        Ok(loss.take())
    }
}

/// A model's hidden states and its last layer. Its logits are scaled, and then capped.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ModelHead<'a, T> {
    /// Shape (..., H).
    pub hidden: View<'a, T>,
    /// The student's `wide_logits` and `workspace_bytes` apply to both heads.
    pub linear: Linear<'a, T>,
    /// Above 0.
    pub logit_scale: f64,
    /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
    pub softcap: Option<f64>,
}

impl<'a, T: Float> ModelHead<'a, T> {
    /// With no scale and no cap.
    pub fn new(hidden: View<'a, T>, linear: Linear<'a, T>) -> Self {
        Self {
            hidden,
            linear,
            logit_scale: 1.0,
            softcap: None,
        }
    }

    fn with_raw<R>(&self, call: impl FnOnce(&ffi::ModelHead, &ffi::LinearOptions) -> R) -> R {
        self.linear.with_raw(|weight, linear| {
            call(
                &ffi::ModelHead {
                    hidden: Some(&self.hidden.raw()),
                    weight: Some(weight),
                    bias: linear.linear_bias,
                    logit_scale: self.logit_scale,
                    softcap: self.softcap.as_ref(),
                    ..Default::default()
                },
                &ffi::LinearOptions {
                    linear_bias: None,
                    ..*linear
                },
            )
        })
    }
}

impl Context {
    /// `student` and `teacher` hold logits of shape (..., V).
    pub fn divergence<T: Float>(
        &mut self,
        student: View<T>,
        teacher: View<impl Float>,
        options: &DivergenceOptions,
    ) -> Result<Tensor<T::Real>> {
        options.loss_of(|loss, options| {
            call!(
                ffi::lk_divergence,
                self,
                &student.raw(),
                &teacher.raw(),
                loss,
                options
            )
        })
    }

    /// The loss and the student's gradient. `upstream` is the loss's and broadcasts to its shape.
    pub fn divergence_with_grad<T: Float>(
        &mut self,
        student: View<T>,
        teacher: View<impl Float>,
        upstream: View<impl Float>,
        options: &DivergenceOptions,
    ) -> Result<(Tensor<T::Real>, Tensor<T>)> {
        let mut grad = Output::new();
        let loss = options.loss_of(|loss, options| {
            call!(
                ffi::lk_divergence_with_grad,
                self,
                &student.raw(),
                &teacher.raw(),
                loss,
                &grad.raw_mut(),
                options,
                &ffi::Number::tensor(&upstream.raw())
            )
        })?;
        Ok((loss, grad.take()))
    }

    /// The divergence of two heads' logits, which never exist in full.
    pub fn linear_divergence<T: Float>(
        &mut self,
        student: &ModelHead<T>,
        teacher: &ModelHead<impl Float>,
        options: &DivergenceOptions,
    ) -> Result<Tensor<T::Real>> {
        options.loss_of(|loss, options| {
            student.with_raw(|student, linear| {
                teacher.with_raw(|teacher, _| {
                    call!(
                        ffi::lk_linear_divergence,
                        self,
                        student,
                        teacher,
                        loss,
                        options,
                        linear,
                        None
                    )
                })
            })
        })
    }

    /// Also writes the student's `grads`.
    pub fn linear_divergence_with_grad<T: Float>(
        &mut self,
        student: &ModelHead<T>,
        teacher: &ModelHead<impl Float>,
        upstream: View<impl Float>,
        grads: LinearGrads<T>,
        options: &DivergenceOptions,
    ) -> Result<Tensor<T::Real>> {
        options.loss_of(|loss, options| {
            grads.with_raw(&student.hidden, &student.linear, |grads| {
                student.with_raw(|student, linear| {
                    teacher.with_raw(|teacher, _| {
                        call!(
                            ffi::lk_linear_divergence_with_grad,
                            self,
                            student,
                            teacher,
                            loss,
                            grads,
                            options,
                            linear,
                            &ffi::Number::tensor(&upstream.raw()),
                            None
                        )
                    })
                })
            })
        })
    }
}
