use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_nn::ops::log_softmax;
use logitkit_candle::{DivergenceOptions, ModelHead, Reduction, TokenLogprobsOptions};
use logitkit_candle::{
    divergence, linear_divergence, linear_token_logprobs, token_logprobs_within,
};

use crate::*;

/// The hidden states of 3 tokens, a weight for 7 classes, and their logits.
fn head(width: usize, device: &Device) -> Result<(Var, Var, Tensor)> {
    let hidden = Var::from_tensor(&(scattered(&[3, width], 1, device)? / 3.0)?)?;
    let weight = Var::from_tensor(&scattered(&[7, width], 2, device)?)?;
    let logits = hidden.matmul(&weight.t()?)?;
    Ok((hidden, weight, logits))
}

#[test]
fn the_divergence_of_logits_and_of_heads_is_candles_own_kl() -> Result<()> {
    on_each_device(|device| {
        let (hidden, weight, student) = head(2, device)?;
        let (teacher_hidden, teacher_weight, teacher) = head(4, device)?;
        let mask = cast(&[1, 0, 1], DType::U8, device)?;
        let (q, p) = (
            log_softmax(&(&student / 2.0)?, 1)?,
            log_softmax(&(teacher.detach() / 2.0)?, 1)?,
        );
        let each = ((q.exp()? * (&q - &p)?)?.sum(1)? * mask.to_dtype(DType::F32)?)?;
        for (reduction, expected) in [(Reduction::Sum, each.sum_all()?), (Reduction::None, each)] {
            let mask = Some(mask.clone());
            let options = DivergenceOptions {
                beta: 1.0,
                temperature: 2.0,
                mask,
                reduction,
                ..Default::default()
            };
            let heads = (
                ModelHead::new(&hidden, &weight),
                ModelHead::new(&teacher_hidden, &teacher_weight),
            );
            for loss in [
                divergence(&student, &teacher, &options)?,
                linear_divergence(&heads.0, &heads.1, &options)?,
            ] {
                assert_like(&loss, &expected, 2e-5);
                for input in [&hidden, &weight] {
                    assert_like(&gradient(&loss, input)?, &gradient(&expected, input)?, 2e-5);
                }
                assert!(loss.backward()?.get(&teacher_weight).is_none());
            }
        }
        Ok(())
    })
}

#[test]
fn lists_of_ids_take_a_support_and_give_statistics() -> Result<()> {
    on_each_device(|device| {
        let (hidden, weight, logits) = head(2, device)?;
        let top = logits.detach().argmax_keepdim(1)?;
        let ids = Tensor::new(&[[3u32, 0], [1, 1], [2, 0]], device)?;
        let support = Tensor::new(&[[0u32, 1, 2, 3]; 3], device)?;
        let options = TokenLogprobsOptions {
            stats: true,
            ..Default::default()
        };
        let expected = [
            log_softmax(&logits.narrow(1, 0, 4)?.contiguous()?, 1)?.gather(&ids, 1)?,
            logits.mean(1)?,
            (log_softmax(&logits, 1)? * 2.0)?
                .exp()?
                .sum(D::Minus1)?
                .log()?,
        ];
        for found in [
            token_logprobs_within(&logits, &ids, &support, &options)?,
            linear_token_logprobs(
                &hidden,
                &weight,
                &ids,
                Some(&support),
                &options,
                &Default::default(),
            )?,
        ] {
            assert_like(&found.is_top1.unwrap(), &ids.broadcast_eq(&top)?, 0.0);
            let results = [
                found.logprobs,
                found.mean_logit.unwrap(),
                found.log_sum_sq_probs.unwrap(),
            ];
            for (result, expected) in results.iter().zip(&expected) {
                assert_like(result, expected, 1e-5);
                assert_like(
                    &gradient(result, &weight)?,
                    &gradient(expected, &weight)?,
                    2e-5,
                );
            }
        }
        Ok(())
    })
}
