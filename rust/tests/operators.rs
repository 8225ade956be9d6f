//! Every method and option once, against values worked out apart from the library. The C++ tests
//! cover what the operators mean; these cover the way there and back.

use logitkit::*;

const NAN: f32 = f32::NAN;
const A: [f32; 6] = [1.0, 2.0, 3.0, 1.0, 0.0, -1.0];
/// The softmax of A's first row. That of the second is its reverse.
const P: [f32; 3] = [0.090_030_57, 0.244_728_47, 0.665_240_96];

fn cpu() -> Context {
    Context::new().unwrap()
}

fn a() -> View<'static, f32> {
    View::new(&A, &[2, 3]).unwrap()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32]) {
    let close = actual
        .iter()
        .zip(expected)
        .all(|(a, e)| (a - e).abs() < 2e-6);
    assert!(
        close && actual.len() == expected.len(),
        "{actual:?} is not {expected:?}"
    );
}

#[test]
fn the_crate_has_the_version_of_the_library() -> Result<()> {
    assert_eq!(info()?.version, env!("CARGO_PKG_VERSION"));
    let mut cpu = cpu();
    assert_eq!(cpu.num_threads(), info()?.num_threads);
    cpu.set_num_threads(3)?;
    assert_eq!(
        std::thread::spawn(move || cpu.num_threads())
            .join()
            .unwrap(),
        3
    );
    Ok(())
}

#[test]
fn a_view_cannot_leave_its_slice() {
    let error = View::new(&A, &[2, 4]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "view: shape [2, 4] does not fit a slice of 6 elements."
    );
    assert!(View::new(&A, &[usize::MAX / 2 + 4, 2]).is_err());
    assert!(View::new(&[0u8], &[1; 9]).is_err());
    assert!(View::strided(&A, &[2, 3], &[4, 1]).is_err());
    assert!(View::strided(&A, &[3], &[usize::MAX / 2 + 1]).is_err());
    assert!(View::strided(&A, &[2, 3], &[1]).is_err());
    assert!(View::strided(&A, &[0, 3], &[99, 99]).is_ok());
    let (labels, one) = (View::vector(&[0, 0]), View::scalar(&1.0));
    let short = cpu().cross_entropy_with_grad(a(), labels, one, &mut [0.0; 5], &Default::default());
    assert_eq!(short.unwrap_err().kind(), ErrorKind::Value);
}

#[test]
fn a_result_too_large_for_memory_is_an_error() -> Result<()> {
    let endless = View::strided(&A, &[1 << 28, 1 << 28], &[0, 0])?;
    assert_eq!(
        cpu().softmax(endless, -1).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
    Ok(())
}

#[test]
fn an_error_has_its_facts_and_the_next_call_works() -> Result<()> {
    let (mut cpu, options) = (cpu(), CrossEntropyOptions::default());
    let error = cpu
        .cross_entropy(a(), View::vector(&[2, -100i32 as u32]), &options)
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.op(), error.argument()),
        (ErrorKind::Index, "cross_entropy", "target")
    );
    assert_eq!((error.position(), error.bound()), (&[1][..], Some(3)));
    assert_eq!(error.value(), Some(&ErrorValue::Integer(4_294_967_196)));
    assert!(error.to_string().contains("-100 cast to unsigned"));
    assert_close(
        cpu.cross_entropy(a(), View::vector(&[2u32, 0]), &options)?
            .data(),
        &[-P[2].ln()],
    );
    for dim in [2, -3, i32::MIN] {
        assert_eq!(cpu.argmax(a(), Some(dim)).unwrap_err().argument(), "dim");
    }
    assert_eq!(cpu.topk(a(), usize::MAX, -1).unwrap_err().argument(), "k");
    Ok(())
}

