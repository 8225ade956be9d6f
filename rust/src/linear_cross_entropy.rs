//! The fused head, whose logits never exist in full. Another library computes its matmuls.

use crate::element::sealed::Sealed;
use crate::ffi::{self, call};
use crate::tensor::{saturated, Output, ViewMut};
use crate::{Context, CrossEntropyOptions, Float, Id, Result, Tensor, View};

/// Whether the library finds oneDNN, or on macOS Accelerate, on this machine. If not, the `linear_`
/// methods fail with [`ErrorKind::Device`](crate::ErrorKind::Device).
pub fn has_builtin_matmul() -> bool {
    // SAFETY: it takes no pointer.
    unsafe { ffi::lk_has_builtin_matmul(ffi::CPU) }
}

/// A model's last layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear<'a, T> {
    /// Shape (V, H).
    pub weight: View<'a, T>,
    /// One for each of the V tokens.
    pub bias: Option<&'a [T]>,
    /// Keeps the logits of a half-precision head in `f32`, so that they are not rounded.
    pub wide_logits: bool,
    /// The workspace to stay within.
    pub workspace_bytes: Option<usize>,
}

impl<'a, T: Float> Linear<'a, T> {
    /// Without a bias.
    pub fn new(weight: View<'a, T>) -> Self {
        Self {
            weight,
            bias: None,
            wide_logits: false,
            workspace_bytes: None,
        }
    }

    pub(crate) fn with_raw<R>(&self, call: impl FnOnce(&ffi::In, &ffi::LinearOptions) -> R) -> R {
        let bias = self.bias.map(View::vector);
        call(
            &self.weight.raw(),
            &ffi::LinearOptions {
                linear_bias: bias.as_ref().map(View::raw).as_ref(),
                logits_dtype: self.wide_logits.then_some(T::Real::DTYPE).as_ref(),
                workspace_bytes: self.workspace_bytes.map(saturated).as_ref(),
                ..Default::default()
            },
        )
    }
}

/// The gradients to overwrite, each dense and row-major. The others cost nothing.
#[derive(Debug, Default)]
pub struct LinearGrads<'a, T> {
    /// Of the hidden states.
    pub input: Option<&'a mut [T]>,
    /// Of the layer's weight.
    pub weight: Option<&'a mut [T]>,
    /// Of its bias.
    pub bias: Option<&'a mut [T]>,
}

impl<'a, T: Float> LinearGrads<'a, T> {
    pub(crate) fn with_raw(
        self,
        input: &View<T>,
        linear: &Linear<T>,
        call: impl FnOnce(&ffi::LinearGrads) -> Result<()>,
    ) -> Result<()> {
        let shaped = |grad: Option<&'a mut [T]>, shape: &[usize]| {
            grad.map(|grad| ViewMut::new(grad, shape)).transpose()
        };
        let mut input = shaped(self.input, &input.shape())?;
        let mut weight = shaped(self.weight, &linear.weight.shape())?;
        let mut bias = shaped(self.bias, &[linear.weight.size(0)])?;
        call(&ffi::LinearGrads {
            input: input.as_mut().map(ViewMut::raw_mut).as_ref(),
            linear_weight: weight.as_mut().map(ViewMut::raw_mut).as_ref(),
            linear_bias: bias.as_mut().map(ViewMut::raw_mut).as_ref(),
        })
    }
}

/// A loss, and sums over the counted tokens.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinearLoss<R> {
    /// The loss, reduced as the options say.
    pub loss: Tensor<R>,
    /// Tokens that were not ignored.
    pub counted: usize,
    /// Counted tokens whose target is the argmax.
    pub correct: usize,
    /// In nats.
    pub entropy: f64,
}

impl<R: Float> LinearLoss<R> {
    fn written_by(call: impl FnOnce(&ffi::Out, &ffi::TokenStats) -> Result<()>) -> Result<Self> {
        let (mut counted, mut correct) = (Output::<i64>::new(), Output::<i64>::new());
        let (mut loss, mut entropy) = (Output::new(), Output::new());
        let stats = ffi::TokenStats {
            counted: counted.raw_mut(),
            correct: correct.raw_mut(),
            entropy: entropy.raw_mut(),
        };
        call(&loss.raw_mut(), &stats)?;
        Ok(Self {
            loss: loss.take(),
            counted: counted.take().item() as usize,
            correct: correct.take().item() as usize,
            entropy: entropy.take().item(),
        })
    }
}

impl Context {
    /// The cross-entropy of hidden states (..., H) that go through `linear`, against targets (...).
    pub fn linear_cross_entropy<T: Float>(
        &mut self,
        input: View<T>,
        linear: &Linear<T>,
        target: View<impl Id>,
        options: &CrossEntropyOptions,
    ) -> Result<LinearLoss<T::Real>> {
        LinearLoss::written_by(|loss, stats| {
            linear.with_raw(|weight, linear| {
                options.with_raw(|options| {
                    call!(
                        ffi::lk_linear_cross_entropy,
                        self,
                        &input.raw(),
                        weight,
                        &target.raw(),
                        loss,
                        options,
                        linear,
                        Some(stats)
                    )
                })
            })
        })
    }

    /// Also writes `grads`. `upstream` is the loss's gradient and broadcasts to its shape.
    pub fn linear_cross_entropy_with_grad<T: Float>(
        &mut self,
        input: View<T>,
        linear: &Linear<T>,
        target: View<impl Id>,
        upstream: View<impl Float>,
        grads: LinearGrads<T>,
        options: &CrossEntropyOptions,
    ) -> Result<LinearLoss<T::Real>> {
        let upstream = upstream.raw();
        let upstream = ffi::Number::tensor(&upstream);
        LinearLoss::written_by(|loss, stats| {
            grads.with_raw(&input, linear, |grads| {
                linear.with_raw(|weight, linear| {
                    options.with_raw(|options| {
                        call!(
                            ffi::lk_linear_cross_entropy_with_grad,
                            self,
                            &input.raw(),
                            weight,
                            &target.raw(),
                            loss,
                            grads,
                            options,
                            linear,
                            &upstream,
                            Some(stats)
                        )
                    })
                })
            })
        })
    }
}
