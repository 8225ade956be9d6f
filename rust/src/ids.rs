//! Looking up by id or mask. Each `_backward` method takes the gradient of the result, as
//! `upstream`, and the shape of the tensor that was read, and returns that tensor's gradient.

use crate::ffi::{self, call};
use crate::tensor::{saturated, Output};
use crate::{Context, Element, Float, Id, Mask, Result, Tensor, View};

impl Context {
    /// Fails for the first id outside [0, size) that is not `ignore_index`.
    pub fn check_indices(
        &mut self,
        ids: View<impl Id>,
        size: usize,
        ignore_index: Option<i64>,
    ) -> Result<()> {
        let options = ffi::CheckIndicesOptions {
            ignore_index: ignore_index.as_ref(),
            ..Default::default()
        };
        call!(
            ffi::lk_check_indices,
            self,
            &ids.raw(),
            saturated(size),
            &options
        )
    }

    /// The rows of `weight`, of shape (V, D), that `input` names: its shape followed by D.
    pub fn embedding<T: Element>(
        &mut self,
        input: View<impl Id>,
        weight: View<T>,
    ) -> Result<Tensor<T>> {
        let mut out = Output::new();
        call!(
            ffi::lk_embedding,
            self,
            &input.raw(),
            &weight.raw(),
            &out.raw_mut(),
            &Default::default()
        )?;
        Ok(out.take())
    }

    /// The gradient of a table of `rows` rows. That of row `padding_idx` is 0.
    pub fn embedding_backward<T: Float>(
        &mut self,
        input: View<impl Id>,
        upstream: View<T>,
        rows: usize,
        padding_idx: Option<i64>,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(&[rows, upstream.size(-1)])?;
        let options = ffi::EmbeddingOptions {
            padding_idx: padding_idx.as_ref(),
            ..Default::default()
        };
        call!(
            ffi::lk_embedding_backward,
            self,
            &input.raw(),
            &upstream.raw(),
            &grad.raw_mut(),
            &options
        )?;
        Ok(grad)
    }

    /// The slices along `dim` that a vector of ids names. `u8` is refused: it could mean a mask.
    pub fn index_select<T: Element>(
        &mut self,
        input: View<T>,
        dim: i32,
        index: View<impl Id>,
    ) -> Result<Tensor<T>> {
        let mut out = Output::new();
        call!(
            ffi::lk_index_select,
            self,
            &input.raw(),
            dim,
            &index.raw(),
            &out.raw_mut()
        )?;
        Ok(out.take())
    }

    /// The gradient of an input of `shape`.
    pub fn index_select_backward<T: Float>(
        &mut self,
        shape: &[usize],
        dim: i32,
        index: View<impl Id>,
        upstream: View<T>,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(shape)?;
        call!(
            ffi::lk_index_select_backward,
            self,
            dim,
            &index.raw(),
            &upstream.raw(),
            &grad.raw_mut()
        )?;
        Ok(grad)
    }

    /// For `dim` 1, `out[i, j] = input[i, index[i, j]]`.
    pub fn gather<T: Element>(
        &mut self,
        input: View<T>,
        dim: i32,
        index: View<impl Id>,
    ) -> Result<Tensor<T>> {
        let mut out = Output::new();
        call!(
            ffi::lk_gather,
            self,
            &input.raw(),
            dim,
            &index.raw(),
            &out.raw_mut()
        )?;
        Ok(out.take())
    }

    /// The gradient of an input of `shape`.
    pub fn gather_backward<T: Float>(
        &mut self,
        shape: &[usize],
        dim: i32,
        index: View<impl Id>,
        upstream: View<T>,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(shape)?;
        call!(
            ffi::lk_gather_backward,
            self,
            dim,
            &index.raw(),
            &upstream.raw(),
            &grad.raw_mut()
        )?;
        Ok(grad)
    }

    /// Python's `input[key]`, for ids, which may count from the end, or a `bool` mask.
    pub fn index<T: Element>(
        &mut self,
        input: View<T>,
        key: View<impl Element>,
    ) -> Result<Tensor<T>> {
        let mut out = Output::new();
        call!(
            ffi::lk_index,
            self,
            &input.raw(),
            &key.raw(),
            &out.raw_mut()
        )?;
        Ok(out.take())
    }

    /// The gradient of an input of `shape`.
    pub fn index_backward<T: Float>(
        &mut self,
        shape: &[usize],
        key: View<impl Element>,
        upstream: View<T>,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(shape)?;
        call!(
            ffi::lk_index_backward,
            self,
            &key.raw(),
            &upstream.raw(),
            &grad.raw_mut()
        )?;
        Ok(grad)
    }

    /// The selected elements, in row-major order. The two broadcast against each other.
    pub fn masked_select<T: Element>(
        &mut self,
        input: View<T>,
        mask: View<impl Mask>,
    ) -> Result<Tensor<T>> {
        let mut count = 0;
        let mut out = Output::new();
        call!(
            ffi::lk_masked_select,
            self,
            &input.raw(),
            &mask.raw(),
            &out.raw_mut(),
            &mut count
        )?;
        Ok(out.take())
    }

    /// The gradient of an input of `shape`.
    pub fn masked_select_backward<T: Float>(
        &mut self,
        shape: &[usize],
        mask: View<impl Mask>,
        upstream: View<T>,
    ) -> Result<Tensor<T>> {
        let mut grad = Tensor::zeros(shape)?;
        call!(
            ffi::lk_masked_select_backward,
            self,
            &mask.raw(),
            &upstream.raw(),
            &grad.raw_mut()
        )?;
        Ok(grad)
    }
}
