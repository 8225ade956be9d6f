//! What a call that fails returns.

use std::ffi::{c_char, CStr};
use std::fmt;

use crate::ffi;

/// The result of every operator.
pub type Result<T> = std::result::Result<T, Error>;

/// What was wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An id outside its range.
    Index,
    /// A wrong dtype.
    Type,
    /// A wrong shape or option, or logits unfit to sample.
    Value,
    /// There is no matmul, or it failed.
    Device,
    /// No memory for a result or for workspace.
    OutOfMemory,
    /// Anything else, such as a thread that could not be started.
    System,
}

/// The value that was refused.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ErrorValue {
    /// An id or an option.
    Integer(i128),
    /// An option or a logit.
    Number(f64),
    /// A shape or a dtype.
    Text(String),
}

/// Displays as its message. The inputs are unchanged, and the context is ready for the next call.
#[derive(Clone, Debug, PartialEq)]
pub struct Error(Box<Facts>);

#[derive(Clone, Debug, PartialEq)]
struct Facts {
    kind: ErrorKind,
    message: String,
    op: String,
    argument: String,
    position: Vec<usize>,
    value: Option<ErrorValue>,
    bound: Option<usize>,
}

impl Error {
    /// What was wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The operator's name.
    pub fn op(&self) -> &str {
        &self.0.op
    }

    /// The argument's name, or nothing.
    pub fn argument(&self) -> &str {
        &self.0.argument
    }

    /// Where the value lies within the argument; empty for a scalar.
    pub fn position(&self) -> &[usize] {
        &self.0.position
    }

    /// The value that was refused.
    pub fn value(&self) -> Option<&ErrorValue> {
        self.0.value.as_ref()
    }

    /// The size that an id had to stay below.
    pub fn bound(&self) -> Option<usize> {
        self.0.bound
    }

    pub(crate) fn of_shape(kind: ErrorKind, shape: &[usize], why: &str) -> Self {
        let value = ErrorValue::Text(format!("{shape:?}"));
        let why = format!("{shape:?} {why}.");
        refusal(kind, "view", "shape", &[], value, &why)
    }
}

/// An error that is found before the library is called. It reads "`op`: `argument[position]` `why`".
pub fn refusal(
    kind: ErrorKind,
    op: &str,
    argument: &str,
    position: &[usize],
    value: ErrorValue,
    why: &str,
) -> Error {
    let message = match position {
        [] => format!("{op}: {argument} {why}"),
        _ => format!("{op}: {argument}{position:?} {why}"),
    };
    Error(Box::new(Facts {
        kind,
        message,
        op: op.into(),
        argument: argument.into(),
        position: position.to_vec(),
        value: Some(value),
        bound: None,
    }))
}

/// Gives an error to the operator `op`, whose `argument` was passed on to the one that failed.
pub fn renamed(mut error: Error, op: &str, argument: &str) -> Error {
    let facts = &mut *error.0;
    let rest = facts.message.strip_prefix(&facts.op);
    let rest = rest.unwrap_or(&facts.message);
    facts.message = format!("{op}{}", rest.replacen(&facts.argument, argument, 1));
    (facts.op, facts.argument) = (op.into(), argument.into());
    error
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// # Safety
/// `text` is a C string.
pub(crate) unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }
        .to_string_lossy()
        .into_owned()
}

/// Turns a status into a `Result`. Call it on the thread that got `status`, before any other call.
pub fn check(status: ffi::Status) -> Result<()> {
    let kind = match status {
        ffi::OK => return Ok(()),
        ffi::INDEX_ERROR => ErrorKind::Index,
        ffi::TYPE_ERROR => ErrorKind::Type,
        ffi::VALUE_ERROR => ErrorKind::Value,
        ffi::DEVICE_ERROR => ErrorKind::Device,
        ffi::OUT_OF_MEMORY => ErrorKind::OutOfMemory,
        _ => ErrorKind::System,
    };
    // SAFETY: the description lasts until this thread's next failure, none of its strings is null,
    // `position` has `rank` elements, and `value_kind` tells which member of the union is set.
    let facts = unsafe {
        let error = &*ffi::lk_last_error();
        Facts {
            kind,
            message: owned(error.message),
            op: owned(error.op),
            argument: owned(error.argument),
            position: (0..error.rank as usize)
                .map(|axis| *error.position.add(axis) as usize)
                .collect(),
            value: match error.value_kind {
                ffi::INTEGER => Some(ErrorValue::Integer(error.value.integer.into())),
                ffi::UNSIGNED => Some(ErrorValue::Integer(error.value.unsigned_integer.into())),
                ffi::NUMBER => Some(ErrorValue::Number(error.value.number)),
                ffi::TEXT => Some(ErrorValue::Text(owned(error.value.text))),
                _ => None,
            },
            bound: error.bound.try_into().ok(),
        }
    };
    Err(Error(Box::new(facts)))
}