#[test]
fn every_loss_option_arrives() -> Result<()> {
    let loss = |labels: &[i32], options| cpu().cross_entropy(a(), View::vector(labels), &options);
    let plain = CrossEntropyOptions::default();
    let weight = Some(&[1.0, 2.0, 3.0][..]);
    let capped = (0..3)
        .map(|i| (2.0 * (A[i] / 4.0).tanh()).exp())
        .collect::<Vec<_>>();
    let cases = [
        (
            &[2, -100][..],
            CrossEntropyOptions {
                weight,
                label_smoothing: 0.1,
                ..plain
            },
            vec![0.438464],
        ),
        (
            &[2, 0],
            CrossEntropyOptions {
                ignore_index: 0,
                z_loss: 1e-4,
                ..plain
            },
            vec![0.408767],
        ),
        (
            &[2, 0],
            CrossEntropyOptions {
                normalizer: Some(4.0),
                ..plain
            },
            vec![0.203803],
        ),
        (
            &[2, 0],
            CrossEntropyOptions {
                reduction: Reduction::Sum,
                ..plain
            },
            vec![0.815212],
        ),
        (
            &[0, 0, 1],
            CrossEntropyOptions {
                dim: Some(0),
                reduction: Reduction::None,
                ..plain
            },
            vec![2f32.ln(), 0.126928, 4.018_15],
        ),
        (
            &[2, -100],
            CrossEntropyOptions {
                logit_scale: 0.5,
                softcap: Some(2.0),
                ..plain
            },
            vec![(capped.iter().sum::<f32>() / capped[2]).ln()],
        ),
    ];
    for (labels, options, expected) in cases {
        assert_close(loss(labels, options)?.data(), &expected);
    }
    Ok(())
}

#[test]
fn half_types_are_raw_bits_and_strides_are_honoured() -> Result<()> {
    let (mut cpu, options, class) = (cpu(), CrossEntropyOptions::default(), View::scalar(&2i64));
    let f16 = View::vector(F16::from_bits(&[0x3C00, 0x4000, 0x4200]));
    let bf16 = View::vector(Bf16::from_bits(&[0x3F80, 0x4000, 0x4040]));
    assert_close(
        cpu.cross_entropy(f16, class, &options)?.data(),
        &[-P[2].ln()],
    );
    assert_close(
        cpu.cross_entropy(bf16, class, &options)?.data(),
        &[-P[2].ln()],
    );
    assert_eq!(cpu.max(bf16, 0)?.0.item(), Bf16(0x4040));
    let transposed = View::strided(&A, &[3, 2], &[1, 3])?;
    assert_eq!(cpu.argmin(transposed, Some(0))?.data(), [0, 2]);
    Ok(())
}

#[test]
fn the_gradient_goes_to_a_slice_or_over_the_logits() -> Result<()> {
    let (mut cpu, options) = (cpu(), CrossEntropyOptions::default());
    let (labels, twice) = (View::vector(&[2i64, -100]), View::scalar(&2.0));
    let mut grad = [NAN; 6];
    cpu.cross_entropy_with_grad(a(), labels, twice, &mut grad, &options)?;
    assert_close(
        &grad,
        &[2.0 * P[0], 2.0 * P[1], 2.0 * P[2] - 2.0, 0.0, 0.0, 0.0],
    );
    let mut logits = A;
    assert!(cpu
        .cross_entropy_in_place(&mut logits, &[2, 3], View::vector(&[0, 3]), twice, &options)
        .is_err());
    assert_eq!(logits, A);
    cpu.cross_entropy_in_place(&mut logits, &[2, 3], labels, twice, &options)?;
    assert_eq!(logits, grad);
    Ok(())
}

#[test]
fn token_logprobs_come_with_entropy_and_gradients() -> Result<()> {
    let (logits, id) = (
        View::vector(&[1.0, 0.0, f32::NEG_INFINITY]),
        View::scalar(&0u32),
    );
    let options = TokenLogprobsOptions {
        entropy: true,
        temperature: 2.0,
        logit_scale: 2.0,
        ..Default::default()
    };
    let found = cpu().token_logprobs(logits, id, &options)?;
    assert_close(
        &[found.logprobs.item(), found.entropy.unwrap().item()],
        &[-0.313262, 0.582203],
    );
    let upstream = (View::scalar(&0.0), Some(View::scalar(&1.0)));
    let grad = cpu().token_logprobs_backward(logits, id, upstream, &options)?;
    assert_close(grad.data(), &[-0.196612, 0.196612, 0.0]);
    Ok(())
}

