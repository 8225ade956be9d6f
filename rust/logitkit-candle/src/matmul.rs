//! Chooses the fused head's matmul. On the CPU it is the `gemm` crate on rayon's threads, as in candle.

use std::ffi::c_void;

use candle_core::{Device, Result};
use logitkit::raw;

/// Calls `run` with options that name the matmul for `device`. The library's own serves CUDA, with
/// cuBLAS, and a Mac's CPU, with Accelerate. Elsewhere it is oneDNN, which users may lack and whose
/// threads would compete with candle's.
pub(crate) fn with_options(
    device: &Device,
    run: impl FnOnce(raw::LinearOptions) -> Result<()>,
) -> Result<()> {
    #[cfg(feature = "metal")]
    if let Device::Metal(gpu) = device {
        let failure = Default::default();
        let matmul = crate::tensor_matmul::on_metal::Matmul { gpu, failure };
        return run(matmul.options()).map_err(|error| matmul.failure.take().unwrap_or(error));
    }
    let mut options = raw::LinearOptions::default();
    if device.is_cpu() && !(cfg!(target_os = "macos") && logitkit::has_builtin_matmul()) {
        options.supports = Some(supports);
        options.multiply = Some(multiply);
    }
    run(options)
}

/// `gemm` has no BF16, and on Arm it sums F16 in F16. The library widens what is declined here.
extern "C" fn supports(_: *mut c_void, operands: i32, out: i32) -> bool {
    operands == out && matches!(operands, raw::FLOAT32 | raw::FLOAT64)
}

/// # Safety
/// `product` is as the library's matmul.h describes it, in a dtype that `supports` accepts.
unsafe extern "C" fn multiply(_: *mut c_void, product: &raw::Product) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        match product.out.dtype {
            raw::FLOAT64 => multiply_as(product, 1f64),
            _ => multiply_as(product, 1f32),
        }
    }
    raw::OK
}

/// # Safety
/// As for `multiply`, and every matrix holds elements of type `T`.
unsafe fn multiply_as<T: Copy + 'static>(product: &raw::Product, one: T) {
    let raw::Product { a, b, out, .. } = product;
    // SAFETY: each view has two sizes and two strides, and `out` overlaps neither operand.
    unsafe {
        let pair = |numbers: *const i64| (*numbers as isize, *numbers.add(1) as isize);
        let ((rows, depth), (_, columns)) = (pair(a.shape), pair(b.shape));
        let [(a_row, a_column), (b_row, b_column), (out_row, out_column)] =
            [a.strides, b.strides, out.strides].map(pair);
        gemm::gemm(
            rows as usize,
            columns as usize,
            depth as usize,
            out.data.cast::<T>(),
            out_column,
            out_row,
            product.accumulate,
            a.data.cast(),
            a_column,
            a_row,
            b.data.cast(),
            b_column,
            b_row,
            one,
            one,
            false,
            false,
            false,
            gemm::Parallelism::Rayon(rayon::current_num_threads()),
        );
    }
}
