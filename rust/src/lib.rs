//! The operators where token ids meet tensors, with PyTorch's meaning and every id checked.
//!
//! Each is a method of [`Context`]. It takes [`View`]s, which are slices with shapes, and returns
//! a [`Result`]. Everything runs on the CPU.
//!
//! ```
//! use logitkit::{Context, CrossEntropyOptions, View};
//!
//! let mut cpu = Context::new()?;
//! let logits = View::new(&[1.0f32, 2.0, 3.0, 1.0, 0.0, -1.0], &[2, 3])?;
//! let labels = View::vector(&[2i64, -100]);
//! let loss = cpu.cross_entropy(logits, labels, &CrossEntropyOptions::default())?;
//! assert!((loss.item() - 0.407606).abs() < 1e-6);
//! # Ok::<(), logitkit::Error>(())
//! ```

mod compare;
mod context;
mod cross_entropy;
mod divergence;
mod element;
mod error;
#[doc(hidden)]
mod ffi;
mod ids;
mod linear_cross_entropy;
mod rows;
mod sample;
mod tensor;
mod token_logprobs;

pub use compare::{CompareOptions, CompareRule, Comparison};
pub use context::{info, Context, Info};
pub use cross_entropy::{CrossEntropyOptions, Reduction};
pub use divergence::{DivergenceOptions, ModelHead};
pub use element::{Bf16, Element, Float, Id, Mask, F16};
pub use error::{Error, ErrorKind, ErrorValue, Result};
pub use linear_cross_entropy::{has_builtin_matmul, Linear, LinearGrads, LinearLoss};
pub use sample::{Ids, OnInvalid, SampleOptions, SampleStatus, Sampler, Samples};
pub use tensor::{Tensor, View};
pub use token_logprobs::{TokenLogprobs, TokenLogprobsOptions, TokenLogprobsUpstream};

/// What logitkit-candle builds on. It is no part of the public interface, and changes without notice.
#[doc(hidden)]
pub mod raw {
    pub use crate::compare::compared_by;
    pub use crate::error::{check, refusal, renamed};
    pub use crate::ffi::*;
}

/// The manual's Rust examples are tests too.
#[cfg(doctest)]
#[doc = include_str!("../../docs/c-and-rust.md")]
struct Manual;
