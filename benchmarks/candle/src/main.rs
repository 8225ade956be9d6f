//! Times logitkit-candle beside candle's own functions. benchmarks/bench_candle.py runs it.
//!
//! It reads the names of rows from its arguments, after the number of repeats, and without arguments
//! it lists them. For each row it prints the name and the median milliseconds of each contender,
//! separated by tabs: logitkit, candle, and for some rows candle's floor.

mod sampling;

use std::hint::black_box;
use std::sync::LazyLock;
use std::time::Instant;

use candle_core::{CpuStorage, CustomOp1, D, DType, Device, Layout, Module, Shape, Var};
use candle_core::{Result, Tensor, bail};
use logitkit_candle as lk;

const TOKENS: usize = 1024;
const CLASSES: usize = 49152;
const HIDDEN: usize = 576;
/// A sample is at least this long, so that the clock and the loop do not show.
const SHORTEST_SAMPLE_SECONDS: f64 = 0.01;

/// The CPU, or with the `metal` feature the GPU.
static DEVICE: LazyLock<Device> = LazyLock::new(|| Device::metal_if_available(0).expect("a GPU"));

type Job = Box<dyn FnMut() -> Result<Tensor>>;
/// Checks the contenders' results, and returns their jobs.
type Row = fn() -> Result<Vec<Job>>;

const ROWS: &[(&str, Row)] = &[
    ("loss with backward, 1024 × 49152 f32", || {
        loss_with_backward(DType::F32)
    }),
    ("loss with backward, 1024 × 49152 bf16", || {
        loss_with_backward(DType::BF16)
    }),
    ("loss, 1024 × 49152 f32", loss),
    (
        "head and loss with backward, 1024 × 576 → 49152 f32",
        head_with_backward,
    ),
    ("embedding, 1024 of 49152 × 576 f32", embedding),
    ("argmax, 1024 × 49152 f32", || {
        along_rows(|x| lk::argmax(x, D::Minus1), |x| x.argmax(D::Minus1))
    }),
    ("softmax, 1024 × 49152 f32", || {
        along_rows(
            |x| lk::softmax(x, D::Minus1),
            candle_nn::ops::softmax_last_dim,
        )
    }),
    ("log_softmax, 1024 × 49152 f32", || {
        along_rows(
            |x| lk::log_softmax(x, 1),
            |x| candle_nn::ops::log_softmax(x, 1),
        )
    }),
    ("sample, greedy, 128256", || sampling::row(None, None, None)),
    ("sample, temperature 0.8, 128256", || {
        sampling::row(Some(0.8), None, None)
    }),
    ("sample, top-p 0.9, 128256", || {
        sampling::row(Some(0.8), None, Some(0.9))
    }),
    ("sample, top-k 50, 128256", || {
        sampling::row(Some(0.8), Some(50), None)
    }),
    ("sample, top-k 50 then top-p 0.9, 128256", || {
        sampling::row(Some(0.8), Some(50), Some(0.9))
    }),
];

fn logits(shape: impl Into<Shape>) -> Result<Tensor> {
    Tensor::randn(0f32, 3., shape, &DEVICE)
}

fn labels() -> Result<Tensor> {
    Tensor::rand(0f32, (CLASSES - 1) as f32, TOKENS, &DEVICE)?.to_dtype(DType::U32)
}

fn on_cpu(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)
}

/// `tolerance` is relative to the largest expected value.
fn check(actual: &Tensor, expected: &Tensor, tolerance: f64) -> Result<()> {
    let (actual, expected) = (on_cpu(actual)?, on_cpu(expected)?);
    let largest = expected
        .to_dtype(DType::F64)?
        .abs()?
        .max_all()?
        .to_scalar::<f64>()?;
    let options = lk::CompareOptions {
        atol: Some(tolerance * largest),
        rtol: Some(0.0),
        ..Default::default()
    };
    let found = lk::compare_with(&actual, &expected, &options)?;
    if !found.passed {
        bail!("logitkit's result is wrong: {found:?}");
    }
    Ok(())
}

/// Two jobs that compute `job(function)`, once ours has been checked against candle's.
fn contenders<F: Copy + 'static>(
    functions: [F; 2],
    job: impl Fn(F) -> Result<Tensor> + Clone + 'static,
) -> Result<Vec<Job>> {
    check(&job(functions[0])?, &job(functions[1])?, 1e-4)?;
    let bind = |function| {
        let job = job.clone();
        Box::new(move || job(function)) as Job
    };
    Ok(functions.map(bind).into())
}

fn gradient(loss: &Tensor, variable: &Var) -> Result<Tensor> {
    Ok(loss.backward()?.remove(variable).expect("a gradient"))
}

/// A loss that costs nothing, whose gradient is at hand. What remains is the work of `backward()`
/// itself, which allocates zeros and adds each gradient to them.
struct Floor;

