//! The crate against the published candle. They are one program, since each takes seconds to link.
//!
//! With the `cuda` or the `metal` feature, the tests that take a device also run on that GPU.

mod distillation;
mod errors;
mod ids;
mod linear;
mod loss;
mod record;
mod rows;
mod sampling;
mod threads;

use candle_core::{DType, Device, Result, Tensor, Var};
use logitkit_candle::{Error, ErrorKind, cause};

const FLOATS: [DType; 4] = [DType::F32, DType::F16, DType::BF16, DType::F64];
const NAN: f32 = f32::NAN;
const INF: f32 = f32::INFINITY;

fn on_each_device(test: impl Fn(&Device) -> Result<()>) -> Result<()> {
    test(&Device::Cpu)?;
    if cfg!(feature = "cuda") {
        test(&Device::new_cuda(0)?)?;
    }
    if cfg!(feature = "metal") {
        test(&Device::new_metal(0)?)?;
    }
    Ok(())
}

/// Numbers in [-3, 3] that follow no pattern a kernel could exploit, and are the same on every run.
fn scattered(shape: &[usize], seed: u32, device: &Device) -> Result<Tensor> {
    let count = shape.iter().product::<usize>() as u32;
    let value = |i: u32| 3.0 * (f64::from(i + 1000 * seed).powi(2) * 0.37).sin() as f32;
    Tensor::from_iter((0..count).map(value), device)?.reshape(shape)
}

fn variable(shape: &[usize], seed: u32, dtype: DType) -> Result<Var> {
    Var::from_tensor(&scattered(shape, seed, &Device::Cpu)?.to_dtype(dtype)?)
}

/// Casts on the CPU, since candle's GPU back ends lack some casts.
fn cast(values: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::new(values, &Device::Cpu)?
        .to_dtype(dtype)?
        .to_device(device)
}

fn values(tensor: &Tensor) -> Vec<f64> {
    let read = || {
        tensor
            .to_device(&Device::Cpu)?
            .to_dtype(DType::F64)?
            .flatten_all()?
            .to_vec1()
    };
    read().unwrap()
}

/// The gradient of a weighted sum of `result`, so that every element has an upstream of its own.
fn gradient(result: &Tensor, input: &Tensor) -> Result<Tensor> {
    let weights = scattered(result.dims(), 99, result.device())?;
    let weights = (weights * 4.0)?.round()?.to_dtype(result.dtype())?;
    let gradients = (result * weights)?.sum_all()?.backward()?;
    Ok(gradients.get(input).expect("a gradient").clone())
}

/// A bound on the relative error of a result that is computed in F32 or F64 and rounded to `dtype`.
fn precision(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 1e-5,
        DType::F16 => 1e-3,
        _ => 8e-3,
    }
}

/// `tolerance` is relative to the largest expected value.
#[track_caller]
fn assert_near(actual: &Tensor, expected: &[f64], tolerance: f64) {
    let actual = values(actual);
    let bound = tolerance * expected.iter().fold(0.0, |a: f64, b| a.max(b.abs()));
    let is_near = |(a, e): (&f64, &f64)| (a - e).abs() <= bound;
    let all_near = actual.len() == expected.len() && actual.iter().zip(expected).all(is_near);
    assert!(all_near, "{actual:?} is not within {bound} of {expected:?}");
}

#[track_caller]
fn assert_like(actual: &Tensor, expected: &Tensor, tolerance: f64) {
    assert_eq!(actual.dims(), expected.dims());
    assert_near(actual, &values(expected), tolerance);
}

/// Returns logitkit's error, which must be of `kind` and whose message must hold all of `words`.
#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> Error {
    let error = result.unwrap_err();
    let ours = cause(&error).unwrap_or_else(|| panic!("not logitkit's: {error}"));
    assert_eq!(ours.kind(), kind, "{error}");
    assert!(error.to_string().starts_with(&ours.to_string()), "{error}");
    for word in words {
        assert!(
            ours.to_string().contains(word),
            "{word:?} is not in: {ours}"
        );
    }
    ours.clone()
}
