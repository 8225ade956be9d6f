use candle_core::{Context, DType, Device, Result, Storage, Tensor};
use logitkit_candle::{ErrorKind, cause, check_indices, index, index_select, softmax};
use logitkit_candle::{linear_cross_entropy, loss};

use crate::*;

#[test]
fn the_cause_survives_what_callers_add_and_other_errors_have_none() -> Result<()> {
    let result = check_indices(&Tensor::new(&[5u32], &Device::Cpu)?, 4, None);
    let error = result
        .context("in the loader")
        .unwrap_err()
        .with_path("batch.npy");
    assert_eq!(cause(&error).unwrap().op(), "check_indices");
    assert!(cause(&std::io::Error::other("a full disk").into()).is_none());
    assert!(cause(&candle_core::Error::msg("candle's own")).is_none());
    Ok(())
}

#[test]
fn an_error_is_the_same_with_and_without_variables() -> Result<()> {
    let input = variable(&[2, 3], 0, DType::F32)?;
    let labels = Tensor::new(&[0i64, 3], &Device::Cpu)?;
    let weight = scattered(&[3, 3], 1, &Device::Cpu)?;
    let errors = |input: &Tensor| {
        let plain = loss::cross_entropy(input, &labels);
        let fused = linear_cross_entropy(input, &weight, &labels);
        [
            refused(plain, ErrorKind::Index, &["cross_entropy: target[1] is 3"]),
            refused(
                fused,
                ErrorKind::Index,
                &["linear_cross_entropy: target[1]"],
            ),
        ]
    };
    assert_eq!(errors(&input), errors(&input.as_detached_tensor()));
    Ok(())
}

#[test]
fn a_tensor_that_claims_more_than_its_storage_is_not_read() -> Result<()> {
    let storage = Storage::Cpu(candle_core::CpuStorage::F32(vec![0.0; 5]));
    let tensor = Tensor::from_storage(storage, (2, 3), candle_core::op::BackpropOp::none(), false);
    refused(
        softmax(&tensor, 1),
        ErrorKind::Value,
        &["softmax: input has shape [2, 3]", "5 elements"],
    );
    assert_near(&softmax(&tensor.get(0)?, 0)?, &[1. / 3.; 3], 1e-6);
    Ok(())
}

#[test]
fn too_many_axes_or_a_packed_dtype_are_refused() -> Result<()> {
    let deep = Tensor::zeros(vec![1; 9], DType::F32, &Device::Cpu)?;
    refused(softmax(&deep, 0), ErrorKind::Value, &["rank 9"]);
    let storage = Storage::Cpu(candle_core::CpuStorage::F4(vec![0; 2]));
    let packed = Tensor::from_storage(storage, 4, candle_core::op::BackpropOp::none(), false);
    refused(softmax(&packed, 0), ErrorKind::Type, &["input is F4"]);
    Ok(())
}

#[test]
fn a_result_that_no_memory_holds_is_an_error_and_the_next_call_works() -> Result<()> {
    let table = Tensor::new(&[[7f32]], &Device::Cpu)?;
    let ids = Tensor::new(&[0u32], &Device::Cpu)?;
    refused(
        index(&table.broadcast_as((1, 1 << 48))?, &ids),
        ErrorKind::OutOfMemory,
        &["index: "],
    );
    assert_eq!(values(&index(&table, &ids)?), [7.]);
    Ok(())
}

#[test]
fn ids_on_another_device_are_refused() -> Result<()> {
    on_each_device(|device| {
        let table = Tensor::new(&[7f32], device)?;
        let result = index_select(&table, &Tensor::new(&[0u32], &Device::Cpu)?, 0);
        if device.is_cpu() {
            assert_eq!(values(&result?), [7.]);
        } else {
            refused(result, ErrorKind::Value, &["index is on Cpu", "to_device"]);
        }
        Ok(())
    })
}