#[test]
fn lists_of_ids_take_a_support_and_give_statistics() -> Result<()> {
    let (mut cpu, logits) = (cpu(), View::vector(&A[..3]));
    let (ids, support) = (View::vector(&[2, 1]), Some(View::vector(&[1, 2, -100])));
    let options = TokenLogprobsOptions {
        stats: true,
        ..Default::default()
    };
    let found = cpu.token_logprobs_with(logits, ids, support, &options)?;
    assert_close(found.logprobs.data(), &[-0.313262, -1.313262]);
    assert_eq!(found.is_top1.unwrap().data(), [true, false]);
    assert_close(found.mean_logit.unwrap().data(), &[2.0]);
    let squares: f32 = P.iter().map(|p| p * p).sum();
    assert_close(found.log_sum_sq_probs.unwrap().data(), &[squares.ln()]);
    let upstream = TokenLogprobsUpstream {
        logprobs: Some(View::vector(&[1.0, 0.0])),
        mean_logit: Some(View::scalar(&3.0)),
        ..Default::default()
    };
    let expected = [1.0, 0.731059, 1.268941];
    let grad = cpu.token_logprobs_backward_with(logits, ids, support, &upstream, &options)?;
    assert_close(grad.data(), &expected);
    if !has_builtin_matmul() {
        return Ok(());
    }
    let (hidden, head) = (
        View::vector(&[1.0]),
        Linear::new(View::new(&A[..3], &[3, 1])?),
    );
    let fused = cpu.linear_token_logprobs_with(hidden, &head, ids, support, &options)?;
    assert_close(fused.logprobs.data(), found.logprobs.data());
    let mut weight = [NAN; 3];
    let grads = LinearGrads {
        weight: Some(&mut weight),
        ..Default::default()
    };
    cpu.linear_token_logprobs_backward_with(
        hidden,
        &head,
        (ids, support),
        &upstream,
        grads,
        &options,
    )?;
    assert_close(&weight, &expected);
    Ok(())
}

#[test]
fn the_divergence_of_logits_and_of_heads() -> Result<()> {
    let (mut cpu, teacher) = (cpu(), View::new(&[3.0f64, 2.0, 1.0, 9.0], &[1, 4])?);
    let student = View::new(&A[..3], &[1, 3])?;
    let options = DivergenceOptions {
        mask: Some(View::vector(&[true])),
        normalizer: Some(2.0),
        vocab_size: Some(3),
        ..Default::default()
    };
    let mixed = DivergenceOptions {
        beta: 0.5,
        ..options
    };
    assert_close(
        cpu.divergence(student, teacher, &mixed)?.data(),
        &[0.247588 / 2.0],
    );
    let (upstream, expected) = (View::scalar(&2.0f32), [P[0] - P[2], 0.0, P[2] - P[0]]);
    let (loss, grad) = cpu.divergence_with_grad(student, teacher, upstream, &options)?;
    assert_close(loss.data(), &[1.150421 / 2.0]);
    assert_close(grad.data(), &expected);
    if !has_builtin_matmul() {
        return Ok(());
    }
    let one = View::new(&[1.0f32], &[1, 1])?;
    let student = ModelHead::new(one, Linear::new(View::new(&A[..3], &[3, 1])?));
    let mut teacher = ModelHead::new(one, Linear::new(View::new(&[0.0; 3], &[3, 1])?));
    teacher.linear.bias = Some(&[6.0, 4.0, 2.0]);
    teacher.logit_scale = 0.5;
    assert_close(
        cpu.linear_divergence(&student, &teacher, &options)?.data(),
        loss.data(),
    );
    let mut weight = [NAN; 3];
    let grads = LinearGrads {
        weight: Some(&mut weight),
        ..Default::default()
    };
    cpu.linear_divergence_with_grad(&student, &teacher, upstream, grads, &options)?;
    assert_close(&weight, &expected);
    Ok(())
}

