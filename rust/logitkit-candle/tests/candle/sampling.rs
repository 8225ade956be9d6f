use candle_core::{Device, Result, Tensor};
use logitkit_candle::{ErrorKind, Filters, LogitsProcessor, Sampling};

use crate::*;

const DRAWS: usize = 2000;
const STRATEGIES: [Sampling; 6] = [
    Sampling::ArgMax,
    Sampling::All { temperature: 0.8 },
    Sampling::TopK {
        k: 3,
        temperature: 0.8,
    },
    Sampling::TopP {
        p: 0.9,
        temperature: 0.8,
    },
    Sampling::TopKThenTopP {
        k: 3,
        p: 0.5,
        temperature: 0.8,
    },
    Sampling::GumbelSoftmax { temperature: 0.8 },
];

fn logits_of(probs: &[f32]) -> Result<Tensor> {
    Tensor::new(probs, &Device::Cpu)?.log()
}

/// The tokens must follow `weights`: each within four standard deviations, and never one of weight 0.
#[track_caller]
fn assert_draws(weights: [f64; 4], mut draw: impl FnMut() -> Result<u32>) {
    let mut counts = [0.0; 4];
    for _ in 0..DRAWS {
        counts[draw().unwrap() as usize] += 1.0;
    }
    for (count, weight) in counts.iter().zip(weights) {
        let (n, p) = (DRAWS as f64, weight / weights.iter().sum::<f64>());
        assert!(
            (count - n * p).abs() <= 4.0 * (n * p * (1.0 - p)).sqrt(),
            "{counts:?} for {weights:?}"
        );
    }
}

#[test]
fn each_strategy_has_candles_distribution() -> Result<()> {
    let logits = logits_of(&[0.4, 0.3, 0.2, 0.1])?;
    let temperature = 1.0;
    for (sampling, weights) in [
        (Sampling::ArgMax, [1., 0., 0., 0.]),
        (Sampling::All { temperature: 0.5 }, [16., 9., 4., 1.]),
        (
            Sampling::GumbelSoftmax { temperature: 0.5 },
            [16., 9., 4., 1.],
        ),
        (Sampling::TopK { k: 3, temperature }, [4., 3., 2., 0.]),
        (Sampling::TopK { k: 9, temperature }, [4., 3., 2., 1.]),
        (
            Sampling::TopP {
                p: 0.6,
                temperature,
            },
            [4., 3., 0., 0.],
        ),
        (
            Sampling::TopP {
                p: 0.0,
                temperature,
            },
            [4., 3., 2., 1.],
        ),
        (
            Sampling::TopP {
                p: 1.5,
                temperature,
            },
            [4., 3., 2., 1.],
        ),
        // Two tokens hold 0.7 of the whole but 0.78 of the top three, so renormalising would drop one.
        (
            Sampling::TopKThenTopP {
                k: 3,
                p: 0.75,
                temperature,
            },
            [4., 3., 2., 0.],
        ),
        (
            Sampling::TopKThenTopP {
                k: 3,
                p: 0.65,
                temperature,
            },
            [4., 3., 0., 0.],
        ),
        (
            Sampling::TopKThenTopP {
                k: 2,
                p: 0.95,
                temperature,
            },
            [4., 3., 0., 0.],
        ),
        (
            Sampling::TopKThenTopP {
                k: 9,
                p: 0.75,
                temperature,
            },
            [4., 3., 2., 0.],
        ),
    ] {
        let mut processor = LogitsProcessor::from_sampling(7, sampling);
        assert_draws(weights, || processor.sample(&logits));
    }
    Ok(())
}

#[test]
fn a_seed_draws_the_tokens_of_the_librarys_own_sampler() -> Result<()> {
    on_each_device(|device| {
        let logits = scattered(&[2, 500], 0, device)?.narrow(0, 1, 1)?;
        let row = logits.flatten_all()?.to_vec1::<f32>()?;
        let options = logitkit::SampleOptions {
            seed: Some(42),
            temperature: 0.8,
            top_p: 0.9,
            ..Default::default()
        };
        let (mut cpu, mut sampler) = (
            logitkit::Context::new().unwrap(),
            logitkit::Sampler::new(options).unwrap(),
        );
        let mut processor = LogitsProcessor::new(42, Some(0.8), Some(0.9));
        for _ in 0..20 {
            let expected = sampler
                .sample(&mut cpu, logitkit::View::vector(&row))
                .unwrap();
            assert_eq!(i64::from(processor.sample(&logits)?), expected.item());
            assert!(processor.sample(&(&logits * f64::NAN)?).is_err()); // It must use no step.
        }
        Ok(())
    })
}

