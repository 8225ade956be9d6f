//! A table of embeddings.

use candle_core::{Module, Result, Tensor};
use candle_nn::VarBuilder;
use logitkit::ErrorKind;
use logitkit::raw::{self, In, Out};

use crate::call::Call;
use crate::ids::{look_up, scatter_add};

/// In place of `candle_nn::Embedding`. It takes ids of any integer type, and an id without a row is
/// an error on every device. The gradient of a half-precision table is summed in F32.
#[derive(Clone, Debug)]
pub struct Embedding {
    embeddings: Tensor,
    hidden_size: usize,
}

/// In place of `candle_nn::embedding`, with its variable's name and its initial values.
pub fn embedding(rows: usize, hidden_size: usize, vb: VarBuilder) -> Result<Embedding> {
    candle_nn::embedding(rows, hidden_size, vb).map(Into::into)
}

impl Embedding {
    /// `embeddings` has shape (rows, `hidden_size`).
    pub fn new(embeddings: Tensor, hidden_size: usize) -> Self {
        Self {
            embeddings,
            hidden_size,
        }
    }

    /// The table.
    pub fn embeddings(&self) -> &Tensor {
        &self.embeddings
    }

    /// The length of a row.
    pub fn hidden_size(&self) -> usize {
        self.hidden_size
    }
}

impl From<candle_nn::Embedding> for Embedding {
    fn from(theirs: candle_nn::Embedding) -> Self {
        Self::new(theirs.embeddings().clone(), theirs.hidden_size())
    }
}

impl Module for Embedding {
    /// The result has the shape of `ids`, followed by the hidden size.
    fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let (table, hidden_size) = (&self.embeddings, self.hidden_size);
        let call = Call::new("embedding", table);
        let shape = table.dims();
        if !matches!(shape, &[_, columns] if columns == hidden_size) {
            let why =
                format!("has shape {shape:?}, but must be (rows, {hidden_size}), the hidden size.");
            return Err(call.refusal(ErrorKind::Value, "weight", shape, &why));
        }
        rows_of(table, ids)
    }
}

fn rows_of(table: &Tensor, ids: &Tensor) -> Result<Tensor> {
    // SAFETY: `look_up` passes a context and views that are valid.
    let forward = |c, table: &In, ids: &In, out: &Out| unsafe {
        raw::lk_embedding(c, ids, table, out, &Default::default())
    };
    let result = look_up("embedding", ("weight", table), ("input", ids), forward)?;
    let ids = ids.clone();
    result.function_of("embedding", table, move |table, upstream| {
        // SAFETY: `scatter_add` passes a context and views that are valid.
        scatter_add(
            "embedding_backward",
            table,
            &ids,
            upstream,
            |c, ids, up, grad| unsafe {
                raw::lk_embedding_backward(c, ids, up, grad, &Default::default())
            },
        )
    })
}
