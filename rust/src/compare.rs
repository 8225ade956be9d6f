//! Measures how far a result is from the one that it should equal.

use crate::ffi::{self, call};
use crate::tensor::sizes;
use crate::{Context, Element, Result, View};

/// Under either rule equal infinities match, and one NaN fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CompareRule {
    /// Every |actual - golden| is at most atol + rtol * |golden|.
    #[default]
    Close = ffi::COMPARE_CLOSE as isize,
    /// CANN Bench's limits on MERE and MARE, which correct values near 0 fail.
    Cann = ffi::COMPARE_CANN as isize,
}

/// End a literal with `..Default::default()`: fields may be added.
#[derive(Clone, Copy, Debug, Default)]
pub struct CompareOptions {
    /// What decides `passed`.
    pub rule: CompareRule,
    /// By default that of `torch.testing.assert_close` for the coarser type.
    pub atol: Option<f64>,
    /// Likewise.
    pub rtol: Option<f64>,
    /// Lets a NaN match a NaN at the same position.
    pub equal_nan: bool,
}

/// A NaN that matches nothing makes `mere`, `mare` and `max_abs` NaN.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "tensors that differ are no error: see `passed`"]
pub struct Comparison {
    /// The verdict.
    pub passed: bool,
    /// The mean of |actual - golden| / (|golden| + 1e-7).
    pub mere: f64,
    /// The largest of the same.
    pub mare: f64,
    /// The largest |actual - golden|.
    pub max_abs: f64,
    /// The first position of `max_abs`.
    pub worst_index: Vec<usize>,
    /// Elements on each side.
    pub count: usize,
    /// Elements beyond the tolerance.
    pub mismatch_count: usize,
    /// In `actual`.
    pub nan_count: usize,
    /// In `actual`.
    pub inf_count: usize,
    /// In `golden`.
    pub golden_nan_count: usize,
    /// In `golden`.
    pub golden_inf_count: usize,
}

impl Context {
    /// Compares two tensors of one shape by value, in `f64`.
    pub fn compare(
        &mut self,
        actual: View<impl Element>,
        golden: View<impl Element>,
        options: &CompareOptions,
    ) -> Result<Comparison> {
        compared_by(options, |found, options| {
            call!(
                ffi::lk_compare,
                self,
                &actual.raw(),
                &golden.raw(),
                found,
                options
            )
        })
    }
}

/// Converts the options for `call`, and what it finds for the caller.
pub fn compared_by<E>(
    options: &CompareOptions,
    call: impl FnOnce(&mut ffi::Comparison, &ffi::CompareOptions) -> std::result::Result<(), E>,
) -> std::result::Result<Comparison, E> {
    let options = ffi::CompareOptions {
        rule: options.rule as i32,
        equal_nan: options.equal_nan,
        atol: options.atol.as_ref(),
        rtol: options.rtol.as_ref(),
        ..Default::default()
    };
    let mut found = ffi::Comparison::default();
    call(&mut found, &options)?;
    Ok(Comparison {
        passed: found.passed,
        mere: found.mere,
        mare: found.mare,
        max_abs: found.max_abs,
        worst_index: sizes(&found.worst_index),
        count: found.count as usize,
        mismatch_count: found.mismatch_count as usize,
        nan_count: found.nan_count as usize,
        inf_count: found.inf_count as usize,
        golden_nan_count: found.golden_nan_count as usize,
        golden_inf_count: found.golden_inf_count as usize,
    })
}
