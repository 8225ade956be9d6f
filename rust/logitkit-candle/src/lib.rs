//! logitkit's operators on candle's tensors, with PyTorch's meaning and every id checked.
//!
//! Each takes the arguments of the candle function that it replaces, in any layout, and gradients
//! flow through `backward()`. A function whose name ends in `_with` also takes options.
//!
//! ```
//! use candle_core::{Device, Tensor, Var};
//!
//! let logits = Var::new(&[[1f32, 2., 3.], [1., 0., -1.]], &Device::Cpu)?;
//! let labels = Tensor::new(&[2i64, -100], &Device::Cpu)?;
//! let loss = logitkit_candle::loss::cross_entropy(&logits, &labels)?;
//! assert!((loss.to_scalar::<f32>()? - 0.407606).abs() < 1e-6);
//! assert!(loss.backward()?.get(&logits).is_some());
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Values are F32, F16, BF16 or F64, and ids have any integer type. All tensors of a call must be on
//! one device. [`cause`] finds the operator, argument, position and value in an error.

mod autograd;
mod call;
mod compare;
mod context;
#[cfg(feature = "cuda")]
mod cuda;
mod divergence;
mod embedding;
mod error;
mod head;
mod ids;
mod linear;
mod logits_processor;
pub mod loss;
mod matmul;
mod memory;
#[cfg(feature = "metal")]
mod metal;
mod record;
mod rows;
mod tensor;
#[cfg(any(feature = "metal", test))]
mod tensor_matmul;
mod token_logprobs;

pub use compare::{compare, compare_with};
pub use divergence::{DivergenceOptions, ModelHead, divergence, linear_divergence};
pub use embedding::{Embedding, embedding};
pub use error::cause;
pub use head::LinearOptions;
pub use ids::{check_indices, gather, index, index_select, masked_select};
pub use linear::{linear_cross_entropy, linear_cross_entropy_with};
pub use logitkit::{CompareOptions, CompareRule, Comparison, Error, ErrorKind, ErrorValue};
pub use logitkit::{Info, Reduction, TokenLogprobsOptions, info};
pub use logits_processor::{Filters, LogitsProcessor, Sampling};
pub use loss::CrossEntropyOptions;
pub use record::Recorder;
pub use rows::{argmax, count_nan, log_softmax, max, softmax, topk};
pub use token_logprobs::{TokenLogprobs, linear_token_logprobs};
pub use token_logprobs::{token_logprobs, token_logprobs_with, token_logprobs_within};

/// The manual's examples are tests too.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/porting-from-candle.md")]
struct Manual;
