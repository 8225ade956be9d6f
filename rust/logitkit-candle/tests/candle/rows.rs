use candle_core::{D, DType, Device, Result, Tensor, Var};
use logitkit_candle::{CompareOptions, ErrorKind, compare, compare_with};
use logitkit_candle::{argmax, count_nan, log_softmax, max, softmax, topk};

use crate::*;

#[test]
fn the_first_nan_wins() -> Result<()> {
    on_each_device(|device| {
        let rows = Tensor::new(&[[1., NAN, 2., 0.5], [NAN, 0., 5., 0.5]], device)?;
        assert_eq!(argmax(&rows, D::Minus1)?.to_vec1::<u32>()?, [1, 0]);
        assert!(
            max(&rows, D::Minus1)?
                .to_vec1::<f32>()?
                .iter()
                .all(|value| value.is_nan())
        );
        assert_eq!(count_nan(&rows, D::Minus1)?.to_vec1::<i64>()?, [1, 1]);
        assert_eq!(topk(&rows, 2, 1)?.1.to_vec2::<u32>()?, [[1, 2], [0, 2]]);
        Ok(())
    })
}

#[test]
fn a_tie_goes_to_the_lowest_index_and_so_does_its_gradient() -> Result<()> {
    on_each_device(|device| {
        let row = Var::new(&[1f32, 3., 3.], device)?;
        assert_eq!(argmax(&row, 0)?.to_scalar::<u32>()?, 1);
        assert_eq!(
            values(max(&row, 0)?.backward()?.get(&row).unwrap()),
            [0., 1., 0.]
        );
        Ok(())
    })
}

#[test]
fn results_and_gradients_equal_candles_along_each_axis() -> Result<()> {
    for dtype in FLOATS {
        // Distinct in every dtype, since candle treats ties differently.
        let distinct = (0..60).map(|i| (i * 37 % 60) as f32 / 8.);
        let stored =
            Var::from_tensor(&Tensor::from_iter(distinct, &Device::Cpu)?.to_dtype(dtype)?)?;
        let wide = Var::from_tensor(&stored.to_dtype(DType::F64)?.detach())?;
        let view = |x: &Tensor| x.reshape((3, 4, 5))?.permute((2, 0, 1));
        let (x, y) = (view(&stored)?, view(&wide)?);
        for dim in 0..3 {
            assert_like(&argmax(&x, dim)?, &y.argmax(dim)?, 0.0);
            let (top, indices) = topk(&x, 2, dim)?;
            assert_like(&indices.narrow(dim, 0, 1)?, &y.argmax_keepdim(dim)?, 0.0);
            for (ours, theirs) in [
                (max(&x, dim)?, y.max(dim)?),
                (top, y.contiguous()?.gather(&indices, dim)?),
                (softmax(&x, dim)?, candle_nn::ops::softmax(&y, dim)?),
                (log_softmax(&x, dim)?, candle_nn::ops::log_softmax(&y, dim)?),
            ] {
                assert_eq!(ours.dtype(), dtype);
                assert_like(&ours, &theirs, precision(dtype));
                assert_like(
                    &gradient(&ours, &stored)?,
                    &gradient(&theirs, &wide)?,
                    precision(dtype),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn integers_have_an_argmax_and_a_max() -> Result<()> {
    let row = Tensor::new(&[4i64, 9, 9, -1], &Device::Cpu)?;
    assert_eq!(
        (
            argmax(&row, 0)?.to_scalar::<u32>()?,
            max(&row, 0)?.to_scalar::<i64>()?
        ),
        (1, 9)
    );
    Ok(())
}

#[test]
fn an_axis_that_is_missing_or_too_short_or_too_long_is_refused() -> Result<()> {
    let row = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
    assert!(
        softmax(&row, 1)
            .unwrap_err()
            .to_string()
            .contains("softmax: dimension index 1")
    );
    refused(topk(&row, 3, 0), ErrorKind::Value, &["k is 3"]);
    refused(
        argmax(&row.narrow(0, 0, 0)?, 0),
        ErrorKind::Value,
        &["argmax: "],
    );
    refused(
        argmax(&row.broadcast_as((1 << 32, 2))?, 0),
        ErrorKind::Value,
        &["U32 cannot hold"],
    );
    Ok(())
}

#[test]
fn a_comparison_does_not_hide_a_nan() -> Result<()> {
    on_each_device(|device| {
        let actual = Tensor::new(&[1., 2.00001, NAN, 4.], device)?;
        let golden = Tensor::new(&[1f32, 2., 3., 4.], device)?;
        let found = compare(&actual, &golden)?;
        assert!(!found.passed && found.max_abs.is_nan());
        assert_eq!((found.nan_count, found.worst_index), (1, vec![2]));
        assert!(compare(&golden, &golden)?.passed);
        let options = CompareOptions {
            equal_nan: true,
            ..Default::default()
        };
        assert!(compare_with(&actual, &actual, &options)?.passed);
        refused(
            compare(&actual, &golden.unsqueeze(0)?),
            ErrorKind::Value,
            &["(1, 4)"],
        );
        Ok(())
    })
}
