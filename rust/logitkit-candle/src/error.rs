//! Carries logitkit's errors inside candle's.

use std::io;

use logitkit::{Error, ErrorKind, ErrorValue, raw};

/// Finds logitkit's error inside one that this crate returned, even after `context` or `with_path`
/// has been added to it.
///
/// ```
/// use candle_core::{Device, Tensor};
///
/// let ids = Tensor::new(&[1u32, 5], &Device::Cpu)?;
/// let error = logitkit_candle::check_indices(&ids, 4, None).unwrap_err();
/// let cause = logitkit_candle::cause(&error).unwrap();
/// assert_eq!((cause.position(), cause.bound()), (&[1][..], Some(4)));
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn cause(error: &candle_core::Error) -> Option<&Error> {
    use candle_core::Error::{Context, Io, WithBacktrace, WithPath, WrappedContext};
    match error {
        Io(error) => error.get_ref()?.downcast_ref(),
        Context { inner, .. } | WithPath { inner, .. } | WithBacktrace { inner, .. } => {
            cause(inner)
        }
        WrappedContext { wrapped, .. } => cause(wrapped.downcast_ref()?),
        _ => None,
    }
}

/// `Io` is the only variant that belongs to no device, prints its content unchanged, and lets it be
/// downcast. `Wrapped` keeps nothing but `Display`.
pub(crate) fn wrapped(error: Error) -> candle_core::Error {
    let kind = match error.kind() {
        ErrorKind::Index | ErrorKind::Type | ErrorKind::Value => io::ErrorKind::InvalidInput,
        ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
        _ => io::ErrorKind::Other,
    };
    candle_core::Error::Io(io::Error::new(kind, error)).bt()
}

/// Gives an error to the operator `op`, which called the one that failed. `argument`, if given, is
/// its own name for what it passed on.
pub(crate) fn renamed(
    error: candle_core::Error,
    op: &str,
    argument: Option<&str>,
) -> candle_core::Error {
    match cause(&error) {
        Some(ours) => wrapped(raw::renamed(
            ours.clone(),
            op,
            argument.unwrap_or(ours.argument()),
        )),
        None => error,
    }
}

/// An error that reads "`op`: `argument` `why`", about a shape, a dtype or a device.
pub(crate) fn refusal(
    kind: ErrorKind,
    op: &str,
    argument: &str,
    value: impl std::fmt::Debug,
    why: &str,
) -> candle_core::Error {
    let value = ErrorValue::Text(format!("{value:?}"));
    wrapped(raw::refusal(kind, op, argument, &[], value, why))
}
