//! Measures how far a result is from the one that it should equal.

use candle_core::{Result, Tensor};
use logitkit::{CompareOptions, Comparison, raw};

use crate::call::{Call, run};

/// Compares two tensors of one shape by value, with the tolerances of `torch.testing.assert_close`.
/// A NaN fails and makes `max_abs` NaN, where candle's `max` of the difference would skip it.
pub fn compare(actual: &Tensor, golden: &Tensor) -> Result<Comparison> {
    compare_with(actual, golden, &CompareOptions::default())
}

/// [`compare`] with another rule or other tolerances.
pub fn compare_with(
    actual: &Tensor,
    golden: &Tensor,
    options: &CompareOptions,
) -> Result<Comparison> {
    let call = Call::new("compare", actual);
    let (actual, golden) = (call.input("actual", actual)?, call.input("golden", golden)?);
    raw::compared_by(options, |found, options| {
        run!(
            call,
            raw::lk_compare,
            &actual.raw(),
            &golden.raw(),
            found,
            options
        )
    })
}
