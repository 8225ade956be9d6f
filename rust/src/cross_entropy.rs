//! Cross-entropy and its gradient.

use crate::ffi::{self, call};
use crate::tensor::{Output, ViewMut};
use crate::{Context, Element, Float, Result, Tensor, View};

/// How the positions' losses are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reduction {
    /// One for each position.
    None = ffi::REDUCTION_NONE as isize,
    /// Divided by the counted targets' total weight, or for probabilities by the positions.
    #[default]
    Mean = ffi::REDUCTION_MEAN as isize,
    /// Summed.
    Sum = ffi::REDUCTION_SUM as isize,
}

/// The defaults are PyTorch's. End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug)]
pub struct CrossEntropyOptions<'a> {
    /// One for each class.
    pub weight: Option<&'a [f32]>,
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
    /// Replaces the mean's denominator.
    pub normalizer: Option<f64>,
}

impl Default for CrossEntropyOptions<'_> {
    fn default() -> Self {
        let raw = ffi::CrossEntropyOptions::default();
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
        }
    }
}

impl CrossEntropyOptions<'_> {
    pub(crate) fn with_raw<R>(&self, call: impl FnOnce(&ffi::CrossEntropyOptions) -> R) -> R {
        let weight = self.weight.map(View::vector);
        call(&ffi::CrossEntropyOptions {
            weight: weight.as_ref().map(View::raw).as_ref(),
            dim: ffi::dim(self.dim),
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
}

impl Context {
    /// The loss of logits with shape (C), (N, C) or (N, C, d1, ...). `target` holds a class for
    /// each position, or probabilities in a float type and the shape of `input`.
    pub fn cross_entropy<T: Float>(
        &mut self,
        input: View<T>,
        target: View<impl Element>,
        options: &CrossEntropyOptions,
    ) -> Result<Tensor<T::Real>> {
        let mut loss = Output::new();
        options.with_raw(|options| {
            call!(
                ffi::lk_cross_entropy,
                self,
                &input.raw(),
                &target.raw(),
                &loss.raw_mut(),
                options
            )
        })?;
        Ok(loss.take())
    }

    /// Also writes the gradient of `input` to `grad`, dense and row-major, in the same pass.
    /// `upstream` is the loss's gradient and broadcasts to its shape: `View::scalar(&1.0)`.
    pub fn cross_entropy_with_grad<T: Float>(
        &mut self,
        input: View<T>,
        target: View<impl Element>,
        upstream: View<impl Float>,
        grad: &mut [T],
        options: &CrossEntropyOptions,
    ) -> Result<Tensor<T::Real>> {
        let mut grad = ViewMut::new(grad, &input.shape())?;
        let mut loss = Output::new();
        self.loss_and_grad(
            (input.raw(), grad.raw_mut()),
            &target.raw(),
            &upstream.raw(),
            &loss.raw_mut(),
            options,
        )?;
        Ok(loss.take())
    }

    /// [`cross_entropy_with_grad`](Self::cross_entropy_with_grad) that overwrites the logits with
    /// their gradient. A call that fails leaves them unchanged.
    pub fn cross_entropy_in_place<T: Float>(
        &mut self,
        input: &mut [T],
        shape: &[usize],
        target: View<impl Element>,
        upstream: View<impl Float>,
        options: &CrossEntropyOptions,
    ) -> Result<Tensor<T::Real>> {
        let mut loss = Output::new();
        let mut input = ViewMut::new(input, shape)?;
        self.loss_and_grad(
            input.raw_in_place(),
            &target.raw(),
            &upstream.raw(),
            &loss.raw_mut(),
            options,
        )?;
        Ok(loss.take())
    }

    fn loss_and_grad(
        &mut self,
        (input, grad): (ffi::In, ffi::Out),
        target: &ffi::In,
        upstream: &ffi::In,
        loss: &ffi::Out,
        options: &CrossEntropyOptions,
    ) -> Result<()> {
        let upstream = ffi::Number::tensor(upstream);
        options.with_raw(|options| {
            call!(
                ffi::lk_cross_entropy_with_grad,
                self,
                &input,
                target,
                loss,
                &grad,
                options,
                &upstream
            )
        })
    }
}
