use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::{DType, Device, Result, Tensor};
use logitkit_candle::{linear_cross_entropy, loss::cross_entropy, softmax};
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use crate::*;

/// Large enough for the library to share each call among threads.
fn results() -> Result<impl Fn() -> Vec<f64> + Sync> {
    let (logits, weight) = (
        variable(&[64, 2048], 0, DType::F32)?,
        scattered(&[8, 2048], 1, &Device::Cpu)?,
    );
    let labels = Tensor::from_iter((0..64).map(|i| i % 8u32), &Device::Cpu)?;
    Ok(move || {
        let loss = cross_entropy(&logits, &labels).unwrap();
        let gradient = loss
            .backward()
            .unwrap()
            .remove(&logits)
            .unwrap()
            .sum(1)
            .unwrap();
        let head = linear_cross_entropy(&logits.as_detached_tensor(), &weight, &labels).unwrap();
        [values(&loss), values(&gradient), values(&head)].concat()
    })
}

#[test]
fn results_have_the_same_bits_in_any_pool_and_from_within_its_jobs() -> Result<()> {
    let results = results()?;
    let pool = |threads| {
        ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap()
    };
    let expected = pool(1).install(&results);
    assert_eq!(results(), expected);
    // A thread that waits inside one call takes the next job, and so calls again.
    pool(3).install(|| {
        (0..12)
            .into_par_iter()
            .with_max_len(1)
            .for_each(|_| assert_eq!(results(), expected))
    });
    Ok(())
}

#[test]
fn a_call_waits_for_its_tasks_in_the_current_rayon_pool() -> Result<()> {
    let logits = scattered(&[64, 2048], 0, &Device::Cpu)?;
    // The pool's second thread never starts, so the first must run whatever is queued there. It
    // takes the oldest job first, and so reaches `earlier` only if the call queues tasks and waits.
    let mut unstarted = Vec::new();
    #[allow(deprecated)] // Its replacement, scope_fifo, would not order the library's own tasks.
    let pool = ThreadPoolBuilder::new()
        .num_threads(2)
        .breadth_first()
        .spawn_handler(|thread| {
            match thread.index() {
                0 => drop(std::thread::spawn(|| thread.run())),
                _ => unstarted.push(thread),
            }
            Ok(())
        });
    let earlier = AtomicUsize::new(0);
    pool.build().unwrap().scope(|scope| {
        scope.spawn(|_| earlier.store(1, Ordering::SeqCst));
        softmax(&logits, 1)?;
        assert_eq!(earlier.load(Ordering::SeqCst), 1);
        Ok(())
    })
}
