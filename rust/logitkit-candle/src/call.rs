//! One call of the library: where it runs, what it reads and what it writes.

use std::cell::Cell;
use std::fmt::Debug;

use candle_core::{DType, Device, Result, Tensor};
use logitkit::{ErrorKind, raw};

use crate::context::with_context;
use crate::error::{refusal, renamed};
use crate::tensor::{Input, Output};

pub(crate) struct Call {
    op: &'static str,
    device: Device,
    has_succeeded: Cell<bool>,
}

impl Call {
    /// A call on the device of `tensor`.
    pub fn new(op: &'static str, tensor: &Tensor) -> Self {
        Self {
            op,
            device: tensor.device().clone(),
            has_succeeded: Cell::new(false),
        }
    }

    /// Where the arguments are, and where the results go.
    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn input<'a>(&self, name: &str, tensor: &'a Tensor) -> Result<Input<'a>> {
        self.check_device(name, tensor)?;
        Input::new(self, name, tensor)
    }

    pub fn optional_input<'a>(
        &self,
        name: &str,
        tensor: Option<&'a Tensor>,
    ) -> Result<Option<Input<'a>>> {
        tensor.map(|tensor| self.input(name, tensor)).transpose()
    }

    pub fn output(&self, dtype: DType) -> Result<Output<'_>> {
        Output::new(self, "the result", dtype)
    }

    /// The gradient of `tensor`, if a variable lies behind it.
    pub fn tracked_gradient(&self, tensor: &Tensor) -> Result<Option<Output<'_>>> {
        let gradient = || Output::gradient_of(self, tensor);
        tensor.track_op().then(gradient).transpose()
    }

    pub fn check_device(&self, name: &str, tensor: &Tensor) -> Result<()> {
        if tensor.device().same_device(&self.device) {
            return Ok(());
        }
        let (its, ours) = (tensor.device(), &self.device);
        let why = format!("is on {its:?}, but the call is on {ours:?}. Move it with to_device.");
        Err(self.refusal(ErrorKind::Value, name, its, &why))
    }

    pub fn refusal(
        &self,
        kind: ErrorKind,
        argument: &str,
        value: impl Debug,
        why: &str,
    ) -> candle_core::Error {
        refusal(kind, self.op, argument, value, why)
    }

    /// Use it through `run!`. An error names the function that the user called, whichever of the
    /// library's variants serves it.
    pub fn run(&self, operator: impl FnOnce(raw::Context) -> raw::Status) -> Result<()> {
        with_context(&self.device, operator).map_err(|e| renamed(e, self.op, None))?;
        self.has_succeeded.set(true);
        Ok(())
    }

    pub fn has_succeeded(&self) -> bool {
        self.has_succeeded.get()
    }
}

/// Calls a function of the library that takes a context first, and turns its status into a Result.
macro_rules! run {
    ($call:expr, $function:path $(, $argument:expr)* $(,)?) => {
        // SAFETY: the context is ours alone, and tensor.rs makes only views that lie within their
        // storage. Every other pointer is a reference.
        $call.run(|context| unsafe { $function(context $(, $argument)*) })
    };
}
pub(crate) use run;