#[test]
fn no_temperature_or_a_tiny_one_is_greedy_in_every_dtype() -> Result<()> {
    for dtype in FLOATS {
        let logits = logits_of(&[0.2, 0.3, 0.3, 0.2])?.to_dtype(dtype)?;
        for temperature in [None, Some(0.0), Some(1e-8), Some(-1.0)] {
            let mut processor = LogitsProcessor::new(0, temperature, Some(0.9));
            for _ in 0..10 {
                assert_eq!(processor.sample_f(&logits, |_| panic!("greedy"))?, 1);
            }
        }
    }
    Ok(())
}

#[test]
fn nan_never_becomes_a_token() -> Result<()> {
    on_each_device(|device| {
        for sampling in STRATEGIES {
            let mut processor = LogitsProcessor::from_sampling(0, sampling);
            for (row, words) in [
                ([1., NAN, 2., 0.5], "logits[1] is NaN"),
                ([1., 0., INF, 0.], "logits[2] is"),
                ([-INF; 4], "-inf"),
            ] {
                let logits = Tensor::new(&row, device)?;
                refused(
                    processor.sample(&logits),
                    ErrorKind::Value,
                    &["sample: ", words],
                );
                refused(
                    processor.sample_f(&logits, |_| panic!("bad logits")),
                    ErrorKind::Value,
                    &[words],
                );
            }
        }
        Ok(())
    })
}

#[test]
fn a_bad_setting_or_several_rows_are_refused() -> Result<()> {
    let logits = logits_of(&[0.4, 0.3, 0.2, 0.1])?;
    let sample =
        |sampling, logits: &Tensor| LogitsProcessor::from_sampling(0, sampling).sample(logits);
    refused(
        sample(Sampling::All { temperature: -1.0 }, &logits),
        ErrorKind::Value,
        &["temperature is -1"],
    );
    refused(
        sample(
            Sampling::TopP {
                p: f64::NAN,
                temperature: 1.0,
            },
            &logits,
        ),
        ErrorKind::Value,
        &["top_p"],
    );
    refused(
        sample(Sampling::ArgMax, &logits.reshape((2, 2))?),
        ErrorKind::Value,
        &["[2, 2]", "one row"],
    );
    Ok(())
}

#[test]
fn a_function_that_changes_nothing_changes_no_token() -> Result<()> {
    let logits = scattered(&[300], 0, &Device::Cpu)?;
    for sampling in STRATEGIES {
        let mut plain = LogitsProcessor::from_sampling(3, sampling);
        let mut hooked = plain.clone();
        for _ in 0..20 {
            assert_eq!(hooked.sample_f(&logits, |_| {})?, plain.sample(&logits)?);
        }
    }
    Ok(())
}

#[test]
fn the_function_acts_after_the_temperature_and_before_the_limits() -> Result<()> {
    let logits = (logits_of(&[0.4, 0.3, 0.2, 0.1])? * 2.0)?;
    let temperature = 2.0;
    for (sampling, weights) in [
        (Sampling::All { temperature }, [0., 3., 2., 1.]),
        (Sampling::TopK { k: 2, temperature }, [0., 3., 2., 0.]),
        // candle sums what the function left as it is, so the second token's 0.3 is short of 0.4.
        (
            Sampling::TopP {
                p: 0.4,
                temperature,
            },
            [0., 3., 2., 0.],
        ),
        (
            Sampling::TopP {
                p: 0.7,
                temperature,
            },
            [0., 3., 2., 1.],
        ),
        (
            Sampling::TopKThenTopP {
                k: 2,
                p: 0.25,
                temperature,
            },
            [0., 1., 0., 0.],
        ),
    ] {
        let mut processor = LogitsProcessor::from_sampling(1, sampling);
        assert_draws(weights, || {
            processor.sample_f(&logits, |probs| {
                assert!((probs[0] - 0.4).abs() < 1e-6);
                probs[0] = 0.0;
            })
        });
    }
    Ok(())
}

