//! The two `LogitsProcessor`s. Their generators differ, so the check compares their distributions.

use candle_core::{Device, Result, Tensor, bail};
use candle_transformers::generation as theirs;
use logitkit_candle as ours;

use crate::{Job, logits};

const VOCABULARY: usize = 128256;
/// The check's vocabulary is small enough to count each token, and flat enough for both limits to bind.
const CHECKED_TOKENS: usize = 64;
const CHECKED_DRAWS: usize = 50_000;

/// The same line of a user's program, compiled against either crate.
macro_rules! processor {
    ($module:ident, $temperature:expr, $k:expr, $p:expr) => {{
        use $module::{LogitsProcessor, Sampling};
        match ($temperature, $k, $p) {
            (Some(temperature), Some(k), None) => {
                LogitsProcessor::from_sampling(1, Sampling::TopK { k, temperature })
            }
            (Some(temperature), Some(k), Some(p)) => {
                LogitsProcessor::from_sampling(1, Sampling::TopKThenTopP { k, p, temperature })
            }
            (temperature, _, p) => LogitsProcessor::new(1, temperature, p),
        }
    }};
}

pub fn row(temperature: Option<f64>, k: Option<usize>, p: Option<f64>) -> Result<Vec<Job>> {
    let (mut ours, mut theirs) = (
        processor!(ours, temperature, k, p),
        processor!(theirs, temperature, k, p),
    );
    let few = Tensor::from_iter((0..CHECKED_TOKENS).map(|i| i as f32 / 32.), &Device::Cpu)?;
    check_same(
        counts(|| ours.sample(&few))?,
        counts(|| theirs.sample(&few))?,
    )?;
    let halve_odd = |probs: &mut [f32]| probs.iter_mut().skip(1).step_by(2).for_each(|p| *p /= 2.);
    check_same(
        counts(|| ours.sample_f(&few, halve_odd))?,
        counts(|| theirs.sample_f(&few, halve_odd))?,
    )?;

    let row = logits(VOCABULARY)?;
    let copy = row.clone();
    Ok(vec![
        Box::new(move || Tensor::new(ours.sample(&row)?, &Device::Cpu)),
        Box::new(move || Tensor::new(theirs.sample(&copy)?, &Device::Cpu)),
    ])
}

fn counts(mut draw: impl FnMut() -> Result<u32>) -> Result<[f64; CHECKED_TOKENS]> {
    let mut counts = [0.0; CHECKED_TOKENS];
    for _ in 0..CHECKED_DRAWS {
        counts[draw()? as usize] += 1.0;
    }
    Ok(counts)
}

/// The difference of two counts a and b of one distribution has a variance of about a + b.
fn check_same(ours: [f64; CHECKED_TOKENS], theirs: [f64; CHECKED_TOKENS]) -> Result<()> {
    let differs = |(a, b): (&f64, &f64)| (a - b).abs() > 5.0 * (a + b).sqrt();
    if ours.iter().zip(&theirs).any(differs) {
        bail!("the distributions differ: logitkit drew {ours:?}, and candle {theirs:?}");
    }
    Ok(())
}
