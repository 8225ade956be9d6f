use candle_core::{DType, Device, Result, Tensor, Var};
use logitkit_candle::{CrossEntropyOptions, ErrorKind, LinearOptions, Reduction};
use logitkit_candle::{linear_cross_entropy, linear_cross_entropy_with};

use crate::*;

#[test]
fn it_equals_candles_unfused_head_in_every_dtype_and_reduction() -> Result<()> {
    let ids: Vec<u32> = (0..42).map(|i| i * 7 % 50).collect();
    let labels = Tensor::new(ids, &Device::Cpu)?.reshape((2, 21))?;
    for dtype in FLOATS {
        let shapes: [&[usize]; 3] = [&[2, 21, 8], &[8, 50], &[50]];
        let mut ours = Vec::new();
        let mut wide = Vec::new();
        for (seed, shape) in (1..).zip(shapes) {
            let small = (scattered(shape, seed, &Device::Cpu)? / 4.0)?.to_dtype(dtype)?;
            wide.push(Var::from_tensor(&small.to_dtype(DType::F64)?)?);
            ours.push(Var::from_tensor(&small)?);
        }
        let logits = wide[0]
            .broadcast_matmul(&wide[1])?
            .broadcast_add(&wide[2])?;
        let all = candle_nn::ops::log_softmax(&logits, 2)?;
        let each = all.gather(&labels.unsqueeze(2)?, 2)?.squeeze(2)?.neg()?;
        // So little workspace makes several chunks, whose gradients must add up.
        let linear = LinearOptions {
            bias: Some(ours[2].as_tensor().clone()),
            workspace_bytes: Some(4096),
            ..Default::default()
        };
        for (reduction, expected) in [
            (Reduction::Mean, each.mean_all()?),
            (Reduction::Sum, each.sum_all()?),
            (Reduction::None, each),
        ] {
            let options = CrossEntropyOptions {
                reduction,
                ..Default::default()
            };
            let loss =
                linear_cross_entropy_with(&ours[0], &ours[1].t()?, &labels, &options, &linear)?;
            assert_eq!(loss.dtype(), dtype);
            assert_like(&loss, &expected, precision(dtype));
            // The logits, their gradient and the result are each rounded to the dtype.
            for (ours, wide) in ours.iter().zip(&wide) {
                assert_like(
                    &gradient(&loss, ours)?,
                    &gradient(&expected, wide)?,
                    3.0 * precision(dtype),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn only_variables_get_a_gradient_and_backward_can_run_twice() -> Result<()> {
    on_each_device(|device| {
        let input = Tensor::new(&[[1f32], [NAN], [2.]], device)?;
        let weight = Var::zeros((2, 1), DType::F32, device)?;
        let loss = linear_cross_entropy(&input, &weight, &Tensor::new(&[0i64, -100, 1], device)?)?;
        assert_near(&loss, &[2f64.ln()], 1e-6);
        for _ in 0..2 {
            let gradients = loss.backward()?;
            assert_eq!(values(gradients.get(&weight).unwrap()), [0.25, -0.25]);
            assert!(gradients.get(&input).is_none());
        }
        Ok(())
    })
}

#[test]
fn a_loss_scale_lifts_a_gradient_that_f16_cannot_hold() -> Result<()> {
    let input = Tensor::ones((1, 1), DType::F16, &Device::Cpu)?;
    let weight =
        Var::from_tensor(&Tensor::new(&[[20f32], [0.]], &Device::Cpu)?.to_dtype(DType::F16)?)?;
    let options = CrossEntropyOptions {
        out_dtype: Some(DType::F32),
        ..Default::default()
    };
    let labels = Tensor::new(&[0u32], &Device::Cpu)?;
    let loss = linear_cross_entropy_with(&input, &weight, &labels, &options, &Default::default())?;
    let gradients = (loss * 1e6)?.backward()?;
    assert_near(
        gradients.get(&weight).unwrap(),
        &[-2.0611536e-3, 2.0611536e-3],
        1e-3,
    );
    Ok(())
}

#[test]
fn wide_logits_are_not_rounded() -> Result<()> {
    let bf16 = |values: &[[f32; 2]; 2]| Tensor::new(values, &Device::Cpu)?.to_dtype(DType::BF16);
    // The logits are 256.5 and 256, which BF16 cannot tell apart.
    let (input, weight) = (bf16(&[[256., 0.5]; 2])?, bf16(&[[1., 1.], [1., 0.]])?);
    let labels = Tensor::new(&[0u32, 0], &Device::Cpu)?;
    for (logits_dtype, expected) in [(None, 2f64.ln()), (Some(DType::F32), 0.474077)] {
        let linear = LinearOptions {
            logits_dtype,
            ..Default::default()
        };
        let loss =
            linear_cross_entropy_with(&input, &weight, &labels, &Default::default(), &linear)?;
        assert_near(&loss, &[expected], 4e-3);
    }
    Ok(())
}

#[test]
fn a_bad_label_is_named() -> Result<()> {
    on_each_device(|device| {
        let (input, weight) = (
            scattered(&[1, 2, 3], 0, device)?,
            scattered(&[4, 3], 1, device)?,
        );
        let result = linear_cross_entropy(&input, &weight, &Tensor::new(&[[0u32, 4]], device)?);
        refused(
            result,
            ErrorKind::Index,
            &["linear_cross_entropy: target[0, 1] is 4"],
        );
        Ok(())
    })
}
