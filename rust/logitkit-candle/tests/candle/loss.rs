use candle_core::{D, DType, Device, Result, Tensor, Var};
use logitkit_candle::loss::{cross_entropy, cross_entropy_with, nll};
use logitkit_candle::{CrossEntropyOptions, ErrorKind, ErrorValue, Reduction};
use logitkit_candle::{TokenLogprobsOptions, log_softmax, token_logprobs, token_logprobs_with};

use crate::*;

fn sines(device: &Device) -> Result<Tensor> {
    Tensor::from_iter((0..12).map(|i| (i as f32).sin()), device)?.reshape((3, 4))
}

fn nll_of_logits(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    nll(&log_softmax(logits, 1)?, labels)
}

type Loss = fn(&Tensor, &Tensor) -> Result<Tensor>;
const LOSSES: [(&str, Loss); 2] = [("cross_entropy", cross_entropy), ("nll", nll_of_logits)];

#[test]
fn ignored_labels_leave_the_denominator_in_every_signed_type() -> Result<()> {
    on_each_device(|device| {
        for (_, loss) in LOSSES {
            for dtype in [DType::I16, DType::I32, DType::I64] {
                let logits = Var::from_tensor(&sines(device)?)?;
                let loss = loss(&logits, &cast(&[2, -100, 1], dtype, device)?)?;
                assert_near(&loss, &[1.1282307], 1e-6);
                assert_eq!(values(&gradient(&loss, &logits)?)[4..8], [0.0; 4]);
            }
        }
        Ok(())
    })
}

#[test]
fn a_label_outside_the_classes_is_named() -> Result<()> {
    on_each_device(|device| {
        for (op, loss) in LOSSES {
            for (label, dtype, words) in [
                (-100, DType::U32, ["is 4294967196", "-100 cast to unsigned"]),
                (-1, DType::U32, ["is 4294967295", "-1 cast to unsigned"]),
                (-1, DType::I64, ["is -1", "-100"]),
                (4, DType::U8, ["is 4", "[0, 4)"]),
            ] {
                let labels = cast(&[2, label, 1], dtype, device)?;
                let error = refused(loss(&sines(device)?, &labels), ErrorKind::Index, &words);
                assert!(
                    error
                        .to_string()
                        .starts_with(&format!("{op}: target[1] is "))
                );
                assert_eq!((error.op(), error.argument()), (op, "target"));
                assert_eq!((error.position(), error.bound()), (&[1][..], Some(4)));
                let value = ErrorValue::Integer(values(&labels)[1] as i128);
                assert_eq!(error.value(), Some(&value));
            }
        }
        Ok(())
    })
}

#[test]
fn the_mean_of_no_labels_is_nan_with_gradient_zero() -> Result<()> {
    for (_, loss) in LOSSES {
        for rows in [3, 0] {
            let logits = variable(&[rows, 4], 0, DType::F32)?;
            let loss = loss(&logits, &Tensor::new(vec![-100i64; rows], &Device::Cpu)?)?;
            assert!(values(&loss)[0].is_nan());
            assert_eq!(values(&gradient(&loss, &logits)?), vec![0.0; 4 * rows]);
        }
    }
    Ok(())
}