#[test]
fn a_draft_ends_at_a_banned_n_gram() -> Result<()> {
    let logits = View::new(&[0.0f32, 1.0, 0.0, 1.0, 0.0, 1.0], &[3, 2])?;
    let options = SampleOptions {
        temperature: 0.0,
        prompt_ids: Some([1u32][..].into()),
        no_repeat_ngram_size: 2,
        ..Default::default()
    };
    for probs in [None, Some(View::new(&[0.5; 4], &[2, 2])?)] {
        let (tokens, counts) =
            cpu().verify_draft(logits, View::vector(&[1, 1]), probs, &options)?;
        assert_eq!((tokens.data(), counts.item()), (&[1, 0, -1][..], 2));
    }
    Ok(())
}

#[test]
fn the_fused_head_agrees_with_its_logits() -> Result<()> {
    // The logits of the first token are A's first row.
    let (mut cpu, options) = (cpu(), CrossEntropyOptions::default());
    let (hidden, labels) = (
        View::new(&[2.0f32, 7.0], &[2, 1])?,
        View::vector(&[2, -100]),
    );
    let mut head = Linear::new(View::new(&[0.0, 0.5, 1.0], &[3, 1])?);
    head.bias = Some(&[1.0; 3]);
    let found = cpu.linear_cross_entropy(hidden, &head, labels, &options);
    if !has_builtin_matmul() {
        assert_eq!(found.unwrap_err().kind(), ErrorKind::Device);
        return Ok(());
    }
    let found = found?;
    assert_close(
        &[found.loss.item(), found.entropy as f32],
        &[-P[2].ln(), 0.832396],
    );
    assert_eq!((found.counted, found.correct), (1, 1));
    let scores = cpu.linear_token_logprobs(hidden, &head, labels, &Default::default())?;
    assert_close(scores.logprobs.data(), &[P[2].ln(), 0.0]);

    let (mut input, mut weight, mut bias) = ([NAN; 2], [NAN; 3], [NAN; 3]);
    let grads = LinearGrads {
        weight: Some(&mut weight),
        bias: Some(&mut bias),
        ..Default::default()
    };
    cpu.linear_cross_entropy_with_grad(hidden, &head, labels, View::scalar(&1.0), grads, &options)?;
    assert_close(&bias, &[P[0], P[1], P[2] - 1.0]);
    assert_close(&weight, &bias.map(|value| 2.0 * value));
    let grads = LinearGrads {
        input: Some(&mut input),
        ..Default::default()
    };
    cpu.linear_token_logprobs_backward(
        hidden,
        &head,
        labels,
        (View::scalar(&-1.0), None),
        grads,
        &Default::default(),
    )?;
    assert_close(&input, &[0.5 * bias[1] + bias[2], 0.0]);
    Ok(())
}

#[test]
fn ids_and_masks_select() -> Result<()> {
    let mut cpu = cpu();
    let rows = cpu.embedding(View::new(&[1u32, 0], &[1, 2])?, a())?;
    assert_eq!(
        (rows.shape(), rows.data()),
        (vec![1, 2, 3], &[1.0, 0.0, -1.0, 1.0, 2.0, 3.0][..])
    );
    assert_eq!(
        cpu.embedding(View::vector(&[2]), a()).unwrap_err().bound(),
        Some(2)
    );
    assert_eq!(
        cpu.index_select(a(), -1, View::vector(&[2i32]))?.data(),
        [3.0, -1.0]
    );
    assert_eq!(
        cpu.gather(a(), 1, View::new(&[2i64, 1], &[2, 1])?)?.data(),
        [3.0, 0.0]
    );
    assert_eq!(cpu.index(a(), View::scalar(&-1))?.data(), &A[3..]);
    assert_eq!(
        cpu.index(a(), View::vector(&[true, false]))?.shape(),
        [1, 3]
    );
    assert_eq!(
        cpu.masked_select(a(), View::vector(&[0u8, 1, 0]))?.data(),
        [2.0, 0.0]
    );
    assert!(cpu
        .check_indices(View::vector(&[1, -1]), 2, Some(-1))
        .is_ok());
    assert!(cpu.check_indices(View::vector(&[1, -1]), 2, None).is_err());
    Ok(())
}

