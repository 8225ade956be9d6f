//! Operators along one axis. A negative `dim` counts from the end.

use crate::ffi::{self, call, In, Out, Status};
use crate::tensor::{saturated, Output};
use crate::{Context, Element, Float, Result, Tensor, View};

type OneResult = unsafe extern "C" fn(ffi::Context, &In, &Out, i32) -> Status;
type TwoResults = unsafe extern "C" fn(ffi::Context, &In, &Out, &Out, i32) -> Status;
type Backward = unsafe extern "C" fn(ffi::Context, &In, &In, &Out, i32) -> Status;

impl Context {
    /// Without `dim`, an index into the whole tensor. The first NaN wins, and of equal values the
    /// first. To decode greedily, [`sample`](Self::sample) at temperature 0, which refuses NaN.
    pub fn argmax(&mut self, input: View<impl Float>, dim: Option<i32>) -> Result<Tensor<i64>> {
        self.along(ffi::lk_argmax, input, dim)
    }

    /// As [`argmax`](Self::argmax). The first NaN wins here too.
    pub fn argmin(&mut self, input: View<impl Float>, dim: Option<i32>) -> Result<Tensor<i64>> {
        self.along(ffi::lk_argmin, input, dim)
    }

    /// Without `dim`, in the whole tensor.
    pub fn count_nan(&mut self, input: View<impl Float>, dim: Option<i32>) -> Result<Tensor<i64>> {
        self.along(ffi::lk_count_nan, input, dim)
    }

    /// Values and indices.
    pub fn max<T: Float>(&mut self, input: View<T>, dim: i32) -> Result<(Tensor<T>, Tensor<i64>)> {
        self.extreme(ffi::lk_max, input, dim)
    }

    /// Values and indices.
    pub fn min<T: Float>(&mut self, input: View<T>, dim: i32) -> Result<(Tensor<T>, Tensor<i64>)> {
        self.extreme(ffi::lk_min, input, dim)
    }

    /// Values and indices, from the largest down: NaN above +inf, and ties by lowest index.
    pub fn topk<T: Float>(
        &mut self,
        input: View<T>,
        k: usize,
        dim: i32,
    ) -> Result<(Tensor<T>, Tensor<i64>)> {
        let (mut values, mut indices) = (Output::new(), Output::new());
        call!(
            ffi::lk_topk,
            self,
            &input.raw(),
            saturated(k),
            &values.raw_mut(),
            &indices.raw_mut(),
            dim
        )?;
        Ok((values.take(), indices.take()))
    }

    /// The gradient of an input of `shape` to `topk`, `max` or `min`, which returned `indices`.
    pub fn topk_backward<T: Float>(
        &mut self,
        shape: &[usize],
        indices: View<i64>,
        upstream: View<T>,
        dim: i32,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(shape)?;
        call!(
            ffi::lk_topk_backward,
            self,
            &indices.raw(),
            &upstream.raw(),
            &grad.raw_mut(),
            dim
        )?;
        Ok(grad)
    }

    /// -inf has probability 0.
    pub fn softmax<T: Float>(&mut self, input: View<T>, dim: i32) -> Result<Tensor<T>> {
        self.along(ffi::lk_softmax, input, Some(dim))
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    pub fn log_softmax<T: Float>(&mut self, input: View<T>, dim: i32) -> Result<Tensor<T>> {
        self.along(ffi::lk_log_softmax, input, Some(dim))
    }

    /// The result lacks axis `dim`.
    pub fn logsumexp<T: Float>(&mut self, input: View<T>, dim: i32) -> Result<Tensor<T>> {
        self.along(ffi::lk_logsumexp, input, Some(dim))
    }

    /// The gradient of `input`, from that of the result.
    pub fn softmax_backward<T: Float>(
        &mut self,
        input: View<T>,
        upstream: View<T>,
        dim: i32,
    ) -> Result<Tensor<T>> {
        self.backward(ffi::lk_softmax_backward, input, upstream, dim)
    }

    /// The gradient of `input`, from that of the result.
    pub fn log_softmax_backward<T: Float>(
        &mut self,
        input: View<T>,
        upstream: View<T>,
        dim: i32,
    ) -> Result<Tensor<T>> {
        self.backward(ffi::lk_log_softmax_backward, input, upstream, dim)
    }

    /// The gradient of `input`, from that of the result.
    pub fn logsumexp_backward<T: Float>(
        &mut self,
        input: View<T>,
        upstream: View<T>,
        dim: i32,
    ) -> Result<Tensor<T>> {
        self.backward(ffi::lk_logsumexp_backward, input, upstream, dim)
    }

    fn along<R: Element>(
        &mut self,
        operator: OneResult,
        input: View<impl Float>,
        dim: Option<i32>,
    ) -> Result<Tensor<R>> {
        let mut out = Output::<R>::new();
        call!(operator, self, &input.raw(), &out.raw_mut(), ffi::dim(dim))?;
        Ok(out.take())
    }

    fn extreme<T: Float>(
        &mut self,
        operator: TwoResults,
        input: View<T>,
        dim: i32,
    ) -> Result<(Tensor<T>, Tensor<i64>)> {
        let (mut values, mut indices) = (Output::new(), Output::new());
        call!(
            operator,
            self,
            &input.raw(),
            &values.raw_mut(),
            &indices.raw_mut(),
            dim
        )?;
        Ok((values.take(), indices.take()))
    }

    fn backward<T: Float>(
        &mut self,
        operator: Backward,
        input: View<T>,
        upstream: View<T>,
        dim: i32,
    ) -> Result<Tensor<T>> {
        let mut grad = Output::new();
        call!(
            operator,
            self,
            &input.raw(),
            &upstream.raw(),
            &grad.raw_mut(),
            dim
        )?;
        Ok(grad.take())
    }
}
