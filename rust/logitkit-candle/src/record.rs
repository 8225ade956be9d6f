//! Saves a model's intermediate tensors in the format of Python's `logitkit.record`.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::{DType, Device, Error, Result, Tensor};
use logitkit::ErrorKind;

use crate::error::refusal;

const VERSION_KEY: &str = "logitkit.record.version";
const ORDER_KEY: &str = "logitkit.record.order";
const VERSION: &str = "1";

/// Collects the outputs of a model's layers in the order of execution, for `logitkit compare`.
///
/// Clones share one recording, so each layer can hold its own. Give an output the name of the
/// PyTorch module that it should equal, which is usually its `VarBuilder`'s `prefix()`.
#[derive(Clone, Debug, Default)]
pub struct Recorder(Arc<Mutex<Recording>>);

#[derive(Debug, Default)]
struct Recording {
    outputs: Vec<(String, Tensor)>,
    calls: HashMap<String, usize>,
}

impl Recorder {
    /// An empty recording.
    pub fn new() -> Self {
        Self::default()
    }

    /// Copies `output` to the CPU. A name that comes again is stored as `name#2`, `name#3` and so on.
    pub fn record(&self, name: &str, output: &Tensor) -> Result<()> {
        self.record_tuple(name, &[output])
    }

    /// Records one call that returned several tensors, as `name`, `name[1]`, `name[2]` and so on.
    pub fn record_tuple(&self, name: &str, outputs: &[&Tensor]) -> Result<()> {
        let copies: Vec<_> = outputs.iter().copied().map(stored).collect::<Result<_>>()?;
        let mut recording = self.lock();
        let calls = recording.calls.entry(name.to_owned()).or_default();
        *calls += 1;
        let call = match *calls {
            1 => name.to_owned(),
            count => format!("{name}#{count}"),
        };
        for (place, copy) in copies.into_iter().enumerate() {
            let name = match place {
                0 => call.clone(),
                _ => format!("{call}[{place}]"),
            };
            recording.outputs.push((name, copy));
        }
        Ok(())
    }

    /// Writes all that has been recorded as a safetensors file, with the order in its metadata.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let (path, recording) = (path.as_ref(), self.lock());
        let order: Vec<_> = recording.outputs.iter().map(|(name, _)| name).collect();
        let mut seen = HashSet::new();
        if let Some(name) = order.iter().find(|name| !seen.insert(**name)) {
            let why = format!("{name:?} is also the name of a repeated call or a tuple's element.");
            return Err(refusal(ErrorKind::Value, "record", "name", name, &why));
        }
        let order = serde_json::to_string(&order).map_err(Error::wrap)?;
        let metadata = [
            (VERSION_KEY.into(), VERSION.into()),
            (ORDER_KEY.into(), order),
        ];
        let tensors = recording.outputs.iter().map(|(name, copy)| (name, copy));
        safetensors::serialize_to_file(tensors, Some(metadata.into()), path)
            .map_err(|error| Error::from(error).with_path(path))
    }

    /// A panic on another thread leaves the outputs so far intact, and worth saving.
    fn lock(&self) -> MutexGuard<'_, Recording> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A copy that later writes in place cannot change, in a dtype that `logitkit compare` reads.
fn stored(output: &Tensor) -> Result<Tensor> {
    let copy = output
        .detach()
        .force_contiguous()?
        .to_device(&Device::Cpu)?;
    match copy.dtype() {
        DType::F8E4M3 => copy.to_dtype(DType::BF16),
        _ => Ok(copy),
    }
}