#[test]
fn selections_have_gradients() -> Result<()> {
    let (mut cpu, ids, upstream) = (cpu(), View::vector(&[2, 2]), View::vector(&[1.0f32, 2.0]));
    assert_eq!(
        cpu.index_select_backward(&[3], 0, ids, upstream)?.data(),
        [0.0, 0.0, 3.0]
    );
    assert_eq!(
        cpu.gather_backward(&[3], 0, ids, upstream)?.data(),
        [0.0, 0.0, 3.0]
    );
    assert_eq!(
        cpu.index_backward(&[3], ids, upstream)?.data(),
        [0.0, 0.0, 3.0]
    );
    let mask = View::vector(&[true, false, true]);
    assert_eq!(
        cpu.masked_select_backward(&[3], mask, upstream)?.data(),
        [1.0, 0.0, 2.0]
    );
    assert_eq!(
        cpu.topk_backward(&[3], View::vector(&[2, 0]), upstream, 0)?
            .data(),
        [2.0, 0.0, 1.0]
    );
    let table = cpu.embedding_backward(View::vector(&[1, 0]), a(), 2, Some(0))?;
    assert_eq!(table.data(), [0.0, 0.0, 0.0, 1.0, 2.0, 3.0]);
    Ok(())
}

#[test]
fn rows_reduce_and_normalise() -> Result<()> {
    let (mut cpu, row) = (cpu(), View::vector(&A[..3]));
    assert_eq!(cpu.argmax(a(), Some(-1))?.data(), [2, 0]);
    assert_eq!(cpu.argmin(a(), None)?.item(), 5);
    assert_eq!(
        cpu.count_nan(View::vector(&[NAN, 0.0, NAN]), None)?.item(),
        2
    );
    assert_eq!(cpu.min(a(), 1)?.0.data(), [1.0, -1.0]);
    let (values, indices) = cpu.topk(a(), 2, -1)?;
    assert_eq!(
        (values.data(), indices.data()),
        (&[3.0, 2.0, 1.0, 0.0][..], &[2, 1, 0, 1][..])
    );
    assert_close(cpu.softmax(row, 0)?.data(), &P);
    assert_close(cpu.log_softmax(row, 0)?.data(), &P.map(f32::ln));
    assert_close(cpu.logsumexp(a(), 1)?.data(), &[3.407606, 1.407606]);
    let first = View::vector(&[1.0, 0.0, 0.0]);
    let of_log = [1.0 - P[0], -P[1], -P[2]];
    assert_close(cpu.log_softmax_backward(row, first, 0)?.data(), &of_log);
    assert_close(
        cpu.softmax_backward(row, first, 0)?.data(),
        &of_log.map(|it| it * P[0]),
    );
    assert_close(
        cpu.logsumexp_backward(row, View::scalar(&1.0), 0)?.data(),
        &P,
    );
    Ok(())
}

#[test]
fn every_filter_arrives_in_both_forms() -> Result<()> {
    let (mut cpu, row) = (cpu(), View::new(&A[..3], &[1, 3])?);
    let plain = SampleOptions {
        seed: Some(1),
        step: Some(0),
        ..Default::default()
    };
    let greedy = SampleOptions {
        temperature: 0.0,
        ..plain
    };
    let (prompt_ids, output_ids) = (Some([2u32][..].into()), Some([2i32, 2][..].into()));
    let cases = [
        (greedy, 2),
        (SampleOptions { top_k: 1, ..plain }, 2),
        (
            SampleOptions {
                top_p: 0.5,
                ..plain
            },
            2,
        ),
        (
            SampleOptions {
                min_p: 0.5,
                ..plain
            },
            2,
        ),
        (
            SampleOptions {
                allowed: Some(&[0b001]),
                ..plain
            },
            0,
        ),
        (
            SampleOptions {
                logit_bias: &[(1, 0.5), (0, 5.0)],
                ..greedy
            },
            0,
        ),
        (
            SampleOptions {
                prompt_ids,
                repetition_penalty: 2.0,
                ..greedy
            },
            1,
        ),
        (
            SampleOptions {
                output_ids,
                presence_penalty: 0.6,
                ..greedy
            },
            2,
        ),
        (
            SampleOptions {
                output_ids,
                presence_penalty: 1.1,
                ..greedy
            },
            1,
        ),
        (
            SampleOptions {
                output_ids,
                frequency_penalty: 0.6,
                ..greedy
            },
            1,
        ),
    ];
    for (options, token) in cases {
        assert_eq!(
            cpu.sampling_probs(row, &options)?.data()[token],
            1.0,
            "{options:?}"
        );
        for step in 0..16 {
            let options = SampleOptions {
                step: Some(step),
                ..options
            };
            let served = cpu.sample_requests(row, &[options], 0, OnInvalid::Raise)?;
            assert_eq!(
                [cpu.sample(row, &options)?.item(), served.tokens.item()],
                [token as i64; 2]
            );
        }
    }
    Ok(())
}

