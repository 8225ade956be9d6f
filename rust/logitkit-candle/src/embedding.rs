//! A table of embeddings.

use candle_core::{DType, Device, Module, Result, Tensor};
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

    /// Checks the ids on the CPU, and lets candle look them up where the table is.
    fn checked_by_us_and_read_by_candle(&self, ids: &Tensor) -> Result<Tensor> {
        let ids = ids.to_device(&Device::Cpu)?;
        // A table without columns gives the same errors as the real one.
        let no_columns = Tensor::zeros((self.embeddings.dim(0)?, 0), DType::F32, &Device::Cpu)?;
        rows_of(&no_columns, &ids)?;
        let ids = ids
            .to_dtype(DType::U32)?
            .to_device(self.embeddings.device())?;
        candle_nn::Embedding::new(self.embeddings.clone(), self.hidden_size).forward(&ids)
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
        // Otherwise each decoding step on Metal would copy the whole table to the CPU.
        if table.device().is_metal() && !table.track_op() && candle_can_read(table, ids) {
            call.check_device("input", ids)?;
            return self.checked_by_us_and_read_by_candle(ids);
        }
        rows_of(table, ids)
    }
}

/// Whether candle's own kernel for Metal handles this lookup.
fn candle_can_read(table: &Tensor, ids: &Tensor) -> bool {
    matches!(table.dtype(), DType::F32 | DType::F16 | DType::BF16)
        && table.is_contiguous()
        && table.elem_count() > 0
        && ids.elem_count() > 0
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metals_route_gives_the_same_rows_and_errors() -> Result<()> {
        let table = Embedding::new(Tensor::arange(0f32, 8., &Device::Cpu)?.reshape((4, 2))?, 2);
        let ids = Tensor::new(&[[3i32, 0], [1, 3]], &Device::Cpu)?.t()?;
        let rows = table.checked_by_us_and_read_by_candle(&ids)?;
        assert_eq!(
            rows.to_vec3::<f32>()?,
            table.forward(&ids)?.to_vec3::<f32>()?
        );
        for bad in [4i64, -1, u32::MAX.into(), 1 << 32] {
            let ids = Tensor::new(&[[1, bad]], &Device::Cpu)?;
            let error = table.checked_by_us_and_read_by_candle(&ids).unwrap_err();
            assert!(crate::cause(&error).is_some());
            assert_eq!(
                crate::cause(&error),
                crate::cause(&table.forward(&ids).unwrap_err())
            );
        }
        Ok(())
    }
}