impl CustomOp1 for Floor {
    fn name(&self) -> &'static str {
        "floor"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((CpuStorage::F32(vec![0.0]), ().into()))
    }

    fn bwd(&self, input: &Tensor, _: &Tensor, _: &Tensor) -> Result<Option<Tensor>> {
        Ok(Some(input.detach()))
    }
}

type Loss = fn(&Tensor, &Tensor) -> Result<Tensor>;
const LOSSES: [Loss; 2] = [lk::loss::cross_entropy, candle_nn::loss::cross_entropy];

fn loss_with_backward(dtype: DType) -> Result<Vec<Job>> {
    let (logits, labels) = (logits((TOKENS, CLASSES))?.to_dtype(dtype)?, labels()?);
    let wide = Var::from_tensor(&on_cpu(&logits)?.to_dtype(DType::F64)?)?;
    let expected = gradient(&LOSSES[1](&wide, &on_cpu(&labels)?)?, &wide)?;
    let logits = Var::from_tensor(&logits)?;
    let bind = |loss: Loss| {
        let (logits, labels) = (logits.clone(), labels.clone());
        Box::new(move || gradient(&loss(&logits, &labels)?, &logits)) as Job
    };
    let mut jobs = [LOSSES[0], LOSSES[1], |logits, _| logits.apply_op1(Floor)].map(bind);
    check(
        &jobs[0]()?,
        &expected,
        if dtype == DType::F32 { 1e-5 } else { 4e-3 },
    )?;
    // `Floor` runs on the CPU alone.
    Ok(jobs
        .into_iter()
        .take(if DEVICE.is_cpu() { 3 } else { 2 })
        .collect())
}

fn loss() -> Result<Vec<Job>> {
    let (logits, labels) = (logits((TOKENS, CLASSES))?, labels()?);
    contenders(LOSSES, move |loss| loss(&logits, &labels))
}

type Head = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

fn head_with_backward() -> Result<Vec<Job>> {
    let hidden = Var::randn(0f32, 1., (TOKENS, HIDDEN), &DEVICE)?;
    let (weight, labels) = (
        Var::randn(0f32, 0.1, (CLASSES, HIDDEN), &DEVICE)?,
        labels()?,
    );
    let heads: [Head; 2] = [lk::linear_cross_entropy, |hidden, weight, labels| {
        LOSSES[1](&hidden.matmul(&weight.t()?)?, labels)
    }];
    contenders(heads, move |head| {
        gradient(&head(&hidden, &weight, &labels)?, &weight)
    })
}

type Lookup = fn(Tensor, &Tensor) -> Result<Tensor>;

fn embedding() -> Result<Vec<Job>> {
    let (table, ids) = (logits((CLASSES, HIDDEN))?, labels()?);
    let lookups: [Lookup; 2] = [
        |table, ids| lk::Embedding::new(table, HIDDEN).forward(ids),
        |table, ids| candle_nn::Embedding::new(table, HIDDEN).forward(ids),
    ];
    contenders(lookups, move |lookup| lookup(table.clone(), &ids))
}

type Unary = fn(&Tensor) -> Result<Tensor>;

fn along_rows(ours: Unary, theirs: Unary) -> Result<Vec<Job>> {
    let logits = logits((TOKENS, CLASSES))?;
    contenders([ours, theirs], move |function| function(&logits))
}

fn seconds(job: &mut Job, calls: u32) -> Result<f64> {
    DEVICE.synchronize()?;
    let start = Instant::now();
    for _ in 0..calls {
        black_box(job()?);
    }
    DEVICE.synchronize()?;
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}

/// Each job's median time in ms. Jobs take turns, so a change in the machine's load hits all.
fn race(mut jobs: Vec<Job>, repeats: usize) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); jobs.len()];
    let calls_of = |job: &mut Job| Ok((SHORTEST_SAMPLE_SECONDS / seconds(job, 1)?).ceil() as u32);
    let calls = jobs.iter_mut().map(calls_of).collect::<Result<Vec<_>>>()?;
    for _ in 0..repeats {
        for ((job, &calls), times) in jobs.iter_mut().zip(&calls).zip(&mut times) {
            times.push(1e3 * seconds(job, calls)?);
        }
    }
    let median = |mut times: Vec<f64>| *times.select_nth_unstable_by(repeats / 2, f64::total_cmp).1;
    Ok(times.into_iter().map(median).collect())
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    for (name, row) in ROWS {
        let Some((repeats, wanted)) = arguments.split_first() else {
            println!("{name}");
            continue;
        };
        if wanted.iter().any(|one| one == name) {
            let times = race(row()?, repeats.parse()?)?;
            let times: Vec<_> = times.iter().map(f64::to_string).collect();
            println!("{name}\t{}", times.join("\t"));
        }
    }
    Ok(())
}
