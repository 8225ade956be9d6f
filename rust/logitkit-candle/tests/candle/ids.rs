use candle_core::{D, DType, Device, Module, Result, Tensor, Var};
use candle_nn::{VarBuilder, VarMap};
use logitkit_candle::{Embedding, ErrorKind, embedding};
use logitkit_candle::{check_indices, gather, index, index_select, masked_select};

use crate::*;

const WIDER_IDS: [DType; 4] = [DType::U32, DType::I16, DType::I32, DType::I64];

fn counting(rows: usize, columns: usize, device: &Device) -> Result<Tensor> {
    Tensor::arange(0f32, (rows * columns) as f32, device)?.reshape((rows, columns))
}

#[test]
fn ids_may_have_every_integer_type() -> Result<()> {
    on_each_device(|device| {
        let table = counting(4, 2, device)?;
        for dtype in WIDER_IDS.into_iter().chain([DType::U8]) {
            let ids = cast(&[1, 2, 3], dtype, device)?;
            check_indices(&ids, 4, None)?;
            let rows = Embedding::new(table.clone(), 2).forward(&ids.unsqueeze(0)?)?;
            assert_eq!(rows.to_vec3::<f32>()?, [[[2., 3.], [4., 5.], [6., 7.]]]);
            assert_eq!(
                values(&gather(&table, &ids.unsqueeze(1)?, 0)?),
                [2., 4., 6.]
            );
            if dtype != DType::U8 {
                assert_eq!(values(&index_select(&table, &ids, 0)?), values(&rows));
                assert_eq!(values(&index(&table, &ids)?), values(&rows));
            }
        }
        Ok(())
    })
}

#[test]
fn an_id_without_a_row_is_named() -> Result<()> {
    on_each_device(|device| {
        let table = Var::from_tensor(&counting(4, 2, device)?)?;
        for table in [table.as_detached_tensor(), table.into_inner()] {
            let table = Embedding::new(table, 2);
            let result = table.forward(&Tensor::new(&[1u32, 5], device)?);
            let error = refused(
                result,
                ErrorKind::Index,
                &["embedding: input[1] is 5", "4 rows"],
            );
            assert_eq!((error.position(), error.bound()), (&[1][..], Some(4)));
            let floats = Tensor::new(&[1f32], device)?;
            refused(
                table.forward(&floats),
                ErrorKind::Type,
                &["input is float32"],
            );
        }
        Ok(())
    })
}

#[test]
fn gather_never_reads_the_next_row() -> Result<()> {
    on_each_device(|device| {
        for (ids, place) in [
            ([[3u32], [0]], "index[0, 0] is 3"),
            ([[0], [3]], "index[1, 0] is 3"),
        ] {
            let result = gather(
                &counting(2, 3, device)?,
                &Tensor::new(&ids, device)?,
                D::Minus1,
            );
            refused(result, ErrorKind::Index, &[place]);
        }
        Ok(())
    })
}

#[test]
fn minus_one_is_refused_signed_or_cast() -> Result<()> {
    on_each_device(|device| {
        let table = counting(4, 2, device)?;
        for (dtype, words) in [(DType::I64, "is -1"), (DType::U32, "-1 cast to unsigned")] {
            let ids = cast(&[0, -1], dtype, device)?;
            refused(
                Embedding::new(table.clone(), 2).forward(&ids),
                ErrorKind::Index,
                &[words],
            );
            refused(index_select(&table, &ids, 0), ErrorKind::Index, &[words]);
            refused(
                gather(&table, &ids.unsqueeze(0)?, 0),
                ErrorKind::Index,
                &[words],
            );
            refused(check_indices(&ids, 4, None), ErrorKind::Index, &[words]);
        }
        check_indices(&cast(&[0, -1], DType::I32, device)?, 4, Some(-1))
    })
}

#[test]
fn a_negative_key_counts_from_the_end() -> Result<()> {
    on_each_device(|device| {
        let table = counting(4, 2, device)?;
        assert_eq!(
            index(&table, &Tensor::new(-1i64, device)?)?.to_vec1::<f32>()?,
            [6., 7.]
        );
        assert_eq!(
            index(&table, &Tensor::new(&[-1i64], device)?)?.to_vec2::<f32>()?,
            [[6., 7.]]
        );
        refused(
            index(&table, &Tensor::new(&[-5i64], device)?),
            ErrorKind::Index,
            &["key[0] is -5"],
        );
        refused(
            index(&table, &cast(&[-1], DType::U32, device)?),
            ErrorKind::Index,
            &["-1 cast to unsigned"],
        );
        Ok(())
    })
}

