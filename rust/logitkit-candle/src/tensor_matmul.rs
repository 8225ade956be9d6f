//! The fused head's matmul on Metal: candle's own, on tensors that share the library's buffers.

use candle_core::{Result, Tensor};

/// candle returns a product in new memory, so a large one is taken this many elements at a time.
const BLOCK_ELEMENTS: usize = 1 << 23;

/// A row-major or column-major matrix, as the library describes one.
struct Matrix {
    /// Its lines with their padding: dense, of shape (lines, pitch).
    padded: Tensor,
    width: usize,
    is_transposed: bool,
}

impl Matrix {
    /// `memory(count)` returns that many elements, from the matrix's first.
    fn new(
        shape: [usize; 2],
        strides: [usize; 2],
        memory: impl FnOnce(usize) -> Result<Tensor>,
    ) -> Result<Self> {
        let is_transposed = strides[1] != 1;
        let outer = usize::from(is_transposed);
        let (lines, pitch) = (shape[outer], strides[outer]);
        Ok(Self {
            padded: memory(lines * pitch)?.reshape((lines, pitch))?,
            width: shape[1 - outer],
            is_transposed,
        })
    }

    fn rows(&self) -> usize {
        if self.is_transposed {
            self.width
        } else {
            self.padded.dims()[0]
        }
    }

    /// Some of its rows, without the padding, which candle's matmul does not take.
    fn dense(&self, first: usize, count: usize) -> Result<Tensor> {
        let lines = self.padded.narrow(1, 0, self.width)?;
        match self.is_transposed {
            true => lines.narrow(1, first, count)?.contiguous()?.t(),
            false => lines.narrow(0, first, count)?.contiguous(),
        }
    }
}

/// out = a b, or out += a b.
fn multiply([a, b, out]: [Matrix; 3], accumulate: bool, block_elements: usize) -> Result<()> {
    let right = b.dense(0, b.rows())?;
    let step = (block_elements / out.width).max(1);
    for first in (0..out.rows()).step_by(step) {
        let count = step.min(out.rows() - first);
        let mut block = a.dense(first, count)?.matmul(&right)?;
        if accumulate {
            block = (block + out.dense(first, count)?)?;
        }
        out.padded
            .narrow(0, first, count)?
            .slice_set(&block, 1, 0)?;
    }
    Ok(())
}

#[cfg(feature = "metal")]
pub(crate) mod on_metal {
    use std::cell::Cell;
    use std::ffi::c_void;
    use std::ptr;

    use candle_core::{DType, Error, MetalDevice};
    use logitkit::raw;

    use super::{BLOCK_ELEMENTS, Matrix};

    pub(crate) struct Matmul<'a> {
        pub gpu: &'a MetalDevice,
        /// The library sees only that a product failed. This is why.
        pub failure: Cell<Option<Error>>,
    }

    impl Matmul<'_> {
        pub fn options(&self) -> raw::LinearOptions<'_> {
            raw::LinearOptions {
                user_data: ptr::from_ref(self).cast_mut().cast(),
                supports: Some(supports),
                multiply: Some(multiply),
                ..Default::default()
            }
        }
    }

    extern "C" fn supports(_: *mut c_void, operands: i32, out: i32) -> bool {
        operands == out
    }

    /// # Safety
    /// `matmul` points to a `Matmul`, and `product` is as the library's matmul.h describes it.
    unsafe extern "C" fn multiply(matmul: *mut c_void, product: &raw::Product) -> i32 {
        let raw::Product { a, b, out, .. } = product;
        let dtype = match out.dtype {
            raw::FLOAT16 => DType::F16,
            raw::BFLOAT16 => DType::BF16,
            _ => DType::F32,
        };
        // SAFETY: the caller's promise.
        let matmul: &Matmul = unsafe { &*matmul.cast() };
        // SAFETY: each view has two sizes and two strides, and no padding is ever touched.
        let matrix = |data: *const c_void, shape: *const i64, strides: *const i64| unsafe {
            let pair = |numbers: *const i64| [*numbers as usize, *numbers.add(1) as usize];
            let memory = |count| crate::metal::shared(matmul.gpu, *data.cast(), dtype, count);
            Matrix::new(pair(shape), pair(strides), memory)
        };
        let run = || {
            let matrices = [
                matrix(a.data, a.shape, a.strides)?,
                matrix(b.data, b.shape, b.strides)?,
                matrix(out.data, out.shape, out.strides)?,
            ];
            super::multiply(matrices, product.accumulate, BLOCK_ELEMENTS)
        };
        run().map_or_else(
            |error| {
                matmul.failure.set(Some(error));
                raw::DEVICE_ERROR
            },
            |()| raw::OK,
        )
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    /// The matrix, within `memory` from its third element on, and its values.
    fn matrix(memory: &Tensor, shape: [usize; 2], strides: [usize; 2]) -> Result<(Matrix, Tensor)> {
        let all = memory.to_vec1::<f32>()?;
        let at = |i: usize| all[2 + i / shape[1] * strides[0] + i % shape[1] * strides[1]];
        let values = Tensor::from_iter((0..shape[0] * shape[1]).map(at), &Device::Cpu)?;
        let matrix = Matrix::new(shape, strides, |count| memory.narrow(0, 2, count))?;
        Ok((matrix, values.reshape(&shape)?))
    }

    #[test]
    fn padded_and_transposed_matrices_are_multiplied_in_blocks() -> Result<()> {
        let memory = || Tensor::arange(0f32, 60., &Device::Cpu);
        for (of_a, of_b, pitch) in [
            ([4, 1], [3, 1], 3),
            ([1, 7], [1, 4], 8),
            ([6, 1], [1, 5], 4),
        ] {
            for (accumulate, block) in [(false, BLOCK_ELEMENTS), (true, 6), (false, 1)] {
                let written = memory()?;
                let (a, left) = matrix(&memory()?, [5, 4], of_a)?;
                let (b, right) = matrix(&memory()?, [4, 3], of_b)?;
                let (out, before) = matrix(&written, [5, 3], [pitch, 1])?;
                multiply([a, b, out], accumulate, block)?;
                let expected = (left.matmul(&right)? + (&before * f64::from(accumulate))?)?;
                let (_, after) = matrix(&written, [5, 3], [pitch, 1])?;
                assert_eq!(after.to_vec2::<f32>()?, expected.to_vec2::<f32>()?);
                let change =
                    |new: &Tensor, old: &Tensor| (new - old)?.sum_all()?.to_scalar::<f32>();
                assert_eq!(
                    change(&written, &memory()?)?,
                    change(&after, &before)?,
                    "padding changed"
                );
            }
        }
        Ok(())
    }
}