#[test]
fn the_function_may_leave_only_an_unlikely_token_but_no_bad_number() -> Result<()> {
    let logits = Tensor::new(&[0f32, -60.], &Device::Cpu)?;
    let mut processor = LogitsProcessor::new(0, Some(1.0), Some(0.9));
    assert_eq!(processor.sample_f(&logits, |probs| probs[0] = 0.0)?, 1);
    for bad in [NAN, INF, -1.0] {
        refused(
            processor.sample_f(&logits, |probs| probs[1] = bad),
            ErrorKind::Value,
            &["sample_f: probs[1] is"],
        );
    }
    refused(
        processor.sample_f(&logits, |probs| probs.fill(0.0)),
        ErrorKind::Value,
        &["sample: "],
    );
    Ok(())
}

#[test]
fn each_filter_has_its_meaning() -> Result<()> {
    on_each_device(|device| {
        let logits = Tensor::new(&[4f32, 3., 2., 1.], device)?;
        let mut greedy = LogitsProcessor::new(0, None, None);
        let usual = Filters::default();
        for (filters, token) in [
            (
                Filters {
                    allowed: Some(&[0b1100]),
                    ..usual
                },
                2,
            ),
            (
                Filters {
                    logit_bias: &[(0, -INF), (3, 2.5)],
                    ..usual
                },
                3,
            ),
            (
                Filters {
                    prompt_ids: &[0, 99],
                    output_ids: &[1],
                    repetition_penalty: 3.0,
                    ..usual
                },
                2,
            ),
            (
                Filters {
                    prompt_ids: &[1],
                    output_ids: &[0, 0],
                    presence_penalty: 0.75,
                    ..usual
                },
                0,
            ),
            (
                Filters {
                    prompt_ids: &[1],
                    output_ids: &[0],
                    presence_penalty: 1.5,
                    ..usual
                },
                1,
            ),
            (
                Filters {
                    prompt_ids: &[1],
                    output_ids: &[0, 0],
                    frequency_penalty: 0.75,
                    ..usual
                },
                1,
            ),
        ] {
            assert_eq!(greedy.sample_with(&logits, &filters)?, token, "{filters:?}");
        }
        let bad = Filters {
            logit_bias: &[(4, 1.0)],
            ..usual
        };
        refused(
            greedy.sample_with(&logits, &bad),
            ErrorKind::Index,
            &["is 4"],
        );
        let none = Filters {
            allowed: Some(&[]),
            ..usual
        };
        refused(
            greedy.sample_with(&logits, &none),
            ErrorKind::Value,
            &["sample: "],
        );
        Ok(())
    })
}

#[test]
fn filters_come_before_the_limits_and_min_p_after() -> Result<()> {
    let logits = logits_of(&[0.4, 0.3, 0.2, 0.1])?;
    let sampling = Sampling::TopKThenTopP {
        k: 3,
        p: 0.9,
        temperature: 1.0,
    };
    let mut processor = LogitsProcessor::from_sampling(5, sampling);
    let banned = Filters {
        allowed: Some(&[0b1110]),
        ..Default::default()
    };
    assert_draws([0., 3., 2., 1.], || processor.sample_with(&logits, &banned));
    assert_draws([0., 3., 2., 0.], || {
        processor.sample_with(
            &logits,
            &Filters {
                min_p: 0.5,
                ..banned
            },
        )
    });
    Ok(())
}

#[test]
fn a_draft_changes_no_token_of_the_text() -> Result<()> {
    on_each_device(|device| {
        let logits = scattered(&[12, 5], 3, device)?;
        let new = || LogitsProcessor::new(7, Some(0.8), Some(0.9));
        let ban = Filters {
            no_repeat_ngram_size: 3,
            ..Default::default()
        };
        let (mut processor, mut text) = (new(), vec![]);
        for place in 0..12 {
            let filters = Filters {
                output_ids: &text,
                ..ban
            };
            text.push(processor.sample_with(&logits.get(place)?, &filters)?);
        }
        let (mut processor, mut done) = (new(), 0);
        // Each draft is right at first, and then mostly wrong.
        while done < 9 {
            let rows = logits.narrow(0, done, 4)?;
            let filters = Filters {
                output_ids: &text[..done],
                ..ban
            };
            let tokens = processor.verify_draft(&rows, &[text[done], 0, 1], None, &filters)?;
            assert!(tokens.len() >= 2 && text[done..].starts_with(&tokens));
            done += tokens.len();
        }
        Ok(())
    })
}