#[test]
fn a_bad_row_is_an_error_or_a_status() -> Result<()> {
    let (mut cpu, logits) = (cpu(), View::new(&[1.0, 2.0, 3.0, 0.0, NAN, 0.0], &[2, 3])?);
    let greedy = SampleOptions {
        temperature: 0.0,
        ..Default::default()
    };
    assert!(cpu
        .sample(logits, &greedy)
        .unwrap_err()
        .to_string()
        .contains("NaN"));
    let together = cpu.sample_with_logprobs(logits, &greedy, 2, OnInvalid::Flag)?;
    for found in [
        together,
        cpu.sample_requests(logits, &[greedy; 2], 2, OnInvalid::Flag)?,
    ] {
        assert_eq!(found.tokens.data(), [2, -1]);
        assert_eq!(found.status, [SampleStatus::Ok, SampleStatus::NaN]);
        assert_eq!(found.top_ids.data(), [2, 1, -1, -1]);
        assert_close(
            &[found.logprobs.data()[0], found.top_logprobs.data()[1]],
            &[P[2].ln(), P[1].ln()],
        );
    }
    Ok(())
}

#[test]
fn a_sampler_counts_its_steps() -> Result<()> {
    let (mut cpu, flat) = (cpu(), View::vector(&[0.0f32; 1000]));
    let options = SampleOptions {
        seed: Some(7),
        presence_penalty: 1.0,
        ..Default::default()
    };
    let mut sampler = Sampler::new(options)?;
    let mut drawn = Vec::new();
    for step in 0..4 {
        let by_hand = SampleOptions {
            step: Some(step),
            output_ids: Some(drawn[..].into()),
            ..options
        };
        let expected = cpu.sample(flat, &by_hand)?.item();
        assert_eq!(
            sampler.sample_after(&mut cpu, flat, &drawn[..])?.item(),
            expected
        );
        drawn.push(expected);
    }
    let error = sampler.sample(&mut cpu, View::vector(&[NAN])).unwrap_err();
    assert!(error.to_string().contains("step 4"), "{error}");
    Ok(())
}

#[test]
fn compare_finds_the_worst_element() -> Result<()> {
    let (mut cpu, golden) = (cpu(), View::new(&[1i64, 2, 3, 1, 1, -1], &[2, 3])?);
    let found = cpu.compare(a(), golden, &Default::default())?;
    assert!(!found.passed);
    assert_eq!(
        (
            found.max_abs,
            found.worst_index,
            found.mismatch_count,
            found.count
        ),
        (1.0, vec![1, 1], 1, 6)
    );
    assert!(
        cpu.compare(
            a(),
            golden,
            &CompareOptions {
                atol: Some(1.0),
                ..Default::default()
            }
        )?
        .passed
    );
    let odd = View::vector(&[NAN, f32::INFINITY, f32::INFINITY]);
    let options = CompareOptions {
        rule: CompareRule::Cann,
        equal_nan: true,
        ..Default::default()
    };
    let found = cpu.compare(odd, odd, &options)?;
    assert_eq!(
        (found.passed, found.nan_count, found.golden_inf_count),
        (true, 1, 2)
    );
    Ok(())
}