#[test]
fn a_u8_mask_is_never_read_as_positions() -> Result<()> {
    on_each_device(|device| {
        let row = Tensor::new(&[10f32, 20., 30.], device)?;
        let mask = row.ne(20f32)?;
        assert_eq!(values(&masked_select(&row, &mask)?), [10., 30.]);
        refused(index(&row, &mask), ErrorKind::Type, &["masked_select"]);
        refused(
            index_select(&row, &mask, 0),
            ErrorKind::Type,
            &["masked_select"],
        );
        Ok(())
    })
}

#[test]
fn masked_select_follows_the_logical_order_and_broadcasts() -> Result<()> {
    on_each_device(|device| {
        let transposed = counting(2, 3, device)?.t()?;
        let select = |mask: &[u8]| masked_select(&transposed, &Tensor::new(mask, device)?);
        assert_eq!(values(&select(&[1])?), [0., 3., 1., 4., 2., 5.]);
        assert_eq!(values(&select(&[0, 7])?), [3., 4., 5.]);
        assert_eq!(select(&[0])?.dims(), [0]);
        Ok(())
    })
}

#[test]
fn a_table_may_hold_integers_or_8_bit_floats() -> Result<()> {
    let ids = Tensor::new(&[3u32, 0], &Device::Cpu)?;
    for dtype in WIDER_IDS.into_iter().chain([DType::U8, DType::F8E4M3]) {
        let rows = index_select(&counting(4, 2, &Device::Cpu)?.to_dtype(dtype)?, &ids, 0)?;
        assert_eq!(rows.dtype(), dtype);
        assert_eq!(values(&rows.to_dtype(DType::F32)?), [6., 7., 0., 1.]);
    }
    Ok(())
}

#[test]
fn results_and_gradients_equal_candles() -> Result<()> {
    let ids = Tensor::new(&[2u32, 0, 2, 3], &Device::Cpu)?;
    let (grid, mask) = (
        ids.reshape((2, 2))?,
        Tensor::new(&[[0u8], [1], [0], [1]], &Device::Cpu)?,
    );
    for dtype in FLOATS {
        let stored = variable(&[6, 5], 1, dtype)?;
        let table = stored.narrow(1, 1, 4)?.t()?;
        let dense = table.contiguous()?;
        let their_rows = candle_nn::Embedding::new(dense.clone(), 6).forward(&grid)?;
        let kept = dense.index_select(&Tensor::new(&[1u32, 3], &Device::Cpu)?, 0)?;
        for (ours, theirs) in [
            (
                Embedding::new(table.clone(), 6).forward(&grid)?,
                their_rows.clone(),
            ),
            (index(&table, &grid)?, their_rows),
            (
                index_select(&table, &ids, D::Minus1)?,
                dense.index_select(&ids, 1)?,
            ),
            (
                gather(&table, &ids.unsqueeze(1)?, 1)?,
                dense.gather(&ids.unsqueeze(1)?, 1)?,
            ),
            (masked_select(&table, &mask)?, kept.flatten_all()?),
        ] {
            assert_eq!(ours.dtype(), dtype);
            assert_like(&ours, &theirs, 0.0);
            assert_like(
                &gradient(&ours, &stored)?,
                &gradient(&theirs, &stored)?,
                0.0,
            );
        }
    }
    Ok(())
}

#[test]
fn a_bf16_tables_gradient_counts_past_256() -> Result<()> {
    let table = Var::zeros((2, 1), DType::BF16, &Device::Cpu)?;
    let ids = Tensor::ones(1000, DType::U32, &Device::Cpu)?;
    let rows = Embedding::new(table.as_tensor().clone(), 1).forward(&ids)?;
    assert_eq!(values(rows.backward()?.get(&table).unwrap()), [0., 1000.]);
    Ok(())
}

#[test]
fn a_var_builder_finds_the_table_under_candles_name() -> Result<()> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu).pp("wte");
    let (ours, theirs) = (
        embedding(5, 3, vb.clone())?,
        candle_nn::embedding(5, 3, vb)?,
    );
    assert_eq!(variables.all_vars().len(), 1);
    assert_eq!(
        (ours.embeddings().id(), ours.hidden_size()),
        (theirs.embeddings().id(), 3)
    );

    let wrong = Embedding::new(ours.embeddings().clone(), 5);
    let result = wrong.forward(&Tensor::new(&[0u32], &Device::Cpu)?);
    refused(
        result,
        ErrorKind::Value,
        &["weight has shape [5, 3]", "(rows, 5)"],
    );
    Ok(())
}