#[test]
fn losses_and_gradients_equal_candles_in_every_dtype_and_layout() -> Result<()> {
    type Layout = fn(&Tensor) -> Result<Tensor>;
    let layouts: [Layout; 4] = [
        |x| x.narrow(0, 2, 5),
        |x| x.narrow(0, 1, 5)?.narrow(1, 3, 33),
        |x| x.narrow(1, 7, 5)?.t(),
        |x| x.narrow(0, 4, 1)?.broadcast_as((5, 40)),
    ];
    let labels = Tensor::new(&[3u32, 0, 32, 3, 17], &Device::Cpu)?;
    let pairs: [(Loss, Loss); 2] = [
        (cross_entropy, candle_nn::loss::cross_entropy),
        (nll, |x, y| candle_nn::loss::nll(&x.contiguous()?, y)),
    ];
    for (ours, theirs) in pairs {
        for dtype in FLOATS {
            for layout in layouts {
                let stored = variable(&[40, 40], 1, dtype)?;
                let wide = Var::from_tensor(&stored.to_dtype(DType::F64)?.detach())?;
                let (loss, expected) = (
                    ours(&layout(&stored)?, &labels)?,
                    theirs(&layout(&wide)?, &labels)?,
                );
                assert_eq!(loss.dtype(), dtype);
                assert_like(&loss, &expected, precision(dtype));
                assert_like(
                    &gradient(&loss, &stored)?,
                    &gradient(&expected, &wide)?,
                    precision(dtype),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_half_precision_mean_keeps_no_sum_in_half_precision() -> Result<()> {
    let logits = Tensor::zeros((50_000, 4), DType::F16, &Device::Cpu)?;
    let labels = Tensor::zeros(50_000, DType::U32, &Device::Cpu)?;
    for (_, loss) in LOSSES {
        assert_near(&loss(&logits, &labels)?, &[1.386294], 1e-3);
    }
    Ok(())
}

#[test]
fn nll_never_reads_an_ignored_row_and_refuses_other_shapes() -> Result<()> {
    let input = Tensor::new(&[[NAN, NAN], [-1., -2.]], &Device::Cpu)?;
    let labels = Tensor::new(&[-100i64, 1], &Device::Cpu)?;
    assert_eq!(values(&nll(&input, &labels)?), [2.0]);
    refused(
        nll(&input, &labels.narrow(0, 0, 1)?),
        ErrorKind::Value,
        &["nll: target has shape [1]", "[2]"],
    );
    refused(
        nll(&input.unsqueeze(0)?, &labels),
        ErrorKind::Value,
        &["nll: input has shape [1, 2, 2]"],
    );
    refused(
        nll(&input, &labels.to_dtype(DType::F32)?),
        ErrorKind::Type,
        &["nll: target is float32"],
    );
    refused(
        nll(&input.to_dtype(DType::I64)?, &labels),
        ErrorKind::Type,
        &["nll: input is I64"],
    );
    Ok(())
}

#[test]
fn each_option_has_its_meaning() -> Result<()> {
    on_each_device(|device| {
        let logits = Var::new(&[[1f32, 2., 3.], [1., 0., -1.]], device)?;
        let loss = |labels: [i64; 2], options: CrossEntropyOptions| {
            cross_entropy_with(&logits, &Tensor::new(&labels, device)?, &options)
        };
        let usual = CrossEntropyOptions::default;
        let weight = Some(Tensor::new(&[1f32, 2., 3.], device)?);
        let smoothed = loss(
            [2, -100],
            CrossEntropyOptions {
                weight,
                label_smoothing: 0.1,
                ..usual()
            },
        )?;
        assert_near(&smoothed, &[0.438464], 1e-5);
        let expected = [0.075918, 0.214349, -0.290267, 0., 0., 0.];
        assert_near(smoothed.backward()?.get(&logits).unwrap(), &expected, 1e-5);

        for (labels, options, expected) in [
            (
                [2, 0],
                CrossEntropyOptions {
                    ignore_index: 0,
                    ..usual()
                },
                0.407606,
            ),
            (
                [2, -100],
                CrossEntropyOptions {
                    z_loss: 1e-4,
                    ..usual()
                },
                0.408767,
            ),
            (
                [2, -100],
                CrossEntropyOptions {
                    normalizer: Some(4.0),
                    ..usual()
                },
                0.1019015,
            ),
            (
                [2, -100],
                CrossEntropyOptions {
                    logit_scale: 2.0,
                    ..usual()
                },
                0.1429316,
            ),
            (
                [2, -100],
                CrossEntropyOptions {
                    softcap: Some(1.0),
                    ..usual()
                },
                1.0156791,
            ),
            (
                [2, 0],
                CrossEntropyOptions {
                    reduction: Reduction::Sum,
                    ..usual()
                },
                0.815212,
            ),
        ] {
            assert_near(&loss(labels, options)?, &[expected], 1e-5);
        }
        Ok(())
    })
}

#[test]
fn shifted_logits_of_a_language_model_are_read_in_place() -> Result<()> {
    let logits = Tensor::from_iter((0..18).map(|i| (i * i) as f32 / 50.), &Device::Cpu)?;
    let shifted = logits.reshape((2, 3, 3))?.narrow(1, 0, 2)?;
    let labels = Tensor::zeros((2, 2), DType::U32, &Device::Cpu)?;
    let options = CrossEntropyOptions {
        dim: Some(-1),
        reduction: Reduction::None,
        ..Default::default()
    };
    let losses = cross_entropy_with(&shifted, &labels, &options)?;
    assert_eq!(losses.dims(), [2, 2]);
    assert_near(&losses, &[1.132527, 1.260561, 1.544969, 1.700729], 1e-6);
    refused(
        cross_entropy(&shifted, &labels),
        ErrorKind::Value,
        &["dim=-1"],
    );
    Ok(())
}

#[test]
fn a_wider_loss_has_a_gradient_in_the_logits_dtype() -> Result<()> {
    let logits =
        Var::from_tensor(&Tensor::new(&[[8f32, 0.]], &Device::Cpu)?.to_dtype(DType::BF16)?)?;
    let options = CrossEntropyOptions {
        out_dtype: Some(DType::F32),
        ..Default::default()
    };
    let loss = cross_entropy_with(&logits, &Tensor::new(&[0u8], &Device::Cpu)?, &options)?;
    assert!((loss.to_scalar::<f32>()? - 3.35406e-4).abs() < 1e-8);
    let gradient = loss.backward()?.remove(&logits).unwrap();
    assert_eq!(gradient.dtype(), DType::BF16);
    assert_near(&gradient, &[-3.35350e-4, 3.35350e-4], 4e-3);
    Ok(())
}

#[test]
fn a_soft_target_has_a_gradient_with_or_without_the_logits() -> Result<()> {
    let (logits, teacher) = (
        variable(&[4, 5], 1, DType::F64)?,
        variable(&[4, 5], 2, DType::F64)?,
    );
    let target = candle_nn::ops::softmax(&teacher, 1)?;
    let expected = (candle_nn::ops::log_softmax(&logits, 1)? * &target)?
        .sum(1)?
        .mean(0)?
        .neg()?;
    let loss = cross_entropy(&logits, &target)?;
    assert_like(&loss, &expected, 1e-12);
    assert_like(
        &gradient(&loss, &logits)?,
        &gradient(&expected, &logits)?,
        1e-12,
    );
    for loss in [loss, cross_entropy(&logits.as_detached_tensor(), &target)?] {
        assert_like(
            &gradient(&loss, &teacher)?,
            &gradient(&expected, &teacher)?,
            1e-12,
        );
    }
    Ok(())
}

#[test]
fn labels_may_come_from_the_models_own_logits() -> Result<()> {
    let logits = variable(&[4, 5], 1, DType::F32)?;
    let labels = logits.argmax(1)?;
    let expected = candle_nn::loss::cross_entropy(&logits, &labels)?;
    for (_, loss) in LOSSES {
        assert_like(
            &gradient(&loss(&logits, &labels)?, &logits)?,
            &gradient(&expected, &logits)?,
            1e-5,
        );
    }
    Ok(())
}

#[test]
fn a_class_weight_that_asks_for_a_gradient_is_refused() -> Result<()> {
    let weight = Some(variable(&[4], 0, DType::F32)?.into_inner());
    let options = CrossEntropyOptions {
        weight,
        ..Default::default()
    };
    let labels = Tensor::new(&[0u32, 1, 2], &Device::Cpu)?;
    refused(
        cross_entropy_with(&sines(&Device::Cpu)?, &labels, &options),
        ErrorKind::Value,
        &["weight.detach()"],
    );
    Ok(())
}

#[test]
fn token_logprobs_equal_a_gather_from_candles_log_softmax() -> Result<()> {
    let ids = Tensor::new(&[[3u32, 0, 8], [1, 1, 4]], &Device::Cpu)?;
    let options = TokenLogprobsOptions {
        temperature: 0.5,
        entropy: true,
        ..Default::default()
    };
    for dtype in FLOATS {
        let logits = variable(&[2, 3, 9], 1, dtype)?;
        let wide = Var::from_tensor(&logits.to_dtype(DType::F64)?.detach())?;
        let all = candle_nn::ops::log_softmax(&(wide.as_tensor() * 2.0)?, D::Minus1)?;
        let chosen = all.gather(&ids.unsqueeze(2)?, 2)?.squeeze(2)?;
        let entropy = (all.exp()? * &all)?.sum(2)?.neg()?;
        let ours = token_logprobs_with(&logits, &ids, &options)?;
        for (ours, theirs) in [(ours.logprobs, chosen), (ours.entropy.unwrap(), entropy)] {
            assert_eq!(
                ours.dtype(),
                if dtype == DType::F64 {
                    dtype
                } else {
                    DType::F32
                }
            );
            assert_like(&ours, &theirs, precision(ours.dtype()));
            assert_like(
                &gradient(&ours, &logits)?,
                &gradient(&theirs, &wide)?,
                precision(dtype),
            );
        }
    }
    Ok(())
}

#[test]
fn token_logprobs_skip_padding_and_check_the_other_ids() -> Result<()> {
    on_each_device(|device| {
        let logits = Tensor::new(&[[1f32, 2., 3.], [NAN, NAN, NAN]], device)?;
        assert_near(
            &token_logprobs(&logits, &Tensor::new(&[2i64, -100], device)?)?,
            &[-0.407606, 0.],
            1e-6,
        );
        refused(
            token_logprobs(&logits, &Tensor::new(&[2i64, 3], device)?),
            ErrorKind::Index,
            &["ids[1] is 3"],
        );
        Ok(())
    })
}
