//! Trains a small language model to continue arithmetic sequences, with padded batches.
//!
//! `cargo run --release --example train`

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};
use logitkit_candle::{embedding, linear_cross_entropy};

const VOCABULARY: usize = 32;
const HIDDEN: usize = 16;
const LENGTH: usize = 8;
const STEPS: usize = 30;

/// Sequences that count up by 3 from each token. The shorter ones have -100 for their last labels.
fn batch(device: &Device) -> Result<(Tensor, Tensor)> {
    let (mut inputs, mut labels) = (Vec::new(), Vec::new());
    for first in 0..VOCABULARY {
        let token = |place: usize| (first + 3 * place) % VOCABULARY;
        for place in 0..LENGTH {
            let is_padding = place > first % LENGTH;
            inputs.push(if is_padding { 0 } else { token(place) as u32 });
            labels.push(if is_padding {
                -100
            } else {
                token(place + 1) as i64
            });
        }
    }
    let shape = (VOCABULARY, LENGTH);
    Ok((
        Tensor::from_vec(inputs, shape, device)?,
        Tensor::from_vec(labels, shape, device)?,
    ))
}

/// Returns the loss before each step.
fn train(device: &Device) -> Result<Vec<f32>> {
    let variables = VarMap::new();
    let vb = VarBuilder::from_varmap(&variables, DType::F32, device);
    let table = embedding(VOCABULARY, HIDDEN, vb.pp("embed"))?;
    let head = candle_nn::linear_no_bias(HIDDEN, VOCABULARY, vb.pp("head"))?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), 0.05)?;
    let (inputs, labels) = batch(device)?;
    let step = |_| {
        let hidden = table.forward(&inputs)?.tanh()?;
        let loss = linear_cross_entropy(&hidden, head.weight(), &labels)?;
        optimizer.backward_step(&loss)?;
        loss.to_scalar()
    };
    (0..STEPS).map(step).collect()
}

fn main() -> Result<()> {
    for (step, loss) in train(&Device::Cpu)?.iter().enumerate() {
        println!("step {step:2}  loss {loss:.4}");
    }
    Ok(())
}

#[test]
fn the_loss_falls_from_that_of_a_guess_to_nearly_zero() -> Result<()> {
    let losses = train(&Device::Cpu)?;
    assert!(losses[0] > 2.5 && losses[STEPS - 1] < 0.1, "{losses:?}");
    Ok(())
}
